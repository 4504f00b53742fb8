import itertools
import json
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ipu_estimator import IPUStrategy
from ipu_ops import Dataset, IPUInfeedQueue, errors, repeat
from ipu_ops.feeds import benchmarks
from ipu_ops.utils import dataset_benchmark, infeed_benchmark


def through_infeed(dataset, *args, **kwargs):
    return infeed_benchmark(IPUInfeedQueue(dataset), *args, **kwargs)


either = pytest.mark.parametrize("measure", [dataset_benchmark, through_infeed])


@pytest.mark.parametrize(("measure", "width"), [(dataset_benchmark, 8), (through_infeed, 4)])
@given(epochs=st.integers(1, 3), length=st.integers(1, 40), batch=st.integers(1, 5))
def test_each_epoch_counts_its_elements_and_bytes(measure, width, epochs, length, batch):
    data = Dataset.from_tensor_slices({"x": np.zeros((7, 3)), "y": np.arange(7)})
    report = json.loads(measure(data.repeat().batch(batch), epochs, length, print_stats=False))
    counts = [(e["elements_processed"], e["total_bytes_processed"]) for e in report["epochs"]]
    assert counts == [(length, length * batch * 4 * width)] * epochs


@either
def test_rates_follow_from_the_clock(measure, monkeypatch, capsys):
    monkeypatch.setattr(benchmarks, "perf_counter", itertools.count(0, 2).__next__)
    data = (np.zeros(250, np.float32) for _ in range(10))
    stats = {
        "elements_processed": 5,
        "total_bytes_processed": 5000,
        "time_elapsed": 2,
        "elements_per_second": 2.5,
        "bandwidth": pytest.approx(2.5e-6),
    }
    assert json.loads(measure(data, 2, np.int64(5))) == {"epochs": [stats, stats]}
    assert capsys.readouterr().out.splitlines()[1] == "Epoch 2/2: 2.5 elements/s, 2.5e-06 GB/s"


@either
@pytest.mark.parametrize("available", [0, 7])
def test_running_out_gives_both_counts(measure, available, capsys):
    with pytest.raises(errors.OutOfRangeError, match=f"needs 10 elements, and {available} were"):
        measure(Dataset.range(available), 2, 5, print_stats=False)
    assert capsys.readouterr().out == ""


@either
def test_an_error_in_the_data_comes_through_and_leaves_no_thread(measure):
    before = set(threading.enumerate())
    with pytest.raises(ZeroDivisionError):
        measure(Dataset.range(9).map(lambda x: 1 // (3 - int(x))), 1, 9)
    assert set(threading.enumerate()) <= before


@either
def test_a_strategys_scope_changes_nothing(measure):
    with IPUStrategy().scope():
        report = json.loads(measure(Dataset.range(9), 1, 3, print_stats=False))
    assert report["epochs"][0]["elements_processed"] == 3


def test_the_queue_keeps_its_position():
    queue = IPUInfeedQueue(Dataset.range(10))
    assert repeat(2, lambda total, x: total + x, [0], queue) == 0 + 1
    infeed_benchmark(queue, 1, 10)
    assert repeat(2, lambda total, x: total + x, [0], queue) == 2 + 3


def test_an_infeed_refuses_a_short_batch_as_a_program_would():
    with pytest.raises(ValueError, match="drop_remainder"):
        through_infeed(Dataset.range(5).batch(2), 1, 3)


def test_bad_arguments():
    data = Dataset.range(5)
    with pytest.raises(ValueError, match="number_of_epochs"):
        dataset_benchmark(data, 0, 1)
    with pytest.raises(TypeError, match="elements_per_epochs"):
        through_infeed(data, 1, 2.5)
    with pytest.raises(TypeError, match="dataset_benchmark"):
        infeed_benchmark(data, 1, 1)
    with pytest.raises(TypeError, match="infeed_benchmark"):
        dataset_benchmark(IPUInfeedQueue(data), 1, 1)
