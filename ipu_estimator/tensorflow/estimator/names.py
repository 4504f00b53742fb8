"""The module paths of `tf.estimator`."""

import tensorflow as tf

from ipu_estimator.aliases import alias, publish
from ipu_estimator.estimator import exporters
from ipu_estimator.estimator.specs import LOSS_METRIC_KEY
from ipu_estimator.tensorflow.estimator import (
    early_stopping,
    extra_hooks,
    inputs,
    keras_models,
    old_files,
    receivers,
    tpu,
    training,
    warm_starts,
)
from ipu_estimator.tensorflow.estimator.canned import names as canned
from ipu_estimator.tensorflow.estimator.estimators import Estimator, call_logit_fn
from ipu_estimator.tensorflow.estimator.run_config import RunConfig, TaskType
from ipu_estimator.tensorflow.estimator.specs import EstimatorSpec, ModeKeys
from ipu_estimator.tensorflow.private import exports
from ipu_estimator.tensorflow.private.warm_starts import redirect_checkpoints

PATHS = ("tensorflow.estimator", "tensorflow.compat.v1.estimator")
_FROM_TRAIN = (
    "CheckpointSaverHook",
    "CheckpointSaverListener",
    "FeedFnHook",
    "FinalOpsHook",
    "GlobalStepWaiterHook",
    "LoggingTensorHook",
    "NanLossDuringTrainingError",
    "NanTensorHook",
    "ProfilerHook",
    "SecondOrStepTimer",
    "SessionRunArgs",
    "SessionRunContext",
    "SessionRunHook",
    "SessionRunValues",
    "StepCounterHook",
    "StopAtStepHook",
    "SummarySaverHook",
    "VocabInfo",
)
_OWN = (
    Estimator,
    EstimatorSpec,
    ModeKeys,
    RunConfig,
    exporters.BestExporter,
    exporters.Exporter,
    exporters.FinalExporter,
    exporters.LatestExporter,
    training.EvalSpec,
    training.TrainSpec,
    training.train_and_evaluate,
    warm_starts.WarmStartSettings,
)
_EXPORT = (
    exports.ClassificationOutput,
    exports.EvalOutput,
    exports.ExportOutput,
    exports.PredictOutput,
    exports.RegressionOutput,
    receivers.ServingInputReceiver,
    receivers.TensorServingInputReceiver,
    receivers.build_parsing_serving_input_receiver_fn,
    receivers.build_raw_serving_input_receiver_fn,
)
_EXPERIMENTAL = (
    call_logit_fn,
    early_stopping.make_early_stopping_hook,
    early_stopping.stop_if_higher_hook,
    early_stopping.stop_if_lower_hook,
    early_stopping.stop_if_no_decrease_hook,
    early_stopping.stop_if_no_increase_hook,
    extra_hooks.InMemoryEvaluatorHook,
    extra_hooks.make_stop_at_checkpoint_step_hook,
    receivers.build_raw_supervised_input_receiver_fn,
)


def install() -> None:
    """Publishes the names."""
    kept = {name: getattr(tf.compat.v1.train, name) for name in _FROM_TRAIN}
    for path in PATHS:
        publish(path, *_OWN, **kept)
        publish(f"{path}.export", *_EXPORT)
        publish(f"{path}.experimental", *_EXPERIMENTAL)
    for root in ("tensorflow", "tensorflow.compat.v1", "tensorflow.compat.v2"):
        publish(f"{root}.data.experimental", extra_hooks.CheckpointInputPipelineHook)
    redirect_checkpoints(warm_starts.readable_copy)
    canned.install()
    inputs.install()
    keras_models.install()
    tpu.install()
    old_files.install(
        publish(PATHS[1]),
        alias(PATHS[0], "tensorflow.compat.v2.estimator"),
        AVERAGE_LOSS_METRIC_KEY="average_loss",
        LOSS_METRIC_KEY=LOSS_METRIC_KEY,
        SupervisedInputReceiver=receivers.SupervisedInputReceiver,
        TaskType=TaskType,
        TrainOutput=exports.TrainOutput,
        build_all_signature_defs=exports.build_all_signature_defs,
        read_eval_metrics=early_stopping.read_eval_metrics,
    )
