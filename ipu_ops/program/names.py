"""How variables, layers and optimizers get their names: scopes, and numbers for the unnamed."""

import contextlib
import contextvars
import dataclasses
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Final

from ipu_ops.program.store import current_store

AUTO_REUSE: Final = "auto"
"""The `reuse` of a `variable_scope` that makes a variable if it is new, and else reuses it."""


@dataclasses.dataclass
class Namespace:
    """The names that one trace of a program has used.

    Attributes:
        owner: Whose unnamed layers, variables and optimizers these are.
        declared: Each variable that the program has made or looked up, and what did so.
    """

    owner: Hashable
    declared: dict[str, object] = dataclasses.field(default_factory=dict)
    counts: Counter[str] = dataclasses.field(default_factory=Counter)


_namespace = contextvars.ContextVar[Namespace | None]("namespace", default=None)
current_namespace = _namespace.get


@contextlib.contextmanager
def naming(owner: Hashable | None) -> Iterator[Namespace]:
    """Spans one run of some code, whose next run will find the same variables."""
    namespace = Namespace(owner)
    with _using(None if owner is None else namespace):
        yield namespace


def naming_as_now() -> contextlib.AbstractContextManager[None]:
    """Returns a context in which the code that runs next can run again, with the same variables."""
    now = current_namespace()
    return _using(now and Namespace(now.owner, now.declared.copy(), now.counts.copy()))


@contextlib.contextmanager
def _using(namespace: Namespace | None) -> Iterator[None]:
    token = _namespace.set(namespace)
    try:
        yield
    finally:
        _namespace.reset(token)


def code_of(fn: Callable[..., Any]) -> Hashable:
    """What two function objects share if they come from the same `def` or `lambda`."""
    fn = inspect.unwrap(fn)
    if isinstance(fn, functools.partial):
        return code_of(fn.func)
    code = getattr(fn, "__code__", None)
    identity: Any = (code, code.co_filename) if code else type(fn)
    return identity


def name_of(code: Hashable) -> str:
    """What reports call a function, given its `code_of`.

    >>> name_of(code_of(functools.partial(code_of, len)))
    'code_of'
    """
    code = code[0] if isinstance(code, tuple) else code
    if isinstance(code, tuple):  # That of each stage.
        return "pipeline"
    return str(getattr(code, "co_name", getattr(code, "__name__", "program")))


def automatic_name(kind: str) -> str:
    """Names a new, unnamed object, in the current scope: `dense`, `dense_1` and so on.

    In a program, the n-th object of a kind gets the same name in every trace of the same code.
    """
    wanted, identity = scoped(kind), None
    if namespace := current_namespace():
        identity = namespace.owner, wanted, namespace.counts[wanted]
        namespace.counts[wanted] += 1
    return current_store()._unique_name(identity, wanted)


class Name:
    """The name of a layer or an optimizer, which prefixes those of its variables.

    An unnamed object that is made on the host may later be used with any store, so each store
    settles its name on first use.

    Args:
        kind: What an unnamed object is called, before any number.
        given: The user's name for it, which is used as it is.
        reserve: Number it now, even on the host, so that its name does not depend on the order in
            which objects are first used.
    """

    def __init__(self, kind: str, given: str | None = None, *, reserve: bool = True) -> None:
        if given is not None and not (isinstance(given, str) and given):
            raise TypeError(f"A name must be a non-empty string, got {given!r}.")
        self._is_settled = given is not None or current_namespace() is not None
        if given is not None:
            self._wanted = scoped(given)
        else:
            self._wanted = automatic_name(kind) if reserve or self._is_settled else scoped(kind)
        if reserve and not self._is_settled:
            current_store()._names[self] = self._wanted

    def __str__(self) -> str:
        if not self._is_settled:
            return current_store()._unique_name(self, self._wanted)
        current_store()._taken.add(self._wanted)
        return self._wanted


@dataclasses.dataclass(frozen=True)
class Scope:
    """An open `variable_scope`."""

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
            Inner scopes inherit it.
        use_resource: Has no effect.
    """
    if reuse not in (None, False, True, AUTO_REUSE):
        raise ValueError(f"`reuse` must be None, a bool or AUTO_REUSE, got {reuse!r}.")
    if not isinstance(name, str | Scope):
        raise TypeError(f"A scope's name must be a string, got {name!r}.")
    path = name.name if isinstance(name, Scope) else scoped(name)
    scope = Scope(path, reuse or current_scope().reuse)
    token = _scope.set(scope)
    try:
        yield scope
    finally:
        _scope.reset(token)


def scoped(name: str) -> str:
    return "/".join(part for part in (current_scope().name, name) if part)
