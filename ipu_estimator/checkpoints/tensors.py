"""Reads and writes tensor bundles with TensorFlow's own code, which is imported when needed.

These functions work on any thread, in any graph, and with or without eager execution.
"""

import contextlib
import errno
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from ipu_estimator.checkpoints.layout import index_path, shard_paths
from ipu_estimator.checkpoints.tables import read_table


class TensorReader:
    """An open bundle. The slices of a partitioned variable count as one tensor.

    Attributes:
        keys: The names of the tensors, except opaque ones such as the state of an iterator.
        slices: The same as `Bundle.slices`.
    """

    def __init__(self, tf: ModuleType, prefix: bytes, table: Mapping[bytes, bytes]) -> None:
        self._tf, self._prefix = tf, prefix
        self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        self._dtypes = self._reader.get_variable_to_dtype_map()
        self.keys = sorted(key for key, dtype in self._dtypes.items() if dtype.is_numpy_compatible)
        specs = {key: _lone_slice(table[key.encode()]) for key in self.keys}
        self.slices = {key: spec for key, spec in specs.items() if spec}

    def read(self, key: str) -> np.ndarray:
        """Returns a tensor, after verifying its checksum."""
        is_text = self._dtypes[key].name == "string"
        value = self._read_slice(key) if key in self.slices else self._reader.get_tensor(key)
        return np.asarray(value, object if is_text else None)

    def _read_slice(self, key: str) -> Any:
        with self._tf.Graph().as_default():
            (tensor,) = self._tf.raw_ops.RestoreV2(
                prefix=self._prefix,
                tensor_names=[key],
                shape_and_slices=[self.slices[key]],
                dtypes=[self._dtypes[key]],
            )
            return _run(self._tf, tensor)

    def least_bytes(self) -> int:
        """Returns the size of the numeric tensors, which the data files must at least have."""
        shapes = self._reader.get_variable_to_shape_map()
        whole = (key for key in self.keys if key not in self.slices)
        numeric = (key for key in whole if self._dtypes[key].name != "string")
        return sum(int(np.prod(shapes[key])) * self._dtypes[key].size for key in numeric)


@contextlib.contextmanager
def open_tensors(prefix: Path) -> Iterator[TensorReader]:
    """Opens a bundle. Damage raises `ValueError`, and a failure of the system `OSError`."""
    table = read_table(index_path(prefix).read_bytes())
    tf = _tensorflow(prefix)
    with _without_wildcards(prefix) as plain, _builtin_errors(tf):
        yield TensorReader(tf, os.fsencode(plain), table)


def write_tensors(
    prefix: Path, *shards: Mapping[str, np.ndarray], slices: Mapping[str, str] = {}
) -> None:
    """Writes a bundle that has one data file for each of `shards`. The write is not atomic."""
    tf = _tensorflow(prefix)
    parts = [os.fsencode(f"{prefix}-part{number}") for number in range(len(shards))]
    with tf.Graph().as_default(), _builtin_errors(tf):
        saves, feeds = [], dict[Any, np.ndarray]()
        for part, shard in zip(parts, shards, strict=True):
            keys = sorted(shard)
            inputs = [tf.compat.v1.placeholder(shard[key].dtype) for key in keys]
            feeds.update(zip(inputs, (shard[key] for key in keys), strict=True))
            specs = [slices.get(key, "") for key in keys]
            save = tf.raw_ops.SaveV2(
                prefix=part, tensor_names=keys, shape_and_slices=specs, tensors=inputs
            )
            saves.append(save)
        with tf.control_dependencies(saves):
            merge = tf.raw_ops.MergeV2Checkpoints(
                checkpoint_prefixes=parts,
                destination_prefix=os.fsencode(prefix),
                delete_old_dirs=False,
            )
        _run(tf, merge, feeds)


def _run(tf: ModuleType, fetch: Any, feeds: Any = None) -> Any:
    config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.compat.v1.Session(config=config) as session:
        return session.run(fetch, feeds)


def _lone_slice(encoded_entry: bytes) -> str | None:
    """Describes the only slice of a tensor in the index, unless the whole tensor is there."""
    from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto

    entry = BundleEntryProto.FromString(encoded_entry)
    if len(entry.slices) != 1:
        return None
    shape, extents = [dim.size for dim in entry.shape.dim], entry.slices[0].extent
    lengths = [x.length if x.HasField("length") else n for x, n in zip(extents, shape, strict=True)]
    ranges = (f"{extent.start},{length}" for extent, length in zip(extents, lengths, strict=True))
    return None if lengths == shape else f"{' '.join(map(str, shape))} {':'.join(ranges)}"


def _tensorflow(prefix: Path) -> ModuleType:
    try:
        import tensorflow
    except ImportError as error:
        raise ImportError(
            f"The checkpoint {prefix} is in TensorFlow's format, which needs the `tensorflow` "
            'extra. Run `pip install ".[tensorflow]"`.'
        ) from error
    return tensorflow


@contextlib.contextmanager
def _without_wildcards(prefix: Path) -> Iterator[Path]:
    """Yields `prefix`, or links to its files if TensorFlow would take its path for a pattern."""
    if not re.search(r"[\[*?\\]", prefix.as_posix()):
        yield prefix
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in (index_path(prefix), *shard_paths(prefix)):
            Path(folder, f"bundle{path.suffix}").symlink_to(str(path.absolute()))
        yield Path(folder, "bundle")


@contextlib.contextmanager
def _builtin_errors(tf: ModuleType) -> Iterator[None]:
    """Turns TensorFlow's errors into `OSError` if they quote one, and else into `ValueError`."""
    try:
        yield
    except (tf.errors.OpError, RuntimeError) as error:
        message = getattr(error, "message", str(error))
        for code in errno.errorcode:
            if re.search(rf"; {re.escape(os.strerror(code))}(?! \w)", message):
                raise OSError(code, os.strerror(code)) from error
        raise ValueError(message) from error
