"""Makes an input that takes its order from another library's random numbers start the same way.

TensorFlow and PyTorch are used only if the program has imported them.
"""

import base64
import contextlib
import hashlib
import json
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

_TORCH = "torch"


class _Stream(NamedTuple):
    """A random generator, with its state as text."""

    get: Callable[[], str]
    set: Callable[[str], object]


class InputSeeds:
    """Notes the random numbers with which one source starts, or gives it those that were noted.

    The state of a global generator is noted only if the source draws from it. One that had to be
    changed gets the user's state back in `close`.

    Args:
        seed: Decides the orders that nothing else has seeded.
        seeds_torch: Whether `seed` also replaces the state of PyTorch's global generator.
        saved: What `noted` gave in the run that is being resumed.
    """

    def __init__(self, seed: str, *, seeds_torch: bool, saved: dict[str, Any]) -> None:
        self._seed, self._seeds_torch, self._saved = seed, seeds_torch, saved
        self._streams: dict[str, tuple[_Stream, str]] = {}
        self._users_states: dict[str, str] = {}
        self._tf_seeds: list[int] = []

    def make(self, make_source: Callable[[], Any]) -> Any:
        """Calls `input_fn`."""
        self._take_over(_global_streams())
        source = None
        if "tensorflow" not in sys.modules:
            source = make_source()
        if tf := sys.modules.get("tensorflow"):  # If `input_fn` imported it, that was too late.
            with _seeding_datasets(tf, self._next_tf_seed):
                source = make_source()
        self._take_over(_global_streams() | _loader_streams(source))
        return source

    def noted(self) -> dict[str, Any]:
        """To be called once the source has given an element. The result is for a checkpoint."""
        noted: dict[str, Any] = {"tf.data": self._tf_seeds} if self._tf_seeds else {}
        for name, (stream, start) in self._streams.items():
            if stream.get() != start:
                noted[name] = start
            else:
                self._give_back(name)
        return noted

    def close(self) -> None:
        for name in list(self._users_states):
            self._give_back(name)

    def _take_over(self, streams: dict[str, _Stream]) -> None:
        for name in streams.keys() - self._streams.keys():
            stream = streams[name]
            start = users = stream.get()
            if name in self._saved:
                start = self._saved[name]
            elif name == _TORCH and self._seeds_torch:
                seeded = sys.modules[_TORCH].Generator().manual_seed(_number(self._seed))
                start = _torch_stream(seeded).get()
            self._streams[name] = stream, start
            if start != users:
                stream.set(start)
                if not name.startswith("loader"):  # A loader's own goes on to its next epoch.
                    self._users_states[name] = users

    def _give_back(self, name: str) -> None:
        if name in self._users_states:
            self._streams[name][0].set(self._users_states.pop(name))

    def _next_tf_seed(self, users: int | None, reshuffles: bool) -> int:
        """`users` is what TensorFlow would take from a global seed that the user has set."""
        index, saved = len(self._tf_seeds), self._saved.get("tf.data", ())
        if index < len(saved):
            seed = saved[index]
        elif users is not None:
            seed = users
        else:  # One order for all calls keeps a split by `take` and `skip` disjoint.
            seed = _number(f"{self._seed}/{index}") if reshuffles else 0
        self._tf_seeds.append(seed)
        return seed


@contextlib.contextmanager
def _seeding_datasets(tf: Any, next_seed: Callable[[int | None, bool], int]) -> Iterator[None]:
    """Gives a seed to each `tf.data` shuffle or sampling that this thread makes without one.

    TensorFlow's global seed would not do. It also changes the order of seeded shuffles, and makes
    the random operations in a `map` repeat from call to call.
    """
    dataset, thread = tf.data.Dataset, threading.current_thread()
    shuffle, sample = dataset.shuffle, dataset.random

    def filled(seed: Any, reshuffles: bool) -> Any:
        if seed is None and threading.current_thread() is thread and tf.executing_eagerly():
            return next_seed(tf.compat.v1.get_seed(None)[1], reshuffles)
        return seed

    def seeded_shuffle(
        self: Any,
        buffer_size: Any,
        seed: Any = None,
        reshuffle_each_iteration: Any = True,
        name: Any = None,
    ) -> Any:
        seed = filled(seed, reshuffle_each_iteration is not False)
        return shuffle(self, buffer_size, seed, reshuffle_each_iteration, name)

    def seeded_sample(seed: Any = None, *args: Any, **kwargs: Any) -> Any:
        return sample(filled(seed, True), *args, **kwargs)

    dataset.shuffle, dataset.random = seeded_shuffle, staticmethod(seeded_sample)
    try:
        yield
    finally:
        dataset.shuffle, dataset.random = shuffle, staticmethod(sample)


def _global_streams() -> dict[str, _Stream]:
    streams = {
        "random": _Stream(lambda: json.dumps(random.getstate()), _set_python_state),
        "numpy": _Stream(
            lambda: json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist),
            lambda state: np.random.set_state(json.loads(state)),
        ),
    }
    if torch := sys.modules.get(_TORCH):
        streams[_TORCH] = _torch_stream(torch.default_generator)
    return streams


def _loader_streams(source: Any) -> dict[str, _Stream]:
    """The generators that were given to a PyTorch loader or to its sampler."""
    torch = sys.modules.get(_TORCH)
    if not torch or not isinstance(source, torch.utils.data.DataLoader):
        return {}
    owners = {
        "loader": source,
        "loader.sampler": source.sampler,
        "loader.batch_sampler": getattr(source.batch_sampler, "sampler", None),
    }
    generators = {name: getattr(owner, "generator", None) for name, owner in owners.items()}
    names = {g: name for name, g in generators.items() if isinstance(g, torch.Generator)}
    return {name: _torch_stream(generator) for generator, name in names.items()}


def _set_python_state(state: str) -> None:
    version, words, gauss = json.loads(state)
    random.setstate((version, tuple(words), gauss))


def _torch_stream(generator: Any) -> _Stream:
    def set_state(state: str) -> None:
        data = np.frombuffer(base64.b64decode(state), np.uint8).copy()
        generator.set_state(sys.modules[_TORCH].from_numpy(data))

    return _Stream(lambda: base64.b64encode(generator.get_state().numpy()).decode(), set_state)


def _number(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest()) >> 1
