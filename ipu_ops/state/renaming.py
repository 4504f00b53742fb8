"""Gives saved values the names that their unnamed layers have in the model that loads them."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ipu_ops.state.snapshots import StoreState
from ipu_ops.state.store import VariableStore
from ipu_ops.state.unnamed import Unnamed, is_of_model, match, with_shapes


def describe_unnamed(store: VariableStore) -> list[dict[str, Any]]:
    """What to save beside a store's values for `renamed_for`, as JSON."""
    return list(map(dataclasses.asdict, _unnamed(store)))


def renamed_for(
    store: VariableStore, state: StoreState, described: Sequence[Mapping[str, Any]]
) -> StoreState:
    """Moves each unnamed layer's values, with their optimizer state, to its name in `store`.

    Args:
        described: From `describe_unnamed`, for the store that `state` came from.
    """
    saved = [Unnamed(x["name"], x["kind"], tuple(x["site"]), x["shapes"]) for x in described]
    parts = _unnamed(store)
    pairs = match(saved, parts)
    weights = [variable for variable in store.variables.values() if is_of_model(variable)]
    sources = {
        variable.name: pairs[part.name] + variable.name.removeprefix(part.name)
        for part in parts
        if pairs.get(part.name, part.name) != part.name
        for variable in filter(part.owns, weights)
    }
    if not sources:
        return state
    # The name of an optimizer's state contains its weight's, and one weight's may end another's.
    names = sorted((variable.name for variable in weights), key=len, reverse=True)
    weight = re.compile(rf"(?<![^/])({'|'.join(map(re.escape, names))})(?![^/])")
    sources = {n: weight.sub(lambda m: sources.get(m[0], m[0]), n) for n in store.variables}
    moves = {name: source for name, source in sources.items() if name != source}
    involved, values = {*moves, *moves.values()}, state.variables
    kept = {name: value for name, value in values.items() if name not in involved}
    moved = {name: values[source] for name, source in moves.items() if source in values}
    return dataclasses.replace(state, variables=kept | moved)


def _unnamed(store: VariableStore) -> list[Unnamed]:
    parts = (part for known in store._unnamed.values() for part in known.values())
    return with_shapes(parts, store.variables.values())
