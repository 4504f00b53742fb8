"""Names and layouts, on the way into a model and back out."""

import logging

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    RunConfig,
    WarmStartSettings,
    load_exported,
    weights,
)
from ipu_estimator.checkpoints.axes import Axes
from ipu_estimator.hooks import BestCheckpointHook
from ipu_ops.optimizers import SGD, MomentumOptimizer, MovingAverageOptimizer

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 5, 4)).astype("f4")
TORCH = {
    f"encoder.{name}": RNG.normal(size=shape).astype("f4")
    for name, shape in {
        "query.weight": (6, 4),
        "query.bias": (6,),
        "out.weight": (4, 6),
        "square.weight": (4, 4),
        "conv.weight": (3, 4, 2),
        "pooler.weight": (4, 4),
    }.items()
}
RULES = [
    ("query/kernel$", "query/weight", "(heads size) in -> in heads size"),
    ("query/bias$", "query/bias", "(heads size) -> heads size"),
    ("out/kernel$", "out/weight", "out (heads size) -> heads size out"),
    ("kernel$", "weight", "out in ... -> ... in out"),
    ("^net/", "encoder/"),
    ("/", "."),
]


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.DenseGeneral((2, 3), name="query")(x)
        x = nn.DenseGeneral(4, axis=(-2, -1), use_bias=False, name="out")(x)
        x = nn.Dense(4, use_bias=False, name="square")(x)
        return nn.Conv(3, (2,), padding="VALID", use_bias=False, name="conv")(x)


def as_pytorch_would(x):
    w = {name.removeprefix("encoder."): value for name, value in TORCH.items()}
    x = (x @ w["query.weight"].T + w["query.bias"]) @ w["out.weight"].T @ w["square.weight"].T
    return sum(x[:, tap : tap + 4] @ w["conv.weight"][:, :, tap].T for tap in range(2))


def model_fn(features, mode):
    y = ipu_ops.layers.Flax(Net(), "net")(features) + ipu_ops.get_variable("head", initializer=0.0)
    return EstimatorSpec(mode, y, y.mean(), MomentumOptimizer(0.0, 0.9).minimize(y.mean()))


def data():
    return [X]


@pytest.fixture
def make(tmp_path):
    save_file(TORCH, path := tmp_path / "model.safetensors")

    def make(names=RULES, choice="net/"):
        settings = WarmStartSettings(path, choice, var_name_to_prev_var_name=names)
        return IPUEstimator(model_fn, tmp_path / "run", RunConfig(), warm_start_from=settings)

    return make


def test_pytorchs_weights_go_in_and_come_back_out(make, tmp_path):
    model = make()
    np.testing.assert_allclose(list(model.predict(data)), as_pytorch_would(X), atol=1e-4)
    weights.save(model.train(data), tmp_path / "back.safetensors", names=RULES)
    expected = {name: x for name, x in TORCH.items() if "pooler" not in name} | {"head": 0}
    np.testing.assert_equal(load_file(tmp_path / "back.safetensors"), expected)


def test_evaluation_and_export_need_no_checkpoint(make, tmp_path):
    model, expected = make(), as_pytorch_would(X)
    assert model.evaluate(data)["loss"] == pytest.approx(expected.mean(), rel=1e-4)
    exported = load_exported(model.export_saved_model(tmp_path / "export", lambda: X))
    np.testing.assert_allclose(exported(X), expected, atol=1e-4)
    assert model.latest_checkpoint() is None


@pytest.mark.parametrize(
    ("names", "choice"), [(RULES, "net/"), (RULES, ["net/"]), ([("^head", None), *RULES], [".*"])]
)
def test_the_report_lists_both_sides(make, caplog, names, choice):
    model = make(names, choice)
    assert model.warm_start_report is None
    with caplog.at_level(logging.WARNING, "ipu_estimator"):
        report = model.train(data).warm_start_report
    assert (report.initial, report.unused) == (["head"], ["encoder.pooler.weight"])
    assert len(report.matched) == 5
    assert report.matched["net/conv/kernel"] == "encoder.conv.weight"
    assert "initial values: 'head'. Unused in the source: 'encoder.pooler.weight'." in caplog.text


@pytest.mark.parametrize(
    ("names", "choice", "message"),
    [
        (None, ".*", "lacks 6 of the 6"),
        (RULES, ".*", "has no 'head'"),
        (lambda name: None, ".*", "takes nothing"),
        ({"head": "typo"}, "head", "has no 'typo'"),
        ([("kernal", "weight"), *RULES], "net/", r"\['kernal'\] match no variable"),
        ({"net/conv/kernel": "encoder.conv.weight"}, "net/conv", r"\(2, 4, 3\).*gives no layout"),
        ({"net/out/kernel": ("encoder.out.weight", "a b -> b a")}, "net/out", "does not fit"),
        ({"net/out/kernel": ("encoder.out.weight", np.transpose)}, "net/out", r"shape \(6, 4\)"),
    ],
)
def test_a_mistake_is_named_before_training(make, names, choice, message):
    model = make(names, choice)
    with pytest.raises(ValueError, match=message):
        model.train(data)
    assert model.latest_checkpoint() is None


