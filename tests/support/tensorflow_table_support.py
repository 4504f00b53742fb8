"""A model with a large table, and a way to find the operations that take time for every row."""

import contextlib
import re
from unittest import mock

import numpy as np
from tensorflow_support import tf

from ipu_ops.execution.kernel import Kernel

ROWS, WIDTH = 50_021, 3  # No other size in these tests has the digits of this prime.

_rng = np.random.default_rng(0)
TABLE = _rng.normal(size=(ROWS, WIDTH)).astype(np.float32)
IDS = _rng.choice([0, 1, 2, 3, 5, 8, 13, 21, 34, 55, 4181, ROWS - 1], (48, 2))
TARGETS = _rng.normal(size=(48, WIDTH)).astype(np.float32)

_INSTRUCTION = re.compile(rf"= \w+\[[\d,]*\b{ROWS}\b[\d,]*\]\S* ([\w-]+)\(")
_IN_PLACE = {"opt-barrier", "bitcast", "dynamic-update-slice", "scatter"}
_PASSING = {"call", "conditional", "fusion", "get-tuple-element", "parameter", "while"}


def examples(size, count=None):
    """Batches of a fixed shape, or of the first `count` examples with a short one at the end."""
    data = tf.data.Dataset.from_tensor_slices((IDS[:count], TARGETS[:count]))
    return data.batch(size, drop_remainder=count is None)


def squared_error(rows, targets):
    """The sum over a batch, whose examples each add up their rows."""
    return tf.reduce_sum(tf.square(tf.reduce_sum(rows, 1) - targets)) / 2


@contextlib.contextmanager
def compiled_programs():
    """Yields a list that gains the HLO text of each kernel that is compiled."""
    texts, compile_kernel = [], Kernel._compile

    def recording(kernel):
        texts.append((executable := compile_kernel(kernel)).as_text())
        return executable

    with mock.patch.object(Kernel, "_compile", recording):
        yield texts


@contextlib.contextmanager
def whole_table_operations():
    """Yields a list that ends up with each compiled operation that writes every row of a table."""
    found = []
    with compiled_programs() as texts:
        yield found
    kinds = _INSTRUCTION.findall("\n".join(texts))
    assert "parameter" in kinds
    found += (kind for kind in kinds if kind not in _IN_PLACE | _PASSING)
