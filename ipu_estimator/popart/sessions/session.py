"""The sessions that run and train ONNX models. Anchors are the tensors that a run returns."""

import contextlib
import copy
import functools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
import onnx

import ipu_ops
from ipu_estimator.popart.errors import (
    OutOfMemoryException,
    as_popart_errors,
    check_type,
    popart_exception,
    popart_runtime_error,
)
from ipu_estimator.popart.keywords import old_keywords
from ipu_estimator.popart.models.files import completed, read_model
from ipu_estimator.popart.models.snapshots import save_snapshot
from ipu_estimator.popart.models.tensor_info import InputShapeInfo, TensorInfo
from ipu_estimator.popart.names import is_state
from ipu_estimator.popart.optimizers.descriptions import Optimizer
from ipu_estimator.popart.sessions import reports
from ipu_estimator.popart.sessions.effects import unshare_statistics
from ipu_estimator.popart.sessions.job import Job
from ipu_estimator.popart.sessions.losses import Loss
from ipu_estimator.popart.sessions.placement import NodePlacement, place
from ipu_estimator.popart.sessions.program import SessionProgram, session_program
from ipu_estimator.popart.sessions.saved_state import SavedState, copy_for_state
from ipu_estimator.popart.sessions.stepio import IStepIO, PyStepIO, PyStepIOCallback, SyntheticIO
from ipu_estimator.popart.sessions.weights import PyWeightsIO
from ipu_estimator.popart.settings.dataflow import DataFlow
from ipu_estimator.popart.settings.devices import DeviceConnectionType, DeviceInfo, DeviceType
from ipu_estimator.popart.settings.option_types import IrSerializationFormat, SyntheticDataMode
from ipu_estimator.popart.settings.options import SessionOptions
from ipu_estimator.popart.settings.patterns import Patterns
from ipu_ops.files import PathLike
from ipu_ops.onnx.loading import ModelSource
from ipu_ops.profiling.report import as_text, execution_report, overflow_message

_with_old_keywords = old_keywords(dataFeed="dataFlow", passes="patterns", losses="loss")


