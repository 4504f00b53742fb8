"""Trials on random inputs, which show for which sizes an export is correct."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.export.axes import BATCH, Axis, Features, Sizes, axes_in
from ipu_ops.export.files import Interface
from ipu_ops.export.portable import Portable
from ipu_ops.export.runner import Runner

Arrays: TypeAlias = Sequence[np.ndarray]

_LARGEST_TRIAL = 4096
_SIZE_FUNCTIONS = {"floordiv": operator.floordiv, "mod": operator.mod, "max": max, "min": min}


class Trials:
    """Compares an export's results with those of the model traced for concrete sizes.

    Args:
        fixed: The model lowered for `features.sample`.
        lower: Lowers the model for other sizes.
    """

    def __init__(
        self,
        fixed: Portable,
        interface: Interface,
        features: Features,
        lower: Callable[[Sizes], Portable],
    ) -> None:
        self._fixed, self._interface, self._lower = fixed, interface, lower
        self._features, self._size = features, features.batch

    def check_free(self, free: Portable, compared: Iterable[str]) -> None:
        """Raises `ValueError` if `free`, which was traced with symbolic sizes, gives wrong results.

        A test such as `x.shape[0] == 1` is always false for a symbol. So `free` is tried at the
        sample's sizes, at the smallest ones, and where a difference in `compared` is 0.
        """
        for sizes in self._doubtful(axes_in([x.shape for x in free.arguments]), compared):
            if not (known := self._traced_for(sizes)):
                continue
            with contextlib.suppress(errors.InvalidArgumentError):  # The model rejects the inputs.
                arrays, wanted = self._sample(known)
                if not _are_close(_flat(self._run(free, arrays)), _flat(wanted)):
                    axes = [f"{name} {size}" for name, size in sizes.items() if name != BATCH]
                    where = " and ".join([f"{sizes[BATCH]} examples", *axes])
                    what = "those numbers" if axes else "that number"
                    raise ValueError(f"its results for {where} depend on {what}")

    def is_independent(self, free: Portable) -> bool:
        """Returns whether `free` gives each example of a batch the results that it gives alone."""
        try:
            arrays, results = self._sample(free, {BATCH: 3})
            runner = self._runner(free)
            rows = [runner(*(x[[row]] for x in arrays)) for row in range(3)]
        except errors.InvalidArgumentError:  # The model refuses the trial's inputs.
            return False
        return _are_close(list(map(np.concatenate, zip(*rows, strict=True))), results)

    def may_tile(self) -> bool:
        """Returns whether a batch's results stay the same if it is split and padded to fit."""
        if any(aval.shape[:1] != (self._size,) for aval in self._fixed.results):
            return False
        try:
            arrays, results = self._sample(self._fixed)
            if not all(self._ignores_other_rows(row, arrays, results) for row in (0, -1)):
                return False
            return self._fixed.is_random or (
                self._matches_a_larger_batch() and self._matches_one_example(arrays, results)
            )
        except errors.InvalidArgumentError:  # The model refuses the trial's inputs.
            return False

    def _ignores_other_rows(self, row: int, arrays: Arrays, results: Arrays) -> bool:
        alone = self._run(self._fixed, [x[[row] * self._size] for x in arrays])
        return _are_close([x[row] for x in results], [x[row] for x in alone])

    def _matches_a_larger_batch(self) -> bool:
        if not (larger := self._traced_for({BATCH: 2 * self._size + 1})):
            return True
        arrays, wanted = self._sample(larger)
        return _are_close(self._run(self._fixed, arrays, tiles=True), wanted)

    def _matches_one_example(self, arrays: Arrays, results: Arrays) -> bool:
        if self._size == 1 or not (single := self._traced_for({BATCH: 1})):
            return True
        firsts = self._run(single, [x[:1] for x in arrays])
        # The other rows are included because the tolerance is relative to the largest value.
        joined = [np.append(first, x[1:]) for first, x in zip(firsts, results, strict=True)]
        return _are_close(joined, _flat(results))

    def _doubtful(self, free: Sequence[str], compared: Iterable[str]) -> Iterator[Sizes]:
        sample, axes = self._features.sample, {BATCH: Axis(BATCH), **self._features.axes}
        smallest = sample | {name: axis.nearest(1) for name, axis in axes.items() if name in free}
        found = [sample, smallest]
        for difference in sorted(compared):
            for name, others in itertools.product(axes_in(difference), (sample, smallest)):
                found += [others | {name: n} for n in _roots(difference, axes, name, others)]
        return map(dict, dict.fromkeys(tuple(sizes.items()) for sizes in found))

    def _traced_for(self, changes: Sizes) -> Portable | None:
        """Lowers the model for the sample's sizes with `changes`. Returns `None` on failure."""
        sizes = self._features.sample | changes
        with contextlib.suppress(Exception):  # A model written for one size can raise anything.
            return self._fixed if sizes == self._features.sample else self._lower(sizes)
        return None

    def _sample(self, module: Portable, changes: Sizes | None = None) -> tuple[Arrays, Arrays]:
        """Returns random inputs and their results. `changes` has sizes for a symbolic module."""
        types = module.arguments
        if changes:
            types = jax.tree.leaves(self._features.at(self._features.sample | changes))
        draw = functools.partial(_random_inputs, module, types, self._interface)
        with contextlib.suppress(errors.InvalidArgumentError):
            return (arrays := draw(first_id=0)), self._run(module, arrays)
        return (arrays := draw(first_id=1)), self._run(module, arrays)

    def _run(self, module: Portable, arrays: Arrays, *, tiles: bool = False) -> Any:
        return self._runner(module, tiles=tiles)(*arrays)

    def _runner(self, module: Portable, *, tiles: bool = False) -> Runner:
        form = dataclasses.replace(self._interface, returns="list", tiles=tiles, strings=())
        return Runner(module, form, module.is_wide)


