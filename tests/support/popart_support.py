"""A small classifier as a PopART model, and the same in plain JAX."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from ipu_estimator import popart

SIZES = 4, 6, 5, 3
WEIGHTS = ["w0", "w1", "w2"]
BATCH = 2


def assert_trees_close(actual, expected):
    def check(a, b):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-5)

    jax.tree.map(check, actual, expected)


def initial_weights():
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(SIZES)
    return {n: rng.normal(size=s).astype("f") for n, s in zip(WEIGHTS, shapes, strict=True)}


def classifier(ipus=(0, 0, 1), stages=None, dropout=0.0, with_loss=True):
    """Its ids are x, label, the weights, `MatMul:0`, `Tanh:0`, `Softmax:0` and `Nll:0`."""
    builder = popart.Builder()
    y = builder.addInputTensor("FLOAT", [BATCH, SIZES[0]], "x")
    label = builder.addInputTensor("INT32", [BATCH], "label")
    for layer, (name, value) in enumerate(initial_weights().items()):
        stage = builder.pipelineStage(stages[layer]) if stages else contextlib.nullcontext()
        with builder.virtualGraph(ipus[layer]), stage:
            y = builder.aiOnnx.matmul([y, builder.addInitializedInputTensor(value, name)])
            if layer == 2:
                y = builder.aiOnnx.softmax([y])
                if with_loss:
                    builder.aiGraphcore.nllloss([y, label])
            else:
                y = builder.aiOnnx.tanh([y])
                y = builder.aiOnnx.dropout([y], 1, dropout)[0] if dropout else y
    builder.addOutputTensor(y)
    return builder.getModelProto()


def probabilities(weights, x):
    return jax.nn.softmax(jnp.tanh(jnp.tanh(x @ weights["w0"]) @ weights["w1"]) @ weights["w2"])


def plain_loss(weights, x, label):
    return -jnp.log(probabilities(weights, x)[jnp.arange(len(x)), label]).mean()


plain_gradients = jax.jit(jax.value_and_grad(plain_loss, (0, 1)))


def data(*leading, seed=1):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(*leading, BATCH, SIZES[0])).astype("f")
    return {"x": x, "label": rng.integers(SIZES[-1], size=(*leading, BATCH), dtype=np.int32)}


def train_in_plain_loop(inputs, rate=0.1):
    """Takes inputs of shape [B, A, R, ...], and returns the weights and each anchor's history."""
    weights, history = initial_weights(), []
    for xs, labels in zip(inputs["x"], inputs["label"], strict=True):
        total = jax.tree.map(np.zeros_like, weights)
        for index in np.ndindex(xs.shape[:2]):
            loss, (grads, dx) = plain_gradients(weights, xs[index], labels[index])
            total = jax.tree.map(np.add, total, grads)
            history.append(
                {
                    "Nll:0": loss,
                    "Gradient___x": dx,
                    "Gradient___w0": grads["w0"],
                    "w0": weights["w0"],
                }
            )
        weights = jax.tree.map(lambda w, g: w - rate * g, weights, total)
    leading = inputs["label"].shape[:3]
    return weights, jax.tree.map(lambda *x: np.reshape(x, (*leading, *x[0].shape)), *history)


def options_of(accumulation=1, replicas=1, **others):
    options = popart.SessionOptions()
    options.enableGradientAccumulation, options.accumulationFactor = accumulation > 1, accumulation
    options.enableReplicatedGraphs, options.replicatedGraphCount = replicas > 1, replicas
    for name, value in others.items():
        setattr(options, name, value)
    return options


def device(ipus=1):
    return popart.DeviceManager().createIpuModelDevice({"numIPUs": ipus})


def training(model, flow, optimizer=None, *, ipus=1, loss="Nll:0", **options):
    optimizer = optimizer or popart.ConstSGD(0.1)
    session = popart.TrainingSession(
        model, flow, loss, optimizer, device(ipus), userOptions=options_of(**options)
    )
    session.prepareDevice()
    session.weightsFromHost()
    return session


def inference(model, flow, *, ipus=1, **options):
    session = popart.InferenceSession(model, flow, device(ipus), userOptions=options_of(**options))
    session.prepareDevice()
    return session


def run(session, inputs):
    anchors = session.initAnchorArrays()
    session.run(popart.PyStepIO(inputs, anchors))
    return anchors


def weights_of(session):
    arrays = initial_weights()
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(arrays))
    return arrays
