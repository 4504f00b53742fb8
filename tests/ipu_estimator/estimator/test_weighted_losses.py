"""With `weights`, the loss of many batches is that of one large batch."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator, scalars
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts_support import (
    LAYOUTS,
    START,
    Layout,
    assert_weights,
    hidden,
    in_groups,
    joined,
    predict,
    train_plainly,
    weight,
)
from support import configure

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUPipelineEstimatorSpec
from ipu_ops import Dataset, IPUInfeedQueue, errors, losses, optimizers

pytestmark = pytest.mark.filterwarnings("ignore:There is no checkpoint")


def batches_of(sizes, seed=0):
    """Each has two masks, of which some are dense, some sparse and some empty."""
    rng = np.random.default_rng(seed)

    def batch(size):
        x, y = rng.normal(size=(2, size, 3)).astype("f")
        masks = (rng.random((size, 3)) < rng.choice([0, 0.3, 0.9]) for _ in range(2))
        return x, {"y": y, "p": next(masks) * np.float32(1.5), "q": next(masks)}

    return list(map(batch, sizes))


def two_terms(predictions, labels, b, masked_error=losses.mean_squared_error):
    first = masked_error(labels["y"], predictions, labels["p"])
    second = jax.jit(masked_error)(-labels["y"], 2 * predictions, labels["q"])
    return first + 0.3 * second + jnp.mean(jnp.abs(predictions)) + 0.1 * jnp.sum(b**2)


def plain_error(labels, predictions, weights):
    return jnp.sum(weights * (predictions - labels) ** 2) / jnp.maximum(jnp.sum(weights != 0), 1)


@jax.jit
def plain_loss(params, x, labels):
    return two_terms(predict(params, x), labels, params["b"], plain_error)


def large_batch(params, batches):
    return plain_loss(params, *joined(batches))


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_training_and_evaluation_equal_the_large_batch(tmp_path, layout):
    batches = batches_of([2] * 3 * layout.group + [2] * (layout.group - 2) + [1])
    model = layout.estimator(tmp_path, two_terms).train(lambda: batches)
    expected = train_plainly(large_batch, in_groups(batches, layout.group))
    assert_weights(model, expected)
    loss = model.evaluate(lambda: batches)["loss"]
    np.testing.assert_allclose(loss, large_batch(expected, batches), rtol=1e-5)


def test_the_logged_loss_is_the_large_batchs(tmp_path):
    batches = batches_of([2] * 6)
    Layout(2, 3, windows_per_loop=1).estimator(tmp_path, two_terms).train(lambda: batches)
    ((_, loss),) = scalars(tmp_path, "loss")
    np.testing.assert_allclose(loss, large_batch(START, batches), rtol=1e-5)


@settings(max_examples=6)
@given(st.lists(st.sampled_from([1, 3]), min_size=1, max_size=9), st.integers(0, 99))
def test_evaluation_does_not_depend_on_the_batches(tmp_path_factory, sizes, seed):
    batches = batches_of(sizes, seed)
    model = Layout(2).estimator(tmp_path_factory.mktemp("run"), two_terms)
    loss = model.evaluate(lambda: batches)["loss"]
    np.testing.assert_allclose(loss, large_batch(START, batches), rtol=1e-5)


def test_a_pipelines_host_function_may_compute_the_weighted_loss(tmp_path):
    def on_host(predictions, y, p):
        return {"loss": 3 * losses.mean_squared_error(y, predictions, p) + jnp.mean(y)}

    def model_fn(features, labels, mode):
        stages = [lambda: features, lambda x: (x, labels["y"], labels["p"])]
        return IPUPipelineEstimatorSpec(mode, stages, 2, on_host, device_mapping=[0, 0])

    batches = batches_of([2] * 7 + [1])
    x, labels = joined(batches)
    expected = 3 * plain_error(labels["y"], x, labels["p"]) + labels["y"].mean()
    loss = estimator(model_fn, tmp_path, 2).evaluate(lambda: batches)["loss"]
    np.testing.assert_allclose(loss, expected, rtol=1e-5)


@pytest.mark.parametrize("budget", [2**24, 6000], ids=["one kernel", "many kernels"])
@pytest.mark.parametrize("kind", ["repeat", "pipeline"])
def test_programs_outside_an_estimator_do_too(monkeypatch, kind, budget):
    monkeypatch.setattr("ipu_ops.execution.traffic.BUDGET", budget)
    layout, batches = Layout(2, 3, kind), batches_of([2] * 12)
    configure(2)
    queue = IPUInfeedQueue([*batches, *batches_of([2] * 2)])

    def first(x, labels):
        return hidden(weight("a"), x), labels

    def second(values, labels):
        b = weight("b")
        return two_terms(values @ b, labels, b)

    def step(count, x, labels):
        return count + 1, layout.optimizer().minimize(second(*first(x, labels)))

    if kind == "repeat":
        assert ipu_ops.repeat(6, step, [0], queue) == 6
    else:
        ipu_ops.pipeline(
            [first, second],
            3,
            repeat_count=2,
            infeed_queue=queue,
            optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(
                layout.optimizer(), loss
            ),
            outfeed_mask=[True],
            device_mapping=[0, 0],
            reduction_method="mean",
        )
    for name, value in train_plainly(large_batch, in_groups(batches, 6)).items():
        np.testing.assert_allclose(ipu_ops.get_variable(name).numpy(), value, atol=2e-6)
    np.testing.assert_array_equal(ipu_ops.compile(lambda: next(queue)[0])[0], batches[0][0])


@pytest.mark.parametrize("sizes", [[4, 4, 4, 4], [4, 2, 4, 1]], ids=["even", "uneven"])
def test_weights_may_be_drawn_on_the_device(tmp_path, sizes):
    masks = ipu_ops.IPUOutfeedQueue()

    def model_fn(features, mode):
        mask = jax.random.bernoulli(ipu_ops.next_rng_key(), 0.6, features.shape)
        masks.enqueue(jnp.stack([mask.sum(), (mask * features).sum()]))
        w = ipu_ops.get_variable("w", initializer=0.0)
        loss = losses.mean_squared_error(features, w + 0 * features, mask)
        kind = optimizers.GradientAccumulationOptimizerV2
        optimizer = kind(optimizers.SGD(0.5), 4, reduction_method="mean")
        return EstimatorSpec(mode, loss=loss, train_op=optimizer.minimize(loss))

    batches = [np.arange(size, dtype="f") + 10 * i for i, size in enumerate(sizes)]
    model = estimator(model_fn, tmp_path, 4).train(lambda: batches)
    count, total = masks.dequeue().sum(0)
    np.testing.assert_allclose(model.get_variable_value("w"), total / count, rtol=1e-6)


def test_under_vmap_each_example_keeps_its_own_mean():
    configure(2)
    values, mask = np.float32([[2, 4], [6, 8]]), np.float32([[[1, 0], [1, 1]], [[1, 1], [0, 1]]])

    def program():
        own = jnp.asarray(mask)[ipu_ops.replication_index()]
        return ipu_ops.all_gather(jax.vmap(losses.mean_squared_error)(0 * values, values, own), 2)

    assert ipu_ops.compile(program)[0].tolist() == [[4, 50], [10, 64]]


def test_a_weighted_loss_in_an_inner_loop_cannot_be_accumulated():
    w, optimizer = weight("a"), optimizers.GradientAccumulationOptimizerV2(optimizers.SGD(0.1), 2)

    def step(x):
        def add(total, row):
            return total + losses.mean_squared_error(row, w * row, row > 0), None

        return optimizer.minimize(jax.lax.scan(add, 0.0, x)[0])

    queue = IPUInfeedQueue(Dataset.from_tensors(np.ones((3, 2))).repeat())
    with pytest.raises(errors.UnimplementedError, match="call the loss outside"):
        ipu_ops.repeat(2, step, infeed_queue=queue)


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    ("loss", "labels", "gradient"),
    [
        (losses.sparse_softmax_cross_entropy, [1, -1], [0.5, -0.5]),
        (losses.sparse_softmax_cross_entropy, [[1], [99]], [0.5, -0.5]),
        (losses.softmax_cross_entropy, [[0, 1], [np.nan, 0]], [0.5, -0.5]),
        (losses.mean_squared_error, [[0, 1], [np.nan, 0]], [0, -1]),
    ],
)
def test_a_row_of_weight_zero_stays_out_of_the_gradient(loss, labels, gradient, junk):
    logits = np.float32([[0, 0], [junk, junk]])
    found = jax.grad(lambda x: loss(np.array(labels), x, [1, 0]))(logits)
    np.testing.assert_allclose(found, [gradient, [0, 0]])
