"""Identifies a call site in user code, unaffected by edits to comments or line numbers."""

import dis
import functools
import hashlib
import inspect
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import TypeAlias

Site: TypeAlias = tuple[str, ...]
"""A digest of each call in progress in the user's code, innermost first."""

MAX_SITE_DEPTH = 8
_LIBRARIES = ("ipu_ops", "ipu_estimator", "jax", "flax", "contextlib")
_HAS_WORD = frozenset((*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst))


def current_site() -> Site:
    """Returns a hash of each call in the user's part of the Python stack, innermost first."""
    calls = (_digest(frame.f_code, frame.f_lasti) for frame in _users_frames())
    return tuple(itertools.islice(calls, MAX_SITE_DEPTH))


def shared_calls(a: Site, b: Site) -> int:
    """Returns how many calls two call stacks have in common, counted from the innermost."""
    return len(list(itertools.takewhile(bool, map(operator.eq, a, b))))


def _users_frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame and (module := str(frame.f_globals.get("__name__"))) != "ipu_ops.program.program":
        if module.partition(".")[0] not in _LIBRARIES:
            yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=4096)
def _digest(code: CodeType, offset: int) -> str:
    """Hashes a call by the names and constants on its line, and its rank among identical lines.

    It reads the bytecode, since the source file may be missing or may have been edited.
    """
    positions = list(code.co_positions())
    position, words = positions[offset // 2], _words_by_line(code)
    line = position[0]
    alike = [other for other in words if words[other] == words.get(line)]
    on_line = list(dict.fromkeys(other for other in positions if other[0] == line))
    rank = alike.index(line) if alike else 0
    description = code.co_name, words.get(line), rank, len(alike), on_line.index(position)
    return hashlib.blake2b(repr(description).encode(), digest_size=6).hexdigest()


@functools.lru_cache(maxsize=256)
def _words_by_line(code: CodeType) -> dict[int | None, list[object]]:
    words = defaultdict[int | None, list[object]](list)
    for instruction in dis.get_instructions(code):
        is_word = isinstance(instruction.argval, str | int | float)
        if instruction.opcode in _HAS_WORD and is_word and instruction.positions:
            words[instruction.positions.lineno].append(instruction.argval)
    return dict(words)
