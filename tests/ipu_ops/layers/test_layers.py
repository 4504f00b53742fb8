import math
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import configure

import ipu_ops
from ipu_ops import layers


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def noise(shape, dtype):
    return normal(*shape, seed=sum(shape)) / 2


def weights(layer):
    return {v.name.split("/")[-1]: v.numpy() for v in layer.variables}


def assert_close(actual, expected, tolerance=2e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual, float), expected, tolerance, tolerance)


def windows(x, size, strides, padding, dilation=(1, 1)):
    """[batch, row, column, channel, window row, window column], with NaN as the padding."""
    spans = [(n - 1) * gap + 1 for n, gap in zip(size, dilation, strict=True)]
    if padding == "same":
        sides = zip(x.shape[1:3], spans, strides, strict=True)
        totals = [max((math.ceil(n / step) - 1) * step + span - n, 0) for n, span, step in sides]
        pads = [(total // 2, total - total // 2) for total in totals]
        x = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=np.nan)
    view = np.lib.stride_tricks.sliding_window_view(x, spans, axis=(1, 2))
    return view[:, :: strides[0], :: strides[1], :, :: dilation[0], :: dilation[1]]


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def test_importing_the_package_does_not_import_flax():
    code = "import sys, ipu_ops; ipu_ops.layers.Flax; sys.exit('flax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_missing_layer_points_to_flax():
    with pytest.raises(AttributeError, match=r"'Conv3D'.*`layers\.Flax`"):
        _ = layers.Conv3D


@pytest.mark.parametrize("name", ["kernel", "embeddings", "moving_mean", "weights", "get_weights"])
def test_a_missing_attribute_points_to_the_variables(name):
    for layer in (layers.Embedding(2, 2), layers.Flax(nn.Dense(1))):
        with pytest.raises(AttributeError, match=rf"'{name}'.*`layer\.variables`"):
            getattr(layer, name)


def test_variables_have_keras_names_and_order():
    def program():
        x = layers.Embedding(5, 4)([[1, 2, 3]])
        x = layers.GRU(2, return_sequences=True)(layers.LSTM(2, return_sequences=True)(x))
        x = layers.LayerNormalization()(layers.BatchNormalization()(layers.Conv2D(1, 1)(x[None])))
        x = layers.Dense(1)(x)
        layers.Dense(1, use_bias=False)(x)

    ipu_ops.compile(program)
    recurrent = ["kernel", "recurrent_kernel", "bias"]
    expected = {
        "embedding": ["embeddings"],
        "lstm": recurrent,
        "gru": recurrent,
        "conv2d": ["kernel", "bias"],
        "batch_normalization": ["gamma", "beta"],
        "layer_normalization": ["gamma", "beta"],
        "dense": ["kernel", "bias"],
        "dense_1": ["kernel"],
    }
    assert [v.name for v in ipu_ops.trainable_variables()] == [
        f"{layer}/{name}" for layer, names in expected.items() for name in names
    ]


@pytest.mark.parametrize(
    ("activation", "reference"),
    [
        (None, lambda x: x),
        ("relu", lambda x: np.maximum(x, 0)),
        ("leaky_relu", lambda x: np.maximum(x, 0.2 * x)),
        ("gelu", np.vectorize(lambda x: x / 2 * (1 + math.erf(x / 2**0.5)))),
        ("softmax", lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True)),
        (jnp.sin, np.sin),
    ],
)
def test_dense(activation, reference):
    layer, x = layers.Dense(4, activation, True, noise, noise), normal(2, 5, 3)
    assert_close(layer(x), reference(x @ noise((3, 4), float) + noise((4,), float)))


