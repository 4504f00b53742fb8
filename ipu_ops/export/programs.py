"""Saves the programs that run while `serialization_output_folder` is set."""

import hashlib
import warnings
from pathlib import Path

from ipu_ops.devices import hosts
from ipu_ops.export.files import Interface, files_of, positional, write_export
from ipu_ops.export.portable import Closure, Portable, make_portable
from ipu_ops.files import local_path
from ipu_ops.lowering.bodies import contains
from ipu_ops.lowering.primitives import all_gather_p, all_reduce_p, dequeue_p, enqueue_p

# Where this process last saved each program. Those files give way to the next with other weights.
_written: dict[tuple[Path, str], Path] = {}


def save_program(folder: str, closure: Closure, replicas: int) -> None:
    """Writes replica 0's computation, or warns if that could not reproduce the run."""
    folder = local_path("serialization_output_folder", folder)
    try:
        portable = _alone(closure, replicas)
    except (NotImplementedError, ValueError) as error:
        warnings.warn(f"A program is not saved in {folder}. {error}", stacklevel=2)
        return
    inputs, outputs = positional(len(portable.arguments)), positional(len(portable.results))
    if hosts.is_chief():
        _write(Path(folder), portable, Interface(inputs, outputs, "list"))


def _write(folder: Path, portable: Portable, interface: Interface) -> None:
    """Names the files after their contents, so that they never replace another run's."""
    labels = [label for label, _ in portable.weights]
    digest = hashlib.sha256(portable.module.mlir_module_serialized + repr(labels).encode())
    program = folder, digest.hexdigest()
    for _, array in portable.weights:
        digest.update(array.tobytes())
    stem = folder / f"program-{digest.hexdigest()[:12]}"
    if all(file.exists() for file in files_of(stem)):
        return
    write_export(stem, portable, interface)
    earlier, _written[program] = _written.get(program, stem), stem
    for file in files_of(earlier) if earlier != stem else ():
        file.unlink(missing_ok=True)


def _alone(closure: Closure, replicas: int) -> Portable:
    if contains(closure.body.eqns, [dequeue_p, enqueue_p]):
        raise ValueError("It has an infeed or outfeed. For an estimator, use `export_saved_model`.")
    if replicas > 1 and contains(closure.body.eqns, [all_gather_p, all_reduce_p]):
        raise ValueError(f"Its {replicas} replicas exchange values. Run it on one replica.")
    return make_portable(closure)
