"""Writes the profiling report of one call of `train`, `evaluate` or `predict`."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator
from typing import TypeVar

from ipu_estimator.estimator.engine.call import EstimatorCall
from ipu_estimator.hooks import ProfilerHook
from ipu_ops.extend import System, hosts
from ipu_ops.files import as_path
from ipu_ops.profiling.measuring import Stopwatch, summarize
from ipu_ops.profiling.report import make_report, write_report

T = TypeVar("T")

_logger = logging.getLogger("ipu_estimator")


@contextlib.contextmanager
def reporting(call: EstimatorCall, stopwatch: Stopwatch, model_dir: str) -> Iterator[None]:
    """Writes a profiling report after the `with` block, if a hook or the configuration wants one.

    `stopwatch` is already running, since a `ProfilerHook` from `model_fn` is known only after
    tracing. If no report is wanted, `stopwatch` is cancelled. A block that raises gets no report.
    """
    has_hook = any(isinstance(hook, ProfilerHook) for hook in call.session.hooks)
    with call.model.entered():
        is_wanted = has_hook or System.current().config.reports.profiling
    if not (is_wanted and hosts.is_chief()):
        stopwatch.cancel()
    yield
    if stopwatch.is_cancelled:
        return
    with call.model.entered():
        measured, mode = summarize(stopwatch, steps=call.session.steps_run), call.model.mode
        report = make_report(call.model.main.program, mode) | {"measured": measured}
    write_report(path := as_path(model_dir) / "reports" / f"{mode}.json", report)
    _logger.info("%s The report is in %s", measured["verdict"], path)


def timing(items: Generator[T, None, None], stopwatch: Stopwatch) -> Iterator[T]:
    """Yields from `items`, timing the generator's work but not the caller's work between items."""
    with contextlib.closing(items):
        while not stopwatch.is_cancelled:
            with stopwatch.running():
                made = list(itertools.islice(items, 1))
            if not made:
                return
            yield made.pop()
        yield from items
