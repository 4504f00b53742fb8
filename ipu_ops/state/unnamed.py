"""Matches the unnamed layers and optimizers of two traces, which may number them differently."""

import dataclasses
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ipu_ops.state.sites import MAX_SITE_DEPTH, Site
from ipu_ops.tracing.cells import Category, Cell


@dataclasses.dataclass(frozen=True)
class Unnamed:
    """A layer or a variable that device code created without a name.

    Attributes:
        name: Its automatic name, such as `dense_1`.
        kind: That name without its number.
        site: The call site that created it.
        shapes: The shapes of its variables, as text. An optimizer has none.
    """

    name: str
    kind: str
    site: Site
    shapes: str = ""

    def owns(self, weight: str) -> bool:
        return f"{weight}/".startswith(f"{self.name}/")


def _weight_names(cells: Mapping[str, Cell]) -> list[str]:
    state = Category.OPTIMIZER_STATE, Category.ACCUMULATORS
    return [name for name, cell in cells.items() if cell.category not in state]


def with_shapes(parts: Iterable[Unnamed], cells: Mapping[str, Cell]) -> list[Unnamed]:
    """Returns the `parts` that own a variable in `cells`, with their `shapes` filled in."""
    weights = _weight_names(cells)
    shapes = {
        part: [cells[name].aval.shape for name in weights if part.owns(name)] for part in parts
    }
    return [dataclasses.replace(p, shapes=str(sorted(s))) for p, s in shapes.items() if s]


def optimizer_part(name: str, variables: Iterable[str]) -> Unnamed:
    """Describes an optimizer for `match`. The variables that it updates stand for its call site."""
    digest = hashlib.blake2b(repr(sorted(variables)).encode(), digest_size=6).hexdigest()
    return Unnamed(name, re.sub(r"_\d+$", "", name), (digest,))


def saved_names(
    saved: Sequence[Unnamed], parts: Sequence[Unnamed], cells: Mapping[str, Cell]
) -> dict[str, str]:
    """Maps variables' current names to their names in a checkpoint, where the two differ.

    `saved` are the checkpoint's unnamed layers and optimizers, and `parts` are the model's.
    """
    pairs, weights = match(saved, parts), _weight_names(cells)
    sources = {
        name: pairs[part.name] + name.removeprefix(part.name)
        for part in parts
        if pairs.get(part.name, part.name) != part.name
        for name in (filter(part.owns, weights) if part.shapes else [part.name])
    }
    if not sources:
        return {}
    # Optimizer state has the names of its weight and its optimizer inside its own.
    names = "|".join(map(re.escape, sorted({*weights, *sources}, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![^/])({names})(?![^/])")
    renamed = {name: pattern.sub(lambda m: sources.get(m[0], m[0]), name) for name in cells}
    return {name: source for name, source in renamed.items() if name != source}


def match(earlier: Sequence[Unnamed], later: Sequence[Unnamed]) -> dict[str, str]:
    """Maps each unnamed object's name in the `later` trace to its name in the `earlier` one.

    Objects are paired first by call site, preferring the longest shared call stack. The rest,
    whose code may have been edited, are paired by their shapes and their order.

    >>> head, body = Unnamed("dense", "dense", ("a",)), Unnamed("dense_1", "dense", ("b",))
    >>> match([head, body], [Unnamed("dense", "dense", ("b",))])
    {'dense': 'dense_1'}

    Raises:
        ValueError: If a later object could be any of several earlier ones.
    """
    pairs: dict[str, str] = {}
    for depth in range(MAX_SITE_DEPTH, 0, -1):
        sites = ({p.name: (p.kind, p.site[:depth]) for p in parts} for parts in (earlier, later))
        _pair_alike(pairs, *sites)
    old_places = dict(_places(earlier, {name: name for name in pairs.values()}))
    for old, new in _pair_alike(pairs, old_places, dict(_places(later, pairs))):
        if len(old) > len(new):
            raise ValueError(
                f"The unnamed layer, variable or optimizer {new[0]!r} could be any of {old} in the "
                "model that made the weights, since some of those are not made here. Give each a "
                "`name`. To keep its values, use the name that it had there, such as "
                f"`name={old[0]!r}`."
            )
    return pairs


def _pair_alike(
    pairs: dict[str, str], earlier: dict[str, Any], later: dict[str, Any]
) -> list[tuple[list[str], list[str]]]:
    """Adds to `pairs` the unpaired names that have equal values in `later` and `earlier`.

    Returns:
        `(earlier names, later names)` for each value left unpaired because the counts differ.
    """
    taken, left = set(pairs.values()), []
    for key in dict.fromkeys(key for name, key in later.items() if name not in pairs):
        old = [name for name in earlier if earlier[name] == key and name not in taken]
        new = [name for name in later if later[name] == key and name not in pairs]
        if len(old) == len(new):
            pairs |= zip(new, old, strict=True)
        else:
            left.append((old, new))
    return left


def _places(parts: Iterable[Unnamed], paired: dict[str, str]) -> Iterator[tuple[str, Any]]:
    before = defaultdict[str, frozenset[str]](frozenset)
    for part in parts:
        yield part.name, (part.kind, part.shapes, before[part.kind])
        if part.name in paired:
            before[part.kind] |= {paired[part.name]}
