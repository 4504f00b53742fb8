"""Assigns every equation and variable of a program to a shard: one of a replica's IPUs."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from jax.extend.core import JaxprEqn, Literal, Var

from ipu_ops.lowering.bodies import Atom, Body, inner_bodies, variables, walk
from ipu_ops.lowering.primitives import branch_p, is_pipeline, loop_p
from ipu_ops.lowering.stages import split_stages
from ipu_ops.lowering.tags import Tag


class ShardPlacement:
    """The shard on which each equation of a body runs and each of its values is stored.

    An equation runs on the shard of its `ipu_shard` scope or pipeline stage, else on that of its
    largest input, else on the shard that first uses its result, else on shard 0. This puts a
    weight's optimizer state and update on the same shard as its gradient.
    """

    def __init__(self, body: Body) -> None:
        self._homes: dict[Var, int] = {}
        self._shards: dict[int, int] = {}
        self._visit(body, enclosing=None)

    def home(self, atom: Atom) -> int:
        """Returns the shard that stores a value."""
        return self._known(atom) or 0

    def shard(self, eqn: JaxprEqn) -> int:
        return self._shards.get(id(eqn), 0)

    def has(self, eqn: JaxprEqn) -> bool:
        """Returns whether `eqn` was assigned a shard. Equations inside a `jit` call are not."""
        return id(eqn) in self._shards

    def is_scattered(self, eqn: JaxprEqn) -> bool:
        """Returns whether the equations inside a loop or a branch are on several shards."""
        inner = (item for body in inner_bodies(eqn) for item in walk(body.eqns))
        return len({self._shards.get(id(item)) for item in inner} - {None}) > 1

    def split(self, eqns: Sequence[JaxprEqn]) -> list[tuple[int, list[JaxprEqn]]]:
        """Returns (shard, equations) groups, ordered so that each depends only on earlier ones."""
        groups: dict[tuple[int, int], list[JaxprEqn]] = defaultdict(list)
        made_in: dict[Var | None, tuple[int, int]] = {}  # `None` stands for the order of effects.
        for eqn in eqns:
            shard, effect = self.shard(eqn), [None] if eqn.effects else []
            sources = (made_in[var] for var in (*variables(eqn.invars), *effect) if var in made_in)
            level = max((level + (other != shard) for level, other in sources), default=0)
            groups[level, shard].append(eqn)
            made_in |= dict.fromkeys((*eqn.outvars, *effect), (level, shard))
        return [(shard, groups[level, shard]) for level, shard in sorted(groups)]

    def _visit(self, body: Body, enclosing: int | None) -> None:
        for eqn in body.eqns:
            tag = Tag.SHARD.of(eqn)
            shard = enclosing if tag is None else tag
            if is_pipeline(eqn):
                self._visit_pipeline(eqn)
            elif eqn.primitive in (loop_p, branch_p):
                self._visit_inside(eqn, shard)
            self._assign(eqn, self._shard_of_largest_input(eqn) if shard is None else shard)
        for eqn in reversed(body.eqns):
            if id(eqn) not in self._shards:
                uses = (self._homes[var] for var in eqn.outvars if var in self._homes)
                self._assign(eqn, next(uses, None))

    def _visit_pipeline(self, eqn: JaxprEqn) -> None:
        body = eqn.params["body"]
        for task in split_stages(body, eqn.params["form"]):
            self._shards |= dict.fromkeys(map(id, task.body.eqns), task.shard)
            self._homes |= dict.fromkeys(task.body.outvars, task.shard)
            self._set_default_home(task.body.invars, task.shard)
        self._copy_homes(body.outvars, eqn.outvars)
        self._copy_homes(body.invars, eqn.invars)

    def _visit_inside(self, eqn: JaxprEqn, shard: int | None) -> None:
        operands = eqn.invars if eqn.primitive is loop_p else eqn.invars[1:]
        for body in inner_bodies(eqn):
            self._copy_homes(operands, body.invars)
            self._visit(body, shard)
            self._copy_homes(body.outvars, eqn.outvars)
            self._copy_homes(body.invars, operands)

    def _shard_of_largest_input(self, eqn: JaxprEqn) -> int | None:
        """Returns the shard of the largest input that has one, or `None`.

        Scalar inputs are ignored, unless all the equation's inputs and outputs are scalars.
        """
        atoms: list[Atom] = [*eqn.invars, *eqn.outvars]
        least = 2 if any(atom.aval.size > 1 for atom in atoms) else 0
        known = [x for x in atoms[: len(eqn.invars)] if self._known(x) is not None]
        largest = max(known, key=lambda atom: atom.aval.size, default=None)
        return None if largest is None or largest.aval.size < least else self._known(largest)

    def _assign(self, eqn: JaxprEqn, shard: int | None) -> None:
        if shard is not None:
            self._shards[id(eqn)] = shard
            self._set_default_home([*eqn.invars, *eqn.outvars], shard)

    def _set_default_home(self, atoms: Iterable[Atom], shard: int) -> None:
        for var in variables(atoms):
            self._homes.setdefault(var, shard)

    def _copy_homes(self, sources: Sequence[Atom], others: Sequence[Atom]) -> None:
        for source, other in zip(sources, others, strict=True):
            if (home := self._known(source)) is not None:
                self._set_default_home([other], home)

    def _known(self, atom: Atom) -> int | None:
        return None if isinstance(atom, Literal) else self._homes.get(atom)


def pipeline_shards(body: Body) -> list[int]:
    """Returns the sorted indices of the shards that the body's pipelines use."""
    forms = (eqn.params["form"].pipeline for eqn in walk(body.eqns) if is_pipeline(eqn))
    return sorted({shard for form in forms for _, shard in form.parts})


def tagged_shards(body: Body) -> set[int]:
    """Returns the shards that `ipu_shard` names in the body, its loops and its branches."""
    shards = {shard for eqn in body.eqns if (shard := Tag.SHARD.of(eqn)) is not None}
    nested = (eqn for eqn in body.eqns if eqn.primitive in (loop_p, branch_p))
    inner = (body for eqn in nested if not is_pipeline(eqn) for body in inner_bodies(eqn))
    return shards.union(*map(tagged_shards, inner))
