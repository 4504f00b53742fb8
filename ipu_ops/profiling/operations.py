"""Unfolds one replica's program into a list of operations on tensors, each on a shard.

A loop's body appears once, with a count. A view, such as a reshape, is its operand's tensor.
"""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipu_ops.lowering.bodies import CALLS, Atom, Body, callee, inner_bodies, nbytes
from ipu_ops.lowering.placement import ShardPlacement
from ipu_ops.lowering.primitives import assign_p, branch_p, is_pipeline, loop_p
from ipu_ops.lowering.schedule import PipelineForm
from ipu_ops.lowering.stages import Task, split_stages
from ipu_ops.lowering.tags import Tag
from ipu_ops.profiling.costs import Work, work_of
from ipu_ops.tracing.categories import Category

_VIEWS = frozenset(
    """broadcast_in_dim copy ipu_assign ipu_borrowed_key ipu_detach name optimization_barrier
    reshape squeeze stop_gradient transpose""".split()  # noqa: SIM905
)
REMATERIALIZED = "rematted_computation"  # The scope of what `jax.checkpoint` computes again.
# Tags, the marks of JAX's transformations, and the module in which Keras-style layers wrap Flax's.
_NOT_A_NAME = re.compile(r"<ipu \w+ \d+>|\b(jvp|transpose|vmap)\(|\)|(?<=/)Scope/")


@dataclasses.dataclass(eq=False)
class Tensor:
    """Memory on one shard.

    Attributes:
        copies: How many there are at once. A value that is written over a variable has none.
        is_resident: Whether it takes its memory for the whole program.
    """

    name: str
    aval: Any
    shard: int
    category: Category = Category.TEMPORARIES
    copies: int = 1
    is_resident: bool = False

    @property
    def nbytes(self) -> int:
        return self.copies * self.aval.size * self.aval.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class Context:
    """Where an operation stands.

    Attributes:
        count: How often one run of the program gets there, on average.
        task: In a pipeline, the part of a stage's work that it belongs to.
    """

    scope: str = ""
    shard: int | None = None
    count: float = 1
    task: Task | None = None

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.scope or bool(self.task and self.task.backward)


@dataclasses.dataclass
class Operation:
    """An equation that does work. If elementwise, it may write over an operand that is spent."""

    name: str
    context: Context
    work: Work
    reads: list[Tensor]
    makes: list[Tensor]
    is_elementwise: bool = False

    @property
    def shard(self) -> int:
        return self.context.shard or 0


class PipelineRun(NamedTuple):
    """A pipeline's operations, and how many windows of how many micro-batches go through them."""

    form: PipelineForm
    windows: float
    micro_batches: int
    operations: list[Operation]


Values = list[Tensor | None]  # `None` is a literal, which takes no memory.


