"""The random stream: the sequence of random keys that each `VariableStore` hands out."""

import operator

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from ipu_ops.devices.system import parse_device
from ipu_ops.lowering.primitives import borrowed_key_p
from ipu_ops.state.registry import current_registry
from ipu_ops.tracing.collectives import replication_index
from ipu_ops.tracing.frames import current_frame


def next_rng_key() -> jax.Array:
    """Returns a JAX random key that differs on every call, step and replica.

    The key depends only on the seed, the number of keys drawn before, and the replica. So the keys
    are the same for any loop length and any number of JAX devices.
    """
    return draw_key()


def draw_key(seed: ArrayLike | None = None) -> jax.Array:
    """Returns a key as `next_rng_key` does. A `seed` of two uint32s replaces the store's seed."""
    registry, frame = current_registry(), current_frame()
    count = registry.draws_cell.read()
    if frame is None or frame.is_innermost:
        registry.draws_cell.write(count + 1)
    else:
        # Code under `jit` or `checkpoint` cannot assign, so the enclosing body counts the draw.
        with frame.resumed():
            registry.draws_cell.write(count + 1)
        count = borrowed_key_p.bind(count)
    words = registry.seed_cell.read()
    data = words[:2] if seed is None else jnp.asarray(seed)
    key = jax.random.wrap_key_data(data, impl="threefry2x32")
    replica = words[2] * replication_index().astype(jnp.uint32)
    return jax.random.fold_in(jax.random.fold_in(key, count), replica)


def reset_ipu_seed(
    seed: int,
    device: str = "/device:IPU:0",
    cpu_device: str = "cpu",
    experimental_identical_replicas: bool = False,
) -> None:
    """Restarts `next_rng_key` from `seed`, which also seeds the initializers of later variables.

    Args:
        device: Has no effect, since the seed belongs to the current `VariableStore`.
        cpu_device: Has no effect.
        experimental_identical_replicas: Give all replicas the same random numbers.
    """
    parse_device(device)
    if current_frame():
        raise RuntimeError("Call `reset_ipu_seed` on the host, before running the program.")
    registry = current_registry()
    registry.seed = operator.index(seed)
    registry.replicas_differ = not experimental_identical_replicas
    registry.seed_cell.stored = registry.draws_cell.stored = None
