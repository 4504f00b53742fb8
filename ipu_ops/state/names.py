"""Names for variables, layers and optimizers: scopes, and numbering for unnamed objects."""

import contextlib
import contextvars
import dataclasses
import itertools
from collections.abc import Hashable, Iterator
from typing import Any, Final

from ipu_ops.contexts import setting
from ipu_ops.state.registry import current_registry
from ipu_ops.state.sites import current_site, shared_calls
from ipu_ops.state.unnamed import Unnamed, match, with_shapes

AUTO_REUSE: Final = "auto"
"""The `reuse` of a `variable_scope` that reuses existing variables and creates missing ones."""


@dataclasses.dataclass
class Namespace:
    """The names that one trace of a program has used.

    Attributes:
        owner: Identifies the traced code. Traces with equal owners share unnamed layers.
        declared: The name of each variable in the trace, and the object that declared it.
        unnamed: The objects that the trace created without a name, by their automatic names.
        extra_losses: The `ExtraLoss`es that layers have recorded, such as regularizers' penalties.
        unread_losses: Those that the model has not read yet, each with its description.
    """

    owner: Hashable
    declared: dict[str, object] = dataclasses.field(default_factory=dict)
    unnamed: dict[str, Unnamed] = dataclasses.field(default_factory=dict)
    extra_losses: list[Any] = dataclasses.field(default_factory=list)
    unread_losses: list[tuple[object, str]] = dataclasses.field(default_factory=list)


_namespace = contextvars.ContextVar[Namespace | None]("namespace", default=None)
current_namespace = _namespace.get


@contextlib.contextmanager
def naming(owner: Hashable | None) -> Iterator[Namespace]:
    """Returns a context in which unnamed layers and variables get reproducible names.

    Wrap each call of a model function in this context. Calls with an equal `owner` then reuse the
    same variables, where they would otherwise create `dense_1`, `dense_2` and so on.

    Args:
        owner: A hashable that identifies the model. With `None`, every object gets a new number.
    """
    namespace = Namespace(owner)
    with setting(_namespace, None if owner is None else namespace):
        yield namespace
    if namespace.unnamed:
        _record_unnamed(namespace)


def _record_unnamed(namespace: Namespace) -> None:
    registry = current_registry()
    known = registry.unnamed.setdefault(namespace.owner, {})
    if not namespace.unnamed.items() <= known.items():
        earlier = with_shapes(known.values(), registry.cells)
        later = with_shapes(namespace.unnamed.values(), registry.cells)
        for name, other in (*match(earlier, later).items(), *match(later, earlier).items()):
            if name != other:
                raise ValueError(
                    f"An unnamed layer or variable is {name!r} in one trace of this code and "
                    f"{other!r} in another, which makes others before it. Give each a `name`."
                )
        registry.unnamed[namespace.owner] = known | namespace.unnamed


def rewound_naming() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which code that is traced again gives its layers the same names.

    Call this before the first trace, and enter the returned context for the second.
    """
    now = current_namespace()
    copy = now and Namespace(
        now.owner, now.declared.copy(), now.unnamed.copy(), now.extra_losses.copy()
    )
    return setting(_namespace, copy)


def automatic_name(kind: str) -> str:
    """Returns a name such as `dense` or `dense_1` for a layer or variable that was given none.

    In a program, the object gets the name that the same line of code got in an earlier trace. If
    there is no such name, the object is numbered by its position among those of its `kind`.
    """
    wanted, namespace = scoped(kind), current_namespace()
    if namespace is None:
        return current_registry().unique_name(None, wanted)
    part = Unnamed("", wanted, current_site())
    name = next(n for n in _candidate_names(part, namespace) if n not in namespace.unnamed)
    namespace.unnamed[name] = dataclasses.replace(part, name=name)
    return name


def _candidate_names(part: Unnamed, namespace: Namespace) -> Iterator[str]:
    registry = current_registry()
    known = registry.unnamed.get(namespace.owner, {}).values()
    alike = (old for old in known if (old.kind, old.site[:1]) == (part.kind, part.site[:1]))
    for old in sorted(alike, key=lambda old: -shared_calls(old.site, part.site)):
        yield old.name
    position = sum(other.kind == part.kind for other in namespace.unnamed.values())
    for index in itertools.count(position):
        yield registry.unique_name((namespace.owner, part.kind, index), part.kind)


class Name:
    """The name of a layer or an optimizer, which is the prefix of the names of its variables.

    An unnamed object that is created on the host can be used with any store, so each store numbers
    it on first use.

    Args:
        kind: The base name of an unnamed object, such as `dense`.
        given: The name that the user chose, if any. It never gets a number.
        reserve: Number an unnamed object now, even on the host, so that its name does not depend
            on the order in which objects are first used.
    """

    def __init__(self, kind: str, given: str | None = None, *, reserve: bool = True) -> None:
        if given is not None and not (isinstance(given, str) and given):
            raise TypeError(f"A name must be a non-empty string, got {given!r}.")
        self._is_final = given is not None or current_namespace() is not None
        if given is not None:
            self._wanted = scoped(given)
        else:
            self._wanted = automatic_name(kind) if reserve or self._is_final else scoped(kind)
        if reserve and not self._is_final:
            current_registry().names[self] = self._wanted

    def __str__(self) -> str:
        if not self._is_final:
            return current_registry().unique_name(self, self._wanted)
        current_registry().taken.add(self._wanted)
        return self._wanted


@dataclasses.dataclass(frozen=True)
class Scope:
    """The full name and the `reuse` setting of a `variable_scope` that has been entered."""

    name: str = ""
    reuse: bool | str = False


_scope = contextvars.ContextVar("scope", default=Scope())  # noqa: B039 (it is frozen)
current_scope = _scope.get


@contextlib.contextmanager
def variable_scope(
    name: str | Scope, reuse: bool | str | None = None, use_resource: bool | None = None
) -> Iterator[Scope]:
    """Prefixes `name/` to the variables and layers that are made inside.

    >>> from ipu_ops import VariableStore, get_variable
    >>> with VariableStore(), variable_scope("encoder"):
    ...     get_variable("w", shape=[2]).name
    'encoder/w'

    Args:
        name: A name, or a scope that an earlier `with` yielded, to enter it again.
        reuse: `True` looks variables up and makes none. `AUTO_REUSE` makes those that are missing.
            Inner scopes inherit this setting.
        use_resource: Has no effect.
    """
    if reuse not in (None, False, True, AUTO_REUSE):
        raise ValueError(f"`reuse` must be None, a bool or AUTO_REUSE, got {reuse!r}.")
    if not isinstance(name, str | Scope):
        raise TypeError(f"A scope's name must be a string, got {name!r}.")
    path = name.name if isinstance(name, Scope) else scoped(name)
    scope = Scope(path, reuse or current_scope().reuse)
    with setting(_scope, scope):
        yield scope


def scoped(name: str) -> str:
    """Returns `name` with the prefix of the current `variable_scope`."""
    return "/".join(part for part in (current_scope().name, name) if part)
