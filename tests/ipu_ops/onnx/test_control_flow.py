import jax
import numpy as np
import pytest
from onnx.parser import parse_model
from onnx_support import check_gradient, reference

import ipu_ops
from ipu_ops import errors
from ipu_ops.onnx.graph import Graph, opsets_of

X = np.float32([0.5, 1.25])
TRUE, FALSE = np.array(True), np.array(False)
FOREVER = np.iinfo(np.int64).max


def parse(text, opset=16):
    return parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g {text}')


def run(model, traced, constants=None):
    graph = Graph(model.graph, opsets_of(model.opset_import))
    values = graph(traced | (constants or {}))
    return [values[name] for name in graph.outputs]


def check(model, traced, constants=None, gradient=True):
    with jax.enable_x64(True):
        results = jax.jit(lambda traced: run(model, traced, constants))(traced)
    for result, wanted in zip(
        map(np.asarray, results), reference(model, traced | (constants or {})), strict=True
    ):
        assert result.dtype == wanted.dtype
        assert result.shape == wanted.shape
        np.testing.assert_allclose(result, wanted, rtol=1e-5, atol=1e-6)
    if gradient:
        floats = {name: np.float64(x) for name, x in traced.items() if x.dtype.kind == "f"}
        check_gradient(lambda floats: run(model, traced | floats, constants), floats)


def refuse(model, message, traced, constants=None, error=errors.UnimplementedError):
    with pytest.raises(error, match=message), jax.enable_x64(True):
        jax.eval_shape(lambda traced: run(model, traced, constants), traced)


def branching(otherwise):
    return parse(f"""(bool[1] c, float[2] x) => (y, n) {{
        y, n = If(c) <
            then_branch = a () => (p, q) {{ p = Mul(x, x) q = Shape(x) }},
            else_branch = b () => (r, s) {{ r = {otherwise} s = Constant<value_ints = [7]>() }}>
    }}""")


@pytest.mark.parametrize("condition", [True, False])
def test_if(condition):
    c = np.array([condition])
    check(branching("Sin(x)"), {"c": c, "x": X})
    check(branching("ReduceSum(x)"), {"x": X}, {"c": c})


def test_a_branch_keeps_a_limit_that_int32_lacks():
    model = parse(f"""(bool c) => (y) {{ y = If(c) <
        then_branch = a () => (p) {{ p = Constant<value_int = {FOREVER}>() }},
        else_branch = b () => (q) {{ q = Constant<value_int = 1>() }}>
    }}""")
    assert ipu_ops.compile(lambda c: run(model, {"c": c}), [TRUE]) == [FOREVER]


def test_traced_branches_must_agree():
    refuse(branching("ReduceSum(x)"), r"branches that differ: float32\[", {"c": TRUE, "x": X})


def looping(inputs="n, c", going="Identity(go)", step="Mul(v, x)", scans=False):
    """Its body reads `x` from outside, and adds up the iteration numbers."""
    y, z = (", ys", ", z") if scans else ("", "")
    return parse(f"""(int64 n, bool c, float[2] x) => (y, total{y})
        <int64 zero = {{0}}, int64 three = {{3}}> {{
        y, total{y} = Loop({inputs}, x, zero) <body = b (int64 i, bool go, float[] v, int64 t)
            => (bool again, float[] w, int64 u{z}) {{
                again = {going} w = {step} u = Add(t, i) z = Sin(x)
        }}>
    }}""")


def trips(n, c=TRUE):
    return {"n": np.array(n), "c": c}


@pytest.mark.parametrize("inputs", ["n, c", 'n, ""'])
def test_counted_loop(inputs):
    check(looping(inputs, scans=True), {"x": X}, trips(4))


@pytest.mark.parametrize("constants", [trips(0), trips(-1), trips(4, FALSE)])
def test_loop_of_no_trips(constants):
    y, total, ys = run(looping(scans=True), {"x": X}, constants)
    assert (y.tolist(), int(total), ys.shape) == (X.tolist(), 0, (0, 2))


