"""Trials on random inputs, which show for what batch sizes an export is right."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.export.files import Interface
from ipu_ops.export.portable import Portable
from ipu_ops.export.runner import Runner

Arrays: TypeAlias = Sequence[np.ndarray]


class Trials:
    """Compares exports with the model as it is traced for known sizes.

    Args:
        fixed: The model for the receiver's size.
        for_size: Traces it for another.
    """

    def __init__(
        self, fixed: Portable, interface: Interface, for_size: Callable[[int], Portable]
    ) -> None:
        self._fixed, self._interface, self._for_size = fixed, interface, for_size
        self._size = fixed.arguments[0].shape[0]

    def check_free(self, free: Portable) -> None:
        """Raises if the export for any batch size differs from that for the receiver's, or for 1.

        A symbol equals no number, so a model that asks `x.shape[0] == 1` takes the other branch.
        """
        if free.is_random:
            return
        for known in filter(None, (self._fixed, self._other(1))):
            with contextlib.suppress(errors.InvalidArgumentError):  # It refuses the inputs.
                arrays, wanted = self._sample(known)
                if not _are_close(_flat(self._run(free, arrays)), _flat(wanted)):
                    raise ValueError(
                        f"its results for {len(arrays[0])} examples depend on that number"
                    )

    def may_tile(self) -> bool:
        """Whether cutting and padding a batch leaves its predictions alone."""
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
        if not (larger := self._other(2 * self._size + 1)):
            return True
        arrays, wanted = self._sample(larger)
        return _are_close(self._run(self._fixed, arrays, tiles=True), wanted)

    def _matches_one_example(self, arrays: Arrays, results: Arrays) -> bool:
        if not (single := self._other(1)):
            return True
        firsts = self._run(single, [x[:1] for x in arrays])
        # The other rows give the tolerance its scale.
        joined = [np.append(first, x[1:]) for first, x in zip(firsts, results, strict=True)]
        return _are_close(joined, _flat(results))

    def _other(self, size: int) -> Portable | None:
        """The model for another size than the receiver's, if it has one."""
        with contextlib.suppress(Exception):  # Code for one size can fail in any way.
            return None if size == self._size else self._for_size(size)
        return None

    def _sample(self, module: Portable) -> tuple[Arrays, Arrays]:
        """Random inputs that the module takes, and its results."""
        with contextlib.suppress(errors.InvalidArgumentError):
            return (arrays := _random_inputs(module, first_id=0)), self._run(module, arrays)
        return (arrays := _random_inputs(module, first_id=1)), self._run(module, arrays)

    def _run(self, module: Portable, arrays: Arrays, *, tiles: bool = False) -> Any:
        form = dataclasses.replace(self._interface, returns="list", tiles=tiles)
        return Runner(module, form, module.is_wide)(*arrays)


def _random_inputs(portable: Portable, first_id: int) -> Arrays:
    random = np.random.default_rng(0)

    def draw(x: Any) -> np.ndarray:
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return random.random(x.shape)
        return random.integers(2, size=x.shape) + (0 if x.dtype == bool else first_id)

    return list(map(draw, portable.arguments))


def _flat(arrays: Arrays) -> Arrays:
    """Without shapes, since a model may squeeze away a batch axis of 1."""
    return [x.ravel() for x in arrays]


def _are_close(firsts: Arrays, seconds: Arrays) -> bool:
    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        is_half = jnp.issubdtype(a.dtype, jnp.floating) and a.itemsize < 4
        tolerance = 2e-2 if is_half else 1e-4
        a, b = a.astype(complex), b.astype(complex)
        scale = np.abs(b).max(initial=0, where=np.isfinite(b))
        return a.shape == b.shape and np.allclose(a, b, 0, tolerance * scale, equal_nan=True)

    return all(map(is_close, firsts, seconds))
