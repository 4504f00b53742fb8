"""Connects the scope of an `IPUStrategy` to Keras 3's models, without importing Keras."""

import contextlib
import contextvars
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ipu_estimator.keras.calls import current_call
from ipu_ops.contexts import setting
from ipu_ops.extend import Device

_MODES = {"fit": "train", "evaluate": "test", "predict": "predict"}
_MODES |= {f"{mode}_on_batch": mode for mode in _MODES.values()}
_OLDEST = (3, 16)

_device = contextvars.ContextVar[Device | None]("keras_device", default=None)


@contextlib.contextmanager
def keras_on(device: Device | None) -> Iterator[None]:
    """Runs the block's calls of Keras' models on `device`, or with `None` as plain Keras."""
    with setting(_device, device), setting(current_call, None), contextlib.ExitStack() as stack:
        if device and sys.modules.get("keras"):
            _extend(importlib.import_module("keras"))  # Waits if another thread is importing it.
        elif device:
            sys.meta_path.insert(0, finder := _KerasFinder())
            stack.callback(sys.meta_path.remove, finder)
        yield


class _KerasFinder:
    """Extends Keras if it is imported while this is in `sys.meta_path`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "keras":
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _KerasFinder))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _KerasLoader(spec.loader)  # type: ignore[assignment]
        return spec


class _KerasLoader:
    def __init__(self, loader: Any) -> None:
        self._loader, self.create_module = loader, loader.create_module

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        _extend(sys.modules["keras"])


@functools.cache
def _extend(keras: ModuleType) -> None:
    # Under `ipu-estimator python` the name is that of Keras 2, which TensorFlow's front end runs.
    if hasattr(keras, "StatelessScope"):
        for name in _MODES:
            setattr(keras.Model, name, _scoped(keras, name))


def _scoped(keras: ModuleType, name: str) -> Callable[..., Any]:
    """Returns a version of one of `keras.Model`'s methods that looks for a scope."""
    plain = getattr(keras.Model, name)
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def method(model: Any, *args: Any, **kwargs: Any) -> Any:
        if (device := _device.get()) is None:
            return plain(model, *args, **kwargs)
        _check_supported(keras, model, name)
        from ipu_estimator.keras.methods import running_on

        callbacks = signature.bind(model, *args, **kwargs).arguments.get("callbacks")
        with running_on(device, model, _MODES[name], callbacks):
            return plain(model, *args, **kwargs)

    return method


def _check_supported(keras: ModuleType, model: Any, name: str) -> None:
    version, maker = keras.__version__, f"make_{_MODES[name]}_function"
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        problem = f"needs Keras 3.{_OLDEST[1]} or later, not {version}. Install the `keras` extra"
    elif (backend := keras.config.backend()) != "jax":
        problem = (
            f"needs Keras' JAX back end, not {backend!r}. Set the environment variable "
            "KERAS_BACKEND=jax before Keras is imported"
        )
    elif keras.config.is_nnx_enabled():
        problem = "cannot use Keras' NNX mode. Unset the environment variable KERAS_NNX_ENABLED"
    elif keras.distribution.distribution() is not None:
        problem = "runs on the strategy's replicas. Drop the `keras.distribution`"
    elif model.run_eagerly or not model.jit_compile:
        problem = (
            "compiles the model, but this one has `run_eagerly=True`, `jit_compile=False` or a "
            "layer that XLA cannot compile. Drop the option, or move the layer to the input"
        )
    elif getattr(type(model), maker) is not getattr(keras.Model, maker):
        problem = f"cannot use the model's own `{maker}`. Override `{_MODES[name]}_step` instead"
    else:
        return
    raise ValueError(
        f"In the scope of an IPUStrategy, `{name}` {problem}. For plain Keras, call it outside the "
        "scope, or make the strategy with `enable_keras_extensions=False`."
    )
