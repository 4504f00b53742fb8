"""TRANSITION: delete."""

import dataclasses
from typing import Any

from ipu_ops.state.store import VariableStore, registry_of


def describe_unnamed(store: VariableStore) -> list[dict[str, Any]]:
    return list(map(dataclasses.asdict, registry_of(store).unnamed_with_shapes()))
