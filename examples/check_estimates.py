"""Compares a report's estimates for one training step with XLA's own figures for that step."""

from collections.abc import Iterator
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
from benchmarks.networks import CNN, MLP, cross_entropy
from pipelined_transformer import CHARACTERS, CONTEXT, WIDTH, Block

import ipu_ops
from ipu_ops.profiling.report import make_report
from ipu_ops.program.program import Program


class Transformer(nn.Module):
    """The stages of `pipelined_transformer.py`, as one module."""

    @nn.compact
    def __call__(self, characters: jax.Array) -> jax.Array:
        x = nn.Embed(CHARACTERS, WIDTH)(characters) + nn.Embed(CONTEXT, WIDTH)(np.arange(CONTEXT))
        return nn.Dense(CHARACTERS)(nn.LayerNorm()(Block()(Block()(x))))


MODELS = {
    "MLP": (MLP(), np.zeros((32, 28, 28, 1), np.float32), np.zeros(32, np.int32)),
    "CNN": (CNN(), np.zeros((64, 28, 28, 1), np.float32), np.zeros(64, np.int32)),
    "Transformer": (Transformer(), *np.zeros((2, 8, CONTEXT), np.int32)),
}


def library_step(model: nn.Module, *batch: np.ndarray) -> Program[None]:
    def step(x: jax.Array, labels: jax.Array) -> tuple[list[Any], None]:
        loss = cross_entropy(ipu_ops.layers.Flax(model)(x), labels)
        ipu_ops.optimizers.OptaxOptimizer(optax.adam(1e-3)).minimize(loss)
        return [loss], None

    with ipu_ops.VariableStore():
        return Program(step, batch, owner=step)


def plain_step(model: nn.Module, *batch: np.ndarray) -> tuple[Any, Any, jax.stages.Lowered]:
    """The weights, the optimizer's state, and the same step in plain JAX."""
    optimizer = optax.adam(1e-3)

    def step(params: Any, state: Any, x: jax.Array, labels: jax.Array) -> Any:
        loss, grads = jax.value_and_grad(lambda p: cross_entropy(model.apply(p, x), labels))(params)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss

    params = jax.eval_shape(model.init, jax.random.key(0), batch[0])
    state = jax.eval_shape(optimizer.init, params)
    return params, state, jax.jit(step, donate_argnums=(0, 1)).lower(params, state, *batch)


def nbytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def peak_bytes(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def ratios(name: str) -> Iterator[float]:
    program = library_step(*MODELS[name])
    params, state, plain = plain_step(*MODELS[name])
    report = make_report(program, name)
    (ipu,) = report["memory"]["byIPU"]
    yield ipu["categories"]["weights"] / nbytes(params)
    yield ipu["categories"]["optimizerState"] / nbytes(state)
    yield report["simulation"]["flops"] / plain.cost_analysis()["flops"]
    yield ipu["total"] / peak_bytes(*program.compile())
    yield ipu["total"] / peak_bytes(plain.compile())


if __name__ == "__main__":
    print("| Model | Weights | Optimizer state | Operations | Peak | Peak, against plain JAX |")
    print("|---|---|---|---|---|---|")
    for name in MODELS:
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios(name))} |")
