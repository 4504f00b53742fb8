"""An assignment to a variable, a layer or an optimizer takes effect or raises."""

import numpy as np
import pytest

from ipu_ops import Variable, function, layers, optimizers


def test_an_in_place_operator_on_a_variable_is_refused():
    weight = Variable(1.0, name="w")
    with pytest.raises(TypeError, match=r"'w'.*assign_sub"):
        weight -= 1


def test_a_new_dropout_rate_counts():
    dropout = layers.Dropout(0.5)
    apply = function(lambda x: dropout(x, training=True))
    assert set(apply(np.ones(100)).tolist()) == {0, 2}
    dropout.rate = 0.75
    assert set(apply(np.ones(100)).tolist()) == {0, 4}
    dropout.rate = 2
    with pytest.raises(ValueError, match="rate"):
        apply(np.ones(100))


def test_a_new_batch_norm_momentum_counts():
    norm = layers.BatchNormalization(momentum=0.5)
    apply = function(lambda x: norm(x, training=True))
    apply(np.full((2, 1), 8.0))
    norm.momentum = 0.75
    apply(np.full((2, 1), 8.0))
    assert norm.variables[2].numpy() == 5


def test_a_new_sgd_momentum_counts():
    weight, optimizer = Variable(0.0), optimizers.SGD(1.0, momentum=0.5)
    step = function(lambda: optimizer.minimize(weight * 1))
    step()
    optimizer.momentum = 0.25
    step()
    assert weight.numpy() == -2.25


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: layers.Dense(1), "activation"),
        (lambda: layers.Dense(1), "dtype"),
        (lambda: layers.LSTM(1), "return_sequences"),
        (lambda: optimizers.AdamOptimizer(), "beta1"),
        (lambda: optimizers.MomentumOptimizer(0.1, 0.9), "momentum"),
    ],
)
def test_a_fixed_setting_is_refused(make, name):
    with pytest.raises(AttributeError, match=f"`{name}` is fixed"):
        setattr(make(), name, None)


def test_a_subclass_may_keep_its_arguments():
    class Head(layers.Dense):
        def __init__(self, units):
            super().__init__(units)
            self.units = units

    assert Head(3).units == 3
