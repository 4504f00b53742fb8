"""A model that looks strings up trains, predicts and exports as one that is fed their ids."""

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from estimator_support import estimator
from support import ipu_options

import ipu_ops
from ipu_estimator import (
    EstimatorSpec,
    IPUEstimator,
    IPUPipelineEstimator,
    IPUPipelineEstimatorSpec,
    IPURunConfig,
    RunConfig,
    WarmStartSettings,
    load_exported,
)
from ipu_ops import Dataset, HashLookup, VocabularyLookup, errors, layers

pytestmark = pytest.mark.filterwarnings("ignore:.*(bare StableHLO|freshly initialised)")
SITES, USERS = VocabularyLookup(["news", "café", ""], num_oov_buckets=2), HashLookup(11)
COLUMNS = {
    "site": np.array(["café", "news", None, "other", "news", "", "shop"], object),
    "user": np.array([f"{i:03}" for i in range(7)]),
    "x": np.linspace(1, 2, 7, dtype="f4"),
}
IDS = COLUMNS | {"site": SITES(COLUMNS["site"]), "user": USERS(COLUMNS["user"])}


def batches(columns):
    return lambda: Dataset.from_tensor_slices(columns).batch(2)


def model_of(sites=SITES, users=USERS):
    def model_fn(features, mode):
        y = layers.Embedding(getattr(sites, "size", 5), 1)(sites(features["site"]))
        y = (y + layers.Embedding(11, 1)(users(features["user"])))[:, 0] * features["x"]
        loss = ((y - 1) ** 2).mean()
        optimizer = ipu_ops.optimizers.CrossReplicaOptimizer(optax.sgd(0.5))
        return EstimatorSpec(mode, y, loss, optimizer.minimize(loss))

    return model_fn


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    model = estimator(model_of(), tmp_path_factory.mktemp("model"), replicas=2, devices=2)
    return model.train(batches(COLUMNS))


def test_strings_train_as_their_ids_and_the_export_takes_them(trained, tmp_path):
    by_ids = estimator(model_of(lambda x: x, lambda x: x), tmp_path, replicas=2)
    expected = list(by_ids.train(batches(IDS)).predict(batches(IDS)))
    np.testing.assert_allclose(list(trained.predict(batches(COLUMNS))), expected, 1e-5)

    sample = {"site": ["a"], "user": jax.ShapeDtypeStruct((1,), str), "x": [1.0]}
    run = load_exported(trained.export_saved_model(tmp_path / "exports", lambda: sample))
    assert repr(run).startswith("<export (site: string[batch], user: string[batch], x: float32")
    for columns in (COLUMNS, pd.DataFrame(COLUMNS)):
        np.testing.assert_allclose(run(columns), expected, 1e-5)
    with pytest.raises(TypeError, match=r"'site' must be string\[batch\].*0\.5"):
        run(site=[0.5], user=["a"], x=[1])


def test_a_table_declares_an_exports_inputs(trained, tmp_path):
    run = load_exported(trained.export_saved_model(tmp_path, lambda: pd.DataFrame(COLUMNS)[:1]))
    assert list(map(str, run.inputs.values())) == ["string[batch]"] * 2 + ["float32[batch]"]


def test_a_checkpoint_refuses_another_vocabulary(trained, tmp_path):
    model_fn = model_of(VocabularyLookup(["café", "news", ""], num_oov_buckets=2))
    changed = estimator(model_fn, trained.model_dir)
    for call in (changed.train, changed.evaluate):
        with pytest.raises(errors.FailedPreconditionError, match="another vocabulary"):
            call(batches(COLUMNS))
    with pytest.raises(errors.FailedPreconditionError, match="another vocabulary"):
        changed.export_saved_model(tmp_path, lambda: COLUMNS)
    warm = IPUEstimator(model_fn, tmp_path, RunConfig(), warm_start_from=trained.model_dir)
    with pytest.raises(errors.FailedPreconditionError, match="var_name_to_vocab_info"):
        warm.train(batches(COLUMNS), steps=1)


def test_a_warm_start_moves_rows_to_a_new_vocabulary(trained, tmp_path):
    grown = VocabularyLookup(["shop", "", "café", "news"], num_oov_buckets=2)
    moves = {"embedding/embeddings": (SITES, grown)}
    settings = WarmStartSettings(trained.model_dir, var_name_to_vocab_info=moves)
    warm = IPUEstimator(model_of(grown), tmp_path, RunConfig(), warm_start_from=settings)
    before, after = (list(model.predict(batches(COLUMNS))) for model in (trained, warm))
    np.testing.assert_allclose(after, before, 1e-6)


def test_a_batch_whose_strings_interact_is_never_cut(tmp_path):
    def model_fn(features, mode):
        ids = VocabularyLookup(["a", "b"])(features)
        y = ids - ids.sum() / len(features)
        return EstimatorSpec(mode, y, y.sum(), ipu_ops.get_variable("w", [], "f4").assign(0.0))

    model = estimator(model_fn, tmp_path).train(lambda: [["a", "b"]])
    with pytest.warns(UserWarning, match="takes no other size"):
        model.export_saved_model(tmp_path, lambda: ["a", "b"])


def test_strings_pass_from_stage_to_stage(tmp_path):
    def model_fn(mode):
        stages = [lambda site, user, x: (site, USERS(user)), lambda site, ids: ids + SITES(site)]
        return IPUPipelineEstimatorSpec(mode, stages, gradient_accumulation_count=4)

    options = ipu_options(2, 2)
    config = RunConfig(IPURunConfig(4, options, num_shards=2))
    results = list(IPUPipelineEstimator(model_fn, tmp_path, config).predict(batches(COLUMNS)))
    assert results == list(IDS["site"] + IDS["user"])


def test_strings_are_no_predictions(tmp_path):
    model = estimator(lambda features, mode: EstimatorSpec(mode, features), tmp_path)
    with pytest.raises(ValueError, match="`predictions` cannot hold strings"):
        next(model.predict(batches(COLUMNS)))
