"""TensorFlow's Estimator and Graphcore's IPU programming model, on JAX."""

from ipu_estimator import hooks, metrics, summary, weights
from ipu_estimator.checkpoints.directory import latest_checkpoint
from ipu_estimator.checkpoints.saver import Saver
from ipu_estimator.checkpoints.warm_start_settings import WarmStartReport, WarmStartSettings
from ipu_estimator.estimator.estimators import IPUEstimator, IPUPipelineEstimator
from ipu_estimator.estimator.exporters import BestExporter, Exporter, FinalExporter, LatestExporter
from ipu_estimator.estimator.pipeline_spec import IPUPipelineEstimatorSpec
from ipu_estimator.estimator.specs import LOSS_METRIC_KEY, EstimatorSpec, IPUEstimatorSpec, ModeKeys
from ipu_estimator.estimator.validation import EvalSpec, TrainSpec, train_and_evaluate
from ipu_estimator.global_step import get_global_step
from ipu_estimator.hooks import NanLossDuringTrainingError
from ipu_estimator.run_config import IPURunConfig, RunConfig
from ipu_estimator.serving import serve
from ipu_estimator.strategy import IPUStrategy, IPUStrategyV1, ReduceOp, get_replica_context
from ipu_estimator.summaries.events import summary_iterator
from ipu_ops.export import ArrayType, Axis, load_exported

__all__ = [
    "LOSS_METRIC_KEY",
    "ArrayType",
    "Axis",
    "BestExporter",
    "EstimatorSpec",
    "EvalSpec",
    "Exporter",
    "FinalExporter",
    "IPUEstimator",
    "IPUEstimatorSpec",
    "IPUPipelineEstimator",
    "IPUPipelineEstimatorSpec",
    "IPURunConfig",
    "IPUStrategy",
    "IPUStrategyV1",
    "LatestExporter",
    "ModeKeys",
    "NanLossDuringTrainingError",
    "ReduceOp",
    "RunConfig",
    "Saver",
    "TrainSpec",
    "WarmStartReport",
    "WarmStartSettings",
    "get_global_step",
    "get_replica_context",
    "hooks",
    "latest_checkpoint",
    "load_exported",
    "metrics",
    "serve",
    "summary",
    "summary_iterator",
    "train_and_evaluate",
    "weights",
]