class Session:
    """The base of the sessions. Used directly, it runs inference on a device from `setDevice`."""

    @_with_old_keywords
    def __init__(
        self,
        fnModel: ModelSource,
        dataFlow: DataFlow,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        *,
        loss: str | Sequence[Loss] = (),
        optimizer: Optimizer | None = None,
        deviceInfo: DeviceInfo | None = None,
    ) -> None:
        check_type("dataFlow", dataFlow, DataFlow)
        check_type("inputShapeInfo", inputShapeInfo, InputShapeInfo | None)
        check_type("patterns", patterns, Patterns | None)
        check_type("userOptions", userOptions, SessionOptions | None)
        check_type("loss", loss, str | list | tuple)
        self.dataFlow = dataFlow
        options = userOptions or SessionOptions()
        logger = options.compilationProgressLogger  # The user's logger must not be copied.
        self._options = copy.deepcopy(options, {id(logger): logger})
        self._is_synthetic = options.syntheticDataMode is not SyntheticDataMode.Off
        self._store = ipu_ops.VariableStore()
        self._device: DeviceInfo | None = None
        self._report: dict[str, Any] | None = None
        self._is_prepared = self._is_uploaded = self._is_seeded = self._has_run = False
        self._pending_uploads: set[str] = set()  # The upload methods that the user must call.
        with self._entered():
            self._original, folder = read_model(fnModel)
            self._folder = folder or Path.cwd()
            unshare_statistics(self._original)
            proto = completed(self._original, self._folder)
            self._job = Job(proto, dataFlow, self._options, inputShapeInfo, loss, optimizer)
            if deviceInfo is None:
                self._program = session_program(self._job, NodePlacement())
            else:
                self.setDevice(deviceInfo)

    def setDevice(self, deviceInfo: DeviceInfo) -> None:
        """Places the model on a device. Call `prepareDevice` afterwards, before running."""
        check_type("deviceInfo", deviceInfo, DeviceInfo)
        job, ipus = self._job, deviceInfo.numIpus
        with self._entered():
            placement = place(job, ipus, lambda: SessionProgram(job, NodePlacement()).types)
            self._program = session_program(job, placement)
        self._device, self._is_prepared = deviceInfo, False
        self._report, self._has_run = None, False

    def getInfo(self, id: str) -> TensorInfo:
        """Returns the type and shape that a tensor has in one micro-batch."""
        program, state = self._program, self._job.weights.stateful
        types: dict[str, Any] = {**state, **program.types, **program.streams.anchors}
        if id not in types:
            raise popart_exception(f"This session computes no tensor {id!r}.")
        return TensorInfo(types[id].dtype, list(types[id].shape))

    def initAnchorArrays(self) -> dict[str, np.ndarray]:
        """Returns an array of zeros for each tensor that the `DataFlow` asks `run` to return."""
        streams = self._program.streams
        return {
            name: np.zeros(streams.anchor_shape(name), row.dtype)
            for name, row in streams.anchors.items()
        }

    def prepareDevice(self, loadEngine: bool = True) -> None:
        """Compiles the model. `loadEngine` has no effect."""
        options, device = self._options, self._device
        if device is None:
            raise popart_exception("The session has no device. Call `setDevice` first.")
        if options.replicatedGraphCount > 1 and not options.enableReplicatedGraphs:
            raise popart_exception(
                f"`replicatedGraphCount` is {options.replicatedGraphCount}, but "
                "`enableReplicatedGraphs` is False. Enable it, or leave the count at 1."
            )
        self._program.placement.check_fits(device.numIpus // self._job.batching.replicas)
        if device.enforceMemory and not self._job.is_on("debug.allowOutOfMemory"):
            report = self._estimate()
            if not report["memory"]["fits"]:
                raise OutOfMemoryException(overflow_message(report), report)
        if device.connectionType is DeviceConnectionType.OnDemand:
            device.attach()
        self._is_prepared = True
        if not (self._job.model.training and self._job.weights.host):
            self.weightsFromHost()
        self._log_progress(0)
        if options.compileEngine:
            with self._entered():
                self._program.program.compile()
        self._log_progress(options.compilationProgressTotal)

    def run(self, stepio: IStepIO, debugName: str = "") -> None:
        """Runs `batchesPerStep` batches, reading inputs from `stepio` and writing outputs to it."""
        if not isinstance(stepio, PyStepIO):  # That is quicker than a test for the abstract class.
            check_type("stepio", stepio, IStepIO)
        if not (self._has_run and self._is_uploaded) or self._pending_uploads:
            self._require_runnable()
        if self._is_synthetic:
            stepio = self._synthetic
        if self._has_run and self._program.program.direct:  # It needs nothing of `_entered`.
            self._program.run(stepio)
            return
        # A callback's inputs may depend on the outputs of earlier micro-batches.
        is_stepwise = isinstance(stepio, PyStepIOCallback) and self._job.batching.steps > 1
        with self._entered():
            (self._program.stepwise if is_stepwise else self._program).run(stepio)
        self._has_run = True

    def setRandomSeed(self, seedValue: int) -> None:
        """Seeds the random numbers that dropout and the other random operators use."""
        with self._entered():
            ipu_ops.utils.reset_ipu_seed(seedValue)
            if updater := self._job.weights.updater:
                updater.seed(int(seedValue))
        self._is_seeded = True

    def weightsFromHost(self) -> None:
        """Copies the host's weights and optimizer state to the device."""
        self._require_prepared("weightsFromHost")
        with self._entered():
            if self._job.weights.upload():
                self._program = session_program(self._job, self._program.placement)
        if self._job.model.training and not self._is_seeded:
            # Training that resumes from a file must not draw the earlier session's numbers again.
            self.setRandomSeed(self._job.weights.checksum())
        self._is_uploaded = True
        self._pending_uploads.discard("weightsFromHost")

    def weightsToHost(self) -> None:
        """Copies the device's weights and optimizer state to the host."""
        self._require_prepared("weightsToHost")
        self._download()

    def readWeights(self, weightsIo: PyWeightsIO) -> None:
        """Fills the arrays of `weightsIo` from the host's weights. Call `weightsToHost` first."""
        check_type("weightsIo", weightsIo, PyWeightsIO)
        with self._entered():
            self._job.weights.read(weightsIo)

    def writeWeights(self, weightsIo: PyWeightsIO) -> None:
        """Replaces the host's weights with those in `weightsIo`. `weightsFromHost` uploads them."""
        check_type("weightsIo", weightsIo, PyWeightsIO)
        with self._entered():
            self._job.weights.write(weightsIo)
        self._pending_uploads.add("weightsFromHost")

    def modelToHost(self, fn: PathLike) -> None:
        """Saves the model to the ONNX file `fn`, with the current weights and optimizer state."""
        if self._is_uploaded:
            self._require_uploaded("modelToHost", self._pending_uploads & {"weightsFromHost"})
        self._download()
        weights, options = self._job.weights, self._options
        omits_state = options.disableGradAccumulationTensorStreams
        omits_state |= options.disableOptimizerStateTensorStreams
        values = {id: x for id, x in weights.host.items() if not (omits_state and is_state(id))}
        model = self._original
        if weights.updater:
            model = copy_for_state(model, values, weights.updater)
        save_snapshot(model, self._folder, values, fn)

    def resetHostWeights(
        self,
        modelProtoOrFilename: ModelSource,
        ignoreWeightsInModelWithoutCorrespondingHostWeight: bool = False,
    ) -> None:
        """Replaces the host's weights with those of a model. `weightsFromHost` uploads them."""
        is_training = self._job.model.training
        if self._options.constantWeights and not is_training:
            raise popart_exception(
                "The weights of this session are constants. To replace them, make it with the "
                "option `constantWeights` set to False."
            )
        with self._entered():
            model = completed(*read_model(modelProtoOrFilename))
            unshare_statistics(model)
            state = SavedState.take_from(model)
            self._job.weights.reset(
                {t.name: onnx.numpy_helper.to_array(t) for t in model.graph.initializer},
                state,
                ignore_unknown=ignoreWeightsInModelWithoutCorrespondingHostWeight,
            )
        self._is_uploaded &= not is_training
        self._pending_uploads.add("weightsFromHost")

    def getGraphReport(self, useCbor: bool = False) -> bytes:
        """Returns memory and cycle estimates as JSON. `memory.byTile.total` is bytes per tile."""
        return reports.encoded(self._prepared_report("getGraphReport"), useCbor)

    def getExecutionReport(self, useCbor: bool = False, resetProfile: bool = True) -> bytes:
        """Returns JSON whose `simulation` key estimates a run's cycles. Ignores `resetProfile`."""
        report = self._prepared_report("getExecutionReport")
        return reports.encoded(execution_report(report), useCbor)

    def getSummaryReport(self, resetProfile: bool = True) -> str:
        """Returns the memory and cycle estimates as readable text. Ignores `resetProfile`."""
        return as_text(self._prepared_report("getSummaryReport"))

    def getSerializedGraph(self) -> bytes:
        """Returns the nodes of the forward graph and their placement on IPUs, as JSON."""
        self._require_prepared("getSerializedGraph")
        return self._serializeIr().encode()

    def getTensorTileMap(self) -> dict[str, list[list[tuple[int, int]]]]:
        """Returns, for each forward tensor, the `(start, stop)` element ranges on each tile.

        This is an estimate, which spreads a tensor evenly over the first IPU that uses it.
        """
        target = self._prepared_report("getTensorTileMap")["target"]
        homes: dict[str, int] = {}
        for step in self._job.model.graph.steps:
            for name in (*step.proto.input, *step.proto.output):
                homes.setdefault(name, self._program.placement.ipus.get(step, 0))
        return {
            name: reports.spread(math.prod(self._program.types[name].shape), ipu, target)
            for name, ipu in homes.items()
            if name in self._program.types
        }

    def getCycleCount(self, id: str = "") -> int:
        """Returns the estimated cycles of one run.

        If `id` is `"inner_ipu_<n>"`, returns the cycles of one micro-batch on IPU n instead.
        """
        if not self._options.instrumentWithHardwareCycleCounter:
            raise popart_exception(
                "Cycles are counted only with the option `instrumentWithHardwareCycleCounter`."
            )
        if not self._has_run:
            raise popart_exception("Call `run` before `getCycleCount`.")
        counts = reports.cycle_counts(self._job, self._prepared_report("getCycleCount"))
        if id not in counts:
            raise popart_exception(
                f"There is no cycle counter {id!r}. `hardwareInstrumentations` gives {[*counts]}."
            )
        return max(1, round(counts[id]))

    def _serializeIr(self, format: IrSerializationFormat = IrSerializationFormat.JSON) -> str:
        check_type("format", format, IrSerializationFormat)
        program = self._program
        return reports.graph_json(self._job.model.graph, program.placement, program.types)

    def _prepared_report(self, method: str) -> dict[str, Any]:
        self._require_prepared(method)
        return self._estimate()

    def _estimate(self) -> dict[str, Any]:
        if self._report is None:
            assert self._device is not None
            with self._entered():
                self._report = reports.estimate(self._job, self._program.placement, self._device)
        return self._report

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        with self._store, jax.enable_x64(True), as_popart_errors():
            yield

    @functools.cached_property
    def _synthetic(self) -> SyntheticIO:
        return SyntheticIO(self._options.syntheticDataMode, self._job.model.inputs)

    def _log_progress(self, done: int) -> None:
        if callable(logger := self._options.compilationProgressLogger):
            logger(done, self._options.compilationProgressTotal)

    def _download(self) -> None:
        if self._is_uploaded:  # Until then, the host's copy is the newer one.
            with self._entered():
                self._job.weights.download()
            self._pending_uploads.discard("weightsFromHost")

    @staticmethod
    def _require_uploaded(method: str, pending: set[str]) -> None:
        if pending:
            raise popart_runtime_error(
                f"`{method}` would leave out changes that were made on the host. Call "
                f"`{min(pending)}` to apply them first."
            )

    def _require_runnable(self) -> None:
        self._require_prepared("run")
        assert self._device is not None
        if self._device.type is DeviceType.OfflineIpu or not self._options.compileEngine:
            raise popart_runtime_error(
                "A session cannot run on an offline device, or with `compileEngine` off."
            )
        if not self._is_uploaded:
            raise popart_runtime_error("Call `weightsFromHost` before `run`.")
        self._require_uploaded("run", self._pending_uploads)

    def _require_prepared(self, method: str) -> None:
        if not self._is_prepared:
            raise popart_runtime_error(f"Call `prepareDevice` before `{method}`.")


class InferenceSession(Session):
    """Runs an ONNX model. Each call of `run` processes `dataFlow.batchesPerStep()` batches.

    The constructor checks the model, `dataFlow` and the options. `prepareDevice` compiles.

    Args:
        fnModel: A serialised model, or the path of one.
        patterns: Has no effect.
        name: Has no effect.
        loss: `Loss` objects, whose outputs `dataFlow` can then ask for.
    """

    @_with_old_keywords
    def __init__(
        self,
        fnModel: ModelSource,
        dataFlow: DataFlow,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "inference",
        *,
        loss: Sequence[Loss] = (),
    ) -> None:
        check_type("deviceInfo", deviceInfo, DeviceInfo)
        arguments = fnModel, dataFlow, inputShapeInfo, patterns, userOptions
        super().__init__(*arguments, loss=loss, deviceInfo=deviceInfo)


class TrainingSession(Session):
    """Trains every float initializer that the loss depends on. See `InferenceSession`.

    Args:
        loss: The id of a scalar tensor, or a list of `Loss` objects.
    """

    @_with_old_keywords
    def __init__(
        self,
        fnModel: ModelSource,
        dataFlow: DataFlow,
        loss: str | Sequence[Loss],
        optimizer: Optimizer,
        deviceInfo: DeviceInfo,
        inputShapeInfo: InputShapeInfo | None = None,
        patterns: Patterns | None = None,
        userOptions: SessionOptions | None = None,
        name: str = "training",
    ) -> None:
        check_type("optimizer", optimizer, Optimizer)
        check_type("deviceInfo", deviceInfo, DeviceInfo)
        self._staged: Optimizer | None = None
        arguments = fnModel, dataFlow, inputShapeInfo, patterns, userOptions
        super().__init__(*arguments, loss=loss, optimizer=optimizer, deviceInfo=deviceInfo)
        assert self._job.weights.updater is not None
        self._updater = self._job.weights.updater

    def updateOptimizerFromHost(self, optimizer: Optimizer) -> None:
        """Switches to `optimizer`'s non-constant hyperparameters, without recompiling.

        Optimizer state, such as momentum, is kept.
        """
        self.updateOptimizer(optimizer)
        self.optimizerFromHost()

    def updateOptimizer(self, optimizer: Optimizer) -> None:
        """Checks a new optimizer, which takes effect when `optimizerFromHost` is called."""
        check_type("optimizer", optimizer, Optimizer)
        self._updater.check(optimizer)
        self._staged = copy.deepcopy(optimizer)
        self._pending_uploads.add("optimizerFromHost")

    def optimizerFromHost(self) -> None:
        """Applies the optimizer from `updateOptimizer`, if there is one."""
        staged, self._staged = self._staged, None
        self._pending_uploads.discard("optimizerFromHost")
        if staged is not None:
            with self._entered():
                self._job.weights.replace_optimizer(staged)