class Unfolding:
    """Takes a body from (*cells read, *constants, *arguments).

    Args:
        cells: The name and the category of each cell, by index.
        reads: The index of each cell that the body reads.

    Attributes:
        residents: The variables, constants and arguments.
    """

    def __init__(
        self,
        body: Body,
        cells: Sequence[tuple[str, Category]],
        reads: Sequence[int],
        *,
        constants: int,
        replicas: int,
    ) -> None:
        self._cells, self._replicas, self._placement = cells, replicas, ShardPlacement(body)
        self._state: dict[int, Tensor] = {}
        self._copies: dict[tuple[Tensor, int], Tensor] = {}
        self.operations: list[Operation] = []
        self.pipelines: list[PipelineRun] = []
        self.residents: list[Tensor] = []
        inputs = [self._cell(cell, var) for cell, var in zip(reads, body.invars, strict=False)]
        for position, var in enumerate(body.invars[len(reads) :]):
            is_constant = position < constants
            name = f"constant {position}" if is_constant else f"argument {position - constants}"
            category = Category.CONSTANTS if is_constant else Category.TEMPORARIES
            inputs.append(self._resident(name, var, category))
        self._hold("results", self._body(body, [*inputs], Context()), Context())

    def _cell(self, cell: int, var: Atom) -> Tensor:
        if cell not in self._state:
            name, category = self._cells[cell]
            self._state[cell] = self._resident(name, var, category)
        return self._state[cell]

    def _resident(self, name: str, var: Atom, category: Category) -> Tensor:
        shard = self._placement.home(var)
        self.residents.append(Tensor(name, var.aval, shard, category, is_resident=True))
        return self.residents[-1]

    def _body(self, body: Body, args: Values, outer: Context) -> Values:
        env: dict[Var, Tensor | None] = dict(zip(body.invars, args, strict=True))
        for eqn in body.eqns:
            is_placed = outer.task is None and self._placement.has(eqn)
            context = dataclasses.replace(
                outer,
                scope=f"{outer.scope}/{eqn.source_info.name_stack}",
                shard=self._placement.shard(eqn) if is_placed else outer.shard,
            )
            results = self._equation(eqn, _lookup(env, eqn.invars), context)
            env.update(zip(eqn.outvars, results, strict=True))
        return _lookup(env, body.outvars)

    def _equation(self, eqn: JaxprEqn, args: Values, context: Context) -> Values:
        primitive = eqn.primitive
        if primitive is assign_p:
            self._cell(eqn.params["cell"], eqn.outvars[0])
            if args[0] and not args[0].is_resident:
                args[0].copies = 0
        if primitive.name in _VIEWS or _is_idle_cast(eqn):
            return args[: len(eqn.outvars)]
        if primitive in CALLS:
            return self._body(callee(eqn), args, context)
        if primitive in (branch_p, primitives.cond_p):
            return self._branch(eqn, args, context)
        if primitive is loop_p:
            return self._loop(eqn, args, context)
        if primitive is primitives.scan_p:
            return self._scan(eqn, args, context)
        if primitive is primitives.while_p:
            results = self._body(
                Body.of(eqn.params["body_jaxpr"]), args[eqn.params["cond_nconsts"] :], context
            )
            return self._hold("while", args, context, results)
        name, shard = _name(context, primitive.name), context.shard or 0
        reads = [self._on_shard(tensor, context) for tensor in args if tensor]
        makes = [Tensor(name, var.aval, shard) for var in eqn.outvars]
        work = work_of(eqn, self._replicas)
        self.operations.append(Operation(name, context, work, reads, makes, _is_elementwise(eqn)))
        return [*makes]

    def _on_shard(self, tensor: Tensor, context: Context) -> Tensor:
        shard = context.shard or 0
        if tensor.shard == shard:
            return tensor
        if (tensor, shard) not in self._copies:
            copy = self._copies[tensor, shard] = Tensor(
                f"copy of {tensor.name}", tensor.aval, shard
            )
            name, work = _name(context, "inter-IPU copy"), Work(sent=nbytes([tensor]))
            self.operations.append(Operation(name, context, work, [tensor], [copy]))
        return self._copies[tensor, shard]

    def _hold(
        self, kind: str, values: Values, context: Context, results: Values | None = None
    ) -> Values:
        """Keeps values alive up to here, as a loop does with what every iteration reads."""
        reads = [tensor for tensor in values if tensor]
        self.operations.append(Operation(_name(context, kind), context, Work(), reads, []))
        return results or []

    def _branch(self, eqn: JaxprEqn, args: Values, context: Context) -> Values:
        """Each side takes its memory, but only the one with the most work takes time."""
        sides = []
        for body in inner_bodies(eqn):
            start = len(self.operations)
            results = self._body(
                body,
                args[1:],
                dataclasses.replace(context, count=context.count / (Tag.PERIOD.of(eqn) or 1)),
            )
            sides.append((self.operations[start:], results))
        *others, (_, results) = sorted(sides, key=lambda side: sum(op.work.moved for op in side[0]))
        for operation in (operation for operations, _ in others for operation in operations):
            operation.context = dataclasses.replace(operation.context, count=0)
        return results

    def _loop(self, eqn: JaxprEqn, args: Values, context: Context) -> Values:
        body, form = eqn.params["body"], eqn.params["form"]
        first = len(args) - len(form.cells)
        state: Values = [*map(self._cell, form.cells, body.invars[first:])]
        inputs = [None, *args[1:first], *state]
        if is_pipeline(eqn):
            results = self._pipeline(eqn, inputs, context)
        else:
            trips = 1 if form.bound is None else form.bound
            results = self._body(
                body, inputs, dataclasses.replace(context, count=context.count * trips)
            )
        return self._hold("loop", inputs, context, results[: len(results) - len(state)] + state)

    def _pipeline(self, eqn: JaxprEqn, args: Values, context: Context) -> Values:
        body, form = eqn.params["body"], eqn.params["form"]
        micro_batches = form.bound or 4 * form.pipeline.stages
        env: dict[Var, Tensor | None] = dict(zip(body.invars, args, strict=True))
        start = len(self.operations)
        for task in split_stages(body, form):
            inside = Context(context.scope, task.shard, context.count * micro_batches, task)
            results = self._body(task.body, _lookup(env, task.body.invars), inside)
            env.update(zip(task.body.outvars, results, strict=True))
        operations = self.operations[start:]
        self.pipelines.append(PipelineRun(form.pipeline, context.count, micro_batches, operations))
        return _lookup(env, body.outvars)

    def _scan(self, eqn: Any, args: Values, context: Context) -> Values:
        body = Body.of(eqn.params["jaxpr"])
        pairs = zip(eqn.outvars, body.outvars, strict=True)
        name, shard = _name(context, "scan"), context.shard or 0
        stacks = [Tensor(name, x.aval, shard) for x, one in pairs if x.aval.ndim > one.aval.ndim]
        self.operations.append(Operation(name, context, Work(), [], stacks))
        inside = dataclasses.replace(context, count=context.count * eqn.params["length"])
        carry = self._body(body, args, inside)[: len(body.outvars) - len(stacks)]
        return self._hold("scan", [*args, *stacks], context, [*carry, *stacks])


def _lookup(env: Mapping[Var, Tensor | None], atoms: Sequence[Atom]) -> Values:
    return [None if isinstance(atom, Literal) else env.get(atom) for atom in atoms]


def _name(context: Context, kind: str) -> str:
    text = _NOT_A_NAME.sub("", context.scope).replace(REMATERIALIZED, "recomputed")
    scopes = dict.fromkeys(filter(None, text.split("/")))
    name = "/".join([*scopes, "infeed" if kind == "ipu_dequeue" else kind.removeprefix("ipu_")])
    return f"{name} (gradient)" if "transpose(" in context.scope else name


def _is_idle_cast(eqn: Any) -> bool:
    is_cast = eqn.primitive is primitives.convert_element_type_p
    return is_cast and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype


def _is_elementwise(eqn: Any) -> bool:
    mixes = eqn.primitive in (primitives.dot_general_p, primitives.conv_general_dilated_p)
    sizes = {var.aval.size for var in eqn.outvars}
    return not mixes and len(eqn.outvars) == 1 and any(x.aval.size in sizes for x in eqn.invars)
