"""Graphcore's PopART interface: build, transform, train and run ONNX models."""

import importlib as _importlib
import types as _types

import ipu_ops.onnx  # noqa: F401 (first, to say how to install `onnx` if it is missing)

# isort: split
from ipu_estimator.popart import builder, session, tensorinfo
from ipu_estimator.popart.errors import (
    OutOfMemoryException,
    popart_exception,
    popart_internal_exception,
    popart_runtime_error,
    poplar_exception,
    poplar_runtime_error,
    poplibs_exception,
)
from ipu_estimator.popart.models.annotations import RecomputeType
from ipu_estimator.popart.models.builder import Builder, reshape_const
from ipu_estimator.popart.models.graphcore import ScatterReduction
from ipu_estimator.popart.models.namespace import (
    defaultAiGraphcoreOpset,
    defaultAiOnnxMlOpset,
    defaultAiOnnxOpset,
)
from ipu_estimator.popart.models.numerics import NumericsReport
from ipu_estimator.popart.models.supported import OperatorIdentifier, getSupportedOperations
from ipu_estimator.popart.models.tensor_info import DataType, InputShapeInfo, TensorInfo
from ipu_estimator.popart.models.transformer import GraphTransformer
from ipu_estimator.popart.names import PREFIX_FUNCTIONS as _PREFIX_FUNCTIONS
from ipu_estimator.popart.optimizers.descriptions import SGD, Adam, Adaptive, ConstSGD, Optimizer
from ipu_estimator.popart.optimizers.values import (
    AdamMode,
    AdaptiveMode,
    ClipNormSettings,
    OptimizerValue,
    OptimizerValueMap,
    SGDAccumulatorAndMomentum,
    WeightDecayMode,
)
from ipu_estimator.popart.session import PrepareDeviceException
from ipu_estimator.popart.sessions.losses import IdentityLoss, L1Loss, Loss, NllLoss
from ipu_estimator.popart.sessions.session import InferenceSession, Session, TrainingSession
from ipu_estimator.popart.sessions.stepio import IStepIO, PyStepIO, PyStepIOCallback
from ipu_estimator.popart.sessions.weights import PyWeightsIO
from ipu_estimator.popart.settings.dataflow import (
    AnchorReturnType,
    AnchorReturnTypeId,
    DataFlow,
    InputSettings,
)
from ipu_estimator.popart.settings.devices import (
    DeviceConnectionType,
    DeviceInfo,
    DeviceManager,
    DeviceSelectionCriterion,
    DeviceType,
    SyncPattern,
)
from ipu_estimator.popart.settings.hints import (
    AccumulateOuterFragmentSettings,
    AutodiffSettings,
    BatchSerializationSettings,
    ReplicatedCollectivesSettings,
)
from ipu_estimator.popart.settings.locations import (
    CommGroup,
    TensorLocation,
    TensorLocationSettings,
    VariableSettings,
)
from ipu_estimator.popart.settings.logs import VERSION as _VERSION
from ipu_estimator.popart.settings.logs import getLogger, versionString
from ipu_estimator.popart.settings.option_types import (
    AccumulateOuterFragmentSchedule,
    AutodiffStitchStrategy,
    BatchSerializationBatchSchedule,
    BatchSerializationMethod,
    BatchSerializationTransformContext,
    CommGroupType,
    DotCheck,
    ExchangeStrategy,
    ExecutionPhaseIOSchedule,
    ExecutionPhaseSchedule,
    InitType,
    Instrumentation,
    IrSerializationFormat,
    MeanReductionStrategy,
    MergeVarUpdateType,
    RecomputationType,
    ReductionType,
    ReplicatedStreamMode,
    ReplicatedTensorSharding,
    SubgraphCopyingStrategy,
    SyntheticDataMode,
    TensorStorage,
    TileSet,
    VariableRetrievalMode,
    VirtualGraphMode,
)
from ipu_estimator.popart.settings.options import (
    AutomaticLossScalingSettings,
    ExecutionPhaseSettings,
    SessionOptions,
)
from ipu_estimator.popart.settings.patterns import Patterns, PatternsLevel

__version__ = _VERSION

__all__ = [
    "SGD",
    "AccumulateOuterFragmentSchedule",
    "AccumulateOuterFragmentSettings",
    "Adam",
    "AdamMode",
    "Adaptive",
    "AdaptiveMode",
    "AnchorReturnType",
    "AnchorReturnTypeId",
    "AutodiffSettings",
    "AutodiffStitchStrategy",
    "AutomaticLossScalingSettings",
    "BatchSerializationBatchSchedule",
    "BatchSerializationMethod",
    "BatchSerializationSettings",
    "BatchSerializationTransformContext",
    "Builder",
    "ClipNormSettings",
    "CommGroup",
    "CommGroupType",
    "ConstSGD",
    "DataFlow",
    "DataType",
    "DeviceConnectionType",
    "DeviceInfo",
    "DeviceManager",
    "DeviceSelectionCriterion",
    "DeviceType",
    "DotCheck",
    "ExchangeStrategy",
    "ExecutionPhaseIOSchedule",
    "ExecutionPhaseSchedule",
    "ExecutionPhaseSettings",
    "GraphTransformer",
    "IStepIO",
    "IdentityLoss",
    "InferenceSession",
    "InitType",
    "InputSettings",
    "InputShapeInfo",
    "Instrumentation",
    "IrSerializationFormat",
    "L1Loss",
    "Loss",
    "MeanReductionStrategy",
    "MergeVarUpdateType",
    "NllLoss",
    "NumericsReport",
    "OperatorIdentifier",
    "Optimizer",
    "OptimizerValue",
    "OptimizerValueMap",
    "OutOfMemoryException",
    "Patterns",
    "PatternsLevel",
    "PrepareDeviceException",
    "PyStepIO",
    "PyStepIOCallback",
    "PyWeightsIO",
    "RecomputationType",
    "RecomputeType",
    "ReductionType",
    "ReplicatedCollectivesSettings",
    "ReplicatedStreamMode",
    "ReplicatedTensorSharding",
    "SGDAccumulatorAndMomentum",
    "ScatterReduction",
    "Session",
    "SessionOptions",
    "SubgraphCopyingStrategy",
    "SyncPattern",
    "SyntheticDataMode",
    "TensorInfo",
    "TensorLocation",
    "TensorLocationSettings",
    "TensorStorage",
    "TileSet",
    "TrainingSession",
    "VariableRetrievalMode",
    "VariableSettings",
    "VirtualGraphMode",
    "WeightDecayMode",
    "builder",
    "defaultAiGraphcoreOpset",
    "defaultAiOnnxMlOpset",
    "defaultAiOnnxOpset",
    "getLogger",
    "getSupportedOperations",
    "popart_exception",
    "popart_internal_exception",
    "popart_runtime_error",
    "poplar_exception",
    "poplar_runtime_error",
    "poplibs_exception",
    "reshape_const",
    "session",
    "tensorinfo",
    "versionString",
]

globals().update(_PREFIX_FUNCTIONS)
__all__.extend(_PREFIX_FUNCTIONS)


def __getattr__(name: str) -> _types.ModuleType:
    if name in ("torch", "writer"):
        return _importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
