"""Trials on random inputs, which show for which batch sizes an export is correct."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.export.files import Interface
from ipu_ops.export.portable import Portable
from ipu_ops.export.runner import Runner

Arrays: TypeAlias = Sequence[np.ndarray]


class BatchTrials:
    """Compares an export's results with those of the model traced for concrete batch sizes.

    Args:
        fixed: The model lowered for the batch size that the user gave.
        for_size: Lowers the model for another batch size.
    """

    def __init__(
        self, fixed: Portable, interface: Interface, for_size: Callable[[int], Portable]
    ) -> None:
        self._fixed, self._interface, self._for_size = fixed, interface, for_size
        self._size = fixed.arguments[0].shape[0]

    def check_free(self, free: Portable) -> None:
        """Raises `ValueError` if `free`, an export for any batch size, gives wrong results.

        `free` is tried at the user's batch size and at size 1, since a test such as
        `x.shape[0] == 1` is always false for a symbolic size. A random model is not checked.
        """
        if free.is_random:
            return
        for known in filter(None, (self._fixed, self._traced_for(1))):
            with contextlib.suppress(errors.InvalidArgumentError):  # The model rejects the inputs.
                arrays, wanted = self._sample(known)
                if not _are_close(_flat(self._run(free, arrays)), _flat(wanted)):
                    raise ValueError(
                        f"its results for {len(arrays[0])} examples depend on that number"
                    )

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
        if not (larger := self._traced_for(2 * self._size + 1)):
            return True
        arrays, wanted = self._sample(larger)
        return _are_close(self._run(self._fixed, arrays, tiles=True), wanted)

    def _matches_one_example(self, arrays: Arrays, results: Arrays) -> bool:
        if not (single := self._traced_for(1)):
            return True
        firsts = self._run(single, [x[:1] for x in arrays])
        # The other rows are included because the tolerance is relative to the largest value.
        joined = [np.append(first, x[1:]) for first, x in zip(firsts, results, strict=True)]
        return _are_close(joined, _flat(results))

    def _traced_for(self, size: int) -> Portable | None:
        """Lowers the model for a batch `size` other than the user's. Returns `None` on failure."""
        with contextlib.suppress(Exception):  # A model written for one size can raise anything.
            return None if size == self._size else self._for_size(size)
        return None

    def _sample(self, module: Portable) -> tuple[Arrays, Arrays]:
        draw = functools.partial(_random_inputs, module, self._interface)
        with contextlib.suppress(errors.InvalidArgumentError):
            return (arrays := draw(first_id=0)), self._run(module, arrays)
        return (arrays := draw(first_id=1)), self._run(module, arrays)

    def _run(self, module: Portable, arrays: Arrays, *, tiles: bool = False) -> Any:
        form = dataclasses.replace(self._interface, returns="list", tiles=tiles, strings=())
        return Runner(module, form, module.is_wide)(*arrays)


def _random_inputs(portable: Portable, interface: Interface, first_id: int) -> Arrays:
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

    return list(map(draw, interface.inputs, portable.arguments))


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
