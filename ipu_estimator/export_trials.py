"""Trials on random inputs, which show for what batch sizes an export is right."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipu_ops import errors
from ipu_ops.runtime import Interface, Portable, Runner


def check_free(free: Portable, interface: Interface, fixed: Portable) -> None:
    """Raises if the export for any batch size differs from that for one size.

    A symbol equals no number, so a model that asks `x.shape[0] == 8` takes the other branch.
    """
    arrays = _random_inputs(fixed)
    with contextlib.suppress(errors.InvalidArgumentError):  # The model refuses the trial's inputs.
        if not (
            free.is_random
            or _are_close(_run(interface, free, arrays), _run(interface, fixed, arrays))
        ):
            raise ValueError(f"its results for {len(arrays[0])} examples depend on that number")


def may_tile(portable: Portable, interface: Interface, for_size: Callable[[int], Portable]) -> bool:
    """Tries on random inputs whether cutting and padding a batch leaves its predictions alone."""
    size = portable.arguments[0].shape[0]
    if any(aval.shape[:1] != (size,) for aval in portable.results):
        return False

    run = functools.partial(_run, interface)

    def ignores_other_rows(row: int) -> bool:
        arrays = _random_inputs(portable)
        mixed, alone = run(portable, arrays), run(portable, [x[[row] * size] for x in arrays])
        return _are_close([x[row] for x in mixed], [x[row] for x in alone])

    def matches_a_larger_batch() -> bool:
        try:
            larger = for_size(2 * size + 1)
        except Exception:  # The model has no other size for the tiles to differ from.
            return True
        arrays = _random_inputs(larger)
        return _are_close(run(portable, arrays, tiles=True), run(larger, arrays))

    try:
        is_apart = ignores_other_rows(0) and ignores_other_rows(size - 1)
        return is_apart and (portable.is_random or matches_a_larger_batch())
    except errors.InvalidArgumentError:  # The model refuses the trial's inputs.
        return False


def _run(
    interface: Interface, module: Portable, arrays: Sequence[np.ndarray], *, tiles: bool = False
) -> Any:
    form = dataclasses.replace(interface, returns="list", tiles=tiles)
    return Runner(module, form, module.is_wide)(*arrays)


def _random_inputs(portable: Portable) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [
        random.random(x.shape)
        if jnp.issubdtype(x.dtype, jnp.inexact)
        else random.integers(2, size=x.shape)
        for x in portable.arguments
    ]


def _are_close(firsts: Sequence[np.ndarray], seconds: Sequence[np.ndarray]) -> bool:
    def is_close(a: np.ndarray, b: np.ndarray) -> bool:
        is_half = jnp.issubdtype(a.dtype, jnp.floating) and a.itemsize < 4
        tolerance = 2e-2 if is_half else 1e-4
        a, b = a.astype(complex), b.astype(complex)
        scale = np.abs(b).max(initial=0, where=np.isfinite(b))
        return a.shape == b.shape and np.allclose(a, b, 0, tolerance * scale, equal_nan=True)

    return all(map(is_close, firsts, seconds))
