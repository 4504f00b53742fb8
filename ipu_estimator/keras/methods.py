"""Makes the methods of a Keras model run their steps on a device."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import callbacks as hooks

from ipu_estimator.keras import private
from ipu_estimator.keras.batches import Batches, Execution
from ipu_estimator.keras.calls import Call, current_call
from ipu_estimator.keras.steps import ModelSteps
from ipu_ops import ipu_scope
from ipu_ops.contexts import setting
from ipu_ops.extend import Device


@contextlib.contextmanager
def running_on(device: Device, model: keras.Model, mode: str, callbacks: Any) -> Iterator[None]:
    """Runs the block's call of one of `model`'s methods on `device`.

    Args:
        mode: `"train"`, `"test"` or `"predict"`.
        callbacks: Those that the method is given.
    """
    _install()
    listed = callbacks.callbacks if type(callbacks) is hooks.CallbackList else callbacks
    is_watched = any(_watches_batches(each, mode) for each in keras.tree.flatten(listed or []))
    is_fixed = is_watched or model.steps_per_execution > 1
    with contextlib.ExitStack() as exits:
        call = Call(device.ipus, model.steps_per_execution if is_fixed else None, is_watched, exits)
        with ipu_scope(device.name), setting(current_call, call):
            yield


def _watches_batches(callback: Any, mode: str) -> bool:
    """Returns whether a callback would notice if it were not called for every batch."""
    indifferent = [hooks.Callback, hooks.ProgbarLogger]
    if getattr(callback, "save_freq", None) == "epoch":
        indifferent += [hooks.ModelCheckpoint, hooks.BackupAndRestore]
    prefixes = [f"on_{mode}", "on"] if mode == "train" else [f"on_{mode}"]
    names = [f"{prefix}_batch_{end}" for prefix in prefixes for end in ("begin", "end")]
    methods = {name: getattr(getattr(callback, name, None), "__func__", None) for name in names}
    return any(
        method not in [getattr(kind, name) for kind in indifferent]
        for name, method in methods.items()
    )


class _ModelFunction:
    """A model's `train_function`, `test_function` or `predict_function`, in a scope or outside."""

    def __init__(self, steps: ModelSteps, plain: Callable[..., Any]) -> None:
        self._steps, self._plain = steps, plain

    def __call__(self, state: Any, batches: Any) -> Any:
        if isinstance(batches, Execution):
            return self._steps.run(state, batches)
        if (call := current_call.get()) is None:
            return self._plain(state, batches)
        # A method such as `train_on_batch` passes an iterator of its one batch.
        with contextlib.closing(Batches([next(batches)], call.replicas)) as one:
            return self._steps.run(state, Execution(one, steps=1, bound=1))


@functools.cache
def _install() -> None:
    private.replace_epoch_iterator()
    for mode in "train", "test", "predict":
        setattr(keras.Model, f"make_{mode}_function", _function_maker(mode))


def _function_maker(mode: str) -> Callable[..., None]:
    """Keras keeps a function until `compile` or `force=True`, and ours then lasts as long."""
    name = f"{mode}_function"
    make_plain = getattr(keras.Model, f"make_{name}")

    @functools.wraps(make_plain)
    def make(model: keras.Model, *args: Any, **kwargs: Any) -> None:
        make_plain(model, *args, **kwargs)
        if call := current_call.get():
            call.has_function = True
            if not isinstance(plain := getattr(model, name), _ModelFunction):
                setattr(model, name, _ModelFunction(ModelSteps(model, mode), plain))

    return make
