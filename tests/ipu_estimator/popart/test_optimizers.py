"""Each optimizer against its formula, in plain NumPy and double precision."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compilations import compilations
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm
from numpy.testing import assert_allclose

import ipu_ops
from ipu_estimator import popart
from ipu_estimator.popart import SGD, Adam, AdamMode, Adaptive, AdaptiveMode, ClipNormSettings
from ipu_estimator.popart.optimizers.updater import Updater

W = np.array([[1.0, -2.0, 0.5], [0.25, 3.0, -1.0]])
GRADS = np.random.default_rng(0).normal(size=(3, *W.shape))
COMBINED, SEPARATE = popart.SGDAccumulatorAndMomentum
DECAY, L2 = popart.WeightDecayMode
KEYS = {
    "lr": "defaultLearningRate",
    "wd": "defaultWeightDecay",
    "mm": "defaultMomentum",
    "dm": "defaultDampening",
    "vs": "defaultVelocityScaling",
    "b1": "defaultBeta1",
    "b2": "defaultBeta2",
    "eps": "defaultEps",
    "mwn": "defaultMaxWeightNorm",
    "a": "defaultAlpha",
    "ls": "lossScaling",
    "nesterov": "nesterov",
}


def values(is_const=True, **numbers):
    return {KEYS[name]: (number, is_const) for name, number in numbers.items()}


def sgd(w=W, lr=0.1, wd=0, mm=0, dm=0, vs=1, nesterov=False):
    v = 0
    for g in GRADS:
        v = mm * v + vs * (1 - dm) * (g + wd * w)
        w = w - (lr * (g + wd * w + mm * v / vs) if nesterov else lr / vs * v)
    return w


def adam(mode="Adam", decay=DECAY, w=W, lr=0.1, wd=0, b1=0.9, b2=0.999, eps=1e-6, mwn=10):
    m = v = 0
    for t, g in enumerate(GRADS, 1):
        g = g + wd * w * (decay is L2)
        c1, c2 = (1, 1) if "NoBias" in mode else (1 - b1**t, 1 - b2**t)
        m = b1 * m + (1 - b1) * g
        v = np.maximum(b2 * v, abs(g)) if mode == "AdaMax" else b2 * v + (1 - b2) * g**2
        x = m / c1 / ((v if mode == "AdaMax" else np.sqrt(v / c2)) + eps)
        x = x + wd * w * (decay is DECAY)
        is_lamb = "Lamb" in mode and norm(w) and norm(x) and mwn
        w = w - lr * (min(norm(w), mwn) / norm(x) if is_lamb else 1) * x
    return w


def adaptive(mode="RMSProp", decay=DECAY, tf=False, lr=0.01, wd=0, a=0.99, mm=0, eps=1e-6):
    w, v1, v2, v3 = W, float(tf), 0, 0
    for g in GRADS:
        g = g + wd * w * (decay is L2)
        v1 = v1 + g**2 if mode == "AdaGrad" else a * v1 + (1 - a) * g**2
        if mode == "AdaDelta":
            x = g * np.sqrt(v2 + eps) / np.sqrt(v1 + eps)
            v2 = a * v2 + (1 - a) * x**2
        else:
            v2 = a * v2 + (1 - a) * g if mode == "CenteredRMSProp" else 0
            x = g / (np.sqrt(v1 - v2**2 + eps) if tf else np.sqrt(v1 - v2**2) + eps)
        inner, outer = (lr, 1) if tf and mm else (1, lr)
        v3 = mm * v3 + inner * x
        w = w - outer * (v3 + wd * w * (decay is DECAY))
    return w


class Trainer:
    """Weights in a store of their own, with one compiled update."""

    def __init__(self, optimizer, dtype=np.float32, divisor=1, **weights):
        with ipu_ops.VariableStore() as self.store:
            self.weights = {
                name: ipu_ops.Variable(np.asarray(value, dtype), name=name)
                for name, value in (weights or {"w": W}).items()
            }
            self.updater = Updater(optimizer, self.weights, divisor=divisor)
        self._update = ipu_ops.function(self.update)

    def update(self, *grads):
        self.updater.apply_gradients(zip(grads, self.weights.values(), strict=True))

    def step(self, *grads):
        with self.store:
            self._update(*(np.asarray(grad, np.float32) for grad in grads))
        return [weight.numpy() for weight in self.weights.values()]

    def train(self, scale=1):
        return [self.step(grad * scale) for grad in GRADS][-1][0]


def assert_close(actual, expected):
    assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


@pytest.mark.parametrize(("kind", "formula"), [(SGD, sgd), (Adam, adam), (Adaptive, adaptive)])
def test_defaults(kind, formula):
    assert_close(Trainer(kind()).train(), formula())


@pytest.mark.parametrize("is_const", [True, False])
def test_the_updater_scales_the_loss_and_keeps_slots_like_any_optimizer(is_const):
    trainer = Trainer(SGD(values(is_const, lr=0.5, mm=0.5, ls=8), [], SEPARATE), w=1.0)
    updater, w = trainer.updater, trainer.weights["w"]

    def step(x):
        pairs = updater.compute_gradients(w * x)
        updater.apply_gradients(pairs)
        return pairs[0][0]

    with trainer.store:
        assert ipu_ops.compile(step, [3.0]) == [24]
    assert float(w) == -0.5
    assert updater.variables() == [updater.get_slot(w, "Accl1___")] == [updater.state["Accl1___w"]]


@pytest.mark.parametrize("storage", [COMBINED, SEPARATE])
@pytest.mark.parametrize(("mm", "nesterov"), [(0, False), (0, True), (0.8, False), (0.8, True)])
def test_constant_sgd(storage, mm, nesterov):
    numbers = {"lr": 0.2, "wd": 0.1, "mm": mm, "dm": 0.3, "vs": 4, "nesterov": nesterov}
    trainer = Trainer(SGD(values(ls=8, **numbers), [], storage), divisor=3)
    assert_close(trainer.train(scale=24), sgd(**numbers))
    assert list(trainer.updater.state) == ["Accl___w" if storage is COMBINED else "Accl1___w"] * (
        mm > 0
    )


@pytest.mark.parametrize("decay", [DECAY, L2])
@pytest.mark.parametrize("mode", AdamMode)
def test_adam(mode, decay):
    numbers = {"lr": 0.05, "wd": 0.1, "b1": 0.8, "b2": 0.9, "eps": 0.01, "mwn": 3.7}
    trainer = Trainer(Adam(values(decay is L2, ls=4, **numbers), mode, decay))
    assert_close(trainer.train(scale=4), adam(mode.name, decay, **numbers))
    assert list(trainer.updater.state) == ["Accl1___w", "Accl2___w", "Step___w"]
    assert trainer.updater.state["Step___w"].numpy() == np.float32(3)


@pytest.mark.parametrize(("w", "mwn"), [(0 * W, 10), (W, 0)])
def test_lamb_ignores_a_norm_of_zero(w, mwn):
    trainer = Trainer(Adam(values(mwn=mwn), AdamMode.Lamb), w=w)
    assert_close(trainer.train(), adam("Lamb", w=w, mwn=mwn))


@pytest.mark.parametrize(("decay", "mm"), [(DECAY, 0), (DECAY, 0.7), (L2, 0.7)])
@pytest.mark.parametrize(
    ("mode", "tf"),
    [(mode, False) for mode in AdaptiveMode.__members__]
    + [("RMSProp", True), ("CenteredRMSProp", True)],
)
def test_adaptive(mode, tf, decay, mm):
    numbers = {"lr": 0.05, "wd": 0.1, "a": 0.8, "mm": mm, "eps": 0.01}
    optimizer = Adaptive(
        values(decay is DECAY, **numbers), AdaptiveMode[mode], decay, rmsprop_tf_variant=tf
    )
    assert_close(Trainer(optimizer).train(), adaptive(mode, decay, tf, **numbers))


@pytest.mark.parametrize("storage", [COMBINED, SEPARATE])
def test_any_replacement_runs_without_compiling(storage):
    start = values(False, lr=1, wd=0, mm=0, dm=0, vs=1, nesterov=0, ls=1)
    trainer = Trainer(SGD(start, [], storage))
    trainer.train()
    unit, scale = st.floats(0, 1, width=16), st.floats(0.25, 64, width=16)
    hyper = {"lr": unit, "wd": unit, "mm": unit, "dm": unit, "vs": scale, "nesterov": st.booleans()}

    @given(st.fixed_dictionaries(hyper), scale)
    def check(numbers, ls):
        with compilations() as compiled:
            trainer.updater.load(SGD(values(False, ls=ls, **numbers), [], storage))
            trainer.weights["w"].assign(-W)
            for name, value in trainer.updater.initial_state({"w": -W}).items():
                trainer.updater.state[name].assign(value)
            trained = trainer.train(scale=ls)
        assert_close(trained, sgd(-W, **numbers))
        assert compiled == []

    check()


@pytest.mark.parametrize(("storage", "expected"), [(COMBINED, -2.5), (SEPARATE, -2)])
def test_combined_momentum_changes_one_step_late(storage, expected):
    trainer = Trainer(SGD(values(False, lr=1, mm=0.5), [], storage), w=0)
    trainer.step(1)
    trainer.updater.load(SGD(values(False, lr=1, mm=0), [], storage))
    assert trainer.step(1) == [expected]


def test_specific_values_and_omitted_constants():
    def optimizer(lr, **specific):
        made = SGD(values(False, lr=lr))
        made.insertSpecific("b", specific)
        return made

    first = optimizer(1, weightDecay=(0.5, True))
    trainer = Trainer(first, a=8, b=8)
    first.insertSpecific("b", {"weightDecay": (9, True)})  # Too late: it has been copied.
    assert trainer.step(1, 1) == [7, 3]
    trainer.updater.load(optimizer(2))
    assert trainer.step(1, 1) == [5, -2]
    trainer.updater.load(optimizer(2, learningRate=(0, False)))
    assert trainer.step(1, 1) == [3, -2]


def test_clipping_is_joint_and_comes_between_unscaling_and_decay():
    groups = [ClipNormSettings(["a", "b"], 1), ClipNormSettings.clipWeights(["c"], 10)]
    trainer = Trainer(popart.ConstSGD(1, 0.5, 2, groups), a=2, b=2, c=2, d=2)
    assert_close(trainer.step(6, 8, 6, 100), [0.4, 0.2, -2, -49])
    trainer = Trainer(popart.ConstSGD(1, 0, 1, [ClipNormSettings.clipAllWeights(1)]), a=0, b=0)
    assert trainer.step(0, 0) == [0, 0]
    assert_close(trainer.step(3, 4), [-0.6, -0.8])


def test_half_precision_weights_and_state():
    half = popart.DataType.FLOAT16
    optimizer = Adam(
        values(ls=2**14, eps=1e-9),
        accum_type=popart.DataType.FLOAT,
        accl2_type=half,
        scaled_optimizer_state=True,
    )
    trainer = Trainer(optimizer, np.float16)
    trained = trainer.train(scale=2)  # Unscaled, these gradients' squares are 0 in float16.
    assert_allclose(trained, adam(), atol=5e-3)
    assert trained.dtype == np.float16
    assert [v.dtype for v in trainer.updater.state.values()] == ["float32", "float16", "float32"]
    assert trainer.updater.accumulator_dtype(trainer.weights["w"]) == np.float32
    assert Trainer(SGD(), np.float16).updater.accumulator_dtype(trainer.weights["w"]) == np.float32


def test_double_precision_weights_keep_it():
    with jax.enable_x64(True):
        trainer = Trainer(SGD(values(False, lr=0.1, mm=0.9, wd=0.1)), np.float64)
        with trainer.store:
            update = ipu_ops.function(trainer.update)
            for grad in GRADS:
                update(grad)
        assert_allclose(trainer.weights["w"].numpy(), sgd(mm=0.9, wd=0.1), rtol=1e-13)


@pytest.mark.parametrize("is_const", [True, False])
def test_single_precision_work_never_widens(is_const, monkeypatch):
    assigned = set()
    monkeypatch.setattr(ipu_ops.Variable, "assign", lambda _, value: assigned.add(value.dtype.name))
    clipping = [ClipNormSettings.clipAllWeights(1)]
    for optimizer in [
        SGD(values(is_const, mm=0.5, wd=0.1, nesterov=True), clipping),
        Adam(values(is_const, b1=0.5, mwn=2, ls=2), AdamMode.Lamb),
        Adaptive(values(is_const, mm=0.5, a=0.5), AdaptiveMode.CenteredRMSProp),
    ]:
        with jax.enable_x64(True):
            Trainer(optimizer).step(W)
        assert assigned == {"float32"}


def test_tensors_and_velocity():
    optimizer = SGD(values(False, lr=0.5, dm=0.5, wd=0.25, ls=4))
    optimizer.insertSpecific("b", {"learningRate": (1, True), "momentum": (0.5, True)})
    trainer = Trainer(optimizer, divisor=2, a=2, b=2)
    updater = trainer.updater

    def read():
        tensors = {name: tensor() for name, tensor in updater.tensors().items()}
        return tensors, [updater.velocity(id, jnp.float32(16)) for id in "ab"]

    with trainer.store:
        tensors, velocities = ipu_ops.function(read)()
    assert tensors["scaledLearningRate0___default___FLOAT"] == 0.5 * 0.5 / 8
    assert tensors["weightDecayScaleFactor0___default___FLOAT"] == 1 - 0.5 * 0.5 * 0.25
    assert tensors[popart.reservedSpecificLearningRatePrefix() + "b"] == 1
    assert tensors["lossScaling_FLOAT"] == 4
    assert velocities == [16, 0.5 * (16 / 8 + 0.25 * 2)]
    assert Trainer(Adam()).updater.velocity("w", 1.0) is None


def specific(id, **given):
    optimizer = SGD()
    optimizer.insertSpecific(id, given)
    return optimizer


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (SGD(), Adam(), "class would change from SGD to Adam"),
        (Adam(), Adam(mode=AdamMode.Lamb), "mode would change"),
        (SGD(), SGD(accl1Type="DOUBLE"), "accl1_type would change"),
        (SGD(), SGD({}, [ClipNormSettings.clipAllWeights(1)]), "clip_norm_settings"),
        (SGD(), specific("w"), "insertSpecific"),
        (specific("w"), specific("w", momentum=1), "momentum of 'w'"),
        (popart.ConstSGD(0.5), SGD(values(False, lr=1)), "learningRate .* from 0.5 to 1.0"),
    ],
)
def test_bad_replacements(old, new, message):
    with pytest.raises(popart.popart_exception, match=message):
        Trainer(old).updater.load(new)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SGD({"learningRate": (1, True)}), "'learningRate'.*'defaultLearningRate'"),
        (lambda: specific("w", lossScaling=(1, True)), "'lossScaling'.*'learningRate'"),
        (lambda: SGD(values(mm=-1)), "defaultMomentum.*-1"),
        (lambda: SGD(values(lr=np.nan)), "defaultLearningRate.*nan"),
        (lambda: popart.ConstSGD(0), "defaultLearningRate is a constant 0"),
        (lambda: SGD(values(False, ls=0)), "lossScaling must be positive, got 0"),
        (lambda: SGD(values(vs=0)), "defaultVelocityScaling must be positive"),
        (lambda: Adam(values(eps=0)), "defaultEps must be positive"),
        (lambda: Adam(accl1_type=popart.DataType.INT32), "accl1_type must be a float"),
        (lambda: Adaptive(mode=AdaptiveMode.AdaGrad, rmsprop_tf_variant=True), "got AdaGrad"),
        (lambda: ClipNormSettings(["w"], -1), "maxNorm.*-1"),
        (lambda: Trainer(specific("x")), r"\['x'\].*\['w'\]"),
        (lambda: Trainer(SGD({}, [ClipNormSettings(["x"], 1)])), r"\['x'\].*\['w'\]"),
        (lambda: Trainer(SGD({}, [ClipNormSettings(["w"], 1)] * 2)), "several groups"),
    ],
)
def test_bad_values(make, message):
    with pytest.raises(popart.popart_exception, match=message):
        make()


def test_values_as_users_write_them():
    for pair in [
        (np.float32(0.5), np.False_),
        [np.array(0.5), 0],
        popart.OptimizerValue(0.5, False),
    ]:
        rate = SGD({"defaultLearningRate": pair}).learningRates().getDefault()
        assert (rate.val(), rate.isConst()) == (0.5, False)
    with pytest.raises(TypeError, match=r"\(number, isConst\) pair"):
        SGD({"defaultLearningRate": ("fast", True)})
    with pytest.raises(TypeError, match="takes a dict"):
        SGD(0.1)
