"""Connectionist temporal classification: the loss, and beam search.

Scores have the shape `[time, batch, classes]`. All shapes are fixed, so both run on the device.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from ipu_estimator.tensorflow.ipu.ops.recurrence import State, scan
from ipu_ops import arguments
from ipu_ops.beam_search import Library, beam_search

_NEVER = -1e30  # The logarithm of 0. Minus infinity would make gradients NaN.

_TENSORFLOW = Library(
    arange=tf.range,
    equal=tf.equal,
    fold=lambda step, state, frames, lengths: scan(step, state, [frames], lengths)[1],
    full=lambda shape, value, dtype: tf.fill(shape, tf.constant(value, dtype)),
    gather=tf.gather,
    logaddexp=lambda a, b: _log_sum(a, b),
    matrix_transpose=tf.linalg.matrix_transpose,
    max=tf.reduce_max,
    reshape=tf.reshape,
    shape=tf.shape,
    top_k=tf.math.top_k,
    where=tf.where,
)


def ctc_loss_v2(
    labels: Any,
    logits: Any,
    label_length: Any,
    logit_length: Any,
    blank_index: int,
    out_dtype: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """Applies `ctc_loss_with_log_probs` to the log-softmax of `logits`."""
    logits = tf.convert_to_tensor(logits)
    data, dtype = tf.nn.log_softmax(tf.cast(logits, tf.float32)), out_dtype or logits.dtype
    return ctc_loss_with_log_probs(
        labels, data, label_length, logit_length, blank_index, dtype, name
    )


def ctc_loss_with_log_probs(
    labels: Any,
    data: Any,
    label_length: Any,
    data_length: Any,
    blank_index: int,
    out_dtype: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """Returns the negative log probability of each row of `labels`, which is padded at its end.

    The loss of labels that do not fit in their `data_length` is infinite, with a zero gradient.
    """
    with tf.name_scope(name or "ctc_loss"):
        data = tf.convert_to_tensor(data)
        blank, lengths = _blank(data, blank_index), tf.cast(label_length, tf.int32)
        path = _with_blanks(tf.cast(labels, tf.int32), lengths, blank)
        by_example = tf.transpose(tf.cast(data, tf.float32), [1, 2, 0])
        scores = tf.transpose(tf.gather(by_example, path, batch_dims=1), [2, 0, 1])
        may_skip = tf.not_equal(path, _shifted(path, 2, blank))

        def advance(state: State, score: tf.Tensor) -> State:
            (reached,) = state
            skipped = tf.where(may_skip, _shifted(reached, 2, _NEVER), _NEVER)
            return [_log_sum(reached, _shifted(reached, 1, _NEVER), skipped) + score]

        places = tf.zeros_like(path) + tf.range(tf.shape(path)[1])
        start = tf.where(tf.equal(places, 0), 0.0, _NEVER)
        _, (reached,) = scan(advance, [start], [scores], data_length)
        is_end = tf.equal((places + 1) // 2, lengths[:, None])
        total = tf.reduce_logsumexp(tf.where(is_end, reached, _NEVER), 1)
        return tf.cast(tf.where(total > _NEVER / 2, -total, np.inf), out_dtype or data.dtype)


def ctc_beam_search_decoder(
    logits: Any,
    logits_lengths: Any,
    beam_width: int = 100,
    top_paths: int = 1,
    blank_index: int = -1,
    name: str | None = None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Applies `ctc_beam_search_decoder_with_log_probs` to the log-softmax of `logits`."""
    return ctc_beam_search_decoder_with_log_probs(
        tf.nn.log_softmax(logits), logits_lengths, beam_width, top_paths, blank_index, name
    )


def ctc_beam_search_decoder_with_log_probs(
    log_probs: Any,
    input_lengths: Any,
    beam_width: int = 100,
    top_paths: int = 1,
    blank_index: int = -1,
    name: str | None = None,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Finds the `top_paths` most probable sequences of labels for each example, best first.

    Returns:
        Their negative log probabilities and their lengths, each `[batch, top_paths]`, and their
        labels, `[batch, top_paths, time]`, which are padded with the blank. If an example has fewer
        possible sequences, the others are empty and have an infinite cost.
    """
    if arguments.count("top_paths", top_paths) > arguments.count("beam_width", beam_width):
        raise ValueError(f"{top_paths=} needs a `beam_width` at least as large, got {beam_width}.")
    with tf.name_scope(name or "ctc_beam_search"):
        data = tf.convert_to_tensor(log_probs)
        blank, scores = _blank(data, blank_index), tf.stop_gradient(tf.cast(data, tf.float32))
        costs, lengths, labels = beam_search(
            _TENSORFLOW, scores, input_lengths, blank=blank, width=beam_width, paths=top_paths
        )
        return tf.cast(costs, data.dtype), lengths, labels


def _blank(data: tf.Tensor, index: int) -> int:
    classes = data.shape.as_list()[2] if data.shape.rank == 3 else None
    if classes is None or not -classes <= arguments.integer("blank_index", index) < classes:
        raise ValueError(
            "Expected scores of shape [time, batch, classes] and a `blank_index` among the "
            f"classes, but got shape {data.shape} and blank_index={index}."
        )
    return index % classes


def _with_blanks(labels: tf.Tensor, lengths: tf.Tensor, blank: int) -> tf.Tensor:
    """Puts a blank before and after each label, and in place of the padding."""
    batch, size = tf.unstack(tf.shape(labels))
    labels = tf.where(tf.range(size) < lengths[:, None], labels, blank)
    pairs = tf.reshape(tf.stack([labels, tf.fill([batch, size], blank)], 2), [batch, 2 * size])
    return tf.pad(pairs, [[0, 0], [1, 0]], constant_values=blank)


def _shifted(x: tf.Tensor, count: int, fill: float) -> tf.Tensor:
    return tf.pad(x, [[0, 0], [count, 0]], constant_values=fill)[:, :-count]


def _log_sum(*terms: tf.Tensor) -> tf.Tensor:
    return tf.reduce_logsumexp(tf.stack(terms), 0)
