"""A counted loop over the rows of arrays becomes a `scan`, with TensorFlow's results."""

import numpy as np
import tensorflow as tf
from stablehlo_support import check, gradients, read
from tensorflow.compiler.tf2xla.python import xla

import ipu_ops
from ipu_ops.lowering.bodies import walk
from ipu_ops.tracing.bodies import trace_body
from ipu_ops.tracing.frames import Frame, Tracing

XS, WEIGHTS = np.float32(np.sin(np.arange(24))).reshape(4, 2, 3), np.eye(3, k=1, dtype=np.float32)


def recurrent(xs, weights):
    return tf.scan(lambda h, x: tf.tanh(h @ weights + x), xs, tf.ones_like(xs[0]))


def over_rows(read_at, write_at, count=4):
    """Returns a loop that writes a row in each step, from one of its own rows and an input's."""

    def fn(xs):
        def step(i, total, ys):
            own, other = (xla.dynamic_slice(a, [read_at(i), 0, 0], [1, 2, 3]) for a in (ys, xs))
            total = 2 * total + own * other + tf.cast(i, xs.dtype)
            return i + 1, total, xla.dynamic_update_slice(ys, total, [write_at(i), 0, 0])

        return tf.while_loop(lambda i, *_: i < count, step, (0, xs[:1], xs + 1))

    return fn


def against_the_reads(xs):
    def step(i, total, ys):
        total = 2 * total + xs[i]
        return i + 1, total, ys.write(3 - i, total)

    empty = tf.TensorArray(xs.dtype, 4, element_shape=xs.shape[1:])
    return tf.while_loop(lambda i, *_: i < 4, step, (0, xs[0], empty))[2].stack()


def loops_of(fn, *args, **options):
    function = read(fn, *args)
    traced = trace_body(lambda *xs: (function(xs, **options), None), args, Frame(Tracing(), None))
    names = (eqn.primitive.name for eqn in walk(traced.body.eqns))
    return [name for name in names if name in ("scan", "ipu_loop")]


def test_rows_are_read_and_written_in_any_order():
    cases = {
        "upward": (over_rows(lambda i: i, lambda i: i), XS),
        "downward": (over_rows(lambda i: 3 - i, lambda i: 3 - i), XS),
        "wide": (over_rows(lambda i: i, lambda i: i), np.int64(XS * 1e11)),
        "against": (against_the_reads, XS),
        "rereading": (over_rows(lambda i: i, lambda i: 3 - i), XS),
        "lagging": (over_rows(lambda i: i - 1, lambda i: i), XS),
        "partial": (over_rows(lambda i: i, lambda i: i, count=3), XS),
    }
    check(cases, reference=lambda fn: tf.function(fn, jit_compile=True, autograph=False))


def test_a_recurrence_and_its_gradient_are_scans():
    assert loops_of(gradients(recurrent), XS, WEIGHTS) == ["scan", "scan"]


def test_a_loop_with_ops_on_shards_stays_the_runtimes():
    def scope(name):
        return ipu_ops.ipu_shard("Tanh" in name)

    assert loops_of(recurrent, XS, WEIGHTS, scope=scope) == ["ipu_loop"]
