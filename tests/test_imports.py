"""Imports point one way: downward in the table of docs/architecture.md."""

import ast
import graphlib
import re
from functools import cache
from pathlib import Path

import pytest

import ipu_ops
from ipu_ops import extend

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = ("errors", "layers", "losses", "nn", "optimizers", "profiling", "utils")
PACKAGES = ("ipu_ops", "ipu_estimator")
HELPERS = (
    "arguments",
    "arrays",
    "beam_search",
    "callables",
    "contexts",
    "errors",
    "files",
    "partitions",
    "precision",
    "strings",
    "weighting",
)
LIBRARIES = ("export", "onnx", "profiling", "stablehlo")
TENSORFLOW_PRIVATE = "ipu_estimator/tensorflow/private"


def names_imported(source, package):
    """The full name of all that `source` imports, also in functions and for type checking."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = package[: len(package) - node.level + 1] if node.level else ()
            module = ".".join(filter(None, (*parents, node.module)))
            yield from (f"{module}.{alias.name}" for alias in node.names)


@cache
def imports_of(package):
    files = [path.relative_to(ROOT) for path in (ROOT / package).rglob("*.py")]
    return {
        (file.as_posix(), name)
        for file in files
        for name in names_imported((ROOT / file).read_bytes(), file.parent.parts)
    }


def reaching(target, *, package):
    return {pair for pair in imports_of(package) if f"{pair[1]}.".startswith(f"{target}.")}


def heights(package):
    """How high each part of a package stands. Parts in one row may not import each other."""
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    cells = re.findall(rf"^\| `{package}/([^|]*)\|", page, re.M)
    rows = [["__main__", "ipu"], ["__init__"], *(re.findall(r"(\w+)(?:/|\.py)`", c) for c in cells)]
    return {part: -index for index, row in enumerate(rows) for part in row}


def is_for_front_ends(name):
    match name.split(".")[1:]:
        case [] | ["extend"]:
            return True
        case [module, *_] if module in HELPERS + LIBRARIES:
            return True
        case [member]:
            return member in ipu_ops.__all__
        case ["extend", member]:
            return member in extend.__all__
        case [module, member] if module in PUBLIC_MODULES:
            return member in getattr(ipu_ops, module).__all__
    return False


@cache
def source_trees():
    paths = (path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
    return {path.relative_to(ROOT): ast.parse(path.read_bytes()) for path in paths}


@pytest.mark.parametrize(
    ("source", "name"),
    [
        ("import x.y as z", "x.y"),
        ("def f():\n    from x.y import z", "x.y.z"),
        ("from . import z", "a.b.z"),
        ("from ..y import z", "a.y.z"),
    ],
)
def test_every_form_of_import_is_seen(source, name):
    assert list(names_imported(source, ("a", "b"))) == [name]


def test_the_machine_does_not_know_its_front_ends():
    assert reaching("ipu_estimator", package="ipu_ops") == set()


def test_front_ends_use_only_what_is_offered_to_them():
    used = reaching("ipu_ops", package="ipu_estimator")
    assert used
    assert {(file, name) for file, name in used if not is_for_front_ends(name)} == set()


def test_extend_offers_only_what_a_front_end_uses():
    imported = reaching("ipu_ops.extend", package="ipu_estimator")
    used = {name.rpartition(".")[2] for _, name in imported}
    for path in (ROOT / "ipu_estimator").rglob("*.py"):
        used.update(re.findall(r"extend\.(\w+)", path.read_text(encoding="utf-8")))
    assert set(extend.__all__) - used == set()


@pytest.mark.parametrize("package", PACKAGES)
def test_the_table_places_every_part(package):
    parts = {Path(file).with_suffix("").parts[1] for file, _ in imports_of(package)}
    entry_points = {"__main__", "ipu"}
    assert parts - entry_points == heights(package).keys() - entry_points


@pytest.mark.parametrize("package", PACKAGES)
def test_parts_import_downward(package):
    height, upward = heights(package), set()
    for file, name in reaching(package, package=package):
        importer = Path(file).with_suffix("").parts[1]
        imported = f"{name}.".split(".")[1]
        imported = imported if imported in height else "__init__"
        if imported != importer and height[imported] >= height[importer]:
            upward.add((file, name))
    assert upward == set()


def test_no_modules_import_each_other_in_a_circle():
    def module_of(file):
        return ".".join(Path(file).with_suffix("").parts).removesuffix(".__init__")

    graph = {module_of(file): set() for file in source_trees()}
    for file, name in imports_of("ipu_ops") | imports_of("ipu_estimator"):
        graph[module_of(file)].add(name if name in graph else name.rpartition(".")[0])
    assert graph.keys() <= set(graphlib.TopologicalSorter(graph).static_order())


def test_private_members_stay_in_the_package_that_defines_them():
    defined, used = set(), set()
    for path, tree in source_trees().items():
        package = path.with_suffix("").parts[:2]
        for node in ast.walk(tree):
            match node:
                case ast.FunctionDef(name) | ast.Name(name, ast.Store()):
                    defined.add((package, name))
                case ast.Attribute(ast.Name("self" | "cls"), name):
                    defined.add((package, name))
                case ast.Attribute() if path.is_relative_to(TENSORFLOW_PRIVATE):
                    pass
                case ast.Attribute(_, name) if re.match("_[^_]", name):
                    used.add((package, name))
    of_dependencies = {"_exit", "_fields", "_replace", "_trace", "_value_holders"}
    assert {pair for pair in used - defined if pair[1] not in of_dependencies} == set()


@pytest.mark.parametrize("package", ["ipu_ops", "ipu_estimator", "examples", "tests"])
def test_nothing_imports_the_inside_of_jax(package):
    assert reaching("jax._src", package=package) == set()


@pytest.mark.parametrize("inside", ["tensorflow.python", "tensorflow.compiler", "tf_keras.src"])
def test_the_inside_of_tensorflow_is_imported_in_one_folder(inside):
    files = {file for package in PACKAGES for file, _ in reaching(inside, package=package)}
    assert {file for file in files if not Path(file).is_relative_to(TENSORFLOW_PRIVATE)} == set()


def test_the_inside_of_keras_3_is_imported_in_one_module_of_each_package():
    files = {file for package in PACKAGES for file, _ in reaching("keras.src", package=package)}
    assert files == {"ipu_estimator/keras/private.py", "ipu_ops/layers/keras_model_private.py"}
