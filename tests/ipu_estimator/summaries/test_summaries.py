import io

import jax.numpy as jnp
import numpy as np
import pytest
from estimator_support import estimator, events, numbers, scalars, summing, unsaved
from PIL import Image

import ipu_ops
from ipu_estimator import hooks, summary


def summarizing(record=lambda x: summary.scalar("x", jnp.mean(x))):
    def model_fn(features, mode):
        record(features)
        return summing(features, mode)

    return model_fn


@pytest.mark.parametrize(
    ("loop", "loss_steps"), [(1, [0, 3, 6, 9]), (2, [0, 4, 8]), (5, [0, 5]), (50, [0])]
)
def test_summaries_fall_on_the_same_steps_for_any_loop_length(tmp_path, loop, loss_steps):
    unsaved(summarizing(), tmp_path, loop, save_summary_steps=3).train(numbers(10))
    assert scalars(tmp_path, "x") == [(step, step) for step in (0, 3, 6, 9)]
    means = [(step, np.mean(range(10)[step : step + loop])) for step in loss_steps]
    assert scalars(tmp_path, "loss") == means


def test_each_call_starts_the_schedule_again_in_the_same_file(tmp_path):
    model = estimator(summarizing(), tmp_path, loop=2, save_summary_steps=4)
    model.train(numbers(5, 2)).train(numbers(9, 2))
    assert scalars(tmp_path, "x") == [(0, 0.5), (3, 0.5), (7, 8)]
    assert [step for step, _ in scalars(tmp_path, "loss")] == [0, 3, 7]
    assert len(list(tmp_path.glob("*tfevents*"))) == 1


def test_each_kind_combines_the_replicas(tmp_path, devices):
    def record(x):
        summary.scalar("layer 1/é", x)
        summary.histogram("histogram", jnp.concatenate([x, -x]))
        summary.image("image", jnp.full((5, 2, 3, 1), x[0], int), max_outputs=1)

    unsaved(summarizing(record), tmp_path, 3, 4, devices, save_summary_steps=2).train(numbers(16))
    assert scalars(tmp_path, "layer 1/é") == [(0, 1.5), (2, 9.5)]
    histograms = [(e.step, e.histogram_value) for e in events(tmp_path).Histograms("histogram")]
    assert [(step, h.num, h.min, h.max) for step, h in histograms] == [
        (0, 8, -3, 3),
        (2, 8, -11, 11),
    ]
    images = {e.step: e.encoded_image_string for e in events(tmp_path).Images("image")}
    assert list(images) == [0, 2]
    assert np.asarray(Image.open(io.BytesIO(images[2])).convert("L")).tolist() == [[8] * 3] * 2


def test_a_summary_in_a_branch_counts_the_replicas_that_take_it(tmp_path, devices):
    def record(x):
        ipu_ops.cond(x[0] > 5, lambda: summary.scalar("x", x), lambda: None)

    unsaved(summarizing(record), tmp_path, 3, 4, devices, save_summary_steps=1).train(numbers(12))
    assert scalars(tmp_path, "x") == [(1, 6.5), (2, 9.5)]


@pytest.mark.parametrize("period", [0, None])
def test_summaries_can_be_disabled(tmp_path, period):
    unsaved(summarizing(), tmp_path, save_summary_steps=period).train(numbers(3))
    assert list(tmp_path.iterdir()) == []


def test_inference_ignores_summaries(tmp_path):
    model = estimator(summarizing(), tmp_path).train(numbers(1))
    model.evaluate(numbers(2))
    assert list(model.predict(numbers(2))) == [0, 1]
    assert sorted(events(tmp_path / "eval").Tags()["scalars"]) == ["loss", "mean"]
    assert scalars(tmp_path, "x") == [(0, 0)]


def test_saver_hooks_keep_their_own_schedules(tmp_path):
    savers = [
        hooks.SummarySaverHook(save_steps=3, output_dir=tmp_path / "steps"),
        hooks.SummarySaverHook(save_secs=1e6, output_dir=tmp_path / "clock"),
    ]
    unsaved(summarizing(), tmp_path, loop=2, save_summary_steps=4).train(numbers(9), savers)
    steps = [[step for step, _ in scalars(tmp_path / d, "x")] for d in ("", "steps", "clock")]
    assert steps == [[0, 4, 8], [0, 3, 6], [0]]


def test_speed_is_written_from_the_second_firing(tmp_path):
    unsaved(summing, tmp_path, loop=2, log_step_count_steps=4).train(numbers(10))
    steps, rates = zip(*scalars(tmp_path, "global_step/sec"), strict=True)
    assert steps == (6, 10)
    assert min(rates) > 0


@pytest.mark.parametrize(
    ("record", "error", "message"),
    [
        (lambda x: summary.scalar("x", x), ValueError, r"'x' needs one number.*\(2,\)"),
        (lambda x: summary.image("x", x), ValueError, r"'x' needs shape.*\(2,\)"),
        (lambda x: summary.image("x", x[None], max_outputs=0), ValueError, "`max_outputs`"),
        (lambda x: summary.histogram(x, x), TypeError, "name first"),
    ],
)
def test_bad_summaries(tmp_path, record, error, message):
    with pytest.raises(error, match=message):
        unsaved(summarizing(record), tmp_path).train(numbers(2, 2))


def test_a_summary_needs_an_estimator():
    with pytest.raises(RuntimeError, match="`model_fn` or a `host_call`"):
        summary.scalar("x", 1)
