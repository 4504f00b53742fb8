"""Flattens one replica's program into a list of operations on buffers, each on a shard (an IPU).

A loop's body appears once, with an execution count. A view, such as a reshape, shares the buffer
of its operand.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal, Var, primitives

from ipu_ops.lowering.bodies import CALLS, Atom, Body, callee, inner_bodies, nbytes
from ipu_ops.lowering.placement import ShardPlacement
from ipu_ops.lowering.primitives import assign_p, branch_p, is_pipeline, loop_p
from ipu_ops.lowering.schedule import PipelineForm
from ipu_ops.lowering.stages import Task, split_stages
from ipu_ops.lowering.tags import Tag
from ipu_ops.profiling.costs import Work, work_of
from ipu_ops.program.program import Program
from ipu_ops.state.store import registry_of
from ipu_ops.tracing.cells import Category

_VIEWS = frozenset(
    """broadcast_in_dim copy ipu_assign ipu_borrowed_key ipu_detach name optimization_barrier
    reshape squeeze stop_gradient transpose""".split()  # noqa: SIM905
)
REMATERIALIZED = "rematted_computation"  # The name scope of `jax.checkpoint`'s recomputation.
# Left out of operation names: our tags, JAX's transformations, and the wrapper around Flax modules.
_NOT_A_NAME = re.compile(r"<ipu \w+ \d+>|\b(jvp|transpose|vmap)\(|\)|(?<=/)Scope/")


@dataclasses.dataclass(eq=False)
class Allocation:
    """The memory of one tensor on one shard.

    Attributes:
        copies: How many copies exist at once. It is 0 for a value written in place to a variable.
        is_resident: Whether the memory is allocated for the whole run.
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
class Site:
    """Where an operation is in the program: its name scope, its shard and its pipeline stage.

    Attributes:
        count: The average number of times that the operation executes in one run of the program.
        task: In a pipeline, the operation's stage, and whether it is in the backward pass.
    """

    scope: str = ""
    shard: int | None = None
    count: float = 1
    task: Task | None = None

    def repeated(self, times: float = 1, *, every: float = 1) -> "Site":
        return dataclasses.replace(self, count=self.count * times / every)

    @property
    def is_backward(self) -> bool:
        return "transpose(" in self.scope or bool(self.task and self.task.backward)


@dataclasses.dataclass
class Operation:
    """A jaxpr equation and its cost. If elementwise, it may reuse a dead input's memory."""

    name: str
    site: Site
    work: Work
    inputs: list[Allocation]
    outputs: list[Allocation]
    is_elementwise: bool = False

    @property
    def shard(self) -> int:
        return self.site.shard or 0


@dataclasses.dataclass
class PipelineRun:
    """A pipeline's operations, which run for `windows` weight updates of `micro_batches` each."""

    form: PipelineForm
    windows: float
    micro_batches: int
    operations: list[Operation]

    def __post_init__(self) -> None:
        # By stage, the activations kept for the backward pass. `mark_stashes` fills these in.
        self.stashes: list[set[Allocation]] = [set() for _ in range(self.form.stages)]

    def stashed_copies(self) -> Counter[int]:
        """Returns, by stage, the most micro-batches that await their backward pass at one time."""
        waiting, most = Counter[int](), Counter[int]()
        if self.form.training:
            for slots in self.form.table(min(self.micro_batches, 2 * self.form.stages)):
                for slot in slots:
                    waiting[slot.stage] += -1 if slot.backward else 1
                most |= waiting
        return most


Values = list[Allocation | None]  # `None` is a literal, which takes no memory.


