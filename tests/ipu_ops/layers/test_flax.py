import functools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from support import configure

import ipu_ops
from ipu_ops.layers import Dense, Dropout, Flax
from ipu_ops.optimizers import CrossReplicaOptimizer, OptaxOptimizer

X = np.random.default_rng(0).normal(size=(4, 6, 3)).astype(np.float32)


def start(key, shape, dtype):
    """Depends on the key, and compiles much sooner than a random distribution."""
    phase = jax.random.key_data(key)[0] % 1000
    return jnp.sin(phase + jnp.arange(np.prod(shape), dtype=dtype)).reshape(shape)


class LinenNet(nn.Module):
    @nn.compact
    def __call__(self, x, training=False):
        x = nn.BatchNorm(not training, momentum=0.5)(nn.Dense(4, kernel_init=start)(x))
        return nn.Dense(1, kernel_init=start)(nn.relu(x))


class NnxNet(nnx.Module):
    def __init__(self, rngs):
        self.hidden = nnx.Linear(3, 4, kernel_init=start, rngs=rngs)
        self.norm = nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
        self.heads = nnx.List([nnx.Linear(4, 1, kernel_init=start, rngs=rngs)])

    def __call__(self, x):
        return self.heads[0](nnx.relu(self.norm(self.hidden(x))))

    def encode(self, x, training):
        return self.hidden(x) + training


class LinenDropout(nn.Module):
    @nn.compact
    def __call__(self, x, training):
        return nn.Dropout(0.5, deterministic=not training)(x)


NETS = {
    "linen": LinenNet,
    "nnx": lambda: NnxNet(nnx.Rngs(0)),
    "factory": lambda: lambda rngs: NnxNet(rngs),
}
DROPOUTS = {
    "linen": lambda: Flax(LinenDropout()),
    "nnx": lambda: Flax(nnx.Dropout(0.5, rngs=nnx.Rngs(0))),
    "factory": lambda: Flax(lambda rngs: nnx.Dropout(0.5, rngs=rngs)),
    "keras": lambda: Dropout(0.5),
}
every_net = pytest.mark.parametrize("kind", NETS)


def assert_close(actual, expected):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, actual, expected)


def values(variables):
    return {variable.name: variable.numpy() for variable in variables}


def names():
    return sorted(variable.name for variable in ipu_ops.trainable_variables())


def functional(model):
    """Flax's own form of a net as (params, statistics, a function of them that trains)."""
    if isinstance(model, dict):

        def apply_linen(params, stats, x):
            variables = {"params": params, "batch_stats": stats}
            y, new = LinenNet().apply(variables, x, True, mutable=["batch_stats"])
            return jnp.square(y).mean(), new["batch_stats"]

        return model["params"], model["batch_stats"], apply_linen
    graph, params, stats = nnx.split(model, nnx.Param, nnx.BatchStat)

    def apply_nnx(params, stats, x):
        net = nnx.merge(graph, params, stats, copy=True)
        net.train()
        return jnp.square(net(x)).mean(), nnx.state(net, nnx.BatchStat)

    return params, stats, apply_nnx


def train_plainly(model, optimizer, batches, steps):
    """Returns the parameters and the statistics, with one replica for each batch."""
    params, stats, loss = functional(model)
    gradient = jax.vmap(jax.grad(loss, has_aux=True), (None, None, 0))

    @jax.jit
    def step(params, stats, state):
        grads, stats = jax.tree.map(lambda x: x.mean(0), gradient(params, stats, batches))
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(params, updates), stats, state

    carry = params, stats, optimizer.init(params)
    for _ in range(steps):
        carry = step(*carry)
    return carry[:2]


@pytest.mark.parametrize(
    ("kind", "replicas", "devices"),
    [
        ("linen", 1, 1),
        ("linen", 4, 1),
        ("linen", 4, 4),
        ("nnx", 1, 1),
        ("nnx", 4, 4),
        ("factory", 4, 1),
    ],
)
def test_training_equals_a_plain_loop_with_statistics_averaged_over_replicas(
    kind, replicas, devices
):
    configure(replicas, devices)
    layer, sgd = Flax(NETS[kind](), "net"), optax.sgd(0.05, momentum=0.9)
    ipu_ops.compile(lambda: layer(X[0], training=False))
    params, stats = train_plainly(layer.to_flax(), sgd, X[:replicas], steps=3)

    def step():
        y = layer(jnp.asarray(X)[ipu_ops.replication_index()], training=True)
        return CrossReplicaOptimizer(sgd).minimize(jnp.square(y).mean())

    def program():
        ipu_ops.repeat(3, step)
        found = jax.tree.leaves(functional(layer.to_flax())[1])
        return [ipu_ops.all_gather(x, replicas) for x in found]

    assert_close(
        ipu_ops.compile(program), [np.stack([x] * replicas) for x in jax.tree.leaves(stats)]
    )
    assert_close(functional(layer.to_flax())[0], params)


