"""Finds the work that a compiled program does on whole tables."""

import re

# These pass a buffer on, or change some of its rows in place.
_FREE = {"parameter", "get-tuple-element", "tuple", "while", "conditional", "call", "bitcast"}
_IN_PLACE = {"scatter", "dynamic-update-slice", "fusion", "opt-barrier"}


def work_on_whole(program, rows):
    """Returns the instructions of an `extend.Program` that write all of an array of `rows` rows."""
    text = "\n".join(executable.as_text() for executable in program.compile())
    found = re.findall(r"= (\w+\[[\d,]*\])\S* ([\w-]+)\(", text)
    assert found
    has_rows = re.compile(rf"[\[,]{rows}[\],]")
    return [x for x in found if has_rows.search(x[0]) and x[1] not in _FREE | _IN_PLACE]
