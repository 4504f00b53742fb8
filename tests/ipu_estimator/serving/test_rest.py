"""The server answers as TensorFlow Serving's REST API is documented to, and refuses bad calls."""

import base64
import json
import math
import socket
import subprocess
import sys
import urllib.parse
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from paths import FIXTURES
from serving_support import TABLE, call, export, export_scorer, wait_until

from ipu_estimator import cli, load_exported, serve
from ipu_estimator.serving import rest

pytestmark = pytest.mark.filterwarnings("ignore:.*bare StableHLO")
GOOD = {"instances": [{"ids": [0, 4], "x": 1.5}]}
LIMITS = {
    "max_batch_size": 4,
    "max_examples": 10,
    "max_axis_size": 6,
    "max_request_bytes": 300_000,
    "max_response_values": 18,
}


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    return Path(export_scorer(tmp_path_factory.mktemp("é")))


@pytest.fixture(scope="module")
def url(scorer):
    with serve(scorer.parent, name="é m", port=0, **LIMITS) as url:
        assert url.startswith("http://127.0.0.1:")
        yield url


@given(st.integers(1, 9), st.integers(1, 2), st.integers(0, 99))
def test_rows_and_columns_get_the_models_answer(url, count, length, seed):
    random = np.random.default_rng(seed)
    ids, x = random.integers(5, size=(count, length)), random.normal(size=count).astype("f4")
    columns = {"score": TABLE[ids].sum(1).tolist(), "twice": (2 * x).tolist()}
    inputs = {"ids": ids.tolist(), "x": x.tolist()}
    assert call(f"{url}:predict", {"inputs": inputs}) == (200, {"outputs": columns})

    def rows(table):
        return [{name: table[name][row] for name in table} for row in range(count)]

    request = {"instances": rows(inputs), "signature_name": "serving_default"}
    assert call(f"{url}:predict", request) == (200, {"predictions": rows(columns)})


def test_numbers_that_are_not_finite_pass_both_ways(url):
    body = b'{"inputs": {"ids": [[0], [0], [0]], "x": [NaN, Infinity, -Infinity]}}'
    nan, *rest = call(f"{url}:predict", body)[1]["outputs"]["twice"]
    assert math.isnan(nan)
    assert rest == [math.inf, -math.inf]


def test_status_metadata_and_versions(url, scorer):
    status = {"error_code": "OK", "error_message": ""}
    entry = {"version": scorer.name, "state": "AVAILABLE", "status": status}
    for model in (url, f"{url}/versions/{scorer.name}"):
        assert call(model) == (200, {"model_version_status": [entry]})
        assert call(f"{model}:predict", GOOD) == (200, {"predictions": [{"score": 6, "twice": 3}]})
        answer = call(f"{model}/metadata")[1]
        assert answer["model_spec"] == {"name": "é m", "signature_name": "", "version": scorer.name}
    signature = answer["metadata"]["signature_def"]["signature_def"]["serving_default"]
    assert signature["inputs"]["ids"] == {
        "dtype": "DT_INT32",
        "tensor_shape": {"dim": [{"size": "-1", "name": ""}] * 2, "unknown_rank": False},
        "name": "ids",
    }
    assert signature["outputs"]["score"]["dtype"] == "DT_FLOAT"


def columns(ids, x=(0,)):
    return {"inputs": {"ids": ids, "x": x}}


BAD = {
    "not valid JSON": (400, b'{"instances": ['),
    "can't decode": (400, b'{"instances": "\xff"}'),
    "nested too deeply": (400, b'{"instances": ' + b"[" * 100_000 + b"]" * 100_000 + b"}"),
    "Got a list": (400, [1]),
    "either `instances` or `inputs`": (400, GOOD | columns([[0]])),
    "keys ['instance']": (400, {"instance": []}),
    "not in ['serving_default']": (400, GOOD | {"signature_name": "other"}),
    "`signature_name` is a list": (400, GOOD | {"signature_name": [1]}),
    "got an empty list": (400, {"instances": []}),
    "has no examples": (400, columns([], [])),
    "got an object with the keys ['ids']": (400, {"instances": [{"ids": [0]}]}),
    "keys ['ids', 'x', 'y']": (400, {"inputs": {"ids": [[0]], "x": [0], "y": [0]}}),
    "Instance 1 must be an object": (400, {"instances": [*GOOD["instances"], 3]}),
    "on axis 1 have from 1 to 2 items": (400, columns([[0], [0, 1]], [0, 0])),
    "has 0 in place of a list on axis 1": (400, columns([0])),
    "has a list as an element": (400, columns([[[[0]]]])),
    "has 1.0 as an element": (400, columns([[1.0]])),
    "has true as an element": (400, columns([[True]])),
    'has "1" as an element': (400, columns([[0]], ["1"])),
    "has null as an element": (400, columns([[0]], [None])),
    "does not fit in int32": (400, columns([[2**40]])),
    "invalid element": (400, columns([[10**30]])),
    "float32 cannot hold": (400, columns([[0]], [1e300])),
    "must be at least 1": (400, columns([[]])),
    "same batch size": (400, columns([[0], [0]])),
    "id 5 is outside": (400, columns([[5]])),
    "--max_examples": (413, {"instances": GOOD["instances"] * 11}),
    "11 examples": (413, columns([[0]] * 11, [0] * 11)),
    "--max_response_values": (413, {"instances": GOOD["instances"] * 10}),
    "--max_axis_size": (413, columns([[0] * 7])),
    "--max_request_bytes": (413, b" " * 300_001),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_request_is_told_why(url, message):
    status, answer = call(f"{url}:predict", BAD[message][1])
    assert (status, list(answer)) == (BAD[message][0], ["error"])
    assert message in answer["error"]


def test_a_body_of_unknown_length_is_limited_too(url):
    assert call(f"{url}:predict", iter([b" " * 100_000] * 4))[0] == 413
    assert call(f"{url}:predict", iter([json.dumps(GOOD).encode()]))[0] == 200


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["ids", "x", "b64"]), inner),
    max_leaves=6,
)