@pytest.mark.parametrize(
    ("names", "error"),
    [
        ("kernel", TypeError),
        (("kernel", "weight"), TypeError),
        ({"w": 3}, TypeError),
        ({"w": ("v", (1, 0))}, TypeError),
        ([("(", "")], ValueError),
        ([("w", r"\1")], ValueError),
        *(
            ({"w": ("v", text)}, ValueError)
            for text in ("transpose", "a b -> a", "a a -> a a", "(a -> a", "(...) -> ...", "2 -> 2")
        ),
    ],
)
def test_a_malformed_map_is_refused_at_once(names, error):
    with pytest.raises(error, match=r"var_name_to_prev_var_name|layout"):
        WarmStartSettings("anywhere", var_name_to_prev_var_name=names)


def scaled(features, mode, params):
    w = ipu_ops.get_variable("w", initializer=jnp.zeros((2, 2), params.get("dtype", "f4")))
    loss = -w.astype("f4").sum()
    optimizer = MovingAverageOptimizer(SGD(3.0), 0.5) if params.get("averages") else SGD(3.0)
    return EstimatorSpec(mode, w[None].astype("f4"), loss, optimizer.minimize(loss))


def small(folder, source=None, **params):
    return IPUEstimator(scaled, folder, RunConfig(), params, source)


def ones():
    return [np.ones(1)] * 2


def test_a_square_kernel_is_transposed_only_when_the_map_says_so(tmp_path):
    fused = np.arange(8.0).reshape(4, 2)
    for names, expected in (
        (lambda name: "v", fused[:2]),
        (lambda name: ("v", "out in -> in out"), fused[:2].T),
        ({"w": ("fused", lambda x: x[2:].T)}, fused[2:].T),
    ):
        source = WarmStartSettings({"v": fused[:2], "fused": fused}, ".*", None, names)
        np.testing.assert_equal(next(small(tmp_path, source).predict(ones)), expected)


@pytest.mark.parametrize("old", ["float64", "float32", "bfloat16", "float8_e4m3fn"])
@pytest.mark.parametrize("new", ["float32", "bfloat16", "float16"])
def test_floats_are_rounded_to_the_variables_type(old, new, tmp_path):
    value = np.array([[0.1, 1 / 3], [-2, 1e-3]]).astype(old)
    weights.save({"w": value}, path := tmp_path / "w.safetensors")
    found = next(small(tmp_path, path, dtype=new).predict(ones))
    np.testing.assert_equal(found, value.astype(new).astype("f4"))


def test_a_float_that_would_overflow_is_refused(tmp_path):
    model = small(tmp_path, {"w": np.full((2, 2), 1e6)}, dtype="float16")
    with pytest.raises(ipu_ops.errors.InvalidArgumentError, match=r"'w' is float16.*1000000"):
        model.train(ones)


@pytest.mark.parametrize("convert", [np.array, jnp.array])
def test_training_leaves_the_given_arrays_alone(convert, tmp_path):
    source = {"w": convert(np.ones((2, 2), "f4"))}
    assert (weights.load(small(tmp_path, source).train(ones))["w"] == 7).all()
    assert (source["w"] == 1).all()


def test_an_integer_that_the_source_lacks_is_reported(tmp_path):
    def shifted(features, mode):
        shift = ipu_ops.get_variable("shift", initializer=1, trainable=False)
        return EstimatorSpec(mode, features * ipu_ops.get_variable("w", initializer=0.0) + shift)

    model = IPUEstimator(shifted, tmp_path, RunConfig(), warm_start_from={"w": 2.0})
    assert next(model.predict(ones)) == 3
    assert model.warm_start_report.initial == ["shift"]


@pytest.fixture(scope="module")
def averaging(tmp_path_factory):
    """`w` was 3 and is 6, so its average is 5."""
    return small(tmp_path_factory.mktemp("averaging"), averages=True).train(ones)


def test_load_gives_what_predict_uses(averaging):
    np.testing.assert_allclose(weights.load(averaging)["w"], next(averaging.predict(ones)))
    np.testing.assert_allclose(weights.load(averaging)["w"], 5, rtol=1e-6)
    np.testing.assert_equal(weights.load(averaging, averaged=False), {"w": np.full((2, 2), 6)})
    assert sorted(weights.load(averaging, everything=True)) == averaging.get_variable_names()


