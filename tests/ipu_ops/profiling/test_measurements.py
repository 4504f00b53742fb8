import gzip
import json
import logging
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from estimator_support import Crash, CrashAt, estimator, numbers, summing, unsaved
from hypothesis import given
from hypothesis import strategies as st

import ipu_ops
from ipu_estimator import IPUEstimator, IPURunConfig, IPUStrategy, RunConfig, hooks
from ipu_ops.execution import stopwatch
from ipu_ops.execution.stopwatch import Part, Stopwatch, timed
from ipu_ops.profiling import measure
from ipu_ops.profiling.measuring import verdict
from ipu_ops.profiling.report import read_report

PARTS = ["compile", "inputWait", "compute", "outfeed", "checkpoints", "other"]


def measured(directory, mode):
    return read_report(directory / "reports" / f"{mode}.json")["measured"]


def traces(directory):
    return sorted(Path(directory).glob("plugins/profile/*/perfetto_trace.json.gz"))


def retraces(caplog):
    return [line for line in caplog.messages if line.startswith("Tracing")]


@pytest.fixture
def clock(monkeypatch):
    """Stands in for the stopwatch's clock, and moves only when it is told to."""

    class Clock:
        now = 0.0

        def perf_counter(self):
            return self.now

    monkeypatch.setattr(stopwatch, "time", clock := Clock())
    return clock


MARKS = st.recursive(
    st.integers(0, 9), lambda inner: st.tuples(st.sampled_from(Part), st.lists(inner, max_size=3))
)


@given(MARKS)
def test_a_moment_belongs_to_the_innermost_mark(clock, marks):
    expected = dict.fromkeys(Part, 0)

    def spend(item, part):
        if isinstance(item, int):
            clock.now += item
            expected[part] += item
            return
        with timed(item[0]):
            for inner in item[1]:
                spend(inner, item[0])

    with Stopwatch().running() as outer, Stopwatch().running() as inner:
        spend(marks, Part.OTHER)
    clock.now += 100
    assert outer.read() == inner.read() == expected


def test_waiting_for_input_is_compute_until_the_device_is_idle(clock):
    class Busy:
        def is_ready(self):
            return clock.now >= 3

    class Silence:
        def wait(self, seconds):
            clock.now += seconds

    with Stopwatch().running() as watch:
        stopwatch.dispatched(Busy())
        while clock.now < 5:
            stopwatch.wait_for_input(Silence(), 0.1)
    assert watch.read()[Part.COMPUTE] == pytest.approx(3, abs=0.002)
    assert watch.read()[Part.INPUT] == pytest.approx(clock.now - 3, abs=0.002)


def test_nothing_waits_for_the_device_unless_it_is_measured(tmp_path, monkeypatch):
    waits = []
    monkeypatch.setattr(jax, "block_until_ready", waits.append)
    model = unsaved(summing, tmp_path).train(numbers(2))
    assert not waits
    assert not (tmp_path / "reports").exists()
    with measure():
        model.train(numbers(2))
    assert len(waits) == 2


def test_a_slow_input_fn_is_input_bound(tmp_path, caplog):
    def slow():
        time.sleep(0.2)

        def batches():
            for _ in range(2):
                time.sleep(0.3)
                yield np.ones(1)

        return batches()

    model = unsaved(summing, tmp_path / "é x").train(numbers(1))  # Compiling would hide a sleep.
    with caplog.at_level(logging.INFO):
        model.train(slow, hooks=[hooks.ProfilerHook()])
    result = measured(tmp_path / "é x", "train")
    assert result["steps"] == 2
    assert result["seconds"]["inputWait"] >= 0.4
    assert result["verdict"].startswith("Input-bound")
    assert any(result["verdict"] in line for line in caplog.messages)
    assert not traces(model.model_dir)


def test_profiling_reports_each_mode_and_the_parts_add_up(tmp_path):
    class Slow(hooks.SessionRunHook):
        def end(self, session):
            time.sleep(0.05)

    options = ipu_ops.utils.create_ipu_config(profiling=True)
    options = ipu_ops.utils.auto_select_ipus(options, 1)
    model = IPUEstimator(summing, tmp_path, RunConfig(IPURunConfig(2, options)))
    start = time.perf_counter()
    model.train(numbers(4), hooks=[Slow()])
    elapsed = time.perf_counter() - start
    model.evaluate(numbers(3))
    assert len(list(model.predict(numbers(5)))) == 5

    results = [measured(tmp_path, mode) for mode in ("train", "eval", "infer")]
    assert [result["steps"] for result in results] == [4, 3, 5]
    for result in results:
        assert list(result["seconds"]) == PARTS
        assert sum(result["seconds"].values()) == pytest.approx(result["wallSeconds"])
    assert all(seconds > 0 for seconds in results[0]["seconds"].values())
    assert results[0]["seconds"]["other"] >= 0.05
    assert results[0]["wallSeconds"] <= elapsed


