import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from support import configure

import ipu_ops
from ipu_estimator import EstimatorSpec, IPUEstimator, RunConfig
from ipu_ops import VariableStore, compile, errors, function, gradients, nn, repeat
from ipu_ops.utils import reset_ipu_seed


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def plain_norm(x, beta, gamma, group_of, axis=-1, xp=np):
    """Normalises one channel at a time, by the statistics of the channels in its group."""
    x = xp.moveaxis(x, axis, 1)
    channels = []
    for c, group in enumerate(group_of):
        members = x[:, np.flatnonzero(group_of == group)].reshape(len(x), -1)
        values = x[:, c].reshape(len(x), -1) - members.mean(1, keepdims=True)
        values = values / xp.sqrt(members.var(1, keepdims=True) + 1.53e-5)
        channels.append((values * gamma[c] + beta[c]).reshape(x[:, c].shape))
    return xp.moveaxis(xp.stack(channels, 1), 1, axis)


@settings(max_examples=8)
@given(
    groups=st.integers(1, 3),
    size=st.integers(2, 3),
    spatial=st.lists(st.integers(2, 3), max_size=2),
    axis=st.sampled_from([1, -1]),
    strided=st.booleans(),
)
def test_group_norm_matches_numpy(groups, size, spatial, axis, strided):
    channels = np.arange(groups * size)
    x = np.moveaxis(normal(2, *spatial, len(channels)), -1, axis)
    initial = {"beta": channels, "gamma": channels + 1.5}
    options = {"param_initializers": initial, "strided_channel_grouping": strided}
    with VariableStore():
        (y,) = compile(lambda x: nn.group_norm(x, groups, axis, **options), [x])
    group_of = channels % groups if strided else channels // size
    assert_allclose(y, plain_norm(x, *initial.values(), group_of, axis), atol=1e-4)


@pytest.mark.parametrize(
    ("norm", "group_of"), [(nn.layer_norm, np.zeros(4)), (nn.instance_norm, np.arange(4))]
)
def test_layer_and_instance_norm_are_the_extremes(norm, group_of):
    x = normal(2, 4, 3) + 100
    (y,) = compile(lambda x: norm(x, channels_axis=1), [x])
    assert_allclose(y, plain_norm(x, np.zeros(4), np.ones(4), group_of, 1), atol=2e-4)


def test_half_precision_does_not_overflow():
    y = function(nn.layer_norm)(np.array([[-6e4, 6e4]], np.float16))
    assert (y.dtype, y.tolist()) == (np.float16, [[-1, 1]])


@pytest.mark.parametrize(("replicas", "devices"), [(1, 1), (4, 1), (4, 2)])
def test_training_matches_jax_grad(replicas, devices):
    configure(replicas, devices)
    ids = np.random.default_rng(0).integers(5, size=(2, replicas, 3, 2))
    names = ["table", "GroupNorm/beta", "GroupNorm/gamma"]
    weights = [normal(5, 4), np.zeros(4), np.ones(4)]
    queue = ipu_ops.IPUInfeedQueue(ipu_ops.Dataset.from_tensor_slices(ids.reshape(-1, 3, 2)))

    @nn.outlined_function
    def step(ids):
        rows = nn.embedding_lookup(ipu_ops.get_variable("table", initializer=weights[0]), ids)
        loss = nn.swish(nn.gelu(nn.group_norm(rows))).mean()
        sgd = ipu_ops.optimizers.GradientDescentOptimizer(0.5)
        return ipu_ops.optimizers.CrossReplicaOptimizer(sgd).minimize(loss)

    with VariableStore() as store:
        for _ in ids:
            compile(lambda: repeat(1, step, [], queue))
        trained = [store.variables[name].numpy() for name in names]
    for batch in ids.reshape(2, -1, 2):
        grads = plain_gradients(weights, batch)
        weights = [w - 0.5 * g for w, g in zip(weights, grads, strict=True)]
    assert len(store.variables) == 3
    for actual, expected in zip(trained, weights, strict=True):
        assert_allclose(actual, expected, atol=1e-5)


