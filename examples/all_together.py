"""One IPUEstimator with an infeed, an outfeed, a pipeline, accumulation, replicas and summaries."""

import argparse
from pathlib import Path

import jax
import numpy as np
import optax

import ipu_ops
from ipu_estimator import (
    IPUEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    RunConfig,
    summary,
    summary_iterator,
)
from ipu_ops.layers import Dense

REPLICAS, STAGES, ACCUMULATION = 2, 2, 4


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-dir", help="for events and checkpoints (default: a new folder)")
    args = parser.parse_args()

    points = np.random.default_rng(0).uniform(-1, 1, size=(1000, 2))
    data = ipu_ops.Dataset.from_tensor_slices((points, points.prod(axis=1, keepdims=True)))
    infeed = ipu_ops.IPUInfeedQueue(data.shuffle(1000, seed=0).repeat().batch(8))
    outfeed = ipu_ops.IPUOutfeedQueue()

    def model_fn(features: jax.Array, labels: jax.Array, mode: str) -> IPUPipelineEstimatorSpec:
        def first_stage() -> jax.Array:
            hidden = Dense(32, "relu")(features)
            summary.scalar("active_units", (hidden > 0).mean())
            return hidden

        def second_stage(hidden: jax.Array) -> jax.Array:
            guesses = Dense(1)(hidden)
            outfeed.enqueue(abs(guesses - labels).max())
            return ipu_ops.losses.mean_squared_error(labels, guesses)

        optimizer = ipu_ops.optimizers.CrossReplicaOptimizer(optax.adam(0.02))
        return IPUPipelineEstimatorSpec(
            mode,
            computational_stages=[first_stage, second_stage],
            gradient_accumulation_count=ACCUMULATION,
            optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(optimizer, loss),
        )

    ipus = ipu_ops.IPUConfig()
    ipus.auto_select_ipus = REPLICAS * STAGES
    run_config = IPURunConfig(100, ipus, num_replicas=REPLICAS, num_shards=STAGES)
    estimator = IPUEstimator(model_fn, args.model_dir, RunConfig(run_config))
    estimator.train(lambda: infeed, steps=400)

    errors = outfeed.dequeue()
    print(f"outfeed: {errors.shape[0]} steps of {errors.shape[1]} replicas")
    print(f"largest error: {errors[0].max():.3f} at first, {errors[-1].max():.3f} at last")
    for path in sorted(Path(estimator.model_dir).glob("events.out.tfevents.*")):
        for event in summary_iterator(path):
            for value in event.summary.value:
                print(f"step {event.step}: {value.tag} = {value.simple_value:.4f}")


if __name__ == "__main__":
    main()
