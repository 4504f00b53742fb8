"""Converts between the JSON of TensorFlow Serving's REST API and an export's arrays."""

import base64
import contextlib
import dataclasses
import gc
import itertools
import json
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from ipu_estimator.serving.limits import Limits, Refusal
from ipu_ops.export import DEFAULT_SIGNATURE, ArrayType, Axis, Runner
from ipu_ops.strings import holds_strings

_FORMATS = ("instances", "inputs")
_DTYPES = {"object": "STRING", "float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """JSON has no cycles, and collecting makes a million small lists several times slower."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclasses.dataclass(frozen=True)
class PredictRequest:
    """A checked `predict` call.

    Attributes:
        arrays: The inputs, as `Runner.run` takes them.
        outputs: For each output to return, its name in the answer and its position in the results.
        rows: The number of `instances`, or `None` for the columnar format.
    """

    arrays: Sequence[np.ndarray]
    outputs: Mapping[str, int]
    rows: int | None

    @classmethod
    @_collector_paused()
    def parse(cls, body: bytes | bytearray, model: Runner, limits: Limits) -> Self:
        """Raises `Refusal` unless `body` is a request that `model` can answer within `limits`."""
        document = _document(body)
        outputs = _signature(document.get("signature_name", ""), model)
        if "instances" in document:
            columns = _columns_of_rows(document["instances"], model.inputs, limits)
        else:
            columns = _by_name(document["inputs"], model.inputs, "`inputs`")
        given = {name: _array(name, columns[name], kind) for name, kind in model.inputs.items()}
        _check_sizes(given, model, limits)
        try:
            arrays = model.convert(given)
        except (TypeError, ValueError) as error:
            raise Refusal(str(error)) from error
        return cls(arrays, outputs, len(document["instances"]) if "instances" in document else None)

    @_collector_paused()
    def answer(self, results: Sequence[np.ndarray]) -> dict[str, Any]:
        """Returns the response, in the format of the request. An only output loses its name."""
        for name, position in self.outputs.items():
            if self.rows is not None and results[position].shape[:1] != (self.rows,):
                raise Refusal(
                    f"The output {name!r} has shape {list(results[position].shape)}, which is not "
                    f"one row for each of the {self.rows} `instances`. Send `inputs` instead."
                )
        columns = {name: _lists(results[position]) for name, position in self.outputs.items()}
        if len(columns) == 1:
            return {"outputs" if self.rows is None else "predictions": columns.popitem()[1]}
        if self.rows is None:
            return {"outputs": columns}
        rows = zip(*columns.values(), strict=True)
        return {"predictions": [dict(zip(columns, row, strict=True)) for row in rows]}


def signature_defs(model: Runner) -> dict[str, Any]:
    """Describes each signature as the JSON form of TensorFlow's `SignatureDef`."""

    def described(name: Any, kind: ArrayType) -> dict[str, Any]:
        dims = [{"size": str(n if isinstance(n, int) else -1), "name": ""} for n in kind.shape]
        return {
            "dtype": f"DT_{_DTYPES.get(kind.dtype.name, kind.dtype.name.upper())}",
            "tensor_shape": {"dim": dims, "unknown_rank": False},
            "name": str(name),
        }

    inputs = {name: described(name, kind) for name, kind in model.inputs.items()}
    outputs = list(itertools.starmap(described, model.outputs.items()))
    return {
        signature: {
            "inputs": inputs,
            "outputs": {name: outputs[position] for name, position in positions.items()},
            "method_name": "tensorflow/serving/predict",
        }
        for signature, positions in model.signatures.items()
    }


def _document(body: bytes | bytearray) -> dict[str, Any]:
    try:
        document = json.loads(body)
    except RecursionError as error:
        raise Refusal("The request's lists or objects are nested too deeply.") from error
    except ValueError as error:
        raise Refusal(f"The request is not valid JSON: {error}.") from error
    keys = document.keys() - {"signature_name"} if isinstance(document, dict) else None
    if keys not in [{key} for key in _FORMATS]:
        raise Refusal(
            "The request must be a JSON object with either `instances` or `inputs`, and optionally "
            f"`signature_name`. Got {_shown(document)}."
        )
    return document


def _signature(name: Any, model: Runner) -> Mapping[str, int]:
    if not isinstance(name, str) or (name or DEFAULT_SIGNATURE) not in model.signatures:
        raise Refusal(f"`signature_name` is {_shown(name)}, but not in {list(model.signatures)}.")
    return model.signatures[name or DEFAULT_SIGNATURE]


def _columns_of_rows(rows: Any, names: Collection[str], limits: Limits) -> dict[str, list[Any]]:
    if not isinstance(rows, list) or not rows:
        raise Refusal(f"`instances` must be a list of one or more examples, got {_shown(rows)}.")
    limits.check("max_examples", len(rows), "examples")
    named = [_by_name(row, names, f"Instance {index}") for index, row in enumerate(rows)]
    return {name: [row[name] for row in named] for name in names}


def _by_name(value: Any, names: Collection[str], what: str) -> dict[str, Any]:
    """Returns the value of each input. An only input may be given without its name."""
    if isinstance(value, dict) and value.keys() == set(names):
        return value
    if len(names) == 1 and (not isinstance(value, dict) or value.keys() == {"b64"}):
        return dict.fromkeys(names, value)
    raise Refusal(f"{what} must be an object with the inputs {list(names)}, got {_shown(value)}.")


def _array(name: str, value: Any, kind: ArrayType) -> np.ndarray:
    """Converts nested lists, one level at a time, so that the model's rank bounds the work."""
    problem, items, shape = f"The input {name!r} must be {kind}", [value], []
    for axis in range(len(kind.shape)):
        if set(map(type, items)) - {list}:
            stray = next(item for item in items if not isinstance(item, list))
            raise Refusal(f"{problem}, but has {_shown(stray)} in place of a list on axis {axis}.")
        if len(lengths := sorted(set(map(len, items))) or [0]) > 1:
            raise Refusal(
                f"{problem}, but its lists on axis {axis} have from {lengths[0]} to {lengths[-1]} "
                "items. Pad them to one length."
            )
        shape += lengths
        items = list(itertools.chain.from_iterable(items))
    types, dtype = _json_types(kind.dtype)
    if not set(map(type, items)) <= types:
        stray = next(item for item in items if type(item) not in types)
        raise Refusal(f"{problem}, but has {_shown(stray)} as an element.")
    try:
        values = list(map(_text, items)) if holds_strings(kind.dtype) else items
        return np.array(values, dtype).reshape(shape)
    except (OverflowError, ValueError) as error:
        raise Refusal(f"{problem}, but has an invalid element: {error!s:.200}.") from error


def _json_types(dtype: np.dtype) -> tuple[set[type], Any]:
    """Returns the types that an input's elements may have, and a dtype that holds them exactly."""
    if holds_strings(dtype):
        return {str, int, dict}, object
    if jnp.issubdtype(dtype, jnp.inexact):
        return {int, float}, np.float64
    return {int, bool} if dtype == np.bool_ else {int}, dtype if dtype.kind == "u" else np.int64


def _text(item: Any) -> bytes:
    if not isinstance(item, dict):
        return str(item).encode()
    if item.keys() != {"b64"} or not isinstance(item["b64"], str):
        raise ValueError(f'bytes are written as {{"b64": "..."}}, got {_shown(item)}')
    try:
        return base64.b64decode(item["b64"], validate=True)
    except ValueError as error:
        raise ValueError(f"{_shown(item['b64'])} is not Base64") from error


def _check_sizes(arrays: Mapping[str, np.ndarray], model: Runner, limits: Limits) -> None:
    sizes: dict[Any, int] = {}
    for name, kind in model.inputs.items():
        for axis, size in zip(kind.shape, arrays[name].shape, strict=True):
            sizes[axis] = max(size, sizes.get(axis, 0))
    if sizes.get(None) == 0:
        raise Refusal("The request has no examples.")
    limits.check("max_examples", sizes.get(None, 0), "examples")
    for axis, size in sizes.items():
        if isinstance(axis, Axis) and axis.max is None:
            limits.check("max_axis_size", size, f"items along `{axis.name}`")

    def size_of(kind: ArrayType) -> int:  # At least: `None` is unknown unless it is the batch.
        known = (n for axis, n in enumerate(kind.shape) if n is not None or not axis)
        return math.prod(n if isinstance(n, int) else sizes.get(n, 1) for n in known)

    limits.check(
        "max_response_values", sum(map(size_of, model.outputs.values())), "numbers in its answer"
    )


def _lists(array: np.ndarray) -> Any:
    is_complex = array.dtype.kind == "c"
    return (np.stack([array.real, array.imag], -1) if is_complex else array).tolist()


def _shown(value: Any) -> str:
    """Describes a part of a request in a few words, however large or deep it is."""
    if isinstance(value, dict):
        return f"an object with the keys {[key[:40] for key in itertools.islice(value, 20)]}"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    return f"{json.dumps(value):.40}"
