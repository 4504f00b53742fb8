"""A pytest plugin that lets Keras 3 and the TensorFlow front end share the test process.

That front end makes `import keras` give Keras 2 for good. So the name is lent to Keras 3 while one
of its files is collected, or one of its tests runs.
"""

import contextlib
import re
import sys

import pytest

from ipu_estimator import aliases

USES_KERAS_3 = re.compile(
    r"ipu_estimator/keras/|layers/(test_)?keras_model|test_(interface|libraries|keras_fit|regularizers)\.py"
    r"|reference/keras\.md"
)
_modules = {}  # Those of Keras 3, while the name is not its.


def _is_keras(name):
    return name.partition(".")[0] == "keras"


def _swap(modules):
    old = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_keras(name)}
    sys.modules.update(modules)
    return old


@contextlib.contextmanager
def _keras_3():
    paths = aliases._SUBMODULES.paths
    aliased = set(filter(_is_keras, paths))
    keras_2 = _swap(_modules) if aliased else {}
    paths -= aliased
    try:
        yield
    finally:
        _modules.update({name: sys.modules[name] for name in list(sys.modules) if _is_keras(name)})
        if aliased:
            _swap(keras_2)
            paths |= aliased


def _context(node):
    return _keras_3() if USES_KERAS_3.search(node.nodeid) else contextlib.nullcontext()


def pytest_itemcollected(item):
    if USES_KERAS_3.search(item.nodeid):  # On JAX 0.12, plain Keras warns so about 64-bit data.
        item.add_marker(pytest.mark.filterwarnings("ignore:Explicitly requested dtype"))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    with _context(collector):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with _context(item):
        return (yield)