def test_predict_does_not_time_its_consumer(tmp_path, clock):
    model = estimator(summing, tmp_path).train(numbers(1))
    for _ in model.predict(numbers(3), hooks=[hooks.ProfilerHook()]):
        clock.now += 1
    assert measured(tmp_path, "infer")["wallSeconds"] == 0


def test_measure_writes_a_report_for_each_distinct_program(tmp_path):
    def step(x):
        return x + 1

    with measure(tmp_path / "new") as measurement:
        for size in (1, 1, 2):
            ipu_ops.compile(step, [np.ones(size)])
    assert measurement.measured["steps"] == 3
    assert measurement.measured["seconds"]["compile"] > 0
    reports = {path.name: read_report(path) for path in (tmp_path / "new").iterdir()}
    assert reports.keys() == {"step.json", "step-2.json"}
    assert reports["step.json"]["measured"] == measurement.measured


@pytest.mark.parametrize(
    ("seconds", "pattern"),
    [
        ({Part.INPUT: 3, Part.COMPUTE: 1}, ["Input-bound", "75%"]),
        ({Part.INPUT: 1, Part.COMPUTE: 9}, ["Compute-bound", "90%"]),
        ({Part.COMPUTE: 1, Part.CHECKPOINTS: 4}, ["Compute-bound", "checkpoints took 80%"]),
        ({}, ["No program ran", "no verdict"]),
    ],
)
def test_verdicts(seconds, pattern):
    assert verdict(seconds).startswith(pattern[0])
    assert pattern[1] in verdict(seconds)


@pytest.mark.parametrize(
    ("arguments", "loops"),
    [({"profile_batch": (4, 5)}, [2]), ({"profile_batch": 2}, [1]), ({"save_steps": 6}, [1, 1])],
)
def test_traces_cover_the_loops_with_the_chosen_steps(tmp_path, arguments, loops):
    class Mark(hooks.SessionRunHook):
        def before_run(self, run_context):
            with jax.profiler.TraceAnnotation("a loop"):
                pass

    model = unsaved(summing, tmp_path, 2).train(numbers(2))
    model.train(numbers(8), hooks=[hooks.ProfilerHook(**arguments), Mark()])
    events = [json.loads(gzip.decompress(path.read_bytes())) for path in traces(tmp_path)]
    assert [[e.get("name") for e in t["traceEvents"]].count("a loop") for t in events] == loops
    assert len(list(tmp_path.glob("plugins/profile/*/*.xplane.pb"))) == len(loops)


def test_the_profiler_stops_after_an_exception(tmp_path):
    hook = hooks.ProfilerHook(output_dir=tmp_path / "traces", profile_batch=(1, 9))
    for count in (1, 2):  # A profiler that still ran would refuse the second start.
        with pytest.raises(Crash):
            unsaved(summing, tmp_path).train(numbers(3), hooks=[hook, CrashAt(0)])
        assert len(traces(tmp_path / "traces")) == count


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"profile_batch": (3, 2)}, ValueError),
        ({"profile_batch": 1.5}, TypeError),
        ({"profile_batch": 1, "save_steps": 1}, ValueError),
    ],
)
def test_bad_steps_are_refused(arguments, error):
    with pytest.raises(error, match="profile_batch"):
        hooks.ProfilerHook(**arguments)


def test_a_new_trace_names_the_argument_that_changed(caplog):
    def step(batch, training=True):
        return batch["x"]

    caplog.set_level(logging.INFO, "ipu_ops")
    run, two, three = IPUStrategy().run, np.ones(2, "f4"), np.ones(3, "i4")
    for x, training in [(two, True), (two, True), (three, True), (three, False), (two, True)]:
        run(step, [{"x": x}], {"training": training})
    assert retraces(caplog) == [
        "Tracing `step` again: `batch['x']` was float32[2] and is now int32[3].",
        "Tracing `step` again: `training` was True and is now False.",
    ]


def test_an_estimator_names_the_batch_that_changed(tmp_path, caplog):
    caplog.set_level(logging.INFO, "ipu_estimator")
    unsaved(summing, tmp_path).train(numbers(3, batch=2)).train(numbers(3, batch=3))
    assert retraces(caplog) == [
        "Tracing `summing` again: `features` was float32[2] and is now float32[1]."
    ]
