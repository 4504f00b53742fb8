"""Adjusts what mkdocstrings reads from the source."""

import re
from typing import Any

import griffe

_DOCTEST = re.compile(r"^( *)>>> .*(\n *\S.*)*", re.MULTILINE)


class FenceDoctests(griffe.Extension):
    """Shows doctests as code. Markdown would take `>>>` for a nested quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = _DOCTEST.sub(r"\1```pycon\n\g<0>\n\1```", obj.docstring.value)


class HideSpecialMembers(griffe.Extension):
    """Leaves out `__repr__` and the like, but keeps the signatures that users call."""

    def on_class_members(self, *, cls: griffe.Class, **_: Any) -> None:
        for name, member in list(cls.members.items()):
            if member.is_special and name not in ("__init__", "__new__", "__call__"):
                cls.del_member(name)
