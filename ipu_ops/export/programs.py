"""Saves the programs that run while `serialization_output_folder` is set."""

import hashlib
import warnings
import weakref
from typing import Any

import numpy as np

from ipu_ops.devices import hosts
from ipu_ops.devices.system import active_config
from ipu_ops.execution.observers import Observer, register
from ipu_ops.export.files import Interface, files_of, positional, write_export
from ipu_ops.export.portable import Portable, make_portable
from ipu_ops.files import AnyPath, as_path
from ipu_ops.lowering.bodies import contains
from ipu_ops.lowering.primitives import COLLECTIVES, dequeue_p, enqueue_p
from ipu_ops.program.program import Program

# Where this process last saved each program. Saving it with new weights deletes those files.
_written: dict[tuple[AnyPath, str], AnyPath] = {}
_saved_in = weakref.WeakKeyDictionary[Program[Any], str]()


class _ProgramSaver(Observer):
    """Saves a program before it first runs, and again if `serialization_output_folder` changes."""

    def is_enabled(self) -> bool:
        return bool(active_config().serialization_output_folder)

    def before_run(self, program: Program[Any], executable: Any, sent: Any) -> None:
        folder = active_config().serialization_output_folder
        if _saved_in.get(program) != folder:
            _save(program, as_path(folder, "serialization_output_folder").absolute())
            _saved_in[program] = folder


register(_ProgramSaver())


def _save(program: Program[Any], folder: AnyPath) -> None:
    """Exports a program to `folder`, or only warns if the program cannot run from saved files."""
    try:
        _check_self_contained(program)
        portable = make_portable(program)
    except (NotImplementedError, ValueError) as error:
        warnings.warn(f"A program is not saved in {folder}. {error}", stacklevel=3)
        return
    inputs, outputs = positional(len(portable.arguments)), positional(len(portable.results))
    if hosts.is_chief():
        _write(folder, portable, Interface(inputs, outputs, "list"))


def _write(folder: AnyPath, portable: Portable, interface: Interface) -> None:
    """Writes an export under a hash of its contents, so that it overwrites no different export."""
    labels = [label for label, _ in portable.weights]
    digest = hashlib.sha256(portable.module.mlir_module_serialized + repr(labels).encode())
    program = folder, digest.hexdigest()
    for _, array in portable.weights:
        digest.update(np.ravel(array).view(np.uint8).data)
    stem = folder / f"program-{digest.hexdigest()[:12]}"
    if all(file.exists() for file in files_of(stem)):
        return
    write_export(stem, portable, interface)
    earlier, _written[program] = _written.get(program, stem), stem
    for file in files_of(earlier) if earlier != stem else ():
        file.unlink(missing_ok=True)


def _check_self_contained(program: Program[Any]) -> None:
    eqns, replicas = program.graph.body.eqns, program.layout.replicas
    if contains(eqns, [dequeue_p, enqueue_p]):
        raise ValueError("It has an infeed or outfeed. For an estimator, use `export_saved_model`.")
    if replicas > 1 and contains(eqns, COLLECTIVES):
        raise ValueError(f"Its {replicas} replicas exchange values. Run it on one replica.")
