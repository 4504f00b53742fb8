"""TensorFlow programs with a `model_dir` at a URL that TensorFlow itself cannot open."""

import numpy as np
from stores import PASSWORD, each_failure, new_url, stored_under
from tensorflow_support import (
    assert_same_weights,
    batches,
    classifier,
    tf,
    train_in_session,
    v1,
    weights_of,
)

from ipu_estimator.checkpoints.directory import read_newest, write_checkpoint
from ipu_estimator.checkpoints.storage import Bundle, Checkpoint
from ipu_estimator.checkpoints.survey import survey_checkpoints
from ipu_ops.files import as_path, local_copy


def serving():
    features = {"x": v1.placeholder(tf.float32, [None, 4])}
    return tf.estimator.export.ServingInputReceiver(features, features)


def test_training_resumes_evaluates_exports_and_warm_starts(tmp_path):
    url, config = new_url(), tf.estimator.RunConfig(save_checkpoints_steps=2, keep_checkpoint_max=1)
    tf.estimator.Estimator(classifier, url, config).train(batches(50), steps=2)
    model = tf.estimator.Estimator(classifier, url, config)
    exporter = tf.estimator.BestExporter("best", serving)
    _, (export,) = tf.estimator.train_and_evaluate(
        model,
        tf.estimator.TrainSpec(batches(50), 4),
        tf.estimator.EvalSpec(batches(50, 1), exporters=exporter),
    )
    assert_same_weights(weights_of(model), train_in_session(classifier, batches(50), 4)[0])
    assert [(x["step"], x["problem"]) for x in survey_checkpoints(as_path(url))] == [(4, None)]
    assert [x["global_step"] for x in exporter._history(model, {})] == [4]
    with local_copy(as_path(export.decode())) as copy:
        assert v1.saved_model.contains_saved_model(str(copy))
    assert not any(PASSWORD.encode() in x for x in (export, *stored_under(url).values()))

    warm = tf.estimator.Estimator(classifier, tmp_path, warm_start_from=url)
    assert warm.evaluate(batches(50, 1))["loss"] == model.evaluate(batches(50, 1))["loss"]


def test_a_store_that_fails_while_a_checkpoint_is_rewritten_keeps_a_whole_one():
    def write(url, meta_graph):
        checkpoint = Checkpoint(1, {"w": np.arange(9)}, bundle=Bundle(frozenset("w"), meta_graph))
        write_checkpoint(url, checkpoint, keep_max=1, keep_every_n_hours=None)

    failures = each_failure(lambda url: write(url, b"old"), lambda url: write(url, b"new"))
    found = [read_newest(url)[1] for url, _ in failures]
    assert {tuple(x.variables["w"]) for x in found} == {tuple(range(9))}
    assert {x.bundle.meta_graph for x in found} == {b"old", b"new"}
