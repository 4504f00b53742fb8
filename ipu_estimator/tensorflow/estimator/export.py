"""Writes an estimator's model as a SavedModel, which TensorFlow runs without this library."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from ipu_estimator.checkpoints.contents import Checkpoint
from ipu_estimator.tensorflow.estimator.model_graph import metric_ops
from ipu_estimator.tensorflow.estimator.specs import EstimatorSpec, ModeKeys
from ipu_estimator.tensorflow.graphs.markers import marker_of
from ipu_estimator.tensorflow.graphs.saving import restore
from ipu_estimator.tensorflow.graphs.serving import for_serving
from ipu_estimator.tensorflow.graphs.walking import describe, nested_ops
from ipu_estimator.tensorflow.private import exports
from ipu_estimator.tensorflow.private.graphs import compilable_graph
from ipu_ops.export import ExportFolder
from ipu_ops.files import PathLike, as_path

_v1 = tf.compat.v1
_MODES = (ModeKeys.TRAIN, ModeKeys.EVAL, ModeKeys.PREDICT)  # Each has the variables of the next.


class ExportMethods:
    """The three ways to ask an `Estimator` for an export."""

    def export_saved_model(
        self,
        export_dir_base: Any,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        checkpoint_path: PathLike | None = None,
        experimental_mode: str = ModeKeys.PREDICT,
    ) -> bytes:
        """Writes a SavedModel to a new folder under `export_dir_base`, and returns its path."""
        receivers = {experimental_mode: serving_input_receiver_fn}
        return self._export(export_dir_base, receivers, assets_extra, as_text, checkpoint_path)

    def export_savedmodel(
        self,
        export_dir_base: Any,
        serving_input_receiver_fn: Callable[[], Any],
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        checkpoint_path: PathLike | None = None,
        strip_default_attrs: bool = False,
    ) -> bytes:
        """TensorFlow 1's `export_saved_model`, which can keep attributes at their default."""
        receivers = {ModeKeys.PREDICT: serving_input_receiver_fn}
        arguments = assets_extra, as_text, checkpoint_path, strip_default_attrs
        return self._export(export_dir_base, receivers, *arguments)

    def experimental_export_all_saved_models(
        self,
        export_dir_base: Any,
        input_receiver_fn_map: Mapping[str, Callable[[], Any]],
        assets_extra: Mapping[str, Any] | None = None,
        as_text: bool = False,
        checkpoint_path: PathLike | None = None,
    ) -> bytes:
        """Writes one SavedModel that has a graph for each mode in `input_receiver_fn_map`."""
        arguments = assets_extra, as_text, checkpoint_path
        return self._export(export_dir_base, input_receiver_fn_map, *arguments)

    def _export(
        self, base: Any, receivers: Any, assets: Any, as_text: bool, path: Any, strip: bool = True
    ) -> bytes:
        raise NotImplementedError


def export_saved_model(
    base: Any,
    build_model: Callable[[Any, Any, str], EstimatorSpec],
    receiver_fns: Mapping[str, Callable[[], Any]],
    checkpoint: Checkpoint | None,
    seed: int | None,
    *,
    assets: Mapping[str, Any],
    as_text: bool,
    strip_default_attrs: bool,
) -> bytes:
    """Writes a graph for each mode of `receiver_fns`. Returns the new folder, starting with `base`.

    Args:
        build_model: Takes features, labels and the mode.
        checkpoint: With `None`, the variables get their initial values.
    """
    modes = [mode for mode in _MODES if callable(receiver_fns.get(mode))]
    if not modes:
        raise ValueError(
            f"An export needs an input receiver function for one of the modes {list(_MODES)}, but "
            f"got {receiver_fns!r:.200}. Pass the function itself, without calling it."
        )

    def fill(folder: Path) -> None:
        builder = _v1.saved_model.Builder(str(folder))
        for mode in modes:
            with compilable_graph(), for_serving():
                _v1.set_random_seed(seed)
                _v1.train.create_global_step()
                parts = _build(build_model, receiver_fns[mode](), mode)
                parts |= {"clear_devices": True, "strip_default_attrs": strip_default_attrs}
                if mode != modes[0]:
                    builder.add_meta_graph(**parts)
                    continue
                with _v1.Session() as session:
                    _restore(session, parts["saver"], checkpoint)
                    builder.add_meta_graph_and_variables(session, **parts)
        builder.save(as_text)

    sources = {name: os.fsdecode(path) for name, path in assets.items()}
    path = ExportFolder(os.fsdecode(base), sources).write(fill)
    if isinstance(folder := as_path(path), Path):
        path = os.path.join(os.fsdecode(base), folder.name)  # noqa: PTH118 (`Path` would drop "./")
    tf.get_logger().info("SavedModel written to: %s", path)
    return os.fsencode(path)


def _build(build_model: Callable[..., EstimatorSpec], receiver: Any, mode: str) -> dict[str, Any]:
    """Adds the model to the default graph. Returns the arguments of `add_meta_graph`."""
    if not hasattr(receiver, "receiver_tensors"):
        raise ValueError(
            "An input receiver function must return a `tf.estimator.export.ServingInputReceiver`, "
            f"got {receiver!r:.80}."
        )
    spec = build_model(receiver.features, getattr(receiver, "labels", None), mode)
    _check_has_no_markers(_v1.get_default_graph())
    metrics = {} if mode == ModeKeys.PREDICT else spec.eval_metric_ops
    metrics = {name: metric_ops(metric) for name, metric in metrics.items()}
    outputs = exports.export_outputs_for_mode(
        mode, spec.export_outputs, spec.predictions, spec.loss, metrics
    )
    alternatives = getattr(receiver, "receiver_tensors_alternatives", None)
    signatures = exports.build_all_signature_defs(
        receiver.receiver_tensors, outputs, alternatives, serving_only=mode == ModeKeys.PREDICT
    )
    if spec.train_op is not None and mode == ModeKeys.TRAIN:
        _v1.add_to_collection(exports.TRAIN_OP_KEY, spec.train_op)
    scaffold = spec.scaffold
    start = scaffold.local_init_op
    saver = scaffold.saver or _v1.train.Saver(sharded=True)
    saver.build()
    return {
        "tags": exports.EXPORT_TAG_MAP[mode],
        "signature_def_map": signatures,
        "assets_collection": _v1.get_collection(_v1.GraphKeys.ASSET_FILEPATHS),
        "main_op": tf.group(scaffold.default_local_init_op() if start is None else start),
        "saver": saver,
    }


def _check_has_no_markers(graph: tf.Graph) -> None:
    for op in graph.get_operations():
        if any(map(marker_of, [op, *nested_ops(op)])):
            raise ValueError(
                f"The model cannot be exported, since {describe(op)} needs the IPU runtime, and a "
                "SavedModel runs in TensorFlow alone. Leave that op out of the exported mode."
            )


def _restore(session: Any, saver: Any, checkpoint: Checkpoint | None) -> None:
    if checkpoint is None:
        session.run(_v1.global_variables_initializer())
        return
    try:
        restore(session, saver, checkpoint, f"of step {checkpoint.step}")
    except tf.errors.NotFoundError as error:
        raise ValueError(f"Could not load all requested variables. {error.message}") from error
