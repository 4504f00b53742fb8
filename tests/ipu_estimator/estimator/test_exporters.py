"""The exporters write the same exports whether or not training is killed and restarted."""

import json
import math
import shutil
import uuid

import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import Crash, estimator, numbers

import ipu_ops
from ipu_estimator import (
    BestExporter,
    EstimatorSpec,
    EvalSpec,
    Exporter,
    FinalExporter,
    LatestExporter,
    TrainSpec,
    load_exported,
    train_and_evaluate,
)
from ipu_ops.export import exports_in

LOSSES = [9, math.nan, 3, 4, 1, 2]  # By step.


def scripted(features, mode):
    done = ipu_ops.get_variable("done", initializer=0, trainable=False)
    loss = jnp.array(LOSSES)[done] if mode == "eval" else features.mean()
    return EstimatorSpec(mode, features + done, loss=loss, train_op=done.assign_add(1))


def receiver():
    return np.zeros(1)


class CrashesOnce(Exporter):
    """Stands for a kill between two exporters."""

    def __init__(self, step):
        self.step = step

    @property
    def name(self):
        return f"crash_{id(self)}"

    def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
        if eval_result["global_step"] == self.step:
            self.step = None
            raise Crash


def run(folder, exporters, max_steps=5, name="val"):
    model = estimator(scripted, folder, save_checkpoints_steps=1, keep_checkpoint_max=1)
    evaluation = EvalSpec(numbers(1), name=name, exporters=exporters, throttle_secs=0)
    return train_and_evaluate(model, TrainSpec(numbers(9), max_steps), evaluation)[1]


def steps_in(folder):
    """The step of the weights in each export, which its record must agree with."""
    exports = exports_in(folder)
    records = [json.loads((x / "assets.extra/eval_result.json").read_bytes()) for x in exports]
    steps = [load_exported(str(x))([0]).item() for x in exports]
    assert [record["global_step"] for record in records] == steps
    return steps


def test_kills_around_the_exporters_neither_lose_nor_repeat_an_export(tmp_path):
    before, after = [CrashesOnce(4)], [CrashesOnce(2), CrashesOnce(5)]

    def restart():
        best, final = BestExporter("best", receiver), FinalExporter("final", receiver)
        latest = LatestExporter("latest", receiver, exports_to_keep=2)
        return run(tmp_path, [*before, best, latest, final, *after])[1:4]

    for _ in range(3):
        with pytest.raises(Crash):
            restart()
    base = tmp_path / "export"
    newest = [None, *(str(exports_in(base / name)[-1]) for name in ("latest", "final"))]
    assert restart() == restart() == newest
    found = {folder.name: steps_in(folder) for folder in base.iterdir()}
    assert found == {"best": [1, 2, 4], "latest": [4, 5], "final": [5]}


def test_a_comparison_of_your_own_at_a_url():
    def is_higher(best_eval_result, current_eval_result):
        return current_eval_result["loss"] > best_eval_result["loss"]

    url = f"memory://{uuid.uuid4().hex}/model"
    for steps in (3, 4):
        run(url, BestExporter("worst", receiver, compare_fn=is_higher, exports_to_keep=1), steps)
    assert steps_in(f"{url}/export/worst") == [3]


def test_an_export_without_a_record_is_judged_by_the_events_or_not_at_all(tmp_path):
    (path,) = run(tmp_path, BestExporter("best", receiver), 2, name=None)
    shutil.rmtree(f"{path}/assets.extra")
    assert run(tmp_path, BestExporter("best", receiver), 3, name=None) == [None]
    assert run(tmp_path, BestExporter("best", receiver, None), 3, name=None) != [None]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: LatestExporter("x", receiver, exports_to_keep=0), "exports_to_keep"),
        (lambda: LatestExporter("x", receiver, {"eval_result.json": "y"}), "Rename yours"),
        (lambda: FinalExporter("x", receiver()), "must be a function"),
        (lambda: BestExporter("x", receiver, compare_fn=lambda a, b: a), "best_eval_result"),
    ],
)
def test_wrong_arguments_are_refused_at_once(make, message):
    with pytest.raises(ValueError, match=message):
        make()
