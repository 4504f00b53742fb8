"""RNN, GRU and LSTM: three cells, and one scan that runs any of them in each direction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ipu_ops.onnx.node import Node
from ipu_ops.onnx.operators._ranges import in_range
from ipu_ops.onnx.registry import operator

Activation = Callable[[Array], Array]
State = tuple[Array, ...]

# Each function, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., Array], dict[str, float]]] = {
    "relu": (jax.nn.relu, {}),
    "tanh": (jnp.tanh, {}),
    "sigmoid": (jax.nn.sigmoid, {}),
    "softsign": (jax.nn.soft_sign, {}),
    "softplus": (jax.nn.softplus, {}),
    "elu": (jax.nn.elu, {"alpha": 1.0}),
    "leakyrelu": (lambda x, alpha: jax.nn.leaky_relu(x, alpha), {"alpha": 0.01}),
    "thresholdedrelu": (lambda x, alpha: jnp.where(x > alpha, x, 0), {"alpha": 1.0}),
    "affine": (lambda x, alpha, beta: alpha * x + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (lambda x, alpha, beta: alpha * jnp.tanh(beta * x), {"alpha": 1.0, "beta": 1.0}),
    "hardsigmoid": (
        lambda x, alpha, beta: jnp.clip(alpha * x + beta, 0, 1),
        {"alpha": 0.2, "beta": 0.5},
    ),
}
_RUNS_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class Direction(NamedTuple):
    """The recurrent weights, bias, peepholes and activations for one direction through time."""

    weights: Array
    bias: Array
    peepholes: Array | None
    activations: Sequence[Activation]


def _rnn_cell(node: Node, direction: Direction, x: Array, h: Array) -> State:
    (f,) = direction.activations
    return (f(_clipped(node, x + h @ direction.weights + direction.bias)),)


def _gru_cell(node: Node, direction: Direction, x: Array, h: Array) -> State:
    f, g = direction.activations
    (x_gates, x_new), (w_gates, w_new), (b_gates, b_new) = (
        jnp.split(a, [2 * h.shape[1]], axis=1) for a in (x, direction.weights, direction.bias)
    )
    update, reset = jnp.split(f(_clipped(node, x_gates + h @ w_gates + b_gates)), 2, axis=1)
    if node["linear_before_reset"]:
        recurrent = reset * (h @ w_new + b_new)
    else:
        recurrent = (reset * h) @ w_new + b_new
    return ((1 - update) * g(_clipped(node, x_new + recurrent)) + update * h,)


def _lstm_cell(node: Node, direction: Direction, x: Array, h: Array, c: Array) -> State:
    f, g, squash = direction.activations
    *gates, new = jnp.split(x + h @ direction.weights + direction.bias, 4, axis=1)

    def gate(index: int, cell: Array) -> Array:
        seen = 0 if direction.peepholes is None else direction.peepholes[index, None] * cell
        return f(_clipped(node, gates[index] + seen))

    input_gate = gate(0, c)
    forget_gate = 1 - input_gate if node["input_forget"] else gate(2, c)
    c = forget_gate * c + input_gate * g(_clipped(node, new))
    return gate(1, c) * squash(c), c


class CellType(NamedTuple):
    cell: Callable[..., State]
    gates: int
    states: int
    activations: list[str]


_CELL_TYPES = {
    "RNN": CellType(_rnn_cell, 1, 1, ["Tanh"]),
    "GRU": CellType(_gru_cell, 3, 1, ["Sigmoid", "Tanh"]),
    "LSTM": CellType(_lstm_cell, 4, 2, ["Sigmoid", "Tanh", "Tanh"]),
}


@operator(*_CELL_TYPES)
def recurrent(node: Node, x: Array, w: Array, r: Array, *optional: Any) -> State:
    bias, lengths, h, c, peepholes = optional + (None,) * (5 - len(optional))
    kind, backwards = _CELL_TYPES[node.op_type], _RUNS_BACKWARDS.get(node["direction"])
    if backwards is None:
        raise node.invalid(f"direction must be in {[*_RUNS_BACKWARDS]}, not {node['direction']!r}")

    def laid_out(array: Any) -> Any:
        return jnp.swapaxes(array, 0, 1) if node["layout"] and array is not None else array

    def checked(name: str, array: Array | None, *shape: int) -> Array:
        """Checks the shape of an input that has a row per direction. Returns zeros for `None`."""
        shape = (len(backwards), *shape)
        if array is not None and array.shape != shape:
            raise node.invalid(f"{name} must have the shape {shape}, not {array.shape}")
        return jnp.zeros(shape, x.dtype) if array is None else jnp.asarray(array)

    x, size = jnp.asarray(laid_out(x)), node["hidden_size"] or r.shape[-1]
    (_, batch, features), width = x.shape, kind.gates * size
    w, r = checked("W", w, width, features), checked("R", r, width, size)
    bias = checked("B", bias, 2 * width).reshape(-1, 2, 1, width)
    starts = [checked("a state", laid_out(s), batch, size) for s in (h, c)[: kind.states]]
    if lengths is not None:
        x, lengths = zero_padded(node, x, lengths)
    runs = []
    for i, activations in enumerate(_activations(node, kind.activations, len(backwards))):
        seen = None if peepholes is None else checked("P", peepholes, 3 * size)[i].reshape(3, size)
        cell = functools.partial(kind.cell, node, Direction(r[i].T, bias[i, 1], seen, activations))
        projected = x @ w[i].T + bias[i, :1]  # One large product, outside the loop.
        runs.append(_scan(cell, projected, tuple(s[i] for s in starts), lengths, backwards[i]))
    y, *finals = (jnp.stack(parts, axis=-3) for parts in zip(*runs, strict=True))
    return jnp.moveaxis(y, 2, 0) if node["layout"] else y, *map(laid_out, finals)


def zero_padded(node: Node, x: Array, lengths: Array) -> tuple[Array, Array]:
    """Zeroes the steps of `x[time, batch, features]` that lie past each sequence's length."""
    problem = f"the sequence length {{value}} is not from 0 to {len(x)}"
    lengths = in_range(node, lengths, 0, len(x) + 1, problem)
    is_live = jnp.arange(len(x), dtype=lengths.dtype)[:, None, None] < lengths[None, :, None]
    return jnp.where(is_live, x, 0), lengths


