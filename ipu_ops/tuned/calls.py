"""Calls the kernels through `jax.ffi`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from ipu_ops.lowering.bodies import Atom
from ipu_ops.tuned.atoms import dtype_of, is_supported, shape_of
from ipu_ops.tuned.chaining import Chain
from ipu_ops.tuned.library import Library
from ipu_ops.tuned.nodes import Node, Write

# A key for an interpreter's rules. Its equations have a `chain`, and are never bound.
call_p = Primitive("ipu_call")
call_p.multiple_results = True


def allocate(library: Library, atoms: Sequence[Atom], *, after: Sequence[Any]) -> list[Any]:
    """Returns arrays like `atoms` with unspecified contents, made once the arrays `after` exist.

    XLA would fill an array with zeros, and copy it for each loop state that starts from it.
    """
    types = [jax.ShapeDtypeStruct(shape_of(x), dtype_of(x)) for x in atoms if is_supported(x)]
    floats = [x for x in after if jnp.result_type(x) == np.float32]
    blanks = iter(jax.ffi.ffi_call(library.target, types)(*floats) if types else ())
    return [next(blanks) if is_supported(x) else lax.empty(shape_of(x), dtype_of(x)) for x in atoms]


class Caller:
    """The interpreter's rule for the `call_p` equations of one body.

    Each call takes a token from the one before. XLA would otherwise run several at once, although
    each can use every core, and would copy a buffer before a call that overwrites it.
    """

    def __init__(self, library: Library, threads: int) -> None:
        self._library, self._threads = library, threads
        self._token: list[Any] = []
        self._buffers: dict[Node, Any] = {}

    def __call__(self, eqn: JaxprEqn, *values: Any) -> list[Any]:
        chain: Chain = eqn.params["chain"]
        inputs, outputs = chain.operands(), chain.outputs
        for node, value in zip(inputs, values, strict=True):
            if node not in self._buffers:
                self._buffers[node] = node.pack(jnp.asarray(value, node.atom.aval.dtype))
        operands = [self._buffers[node] for node in inputs]
        types = [jax.ShapeDtypeStruct(node.shape, node.atom.aval.dtype) for node in outputs]
        first = self.first_result(operands)
        numbers = {node: i for i, node in enumerate(inputs)}
        numbers |= {node: i for i, node in enumerate(outputs, first)}
        aliases = {numbers[old]: outputs.index(new) for old, new in chain.overwrites.items()}
        words = self._plan(chain, numbers, first + len(types) + 1)
        results = self.launch(words, operands, types, aliases)
        self._buffers.update(zip(outputs, results, strict=True))
        return [node.unpack(buffer) for node, buffer in zip(outputs, results, strict=True)]

    def first_result(self, operands: Sequence[Any]) -> int:
        """Returns the number that the buffer of the next call's first result will have."""
        return len(operands) + len(self._token)

    def launch(
        self,
        words: Sequence[int],
        operands: Sequence[Any],
        types: Sequence[Any],
        aliases: dict[int, int],
        *,
        is_scan: bool = False,
    ) -> list[Any]:
        """Adds a call after the previous one, and returns its results."""
        types = [*types, jax.ShapeDtypeStruct((), np.bool_)]
        kernel = jax.ffi.ffi_call(self._library.target, types, input_output_aliases=aliases)
        plan = np.array([self._threads, is_scan, *words], np.int64)
        *results, token = kernel(*operands, *self._token, plan=plan)
        self._token = [token]
        return results

    def _plan(self, chain: Chain, numbers: Mapping[Node, int], count: int) -> list[int]:
        """Returns what `csrc/library.cc` reads. Windows are numbered after the `count` buffers."""
        windows = chain.windows()
        words = [len(windows)]
        for node, (base, index) in windows.items():
            whole, size = (
                (node, node.targets[0].size) if isinstance(node, Write) else (base, node.size)
            )
            words += [numbers[whole], numbers[index], math.prod(node.shape[1:]), whole.size - size]
        numbers = {**numbers, **{node: i for i, node in enumerate(windows, count)}}
        words += [chain.units, len(chain.stages)]
        for stage in chain.stages:
            words += stage.words(self._library.operations, numbers)
        return words
