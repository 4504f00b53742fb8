"""Exports with free axes give what `predict` gives at every size, or refuse the size."""

import gc

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import compilations
from estimator_support import estimator, summing
from paths import FIXTURES

import ipu_ops
from ipu_estimator import ArrayType, Axis, load_exported
from ipu_ops import layers
from ipu_ops.export import runner

pytestmark = pytest.mark.filterwarnings("ignore:.*bare StableHLO")
RANDOM = np.random.default_rng(0)
FREE = ArrayType((None, None), "float32")


def trained(forward, features, folder):
    def model_fn(features, mode):
        predictions = forward(features)
        return summing(jnp.zeros(1), mode)._replace(predictions=predictions)

    return estimator(model_fn, folder).train(lambda: [features])


def export(forward, declared, folder, features=None):
    model = trained(forward, np.ones((2, 8), "f4") if features is None else features, folder)
    return load_exported(model.export_saved_model(folder / "export", lambda: declared))


def encoder(features):
    ids, mask = features["ids"], features["mask"]
    positions = ipu_ops.get_variable("positions", shape=[22, 4])
    x = layers.Embedding(9, 4)(ids) + positions[2 : ids.shape[1] + 2]
    attention = layers.Flax(nn.MultiHeadDotProductAttention(2), name="attention")
    x = attention(x, mask=mask[:, None, None, :] > 0)
    return {"logits": layers.Dense(3)(x[:, 0]), "states": x}


def tokens(batch, length):
    shape = batch, length
    return {"ids": RANDOM.integers(9, size=shape), "mask": RANDOM.integers(2, size=shape)}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    folder, free = tmp_path_factory.mktemp("text"), ArrayType((None, None), int)
    model = trained(encoder, tokens(2, 5), folder)
    path = model.export_saved_model(folder, lambda: {"ids": free, "mask": free})
    return model, load_exported(path)


@pytest.mark.parametrize("shape", [(1, 1), (3, 20)])
def test_an_encoder_takes_any_length_that_its_positions_allow(text, shape):
    (model, run), features = text, tokens(*shape)
    (expected,) = model.predict(lambda: [features], yield_single_examples=False)
    for name, found in run(features).items():
        np.testing.assert_allclose(found, expected[name], atol=1e-5)


def test_the_limit_and_the_shared_length_are_found_and_enforced(text):
    _, run = text
    assert run.inputs["ids"].shape == run.inputs["mask"].shape == (None, Axis("axis_1", max=20))
    assert run.independent
    assert run(tokens(0, 6))["states"].shape == (0, 6, 4)
    for length in (0, 21):
        with pytest.raises(ValueError, match=rf"'ids'.*\[2, {length}\].*must be from 1 to 20"):
            run(tokens(2, length))
    with pytest.raises(ValueError, match="same size along `axis_1`, but 'ids' has 3, 'mask' has 4"):
        run(ids=tokens(1, 3)["ids"], mask=tokens(1, 4)["mask"])


@pytest.mark.parametrize("sizes", [(None, None), ("source", Axis("target", max=5))])
def test_two_inputs_may_have_different_lengths(sizes, tmp_path):
    declared = {k: ArrayType(("batch", n), "f4") for k, n in zip("ab", sizes, strict=True)}
    ones = dict.fromkeys("ab", np.ones((2, 3)))
    run = export(lambda x: x["a"].sum(1) - x["b"].mean(1), declared, tmp_path, ones)
    assert run(a=np.ones((2, 7)), b=np.full((2, 3), 2)).tolist() == [5, 5]


def test_the_smallest_length_is_found_too(tmp_path):
    run = export(lambda x: (x[:, 2:] - x[:, :-2]).max(1), FREE, tmp_path)
    assert run.inputs["arr_0"].shape == (None, Axis("axis_1", min=3))
    assert run([[1, 0, 5]]).tolist() == [4]


