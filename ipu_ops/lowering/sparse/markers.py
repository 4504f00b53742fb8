"""The two markers that say where an array is mostly zero. `rewrite.py` replaces them.

| Primitive | Operand | Results |
|---|---|---|
| `few_rows` | an array with at most `capacity` rows that are not zero | the same array |
| `to_rows` | such an array | the ids of those rows, and the rows, padded to `capacity` |
"""

from typing import Any

import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching

few_rows_p = Primitive("ipu_few_rows")
to_rows_p = Primitive("ipu_to_rows")
to_rows_p.multiple_results = True
MARKERS = (few_rows_p, to_rows_p)


def _to_rows_type(x: Any, *, capacity: int) -> list[ShapedArray]:
    ids = ShapedArray((capacity,), np.dtype(np.int32))
    return [ids, ShapedArray((capacity, *x.shape[1:]), x.dtype)]


few_rows_p.def_abstract_eval(lambda x, *, capacity: x)
to_rows_p.def_abstract_eval(_to_rows_type)

# A derivative or a batch of such an array is an ordinary array.
ad.defjvp(few_rows_p, lambda tangent, _, *, capacity: tangent)
batching.primitive_batchers[few_rows_p] = lambda args, axes, *, capacity: (args[0], axes[0])
