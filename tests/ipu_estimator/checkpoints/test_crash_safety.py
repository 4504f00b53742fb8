"""Damaged checkpoints, failed writes, signals, rival trainers and non-finite values."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Crash, CrashAt, estimator, numbers, scalars, summing
from hypothesis import given
from hypothesis import strategies as st
from paths import SUPPORT
from tensorboard.backend.event_processing import plugin_event_accumulator

import ipu_ops
from ipu_estimator import EstimatorSpec, NanLossDuringTrainingError, hooks, latest_checkpoint
from ipu_estimator.checkpoints import storage
from ipu_estimator.checkpoints.directory import read_newest, write_checkpoint
from ipu_estimator.checkpoints.storage import Checkpoint
from ipu_ops import errors

TOTAL = sum(range(8))


class At(hooks.SessionRunHook):
    """Calls a function before the loop that starts at `step`."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def before_run(self, run_context):
        if run_context.session.step == self.step:
            self.action()


def crashed(directory, step=6, **settings):
    model = estimator(summing, directory, 2, save_checkpoints_steps=2, **settings)
    with pytest.raises(Crash):
        model.train(numbers(8), [CrashAt(step)], max_steps=8)
    return model


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "truncated data": lambda p: edit(next(p.glob("*/total/c*")), lambda data: data[:3]),
    "flipped data": lambda p: edit(next(p.glob("*/total/c*")), lambda data: b"\1" + data[1:]),
    "missing data": shutil.rmtree,
    "truncated index": lambda p: edit(Path(f"{p}.index"), lambda data: data[:99]),
    "changed position": lambda p: edit(
        Path(f"{p}.index"), lambda data: data.replace(b'"position": 6', b'"position": 7')
    ),
    "missing index": lambda p: Path(f"{p}.index").unlink(),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_damaged_newest_checkpoint_is_named_and_skipped(kind, tmp_path):
    model = crashed(tmp_path)
    DAMAGE[kind](tmp_path / "model.ckpt-6")
    with pytest.warns(UserWarning, match=r"damaged checkpoint \S+ckpt-6 .*ckpt-4"):
        model.train(numbers(8), max_steps=8)
    assert model.get_variable_value("total") == TOTAL


@pytest.mark.parametrize("kind", ["flipped data", "missing index"])
def test_with_all_damaged_nothing_starts_afresh(kind, tmp_path):
    model = crashed(tmp_path, keep_checkpoint_max=2)
    for step in (4, 6):
        DAMAGE[kind](tmp_path / f"model.ckpt-{step}")
    before = sorted(tmp_path.rglob("*"))
    for call in (model.train, model.evaluate):
        with pytest.raises(errors.InvalidArgumentError, match="Every checkpoint"):
            call(numbers(8))
    assert sorted(tmp_path.rglob("*")) == before


def test_checkpoints_are_found_without_their_list(tmp_path):
    crashed(tmp_path)
    (tmp_path / "checkpoint").unlink()
    assert latest_checkpoint(tmp_path).endswith("ckpt-6")


