"""Converts PyTorch optimizers to PopART optimizers whose hyperparameters can change later."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ipu_estimator.popart import names
from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.optimizers.descriptions import SGD, Adam, Adaptive, Optimizer, default_key
from ipu_estimator.popart.optimizers.values import AdaptiveMode, WeightDecayMode
from ipu_estimator.popart.torch.export import Module, as_numpy, import_torch

_KINDS = "SGD", "AdamW", "Adam", "RMSprop", "Adagrad", "Adadelta"  # AdamW is also an Adam.
_UNSUPPORTED = "amsgrad", "maximize", "lr_decay", "initial_accumulator_value"
_SAME_IN_ALL_GROUPS = "centered", "decoupled_weight_decay"
_NAMES = {
    "lr": "learningRate",
    "weight_decay": "weightDecay",
    "rho": "alpha",
    **{key: key for key in ("momentum", "dampening", "alpha", "eps", "beta1", "beta2")},
}
_SLOTS = {
    **dict.fromkeys(("exp_avg", "square_avg", "sum"), names.ACCL1),
    **dict.fromkeys(("exp_avg_sq", "grad_avg", "acc_delta"), names.ACCL2),
    "step": names.STEP,
}


def parameter_groups(optimizer: Any, module: Module) -> dict[str, Mapping[str, Any]]:
    """Maps the name of each parameter that the optimizer trains to its parameter group."""
    _kind_of(optimizer)
    groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
    parameters = module.named_parameters(remove_duplicate=False)
    found = {name: groups[id(p)] for name, p in parameters if p.requires_grad and id(p) in groups}
    if not found:
        raise popart_exception(
            "The optimizer trains none of the module's parameters. Make it from `parameters()`."
        )
    return found


def to_popart(optimizer: Any, groups: Mapping[str, Mapping[str, Any]]) -> Optimizer:
    """Converts a PyTorch optimizer to PopART's. The first parameter group gives the defaults."""
    first = optimizer.param_groups[0]
    for group in optimizer.param_groups:
        _check_group(group, first)
    defaults = {default_key(name): value for name, value in _values(first).items()}
    converted = _constructor(_kind_of(optimizer), first)(defaults)
    for name, group in groups.items():
        if group is not first:
            converted.insertSpecific(name, _values(group))
    return converted


def state_of(optimizer: Any, module: Module) -> dict[str, np.ndarray]:
    """Returns a copy of a PyTorch optimizer's state, such as momentum, under PopART's ids."""
    velocity = names.ACCL1 if _kind_of(optimizer) == "SGD" else names.ACCL3
    slots = _SLOTS | {"momentum_buffer": velocity}
    return {
        slots[key] + name: as_numpy(value).copy()
        for name, parameter in module.named_parameters(remove_duplicate=False)
        for key, value in optimizer.state.get(parameter, {}).items()
        if key in slots and value is not None
    }


def _kind_of(optimizer: Any) -> str:
    for kind in _KINDS:
        if isinstance(optimizer, getattr(import_torch().optim, kind)):
            return kind
    raise popart_exception(
        f"`optimizer` must be a popart optimizer, or one of {list(_KINDS)} from torch.optim, got "
        f"{type(optimizer).__name__}."
    )


def _constructor(kind: str, group: Mapping[str, Any]) -> Callable[..., Optimizer]:
    if kind == "SGD":
        return SGD
    is_decoupled = kind == "AdamW" or group.get("decoupled_weight_decay")
    decay = WeightDecayMode.Decay if is_decoupled else WeightDecayMode.L2Regularization
    if kind in ("Adam", "AdamW"):
        return functools.partial(Adam, weight_decay_mode=decay)
    mode = {
        "RMSprop": AdaptiveMode.CenteredRMSProp if group.get("centered") else AdaptiveMode.RMSProp,
        "Adagrad": AdaptiveMode.AdaGrad,
        "Adadelta": AdaptiveMode.AdaDelta,
    }[kind]
    return functools.partial(Adaptive, mode=mode, weight_decay_mode=decay)


def _values(group: Mapping[str, Any]) -> dict[str, tuple[float, bool]]:
    given = dict(group) | dict(zip(("beta1", "beta2"), group.get("betas", ()), strict=False))
    values = {name: (float(given[key]), False) for key, name in _NAMES.items() if key in given}
    return values | ({"nesterov": (float(group["nesterov"]), True)} if "nesterov" in group else {})


def _check_group(group: Mapping[str, Any], first: Mapping[str, Any]) -> None:
    if key := next(filter(group.get, _UNSUPPORTED), None):
        raise popart_exception(f"PopART's optimizers have no `{key}`. Leave it at its default.")
    for key in _SAME_IN_ALL_GROUPS:
        if group.get(key) != first.get(key):
            raise popart_exception(f"`{key}` must be the same in every parameter group.")