@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist, np.float64, ipu_ops.Variable])
def test_inputs_as_users_have_them(form):
    x = np.arange(12).reshape(3, 4).T
    y = layers.Dense(1, kernel_initializer="ones")(form(x), training=True)
    assert y.dtype == np.float32
    assert_close(y, x.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("initializer", "mean", "deviation"),
    [
        ("glorot_uniform", 0, (2 / 250) ** 0.5),
        ("he_normal", 0, (2 / 200) ** 0.5),
        ("uniform", 0, 0.05 / 3**0.5),
        ("random_normal", 0, 0.05),
        ("orthogonal", 0, 200**-0.5),
        (ipu_ops.constant_initializer(3), 3, 0),
        (jax.nn.initializers.constant(2), 2, 0),
        (np.ones, 1, 0),
    ],
)
def test_initializers(initializer, mean, deviation):
    layer = layers.Dense(50, kernel_initializer=initializer)
    layer(np.ones((1, 200)))
    kernel = weights(layer)["kernel"]
    assert kernel.mean() == pytest.approx(mean, abs=0.005)
    assert kernel.std() == pytest.approx(deviation, rel=0.03)


pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
paddings = st.sampled_from(["valid", "same"])


def in_format(layer, x, channels_first):
    return np.moveaxis(layer(np.moveaxis(x, -1, 1)), 1, -1) if channels_first else layer(x)


