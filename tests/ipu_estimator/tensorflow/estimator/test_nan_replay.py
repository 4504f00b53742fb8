"""TensorFlow's error for a NaN loss has a note that names the op."""

import numpy as np
import pytest
import tensorflow as tf

from ipu_estimator.estimator.engine import journal
from ipu_estimator.tensorflow.estimator.estimators import Estimator
from ipu_estimator.tensorflow.estimator.specs import EstimatorSpec

v1 = tf.compat.v1


def model_fn(features, mode):
    loss = tf.reduce_sum(tf.sqrt(features * v1.get_variable("w", initializer=1.0), name="root"))
    update = v1.train.GradientDescentOptimizer(0.01).minimize(loss, v1.train.get_global_step())
    return EstimatorSpec(mode, loss=loss, train_op=update)


@pytest.mark.parametrize(
    ("value", "cause", "is_large"),
    [(-1, "`sqrt` made NaN", False), (0, "gradients/root_grad", True), (np.nan, "input", False)],
)
def test_the_cause_is_named(tmp_path, monkeypatch, value, cause, is_large):
    if is_large:
        monkeypatch.setattr(journal, "STATE_BYTES", 4)
        monkeypatch.setattr(journal, "BATCH_BYTES", 1)
    data = np.ones((8, 2), "f4")
    data[3, 1] = value
    with pytest.raises(v1.train.NanLossDuringTrainingError) as caught:
        Estimator(model_fn, str(tmp_path)).train(lambda: tf.data.Dataset.from_tensor_slices(data))
    note = caught.value.__notes__[-1]
    assert cause in note
    assert "step 3 on replica 0" in note