def test_an_axis_may_be_a_multiple_and_outlives_jaxs_container(tmp_path, monkeypatch):
    monkeypatch.delattr(jax.export, "deserialize")
    declared = ArrayType((None, Axis("width", min=6, max=17, multiple_of=4)), "f4")
    run = export(lambda x: x.reshape(x.shape[0], -1, 4).sum(2)[:, 1:], declared, tmp_path)
    assert run([np.arange(12)]).tolist() == [[22, 38]]
    for width in (4, 10, 20):
        with pytest.raises(ValueError, match="from 6 to 17 and a multiple of 4"):
            run(np.ones((1, width)))


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda x: x + np.arange(x.shape[1]), ""),
        (lambda x: x * (2 if x.shape[1] > 100 else 3), "Inconclusive"),
        (lambda x: x * (2 if x.shape[1] == 1 else 3), "axis_1 1 depend"),
        (lambda x: x * (2 if x.shape[1] in (77, 78) else 3), "axis_1 77 depend"),
        (lambda x: x * (2 if x.shape[1] % 5 else 3), "axis_1 5 depend"),
        (lambda x: x * (2 if 3 * x.shape[1] == 99 else 3), "axis_1 33 depend"),
        (lambda x: x * (2 if x.shape[1] // 64 == 100 else 3), "too large to try"),
        (lambda x: x * (2 if x.shape[1] != 10**6 else 3), "too large to try"),
        (lambda x: ipu_ops.nn.dropout(x) * (2 if x.shape[1] == 3 else 3), "axis_1 3 depend"),
    ],
)
def test_a_model_that_needs_its_length_as_a_number_is_refused(forward, reason, tmp_path):
    with pytest.raises(ValueError, match=rf"free axes \['axis_1'\] .*{reason}"):
        export(forward, FREE, tmp_path)
    assert not (tmp_path / "export").exists()


def test_a_branch_on_a_rare_batch_size_is_seen(tmp_path):
    with pytest.warns(UserWarning, match="for 37 examples depend on that number"):
        export(lambda x: x * (2 if x.shape[0] == 37 else 3), np.ones((2, 8)), tmp_path)


def test_a_length_stays_free_when_the_batch_size_cannot(tmp_path):
    with pytest.warns(UserWarning, match="cut and padded"):
        run = export(lambda x: x.reshape(len(x), -1).sum(1), ArrayType((2, None), "f4"), tmp_path)
    assert run(np.ones((5, 3))).tolist() == [3] * 5


def test_weights_that_depend_on_a_free_size_name_the_axis(tmp_path):
    with pytest.raises(Exception, match="free axes had the sizes"):
        export(lambda x: layers.Dense(1)(x), FREE, tmp_path, np.ones((2, 3)))


@pytest.mark.parametrize(
    "forward",
    [
        lambda x: x / jnp.maximum(x.max(), 100),  # Random inputs would not show this one.
        lambda x: x.cumsum(0),
        lambda x: x / x.shape[0],
        lambda x: x.T,
    ],
)
def test_examples_that_affect_each_other_are_not_independent(forward, tmp_path):
    assert not export(forward, ArrayType((None, 8), "f4"), tmp_path).independent


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: ArrayType((None, -1), "f4"), "got -1"),
        (lambda: ArrayType((None, "batch"), "f4"), "Only an input's first axis"),
        (lambda: ArrayType(("length", 3), "f4"), "first axis is the batch"),
        (lambda: ArrayType((None, "a b"), "f4"), "needs a name"),
        (lambda: ArrayType((None, Axis("n"), Axis("n", max=3)), "f4"), "have one name"),
        (lambda: Axis("n", min=5, max=7, multiple_of=4), "No size fits"),
        (lambda: Axis("n", max=0), "max"),
    ],
)
def test_a_wrong_declaration_is_named(text, declare, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        text[0].export_saved_model(tmp_path, declare)


def test_format_4_loads_and_keeps_only_the_latest_shapes_compiled(monkeypatch, quick_collections):
    def executables():
        gc.collect()
        return len(jax.devices("cpu")[0].client.live_executables())

    monkeypatch.setattr(runner, "_MOST_SHAPES", 2)
    run, counts = load_exported(FIXTURES / "export_format_4"), []
    for length in range(1, 7):
        assert run(np.ones((1, length))).tolist() == [sum(range(length))]
        counts.append(executables())
    assert counts[-1] <= counts[1]
    with compilations() as compiled:
        run(np.ones((1, 5)))
    assert not compiled
    assert run.inputs["arr_0"].shape == (None, Axis("length", max=6))
