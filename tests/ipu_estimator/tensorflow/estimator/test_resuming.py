"""The weights do not depend on where training was interrupted, or on the lengths of its loops."""

import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import noisy_model
import numpy as np
import pytest
from noisy_model import LAST_STEP, AtStep, input_fn, make
from tensorflow_support import (
    assert_same_weights,
    batches,
    classifier,
    tf,
    train_in_session,
    v1,
    weights_of,
)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return weights_of(make(folder, tf_random_seed=1).train(input_fn, steps=LAST_STEP))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGKILL.")
@pytest.mark.usefixtures("default_emitter")  # The one that the killed process has.
def test_a_killed_run_resumes_to_the_same_bits(tmp_path):
    child = subprocess.run([sys.executable, noisy_model.__file__, tmp_path], capture_output=True)
    assert child.returncode == -signal.SIGKILL, child.stderr.decode()
    estimator = make(tmp_path)
    assert estimator.get_variable_value("global_step") == 20
    estimator.train(input_fn, max_steps=LAST_STEP)
    with np.load(tmp_path / "at_death.npz") as expected:
        assert_same_weights(weights_of(estimator), dict(expected), 0)


def test_loops_of_one_step_and_ctrl_c_change_no_bit(tmp_path, unbroken):
    estimator = make(tmp_path, tf_random_seed=1, save_checkpoints_steps=7)
    interrupt = AtStep(11, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        estimator.train(input_fn, [interrupt], max_steps=LAST_STEP)
    assert estimator.get_variable_value("global_step") == 11
    assert_same_weights(weights_of(estimator.train(input_fn, max_steps=LAST_STEP)), unbroken, 0)


def test_the_input_hook_continues_the_data_between_calls(tmp_path):
    estimator = tf.estimator.Estimator(classifier, tmp_path)
    for steps in (3, 2):
        hook = tf.data.experimental.CheckpointInputPipelineHook(estimator)
        estimator.train(batches(), [hook], steps)
    assert_same_weights(weights_of(estimator), train_in_session(classifier, batches(), 5)[0])


def test_threads_share_an_estimator_and_leave_no_graph_or_thread(tmp_path):
    graphs = []

    def model_fn(features, labels, mode):
        graphs.append(weakref.ref(v1.get_default_graph()))
        return classifier(features, labels, mode)

    estimator = tf.estimator.Estimator(model_fn, tmp_path).train(batches(10), steps=2)
    threads, expected = threading.active_count(), estimator.evaluate(batches(10, epochs=1))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(estimator.evaluate, [batches(10, epochs=1)] * 2)) == [expected] * 2
    next(estimator.predict(batches(10)))
    gc.collect()
    assert [graph() is None for graph in graphs] == [True] * 5
    assert threading.active_count() <= threads + 1


def test_options_that_need_a_tensorflow_session_are_refused(tmp_path):
    class Impatient(v1.train.SessionRunHook):
        def before_run(self, run_context):
            return v1.train.SessionRunArgs(None, options=v1.RunOptions(timeout_in_ms=5))

    with pytest.raises(ValueError, match="timeout_in_ms"):
        tf.estimator.Estimator(classifier, tmp_path).train(batches(), [Impatient()])
