"""Hooks: host code that runs before and after each device loop of `iterations_per_loop` steps."""

from ipu_estimator.hooks.base import (
    SessionRunArgs,
    SessionRunContext,
    SessionRunHook,
    SessionRunValues,
)
from ipu_estimator.hooks.monitoring import BestCheckpointHook, EarlyStoppingHook
from ipu_estimator.hooks.profiler import ProfilerHook
from ipu_estimator.hooks.saving import (
    CheckpointSaverHook,
    CheckpointSaverListener,
    StepCounterHook,
    SummarySaverHook,
)
from ipu_estimator.hooks.session import HookSession
from ipu_estimator.hooks.stopping import NanLossDuringTrainingError, NanTensorHook, StopAtStepHook
from ipu_estimator.hooks.tensor_logging import IPULoggingTensorHook, LoggingTensorHook

__all__ = [
    "BestCheckpointHook",
    "CheckpointSaverHook",
    "CheckpointSaverListener",
    "EarlyStoppingHook",
    "HookSession",
    "IPULoggingTensorHook",
    "LoggingTensorHook",
    "NanLossDuringTrainingError",
    "NanTensorHook",
    "ProfilerHook",
    "SessionRunArgs",
    "SessionRunContext",
    "SessionRunHook",
    "SessionRunValues",
    "StepCounterHook",
    "StopAtStepHook",
    "SummarySaverHook",
]