def masks(kind, loops, devices):
    """[step, replica, element], from loops of the given lengths."""
    ipu_ops.utils.reset_ipu_configuration()
    configure(4, devices)
    with ipu_ops.VariableStore():
        layer, outfeed = DROPOUTS[kind](), ipu_ops.IPUOutfeedQueue()
        run = ipu_ops.function(
            lambda: ipu_ops.repeat(
                loops[0], lambda: outfeed.enqueue(layer(np.ones(64), training=True))
            )
        )
        for _ in loops:
            run()
        return np.asarray(outfeed.dequeue())


@pytest.mark.parametrize("kind", DROPOUTS)
def test_masks_differ_by_step_and_replica_but_not_by_layout(kind):
    expected = masks(kind, [4], devices=1)
    assert len(np.unique(expected.reshape(16, 64), axis=0)) == 16
    np.testing.assert_array_equal(masks(kind, [2, 2], devices=4), expected)
    np.testing.assert_array_equal(DROPOUTS[kind]()(np.ones(64), training=False), 1)


@pytest.mark.parametrize("kind", DROPOUTS)
def test_recomputation_sees_the_same_mask_and_each_call_a_new_one(kind):
    def program(x):
        layer = DROPOUTS[kind]()
        helper = jax.checkpoint(lambda x: layer(x, training=True))
        first, second = helper(x), helper(x)
        return first, second, *ipu_ops.gradients(first.sum(), [x])

    first, second, gradient = ipu_ops.compile(program, [np.ones(64)])
    np.testing.assert_array_equal(gradient, first)
    assert (first != second).any()


@every_net
def test_a_layer_called_twice_shares_weights_and_moves_statistics_twice(kind):
    layer = Flax(NETS[kind](), "net")
    ipu_ops.compile(lambda: layer(X[0], training=False))
    params, stats, loss = functional(layer.to_flax())
    expected = jax.jit(lambda: loss(params, loss(params, stats, X[0])[1], X[1])[1])()
    ipu_ops.compile(lambda: [layer(x, training=True) for x in X[:2]])
    assert len(layer.variables) == 8
    assert_close(functional(layer.to_flax())[1], expected)


@pytest.mark.parametrize("kind", ["linen", "factory"])
def test_first_call_inside_a_jax_transformation(kind):
    def gradients(transform):
        def program(x):
            layer = Flax(NETS[kind](), "net")
            y = transform(lambda x: layer(x, training=False))(x)
            return ipu_ops.gradients(jnp.square(y).mean(), layer.trainable_variables)

        with ipu_ops.VariableStore():
            return ipu_ops.compile(program, [X])

    expected = gradients(lambda f: f)
    assert all(gradient.any() for gradient in expected)
    for transform in (jax.checkpoint, jax.jit, jax.vmap, lambda f: lambda x: jax.lax.map(f, x)):
        assert_close(gradients(transform), expected)


def test_moving_statistics_inside_a_jax_transformation_is_refused():
    helper = jax.checkpoint(lambda x: Flax(LinenNet())(x, training=True))
    with pytest.raises(ValueError, match=r"Cannot change variable 'linennet/BatchNorm_0/mean'"):
        ipu_ops.compile(helper, [X])


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return jnp.tanh(nn.Dense(3, kernel_init=start)(x)), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x):
        blocks = nn.scan(
            nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
        )
        return blocks()(x, None)[0]


@pytest.mark.parametrize(
    "module",
    [
        Stack(),
        nn.RNN(nn.SimpleCell(2, kernel_init=start, recurrent_kernel_init=start)),
        lambda rngs: nnx.RNN(nnx.SimpleCell(3, 2, rngs=rngs)),
    ],
    ids=["scan", "linen_rnn", "nnx_rnn"],
)
def test_modules_that_scan(module):
    layer = Flax(module)
    ipu_ops.compile(layer, [X])
    model = layer.to_flax()
    if isinstance(model, dict):
        params, apply, view = model, module.apply, lambda model: model
    else:
        graph, params, rest = nnx.split(model, nnx.Param, ...)
        apply = lambda params, x: nnx.merge(graph, params, rest, copy=True)(x)  # noqa: E731
        view = lambda model: nnx.state(model, nnx.Param)  # noqa: E731
    grads = jax.jit(jax.grad(lambda params: apply(params, X).mean()))(params)
    ipu_ops.compile(lambda x: OptaxOptimizer(optax.sgd(1.0)).minimize(layer(x).mean()), [X])
    assert_close(view(layer.to_flax()), jax.tree.map(np.subtract, params, grads))


