"""`ctcbeamsearchdecoder`, against enumeration, a search in plain Python, and TensorFlow's."""

import collections
import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from popart_support import inference, run, training

from ipu_estimator import popart


def log_probabilities(*shape, seed=0):
    x = 2 * np.random.default_rng(seed).normal(size=shape)
    return np.float32(x - np.log(np.exp(x).sum(-1, keepdims=True)))


def decode(log_p, lengths, *args, **kwargs):
    builder, inputs = popart.Builder(), {"log_p": log_p, "lengths": np.asarray(lengths)}
    ids = [builder.addInputTensor(popart.TensorInfo(x), name) for name, x in inputs.items()]
    outputs = builder.aiGraphcore.ctcbeamsearchdecoder(ids, *args, **kwargs)
    anchors = run(inference(builder.getModelProto(), popart.DataFlow(1, outputs)), inputs)
    for id, x in anchors.items():
        assert builder.getTensorShape(id) == list(x.shape)
    return [anchors[id] for id in outputs]


def enumerated(p, blank):
    totals = collections.Counter()
    for path in itertools.product(range(p.shape[1]), repeat=len(p)):
        labels = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        totals[labels] += p[range(len(p)), path].prod()
    return totals


def searched(p, blank, width):
    beams = {(): (1.0, 0.0)}  # The probabilities of ending in a blank, and in the last label.
    for frame in p:
        found = collections.defaultdict(lambda: np.zeros(2))
        for labels, (closed, opened) in beams.items():
            repeated = opened * frame[labels[-1]] if labels else 0
            found[labels] += (closed + opened) * frame[blank], repeated
            for label in set(range(len(frame))) - {blank}:
                before = closed if labels[-1:] == (label,) else closed + opened
                found[*labels, label][1] += before * frame[label]
        beams = dict(sorted(found.items(), key=lambda item: -sum(item[1]))[:width])
    return collections.Counter({labels: sum(ends) for labels, ends in beams.items()})


def assert_best_of(totals, costs, lengths, labels, blank):
    best = totals.most_common(len(costs))
    best += [((), 0)] * (len(costs) - len(best))
    assert_allclose(np.exp(-costs), [p for _, p in best], rtol=1e-4)
    assert_array_equal(lengths, [len(key) for key, _ in best])
    assert_array_equal(
        labels, [(key + (blank,) * labels.shape[1])[: labels.shape[1]] for key, _ in best]
    )


@pytest.mark.parametrize("blank", [0, 2])
def test_a_wide_beam_finds_what_listing_every_alignment_finds(blank):
    log_p, frames = log_probabilities(5, 6, 3, seed=blank), np.uint32([5, 4, 3, 2, 1, 0])
    log_p[1, 0, 1], log_p[4:, 1:] = -np.inf, np.nan  # An impossible label, and padding.
    results = decode(log_p, frames, blank, top_paths=5)
    assert [x.dtype for x in results] == [np.float32, np.uint32, np.uint32]
    for example, count in enumerate(frames):
        totals = enumerated(np.exp(log_p[:count, example]), blank)
        assert_best_of(totals, *(x[example] for x in results), blank)


@pytest.mark.parametrize("width", [2, 7])
def test_a_narrow_beam_keeps_what_a_plain_search_keeps(width):
    log_p, frames = log_probabilities(16, 12, 4, seed=width), np.arange(5, 17)
    results = decode(log_p, frames, 1, beamWidth=width, topPaths=width)
    for example, count in enumerate(frames):
        totals = searched(np.exp(np.float64(log_p[:count, example])), 1, width)
        assert_best_of(totals, *(x[example] for x in results), 1)


@pytest.mark.parametrize(("steps", "width", "paths"), [(20, 1, 1), (5, 400, 3)])
def test_the_results_are_tensorflows(steps, width, paths):
    """At the widths between, TensorFlow's decoder prunes in another order."""
    tf = pytest.importorskip("tensorflow")
    log_p, frames = log_probabilities(steps, 4, 4), steps - np.arange(4, dtype=np.int32)
    costs, _, labels = decode(log_p, frames, 3, width, paths)
    decoded, log_totals = tf.nn.ctc_beam_search_decoder(log_p, frames, width, paths)
    assert_allclose(-costs, log_totals, rtol=1e-5)
    for path, sparse in enumerate(decoded):
        padded = tf.sparse.to_dense(tf.sparse.reset_shape(sparse, [4, steps]), 3)
        assert_array_equal(labels[:, path], padded)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_costs_have_the_type_of_the_input(dtype):
    log_p = log_probabilities(3, 1, 3).astype(dtype)
    costs, _, _ = decode(log_p, [3])
    assert costs.dtype == dtype
    assert_allclose(np.exp(-costs), max(enumerated(np.exp(log_p[:, 0]), 0).values()), rtol=5e-3)


def test_training_replicas_decode_beside_their_loss():
    builder = popart.Builder(opsets={"ai.onnx": 13})
    logits = builder.addInitializedInputTensor(log_probabilities(6, 1, 4), "logits")
    frames = builder.addInputTensor("UINT32", [1], "frames")
    targets, count = (builder.aiOnnx.constant(np.uint32(x)) for x in ([[2, 2, 1]], [3]))
    log_p = builder.aiOnnx.logsoftmax([logits])
    loss = builder.aiGraphcore.ctcloss([log_p, targets, frames, count])
    _, _, labels = builder.aiGraphcore.ctcbeamsearchdecoder([log_p, frames], beam_width=4)
    flow = popart.DataFlow(30, [labels], popart.AnchorReturnType("Final"))
    model, optimizer = builder.getModelProto(), popart.ConstSGD(2.0)
    session = training(model, flow, optimizer, loss=loss, ipus=2, replicas=2)
    anchors = run(session, {frames: np.tile(np.uint32([5, 6]), 30)})
    assert anchors[labels].reshape(2, 6).tolist() == [[2, 2, 1, 0, 0, 0]] * 2


@pytest.mark.parametrize(
    ("lengths", "options", "message"),
    [
        ([3], {}, r"\[T, N, C\] and \[N\] .*not \[3, 2, 4\] and \[1\]"),
        ([3.0, 3.0], {}, "lengths must be integers"),
        ([3, 4], {}, "the length 4 is not from 0 to 3"),
        ([3, 3], {"blank": 4}, r"blank must be in \[0, 4\), but got 4"),
        ([3, 3], {"beam_width": 2, "top_paths": 3}, "from 1 to beam_width, 2, but got 3"),
    ],
)
def test_mistakes_are_named(lengths, options, message):
    with pytest.raises(popart.popart_exception, match=message):
        decode(log_probabilities(3, 2, 4), lengths, **options)
