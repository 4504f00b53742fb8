"""The manual documents each public name once, in a mkdocstrings block such as `::: ipu_ops.cond`."""

import collections
import inspect
import pkgutil
import re

from test_interface import MODULES, ROOT

# The block's target, and the list in its `members` option if it has one.
BLOCK = re.compile(r"^::: (\S+)$(?:(?:\n +.*)*?\n +members: \[([^]]*)\])?", re.M)
OUTSIDE_ALL = ["ipu_ops.layers.Onnx", "ipu_estimator.popart.torch.torchwriter.PytorchNetWriter"]
# These are made at import, so mkdocstrings cannot see them. The PopART page describes them.
GENERATED = re.compile(r"ipu_estimator\.popart\.reserved\w+Prefix")


def names_in(module):
    names = [f"{module}.{name}" for name in pkgutil.resolve_name(module).__all__]
    return [name for name in names if not inspect.ismodule(pkgutil.resolve_name(name))]


def identity(name):
    """Returns a key that is equal for two names of the same function or class."""
    value = pkgutil.resolve_name(name)
    return value if callable(value) else name


def documented_names():
    for page in (ROOT / "docs").rglob("*.md"):
        for target, members in BLOCK.findall(page.read_text(encoding="utf-8")):
            if members:
                yield from (f"{target}.{member}" for member in re.findall(r"\w+", members))
            elif inspect.ismodule(pkgutil.resolve_name(target)):
                yield from names_in(target)
            else:
                yield target


def test_every_public_name_has_exactly_one_block():
    blocks = collections.Counter(map(identity, documented_names()))
    public = [name for module in MODULES for name in names_in(module)] + OUTSIDE_ALL
    counts = {name: blocks[identity(name)] for name in public if not GENERATED.fullmatch(name)}
    assert {name: count for name, count in counts.items() if count != 1} == {}
