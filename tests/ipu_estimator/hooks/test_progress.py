"""Without a terminal, training reports its progress in plain lines."""

import contextlib
import logging
import re
import sys

import pytest
from estimator_support import numbers, summing, unsaved

from ipu_estimator.hooks import progress

LINE = r"train: step (\d+)/9, loss=([\d.]+), [\d,.]+ examples/s"


def lines(capsys, tmp_path, **settings):
    unsaved(summing, tmp_path, **settings).train(numbers(20), steps=9)
    return capsys.readouterr().err.splitlines()


def test_a_short_run_reports_its_first_and_last_steps(capsys, tmp_path):
    found = [re.fullmatch(LINE, line).groups() for line in lines(capsys, tmp_path)]
    assert found == [("1", "0"), ("9", "8")]


@pytest.mark.parametrize(
    ("limit", "steps"), [("_LEAST_SECONDS", [1, 5, 9]), ("_MOST_SECONDS", list(range(1, 10)))]
)
def test_the_interval_is_in_steps_within_limits(capsys, tmp_path, monkeypatch, limit, steps):
    monkeypatch.setattr(progress, limit, 0)
    found = lines(capsys, tmp_path, log_step_count_steps=4)
    assert [int(re.fullmatch(LINE, line)[1]) for line in found] == steps


@contextlib.contextmanager
def configured(name, level):
    logger, handler = logging.getLogger(name), logging.StreamHandler(sys.stderr)
    before = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    yield
    logger.setLevel(before)
    logger.removeHandler(handler)


@pytest.mark.parametrize(
    ("name", "level", "logged", "written"),
    [("", "INFO", 2, 0), ("", "WARNING", 0, 2), ("ipu_estimator", "WARNING", 0, 0)],
)
def test_lines_give_way_to_the_users_logging(capsys, tmp_path, name, level, logged, written):
    with configured(name, level):
        text = "\n".join(lines(capsys, tmp_path))
    assert (text.count("loss = "), text.count("loss=")) == (logged, written)


def test_no_interval_means_no_lines(capsys, tmp_path):
    assert not lines(capsys, tmp_path, log_step_count_steps=None)
