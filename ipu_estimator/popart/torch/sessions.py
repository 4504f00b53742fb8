"""Sessions that are made from a PyTorch module and sample tensors."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import onnx

from ipu_estimator.popart.errors import popart_exception, popart_runtime_error
from ipu_estimator.popart.models.tensor_info import InputShapeInfo
from ipu_estimator.popart.models.transformer import GraphTransformer
from ipu_estimator.popart.optimizers.descriptions import Optimizer
from ipu_estimator.popart.sessions import session
from ipu_estimator.popart.sessions.losses import IdentityLoss, Loss, NllLoss
from ipu_estimator.popart.sessions.saved_state import SavedState
from ipu_estimator.popart.sessions.stepio import PyStepIO
from ipu_estimator.popart.settings.dataflow import DataFlow
from ipu_estimator.popart.settings.devices import DeviceInfo
from ipu_estimator.popart.settings.options import SessionOptions
from ipu_estimator.popart.settings.patterns import Patterns
from ipu_estimator.popart.torch.export import (
    Module,
    Tensor,
    as_list,
    as_numpy,
    as_tensor,
    check_module,
    declare_inputs,
    export,
    import_torch,
    outputs_of,
)
from ipu_estimator.popart.torch.optimizers import parameter_groups, state_of, to_popart


class _TorchSession(session.Session):
    _anchor_arrays: dict[str, np.ndarray] | None = None

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        """Creates and returns the output arrays, by tensor id, which each later `run` fills."""
        self._anchor_arrays = super().initAnchorArrays()
        return self._anchor_arrays

    def run(self, debugName: str, *tensors: Tensor) -> None:  # type: ignore[override]
        """Runs `batches_per_step` batches. Pass the input tensors, then the target tensors."""
        if not isinstance(debugName, str) or len(tensors) != len(self._streams):
            raise popart_runtime_error(
                f"`run` takes a name and then a tensor for each of {self._streams}, but got a "
                f"{type(debugName).__name__} and {len(tensors)} more arguments."
            )
        inputs = dict(zip(self._streams, map(as_numpy, tensors), strict=True))
        super().run(PyStepIO(inputs, self._anchor_arrays or self.initAnchorArrays()), debugName)

    def _export(
        self, module: Module, inputs: Any, targets: Any, losses: Any, size: int, *, training: bool
    ) -> tuple[onnx.ModelProto, list[Loss], list[str]]:
        """Returns the module as an ONNX model, its losses, and the ids that a run returns."""
        check_module("torchModel", module)
        inputs, targets = _one_batch("input", inputs, size), _one_batch("target", targets, size)
        targets = {n: x.int() if as_numpy(x).dtype == np.int64 else x for n, x in targets.items()}
        outputs = {f"output_{i}": y for i, y in enumerate(outputs_of(module, [*inputs.values()]))}
        model = export(module, inputs, list(outputs), training=training)
        declare_inputs(model, targets)
        added = [_add_loss(model, i, x, outputs | targets) for i, x in enumerate(as_list(losses))]
        self._streams: list[str] = [*inputs, *targets]
        return model, added, [*outputs, *targets, *(loss.output(0) for loss in added)]


class InferenceSession(_TorchSession, session.InferenceSession):
    """Runs a PyTorch module in evaluation mode.

    The tensor ids are `input_0`, `output_0`, `target_0`, `loss_0` and so on, and a run returns all
    but the inputs. Weights are named as in the module's `state_dict`.

    Args:
        inputs: One sample tensor or several, of `batch_size * batches_per_step` rows.
        targets: Sample targets, in the same form as `inputs`.
        losses: One loss or several. Loss n compares output n with target n as in PyTorch, with two
            exceptions. A tensor in place of loss n makes output n itself the loss. If the sample
            inputs give no negative value in output n, `nn.NLLLoss` becomes `popart.NllLoss`, which
            takes probabilities and sums over the batch.
    """

    def __init__(
        self,
        torchModel: Module,
        inputs: Any,
        targets: Any,
        losses: Any,
        deviceInfo: DeviceInfo,
        batch_size: int = 1,
        batches_per_step: int = 1,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        **old_keywords: Any,
    ) -> None:
        model, losses, anchors = self._export(
            torchModel, inputs, targets, losses, batch_size, training=False
        )
        super().__init__(
            model,
            DataFlow(batches_per_step, anchors),
            deviceInfo,
            inputShapeInfo,
            old_keywords.pop("passes", patterns),
            userOptions,
            loss=losses,
            **old_keywords,
        )


class TrainingSession(_TorchSession, session.TrainingSession):
    """Trains a copy of a module's weights on the sum of the losses. See `InferenceSession`.

    Args:
        optimizer: PyTorch's SGD, Adam, AdamW, RMSprop, Adagrad or Adadelta, or one of PopART's.
            Training continues from a copy of the optimizer's state.
    """

    def __init__(
        self,
        torchModel: Module,
        inputs: Any,
        targets: Any,
        optimizer: Any,
        losses: Any,
        deviceInfo: DeviceInfo,
        batch_size: int = 1,
        batches_per_step: int = 1,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        **old_keywords: Any,
    ) -> None:
        model, losses, anchors = self._export(
            torchModel, inputs, targets, losses, batch_size, training=True
        )
        self._module = torchModel
        trained: Collection[str] = (
            [n for n, p in torchModel.named_parameters(remove_duplicate=False) if p.requires_grad]
            if isinstance(optimizer, Optimizer)
            else parameter_groups(optimizer, torchModel)
        )
        self._trained = {tensor.name for tensor in model.graph.initializer} & set(trained)
        super().__init__(
            _freeze_initializers(model, but=self._trained),
            DataFlow(batches_per_step, anchors),
            losses,
            self._to_popart(optimizer),
            deviceInfo,
            inputShapeInfo,
            old_keywords.pop("passes", patterns),
            userOptions,
            **old_keywords,
        )
        if not isinstance(optimizer, Optimizer):
            note = {"algorithm": self._updater.algorithm, "scales": {}}
            state = SavedState(state_of(optimizer, torchModel), note)
            self._job.weights.reset({}, state, ignore_unknown=False)

    def updateOptimizer(self, optimizer: Any) -> None:
        """Checks a PopART or PyTorch optimizer, which takes effect at `optimizerFromHost`."""
        super().updateOptimizer(self._to_popart(optimizer))

    def _to_popart(self, optimizer: Any) -> Optimizer:
        if isinstance(optimizer, Optimizer):
            return optimizer
        groups = parameter_groups(optimizer, self._module)
        return to_popart(optimizer, {n: groups[n] for n in self._trained & set(groups)})


def _one_batch(kind: str, samples: Any, size: int) -> dict[str, Tensor]:
    batch = {}
    for index, sample in enumerate(map(as_numpy, as_list(samples))):
        if size < 1 or not sample.ndim or not len(sample) or len(sample) % size:
            raise popart_exception(
                f"The sample for {kind}_{index} has shape {list(sample.shape)}, whose first size "
                f"must be a positive multiple of `batch_size`, which is {size}."
            )
        batch[f"{kind}_{index}"] = as_tensor(sample[:size])
    return batch


def _add_loss(model: onnx.ModelProto, index: int, loss: Any, samples: Mapping[str, Tensor]) -> Loss:
    torch = import_torch()
    output, target, name = (f"{kind}_{index}" for kind in ("output", "target", "loss"))
    if not (torch.is_tensor(loss) or callable(loss)):
        raise popart_exception(f"A loss must be a PyTorch loss or a tensor, got {loss!r:.80}.")
    for needed in [output] if torch.is_tensor(loss) else [output, target]:
        if needed not in samples:
            raise popart_exception(f"{name} needs {needed}, but there are only {list(samples)}.")
    if torch.is_tensor(loss):
        return IdentityLoss(output, name)
    # PopART's NllLoss takes probabilities. Negative outputs are log-probabilities, for PyTorch's.
    if isinstance(loss, torch.nn.NLLLoss) and not (samples[output] < 0).any():
        if loss.weight is not None:
            raise popart_exception("NllLoss has no class weights. Use `nn.CrossEntropyLoss`.")
        return NllLoss(output, target, name, loss.ignore_index)
    part = _export_loss(loss, {output: samples[output], target: samples[target]})
    model.graph.node.extend(
        onnx.compose.add_prefix(part, f"{name}/", rename_inputs=False).graph.node
    )
    return IdentityLoss(f"{name}/value", name)


def _export_loss(loss: Any, inputs: Mapping[str, Tensor]) -> onnx.ModelProto:
    torch = import_torch()

    def forward(output: Tensor, target: Tensor) -> Tensor:
        if isinstance(loss, torch.nn.L1Loss):  # The exporter does not support L1Loss.
            errors = (output - target).abs()
            return errors if loss.reduction == "none" else getattr(errors, loss.reduction)()
        return loss(output, target.long() if target.dtype == torch.int32 else target)

    wrapper = torch.nn.Module()
    wrapper.loss, wrapper.forward = loss, forward
    return _freeze_initializers(export(wrapper, inputs, ["value"], training=False))


def _freeze_initializers(model: onnx.ModelProto, but: Collection[str] = ()) -> onnx.ModelProto:
    """Turns initializers into constants, except for `but` and batch-norm running statistics."""
    norms = (node for node in model.graph.node if node.op_type == "BatchNormalization")
    kept = {*but, *(statistic for node in norms for statistic in node.input[3:])}
    transformer = GraphTransformer(model)
    transformer.convertInitializersToConstants(
        tensor.name for tensor in model.graph.initializer if tensor.name not in kept
    )
    return onnx.load_from_string(transformer.getModelProto())
