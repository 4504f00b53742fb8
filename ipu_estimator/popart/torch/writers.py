"""Classes that save a PyTorch model as ONNX and also run it in PyTorch, to compare results."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ipu_estimator.popart.errors import popart_exception
from ipu_estimator.popart.models import files
from ipu_estimator.popart.models.tensor_info import InputShapeInfo
from ipu_estimator.popart.models.transformer import GraphTransformer
from ipu_estimator.popart.optimizers.descriptions import SGD, Optimizer
from ipu_estimator.popart.settings.dataflow import DataFlow
from ipu_estimator.popart.torch.export import (
    Module,
    Tensor,
    as_list,
    as_numpy,
    as_tensor,
    check_module,
    export,
    import_torch,
)
from ipu_ops.files import PathLike


class NetWriter:
    """The base of classes that save a model as ONNX and run it in the framework that defined it."""

    def __init__(
        self,
        inNames: Sequence[str],
        outNames: Sequence[str],
        optimizer: Optimizer | None,
        dataFlow: DataFlow,
        inputShapeInfo: InputShapeInfo,
    ) -> None:
        self.inNames, self.outNames = inNames, outNames
        self.optimizer, self.dataFlow, self.inputShapeInfo = optimizer, dataFlow, inputShapeInfo

    def saveModel(self, fnModel: PathLike) -> None:
        """Writes the model, with its current weights, as an ONNX file."""
        raise NotImplementedError(f"{type(self).__name__} does not define `saveModel`.")

    def train(self, inMap: Mapping[str, Any]) -> None:
        """Trains on the input arrays `inMap`, making `dataFlow.batchesPerStep()` updates."""
        raise NotImplementedError(f"{type(self).__name__} does not define `train`.")

    def infer(self, inMap: Mapping[str, Any]) -> dict[str, list[np.ndarray]]:
        """Runs the model on the arrays in `inMap`, and returns each batch's outputs, by name."""
        raise NotImplementedError(f"{type(self).__name__} does not define `infer`.")


class PytorchNetWriter(NetWriter):
    """Saves and runs a PyTorch module that takes a list and whose first output is the loss.

    Args:
        optimizer: A PopART `SGD`. `train` copies its `default*` values to PyTorch's SGD.
        inputShapeInfo: The type and shape of each input in one batch.
    """

    def __init__(
        self,
        inNames: Sequence[str],
        outNames: Sequence[str],
        optimizer: Optimizer | None,
        dataFlow: DataFlow,
        inputShapeInfo: InputShapeInfo,
        module: Module,
        samplesPerBatch: int,
    ) -> None:
        check_module("module", module)
        super().__init__(inNames, outNames, optimizer, dataFlow, inputShapeInfo)
        self.module, self.samplesPerBatch = module, samplesPerBatch
        self._sgd: Any = None

    def saveModel(self, fnModel: PathLike) -> None:
        """Saves the module as an ONNX file, traced in evaluation mode.

        If any input has an integer type, the model's int64 tensors are saved as int32.
        """
        inputs = {
            name: self._tensor(name, np.zeros(self.inputShapeInfo.get(name).shape()))
            for name in self.inNames
        }
        model = export(self.module, inputs, self.outNames, training=False, takes_list=True)
        if any(x.dtype == import_torch().int64 for x in inputs.values()):
            transformer = GraphTransformer(model)
            transformer.convertINT64ToINT32(clip=True)
            model, _ = files.read_model(transformer.getModelProto())
        files.save_model(model, None, fnModel)

    def train(self, inMap: Mapping[str, Any]) -> None:
        sgd = self._torch_sgd()
        self.module.train()
        for batch in self._batches(inMap):
            sgd.zero_grad()
            as_list(self.module(batch))[0].sum().backward()
            sgd.step()

    def infer(self, inMap: Mapping[str, Any]) -> dict[str, list[np.ndarray]]:
        self.module.eval()
        with import_torch().no_grad():
            outputs = [as_list(self.module(batch)) for batch in self._batches(inMap)]
        return {name: [as_numpy(row[i]) for row in outputs] for i, name in enumerate(self.outNames)}

    def _torch_sgd(self) -> Any:
        if not isinstance(sgd := self.optimizer, SGD):
            raise popart_exception(f"`train` needs a popart SGD or ConstSGD, got {sgd!r:.80}.")
        self._sgd = self._sgd or import_torch().optim.SGD(self.module.parameters())
        self._sgd.param_groups[0].update(
            lr=sgd.learningRates().getDefault().val(),
            momentum=sgd.momentums().getDefault().val(),
            dampening=sgd.dampenings().getDefault().val(),
            weight_decay=sgd.weightDecays().getDefault().val(),
            nesterov=bool(sgd.nesterovs().getDefault().val()),
        )
        return self._sgd

    def _batches(self, arrays: Mapping[str, Any]) -> Iterator[list[Tensor]]:
        count, stacks = self.dataFlow.batchesPerStep(), []
        for name in self.inNames:
            if name not in arrays:
                raise popart_exception(f"`inMap` has no array for the input {name!r}.")
            array, info = as_numpy(arrays[name]), self.inputShapeInfo.get(name)
            if array.size != count * info.nelms():
                raise popart_exception(
                    f"The input {name!r} needs {count * info.nelms()} elements for {count} batches "
                    f"of shape {info.shape()}, but got {array.size}."
                )
            stacks.append(self._tensor(name, array.reshape(count, *info.shape())))
        return map(list, zip(*stacks, strict=True))

    def _tensor(self, name: str, array: np.ndarray) -> Tensor:
        """Converts an input to a tensor. Integers become int64, as PyTorch's indices must be."""
        dtype = np.dtype(self.inputShapeInfo.get(name).data_type_lcase())
        return as_tensor(array.astype(np.int64 if dtype.kind in "iu" else dtype))
