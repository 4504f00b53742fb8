"""Starts a TensorFlow model's variables from a checkpoint in either format."""

import atexit
import contextlib
import functools
import os
import shutil
import tempfile
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from ipu_estimator.checkpoints.bundles import local_bundle
from ipu_estimator.checkpoints.directory import is_directory, latest_checkpoint
from ipu_estimator.checkpoints.layout import indexed_id, is_bundle
from ipu_estimator.checkpoints.state import to_weights
from ipu_estimator.checkpoints.storage import checkpoint_stamp, read_checkpoint
from ipu_estimator.checkpoints.tensors import write_tensors
from ipu_estimator.global_step import GLOBAL_STEP
from ipu_estimator.tensorflow.private.savers import OBJECT_GRAPH_KEY
from ipu_estimator.tensorflow.private.warm_starts import whole_shapes
from ipu_ops.files import RemotePath, as_path, hide_secrets


class _Fields(NamedTuple):
    ckpt_to_initialize_from: Any
    vars_to_warm_start: Any
    var_name_to_vocab_info: Mapping[str, Any]
    var_name_to_prev_var_name: Mapping[str, str]


class WarmStartSettings(_Fields):
    """`tf.estimator.WarmStartSettings`: the arguments of `tf.compat.v1.train.warm_start`."""

    __slots__ = ()

    def __new__(
        cls,
        ckpt_to_initialize_from: Any,
        vars_to_warm_start: Any = ".*",
        var_name_to_vocab_info: Mapping[str, Any] | None = None,
        var_name_to_prev_var_name: Mapping[str, str] | None = None,
    ) -> Self:
        if not ckpt_to_initialize_from:
            raise ValueError("`ckpt_to_initialize_from` must name a checkpoint or its folder.")
        tables = var_name_to_vocab_info or {}, var_name_to_prev_var_name or {}
        return super().__new__(cls, ckpt_to_initialize_from, vars_to_warm_start, *tables)


def as_settings(warm_start_from: Any) -> WarmStartSettings | None:
    """Returns the settings that an estimator's `warm_start_from` stands for."""
    if isinstance(warm_start_from, WarmStartSettings | None):
        return warm_start_from
    if isinstance(warm_start_from, str | bytes | os.PathLike):
        return WarmStartSettings(warm_start_from)
    raise ValueError(
        f"`warm_start_from` must be a path or WarmStartSettings, got {warm_start_from!r:.80}."
    )


def warm_start(settings: WarmStartSettings) -> None:
    """Replaces the initializers of the default graph's variables that `settings` selects."""
    source = hide_secrets(os.fsdecode(settings.ckpt_to_initialize_from))
    if problems := list(_misfits(settings, dict(tf.train.list_variables(source)))):
        raise ValueError(
            f"The model cannot warm-start from {source}: {'; '.join(problems)}. Leave these "
            "variables out of `vars_to_warm_start`, or map them with `var_name_to_prev_var_name`."
        )
    tf.compat.v1.train.warm_start(source, *settings[1:])


def _misfits(settings: WarmStartSettings, saved: Mapping[str, list[int]]) -> Iterator[str]:
    """TensorFlow names only the first. It names all that an object-based checkpoint lacks."""
    if not settings.vars_to_warm_start or OBJECT_GRAPH_KEY in saved:
        return
    for name, shape in whole_shapes(settings.vars_to_warm_start).items():
        key = settings.var_name_to_prev_var_name.get(name) or name
        if key not in saved:
            yield f"{key!r} is not found in the checkpoint"
        elif saved[key] != shape and name not in settings.var_name_to_vocab_info:
            yield f"{name!r} has the shape {shape} in the model, but {saved[key]} in the checkpoint"


def readable_copy(path: Any) -> str | None:
    """Returns a local copy in TensorFlow's format of a checkpoint from JAX, or of one at a URL."""
    try:
        given = as_path(os.fsdecode(path))
    except (ValueError, ImportError):  # TensorFlow has file systems of its own, such as ram://.
        return None
    if not (prefix := latest_checkpoint(given) if is_directory(given) else str(given)):
        return None
    if indexed_id(as_path(prefix)):
        return _convert(prefix, checkpoint_stamp(prefix))
    if isinstance(given, RemotePath) and is_bundle(as_path(prefix)):
        return _download(prefix, checkpoint_stamp(prefix))
    return None


@functools.cache
def _download(prefix: str, _stamp: Hashable) -> str:
    stack = contextlib.ExitStack()
    atexit.register(stack.close)
    return str(stack.enter_context(local_bundle(as_path(prefix))))


@functools.cache
def _convert(prefix: str, _stamp: Hashable) -> str:
    """The copy lasts as long as the process, since initializers read it long after this call."""
    variables = to_weights(checkpoint := read_checkpoint(prefix)).variables
    tensors = {name: np.asarray(stored.array) for name, stored in variables.items()}
    tensors[GLOBAL_STEP] = np.asarray(checkpoint.step, np.int64)
    copy = Path(tempfile.mkdtemp(prefix="ipu-estimator-"), "model.ckpt")
    atexit.register(shutil.rmtree, copy.parent, ignore_errors=True)
    write_tensors(copy, tensors)
    return str(copy)
