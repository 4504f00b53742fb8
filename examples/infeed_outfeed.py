"""Fits a line with only an infeed, `repeat` and an outfeed."""

import jax
import numpy as np

import ipu_ops

STEPS_PER_RUN = 20


def main() -> None:
    rng = np.random.default_rng(0)
    xs = rng.normal(size=1000)
    ys = 3 * xs - 1 + rng.normal(scale=0.1, size=1000)
    dataset = ipu_ops.Dataset.from_tensor_slices((xs, ys)).batch(25).repeat()
    infeed, outfeed = ipu_ops.IPUInfeedQueue(dataset), ipu_ops.IPUOutfeedQueue()

    slope, intercept = ipu_ops.Variable(0.0), ipu_ops.Variable(0.0)
    optimizer = ipu_ops.optimizers.GradientDescentOptimizer(0.05)

    def step(x: jax.Array, y: jax.Array) -> None:
        loss = ipu_ops.losses.mean_squared_error(y, slope * x + intercept)
        optimizer.minimize(loss)
        outfeed.enqueue(loss)

    train = ipu_ops.function(lambda: ipu_ops.repeat(STEPS_PER_RUN, step, infeed_queue=infeed))
    for run in range(1, 6):
        train()  # It compiles once, and each run goes on from where the infeed stopped.
        losses = outfeed.dequeue()
        print(f"run {run}: {len(losses)} steps, mean loss {losses.mean():.4f}")
    print(f"slope {float(slope):.1f}, intercept {float(intercept):.1f}")


if __name__ == "__main__":
    main()