def _roots(difference: str, axes: Mapping[str, Axis], name: str, others: Sizes) -> list[int]:
    """Returns the first sizes of the axis `name` at which a symbolic size is zero."""

    def at(size: int) -> int:
        sizes = others | {name: size}
        symbols = {key: str(n // axes[key].multiple_of) for key, n in sizes.items()}
        text = re.sub(r"\w+", lambda word: symbols.get(word[0], word[0]), difference)
        return eval(text.replace("^", "**"), dict(_SIZE_FUNCTIONS))  # JAX wrote it, from numbers.

    axis = axes[name]
    tried = range(axis.nearest(1), axis.nearest(_LARGEST_TRIAL) + 1, axis.multiple_of)
    roots = list(itertools.islice((size for size in tried if not at(size)), 2))
    if not roots and at(tried[-1]) * at(axis.nearest(2**31)) <= 0:
        raise ValueError(f"it tests whether {difference} is 0, at a size that is too large to try")
    return roots


def _random_inputs(
    portable: Portable, types: Sequence[Any], interface: Interface, first_id: int
) -> Arrays:
    random = np.random.default_rng(0)
    # A vocabulary gives all random strings one id, which would hide how examples interact.
    vocabularies = [x for _, x in portable.weights if x.dtype == np.uint64 and x.ndim == 1]
    pools = [x[:16] for x in vocabularies] or [np.arange(16, dtype=np.uint64)]

    def draw(name: str, x: Any) -> np.ndarray:
        if name in interface.strings:
            return np.resize(random.permutation(np.concatenate(pools)), x.shape)
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return random.random(x.shape)
        return random.integers(2, size=x.shape) + (0 if x.dtype == bool else first_id)

    return list(map(draw, interface.inputs, types))


def _flat(arrays: Arrays) -> Arrays:
    """Flattens each array for comparison, since a model may squeeze a batch axis of size 1."""
    return [x.ravel() for x in arrays]


def _are_close(firsts: Arrays, seconds: Arrays) -> bool:
    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        is_half = jnp.issubdtype(a.dtype, jnp.floating) and a.itemsize < 4
        tolerance = 2e-2 if is_half else 1e-4
        a, b = a.astype(complex), b.astype(complex)
        scale = np.abs(b).max(initial=0, where=np.isfinite(b))
        return a.shape == b.shape and np.allclose(a, b, 0, tolerance * scale, equal_nan=True)

    return all(map(is_close, firsts, seconds))
