"""The contents of a checkpoint, and their description as JSON with checksums."""

import dataclasses
import json
import math
import operator
import secrets
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ipu_ops.extend import regions


class Bundle(NamedTuple):
    """What TensorFlow sees of a checkpoint that is in its format, which it calls a tensor bundle.

    Attributes:
        keys: The names of the variables that TensorFlow can read.
        meta_graph: The contents of the `.meta` file, a serialized `MetaGraphDef`.
        slices: For each key that holds just one slice of a larger tensor, as the optimizer slots of
            a partitioned variable do, TensorFlow's description of that slice, such as `5 2 0,3:-`.
    """

    keys: frozenset[str]
    meta_graph: bytes | None = None
    slices: Mapping[str, str] = {}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """The contents of one checkpoint, as arrays and JSON.

    Attributes:
        step: The number of training steps done.
        variables: The value of each variable, by name. Strings are `bytes` in object arrays. A
            value may also be a JAX array, which may span processes, or a `LazyArray`.
        per_replica: The names of the variables whose first axis has one value per replica.
        extras: Other state, such as the position in the input, as JSON values.
        bundle: Set if the checkpoint was read from, or is to be written in, TensorFlow's format.
    """

    step: int
    variables: dict[str, Any]
    per_replica: frozenset[str] = frozenset()
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    bundle: Bundle | None = None


def check_numeric(name: str, array: Any) -> None:
    if array.dtype != bool and not jnp.issubdtype(array.dtype, jnp.number):
        raise TypeError(
            f"Checkpoints hold numbers, but variable {name!r} is of type {array.dtype}."
        )


def native(dtype: np.dtype) -> np.dtype:
    return np.dtype(dtype.name)  # The name implies the native byte order.


def storable(name: str, value: Any) -> np.ndarray:
    """Returns a variable's value in the native byte order. Raises unless it holds numbers."""
    check_numeric(name, array := np.asarray(value))
    return array.astype(native(array.dtype), copy=False)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return array.ravel().view(np.uint8)


def array_checksum(array: Any) -> int:
    """Returns the CRC-32 of the bytes of an array that this process holds."""
    checksum = 0
    for slab in regions.slabs(regions.whole(array.shape), array.dtype):
        checksum = zlib.crc32(bytes_of(regions.read(array, slab)).data, checksum)
    return checksum


def entry(name: str, array: Any, checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns what an index of any format says about a variable."""
    facts = {"name": name, "shape": array.shape, "dtype": array.dtype.name}
    return facts | {"per_replica": name in checkpoint.per_replica}


def index_of(
    checkpoint: Checkpoint, entries: list[dict[str, Any]], version: int, data_id: str
) -> dict[str, Any]:
    """Returns a checkpoint's index as a reader will see it, without its checksum."""
    index = {
        "format_version": version,
        "data_id": data_id,
        "step": operator.index(checkpoint.step),
        "extras": checkpoint.extras,
        "variables": entries,
    }
    return dict(json.loads(json.dumps(index)))


def sealed(index: dict[str, Any]) -> dict[str, Any]:
    return index | {"crc32": _checksum(index)}


def describe(checkpoint: Checkpoint, arrays: dict[str, np.ndarray], version: int) -> dict[str, Any]:
    """Returns the index of a checkpoint whose data is the bytes of `arrays`, one after another."""
    entries = [entry(n, x, checkpoint) | {"crc32": array_checksum(x)} for n, x in arrays.items()]
    return sealed(index_of(checkpoint, entries, version, secrets.token_hex(16)))


def checkpoint_of(index: dict[str, Any], variables: dict[str, Any]) -> Checkpoint:
    per_replica = frozenset(x["name"] for x in index["variables"] if x["per_replica"])
    return Checkpoint(index["step"], variables, per_replica, index["extras"])


def decode(index: dict[str, Any], stream: np.ndarray) -> Checkpoint:
    """Splits a stream of bytes into the variables of `index`. Raises `ValueError` for damage."""
    entries = index["variables"]
    chunks = np.split(stream, np.cumsum(variable_sizes(index), dtype=int))[:-1]
    variables = {}
    for item, data in zip(entries, chunks, strict=True):
        if array_checksum(data) != item["crc32"]:
            raise ValueError(f"variable {item['name']!r} does not match its checksum")
        # The copy is aligned for its type, and does not keep the whole stream alive.
        variables[item["name"]] = data.copy().view(item["dtype"]).reshape(item["shape"])
    return checkpoint_of(index, variables)


def matches_checksum(index: dict[str, Any]) -> bool:
    """Returns whether an index's checksum is correct. An index without a checksum passes."""
    rest = {key: value for key, value in index.items() if key != "crc32"}
    return index.get("crc32") in (None, _checksum(rest))


def variable_sizes(index: dict[str, Any]) -> list[int]:
    """Returns the size in bytes of each variable in an index."""
    return [math.prod(x["shape"]) * np.dtype(x["dtype"]).itemsize for x in index["variables"]]


def _checksum(index: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(index).encode())