class FlatProgram:
    """One replica of a program as a flat list of operations, with calls and loops inlined.

    Args:
        body: The program's jaxpr, or a variant that has the same inputs.

    Attributes:
        residents: The variables, constants and arguments, which take memory for the whole run.
    """

    def __init__(self, program: Program[Any], body: Body) -> None:
        names = {cell: name for name, cell in registry_of(program.store).cells.items()}
        self._cells = [(names.get(cell, cell.label), cell.category) for cell in program.cells]
        self._replicas, self._placement = program.layout.replicas, ShardPlacement(body)
        reads, constants = program.graph.reads, len(program.constants)
        self._state: dict[int, Allocation] = {}
        self._copies: dict[tuple[Allocation, int], Allocation] = {}
        self.operations: list[Operation] = []
        self.pipelines: list[PipelineRun] = []
        self.residents: list[Allocation] = []
        inputs = [self._cell(cell, var) for cell, var in zip(reads, body.invars, strict=False)]
        for position, var in enumerate(body.invars[len(reads) :]):
            is_constant = position < constants
            name = f"constant {position}" if is_constant else f"argument {position - constants}"
            category = Category.CONSTANTS if is_constant else Category.TEMPORARIES
            inputs.append(self._resident(name, var, category))
        self._keep_alive("results", self._body(body, [*inputs], Site()), Site())

    def _cell(self, cell: int, var: Atom) -> Allocation:
        if cell not in self._state:
            name, category = self._cells[cell]
            self._state[cell] = self._resident(name, var, category)
        return self._state[cell]

    def _resident(self, name: str, var: Atom, category: Category) -> Allocation:
        shard = self._placement.home(var)
        self.residents.append(Allocation(name, var.aval, shard, category, is_resident=True))
        return self.residents[-1]

    def _body(self, body: Body, args: Values, outer: Site) -> Values:
        env: dict[Var, Allocation | None] = dict(zip(body.invars, args, strict=True))
        for eqn in body.eqns:
            is_placed = outer.task is None and self._placement.has(eqn)
            site = dataclasses.replace(
                outer,
                scope=f"{outer.scope}/{eqn.source_info.name_stack}",
                shard=self._placement.shard(eqn) if is_placed else outer.shard,
            )
            results = self._equation(eqn, _lookup(env, eqn.invars), site)
            env.update(zip(eqn.outvars, results, strict=True))
        return _lookup(env, body.outvars)

    def _equation(self, eqn: JaxprEqn, args: Values, site: Site) -> Values:
        primitive = eqn.primitive
        if primitive is assign_p:
            self._cell(eqn.params["cell"], eqn.outvars[0])
            if args[0] and not args[0].is_resident:
                args[0].copies = 0
        if primitive.name in _VIEWS or _is_identity_cast(eqn):
            return args[: len(eqn.outvars)]
        if primitive in CALLS:
            return self._body(callee(eqn), args, site)
        if primitive in (branch_p, primitives.cond_p):
            return self._branch(eqn, args, site)
        if primitive is loop_p:
            return self._loop(eqn, args, site)
        if primitive is primitives.scan_p:
            return self._scan(eqn, args, site)
        if primitive is primitives.while_p:
            body, first = Body.of(eqn.params["body_jaxpr"]), eqn.params["cond_nconsts"]
            results = self._body(body, args[first:], site)
            self._keep_alive("while", args, site)
            return results
        name, shard = _name(site, primitive.name), site.shard or 0
        inputs = [self._on_shard(tensor, site) for tensor in args if tensor]
        outputs = [Allocation(name, var.aval, shard) for var in eqn.outvars]
        work = work_of(eqn, self._replicas)
        self.operations.append(Operation(name, site, work, inputs, outputs, _is_elementwise(eqn)))
        return [*outputs]

    def _on_shard(self, tensor: Allocation, site: Site) -> Allocation:
        shard = site.shard or 0
        if tensor.shard == shard:
            return tensor
        if (tensor, shard) not in self._copies:
            copy = Allocation(f"copy of {tensor.name}", tensor.aval, shard)
            self._copies[tensor, shard] = copy
            name, work = _name(site, "inter-IPU copy"), Work(sent=nbytes([tensor]))
            self.operations.append(Operation(name, site, work, [tensor], [copy]))
        return self._copies[tensor, shard]

    def _keep_alive(self, kind: str, values: Values, site: Site) -> None:
        """Adds a zero-cost operation that reads `values`, to keep them in memory until it runs."""
        reads = [tensor for tensor in values if tensor]
        self.operations.append(Operation(_name(site, kind), site, Work(), reads, []))

    def _branch(self, eqn: JaxprEqn, args: Values, site: Site) -> Values:
        """Adds every branch's memory, but only the cycles of the one that moves the most bytes."""
        sides = []
        for body in inner_bodies(eqn):
            start = len(self.operations)
            results = self._body(body, args[1:], site.repeated(every=Tag.PERIOD.of(eqn) or 1))
            sides.append((self.operations[start:], results))
        *others, (_, results) = sorted(sides, key=lambda side: sum(op.work.moved for op in side[0]))
        for operation in (operation for operations, _ in others for operation in operations):
            operation.site = operation.site.repeated(0)
        return results

    def _loop(self, eqn: JaxprEqn, args: Values, site: Site) -> Values:
        body, form = eqn.params["body"], eqn.params["form"]
        first = len(args) - len(form.cells)
        state: Values = [*map(self._cell, form.cells, body.invars[first:])]
        inputs = [None, *args[1:first], *state]
        if is_pipeline(eqn):
            results = self._pipeline(eqn, inputs, site)
        else:
            trips = 1 if form.bound is None else form.bound
            results = self._body(body, inputs, site.repeated(trips))
        self._keep_alive("loop", inputs, site)
        return results[: len(results) - len(state)] + state

    def _pipeline(self, eqn: JaxprEqn, args: Values, site: Site) -> Values:
        body, form = eqn.params["body"], eqn.params["form"]
        micro_batches = form.bound or 4 * form.pipeline.stages
        env: dict[Var, Allocation | None] = dict(zip(body.invars, args, strict=True))
        start = len(self.operations)
        for task in split_stages(body, form):
            inside = Site(site.scope, task.shard, site.count * micro_batches, task)
            results = self._body(task.body, _lookup(env, task.body.invars), inside)
            env.update(zip(task.body.outvars, results, strict=True))
        operations = self.operations[start:]
        self.pipelines.append(PipelineRun(form.pipeline, site.count, micro_batches, operations))
        return _lookup(env, body.outvars)

    def _scan(self, eqn: Any, args: Values, site: Site) -> Values:
        body = Body.of(eqn.params["jaxpr"])
        pairs = zip(eqn.outvars, body.outvars, strict=True)
        name, shard = _name(site, "scan"), site.shard or 0
        stacks = [Allocation(name, x.aval, shard) for x, y in pairs if x.aval.ndim > y.aval.ndim]
        self.operations.append(Operation(name, site, Work(), [], stacks))
        inside = site.repeated(eqn.params["length"])
        carry = self._body(body, args, inside)[: len(body.outvars) - len(stacks)]
        self._keep_alive("scan", [*args, *stacks], site)
        return [*carry, *stacks]


def _lookup(env: Mapping[Var, Allocation | None], atoms: Sequence[Atom]) -> Values:
    return [None if isinstance(atom, Literal) else env.get(atom) for atom in atoms]


def _name(site: Site, kind: str) -> str:
    text = _NOT_A_NAME.sub("", site.scope).replace(REMATERIALIZED, "recomputed")
    scopes = dict.fromkeys(filter(None, text.split("/")))
    name = "/".join([*scopes, "infeed" if kind == "ipu_dequeue" else kind.removeprefix("ipu_")])
    return f"{name} (gradient)" if "transpose(" in site.scope else name


def _is_identity_cast(eqn: Any) -> bool:
    is_cast = eqn.primitive is primitives.convert_element_type_p
    return is_cast and eqn.invars[0].aval.dtype == eqn.outvars[0].aval.dtype


def _is_elementwise(eqn: Any) -> bool:
    mixes = eqn.primitive in (primitives.dot_general_p, primitives.conv_general_dilated_p)
    sizes = {var.aval.size for var in eqn.outvars}
    return not mixes and len(eqn.outvars) == 1 and any(x.aval.size in sizes for x in eqn.invars)
