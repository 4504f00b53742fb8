"""Slips, which must not pass in silence."""

import pytest
from estimator_support import numbers, unsaved

import ipu_ops
from ipu_estimator import EstimatorSpec


@pytest.mark.parametrize("forgotten", [lambda opt: opt, lambda opt: opt.minimize])
def test_an_update_that_is_never_called_is_refused(forgotten):
    with pytest.raises(TypeError, match=r"optimizer\.minimize\(loss\)"):
        EstimatorSpec("train", loss=1.0, train_op=forgotten(ipu_ops.optimizers.SGD()))


def test_a_weight_made_outside_the_model_gets_a_warning(tmp_path):
    outside = ipu_ops.Variable(1.0, name="outside")

    def model_fn(features, mode):
        loss = (outside * features).sum()
        return EstimatorSpec(mode, loss=loss, train_op=loss)

    with pytest.warns(UserWarning, match="'outside'.*neither trained nor saved"):
        unsaved(model_fn, tmp_path).train(numbers(2))


def test_a_queue_in_the_place_of_inputs_is_named():
    with pytest.raises(TypeError, match="infeed_queue="):
        ipu_ops.repeat(2, lambda x: None, ipu_ops.IPUInfeedQueue([1.0, 2.0]))
