"""Finds the places on the host that a function can read, without running any of its code."""

import collections
import functools
import inspect
import operator
import sys
import types
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, Final, NamedTuple

import numpy as np

from ipu_ops.program.bytecode import Step, uses
from ipu_ops.program.ownership import home_of, is_bookkeeping, is_open, is_users

ABSENT: Final = object()
"""The value of a place that holds nothing."""

PLAIN: Final = (int, float, complex, str, bytes, range, np.generic, PurePath)
"""The types whose values cannot change, and are compared by value."""

_MOST_ENTRIES = 1024
_SAMPLE = 256
_NO_ATTRIBUTES: Final = types.MappingProxyType[str, Any]({})

Steps = tuple[Step, ...]


class Place(NamedTuple):
    """Somewhere that holds a value.

    Attributes:
        path: How the code gets there, as in `self.rates['decay']`.
        read: Gives its current value.
        value: Its value when it was found.
    """

    path: str
    read: Callable[[], Any]
    value: Any


class Reach:
    """All that `fn(*args, **kwargs)` can read by name, through the user's functions and methods.

    Of `config.rate` only that attribute counts. Where code hands a value on, or calls a library's
    method on it, all that the value holds counts.

    Attributes:
        places: By their holder's `id` and their key in it.
        arrays: The NumPy arrays whose contents it can read, each with its path.
        iterators: The paths of the host iterators that it gives to `next`.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.places: dict[tuple[int, Hashable], Place] = {}
        self.arrays: list[tuple[str, np.ndarray]] = []
        self.iterators: list[str] = []
        self._is_users = functools.partial(is_users, home=home_of(fn))
        self._seen: dict[Hashable, Any] = {}  # It keeps the objects alive, and so their ids apart.
        self._pending = collections.deque[tuple[Any, Steps, str]]()
        self._call(fn, args, kwargs, "fn")
        while self._pending:
            self._follow(*self._pending.popleft())

    def _visit(self, value: Any, steps: Steps, path: str) -> None:
        if not isinstance(value, PLAIN) and self._is_new((id(value), steps), value):
            self._pending.append((value, steps, path))

    def _is_new(self, key: Hashable, owner: Any) -> bool:
        is_new = key not in self._seen
        self._seen.setdefault(key, owner)
        return is_new

    def _read(self, holder: Any, key: Hashable, path: str, get: Any, *args: Any) -> Any:
        """Records a place, which `get(*args)` reads, and returns its value."""
        read = functools.partial(get, *args)
        return self.places.setdefault((id(holder), key), Place(path, read, read())).value

    def _follow(self, value: Any, steps: Steps, path: str) -> None:
        if not steps:
            self._whole(value, path)
            return
        (kind, argument), rest = steps[0], steps[1:]
        if kind == "attribute":
            self._attribute(value, argument, rest, path)
        elif kind == "key" and type(value) is dict:
            self._entry(value, argument, rest, f"{path}[{argument!r}]")
        elif kind == "key" and type(value) in (list, tuple) and _is_index(argument, value):
            self._item(value, argument, rest, path)
        elif (kind, argument) == ("builtin", "len") and type(value) in (list, dict, np.ndarray):
            self._size(value, path)
        elif (kind, argument) == ("builtin", "next") and is_host_iterator(value):
            self.iterators.append(path)
        else:
            self._visit(value, (), path)

    def _entry(self, table: Any, key: Any, steps: Steps, path: str) -> None:
        get = dict.get if isinstance(table, dict) else type(table).get
        self._visit(self._read(table, key, path, get, table, key, ABSENT), steps, path)

    def _item(self, items: Sequence[Any], index: int, steps: Steps, path: str) -> None:
        full = f"{path}[{index}]"
        if not isinstance(items, tuple):
            self._read(items, index, full, operator.getitem, items, index)
        self._visit(items[index], steps, full)

    def _size(self, container: Any, path: str) -> None:
        if not isinstance(container, tuple):
            self._read(container, len, f"len({path})", operator.length_hint, container)

    def _attribute(self, owner: Any, name: str, steps: Steps, path: str) -> None:
        full, own = f"{path}.{name}", _vars(owner)
        if isinstance(owner, np.ndarray) and name in ("shape", "dtype", "ndim", "size"):
            self._read(owner, name, full, getattr, owner, name)
            return
        is_class = isinstance(owner, type)
        if not is_class and (isinstance(owner, types.ModuleType) or is_open(type(owner))):
            self._entry(own, name, steps, full)
        member = self._member(owner if is_class else type(owner), name, full)
        if member is not ABSENT:
            self._bind(member, owner, steps, path, full)
        elif name not in own:  # Perhaps `__getattr__` supplies it.
            self._visit(owner, (), path)

    def _member(self, kind: type, name: str, path: str) -> Any:
        for base in kind.__mro__:
            if self._is_users(base):
                self._read(base, name, path, vars(base).get, name, ABSENT)
            if name in vars(base):
                return vars(base)[name]
        return ABSENT

    def _bind(self, member: Any, owner: Any, steps: Steps, path: str, full: str) -> None:
        """Follows something that `owner` gets from its class."""
        is_class = isinstance(owner, type)
        method = member.fget if isinstance(member, property) else member
        if isinstance(member, types.MemberDescriptorType) and not is_class:
            if is_open(type(owner)):
                name = member.__name__
                value = self._read(owner, name, full, getattr, owner, name, ABSENT)
                self._visit(value, steps, full)
        elif isinstance(member, staticmethod):
            self._visit(member.__func__, steps, full)
        elif isinstance(member, classmethod):
            self._call(member.__func__, [owner if is_class else type(owner)], {}, full)
        elif isinstance(method, types.FunctionType) and self._is_users(method):
            self._call(method, [] if is_class else [owner], {}, full)
        elif hasattr(type(member), "__get__"):
            self._visit(member, (), full)
            self._visit(owner, (), path)
        else:
            self._visit(member, steps, full)

    def _call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], path: str) -> None:
        """Follows a call, of which some arguments may be known."""
        if not self._is_new((id(fn), *map(id, args), None, *map(id, kwargs.values())), (fn, args)):
            return
        if isinstance(fn, types.MethodType):
            self._call(fn.__func__, [fn.__self__, *args], kwargs, path)
        elif isinstance(fn, functools.partial):
            self._call(fn.func, [*fn.args, *args], {**fn.keywords, **kwargs}, path)
        elif isinstance(fn, types.FunctionType) and self._is_users(fn):
            self._run(fn, _bound(fn, args, kwargs))
        elif "__wrapped__" in _vars(fn) and not self._is_users(type(fn)):
            self._call(_vars(fn)["__wrapped__"], args, kwargs, path)
        else:
            is_function = isinstance(fn, types.FunctionType)
            for name, cell in _cells(fn).items() if is_function else ():
                self._cell(cell, (), name)
            for value in (fn, *args, *kwargs.values()):
                self._visit(value, (), path)

    def _run(self, fn: types.FunctionType, arguments: Mapping[str, Any]) -> None:
        code = self._read(fn, "__code__", f"{fn.__name__}.__code__", getattr, fn, "__code__")
        cells = _cells(fn)
        for scope, name, steps in uses(code):
            if scope == "global":
                self._entry(fn.__globals__, name, steps, name)
            elif scope == "module":
                self._visit(sys.modules.get(name), steps, name)
            elif name in cells:
                self._cell(cells[name], steps, name)
            elif name in arguments:
                self._visit(arguments[name], steps, name)

    def _cell(self, cell: types.CellType, steps: Steps, path: str) -> None:
        self._visit(self._read(cell, None, path, _contents, cell), steps, path)

    def _whole(self, value: Any, path: str) -> None:
        if isinstance(value, np.ndarray):
            self.arrays.append((path, value))
        elif isinstance(value, types.ModuleType | type):
            self._namespace(value, path)
        elif isinstance(value, types.FunctionType | types.MethodType | functools.partial):
            self._call(value, [], {}, path)
        elif isinstance(value, types.BuiltinMethodType):
            self._visit(value.__self__, (), path)
        else:
            self._items(value, path)
            self._instance(value, path)

    def _items(self, value: Any, path: str) -> None:
        if isinstance(value, dict | types.MappingProxyType):
            self._size(value, path)
            for key in _spaced(list(value)):
                self._entry(value, key, (), f"{path}[{key!r}]")
        elif isinstance(value, list | tuple | collections.deque):
            self._size(value, path)
            for index in _spaced(range(len(value))):
                self._item(value, index, (), path)
        elif isinstance(value, set):
            self._read(value, set, path, frozenset, value)

    def _instance(self, value: Any, path: str) -> None:
        own = _vars(value)
        if not is_open(type(value)):
            self._visit(own.get("__wrapped__"), (), path)
            return
        self._size(own, f"vars({path})")
        for name, attribute in list(own.items()):
            if not is_bookkeeping(value, name, attribute):
                self._entry(own, name, (), f"{path}.{name}")
            elif not isinstance(attribute, dict):  # It may lead to the user's module or schedule.
                self._visit(attribute, (), f"{path}.{name}")
        for base in type(value).__mro__:
            for name, member in list(vars(base).items()):
                is_slot = isinstance(member, types.MemberDescriptorType) and is_open(base)
                is_used = self._is_users(base) and _is_used(name, member) and name != "__init__"
                if is_slot or is_used:
                    self._attribute(value, name, (), path)

    def _namespace(self, value: types.ModuleType | type, path: str) -> None:
        for base in value.__mro__ if isinstance(value, type) else [value]:
            for name, member in list(vars(base).items()) if self._is_users(base) else ():
                if _is_used(name, member):
                    self._attribute(value, name, (), path)


def is_host_iterator(value: Any) -> bool:
    is_queue = hasattr(type(value), "_dequeue") or hasattr(type(value), "enqueue")
    return isinstance(value, Iterator) and not is_queue


def sample(size: int, *, whole_up_to: int) -> slice:
    """All of `size` positions, or if they are too many, a few that are evenly spaced."""
    return slice(None, None, 1 if size <= whole_up_to else size // _SAMPLE)


def _is_index(key: Any, items: Sequence[Any]) -> bool:
    return type(key) is int and -len(items) <= key < len(items)


def _spaced(keys: Sequence[Any]) -> Sequence[Any]:
    return keys[sample(len(keys), whole_up_to=_MOST_ENTRIES)]


def _vars(value: Any) -> Mapping[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES


def _cells(fn: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The name is not bound.
        return ABSENT


def _bound(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The known arguments and the defaults, by parameter."""
    signature = inspect.signature(fn, follow_wrapped=False)
    try:
        bound = signature.bind_partial(*args, **kwargs)
    except TypeError:  # The call itself will say what is wrong.
        bound = signature.bind_partial()
    bound.apply_defaults()
    return bound.arguments


def _is_used(name: str, member: Any) -> bool:
    """False for Python's own records in a class or module, such as `__annotations__`."""
    return not name.startswith("__") or isinstance(member, types.FunctionType)