@jax.jit
@jax.grad
def plain_gradients(weights, ids):
    table, beta, gamma = weights
    y = plain_norm(table[ids], beta, gamma, np.arange(4) % 2, xp=jnp)
    return jax.nn.silu(jax.nn.gelu(y)).mean()


def test_each_call_has_a_scope_that_the_next_trace_finds_again():
    def model(x):
        x = nn.layer_norm(nn.layer_norm(x, center=False), scale=False)
        with ipu_ops.variable_scope("block"):
            return nn.instance_norm(x, center=False, trainable=False)

    with VariableStore() as store:
        for _ in range(2):
            compile(model, [np.ones((1, 2))])
    assert {name: v.trainable for name, v in store.variables.items()} == {
        "LayerNorm/gamma": True,
        "LayerNorm_1/beta": True,
        "block/InstanceNorm/gamma": False,
    }


def test_a_named_scope_is_shared_only_on_request():
    def twice(reuse):
        return nn.layer_norm(nn.layer_norm([[1, 3]], scope="n"), scope="n", reuse=reuse)

    with pytest.raises(ValueError, match="made twice"):
        compile(lambda: twice(None))
    compile(lambda: twice(True))
    assert [v.name for v in ipu_ops.trainable_variables()] == ["n/beta", "n/gamma"]


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64])
def test_lookup_is_indexing_and_repeated_ids_add_gradients(dtype):
    table, ids = ipu_ops.Variable(normal(300, 2)), np.array([[3, 127], [3, 0]], dtype)

    def program(ids):
        rows = nn.embedding_lookup(table, ids, indices_are_sorted=True)
        return rows, gradients(rows.sum(), [table])[0]

    rows, grad = compile(program, [ids])
    assert_array_equal(rows, table.numpy()[ids])
    assert_array_equal(grad[:, 0], np.bincount(ids.ravel(), minlength=300))


@pytest.mark.parametrize("bad", [-1, 3])
def test_an_id_out_of_range_is_named_with_its_table(bad):
    table = np.arange(6, dtype=np.int8).reshape(3, 2)
    for lookup in nn.embedding_lookup, function(nn.embedding_lookup):
        assert_array_equal(lookup(table, [2, 0]), [[4, 5], [0, 1]])
        with pytest.raises(errors.InvalidArgumentError, match=f"id {bad} .* 'words' of 3 rows"):
            lookup(table, [0, bad], name="words")


def test_activations_match_their_formulas():
    x = np.arange(-4, 5)
    exact = x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2
    tanh = x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2
    results = compile(lambda: (nn.gelu(x, False), nn.gelu(x.tolist()), nn.swish(x)))
    assert_allclose(results, [exact, tanh, x / (1 + np.exp(-x))], atol=1e-6)


def test_dropout_scales_and_its_gradient_has_the_same_mask():
    x = ipu_ops.Variable(np.full(4000, 3, np.float16))

    def program():
        y = nn.dropout(x, 0.25)
        return y, gradients(y.sum(), [x])[0], nn.dropout(x, 0)

    y, grad, untouched = compile(program)
    assert (y.dtype, np.unique(y).tolist()) == (np.float16, [0, 4])
    assert np.mean(y == 0) == pytest.approx(0.25, abs=0.03)
    assert_allclose(grad, y / 3, rtol=1e-3)
    assert_array_equal(untouched, x.numpy())


def test_each_step_and_replica_has_its_own_mask_on_any_number_of_devices():
    runs = []
    for devices in (1, 2):
        configure(4, devices)
        reset_ipu_seed(1)
        queue = ipu_ops.IPUOutfeedQueue()
        repeat(3, lambda queue=queue: queue.enqueue(nn.dropout(np.ones(64), seed=7)))
        runs.append(queue.dequeue().reshape(12, 64))
    assert len(np.unique(runs[0], axis=0)) == 12
    assert_array_equal(*runs)


def test_a_seed_chooses_the_masks():
    def mask(seed):
        reset_ipu_seed(0)
        return tuple(nn.dropout(np.ones(64), seed=seed).tolist())

    assert len({mask(seed) for seed in (None, 0, -1, 2**40 + 1, [1, 2], [1, 3])}) == 6
    assert mask(5) == mask(np.int64(5)) == mask(jnp.int32(5))


