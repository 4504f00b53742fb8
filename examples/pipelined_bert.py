"""Pre-trains a tiny BERT as a float16 pipeline, fine-tunes it as a classifier and exports that.

The sentences are made up, so nothing is downloaded: each draws its words from one of four topics.
Pre-training guesses hidden words, and fine-tuning names the topic.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import ipu_ops
from ipu_estimator import (
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    ModeKeys,
    RunConfig,
    WarmStartSettings,
    load_exported,
    metrics,
)
from ipu_ops.layers import Dense, Embedding, Flax, LayerNormalization
from ipu_ops.optimizers import LossScaleOptimizer

TOPICS, WORDS_PER_TOPIC = 4, 8
WORDS = TOPICS * WORDS_PER_TOPIC
MASK = WORDS  # The token that hides a word.
LENGTH, WIDTH, HEADS = 8, 32, 2
BATCH_SIZE = 16  # Of one micro-batch.
ACCUMULATION = 4
PRETRAINING_STEPS, TUNING_STEPS = 400, 80


class Block(nn.Module):
    """Self-attention and a perceptron, computed in float16 from float32 weights."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        half = {"dtype": jnp.float16}
        x += nn.MultiHeadAttention(HEADS, **half)(nn.LayerNorm(**half)(x))
        hidden = nn.gelu(nn.Dense(2 * WIDTH, **half)(nn.LayerNorm(**half)(x)))
        return x + nn.Dense(WIDTH, **half)(hidden)


def model_fn(mode: str, params: dict[str, Any]) -> IPUPipelineEstimatorSpec:
    # One layer object, used by two stages, ties their weights.
    words = Embedding(WORDS + 1, WIDTH, name="bert/words")

    # The labels and their weights travel through every stage. Prediction has none.
    def embedding(tokens: jax.Array, *targets: jax.Array) -> Any:
        x = words(tokens) + Embedding(LENGTH, WIDTH, name="bert/positions")(jnp.arange(LENGTH))
        return (WIDTH**0.5 * x).astype(jnp.float16), *targets

    def encoder(x: jax.Array, *targets: jax.Array) -> Any:
        return Flax(Block(), name="bert/block")(x), *targets

    def head(x: jax.Array, *targets: jax.Array) -> Any:
        x = LayerNormalization(name="bert/norm")(x)
        if params["task"] == "words":
            logits = x @ words.variables[0].astype(jnp.float16).T
        else:
            logits = Dense(TOPICS, name="classifier")(x.mean(axis=1))
        if mode == ModeKeys.PREDICT:
            return {"label": logits.argmax(-1)}
        labels, weights = targets
        loss = ipu_ops.losses.sparse_softmax_cross_entropy(
            labels, logits.astype(jnp.float32), weights
        )
        return loss if mode == ModeKeys.TRAIN else (loss, logits.argmax(-1) == labels, weights)

    def optimizer_function(loss: jax.Array) -> ipu_ops.OptimizerFunctionOutput:
        return ipu_ops.OptimizerFunctionOutput(LossScaleOptimizer(optax.adamw(5e-3)), loss)

    def eval_metrics_fn(
        loss: np.ndarray, is_correct: np.ndarray, weights: np.ndarray
    ) -> dict[str, Any]:
        return {"loss": loss, "accuracy": metrics.mean(is_correct, weights)}

    return IPUPipelineEstimatorSpec(
        mode,
        computational_stages=[embedding, encoder, head],
        device_mapping=[0, 1, 0],  # Stages that share a variable must share an IPU.
        gradient_accumulation_count=ACCUMULATION,
        optimizer_function=optimizer_function,
        eval_metrics_fn=eval_metrics_fn,
        reduction_method="mean",
    )


def sentences(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens, and each sentence's topic."""
    random = np.random.default_rng(seed)
    topics = random.integers(TOPICS, size=count)
    choices = random.integers(WORDS_PER_TOPIC, size=(count, LENGTH))
    return topics[:, None] * WORDS_PER_TOPIC + choices, topics


def word_task(count: int, seed: int) -> ipu_ops.Dataset:
    """Hides a quarter of the words. Only those have weight in the loss."""
    tokens, _ = sentences(count, seed)
    is_hidden = np.random.default_rng([seed, 1]).random(tokens.shape) < 0.25
    masked = np.where(is_hidden, MASK, tokens)
    return ipu_ops.Dataset.from_tensor_slices((masked, tokens, is_hidden)).batch(BATCH_SIZE)


def topic_task(count: int, seed: int) -> ipu_ops.Dataset:
    tokens, topics = sentences(count, seed)
    return ipu_ops.Dataset.from_tensor_slices((tokens, topics, np.ones(count))).batch(BATCH_SIZE)


def make_estimator(
    root: Path, task: str, warm_start: WarmStartSettings | None = None
) -> IPUPipelineEstimator:
    ipus = ipu_ops.IPUConfig()
    ipus.auto_select_ipus = 2
    config = RunConfig(IPURunConfig(iterations_per_loop=40, ipu_options=ipus, num_shards=2))
    return IPUPipelineEstimator(model_fn, root / task, config, {"task": task}, warm_start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-dir", help="for checkpoints and exports (default: a new folder)")
    root = Path(parser.parse_args().model_dir or tempfile.mkdtemp())

    pretrained = make_estimator(root, "words")
    pretrained.train(lambda: word_task(4096, seed=0).repeat(), max_steps=PRETRAINING_STEPS)
    loss = pretrained.evaluate(lambda: word_task(256, seed=1))["loss"]
    blind, best = np.log(WORDS), np.log(WORDS_PER_TOPIC)
    print(f"hidden-word loss: {loss:.3f} ({blind:.3f} without context, {best:.3f} at best)")
    print(f"loss scale: {pretrained.get_variable_value('LossScale/loss_scale'):.0f}")

    # The classifier, the optimizer's state and the step start afresh.
    body = WarmStartSettings(pretrained.model_dir, vars_to_warm_start="bert/")
    tuned = make_estimator(root, "topics", body)
    tuned.train(lambda: topic_task(64, seed=2).repeat(), max_steps=TUNING_STEPS)

    batch = jax.ShapeDtypeStruct((BATCH_SIZE, LENGTH), jnp.int32)
    path = tuned.export_saved_model(root / "export", lambda: {"tokens": batch})
    tokens, topics = sentences(101, seed=3)
    guesses = load_exported(path)(tokens=tokens)["label"]
    print(f"exported model's topic accuracy: {np.mean(guesses == topics):.3f}")
    print(f"export: {path}")


if __name__ == "__main__":
    main()