def test_lifted_transformations_can_split_the_dropout_stream():
    mapped = nn.vmap(LinenDropout, in_axes=(0, None), split_rngs={"dropout": True})
    first, second = ipu_ops.compile(lambda: Flax(mapped())(np.ones((2, 64)), True))[0]
    assert (first != second).any()


class Autoencoder(nn.Module):
    def setup(self):
        self.encoder, self.decoder = (nn.Dense(n, kernel_init=start) for n in (2, 3))

    def encode(self, x):
        return self.encoder(x)

    def decode(self, code):
        return self.decoder(code)

    def __call__(self, x):
        return self.decode(self.encode(x))


def test_linen_methods_add_up_to_the_whole_module():
    layer = Flax(Autoencoder())
    y = layer(layer(X, method="encode"), method=Autoencoder.decode)
    assert_close(Autoencoder().apply(layer.to_flax(), X), y)
    with ipu_ops.VariableStore():
        assert_close(Flax(Autoencoder())(X), y)


@pytest.mark.parametrize("method", ["encode", NnxNet.encode])
def test_nnx_methods(method):
    net = NnxNet(nnx.Rngs(0))
    assert_close(Flax(net)(X, method=method, training=True), net.hidden(X) + 1)


def test_an_nnx_module_gives_the_initial_values_and_is_never_changed():
    net = NnxNet(nnx.Rngs(0))
    before = jax.tree.map(np.array, nnx.state(net))
    layer = Flax(net)
    layer(X, training=False)
    assert_close(nnx.state(layer.to_flax()), before)
    sgd = OptaxOptimizer(optax.sgd(1.0))
    ipu_ops.compile(lambda: sgd.minimize(layer(X, training=True).mean()))
    assert_close(nnx.state(net), before)
    assert not net.norm.use_running_average


def test_collections_that_use_one_name_get_separate_variables():
    class Tracker(nn.Module):
        @nn.compact
        def __call__(self, x):
            total = self.variable("sums", "w", jnp.zeros, ())
            total.value += x.sum()
            self.sow("losses", "size", x.sum())
            return x * self.param("w", nn.initializers.ones, ())

    layer = Flax(Tracker(), "net")
    assert layer([1, 2]).tolist() == [1, 2]
    assert values(layer.variables) == {"net/w": 1, "net/sums/w": 3}


class LinenTuples(nn.Module):
    @nn.compact
    def __call__(self, x):
        scale, shift = self.param("line", lambda _: (jnp.float32(2), jnp.float32(3)))
        last = self.variable("state", "last", lambda: (jnp.float32(0), jnp.float32(0)))
        last.value = last.value[1], x
        self.sow("state", "seen", x)
        return scale * x + shift


class NnxTuples(nnx.Module):
    def __init__(self):
        self.line = nnx.Param((jnp.float32(2), jnp.float32(3)))
        self.last = nnx.BatchStat((jnp.float32(0), jnp.float32(0)))

    def __call__(self, x):
        scale, shift = self.line.get_value()
        self.last.set_value((self.last.get_value()[1], x))
        return scale * x + shift


@pytest.mark.parametrize("module", [LinenTuples, NnxTuples])
def test_each_array_of_a_tuple_is_a_variable(module):
    layer = Flax(module(), "net")
    assert [layer(np.array(x)) for x in (10.0, 20.0)] == [23, 43]
    assert values(layer.trainable_variables) == {"net/line/0": 2, "net/line/1": 3}
    state = [variable for variable in layer.variables if not variable.trainable]
    assert values(state) == {"net/last/0": 10, "net/last/1": 20}


@pytest.mark.parametrize("kind", ["linen", "factory"])
def test_initial_values_depend_on_seed_and_name_but_not_order(kind):
    def outputs(order, seed=0):
        with ipu_ops.VariableStore(seed=seed):
            return {name: Flax(NETS[kind](), name)(X, training=False).tolist() for name in order}

    first = outputs("ab")
    assert first == outputs("ba")
    assert first["b"] != first["a"] != outputs("a", seed=1)["a"]


def test_variables_are_named_by_the_modules_paths():
    with ipu_ops.variable_scope("outer"):
        linen = Flax(LinenNet(), "net")
    other = Flax(NETS["nnx"]())
    ipu_ops.compile(lambda: linen(X) + other(X))
    assert {"outer/net/Dense_0/kernel", "nnxnet/heads/0/kernel"} < set(names())
    assert {v.name for v in linen.variables + other.variables if not v.trainable} == {
        "outer/net/BatchNorm_0/mean",
        "outer/net/BatchNorm_0/var",
        "nnxnet/norm/mean",
        "nnxnet/norm/var",
    }