@pytest.fixture(scope="module")
def two_checkpoints(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two")
    for step in (1, 2):
        checkpoint = Checkpoint(step, {"w": np.full(2, step)}, extras={"position": step})
        write_checkpoint(directory, checkpoint, keep_max=None, keep_every_n_hours=None)
    return directory


@given(data=st.data())
def test_no_flipped_bit_gives_wrong_contents(two_checkpoints, data):
    files = [*two_checkpoints.glob("*-2.index"), *two_checkpoints.glob("*-2/**/*")]
    file = data.draw(
        st.sampled_from([two_checkpoints / "checkpoint", *sorted(filter(Path.is_file, files))])
    )
    original = file.read_bytes()
    flipped = bytearray(original)
    flipped[data.draw(st.integers(0, len(original) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    file.write_bytes(flipped)
    try:
        with warnings.catch_warnings(action="ignore"):
            _, found = read_newest(two_checkpoints)
    finally:
        file.write_bytes(original)
    assert found.variables["w"].tolist() == [found.step] * 2 == [found.extras["position"]] * 2


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("operation", ["fsync", "replace"])
def test_a_failed_write_is_raised_and_harms_nothing(code, operation, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    def break_the_disk():
        latest_checkpoint(tmp_path)
        monkeypatch.setattr(os, operation, fail)

    model = estimator(summing, tmp_path, 2, save_checkpoints_steps=2, keep_checkpoint_max=1)
    with pytest.raises(OSError, match=r"Could not write .*ckpt-6") as raised:
        model.train(numbers(8), [At(4, break_the_disk)], max_steps=8)
    monkeypatch.undo()
    assert raised.value.errno == code
    assert model.get_variable_value("global_step") == 4
    assert model.train(numbers(8), max_steps=8).get_variable_value("total") == TOTAL


def test_training_goes_on_during_a_write(tmp_path, monkeypatch):
    later_loop, store = threading.Event(), storage.EncodedCheckpoint.store
    overlapped = []

    def slow_store(self, prefix):
        overlapped.append(later_loop.wait(60))
        store(self, prefix)

    monkeypatch.setattr(storage.EncodedCheckpoint, "store", slow_store)
    estimator(summing, tmp_path, 2).train(numbers(8), [At(4, later_loop.set)])
    assert overlapped == [True, True]


def test_a_second_trainer_is_refused_and_an_evaluator_is_not(tmp_path):
    rival, seen = estimator(summing, tmp_path), []
    probe = f"import fcntl; fcntl.lockf(open({str(tmp_path / '.trainer.lock')!r}, 'w'), 6)"

    def beside():
        with pytest.raises(errors.FailedPreconditionError, match="Another `train`"):
            rival.train(numbers(8))
        seen.append(rival.evaluate(numbers(8))["global_step"])
        seen.append(subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode)

    estimator(summing, tmp_path, 2, save_checkpoints_steps=2).train(numbers(8), [At(4, beside)])
    assert seen == [4, 1]
    assert rival.train(numbers(1)).get_variable_value("global_step") == 9


def test_ctrl_c_saves_and_then_interrupts(tmp_path):
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    model = estimator(summing, tmp_path, 2)
    with pytest.raises(KeyboardInterrupt):
        model.train(numbers(8), [At(2, lambda: signal.raise_signal(signal.SIGINT))], max_steps=8)
    assert [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)] == handlers
    assert model.get_variable_value("global_step") == 4
    assert model.train(numbers(8), max_steps=8).get_variable_value("total") == TOTAL


def test_an_earlier_handler_that_returns_lets_training_go_on(tmp_path):
    model, seen = estimator(summing, tmp_path, 1, save_checkpoints_steps=4), []
    earlier = signal.signal(signal.SIGTERM, lambda *_: seen.append(latest_checkpoint(tmp_path)))
    try:
        model.train(numbers(8), [At(2, lambda: signal.raise_signal(signal.SIGTERM))], max_steps=8)
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert seen == [str(tmp_path / "model.ckpt-3")]
    assert sorted(path.stem[-1] for path in tmp_path.glob("*.index")) == list("0348")
    assert model.get_variable_value("total") == TOTAL


def test_sigterm_saves_although_the_input_has_stalled(tmp_path):
    script = """
import os, signal, sys, threading
import numpy as np
from estimator_support import estimator, summing

def data():
    yield from np.arange(5, dtype="f")[:, None]
    threading.Event().wait()

from ipu_estimator import hooks
class Terminate(hooks.SessionRunHook):
    def before_run(self, context):
        if context.session.step == 4:
            os.kill(os.getpid(), signal.SIGTERM)

estimator(summing, sys.argv[1], 2).train(data, [Terminate()], max_steps=8)
"""
    command = [sys.executable, "-c", script, tmp_path]
    ended = subprocess.run(command, cwd=SUPPORT, timeout=120)
    assert ended.returncode == -signal.SIGTERM
    model = estimator(summing, tmp_path, 2)
    assert model.get_variable_value("global_step") == 5
    model.train(lambda: iter(np.arange(8, dtype="f")[:, None]), max_steps=8)
    assert model.get_variable_value("total") == TOTAL


def test_tensorboard_shows_no_step_twice(tmp_path):
    model = estimator(summing, tmp_path, save_checkpoints_steps=4, save_summary_steps=1)
    for step in (3, 7):
        with pytest.raises(Crash):
            model.train(numbers(8), [CrashAt(step)], max_steps=8)
    model.train(numbers(8), max_steps=8)
    assert scalars(tmp_path, "loss") == [(step, step) for step in range(8)]
    served = plugin_event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    assert [event.step for event in served.Tensors("loss")] == list(range(8))


def test_an_infinite_loss_names_its_first_step(tmp_path):
    model = estimator(summing, tmp_path, 4, replicas=2)
    with pytest.raises(NanLossDuringTrainingError, match="infinite at step 1"):
        model.train(lambda: list(np.float32([0, 1, 2, np.inf, 4, np.nan, 6, 7])[:, None]))
    assert model.get_variable_value("global_step") == 0


def test_a_last_update_that_ruins_a_weight_is_not_saved(tmp_path):
    def model_fn(features, mode):
        w = ipu_ops.get_variable("w", initializer=[1.0, -np.inf])
        loss = jnp.sqrt(w[0])
        optimizer = ipu_ops.optimizers.GradientDescentOptimizer(2.0)
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    model = estimator(model_fn, tmp_path, save_checkpoints_steps=1)
    with pytest.raises(NanLossDuringTrainingError, match="'w' is not finite after step 1"):
        model.train(numbers(2))
    assert model.get_variable_value("w").tolist() == [0, -np.inf]
