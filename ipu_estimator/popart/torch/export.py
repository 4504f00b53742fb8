"""Turns PyTorch modules into ONNX models whose initializers are named as in `state_dict`."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models.tensor_info import element_type

# PyTorch is optional, so these stand in for its types.
Module: TypeAlias = Any
Tensor: TypeAlias = Any

_OPSET = 17


def import_torch() -> Any:
    try:
        import torch
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            "`popart.torch` needs PyTorch. Install it with `pip install torch`.", name="torch"
        ) from error
    return torch


def check_module(name: str, module: Module) -> None:
    if not isinstance(module, import_torch().nn.Module):
        raise popart_exception(f"`{name}` must be a torch.nn.Module, got {module!r:.80}.")


def as_list(values: Any) -> list[Any]:
    """Returns a list or tuple as a list, `None` as `[]`, and any other value as `[value]`.

    >>> as_list((1, 2)), as_list(1), as_list(None)
    ([1, 2], [1], [])
    """
    if values is None:
        return []
    return list(values) if isinstance(values, list | tuple) else [values]


def as_numpy(value: Any) -> np.ndarray:
    return value.numpy(force=True) if import_torch().is_tensor(value) else np.asarray(value)


def as_tensor(value: Any) -> Tensor:
    """Copies an array into a PyTorch tensor. PyTorch cannot share a read-only or reversed array."""
    return import_torch().from_numpy(as_numpy(value).copy())


def outputs_of(module: Module, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Returns a module's outputs in evaluation mode, without changing its buffers or its mode."""
    torch = import_torch()
    with _restoring(module), torch.no_grad():
        outputs = as_list(module.eval()(*inputs))
    if not outputs or not all(map(torch.is_tensor, outputs)):
        raise popart_exception(
            f"The module must return a tensor or a tuple of tensors, got {outputs!r:.80}."
        )
    return outputs


def export(
    module: Module,
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    *,
    training: bool,
    takes_list: bool = False,
) -> onnx.ModelProto:
    """Exports a module to ONNX by tracing it, without changing its buffers or its mode.

    Args:
        training: Whether each layer keeps its training flag. If not, all are in evaluation mode.
        takes_list: Whether the module takes its inputs as one list.
    """
    torch, file = import_torch(), io.BytesIO()
    modes = torch.onnx.TrainingMode
    with _restoring(module), warnings.catch_warnings():
        # The newer exporter needs more packages, and does not keep the training mode.
        warnings.simplefilter("ignore", DeprecationWarning)
        warnings.filterwarnings("ignore", "ONNX export mode is set to|.*num_batches_tracked")
        # PyTorch's layers check shapes, which is harmless. Warnings about the user's code stay.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning, module=r"torch\.nn\.")
        torch.onnx.export(
            module,
            (list(inputs.values()),) if takes_list else tuple(inputs.values()),
            file,
            input_names=list(inputs),
            output_names=list(output_names),
            opset_version=_OPSET,
            dynamo=False,
            training=modes.PRESERVE if training else modes.EVAL,
            # Otherwise weights are fused, renamed, and merged if they happen to be equal.
            do_constant_folding=False,
            keep_initializers_as_inputs=True,
        )
    model, buffers = onnx.load_from_string(file.getvalue()), dict(module.named_buffers())
    for tensor in model.graph.initializer:
        if tensor.name in buffers:  # Tracing has updated the running statistics.
            value = as_numpy(buffers[tensor.name])
            tensor.CopyFrom(onnx.numpy_helper.from_array(value, tensor.name))
    declare_inputs(model, inputs)
    return model


def declare_inputs(model: onnx.ModelProto, inputs: Mapping[str, Tensor]) -> None:
    """Adds any of `inputs` that the model lacks, such as unused inputs that the exporter drops."""
    declared = {value.name for value in model.graph.input}
    model.graph.input.extend(
        onnx.helper.make_tensor_value_info(name, element_type(as_numpy(x).dtype), list(x.shape))
        for name, x in inputs.items()
        if name not in declared
    )


@contextlib.contextmanager
def _restoring(module: Module) -> Iterator[None]:
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
    modes = {layer: layer.training for layer in module.modules()}
    try:
        yield
    finally:
        for name, value in buffers.items():
            module.get_buffer(name).data.copy_(value)
        for layer, mode in modes.items():
            layer.training = mode
