"""The public interface is the one on record, so that it changes only on purpose.

After adding to it, run this file as a script and read the record's diff. Programs rely on every
name and parameter there, so none may go.
"""

import collections
import enum
import importlib
import inspect
import pkgutil
import re
import types
from pathlib import Path

ROOT = Path(__file__).parents[1]
RECORD = ROOT / "tests" / "fixtures" / "interface.txt"
MODULES = [
    "ipu_estimator",
    "ipu_estimator.gcprofile",
    "ipu_estimator.hooks",
    "ipu_estimator.metrics",
    "ipu_estimator.popart",
    "ipu_estimator.popart.torch",
    "ipu_estimator.summary",
    "ipu_estimator.weights",
    "ipu_ops",
    "ipu_ops.errors",
    "ipu_ops.layers",
    "ipu_ops.layers.constraints",
    "ipu_ops.layers.regularizers",
    "ipu_ops.losses",
    "ipu_ops.nn",
    "ipu_ops.optimizers",
    "ipu_ops.profiling",
    "ipu_ops.utils",
    "ipu_estimator.ipu",  # Last, as it holds only second names.
]
PLAIN = (bool, int, float, str, type(None))
# A mkdocstrings block in the manual: its target, and the list in any `members` option.
BLOCK = re.compile(r"^::: (\S+)$(?:(?:\n +.*)*?\n +members: \[([^]]*)\])?", re.M)
NEED_AN_EXTRA = ["ipu_ops.layers.Equinox", "ipu_ops.layers.Keras", "ipu_ops.layers.Onnx"]
OUTSIDE_ALL = [*NEED_AN_EXTRA, "ipu_estimator.popart.torch.torchwriter.PytorchNetWriter"]
# These are made at import, so mkdocstrings cannot see them. The PopART page describes them.
GENERATED = re.compile(r"ipu_estimator\.popart\.reserved\w+Prefix")


def parameters(fn):
    def bare(parameter):
        default = parameter.default
        if isinstance(default, enum.Enum):
            default = default.name
        elif default is not parameter.empty and not isinstance(default, PLAIN):
            default = ...
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature(list(map(bare, inspect.signature(fn).parameters.values()))))


def is_ours(value):
    return getattr(value, "__module__", "").startswith("ipu_")


def members(value):
    if isinstance(value, types.ModuleType):
        return {name: getattr(value, name) for name in getattr(value, "__all__", vars(value))}
    if issubclass(value, enum.Enum):
        return dict.fromkeys(value.__members__)
    bases = filter(is_ours, reversed(value.__mro__))
    return {name: member for base in bases for name, member in vars(base).items()}


def describe(path, value, seen):
    """A line for a name and for each of its members. A second name for something only says so."""
    value = getattr(value, "__func__", value)
    is_module, is_function = inspect.ismodule(value), inspect.isfunction(value)
    if not (is_module or ((is_function or inspect.isclass(value)) and is_ours(value))):
        yield path
    elif is_function:
        yield path + parameters(value)
    elif (first := seen.setdefault(value, path)) != path:
        yield f"{path} = {first}"
    else:
        yield path
        for name, member in sorted(members(value).items()):
            if not name.startswith("_") or name in ("__new__", "__init__", "__call__"):
                yield from describe(f"{path}.{name}", member, seen)


def interface():
    modules = {name: importlib.import_module(name) for name in MODULES}
    seen = {module: name for name, module in modules.items()}
    roots = modules | {name: pkgutil.resolve_name(name) for name in NEED_AN_EXTRA}
    return sorted({line for name, root in roots.items() for line in describe(name, root, seen)})


def test_the_interface_is_the_one_on_record():
    assert interface() == RECORD.read_text(encoding="utf-8").splitlines()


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


def test_every_public_name_has_exactly_one_block_in_the_manual():
    """A second name for a function or a class may rely on the block of the first name."""
    blocks = collections.Counter(documented_names())
    assert [name for name, count in blocks.items() if count > 1] == []

    documented = set(map(identity, blocks))
    public = [name for module in MODULES for name in names_in(module)] + OUTSIDE_ALL
    missing = [name for name in public if identity(name) not in documented]
    assert [name for name in missing if not GENERATED.fullmatch(name)] == []


if __name__ == "__main__":
    RECORD.write_text("\n".join(interface()) + "\n", encoding="utf-8")
