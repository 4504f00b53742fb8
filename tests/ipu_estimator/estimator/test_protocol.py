"""The engine runs a model that has no spec, and whose hooks fetch values by name."""

import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Fetch, numbers

import ipu_ops
from ipu_estimator import IPUEstimator, IPURunConfig, RunConfig, load_exported, metrics
from ipu_estimator.estimator.engine.protocol import StepResult
from ipu_estimator.estimator.model_fn import JaxModel


class NamedModel(JaxModel):
    """Adds its input to `total`. It keeps only the handling of `input_fn` from its base."""

    def step(self, element, mode, context, hooks):
        total = ipu_ops.get_variable("total", initializer=0.0, trainable=False)
        if mode == "infer":
            return StepResult(predictions=element + total)
        total.assign_add(jnp.sum(element))
        fetches = {"double:0": 2 * element}
        return StepResult(
            loss=jnp.mean(element),
            metrics={"mean": metrics.mean(element)} if mode == "eval" else {},
            fetches=fetches,
            fetch_name=lambda item: item if item in fetches else None,
        )

    def serve(self, features, context):
        return self.step(features, "infer", context, ()).predictions


class NamedEstimator(IPUEstimator):
    _model_type = NamedModel


@pytest.fixture
def model(tmp_path):
    return NamedEstimator(lambda features: None, tmp_path, RunConfig(IPURunConfig(2)))


def test_hooks_fetch_by_name_from_batches_of_every_shape(model):
    hook = Fetch(["double:0", "not a name"])
    model.train(numbers(5, batch=2), [hook])
    assert [(value.tolist(), other) for value, other in hook.results] == [
        ([4, 6], "not a name"),
        ([8], "not a name"),
    ]


def test_the_engine_evaluates_predicts_and_exports(model, tmp_path):
    model.train(numbers(4))
    assert model.evaluate(numbers(3, batch=2)) == {"mean": 1, "loss": 1, "global_step": 4}
    assert list(model.predict(numbers(2))) == [6, 7]
    path = model.export_saved_model(tmp_path / "export", lambda: np.zeros(1, "f4"))
    assert load_exported(path)(np.ones(2, "f4")).tolist() == [7, 7]
