"""Estimates: against XLA's own figures, and how they answer to a change."""

import itertools
import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax
from paths import FIXTURES, ROOT
from support import ipu_options

import ipu_ops
from ipu_ops import PipelineSchedule, SelectionOrder, errors, optimizers
from ipu_ops.profiling.machine import Machine
from ipu_ops.profiling.page import as_html
from ipu_ops.profiling.report import as_text, make_report, read_report, write_report

sys.path.append(str(ROOT / "examples"))

import check_estimates

from ipu_ops.program.program import Program


def report_of(fn, *arguments, machine=None):
    with ipu_ops.VariableStore():
        program = Program(lambda *x: ([], fn(*x)), arguments, owner=fn)
        return json.loads(json.dumps(make_report(program, "test", machine)))


def layer(name, width, repeats=1):
    def stage(x):
        for i in range(repeats):
            x = jnp.tanh(x @ ipu_ops.get_variable(f"{name}/{i}", [x.shape[-1], width], x.dtype))
        return x

    return stage


def descend(y):
    return ipu_ops.OptimizerFunctionOutput(optimizers.SGD(), y.sum())


def pipelined(
    depths=(2, 2, 2, 2), count=8, batch=64, dtype="f4", recompute=False, machine=None, **options
):
    config = ipu_options(4)
    config.allow_recompute = recompute
    config.configure_ipu_system()
    return report_of(
        lambda: ipu_ops.pipeline(
            [layer(f"s{i}", 256, depth) for i, depth in enumerate(depths)],
            count,
            infeed_queue=ipu_ops.IPUInfeedQueue([np.zeros((batch, 256), dtype)]),
            outfeed_queue=ipu_ops.IPUOutfeedQueue(),
            **{"optimizer_function": descend} | options,
        ),
        machine=machine,
    )


def stages(report, key):
    return [stage[key] for stage in report["pipeline"]["stages"]]


def peak(report):
    return max(ipu["total"] for ipu in report["memory"]["byIPU"])


def cycles(report):
    return report["simulation"]["cycles"]


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="XLA's figures are the CPU's")
@pytest.mark.parametrize("name", check_estimates.MODELS)
def test_estimates_agree_with_xla(name):
    weights, state, operations, memory = itertools.islice(check_estimates.ratios(name), 4)
    assert weights == state == 1
    assert 0.9 < operations < 1.1
    assert 0.5 < memory < 2


@given(*[st.integers(1, 3)] * 4, st.integers(0, 2))
def test_a_convolution_counts_only_real_products(kernel, stride, spacing, dilation, padding):
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, [stride], [(padding, 1)], [spacing], [dilation])

    x, w = np.ones((2, 3, 7), "f"), np.ones((5, 3, kernel), "f")
    program = Program(lambda *args: ([convolve(*args)], None), [x, w], owner=None)
    assert make_report(program)["simulation"]["flops"] == 2 * convolve(x, w).sum()


@pytest.mark.parametrize(
    ("order", "mapping", "ipus"),
    [
        ("AUTO", None, [0, 1, 3, 2]),
        ("AUTO", [1, 0, 2, 3], [1, 0, 2, 3]),
        ("ZIGZAG", None, [0, 1, 2, 3]),
        ("HOOF", None, [0, 2, 3, 1]),
    ],
)
def test_stages_report_their_physical_ipus(order, mapping, ipus):
    machine = Machine(selection_order=SelectionOrder[order])
    report = pipelined(device_mapping=mapping, machine=machine, name="net")
    assert stages(report, "ipu") == ipus
    assert stages(report, "name") == [f"net_stage_{i}" for i in range(4)]


def test_each_ipu_holds_its_own_weights_and_buffers():
    report = pipelined(depths=(1, 2, 3, 4))
    for depth, ipu in enumerate(report["memory"]["byIPU"], 1):
        sizes = ipu["categories"]
        assert sizes["weights"] == sizes["accumulators"] == depth * 256 * 256 * 4
        assert sum(sizes.values()) == ipu["total"] == max(size for _, size in ipu["liveness"])
    assert sum(report["memory"]["byTile"]["total"]) == sum(
        i["total"] for i in report["memory"]["byIPU"]
    )
    assert len(report["memory"]["byTile"]["total"]) == report["target"]["numTiles"] == 4 * 1472


@pytest.mark.parametrize(
    ("schedule", "copies"),
    [("Grouped", [7, 5, 3, 0]), ("Interleaved", [4, 3, 2, 0]), ("Sequential", [1, 1, 1, 0])],
)
def test_the_schedule_sets_the_stashes(schedule, copies):
    report = pipelined(pipeline_schedule=PipelineSchedule[schedule], recompute=True)
    assert stages(report, "stashedCopies") == copies
    assert stages(report, "stashedBytes") == [n * 64 * 256 * 4 for n in copies]


def test_recomputation_lowers_memory_and_raises_cycles():
    plain, recomputed = pipelined(), pipelined(recompute=True)
    assert peak(recomputed) < 0.8 * peak(plain)
    assert cycles(recomputed) > cycles(plain)


