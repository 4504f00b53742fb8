"""Which operators a graph can run, found from the registry and from ONNX's schemas."""

from collections.abc import Iterator

from onnx import defs

from ipu_ops.onnx import functions, operators  # noqa: F401 (`operators` fills the registry)
from ipu_ops.onnx.registry import find_operator, registered

OLDEST_OPSET = 6
"""The oldest supported version of the domain `ai.onnx`."""


def supported_versions() -> Iterator[tuple[str, str, int]]:
    """Yields the domain, type and first opset of each version of an operator that can run."""
    for schema in defs.get_all_schemas_with_history():
        if _can_run(schema):
            yield schema.domain, schema.name, schema.since_version
    for domain, op_type, since in registered():
        if not defs.has(op_type, domain):
            yield domain, op_type, since


def _can_run(schema: defs.OpSchema) -> bool:
    domain, op_type, since = schema.domain, schema.name, schema.since_version
    opset = since if domain else max(since, OLDEST_OPSET)
    if defs.get_schema(op_type, opset, domain).since_version != since:
        return False  # Every supported opset has a later version.
    if find_operator(domain, op_type, opset):
        return True
    on_tensors = all(any(kind.startswith("tensor") for kind in x.types) for x in schema.inputs)
    return on_tensors and functions.function_version(schema, opset) is not None
