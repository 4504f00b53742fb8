"""The data of one call of `train`, `evaluate` or `predict`."""

import secrets
import warnings
from collections.abc import Callable
from typing import Any

import jax

from ipu_estimator.run_config import RunConfig
from ipu_estimator.specs import ModeKeys
from ipu_ops import IPUInfeedQueue
from ipu_ops.runtime import ElementSpec, PassKey, Prefetcher, StateError, fingerprint, hosts

_CHANGES = {
    "element": "its elements were {old} and are now {new}",
    "length": "its length was {old} and is now {new}",
    "content": "its arrays, or the arguments of a stage such as `shuffle`, are different",
}


class Input:
    """Reads what an `input_fn` returns, and knows how to come back to a place in it.

    Unless it is given a place, a user's queue goes on from where it stands, or starts again if it
    has been used up. It is left running.

    Args:
        steps: The most that the call will run. No batch for a later step is read ahead.

    Attributes:
        element: The form of a full batch.
        is_on_demand: Whether a batch may depend on the answers to those before it, as when a
            generator feeds `predict`. The reader then reads only what it is asked for.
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
        self._own_reader: Prefetcher | None = None
        self._fingerprint: dict[str, Any] | None = None
        self._has_warned = False
        if (depth := config.ipu_run_config.prefetch_depth) is not None:
            IPUInfeedQueue((), prefetch_depth=depth)  # It is only a hint, but a queue checks it.

    def open(self, place: dict[str, Any] | None = None) -> None:
        """Calls `input_fn`, and goes to the place that a checkpoint noted, or to the start."""
        self.close()
        seed = place["entropy"] if place else self._config.tf_random_seed
        entropy = hosts.from_chief(secrets.randbits(63)) if seed is None else seed % 2**63
        source = self._make_source()
        if isinstance(source, IPUInfeedQueue):
            self._open_queue(source, entropy, is_resuming=bool(place))
        else:
            self.reader = self._own_reader = Prefetcher(source, entropy=entropy)
        if place:
            self.reader.reorder(PassKey((entropy,), (place.get("pass", 0),)))
        self.element, self._fingerprint = self.reader.spec, None
        if place:
            self._resume(place)
        self.is_on_demand = self.mode == ModeKeys.PREDICT and self.reader.is_live
        self.reader.limit_read_ahead(0 if self.is_on_demand else self._batches)

    def place(self) -> dict[str, Any]:
        """Where training stands in the data, as JSON values that `open` can return to."""
        ((entropy,), (number,)), state = self.reader.key, self.reader.state
        place = {"entropy": entropy, "pass": number, "position": self.reader.position}
        if state and "problem" in state:
            self._warn_of_replay(state["problem"])
            state = None
        return {**place, "state": state, "fingerprint": self._identify()}

    def stop_waiting(self) -> None:
        """Lets a source that is quiet for a second count as ended. Safe in a signal handler."""
        if hasattr(self, "reader"):
            self.reader.is_patient = False

    def resume_waiting(self) -> None:
        if hasattr(self, "reader"):
            self.reader.is_patient = True

    def close(self) -> None:
        self.resume_waiting()
        if hasattr(self, "reader"):
            self.reader.limit_read_ahead(None)
        if self._own_reader:
            self._own_reader.close()

    def _open_queue(self, queue: IPUInfeedQueue, entropy: int, *, is_resuming: bool) -> None:
        replicas = self._config.ipu_run_config.num_replicas
        reader = queue._reader(replicas, entropy=entropy)
        if not is_resuming and reader.position and reader.spec_at(0) is None:
            _ = queue.initializer
            reader = queue._reader(replicas)
        # Its `initializer` chose an order that neither the seed nor the other processes know of.
        if (
            not is_resuming
            and not reader.position
            and (hosts.count() > 1 or not reader.has_started)
        ):
            reader.reorder(reader.key._replace(entropy=(entropy,)))
        self.reader = reader

    def _identify(self) -> dict[str, Any]:
        if self._fingerprint is None:
            self._fingerprint = {
                "element": _describe(self.element),
                **fingerprint(self.reader.source),
            }
        return self._fingerprint

    def _resume(self, place: dict[str, Any]) -> None:
        change = hosts.from_chief(_change(place.get("fingerprint", {}), self._identify()))
        if change is None:
            try:
                self.reader.seek(place["position"], place.get("state"))
                return
            except StateError as error:
                change = f"its iterator refuses the saved state with {error}"
        warnings.warn(
            f"The input has changed since the checkpoint: {change}. So it starts over, and "
            "training goes on from the saved weights and step.",
            stacklevel=6,
        )
        self.reader.seek(0)

    def _warn_of_replay(self, problem: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"The state of the input's iterator cannot be saved ({problem}), so resuming will "
                "read it again from the start. Make `get_state` return bytes or JSON values.",
                stacklevel=2,
            )


def _describe(element: ElementSpec) -> str:
    """Like `str`, but never the `repr` of a user's class, which may hold an address."""
    leaves = jax.tree.leaves_with_path(element.tree.unflatten(element.leaves))
    parts = (f"{jax.tree_util.keystr(path)} {x.dtype}{list(x.shape)}" for path, x in leaves)
    return ", ".join(part.strip() for part in parts)


def _change(saved: dict[str, Any], found: dict[str, Any]) -> str | None:
    """Says how two fingerprints differ, in what both of them know."""
    for name, message in _CHANGES.items():
        old, new = saved.get(name), found[name]
        if None not in (old, new) and old != new:
            old, new = ("infinite" if value == -1 else value for value in (old, new))
            return message.format(old=old, new=new)
    return None