def test_float16_halves_the_bytes_and_a_larger_batch_costs_more():
    plain, half, larger = pipelined(), pipelined(dtype="f2"), pipelined(batch=128)
    wide, narrow = (pipelined(dtype=dtype, optimizer_function=None) for dtype in ("f4", "f2"))
    assert peak(narrow) / peak(wide) == pytest.approx(0.5, abs=0.06)
    assert peak(half) < peak(plain)  # In training, the buffers and remainders are still float32.
    assert cycles(half) < cycles(plain) < cycles(larger)
    assert peak(plain) < peak(larger)


def test_more_micro_batches_shrink_the_idle_share():
    shares = [pipelined(count=count)["pipeline"]["idleShare"] for count in (4, 16, 64)]
    assert shares == sorted(shares, reverse=True)
    assert shares[0] > 2 * shares[-1]
    sequential = pipelined(pipeline_schedule=PipelineSchedule.Sequential)
    assert sequential["pipeline"]["idleShare"] == pytest.approx(0.75)


def test_a_suggested_mapping_saves_what_it_says():
    report = pipelined(depths=(9, 3, 3, 3), device_mapping=[0, 0, 0, 1])
    better = pipelined(depths=(9, 3, 3, 3), device_mapping=[0, 1, 1, 1])
    (advice,) = report["advice"]
    assert "pipeline_stage_0" in advice
    assert f"[0, 1, 1, 1]` would save {1 - cycles(better) / cycles(report):.0%}" in advice
    assert better["advice"] == []


def test_an_ipu_that_does_not_fit_names_its_stage_and_a_remedy():
    machine = Machine(tiles_per_ipu=4)
    report = pipelined(machine=machine)
    assert not report["memory"]["fits"]
    assert "IPU 0 (pipeline_stage_0) does not fit" in report["advice"][0]
    assert any("recomputation" in line and "which fits" in line for line in report["advice"])
    assert pipelined(machine=machine, recompute=True)["memory"]["fits"]
    assert "estimate" in as_text(report)


def test_advice_offers_only_what_could_help():
    def train(x):
        optimizers.SGD().minimize(layer("huge", 1000)(x).sum())

    report = report_of(train, np.zeros((1, 1000), "f"), machine=Machine(tiles_per_ipu=1))
    assert report["advice"][-1].endswith("split huge/0, which fits on no single IPU.")


def test_shards_replicas_and_accumulation():
    ipu_options(4).configure_ipu_system()

    def train(x, window):
        def step():
            with ipu_ops.ipu_shard(0):
                y = layer("a", 64)(x)
            with ipu_ops.ipu_shard(1):
                y = layer("b", 8)(y)
            inner = optimizers.CrossReplicaOptimizer(optimizers.MomentumOptimizer(0.1, 0.9))
            optimizers.GradientAccumulationOptimizerV2(inner, window).minimize(y.sum())

        ipu_ops.repeat(8, step)

    x = np.zeros((4, 32), "f")
    often, seldom = (report_of(lambda x, n=n: train(x, n), x) for n in (2, 8))
    assert often["target"]["replicas"] == 2
    for ipu, size in zip(often["memory"]["byIPU"], (32 * 64 * 4, 64 * 8 * 4), strict=True):
        sizes = ipu["categories"]
        assert sizes["weights"] == sizes["optimizerState"] == size <= sizes["accumulators"]
    assert often["memory"]["largestTensors"][0]["name"].startswith("a/0")
    assert cycles(seldom) < cycles(often)


def test_jax_loops_and_checkpoints_count():
    def train(x, wrap):
        w = jnp.asarray(ipu_ops.get_variable("w", [16, 16]))
        block = wrap(lambda x, _: (jnp.sin(jnp.sin(jnp.sin(x @ w))), None))
        optimizers.SGD().minimize(lax.scan(block, x, length=50)[0].sum())

    x = np.zeros((64, 16), "f")
    plain, recomputed = (
        report_of(lambda x, f=f: train(x, f), x) for f in (lambda f: f, jax.checkpoint)
    )
    assert plain["simulation"]["flops"] == pytest.approx(50 * 3 * 2 * 64 * 16 * 16, rel=0.15)
    assert peak(plain) > 2 * peak(recomputed) > 2 * 50 * x.nbytes
    assert cycles(plain) < cycles(recomputed)


def test_a_report_file_has_a_version(tmp_path):
    report, path = report_of(lambda: None), tmp_path / "é" / "report.json"
    write_report(path, report)
    assert read_report(path) == report
    write_report(path, report | {"format_version": 2})
    with pytest.raises(errors.InvalidArgumentError, match="Upgrade"):
        read_report(path)


def test_format_1_still_opens():
    """The fixture is a real report, with its long lists cut short."""
    report = read_report(FIXTURES / "report_format_1.json")
    assert "pipeline_stage_2 on IPU 3" in as_text(report)
    assert "pipeline_stage_2" in as_html({"train.json": report})