def _scan(
    cell: Callable[..., State], xs: Array, start: State, lengths: Array | None, reverse: bool
) -> State:
    """Runs `cell` over time. Returns the outputs (0 past a sequence's end) and the final state."""

    def step(state: State, item: tuple[Array, Array]) -> tuple[State, Array]:
        time, x = item
        new = cell(x, *state)
        if lengths is None:
            return new, new[0]
        is_live = (time < jnp.asarray(lengths))[:, None]
        held = jax.tree.map(functools.partial(jnp.where, is_live), new, state)
        return held, jnp.where(is_live, new[0], 0)

    final, ys = lax.scan(step, start, (jnp.arange(len(xs)), xs), reverse=reverse)
    if lengths is not None:  # As in onnxruntime, an empty sequence has no final state.
        final = tuple(jnp.where(lengths[:, None] > 0, state, 0) for state in final)
    return ys, *final


def _activations(node: Node, defaults: list[str], directions: int) -> list[list[Activation]]:
    names, count = node["activations"] or defaults * directions, len(defaults)
    if len(names) < count * directions:
        raise node.invalid(f"it needs {count * directions} activations, but got {names}")
    given = {key: iter(node[f"activation_{key}"] or ()) for key in ("alpha", "beta")}
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise node.unsupported(f"the activation {name!r}")
        fn, parameters = _ACTIVATIONS[name.lower()]
        values = {key: next(given[key], default) for key, default in parameters.items()}
        functions.append(functools.partial(fn, **values))
    return [functions[i * count : (i + 1) * count] for i in range(directions)]


def _clipped(node: Node, x: Array) -> Array:
    return x if node["clip"] is None else jnp.clip(x, -node["clip"], node["clip"])
