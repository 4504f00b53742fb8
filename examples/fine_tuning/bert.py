"""A BERT classifier in Flax, and the rules that map its variables to Hugging Face's tensors."""

import dataclasses
import json
from pathlib import Path
from typing import Self

import flax.linen as nn
import jax
import jax.numpy as jnp

# Each rule rewrites a variable's name in turn. A layout gives PyTorch's axes, and then ours.
NAMES = [
    (r"(query|key|value)/kernel$", r"self/\1/weight", "(heads size) in -> in heads size"),
    (r"(query|key|value)/bias$", r"self/\1/bias", "(heads size) -> heads size"),
    ("attention/out/kernel$", "attention/out/weight", "out (heads size) -> heads size out"),
    ("kernel$", "weight", "out in -> in out"),
    ("(scale|embedding)$", "weight"),
    ("attention/out/", "attention/output/dense/"),
    ("attention_norm", "attention/output/LayerNorm"),
    ("/(intermediate|output|pooler)/(weight|bias)", r"/\1/dense/\2"),
    ("output_norm", "output/LayerNorm"),
    ("embedding_norm", "embeddings/LayerNorm"),
    (r"(\w+_embeddings)", r"embeddings/\1"),
    ("layer_", "encoder/layer/"),
    ("^bert/", ""),
    ("/", "."),
]


@dataclasses.dataclass(frozen=True)
class Config:
    """The entries of a model's `config.json` that BERT needs."""

    vocab_size: int
    type_vocab_size: int
    max_position_embeddings: int
    hidden_size: int
    intermediate_size: int
    num_attention_heads: int
    num_hidden_layers: int
    layer_norm_eps: float
    hidden_dropout_prob: float
    attention_probs_dropout_prob: float

    @classmethod
    def read(cls, path: Path) -> Self:
        entries = json.loads(path.read_text(encoding="utf-8"))
        if (kind := (entries.get("model_type"), entries.get("hidden_act"))) != ("bert", "gelu"):
            raise ValueError(f"{path} must describe a BERT with GELU, but it has {kind}.")
        return cls(**{field.name: entries[field.name] for field in dataclasses.fields(cls)})


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, mask: jax.Array, training: bool) -> jax.Array:
        config = self.config
        dropout = nn.Dropout(config.hidden_dropout_prob, deterministic=not training)
        attention = nn.MultiHeadAttention(
            config.num_attention_heads,
            dropout_rate=config.attention_probs_dropout_prob,
            deterministic=not training,
            name="attention",
        )
        x = x + dropout(attention(x, mask=mask[:, None, None, :]))
        x = nn.LayerNorm(config.layer_norm_eps, name="attention_norm")(x)
        hidden = nn.gelu(nn.Dense(config.intermediate_size, name="intermediate")(x), False)
        x = x + dropout(nn.Dense(config.hidden_size, name="output")(hidden))
        return nn.LayerNorm(config.layer_norm_eps, name="output_norm")(x)


class Classifier(nn.Module):
    """Maps token ids of shape `[batch, length]`, padded with 0, to one row of logits each."""

    config: Config
    classes: int

    @nn.compact
    def __call__(self, ids: jax.Array, training: bool = False) -> jax.Array:
        config, width = self.config, self.config.hidden_size
        dropout = nn.Dropout(config.hidden_dropout_prob, deterministic=not training)
        words = nn.Embed(config.vocab_size, width, name="word_embeddings")
        positions = nn.Embed(config.max_position_embeddings, width, name="position_embeddings")
        segments = nn.Embed(config.type_vocab_size, width, name="token_type_embeddings")
        x = words(ids) + positions(jnp.arange(ids.shape[1])) + segments.embedding[0]
        x = dropout(nn.LayerNorm(config.layer_norm_eps, name="embedding_norm")(x))
        for number in range(config.num_hidden_layers):
            x = Block(config, name=f"layer_{number}")(x, ids != 0, training)
        pooled = jnp.tanh(nn.Dense(width, name="pooler")(x[:, 0]))
        return nn.Dense(self.classes, name="classifier")(dropout(pooled))
