"""Reads from a function's bytecode how it uses each name, as in `config.rates["decay"]`."""

import dis
import functools
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, Literal, NamedTuple

_LOADS_OF_GLOBALS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_FILLERS = ("EXTENDED_ARG", "PRECALL", "PUSH_NULL")
_FOLLOWED_BUILTINS = ("len", "next")


class Access(NamedTuple):
    """One operation on a value: `value.x`, `value["x"]`, or a call such as `len(value)`."""

    kind: Literal["attribute", "key", "builtin"]
    argument: Any


class Use(NamedTuple):
    """A read of a name, followed by a chain of accesses, as in `config.rates["decay"]`."""

    scope: Literal["local", "global", "module"]
    name: str
    steps: tuple[Access, ...]


@functools.lru_cache(maxsize=4096)
def uses(code: CodeType) -> tuple[Use, ...]:
    """Returns the names that `code` and its nested functions read. Closure names count as local.

    >>> for use in uses((lambda config: config.rates["decay"]).__code__):
    ...     print(use.scope, use.name, [step.argument for step in use.steps])
    local config ['rates', 'decay']
    """
    found = list(_own_uses(code))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            found += [u for u in uses(inner) if u.scope != "local" or u.name in inner.co_freevars]
    if "__class__" in code.co_freevars and code.co_argcount:  # `super()` takes `self` unnamed.
        found.append(Use("local", code.co_varnames[0], ()))
    return tuple(dict.fromkeys(found))


def _own_uses(code: CodeType) -> Iterator[Use]:
    ops = [op for op in dis.get_instructions(code) if op.opname not in _FILLERS]
    for index, op in enumerate(ops):
        if op.opname == "IMPORT_NAME":
            yield Use("module", op.argval, ())
        elif op.opname in _LOADS_OF_GLOBALS:
            yield from _use_at("global", op.argval, ops, index)
        elif names := _loaded_locals(op, code):
            yield from (Use("local", name, ()) for name in names[:-1])
            yield from _use_at("local", names[-1], ops, index)


def _loaded_locals(op: dis.Instruction, code: CodeType) -> list[str]:
    """Returns the locals that an instruction loads. From Python 3.13 there can be two."""
    if "LOAD" in op.opname and "DEREF" in op.opname:
        return [op.argval]
    if "LOAD_FAST" not in op.opname:
        return []
    names = op.argval if isinstance(op.argval, tuple) else (op.argval,)
    cells = (*code.co_cellvars, *code.co_freevars)  # These are loaded only to make a closure.
    return [name for name in names[op.opname.startswith("STORE") :] if name not in cells]


def _use_at(scope: Any, name: str, ops: Sequence[dis.Instruction], start: int) -> Iterator[Use]:
    steps, end = [], start + 1
    while step := _step(*ops[end : end + 2]):
        steps.append(step)
        end += 2 if step.kind == "key" else 1
    before, after = ops[start - 1], ops[end]
    is_only_argument = before.opname == "LOAD_GLOBAL" and (after.opname, after.arg) == ("CALL", 1)
    if is_only_argument and before.argval in _FOLLOWED_BUILTINS:
        steps.append(Access("builtin", before.argval))
    if after.opname != "STORE_ATTR":  # `value.x = 1` reads nothing of `value`.
        yield Use(scope, name, tuple(steps))


def _step(op: dis.Instruction, following: dis.Instruction | None = None) -> Access | None:
    if op.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return Access("attribute", op.argval)
    if op.opname == "LOAD_CONST" and following and following.opname == "BINARY_SUBSCR":
        return Access("key", op.argval)
    return None
