"""Families of models whose sizes are drawn from a seed, so that a gain in speed must be general.

It needs only NumPy. The ranges are those of real small models, and a draw is repeated until its
cost makes a step of about 10 to 100 ms on two cores.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Sizes = dict[str, Any]  # The keyword arguments of a network, in Flax and in PyTorch alike.


class Draw(NamedTuple):
    sizes: Sizes
    batch_size: int
    cost: float  # About the multiply-adds in the forward pass of one example.
    length: int = 0  # Of a sequence.

    def __str__(self) -> str:
        sizes = self.sizes | ({"length": self.length} if self.length else {})
        words = (f"{name} {'-'.join(map(str, np.ravel(size)))}" for name, size in sizes.items())
        return ", ".join([f"batch {self.batch_size}", *words])


class Dice:
    def __init__(self, *seed: int) -> None:
        self._random = np.random.default_rng(seed)

    def among(self, *choices: int) -> int:
        return int(self._random.choice(choices))

    def eights(self, low: int, high: int) -> int:
        """A multiple of 8 in that range, with both ends included."""
        return self.among(*range(low, high + 1, 8))


def residual(dice: Dice) -> Draw:
    widths = [dice.eights(16, 40), dice.eights(40, 72), dice.eights(72, 136)]
    stem, kernels = dice.among(3, 5, 7), [dice.among(3, 3, 5) for _ in widths]
    stages = zip((32, 16, 8), [widths[0], *widths], widths, kernels, strict=False)
    cost = sum(side**2 * (k**2 * before + 9 * width) * width for side, before, width, k in stages)
    return Draw({"stem": stem, "widths": widths, "kernels": kernels}, dice.eights(16, 64), cost)


def separable(dice: Dice) -> Draw:
    ranges = (16, 32), (24, 48), (48, 80), (56, 96), (96, 160), (112, 192)
    widths = [dice.eights(*ends) for ends in ranges]
    kernels = [dice.among(3, 3, 5) for _ in widths[1:]]
    blocks = zip((32, 16, 16, 8, 8), widths, widths[1:], kernels, strict=False)
    products = sum(side**2 * before * (k**2 + width) for side, before, width, k in blocks)
    # Passes over memory take about as long as the products.
    return Draw({"widths": widths, "kernels": kernels}, dice.eights(24, 96), 2 * products)


def conv1d(dice: Dice) -> Draw:
    channels, length = dice.among(1, 3, 6, 9, 12), dice.eights(128, 640)
    widths = [dice.eights(*ends) for ends in ((24, 64), (48, 104), (72, 144), (96, 192))]
    kernels = [dice.among(5, 7, 9), dice.among(3, 5, 7), dice.among(3, 5), dice.among(3, 5)]
    layers = enumerate(zip([channels, *widths], widths, kernels, strict=False))
    cost = sum((length >> depth) * before * width * k for depth, (before, width, k) in layers)
    sizes = {"channels": channels, "widths": widths, "kernels": kernels}
    return Draw(sizes, dice.eights(16, 96), cost, length)


def lstm(dice: Dice) -> Draw:
    vocabulary, embedding, length = dice.eights(64, 128), dice.eights(32, 128), dice.eights(32, 96)
    width, layers = dice.eights(96, 320), dice.among(1, 2)
    cost = length * width * (4 * (embedding + (2 * layers - 1) * width) + vocabulary)
    sizes = {"vocabulary": vocabulary, "embedding": embedding, "width": width, "layers": layers}
    return Draw(sizes, dice.eights(16, 64), cost, length)


def decoder(dice: Dice) -> Draw:
    vocabulary, length = dice.eights(2000, 6000), dice.eights(48, 160)
    heads, layers = dice.among(2, 3, 4, 6), dice.among(2, 3, 4)
    width = heads * dice.among(*(size for size in range(24, 65, 8) if 96 <= heads * size <= 192))
    cost = length * width * (layers * (12 * width + 2 * length) + vocabulary)
    sizes = {"vocabulary": vocabulary, "width": width, "heads": heads, "layers": layers}
    return Draw(sizes | {"length": length}, dice.among(4, 6, 8, 12, 16), cost, length)


def click(dice: Dice) -> Draw:
    rows, fields = 100_000 * dice.among(*range(5, 31)), dice.among(*range(8, 27))
    width, hidden = dice.eights(8, 32), [dice.eights(200, 512), dice.eights(64, 256)]
    cost = sum(a * b for a, b in itertools.pairwise([fields * width, *hidden]))
    sizes = {"rows": rows, "fields": fields, "width": width, "hidden": hidden}
    return Draw(sizes, 256 * dice.among(*range(4, 17)), cost)


FAMILIES: dict[str, Callable[[Dice], Draw]] = {
    family.__name__: family for family in (residual, separable, conv1d, lstm, decoder, click)
}


def draw(family: str, seed: int, costs: Sequence[float] = (4e8, 1.2e9)) -> Draw:
    """The first model of that family and seed whose batch costs that many multiply-adds."""
    dice = Dice(seed, *family.encode())
    while True:
        drawn = FAMILIES[family](dice)
        if costs[0] <= drawn.batch_size * drawn.cost <= costs[1]:
            return drawn