def scale(name=None):
    return Dense(1, use_bias=False, kernel_initializer="ones", name=name)(np.ones((1, 1))).sum()


def test_unnamed_layers_belong_to_the_code_that_makes_them():
    def step():
        return OptaxOptimizer(optax.sgd(1.0)).minimize(scale())

    for _ in range(2):
        ipu_ops.compile(lambda: ipu_ops.repeat(3, step))
    ipu_ops.compile(lambda: scale())
    assert values(ipu_ops.trainable_variables()) == {"dense/kernel": -5, "dense_1/kernel": 1}


def test_a_name_means_one_variable_in_every_program_but_is_made_once_in_each():
    ipu_ops.compile(lambda: OptaxOptimizer(optax.sgd(3.0)).minimize(scale("shared")))
    assert ipu_ops.compile(lambda: scale("shared")) == [-2]
    with pytest.raises(ValueError, match="made twice"):
        ipu_ops.compile(lambda: scale("shared") + scale("shared"))


@every_net
def test_to_flax_reads_another_source_without_running(kind):
    trained = Flax(NETS[kind](), "net")
    trained(X, training=True)
    source = types.SimpleNamespace(get_variable_value=values(trained.variables).__getitem__)
    expected = functional(trained.to_flax())[:2]
    with ipu_ops.VariableStore():
        layer, example = Flax(NETS[kind](), "net"), [X.tolist()] * (kind == "linen")
        assert_close(functional(layer.to_flax(*example, source=source))[:2], expected)
        with pytest.raises(ValueError, match="Run the layer first"):
            layer.to_flax(*example)


def test_misuse_is_explained():
    with pytest.raises(TypeError, match="instance of a Linen or NNX module"):
        Flax(LinenNet)
    with pytest.raises(TypeError, match="must return an NNX module"):
        Flax(lambda rngs: LinenNet())(X)
    with pytest.raises(ValueError, match="example call"):
        Flax(LinenNet()).to_flax()
    layer = Flax(nn.Dense(1), "net")
    layer(X)
    with pytest.raises(ValueError, match=r"'net/kernel' is float32\[3, 1\], but"):
        layer(X[..., :2])


class LinenLookup(nn.Module):
    @nn.compact
    def __call__(self, ids):
        return nn.Embed(4, 2, embedding_init=start, name="words")(ids)


class NnxLookup(nnx.Module):
    def __init__(self, rngs):
        self.words = nnx.Embed(4, 2, embedding_init=start, rngs=rngs)

    def __call__(self, ids):
        return self.words(ids)


@pytest.mark.parametrize("module", [LinenLookup(), lambda rngs: NnxLookup(rngs)])
def test_an_id_outside_flaxs_own_table_raises(module):
    layer = Flax(module)
    look_up = ipu_ops.function(layer)
    assert_close(look_up([3, -1]), layer.variables[0].numpy()[[3, 3]])
    with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=r"99 .* 'words' of 4 rows"):
        look_up([0, 99])


class Noise(nn.Module):
    @nn.compact
    def __call__(self, carry, _):
        if self.is_initializing():  # So the second stream shows only when the module is applied.
            return carry, jax.random.key_data(self.make_rng("noise"))
        keys = self.make_rng("noise"), self.make_rng("fixed")
        return carry, jnp.stack([jax.random.key_data(key)[0] for key in keys])


@pytest.mark.parametrize("params", [{}, {"params": False}, {"params": True}])
def test_each_linen_stream_is_split_or_shared_as_scan_is_told(params):
    layer = Flax(nn.scan(Noise, split_rngs={"noise": True, "fixed": False} | params, length=3)())
    draws = np.stack(ipu_ops.compile(lambda: [layer(0.0, None)[1] for _ in range(2)]))
    assert [len(np.unique(draws[..., stream])) for stream in (0, 1)] == [6, 2]


class AddsTraining(nnx.Module):
    def __call__(self, x, training=False):
        return x + training


class Forwards(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, x, **options):
        return self.inner(x, **options)


@pytest.mark.parametrize("wrap", [nnx.Sequential, Forwards, lambda x: Forwards(nnx.Sequential(x))])
def test_training_goes_through_keywords_to_an_nnx_module_that_takes_it(wrap):
    x = np.ones(64)
    assert (Flax(wrap(AddsTraining()))(x, training=True) == 2).all()
    dropout = Flax(wrap(nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    assert np.unique(ipu_ops.compile(lambda: dropout(x, training=True))).tolist() == [0, 2]
    assert (dropout(x, training=False) == 1).all()
