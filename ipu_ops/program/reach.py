"""Finds the Python values that a function can read, from its bytecode and without running it."""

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

from ipu_ops.program.bytecode import Access, uses
from ipu_ops.program.ownership import (
    has_settings,
    is_bookkeeping,
    is_user_code,
    package_of_callable,
)

ABSENT: Final = object()
"""The value of a name, attribute or key that does not exist."""

PLAIN: Final = (int, float, complex, str, bytes, range, np.generic, PurePath)
"""The immutable types, which are compared by value."""

_MOST_ENTRIES = 1024
_SAMPLE = 256
_NO_ATTRIBUTES: Final = types.MappingProxyType[str, Any]({})

Accesses = tuple[Access, ...]


class Place(NamedTuple):
    """A variable, attribute or item that holds a Python value.

    Attributes:
        path: The expression that reads it, such as `self.rates['decay']`.
        read: Returns its current value.
        value: Its value when it was found.
    """

    path: str
    read: Callable[[], Any]
    value: Any


class Reach:
    """The Python values that `fn(*args, **kwargs)` can read, following calls into user code.

    For `config.rate`, only the attribute `rate` is recorded. If the code passes a value to another
    function, or calls a library method on it, everything inside the value is recorded.

    Attributes:
        places: Each place, keyed by the `id` of its container and its key in that container.
        arrays: The NumPy arrays whose contents the function can read, each with its path.
        iterators: The paths of the Python iterators on which the function calls `next`.
    """

    def __init__(
        self, fn: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        self.places: dict[tuple[int, Hashable], Place] = {}
        self.arrays: list[tuple[str, np.ndarray]] = []
        self.iterators: list[str] = []
        self._is_user_code = functools.partial(is_user_code, home=package_of_callable(fn))
        self._seen: dict[Hashable, Any] = {}  # Keeps the objects alive, so no id is reused.
        self._pending = collections.deque[tuple[Any, Accesses, str]]()
        self._call(fn, args, kwargs, "fn")
        while self._pending:
            self._follow(*self._pending.popleft())

    def _visit(self, value: Any, steps: Accesses, path: str) -> None:
        if not isinstance(value, PLAIN) and self._is_new((id(value), steps), value):
            self._pending.append((value, steps, path))

    def _is_new(self, key: Hashable, owner: Any) -> bool:
        is_new = key not in self._seen
        self._seen.setdefault(key, owner)
        return is_new

    def _read(self, holder: Any, key: Hashable, path: str, get: Any, *args: Any) -> Any:
        read = functools.partial(get, *args)
        return self.places.setdefault((id(holder), key), Place(path, read, read())).value

    def _follow(self, value: Any, steps: Accesses, path: str) -> None:
        if not steps:
            self._everything_in(value, path)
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

    def _entry(self, table: Any, key: Any, steps: Accesses, path: str) -> None:
        get = dict.get if isinstance(table, dict) else type(table).get
        self._visit(self._read(table, key, path, get, table, key, ABSENT), steps, path)

    def _item(self, items: Sequence[Any], index: int, steps: Accesses, path: str) -> None:
        full = f"{path}[{index}]"
        if not isinstance(items, tuple):
            self._read(items, index, full, operator.getitem, items, index)
        self._visit(items[index], steps, full)

    def _size(self, container: Any, path: str) -> None:
        if not isinstance(container, tuple):
            self._read(container, len, f"len({path})", operator.length_hint, container)

    def _attribute(self, owner: Any, name: str, steps: Accesses, path: str) -> None:
        full, own = f"{path}.{name}", _vars(owner)
        if isinstance(owner, np.ndarray) and name in ("shape", "dtype", "ndim", "size"):
            self._read(owner, name, full, getattr, owner, name)
            return
        is_class = isinstance(owner, type)
        if not is_class and (isinstance(owner, types.ModuleType) or has_settings(type(owner))):
            self._entry(own, name, steps, full)
        member = self._member(owner if is_class else type(owner), name, full)
        if member is not ABSENT:
            self._bind(member, owner, steps, path, full)
        elif name not in own:  # Perhaps `__getattr__` supplies it.
            self._visit(owner, (), path)

    def _member(self, kind: type, name: str, path: str) -> Any:
        for base in kind.__mro__:
            if self._is_user_code(base):
                self._read(base, name, path, vars(base).get, name, ABSENT)
            if name in vars(base):
                return vars(base)[name]
        return ABSENT

    def _bind(self, member: Any, owner: Any, steps: Accesses, path: str, full: str) -> None:
        """Records the values read through a member of `owner`'s class, such as a method."""
        is_class = isinstance(owner, type)
        method = member.fget if isinstance(member, property) else member
        if isinstance(member, types.MemberDescriptorType) and not is_class:
            if has_settings(type(owner)):
                name = member.__name__
                value = self._read(owner, name, full, getattr, owner, name, ABSENT)
                self._visit(value, steps, full)
        elif isinstance(member, staticmethod):
            self._visit(member.__func__, steps, full)
        elif isinstance(member, classmethod):
            self._call(member.__func__, [owner if is_class else type(owner)], {}, full)
        elif isinstance(method, types.FunctionType) and self._is_user_code(method):
            self._call(method, [] if is_class else [owner], {}, full)
        elif hasattr(type(member), "__get__"):
            self._visit(member, (), full)
            self._visit(owner, (), path)
        else:
            self._visit(member, steps, full)

    def _call(self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], path: str) -> None:
        """Records the values that a call of `fn` can read, given those arguments that are known."""
        if not self._is_new((id(fn), *map(id, args), None, *map(id, kwargs.values())), (fn, args)):
            return
        if isinstance(fn, types.MethodType):
            self._call(fn.__func__, [fn.__self__, *args], kwargs, path)
        elif isinstance(fn, functools.partial):
            self._call(fn.func, [*fn.args, *args], {**fn.keywords, **kwargs}, path)
        elif isinstance(fn, types.FunctionType) and self._is_user_code(fn):
            self._run(fn, _bound(fn, args, kwargs))
        elif "__wrapped__" in _vars(fn) and not self._is_user_code(type(fn)):
            self._call(_vars(fn)["__wrapped__"], args, kwargs, path)
        else:
            is_function = isinstance(fn, types.FunctionType)
            for name, cell in _closure_cells(fn).items() if is_function else ():
                self._closure_cell(cell, (), name)
            for value in (fn, *args, *kwargs.values()):
                self._visit(value, (), path)

    def _run(self, fn: types.FunctionType, arguments: Mapping[str, Any]) -> None:
        code = self._read(fn, "__code__", f"{fn.__name__}.__code__", getattr, fn, "__code__")
        cells = _closure_cells(fn)
        for scope, name, steps in uses(code):
            if scope == "global":
                self._entry(fn.__globals__, name, steps, name)
            elif scope == "module":
                self._visit(sys.modules.get(name), steps, name)
            elif name in cells:
                self._closure_cell(cells[name], steps, name)
            elif name in arguments:
                self._visit(arguments[name], steps, name)

    def _closure_cell(self, cell: types.CellType, steps: Accesses, path: str) -> None:
        self._visit(self._read(cell, None, path, _contents, cell), steps, path)

    def _everything_in(self, value: Any, path: str) -> None:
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
        if not has_settings(type(value)):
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
                is_slot = isinstance(member, types.MemberDescriptorType) and has_settings(base)
                is_used = self._is_user_code(base) and _is_used(name, member) and name != "__init__"
                if is_slot or is_used:
                    self._attribute(value, name, (), path)

    def _namespace(self, value: types.ModuleType | type, path: str) -> None:
        for base in value.__mro__ if isinstance(value, type) else [value]:
            for name, member in list(vars(base).items()) if self._is_user_code(base) else ():
                if _is_used(name, member):
                    self._attribute(value, name, (), path)


def is_host_iterator(value: Any) -> bool:
    is_queue = hasattr(type(value), "_dequeue") or hasattr(type(value), "enqueue")
    return isinstance(value, Iterator) and not is_queue


def sample(size: int, *, whole_up_to: int) -> slice:
    """Returns a slice of about 256 of `size` items, or of all if `size <= whole_up_to`."""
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


def _closure_cells(fn: types.FunctionType) -> dict[str, types.CellType]:
    return dict(zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True))


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # The name is not bound.
        return ABSENT


def _bound(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    signature = inspect.signature(fn, follow_wrapped=False)
    try:
        bound = signature.bind_partial(*args, **kwargs)
    except TypeError:  # The call itself will say what is wrong.
        bound = signature.bind_partial()
    bound.apply_defaults()
    return bound.arguments


def _is_used(name: str, member: Any) -> bool:
    return not name.startswith("__") or isinstance(member, types.FunctionType)
