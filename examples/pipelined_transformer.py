"""Trains a character-level transformer as a pipeline of four IPUs, and writes a sample.

The text is the documentation strings of Python's standard library, so nothing is downloaded.
"""

import argparse
import ast
import importlib
import inspect
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from numpy.lib.stride_tricks import sliding_window_view

import ipu_ops
from ipu_estimator import (
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    ModeKeys,
    RunConfig,
    metrics,
)
from ipu_ops.layers import Dense, Embedding, Flax, LayerNormalization

MODULES = """
    argparse ast asyncio.base_events asyncio.tasks base64 bdb calendar codecs collections
    configparser contextlib difflib doctest email.message enum fractions ftplib functools gettext
    gzip http.client http.cookiejar http.server imaplib inspect ipaddress json logging
    logging.handlers mailbox optparse os pathlib pdb pickle pkgutil platform pydoc random shutil
    smtplib socket socketserver statistics subprocess tarfile tempfile textwrap threading traceback
    typing unittest.case unittest.mock urllib.parse urllib.request zipfile
"""
FIRST_CHARACTER, CHARACTERS = ord(" "), 95  # Printable ASCII.
CONTEXT, WIDTH, HEADS = 32, 64, 4
BATCH_SIZE = 8  # Of one micro-batch.
ACCUMULATION = 4
PROMPT = "Return the name of the file. If "  # As long as the context.


class Block(nn.Module):
    """Causal self-attention and a two-layer perceptron, each added to its normalised input."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        attention = nn.MultiHeadAttention(HEADS)
        x += attention(nn.LayerNorm()(x), mask=nn.make_causal_mask(x[..., 0]))
        return x + nn.Dense(WIDTH)(nn.relu(nn.Dense(4 * WIDTH)(nn.LayerNorm()(x))))


def model_fn(mode: str, params: dict[str, Any]) -> IPUPipelineEstimatorSpec:
    # Each stage takes what the one before returns, so the targets travel through all of them.
    # Prediction has none.
    def embedding(characters: jax.Array, targets: jax.Array | None = None) -> Any:
        x = Embedding(CHARACTERS, WIDTH, name="characters")(characters)
        x += Embedding(CONTEXT, WIDTH, name="positions")(jnp.arange(CONTEXT))
        return WIDTH**0.5 * x, targets

    def block(name: str) -> Any:
        return lambda x, targets=None: (Flax(Block(), name=name)(x), targets)

    def head(x: jax.Array, targets: jax.Array | None = None) -> Any:
        logits = Dense(CHARACTERS, name="head")(LayerNormalization(name="norm")(x))
        if mode == ModeKeys.PREDICT:
            return logits[:, -1]
        loss = ipu_ops.losses.sparse_softmax_cross_entropy(targets, logits)
        return loss if mode == ModeKeys.TRAIN else (loss, logits.argmax(-1) == targets)

    def optimizer_function(loss: jax.Array) -> ipu_ops.OptimizerFunctionOutput:
        updates = params["steps"] // ACCUMULATION
        rate = optax.warmup_cosine_decay_schedule(1e-3, 8e-3, updates // 20, updates)
        return ipu_ops.OptimizerFunctionOutput(optax.adamw(rate, b2=0.99, weight_decay=0.05), loss)

    def eval_metrics_fn(loss: np.ndarray, is_correct: np.ndarray) -> dict[str, Any]:
        return {"loss": loss, "accuracy": metrics.mean(is_correct)}

    return IPUPipelineEstimatorSpec(
        mode,
        computational_stages=[embedding, block("block_0"), block("block_1"), head],
        gradient_accumulation_count=ACCUMULATION,
        optimizer_function=optimizer_function,
        eval_metrics_fn=eval_metrics_fn,
        reduction_method="mean",
    )


def docstrings(module: str) -> list[str]:
    """Each on one line, since indentation is so easy to predict that it would flatter the loss."""
    tree = ast.parse(inspect.getsource(importlib.import_module(module)))
    kinds = ast.Module | ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef
    found = (ast.get_docstring(node) for node in ast.walk(tree) if isinstance(node, kinds))
    return [" ".join(text.split()) for text in found if text]


def load_text() -> tuple[np.ndarray, np.ndarray]:
    """Holds out every tenth docstring. One that is repeated counts once."""
    texts = list(dict.fromkeys(text for name in MODULES.split() for text in docstrings(name)))
    held_out = texts[::10]
    del texts[::10]
    return encode(" ".join(texts)), encode(" ".join(held_out))


def encode(text: str) -> np.ndarray:
    return np.array([ord(c) - FIRST_CHARACTER for c in text if " " <= c <= "~"], np.uint8)


def passages(text: np.ndarray, stride: int) -> ipu_ops.Dataset:
    """Pairs of `CONTEXT` characters and the character after each."""
    rows = sliding_window_view(text, CONTEXT + 1)[::stride]
    return ipu_ops.Dataset.from_tensor_slices((rows[:, :-1], rows[:, 1:]))


def unigram_entropy(text: np.ndarray) -> float:
    """The lowest loss that a model can reach without looking at the context."""
    shares = np.unique(text, return_counts=True)[1] / len(text)
    return float(-shares @ np.log(shares))


def sample(estimator: IPUPipelineEstimator, length: int, temperature: float = 0.6) -> str:
    text, random = PROMPT, np.random.default_rng(0)
    for _ in range(length):
        batch = encode(text[-CONTEXT:])[None]
        (logits,) = estimator.predict(lambda batch=batch: [batch])
        choice = np.argmax(logits / temperature + random.gumbel(size=CHARACTERS))
        text += chr(FIRST_CHARACTER + choice)
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-dir", help="for events and checkpoints (default: a new folder)")
    parser.add_argument("--steps", type=int, default=6000, help="the micro-batch to stop at")
    parser.add_argument("--sample", type=int, default=200, help="the characters to write")
    args = parser.parse_args()
    if args.steps < 1 or args.steps % ACCUMULATION:
        parser.error(f"--steps must be a positive multiple of {ACCUMULATION}, got {args.steps}.")

    train, held_out = load_text()
    print(f"characters: {len(train)} for training, {len(held_out)} held out")
    print(f"unigram entropy: {unigram_entropy(held_out):.3f} nats per character")

    ipus = ipu_ops.IPUConfig()
    ipus.auto_select_ipus = 4
    run_config = IPURunConfig(iterations_per_loop=200, ipu_options=ipus, num_shards=4)
    config = RunConfig(run_config, model_dir=args.model_dir, tf_random_seed=0)
    estimator = IPUPipelineEstimator(model_fn, config=config, params={"steps": args.steps})

    training_data = passages(train, stride=1).shuffle(len(train)).repeat().batch(BATCH_SIZE)
    estimator.train(lambda: training_data, max_steps=args.steps)
    results = estimator.evaluate(lambda: passages(held_out, stride=CONTEXT).batch(BATCH_SIZE))
    print(f"held-out loss: {results['loss']:.3f} nats per character")
    print(f"held-out accuracy: {results['accuracy']:.3f}")
    print(f"sample: {sample(estimator, args.sample)}")
    print(f"model directory: {estimator.model_dir} (open it with `tensorboard --logdir`)")


if __name__ == "__main__":
    main()
