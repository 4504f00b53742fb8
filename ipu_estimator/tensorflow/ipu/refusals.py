"""The parts of Graphcore's TensorFlow that are missing here.

Each can be imported, so that an unused import does not stop a program, and raises when it is used.
"""

from typing import Any, NoReturn

import tensorflow as tf

_POPLAR = (
    "It runs C++ code that is written for Poplar. Write the operation with TensorFlow ops, and its "
    "gradient with `tf.custom_gradient`."
)
_JOBS = "Use replicas, and start a job of several processes with `ipu-estimator launch`."
_EXPORT = "Export the model with `tf.saved_model.save` or `Estimator.export_saved_model`."
_GRADIENTS = "Get the gradients from `tf.gradients` or a `tf.GradientTape`."
_SCALING = "Use `tf.keras.mixed_precision.LossScaleOptimizer`."
_SHARDS = "Combine the tensors with ordinary ops, such as `tf.concat` and `tf.add_n`."
_HOROVOD = "allgather allreduce broadcast init local_rank local_size rank shutdown size"

# A module under `tensorflow.python.ipu`, its names, and what to do instead.
REFUSED = (
    ("ops.custom_ops", "codelet_expression_op cpu_user_operation precompiled_user_op", _POPLAR),
    ("ops.application_compile_op", "experimental_application_compile_op", _EXPORT),
    ("ops.embedded_runtime", "embedded_runtime_call embedded_runtime_start", _EXPORT),
    ("ops.embedded_runtime", "embedded_runtime_stop", _EXPORT),
    ("ops.f8_ops", "Format QuarterTensor convert_from_f8 convert_to_f8", "Use float16."),
    ("ops.f8_ops", "create_metadata f8_conv_1d f8_conv_2d f8_conv_3d f8_matmul", "Use float16."),
    ("ops.grad_util_ops", "capture_upstream_gradients", _GRADIENTS),
    ("ops.internal_ops", "fifo", "Pass earlier values along as arguments of the loop."),
    ("ops.slicing_ops", "sequence_slice_pack sequence_slice_unpack", "Use `sequence_slice`."),
    ("ops.within_replica_ops", "all_gather all_reduce reduce_scatter", _SHARDS),
    ("eager.backprop", "GradientCaptureContext GradientCaptureTape", _GRADIENTS),
    ("serving", "export_keras export_pipeline export_single_step", _EXPORT),
    ("dataset_extractor", "dataset_extractor export_variables", _EXPORT),
    ("ipu_multi_worker_strategy", "IPUMultiWorkerStrategy IPUMultiWorkerStrategyV1", _JOBS),
    ("horovod", _HOROVOD, _JOBS),
    ("horovod.ipu_horovod_strategy", "IPUHorovodStrategy IPUHorovodStrategyV1", _JOBS),
    ("horovod.ipu_multi_replica_strategy", "IPUMultiReplicaStrategy", _JOBS),
    ("horovod.popdist_strategy", "PopDistStrategy", _JOBS),
    ("distributed", _HOROVOD, _JOBS),
    ("distributed.popdist_strategy", "PopDistStrategy", _JOBS),
    ("keras.layers", "CaptureActivationGradients CaptureUpstreamGradients", _GRADIENTS),
    ("keras.layers", "ConvertFromF8 ConvertToF8", "Use float16."),
    ("keras.layers", "EffectiveTransformer", "Use `tf.keras.layers.MultiHeadAttention`."),
    ("keras.optimizers", "ALSOptimizer AutomaticLossScalingOptimizer", _SCALING),
)


def refusal(path: str, name: str, advice: str) -> Any:
    """Returns a function that raises, or a class that does if `name` has a capital letter."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        message = f"`ipu.{path.removeprefix('ops.')}.{name}` is not supported. {advice}"
        raise tf.errors.UnimplementedError(None, None, message)

    return type(name, (), {"__new__": refuse}) if name[0].isupper() else refuse
