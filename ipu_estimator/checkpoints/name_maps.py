"""Says what each variable is called in another model or file, and how it is laid out there."""

import functools
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ipu_estimator.checkpoints.axes import Axes
from ipu_estimator.checkpoints.computed import Computed
from ipu_ops.extend import regions

Names: TypeAlias = Mapping[str, Any] | Sequence[Sequence[Any]] | Callable[[str], Any]
Layout: TypeAlias = Axes | Callable[[np.ndarray], Any] | None


class Counterpart(NamedTuple):
    """The tensor that stands for a variable elsewhere."""

    name: str
    layout: Layout = None

    def to_variable(self, tensor: Any, shape: tuple[int, ...]) -> Any:
        """Returns `tensor` laid out as a variable of `shape`. A `ValueError` says why it cannot."""
        layout = self.layout
        if isinstance(layout, Axes) and layout.part:
            index, count = layout.part
            plan = layout.plan(tensor.shape, (count, *shape))
            return _lazily(lambda fused: plan(fused)[index], tensor, shape, tensor.dtype)
        if isinstance(layout, Axes):
            return _lazily(layout.plan(tensor.shape, shape), tensor, shape, tensor.dtype)
        if layout is None:
            if tensor.shape != shape:
                raise ValueError(_advice(tensor.shape, shape))
            return tensor
        result = np.asarray(layout(regions.copy(tensor)))  # It runs again, which saves memory.
        if result.shape != shape:
            raise ValueError(f"the function in the name map gives it the shape {result.shape}")
        return _lazily(layout, tensor, shape, result.dtype)


def to_tensor(variables: Sequence[tuple[Layout, Any]]) -> Any:
    """Undoes `to_variable`, given the layout and the value of each variable that a tensor holds."""
    (layout, value), *others = variables
    if isinstance(layout, Axes) and layout.part:
        parts = {getattr(axes, "part", None): x for axes, x in variables}
        wanted = [(index, layout.part[1]) for index in range(layout.part[1])]
        if len(variables) != len(wanted) or parts.keys() != set(wanted):
            raise ValueError(f"it needs one variable for each of its {len(wanted)} parts")
        if len({(x.shape, x.dtype) for x in parts.values()}) > 1:
            raise ValueError("its parts differ in shape or type")
        arrays, shape = [parts[part] for part in wanted], (len(wanted), *value.shape)
        value = Computed(lambda: np.stack(list(map(regions.copy, arrays))), shape, value.dtype)
    elif others:
        raise ValueError("only the parts of a fused tensor, such as '(1/3 out) in', may share it")
    if layout is None:
        return value
    if not isinstance(layout, Axes):
        raise ValueError("a function cannot be undone. Use a layout such as 'out in -> in out'")
    plan = layout.reversed().plan(value.shape)
    return _lazily(plan, value, plan.shape, value.dtype)


class _Rule(NamedTuple):
    pattern: re.Pattern[str]
    replacement: Any
    layout: Layout


class NameMap:
    """A dict, a list of rules or a function, as `var_name_to_prev_var_name` takes them.

    >>> names = NameMap("names", [("kernel$", "weight", "out in -> in out"), ("/", ".")])
    >>> names("net/kernel").name
    'net.weight'

    Attributes:
        keys: The variables that a dict names.
    """

    def __init__(self, argument: str, given: Names | None) -> None:
        self._argument, self._rules = argument, list[_Rule]()
        self._function: Callable[[str], Any] | None = None
        self._table: dict[str, Counterpart | None] = {}
        if isinstance(given, Mapping):
            self._table = {name: self._counterpart(name, x) for name, x in given.items()}
        elif isinstance(given, list | tuple):
            self._rules = list(map(self._rule, given))
        elif callable(given):
            self._function = given
        elif given is not None:
            raise TypeError(
                f"`{argument}` must be a dict, a list of rules or a function, got {given!r:.80}."
            )
        self.keys = {name for name, counterpart in self._table.items() if counterpart}

    def __call__(self, name: str) -> Counterpart | None:
        """Returns a variable's counterpart, or `None` if the map says that it has none."""
        if name in self._table:
            return self._table[name]
        if self._function:
            return self._counterpart(name, self._function(name))
        return self._follow_rules(name)[0]

    def check_all_is_used(self, variables: Collection[str]) -> None:
        """Raises for a key or a rule that applies to no variable, which suggests a typo."""
        used = {rule.pattern for name in variables for rule in self._follow_rules(name)[1]}
        idle = [rule.pattern.pattern for rule in self._rules if rule.pattern not in used]
        if idle := idle + [name for name in self._table if name not in variables]:
            raise ValueError(
                f"In `{self._argument}`, {idle} match no variable. "
                + ("A rule sees a name as the rules before it left it. " if self._rules else "")
                + f"The variables are {sorted(variables, key=len)!s:.600}."
            )

    def _follow_rules(self, name: str) -> tuple[Counterpart | None, list[_Rule]]:
        used = []
        for rule in self._rules:
            if rule.pattern.search(name):
                used.append(rule)
                if rule.replacement is None:
                    return None, used
                name = rule.pattern.sub(rule.replacement, name)
        return Counterpart(name, next((x.layout for x in used if x.layout), None)), used

    def _counterpart(self, variable: str, value: Any) -> Counterpart | None:
        match value:
            case None:
                return None
            case str(name):
                return Counterpart(name)
            case [str(name), layout]:
                return Counterpart(name, self._layout(layout))
        raise TypeError(
            f"`{self._argument}` must give a name, a pair of a name and a layout, or None. For "
            f"{variable!r} it gives {value!r:.80}."
        )

    def _rule(self, rule: Any) -> _Rule:
        match rule:
            case [str() | re.Pattern() as text, new, *rest] if len(rest) < 2 and (
                isinstance(new, str | None) or callable(new)
            ):
                try:
                    pattern = re.compile(text)
                    pattern.sub(new if isinstance(new, str) else "", "")
                except (re.error, IndexError) as error:
                    message = f"In `{self._argument}`, the rule {rule!r} is faulty: {error}."
                    raise ValueError(message) from error
                return _Rule(pattern, new, self._layout(*rest))
        raise TypeError(
            f"Each rule in `{self._argument}` must be `(pattern, replacement)` or "
            f"`(pattern, replacement, layout)`, got {rule!r:.80}."
        )

    def _layout(self, layout: Any = None) -> Layout:
        if isinstance(layout, str):
            return _parse(layout)
        if layout is None or callable(layout):
            return layout  # type: ignore[no-any-return]
        raise TypeError(
            f"A layout in `{self._argument}` must be a text such as 'out in -> in out' or a "
            f"function of an array, got {layout!r:.80}."
        )


_parse = functools.lru_cache(Axes.parse)


def _lazily(fn: Callable[[np.ndarray], Any], source: Any, shape: Any, dtype: Any) -> Computed:
    return Computed(lambda: np.asarray(fn(regions.copy(source))), shape, dtype)


def _advice(found: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    if np.prod(found) == np.prod(wanted):
        return "its name map gives no layout, such as 'out in -> in out' for a transpose"
    return "the two have different numbers of elements"
