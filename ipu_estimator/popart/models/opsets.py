"""`builder.aiOnnx`: a method for each operator of an opset, derived from ONNX's schemas."""

import functools
import inspect
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any, NamedTuple

import numpy as np
from onnx import AttributeProto, TensorProto, defs

from ipu_estimator.popart.keywords import old_debug_keywords
from ipu_estimator.popart.models.annotations import UNCAST
from ipu_estimator.popart.models.checks import check_count
from ipu_estimator.popart.models.protos import make_attribute
from ipu_estimator.popart.models.tensor_info import element_type
from ipu_ops.onnx.node import attribute_value

_LOGICAL = ("And", "Or", "Not", "Xor", "If")

# PopART reduces nothing for `axes=[]`, where ONNX reduces everything. Such a reduction is replaced
# by the operator here, or else by `Identity`.
_OVER_NO_AXES = {
    "ReduceL1": "Abs",
    "ReduceL2": "Abs",
    "ReduceLogSum": "Log",
    "ReduceSumSquare": "Mul",
}


class NodeAdder(NamedTuple):
    """Two functions of a `Builder`: one adds a node, and the other validates input ids."""

    add_node: Callable[..., list[str]]
    check_ids: Callable[[Iterable[str], str], list[str]]


class Opset:
    """The ONNX operators of one opset, as methods that add a node and return its output ids.

    A call is `op(args, [num_outputs], *required, *optional, debugContext="")`, where the required
    and optional attributes are each sorted by name. `help(builder.aiOnnx.conv)` shows a signature.
    """

    def __init__(self, adder: NodeAdder, domain: str, version: int) -> None:
        self.adder, self._domain, self.version = adder, domain, version

    def __dir__(self) -> list[str]:
        return [*_schemas(self._domain, self.version), "version"]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        schema = _schemas(self._domain, self.version).get(name)
        if schema is None:
            raise AttributeError(
                f"Opset {self.version} of {self._domain or 'ai.onnx'} has no operator {name!r}. "
                "Names are in lower case, `builder.aiGraphcore` has more operators, and "
                "`Builder(opsets=...)` chooses another opset.",
                name=name,
                obj=self,
            )
        signature = _signature(schema, self.version)

        @old_debug_keywords
        def method(*args: Any, **kwargs: Any) -> Any:
            try:
                arguments = signature.bind(*args, **kwargs).arguments
            except TypeError as error:
                raise TypeError(f"{name}{signature}: {error}.") from None
            return self._add(schema, arguments)

        method.__name__ = method.__qualname__ = name
        method.__doc__, method.__signature__ = schema.doc, signature  # type: ignore[attr-defined]
        return method

    def _add(self, schema: defs.OpSchema, given: dict[str, Any]) -> str | list[str]:
        inputs, count = given.pop("args", []), given.pop("num_outputs", schema.max_output)
        name = given.pop("debugContext", "")
        # A sparse constant has the same value as a dense one. A string here is the node's name,
        # which has this position up to opset 10.
        if isinstance(sparse := given.pop("is_value_sparse", False), str):
            name = sparse
        inputs = self.adder.check_ids(inputs, schema.name)
        check_count(schema.name, "inputs", len(inputs), schema.min_input, schema.max_input)
        check_count(schema.name, "outputs", count, max(schema.min_output, 1), schema.max_output)
        if "num_outputs" in schema.attributes and not any(inputs[1:]):
            given["num_outputs"] = count
        attributes = {key: _attribute(schema, key, value) for key, value in given.items()}
        add = functools.partial(self.adder.add_node, domain=self._domain, debug_context=name)
        has_empty_axes = given.get("axes") is not None and not attributes["axes"]
        if has_empty_axes and schema.name.startswith("Reduce"):
            op_type = _OVER_NO_AXES.get(schema.name, "Identity")
            return add(op_type, inputs * (1 + (op_type == "Mul")), 1, {}, stem=schema.name)[0]
        if schema.name in ("ArgMax", "ArgMin"):
            wide = add(schema.name, inputs, 1, attributes, stem=UNCAST + schema.name)
            cast = {"to": TensorProto.INT32}
            return self.adder.add_node("Cast", wide, 1, cast, stem=schema.name)[0]
        ids = add(schema.name, inputs, count, attributes)
        return ids[0] if schema.max_output == 1 else ids


@functools.cache
def _schemas(domain: str, version: int) -> dict[str, defs.OpSchema]:
    types = {schema.name for schema in defs.get_all_schemas() if schema.domain == domain}
    return {
        ("logical_" * (op in _LOGICAL) + op.lower()): defs.get_schema(op, version, domain)
        for op in types
        if defs.has(op, version, domain)
    }


@functools.cache
def _signature(schema: defs.OpSchema, version: int) -> inspect.Signature:
    defaults: dict[str, Any] = {"args": Parameter.empty} if schema.max_input else {}
    if schema.min_output != schema.max_output:
        defaults["num_outputs"] = Parameter.empty
    for attribute in sorted(schema.attributes.values(), key=lambda a: (not a.required, a.name)):
        default = attribute_value(attribute.default_value) if attribute.default_value.type else None
        defaults.setdefault(attribute.name, Parameter.empty if attribute.required else default)
    if schema.name == "Constant":
        defaults = {"value": Parameter.empty} | ({"is_value_sparse": False} if version > 10 else {})
    parameters = [
        Parameter(
            name,
            Parameter.KEYWORD_ONLY if name == "auto_pad" else Parameter.POSITIONAL_OR_KEYWORD,
            default=default,
        )
        for name, default in (defaults | {"debugContext": ""}).items()
    ]
    return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))


def _attribute(schema: defs.OpSchema, name: str, value: Any) -> Any:
    """Converts a value to the schema's attribute type. Returns `None` to omit the attribute."""
    declared = schema.attributes[name]
    kind = int(declared.type)  # type: ignore[call-overload]
    if kind == AttributeProto.GRAPH or (value is None and not declared.required):
        return value
    if name in ("to", "dtype"):
        value = element_type(value)
    elif schema.name == "ConstantOfShape":
        value = np.ravel(value)
    attribute = make_attribute(name, value, kind)
    is_list = kind in (AttributeProto.INTS, AttributeProto.FLOATS, AttributeProto.STRINGS)
    is_empty = is_list and not (attribute.ints or attribute.floats or attribute.strings)
    return None if is_empty and not declared.required else attribute
