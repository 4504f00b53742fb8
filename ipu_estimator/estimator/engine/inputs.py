"""The input data of one call of `train`, `evaluate` or `predict`."""

import contextlib
import contextvars
import secrets
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from ipu_estimator.estimator.engine.input_changes import BatchCheck, fingerprint_change
from ipu_estimator.estimator.engine.input_seeds import InputSeeds
from ipu_estimator.estimator.specs import ModeKeys
from ipu_estimator.run_config import RunConfig
from ipu_ops import IPUInfeedQueue, errors
from ipu_ops.extend import ElementSpec, Prefetcher, hosts

_SEED_STRIDE = 0x9E3779B97F4A7C15  # Odd and large, so that nearby seeds and steps never collide.


class Input:
    """Reads the batches that an `input_fn` returns, and saves and restores the position in them.

    A "place" is such a position, as the JSON dict that a checkpoint stores. If `open` gets no
    place, a queue or iterator that the user holds continues from its first unconsumed batch, and an
    exhausted queue restarts.

    Args:
        steps: The most steps that the call will run. No batch for a later step is read ahead.
        first_step: The global step at which training begins. The shuffle order depends on it.

    Attributes:
        element: The structure, shapes and dtypes of a full batch.
        is_on_demand: Whether reading ahead is off because a batch may depend on earlier results,
            as when a generator feeds `predict`.
    """

    reader: Prefetcher
    element: ElementSpec
    is_on_demand = False

    def __init__(
        self,
        make_source: Callable[[], Any],
        config: RunConfig,
        mode: str = ModeKeys.TRAIN,
        steps: int | None = None,
        first_step: int = 0,
    ) -> None:
        self._make_source, self._config, self.mode = make_source, config, mode
        self._first_step = first_step
        self._batches = steps and steps * config.ipu_run_config.num_replicas
        self._source: Any = None  # Keeps an iterator alive, which the prefetcher does not.
        self._cleanup = contextlib.ExitStack()
        self._fingerprint: dict[str, Any] | None = None
        self._recorded_seeds: dict[str, Any] = {}
        self._may_be_reused = self._has_warned = False
        if (depth := config.ipu_run_config.prefetch_depth) is not None:
            IPUInfeedQueue((), prefetch_depth=depth)  # Validates the otherwise unused option.

    def open(self, place: dict[str, Any] | None = None) -> None:
        """Calls `input_fn`, and moves to a checkpoint's `place` in the data if one is given."""
        self._context = contextvars.copy_context()
        self._connect(place)
        self.element, self._fingerprint = self.reader.spec, None
        if place:
            self._resume(place)
        self.reader.share(self._config.ipu_run_config.num_replicas)
        self.is_on_demand = self.mode == ModeKeys.PREDICT and self.reader.is_live
        self.reader.limit_read_ahead(0 if self.is_on_demand else self._batches)

    def place(self) -> dict[str, Any]:
        """Returns the current position in the data, as a JSON dict that `open` accepts."""
        reader, history = self.reader, self.reader.history
        state = reader.state
        if state and "problem" in state:
            self._warn_of_replay(state["problem"])
            state = None
        return {
            **reader.order,
            "position": reader.position,
            "state": state,
            "fingerprint": self._current_fingerprint(),
            "checksums": history and history.checksums(),
            "seeds": history and history.origin,
        }

    @contextlib.contextmanager
    def reopened(self, patience: float) -> Iterator[Prefetcher]:
        """Yields a second reader of the same data in the same order, leaving this one as it is.

        After `patience` seconds, its data ends if the source stalls, as one that is live may.
        """
        reader = self.reader
        if reader.is_one_shot and self._may_be_reused:
            raise errors.FailedPreconditionError(
                "`input_fn` returned an iterator that cannot be read again, and the batches were "
                "too large to keep. Make a new iterator in each call of `input_fn`."
            )
        is_known = reader.is_in_memory or isinstance(self._source, IPUInfeedQueue)
        other = Input((lambda: reader.source) if is_known else self._make_source, self._config)
        place = {**reader.order, "seeds": self._recorded_seeds}
        timer = threading.Timer(patience, other.stop_waiting)
        with contextlib.closing(other), contextlib.ExitStack() as stack:
            timer.start()
            stack.callback(timer.cancel)
            self._context.run(other._connect, place)
            yield other.reader

    def stop_waiting(self) -> None:
        """Makes the data end once a batch takes over one second. Safe in a signal handler."""
        if hasattr(self, "reader"):
            self.reader.waits_for_source = False

    def resume_waiting(self) -> None:
        if hasattr(self, "reader"):
            self.reader.waits_for_source = True

    def close(self) -> None:
        self.resume_waiting()
        self._source = None
        self._cleanup.close()

    def _connect(self, place: dict[str, Any] | None) -> None:
        self.close()
        order = place or self._new_order()
        if self.mode == ModeKeys.PREDICT:  # It may stay open, so it must not set global seeds.
            self._source = _without_own_read_ahead(self._make_source())
            self._start(order, is_resuming=False)
            return
        seeds = InputSeeds(
            f"{self.mode}/{order['entropy']}",
            seeds_torch=self._config.tf_random_seed is not None or hosts.count() > 1,
            saved=(place and place.get("seeds")) or {},
        )
        self._cleanup.callback(seeds.close)
        self._source = seeds.make(self._make_source)
        self._may_be_reused = self._is_source_shared()
        self._start(order, is_resuming=bool(place))
        if not self.reader.is_in_memory:
            self.reader.preview(1)  # A loader draws its order when it is first read.
        self._recorded_seeds = seeds.record()
        if self.mode == ModeKeys.TRAIN and not (self.reader.position and self.reader.history):
            self._start_history()

    def _is_source_shared(self) -> bool:
        """Whether user code still refers to `input_fn`'s result, and so may return it again."""
        unshared = types.SimpleNamespace(value=object())
        is_held = sys.getrefcount(self._source) > sys.getrefcount(unshared.value)
        return is_held or isinstance(self._source, IPUInfeedQueue)

    def _start_history(self) -> None:
        self.reader.start_history(self._recorded_seeds, may_rewind=self._may_be_reused)

    def _new_order(self) -> dict[str, int]:
        seed, step = self._config.tf_random_seed, self._first_step
        if seed is None:
            return {"entropy": hosts.from_chief(secrets.randbits(63)), "step": step}
        return {"entropy": (seed + step * _SEED_STRIDE) % 2**63, "step": step}

    def _start(self, order: dict[str, int], *, is_resuming: bool) -> None:
        source = self._source
        if isinstance(source, IPUInfeedQueue):
            reader = self._running_reader(source, order, is_resuming=is_resuming)
        else:
            reader = Prefetcher.of(source, entropy=order["entropy"])
            self._cleanup.callback(reader.release)
            reader.reorder(order)
        self._cleanup.callback(reader.limit_read_ahead, None)
        self.reader = reader
        reader.limit_read_ahead(0)
        if not is_resuming and reader.is_one_shot and _is_used_up(reader):
            raise errors.OutOfRangeError(
                "`input_fn` returned an iterator that has been used up. Make a new one in each "
                "call of `input_fn`."
            )

    def _running_reader(
        self, queue: IPUInfeedQueue, order: dict[str, int], *, is_resuming: bool
    ) -> Prefetcher:
        replicas = self._config.ipu_run_config.num_replicas
        reader = Prefetcher.of_queue(queue, replicas, entropy=order["entropy"])
        if is_resuming:
            reader.reorder(order)
            return reader
        if _is_used_up(reader):
            _ = queue.initializer
            reader = Prefetcher.of_queue(queue, replicas)
        # The queue's `initializer` chose an order without the seed or the other processes.
        if not reader.position and (hosts.count() > 1 or not reader.has_started):
            reader.reorder(order | {"pass": reader.order["pass"]})
        return reader

    def _current_fingerprint(self) -> dict[str, Any]:
        if self._fingerprint is None:
            self._fingerprint = {"element": _describe(self.element), **self.reader.fingerprint()}
        return self._fingerprint

    def _resume(self, place: dict[str, Any]) -> None:
        is_fresh = not self.reader.position
        change = fingerprint_change(place.get("fingerprint", {}), self._current_fingerprint())
        if not change and is_fresh and place.get("checksums") and not self.reader.is_in_memory:
            self.reader.limit_read_ahead(place["position"])
            change = BatchCheck(place, self.reader, lambda: self._read_again(place)).change()
        if change := hosts.from_chief(change) or self._seek(place):
            self._start_over(place, is_fresh=is_fresh)
            warnings.warn(
                f"The input has changed since the checkpoint: {change}. So it starts over, and "
                "training goes on from the saved weights and step.",
                stacklevel=6,
            )

    def _seek(self, place: dict[str, Any]) -> str | None:
        """Moves to a saved position. Returns a message if the iterator rejects its state."""
        try:
            self.reader.seek(place["position"], place.get("state"))
        except Prefetcher.StateError as error:
            return f"its iterator refuses the saved state with {error}"
        if self.reader.history:
            self.reader.history.restore(place.get("checksums"))
        return None

    def _read_again(self, place: dict[str, Any]) -> Prefetcher | None:
        before = self.reader
        self._connect(place)
        if self.reader is before:
            if not before.restart():
                return None
            self._start_history()
        return self.reader

    def _start_over(self, place: dict[str, Any], *, is_fresh: bool) -> None:
        if not is_fresh and self.reader.is_one_shot:
            return  # Earlier calls have consumed the iterator's first batches.
        if self.reader.position and not self._read_again(place):
            self.reader.seek(0)
        self._start_history()

    def _warn_of_replay(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The state of the input's iterator cannot be saved ({problem}), so resuming will "
                "read it again from the start. Make `get_state` return bytes or JSON values.",
                stacklevel=2,
            )


def _without_own_read_ahead(source: Any) -> Any:
    """Turns off `tf.data`'s prefetching, since the next batch may depend on the last prediction."""
    tf = sys.modules.get("tensorflow")
    if not tf or not isinstance(source, tf.data.Dataset) or source.cardinality() >= 0:
        return source
    options = tf.data.Options()
    for name in ("inject_prefetch", "map_and_batch_fusion", "map_parallelization"):
        setattr(options.experimental_optimization, name, False)
    return source.with_options(options)


def _is_used_up(reader: Prefetcher) -> bool:
    return bool(reader.position) and reader.spec_at(0) is None


def _describe(element: ElementSpec) -> str:
    """Lists a batch's dtypes and shapes as text that is the same in every process and run."""
    leaves = jax.tree.leaves_with_path(element.tree.unflatten(element.leaves))
    parts = (f"{jax.tree_util.keystr(path)} {x.dtype}{list(x.shape)}" for path, x in leaves)
    return ", ".join(part.strip() for part in parts)