def test_noise_shape_shares_draws():
    y = function(lambda x: nn.dropout(x, noise_shape=[None, 1]))(np.ones((2, 64, 3)))
    assert_array_equal(y, np.broadcast_to(y[:1, :, :1], y.shape))
    assert np.unique(y).tolist() == [0, 2]


@pytest.mark.parametrize("replicas", [1, 2])
def test_the_counter_is_that_of_the_innermost_loop(replicas):
    configure(replicas)
    queue, counter = ipu_ops.IPUOutfeedQueue(), nn.get_current_iteration_counter

    def outer():
        i = counter()
        repeat(3, lambda: queue.enqueue(10 * i + ipu_ops.cond(i > 0, counter, counter)))

    repeat(2, outer)
    seen = queue.dequeue()
    assert seen.dtype == np.int32
    assert seen.reshape(6, replicas).T.tolist() == [[0, 1, 2, 10, 11, 12]] * replicas


def test_the_counter_restarts_with_each_window_of_a_pipeline():
    queue, counter = ipu_ops.IPUOutfeedQueue(), nn.get_current_iteration_counter
    stages = [counter, lambda i: 10 * i + counter()]
    ipu_ops.pipeline(stages, 3, repeat_count=2, outfeed_queue=queue, device_mapping=[0, 0])
    assert queue.dequeue().tolist() == [0, 11, 22] * 2


ONES = np.ones((2, 3))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: nn.group_norm(ONES), ValueError, "3 channels .* 2 groups"),
        (lambda: nn.group_norm(ONES, 0), ValueError, "`groups` must be at least 1"),
        (lambda: nn.layer_norm(ONES[0]), ValueError, "batch axis"),
        (lambda: nn.instance_norm(ONES, 2), ValueError, "channels_axis=2"),
        (lambda: nn.layer_norm(ONES, epsilon=-1), ValueError, "epsilon"),
        (lambda: nn.layer_norm(ONES, reuse=True), ValueError, "`scope`"),
        (lambda: nn.layer_norm(ONES, param_initializers={"bias": 0}), ValueError, "bias"),
        (lambda: nn.embedding_lookup(ONES, [0.5]), TypeError, "integers"),
        (lambda: nn.embedding_lookup(ONES, [2**32]), errors.InvalidArgumentError, "4294967296"),
        (lambda: nn.embedding_lookup(1.0, [0]), ValueError, "one row"),
        (lambda: nn.dropout(ONES, 1), ValueError, "below 1"),
        (lambda: nn.dropout(ONES, -0.1), ValueError, "rate"),
        (lambda: nn.dropout(ONES, noise_shape=[2]), ValueError, "does not broadcast"),
        (lambda: nn.dropout(ONES, noise_shape=[1, 1, 1]), ValueError, "does not broadcast"),
        (lambda: nn.dropout(ONES, seed=0.5), TypeError, "seed"),
        (lambda: nn.outlined_function(True), TypeError, "by keyword"),
        (nn.get_current_iteration_counter, RuntimeError, "outside any loop"),
        (lambda: compile(nn.get_current_iteration_counter), RuntimeError, "outside any loop"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_estimator_finds_the_trained_variables_in_every_mode(tmp_path):
    def model_fn(features, mode):
        y = nn.layer_norm(nn.instance_norm(features, center=False), scale=False)
        train_op = ipu_ops.optimizers.GradientDescentOptimizer(1.0).minimize(y.sum())
        return EstimatorSpec(mode, predictions=y, loss=y.sum(), train_op=train_op)

    data = ipu_ops.Dataset.from_tensors(ONES)
    estimator = IPUEstimator(model_fn, model_dir=tmp_path, config=RunConfig())
    estimator.train(lambda: data, steps=1)
    assert_allclose(estimator.get_variable_value("LayerNorm/beta"), [-2, -2, -2])
    assert_allclose(list(estimator.predict(lambda: data)), -2 * ONES)
