"""The report of one call of `train`, `evaluate` or `predict`."""

import contextlib
import itertools
import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TypeVar

from ipu_estimator.estimator.engine.session import EstimatorSession
from ipu_estimator.hooks import ProfilerHook
from ipu_ops.devices import active_config, hosts
from ipu_ops.profiling.measuring import Stopwatch, summarize
from ipu_ops.profiling.report import make_report, write_report

T = TypeVar("T")

_logger = logging.getLogger("ipu_estimator")


@contextlib.contextmanager
def reporting(session: EstimatorSession, watch: Stopwatch, model_dir: str) -> Iterator[None]:
    """Writes the report after a call that ends normally, if one is wanted.

    `watch` has run since the call began, because only the trace tells whether the spec has a
    `ProfilerHook`. If nobody asks, it is cancelled here, before any step.
    """
    has_hook = any(isinstance(hook, ProfilerHook) for hook in session.hooks)
    with session.model.entered():
        is_wanted = has_hook or active_config().reports.profiling
    if not (is_wanted and hosts.is_chief()):
        watch.cancel()
    yield
    if watch.is_cancelled:
        return
    with session.model.entered():
        measured, mode = summarize(watch, steps=session.steps_run), session.model.mode
        report = make_report(session.model.main.program, mode) | {"measured": measured}
    path = Path(model_dir, "reports", f"{mode}.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    write_report(path, report)
    _logger.info("%s The report is in %s", measured["verdict"], path)


def timing(items: Generator[T, None, None], watch: Stopwatch) -> Iterator[T]:
    """Runs the stopwatch while an item is made, and not while the caller uses it."""
    with contextlib.closing(items):
        while not watch.is_cancelled:
            with watch.running():
                made = list(itertools.islice(items, 1))
            if not made:
                return
            yield made.pop()
        yield from items
