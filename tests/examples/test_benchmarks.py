"""The benchmark's models are drawn, counted and translated to PyTorch correctly."""

import importlib
import itertools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from paths import ROOT

FOLDER = ROOT / "examples" / "benchmarks"
# The side of an image is odd, so that Flax pads a strided convolution evenly, as PyTorch does.
SMALL = {
    "residual": ({"stem": 5, "widths": [4, 6, 8], "kernels": [3, 5, 3]}, ("images", 9, 3)),
    "separable": ({"widths": [4, 6, 4, 6, 4, 6], "kernels": [3, 5, 3, 3, 3]}, ("images", 9, 3)),
    "conv1d": ({"channels": 3, "widths": [4, 6, 8], "kernels": [7, 5, 3]}, ("signals", 18, 3)),
    "lstm": ({"vocabulary": 11, "embedding": 4, "width": 6, "layers": 2}, ("passages", 5, 11)),
    "decoder": (
        {"vocabulary": 11, "width": 8, "heads": 2, "layers": 2, "length": 5},
        ("passages", 5, 11),
    ),
    "click": ({"rows": 20, "fields": 3, "width": 4, "hidden": [8, 6]}, ("clicks", 20, 3)),
}


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_drawing_sizes_needs_no_framework():
    script = "import families, sys; print(families.draw('lstm', 1), 'jax' in sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", script], cwd=FOLDER, text=True)
    assert output.split()[-1] == "False"


@pytest.mark.parametrize("family", SMALL)
def test_a_seed_fixes_the_sizes_and_other_seeds_vary_them(load, family):
    draws = [load("families").draw(family, seed) for seed in range(20)]
    assert draws[3] == load("families").draw(family, 3)
    assert len(set(map(str, draws))) == len(draws)
    widths = np.ravel([drawn.sizes.get("widths") or drawn.sizes["width"] for drawn in draws])
    assert set(widths % 16) == {0, 8}


def test_operations_count_each_turn_of_a_scan_and_only_the_inputs_of_a_group(load):
    def count(fn, *shapes):
        return load("operations").product_flops(jax.make_jaxpr(fn)(*map(np.ones, shapes)))

    def recurrent(h, w):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), h, length=7)[0]

    def grouped(x, w):
        return lax.conv_general_dilated(x, w, (2, 2), "SAME", feature_group_count=3).sum()

    assert count(recurrent, (2, 5), (5, 5)) == 7 * 2 * (2 * 5 * 5)
    shapes, forward = ((2, 6, 8, 8), (9, 2, 3, 3)), 2 * (2 * 9 * 4 * 4) * (2 * 3 * 3)
    assert count(grouped, *shapes) == forward
    assert count(jax.grad(grouped, (0, 1)), *shapes) == 3 * forward


def as_in_pytorch(params):
    """Flax's weights in the order and layout of PyTorch's."""
    for name, layer in params.items():
        if name.startswith("OptimizedLSTMCell"):
            for side in "ih":
                yield np.hstack([layer[side + gate]["kernel"] for gate in "ifgo"]).T
            yield np.hstack([layer["h" + gate]["bias"] for gate in "ifgo"])
        elif name.startswith("MultiHeadAttention"):
            parts, width = [layer[x] for x in ("query", "key", "value")], len(layer["out"]["bias"])
            yield np.hstack([part["kernel"].reshape(width, width) for part in parts]).T
            yield np.hstack([part["bias"].ravel() for part in parts])
            yield from (layer["out"]["kernel"].reshape(width, width).T, layer["out"]["bias"])
        else:
            for kind, array in layer.items():
                yield np.moveaxis(array, (-1, -2), (0, 1)) if kind == "kernel" else array


def random_variables(network, features):
    """They are in the order in which the network makes them, which a pytree would lose."""
    random, made = np.random.default_rng(0), {}
    jax.eval_shape(lambda: made.update(network.init(jax.random.key(0), features)))

    def fill(node):
        if isinstance(node, dict):
            return {name: fill(child) for name, child in node.items()}
        return 0.5 * random.standard_normal(node.shape, np.float32)

    return fill(made)


@pytest.mark.parametrize("family", SMALL)
def test_pytorch_has_the_same_weights_and_gives_the_same_loss(load, family):
    torch = pytest.importorskip("torch")
    sizes, (source, *shape) = SMALL[family]
    *features, labels = getattr(load("synthetic"), source)(4, *shape)
    ours, theirs = (load(name).WORKLOADS[family] for name in ("workloads", "contenders.pytorch"))
    network, x = ours.network(**sizes), features if len(features) > 1 else features[0]
    variables = random_variables(network, x)
    loss = jax.jit(lambda v: ours.loss(network.apply(v, x, mutable=True)[0], labels))(variables)

    model = theirs.network(**sizes)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    model.apply(load("contenders.pytorch_networks").initialize_as_flax)
    for weight, value in zip(trained, as_in_pytorch(variables["params"]), strict=True):
        weight.data = torch.tensor(value).reshape(weight.shape)
    y = torch.tensor(labels if family == "click" else labels.astype(np.int64))
    found = theirs.loss(model(*map(torch.tensor, features)), y).item()
    assert found == pytest.approx(float(loss), rel=1e-4)


def test_the_summary_compares_memory_with_the_faster_pytorch_and_flags_a_wrong_loss(load):
    races, sections = load("races"), load("sections")

    def record(seconds, memory, loss=1.0):
        values = [(4 * loop, loss + 0.01 * (loop % 2)) for loop in range(1, 9)]
        return races.Record([seconds] * 3, values, 5 + 3 * seconds, memory)

    records = {
        sections.OURS: record(0.01, 600),
        sections.EAGER: record(0.03, 400),
        sections.COMPILED: record(0.02, 500, loss=2.0),
        sections.PORTABLE: record(0.04, 700),
    }
    race = races.Race("lstm", records, flops=1e9, peak=[2e11] * 3)
    *figures, note = load("report").summary_row(sections.Standing("lstm", "batch 8", race))
    assert figures[2:] == ["10 ms", "3.00", "2.00", "4.00", "50%", "1.20 / 1.50", "5.0 s / 5.0 s"]
    assert note == "**the loss differs** in PyTorch, compiled"
    speed, memory = sections.against_pytorch("lstm", race, 1.2)
    assert (speed.ratios, memory.ratios) == ([2, 2, 2], [1.2])


def test_the_profile_names_the_products_of_a_step_and_leaves_out_its_loop():
    command = [sys.executable, FOLDER / "profile_step.py", "mlp", "--seconds", "0.01"]
    lines = subprocess.check_output(command, text=True).splitlines()
    kinds = list(itertools.dropwhile(lambda line: not line.startswith("By kind"), lines))[1:]
    assert any("Dense_0" in line and "f32[" in line for line in lines)
    assert kinds
    assert not {line.split()[-1] for line in kinds} & {"while", "unknown"}
