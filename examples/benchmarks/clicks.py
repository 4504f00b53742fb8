"""The click model that is timed with small and large tables. It needs only NumPy.

All fields of an example share one table. Their rows and the example's numbers go through a
perceptron, and Adagrad trains everything.
"""

import numpy as np

WIDTH, NUMBERS, HIDDEN, RATE = 16, 13, (256, 128), 0.05
EXAMPLES = 2**18


def synthetic_log(rows: int, fields: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids, numbers and labels. The ids are uniform, which is the worst case for a cache."""
    random = np.random.default_rng(0)
    numbers = random.standard_normal((EXAMPLES, NUMBERS), np.float32)
    labels = numbers[:, 0] * numbers[:, 1] + random.standard_normal(EXAMPLES) > 1
    return random.integers(0, rows, (EXAMPLES, fields), np.int32), numbers, np.float32(labels)


def state_bytes(rows: int) -> int:
    """The size of the table and of Adagrad's slot for it."""
    return 2 * rows * WIDTH * 4
