"""An unnamed layer keeps its weights when other layers come and go around it."""

import numpy as np
import optax
import pytest
from estimator_support import estimator
from hypothesis import given
from hypothesis import strategies as st

import ipu_ops
from ipu_estimator import EstimatorSpec, load_exported
from ipu_ops import Variable, VariableStore, errors, function
from ipu_ops.layers import Dense
from ipu_ops.optimizers import MomentumOptimizer, OptaxOptimizer

X = np.ones((1, 1), np.float32)
OPTIMIZERS = [lambda: MomentumOptimizer(1.0, 0.5), lambda: OptaxOptimizer(optax.sgd(1.0, 0.5))]


def script(body, optimizer=OPTIMIZERS[0]):
    """A `model_fn` from new code, as in another process. Training adds 1 to `y` and -1 to `aux`."""
    source = "def model(x, train):\n aux = 0\n " + "\n ".join(body) + "\n return y, aux"
    scope = {"__name__": "script", "Dense": Dense, "plain": (None, False, "zeros")}
    exec("def head(x):\n return Dense(1, *plain)(x)\n" + source, scope)

    def model_fn(features, mode):
        y, aux = scope["model"](features, mode == "train")
        loss = (aux - y).sum()
        return EstimatorSpec(mode, y, loss, optimizer().minimize(loss))

    return model_fn


def data():
    return [X]


def prediction(body, directory):
    return next(estimator(script(body), directory).predict(data)).item()


Y, AUX = "y = Dense(1, *plain)(x)", "if train: aux = Dense(1, *plain)(x)"
EDITED = "y = Dense(1, *plain)(x + 0)"
WIDE_AUX = "if train: aux = Dense(2, *plain)(x).mean()"
BY_MODE = ["if train:", " y = head(x)", "else:", " y = head(x)"]
CASES = {
    "first": ([AUX, Y], [AUX, Y]),
    "last": ([Y, AUX], [Y, AUX]),
    "moved": ([AUX, Y], ["", "# A note.", "z = 0", AUX, "", Y]),
    "swapped": ([Y, AUX], [AUX, Y]),
    "removed": ([AUX, Y], [Y]),
    "helper": (["if train: aux = head(x)", "y = head(x)"],) * 2,
    "one line": (["aux, y = (head(x) if train else 0), head(x)"],) * 2,
    "equal lines": (["if train:", " y = head(x)", " aux = y", "if x.size:", " y = head(x)"],) * 2,
    "a line for each mode": (BY_MODE, BY_MODE),
    "edited": ([Y], [EDITED]),
    "edited, with other shapes": ([WIDE_AUX, Y], [EDITED]),
}


@pytest.mark.parametrize(("trained", "predicting"), CASES.values(), ids=CASES)
def test_prediction_finds_the_layers_own_weights(tmp_path, trained, predicting):
    estimator(script(trained), tmp_path).train(data)
    assert prediction(predicting, tmp_path) == 1


def test_so_do_evaluation_and_exports(tmp_path):
    model = estimator(script([AUX, Y]), tmp_path).train(data)
    assert model.evaluate(data)["loss"] == -1
    assert load_exported(model.export_saved_model(tmp_path / "export", lambda: X))(X) == 1


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_optimizer_state_follows_layers_that_change_places(tmp_path, optimizer):
    for body in ([AUX, Y], [Y, AUX]):
        estimator(script(body, optimizer), tmp_path).train(data)
    assert prediction([Y], tmp_path) == 1 + 1.5


def test_a_layer_that_could_be_either_of_two_needs_a_name(tmp_path):
    estimator(script([AUX, Y]), tmp_path).train(data)
    with pytest.raises(ValueError, match=r"\['dense', 'dense_1'\].*`name`"):
        prediction([EDITED], tmp_path)
    assert prediction(["y = Dense(1, *plain, name='dense_1')(x)"], tmp_path) == 1


def test_a_layer_that_was_never_trained_takes_no_others_weights(tmp_path):
    body = [AUX, Y, "if not train: y += Dense(1, *plain)(x)"]
    estimator(script(body), tmp_path).train(data)
    with pytest.raises(errors.NotFoundError, match="dense_1/kernel"):
        prediction(body, tmp_path)


def some_of_three(first, second, third):
    a = Variable(1.0) if first else 0.0
    b = Variable(10.0) if second else 0.0
    c = Variable(100.0) if third else 0.0
    return a + b + c


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.booleans()), max_size=3))
def test_each_trace_of_a_function_finds_the_same_variables(choices):
    with VariableStore():
        compiled = function(some_of_three)
        for flags in [(True, True, True), *choices]:
            assert compiled(*flags) == np.dot(flags, [1, 10, 100])
        assert len(ipu_ops.trainable_variables()) == 3


def test_a_later_trace_cannot_put_a_new_variable_before_a_known_one():
    compiled = function(some_of_three)
    assert compiled(False, True, False) == 10
    assert compiled(False, True, True) == 110
    with pytest.raises(ValueError, match="Give each a `name`"):
        compiled(True, True, False)