@pytest.mark.parametrize(
    ("choice", "trained", "average"),
    [(".*", 8, 8), (["w$"], 8, 8), (["w"], 9, (0.25 * 3 + 0.5 * 6 + 9) / 1.75)],
)
def test_an_average_is_continued_whole_or_starts_afresh(
    averaging, tmp_path, choice, trained, average
):
    model = small(tmp_path, WarmStartSettings(averaging, choice), averages=True)
    np.testing.assert_allclose(next(model.predict(ones)), 5, rtol=1e-6)
    model.train(ones, steps=1)
    np.testing.assert_allclose(weights.load(model, averaged=False)["w"], trained, rtol=1e-6)
    np.testing.assert_allclose(weights.load(model)["w"], average, rtol=1e-6)


def test_an_average_is_never_taken_without_its_weight(averaging, tmp_path):
    settings = WarmStartSettings(averaging, ["w/", "global_step"])
    model = small(tmp_path, settings, averages=True).train(ones, steps=1)
    np.testing.assert_allclose(weights.load(model)["w"], 3)


def test_a_dict_of_everything_continues_a_run(averaging, tmp_path):
    settings = WarmStartSettings(weights.load(averaging, everything=True), [".*"])
    continued = small(tmp_path / "a", settings, averages=True).train(ones, max_steps=3)
    unbroken = small(tmp_path / "b", averages=True).train(lambda: ones() * 2, steps=3)
    np.testing.assert_equal(*(weights.load(x, everything=True) for x in (continued, unbroken)))


def test_the_best_checkpoint_comes_out(tmp_path):
    model = small(tmp_path)
    for _ in range(2):  # The loss falls, so the first evaluation has the highest.
        model.train(ones).evaluate(ones)
    model.train(ones, hooks=[BestCheckpointHook(mode="max")])
    np.testing.assert_equal(weights.load(tmp_path / "best"), {"w": np.full((2, 2), 6)})


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([("[ab]", "c")], r"Cannot make 'c' from \{'a'.*'b'.*only the parts"),
        ({"a": ("c", "(1/2 x) -> x")}, "each of its 2 parts"),
        ([("[ab]", "c", "(1/2 x) -> x")], "each of its 2 parts"),
        ({"a": ("c", np.transpose)}, "cannot be undone"),
        ({"a": ("c", "x y -> (y x)")}, "leaves the sizes"),
        ({"c": "a"}, "match no variable"),
    ],
)
def test_a_map_that_would_lose_something_on_the_way_out_is_refused(names, message):
    with pytest.raises(ValueError, match=message):
        weights.load({"a": np.ones(6), "b": np.ones(6)}, names=names)


def test_a_flattened_image_is_reordered_when_one_size_is_given():
    torch = RNG.normal(size=(5, 2, 3, 4))
    flax = torch.transpose(2, 3, 1, 0).reshape(24, 5)
    back = weights.load({"w": flax}, names={"w": ("w", "out (c=2 pixels) -> (pixels c) out")})
    np.testing.assert_equal(back["w"], torch.reshape(5, 24))


@pytest.mark.parametrize("seed", range(30))
def test_any_layout_agrees_with_einsum_and_can_be_undone(seed):
    rng = np.random.default_rng(seed)
    old = "abcde"[: rng.integers(2, 6)]
    new, cut = "".join(rng.permutation(list(old))), rng.integers(1, len(old))
    array = rng.normal(size=rng.integers(1, 4, len(old)))
    source = array.reshape(-1, 1, *array.shape[cut:])
    expected = np.einsum(f"{old}->{new}", array)
    axes = Axes.parse(f"({' '.join(old[:cut])}) 1 {' '.join(old[cut:])} -> {' '.join(new)}")
    np.testing.assert_equal(axes.plan(source.shape, expected.shape)(source), expected)
    np.testing.assert_equal(axes.reversed().plan(expected.shape)(expected), source)


def test_a_fused_tensor_is_split_on_the_way_in_and_joined_on_the_way_out(tmp_path):
    fused = {"qkv": RNG.normal(size=(18, 4)).astype("f4")}
    names = {x: ("qkv", f"({n}/3 heads size) in -> in heads size") for n, x in enumerate("qkv", 1)}

    def model_fn(features, mode):
        parts = [ipu_ops.get_variable(name, shape=[4, 2, 3]) for name in "vqk"]
        return EstimatorSpec(mode, loss=sum(part.sum() for part in parts), train_op=features)

    settings = WarmStartSettings(fused, var_name_to_prev_var_name=names)
    model = IPUEstimator(model_fn, tmp_path, RunConfig(), warm_start_from=settings).train(data)
    np.testing.assert_equal(weights.load(model)["k"], fused["qkv"][6:12].T.reshape(4, 2, 3))
    np.testing.assert_equal(weights.load(model, names=names), fused)