@given(st.sampled_from(["instances", "inputs"]), JSON, JSON)
def test_no_json_is_a_server_error(url, key, first, second):
    for value in (first, {"ids": first, "x": second}, [{"ids": first, "x": second}]):
        assert call(f"{url}:predict", {key: value})[0] in (200, 400, 413)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("2:predict", GOOD, 404, "This server has 'é m'"),
        ("/versions/7:predict", GOOD, 404, "Version 7 is not being served"),
        ("/versions/7", None, 404, "Version 7"),
        (":classify", GOOD, 404, "NAME:predict"),
        (":predict", None, 405, "no call GET"),
    ],
)
def test_a_wrong_url_gets_json(url, path, body, status, message):
    found, answer = call(url + path, body)
    assert found == status
    assert message in answer["error"]


def test_strings_are_text_or_base64_and_an_old_format_is_served():
    folder = FIXTURES / "export_format_3"
    inputs = {"site": ["é", b"\xff"], "user": ["ann", 7], "x": [1, 2]}
    expected = {name: x.tolist() for name, x in load_exported(folder)(inputs).items()}
    with serve(folder, port=0) as url:

        def send(*sites):
            return call(f"{url}/versions/1:predict", {"inputs": inputs | {"site": sites}})

        assert send("é", {"b64": base64.b64encode(b"\xff").decode()}) == (
            200,
            {"outputs": expected},
        )
        assert send({"b64": "w6k="}, {"b64": "/w=="}) == (200, {"outputs": expected})
        for bad in ({"b64": "?"}, {"b64": 1}, {"text": ""}, "\ud800", 1.5, None):
            assert send("a", bad)[0] == 400


def test_signatures_choose_outputs_and_an_only_name_is_left_out(tmp_path):
    def forward(x):
        return {"serving_default": {"y": x + 1}, "totals": {"sum": x.sum(), "max": x.max()}}

    path = export(forward, np.zeros(1), np.zeros(1), tmp_path, "export_outputs")
    with serve(path, port=0) as url:
        assert url.endswith("/exports")
        for request in ({"instances": [1, 2]}, {"instances": [{"arr_0": 1}, {"arr_0": 2}]}):
            assert call(f"{url}:predict", request) == (200, {"predictions": [2, 3]})
        totals = {"signature_name": "totals"}
        answer = call(f"{url}:predict", totals | {"inputs": [1, 2, 4]})
        assert answer == (200, {"outputs": {"max": 4, "sum": 7}})
        status, answer = call(f"{url}:predict", totals | {"instances": [1, 2, 4]})
        assert status == 400
        assert "Send `inputs` instead" in answer["error"]


def test_an_only_signature_keeps_its_name(tmp_path):
    def forward(x):
        return {"predict": {"y": x.astype(jnp.bfloat16)}}

    path = export(forward, np.zeros(1), np.zeros(1), tmp_path, "export_outputs")
    with serve(path, port=0, max_batch_size=1) as url:
        request = {"instances": [2], "signature_name": "predict"}
        assert call(f"{url}:predict", request) == (200, {"predictions": [2]})


def half_sent(url):
    """Returns a connection whose request the server has begun, and the rest of its body."""
    parts, body = urllib.parse.urlsplit(url), json.dumps(GOOD).encode()
    connection = socket.create_connection((parts.hostname, parts.port), timeout=120)
    head = f"POST {parts.path}:predict HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body[:5])
    assert call(url)[0] == 200
    return connection, body[5:]


def test_a_body_that_stalls_gives_up_its_place(url, monkeypatch):
    monkeypatch.setattr(rest, "_BODY_SECONDS", 0.05)
    with half_sent(url)[0] as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


def test_the_command_prints_its_port_refuses_overload_and_finishes_requests_on_sigterm(scorer):
    flags = f"--model_base_path={scorer.parent}", "--model_name=m", "--rest_api_port=0"
    command = [sys.executable, "-m", "ipu_estimator", "serve", *flags, "--max_open_requests=1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            connection, rest = half_sent(url)
            with connection:
                assert call(f"{url}:predict", GOOD)[0] == 503
                server.terminate()

                def is_closed():
                    with socket.socket() as probe:
                        return probe.connect_ex(connection.getpeername())

                wait_until(is_closed)
                connection.sendall(rest)
                answer = b"".join(iter(lambda: connection.recv(4096), b""))
            assert answer.endswith(b'{"predictions": [{"score": 6.0, "twice": 3.0}]}')
            assert server.wait(120) == 0
        finally:
            server.kill()


def test_a_server_that_cannot_start_says_why(url, scorer, tmp_path, capsys, caplog):
    caplog.set_level("INFO", "ipu_estimator")  # The command sets it, and this undoes that.

    def refusal(*words):
        with pytest.raises(SystemExit):
            cli.main(["serve", "--rest_api_port=0", *map(str, words)])
        return capsys.readouterr().err

    assert "no folder" in refusal(tmp_path / "missing")
    assert "Choose another port" in refusal(
        scorer, "--rest_api_port", urllib.parse.urlsplit(url).port
    )
    assert "`max_examples` must be at least 1" in refusal(scorer, "--max_examples=0")
    assert "without / or :" in refusal(scorer, "--model_name=a/b")
    (tmp_path / "1").mkdir()
    (tmp_path / "1" / "saved_model.pb").touch()
    assert "is a TensorFlow SavedModel" in refusal(tmp_path)