@settings(max_examples=6)
@given(pairs, pairs, paddings, st.booleans(), pairs, st.integers(1, 2))
def test_conv2d(size, strides, padding, first, dilation, groups):
    x, data_format = normal(2, 7, 8, 4), "channels_first" if first else "channels_last"
    arguments = size, strides, padding, data_format, dilation, groups, "tanh", True, noise, noise
    patches = np.split(np.nan_to_num(windows(x, size, strides, padding, dilation)), groups, 3)
    kernels = np.split(noise((*size, 4 // groups, 6), float), groups, 3)
    parts = [np.einsum("bhwcij,ijcf->bhwf", *both) for both in zip(patches, kernels, strict=True)]
    expected = np.tanh(np.concatenate(parts, -1) + noise((6,), float))
    assert_close(in_format(layers.Conv2D(6, *arguments), x, first), expected)


@settings(max_examples=6)
@given(pairs, st.none() | pairs, paddings, st.booleans())
def test_pooling(size, strides, padding, first):
    x, data_format = normal(2, 7, 8, 3), "channels_first" if first else None
    for kind, reduce in [(layers.MaxPooling2D, np.nanmax), (layers.AveragePooling2D, np.nanmean)]:
        expected = reduce(windows(x, size, strides or size, padding), axis=(4, 5))
        assert_close(in_format(kind(size, strides, padding, data_format), x, first), expected)


def test_flatten_keeps_integers_and_puts_channels_last():
    x = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    np.testing.assert_array_equal(layers.Flatten()(x), x.reshape(2, 12), strict=True)
    assert_close(layers.Flatten("channels_first")(x), x.swapaxes(1, 2).reshape(2, 12))
    assert layers.Flatten()([1, 2]).shape == (2, 1)


def test_embedding_looks_up_rows_and_refuses_bad_ids():
    layer, table = layers.Embedding(4, 3, noise), noise((4, 3), float)
    assert_close(layer([[3, 0], [1, 1]]), table[[[3, 0], [1, 1]]])
    assert_close(layer([2.0]), table[[2]])
    for bad in (-1, 4, 2**32, np.nan):
        with pytest.raises(ipu_ops.errors.InvalidArgumentError, match="'embedding' of 4 rows"):
            ipu_ops.compile(layer, [[0, bad]])


@pytest.mark.parametrize("axis", [-1, (1, 2)])
def test_layer_normalization(axis):
    x = normal(2, 3, 4) + 100
    layer = layers.LayerNormalization(axis, beta_initializer=noise, gamma_initializer=noise)
    unit = (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-3)
    assert_close(layer(x), unit * weights(layer)["gamma"] + weights(layer)["beta"], 1e-4)


def test_batch_normalization_moves_its_statistics_only_in_training():
    x, two = normal(5, 3, 4), ipu_ops.constant_initializer(2)
    layer = layers.BatchNormalization(1, 0.9, 0.1, True, True, "ones", two, "ones", two)
    mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
    assert_close(layer(x, training=True), 2 * (x - mean) / np.sqrt(variance + 0.1) + 1)
    mean, variance = 0.9 + 0.1 * mean, 1.8 + 0.1 * variance
    assert_close(layer(x), 2 * (x - mean) / np.sqrt(variance + 0.1) + 1)
    assert_close(weights(layer)["moving_mean"], mean.ravel())
    assert_close(weights(layer)["moving_variance"], variance.ravel())


def test_a_frozen_layer_neither_trains_nor_moves_its_statistics():
    layer, x = layers.BatchNormalization(trainable=False), normal(4, 2)
    assert_close(layer(x, training=True), x / np.sqrt(1.001))
    assert len(layer.variables) == 4
    assert not ipu_ops.trainable_variables()


@pytest.mark.parametrize(("initializer", "scale"), [("glorot_uniform", 1), ("he_uniform", 2)])
def test_both_fans_of_a_vector_are_its_length(initializer, scale):
    bias = layers.Dense(1000, kernel_initializer="zeros", bias_initializer=initializer)([1.0])
    assert np.abs(bias).max() == pytest.approx(math.sqrt(3 * scale / 1000), rel=0.02)


def test_dropout():
    layer, x = layers.Dropout(0.25), np.ones((100, 100))
    first, second = layer(x, training=True), layer(x, training=True)
    assert_close(np.unique(first), [0, 4 / 3])
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.02)
    assert (first != second).any()
    assert_close(layer(x), x)
    rows = layers.Dropout(0.5, (None, 1))(x, training=True)
    assert (rows == rows[:, :1]).all()
    assert rows.std() > 0.5


def test_dropout_seeds_choose_the_masks():
    def mask(seed):
        with ipu_ops.VariableStore():
            return layers.Dropout(0.5, seed=seed)(np.ones(64), training=True).tolist()

    assert mask(1) == mask(1) != mask(2)


def lstm_in_flax(w):
    i, h, b = (np.split(w[name], 4, -1) for name in ("kernel", "recurrent_kernel", "bias"))
    params = {f"i{gate}": {"kernel": i[n]} for n, gate in enumerate("ifgo")}
    return params | {f"h{gate}": {"kernel": h[n], "bias": b[n]} for n, gate in enumerate("ifgo")}


def gru_in_flax(w):
    i, h, b = (np.split(w[name], 3, -1) for name in ("kernel", "recurrent_kernel", "bias"))
    params = {f"i{gate}": {"kernel": i[n], "bias": b[n].sum(0)} for n, gate in enumerate("zr")}
    params |= {f"h{gate}": {"kernel": h[n]} for n, gate in enumerate("zr")}
    params["in"], params["hn"] = ({"kernel": k[2], "bias": b[2][n]} for n, k in enumerate([i, h]))
    return params


@pytest.mark.parametrize(
    ("kind", "cell", "convert", "backwards"),
    [
        (layers.LSTM, nn.LSTMCell(4), lstm_in_flax, False),
        (layers.GRU, nn.GRUCell(4), gru_in_flax, True),
    ],
)
def test_recurrent_layers_equal_flax_cells(kind, cell, convert, backwards):
    options = {"return_sequences": True, "return_state": True, "go_backwards": backwards}
    layer, x = kind(4, bias_initializer=noise, **options), normal(2, 5, 3)
    start = (normal(2, 4, seed=1), normal(2, 4, seed=2)) if kind is layers.LSTM else normal(2, 4)
    outputs, *state = layer(x, initial_state=jax.tree.leaves(start)[::-1])
    rnn = nn.RNN(cell, return_carry=True, reverse=backwards)
    carry, expected = rnn.apply(
        {"params": {"cell": convert(weights(layer))}}, x, initial_carry=start
    )
    assert_close(outputs, expected)
    assert_close(state, jax.tree.leaves(carry)[::-1])


def test_gru_that_resets_first_and_has_no_bias():
    layer = layers.GRU(2, "linear", use_bias=False, reset_after=False)
    x, h = normal(3, 4, 5), normal(3, 2)
    result = layer(x, initial_state=h.tolist())
    (wz, wr, wn), (uz, ur, un) = (np.split(w, 3, -1) for w in weights(layer).values())
    for step in x.swapaxes(0, 1):
        z, r = sigmoid(step @ wz + h @ uz), sigmoid(step @ wr + h @ ur)
        h = z * h + (1 - z) * (step @ wn + (r * h) @ un)
    assert_close(result, h)


def test_lstm_skips_masked_steps_and_starts_by_remembering():
    layer, x = layers.LSTM(2), normal(1, 4, 3)
    assert_close(layer(x, mask=[[1, 0, 1, 0]]), layer(x[:, ::2]))
    assert weights(layer)["bias"].tolist() == [0, 0, 1, 1, 0, 0, 0, 0]


def test_recurrent_input_dropout_is_the_same_at_every_step():
    layer, x = layers.GRU(2, dropout=0.5), np.ones((32, 3, 1))
    result = layer(x, training=True)
    dropped, kept = (np.isclose(result, layer(k * x), atol=1e-5).all(1) for k in (0, 2))
    assert (dropped ^ kept).all()
    assert 0 < dropped.sum() < 32


EVERY_LAYER = [
    (lambda **k: layers.Dense(2, **k), (2, 3)),
    (lambda **k: layers.Conv2D(2, 2, **k), (1, 3, 3, 2)),
    (layers.MaxPooling2D, (1, 4, 4, 1)),
    (lambda **k: layers.AveragePooling2D(padding="same", **k), (1, 3, 3, 1)),
    (layers.Flatten, (2, 2, 2)),
    (layers.BatchNormalization, (4, 2)),
    (layers.LayerNormalization, (2, 4)),
    (lambda **k: layers.Dropout(0.5, **k), (2, 2)),
    (lambda **k: layers.LSTM(2, **k), (2, 3, 2)),
    (lambda **k: layers.GRU(2, **k), (2, 3, 2)),
]


@pytest.mark.parametrize(("make", "shape"), EVERY_LAYER)
@pytest.mark.parametrize(
    ("given", "dtype", "computed", "stored"),
    [("bfloat16", None, "bfloat16", "float32"), ("float32", "float16", "float16", "float16")],
)
def test_types(make, shape, given, dtype, computed, stored):
    layer = make(dtype=dtype)
    assert jax.eval_shape(layer, jax.ShapeDtypeStruct(shape, given)).dtype == computed
    assert all(variable.dtype == stored for variable in layer.trainable_variables)


def test_only_dropout_in_training_draws_keys():
    with ipu_ops.VariableStore():
        first_key = ipu_ops.next_rng_key()

    def program():
        for make, shape in EVERY_LAYER:
            layer = make()
            layer(np.ones(shape), training=not isinstance(layer, layers.Dropout))
        return ipu_ops.next_rng_key()

    assert ipu_ops.compile(program)[0] == first_key


@pytest.fixture(scope="module")
def whole_model():
    """A loss that uses every layer, with the host's value and gradient for each of 4 batches."""

    def loss(ids, scale):
        x = layers.Embedding(9, 4, noise, name="e")(ids) * scale
        x = layers.LSTM(4, recurrent_initializer=noise, return_sequences=True, name="l")(x)
        x = layers.GRU(4, recurrent_initializer=noise, return_sequences=True, name="g")(x)
        x = layers.BatchNormalization(name="b")(layers.Conv2D(2, 2, name="c")(x[..., None]))
        x = layers.AveragePooling2D(padding="same")(layers.MaxPooling2D(strides=1)(x))
        x = layers.LayerNormalization(name="n")(layers.Flatten()(layers.Dropout(0.5)(x)))
        return jnp.square(layers.Dense(1, name="d")(x)).mean()

    ids = np.random.default_rng(0).integers(9, size=(4, 2, 6))
    with ipu_ops.VariableStore():
        per_batch = jax.vmap(jax.value_and_grad(loss, 1), (0, None))
        return loss, ids, np.transpose(jax.jit(per_batch)(ids, 1.0))


@pytest.mark.parametrize(("replicas", "devices"), [(1, 1), (4, 1), (4, 4)])
def test_device_code_equals_the_host(whole_model, replicas, devices):
    loss_of, ids, expected = whole_model
    configure(replicas, devices)

    def program(ids, scale):
        loss = loss_of(ids[ipu_ops.replication_index()], scale)
        return ipu_ops.all_gather(jnp.stack([loss, *ipu_ops.gradients(loss, [scale])]), replicas)

    assert_close(ipu_ops.compile(program, [ids, 1.0])[0], expected[:replicas], 1e-3)


def test_to_flax_fits_the_linen_module():
    layer, x = layers.BatchNormalization(gamma_initializer=noise), normal(4, 3)
    layer(x, training=True)
    assert_close(nn.BatchNorm(True, epsilon=1e-3).apply(layer.to_flax(), x), layer(x))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: layers.Dense(0), "`units` must be a positive integer"),
        (lambda: layers.Dense(1, "rleu"), "`activation` must be a function or one of"),
        (lambda: layers.Dense(1, bias_initializer=0), "`bias_initializer` must be a function"),
        (lambda: layers.Dense(1, None, True, lambda shape, dtype: 0)([[1]]), "gave shape"),
        (lambda: layers.Dense(1, dtype="int32"), "floating-point"),
        (lambda: layers.Dense(1, kernel_regularizer="l3"), "kernel_regularizer"),
        (lambda: layers.Dense(1)([[1j]]), "takes real numbers"),
        (lambda: layers.Dense(1)(1.0), "'dense' expects an input"),
        (lambda: layers.Conv2D(1, (1, 2, 3)), "one integer or two"),
        (lambda: layers.Conv2D(1, 1, padding="full"), "`padding` must be one of"),
        (lambda: layers.Conv2D(3, 1, groups=2), "multiple of `groups`"),
        (lambda: layers.Conv2D(2, 1, groups=2)(np.ones((1, 2, 2, 3))), "channels, got 3"),
        (lambda: layers.Conv2D(1, 1, kernel_initializer="identity")([[[[1]]]]), "gave shape"),
        (lambda: layers.Conv2D(1, 1)(np.ones((1, 2, 2))), "batch, height, width, channels"),
        (lambda: layers.MaxPooling2D(3)(np.ones((1, 2, 4, 1))), "at least"),
        (lambda: layers.LayerNormalization(2)([[1.0]]), "`axis`"),
        (lambda: layers.Dropout(1.5), "from 0 to 1"),
        (lambda: layers.Dropout(0.5, [3])([[1.0, 2.0]]), "`noise_shape`"),
        (lambda: layers.LSTM(2)(np.ones((1, 2))), "batch, time, features"),
        (lambda: layers.LSTM(2)(np.ones((1, 2, 3)), initial_state=[[0, 0]]), "`initial_state`"),
        (lambda: layers.GRU(2)(np.ones((1, 2, 3)), mask=[1, 1]), "`mask`"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((ValueError, TypeError), match=message):
        misuse()


@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])
def test_masked_steps_repeat_the_last_output_which_starts_as_zeros(kind):
    x, start = (
        normal(2, 4, 3),
        [normal(2, 2, seed=i) for i in range(2 if kind is layers.LSTM else 1)],
    )
    mask = np.array([[0, 1, 0, 1], [0, 0, 0, 0]], bool)
    layer = kind(2, return_sequences=True, return_state=True, name="rnn")
    first, second = layer(x[:1, 1::2], initial_state=[part[:1] for part in start])[0][0]

    def program(x):
        outputs, *state = layer(x, initial_state=start, mask=mask)
        with ipu_ops.variable_scope("", reuse=True):
            last = kind(2, name="rnn")(x, initial_state=start, mask=mask)
        return outputs, last, state[0], *ipu_ops.gradients(outputs, layer.variables)

    outputs, last, state, *grads = ipu_ops.compile(program, [np.where(mask[..., None], x, np.nan)])
    assert_close(outputs, [[[0, 0], first, first, second], np.zeros((4, 2))])
    assert_close(last, [second, [0, 0]])
    assert_close(state, [second, start[0][1]])
    assert all(np.isfinite(grad).all() for grad in grads)


def test_a_float64_layer_keeps_its_precision_on_the_host():
    layer = layers.Dense(1, kernel_initializer="ones", dtype="float64")
    assert np.asarray(layer(np.float64([[2**40, 1]]))).item() == 2**40 + 1