def test_loop_whose_body_always_stops_it():
    check(looping(going="Not(go)", scans=True), {"x": X}, trips(4), gradient=False)


@pytest.mark.parametrize(("n", "c"), [(2, TRUE), (9, TRUE), (9, FALSE)])
def test_loop_that_may_stop_early(n, c):
    check(looping(going="Less(i, three)"), {"x": X, "c": c}, {"n": np.array(n)})


@pytest.mark.parametrize("inputs", ["n, c", '"", c'])
def test_while_loop(inputs):
    check(looping(inputs, going="Less(i, three)"), {"x": X}, trips(FOREVER), gradient=False)


GROWING = parse("""(int64 n, bool c, float[2] x) => (y, ys) <int64[1] zero = {0}> {
    y, ys = Loop(n, c, x) <body = b (int64 i, bool go, float[] v) => (bool on, float[] w, z) {
        on = Identity(go)
        end = Unsqueeze(i, zero)
        part = Slice(v, zero, end)
        w = Concat<axis = 0>(v, part)
        z = ReduceSum(w)
    }>
}""")


def test_loop_whose_iteration_decides_a_shape_is_unrolled():
    check(GROWING, {"x": X}, trips(3))


def test_loops_that_need_dynamic_shapes_are_refused():
    x = {"x": X}
    refuse(looping(going="Less(i, three)", scans=True), "scan outputs whose length", x, trips(9))
    refuse(looping(step="Concat<axis = 0>(v, x)"), r"float32\[2\].* float32\[4\]", x, trips(2))
    refuse(looping(), "'n' computed at run time", x | trips(2))
    refuse(GROWING, "a run-time condition", x | {"c": TRUE}, {"n": np.array(2)})


@pytest.mark.parametrize("inputs", ['"", ""', '"", c', "n, c"])
def test_endless_loops_are_refused(inputs):
    refuse(looping(inputs), "never end", {"x": X}, trips(FOREVER), errors.InvalidArgumentError)


def scanning(opset, attributes="", lengths=""):
    return parse(
        f"""(float[] s, float[] a, float[] b, float[] k, int64[2] n) => (y, ys, zs) {{
        y, ys, zs = Scan({lengths} s, a, b) <num_scan_inputs = 2, {attributes}
            body = f (float[] v, float[] p, float[] q) => (float[2] w, float[2] o, float[2] r) {{
                m = Mul(v, p) w = Add(m, q) o = Sin(w) r = Mul(q, k)
        }}>
    }}""",
        opset,
    )


def scanned(**shapes):
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=shape).astype("f4") for name, shape in shapes.items()}
    return arrays | {"k": X, "n": np.array([3, 3])}


@pytest.mark.parametrize(
    ("opset", "attributes", "b"),
    [
        (9, "", (3, 2)),
        (9, "scan_input_directions = [1, 0], scan_output_directions = [0, 1],", (3, 2)),
        (11, "scan_input_axes = [0, -1], scan_output_axes = [-1, 0],", (2, 3)),
        (16, "scan_input_axes = [0, 1], scan_input_directions = [0, 1],", (2, 3)),
    ],
)
def test_scan(opset, attributes, b):
    check(scanning(opset, attributes), scanned(s=2, a=(3, 2), b=b))


def test_batched_scan():
    inputs = scanned(s=(4, 2), a=(4, 3, 2), b=(4, 3, 2))
    check(scanning(8, "directions = [0, 1],", '"",'), inputs)
    refuse(scanning(8, lengths="n,"), "sequence_lens", inputs)


def test_scanned_inputs_must_be_equally_long():
    inputs = scanned(s=2, a=(3, 2), b=(4, 2))
    refuse(scanning(9), "failed on the inputs", inputs, error=errors.InvalidArgumentError)
