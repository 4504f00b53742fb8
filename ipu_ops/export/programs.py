"""Saves the programs that run while `serialization_output_folder` is set."""

import hashlib
import warnings
from pathlib import Path

from ipu_ops.devices import hosts
from ipu_ops.export.files import Interface, positional, write_export
from ipu_ops.export.portable import Closure, Portable, make_portable
from ipu_ops.lowering.bodies import contains
from ipu_ops.lowering.primitives import all_gather_p, all_reduce_p, dequeue_p, enqueue_p


def save_program(folder: str, closure: Closure, replicas: int) -> None:
    """Writes replica 0's computation, or warns if that could not reproduce the run."""
    try:
        portable = _alone(closure, replicas)
    except (NotImplementedError, ValueError) as error:
        warnings.warn(f"A program is not saved in {folder}. {error}", stacklevel=2)
        return
    module, labels = portable.module, [label for label, _ in portable.weights]
    inputs, outputs = positional(len(portable.arguments)), positional(len(portable.results))
    digest = hashlib.sha256(module.mlir_module_serialized + repr(labels).encode()).hexdigest()
    if hosts.is_chief():
        stem = Path(folder, f"program-{digest[:12]}")
        write_export(stem, portable, Interface(inputs, outputs, "list"))


def _alone(closure: Closure, replicas: int) -> Portable:
    if contains(closure.body.eqns, [dequeue_p, enqueue_p]):
        raise ValueError("It has an infeed or outfeed. For an estimator, use `export_saved_model`.")
    if replicas > 1 and contains(closure.body.eqns, [all_gather_p, all_reduce_p]):
        raise ValueError(f"Its {replicas} replicas exchange values. Run it on one replica.")
    return make_portable(closure)
