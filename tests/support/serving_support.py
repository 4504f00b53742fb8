"""A small export for the server's tests, and a client."""

import json
import time
import urllib.error
import urllib.request

import jax.numpy as jnp
import numpy as np
from estimator_support import estimator, summing

import ipu_ops
from ipu_estimator import ArrayType

TABLE = np.arange(1, 6, dtype="f4")
FEATURES = {"ids": ArrayType((None, "length"), "int32"), "x": ArrayType((None,), "float32")}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def export(forward, features, declared, folder, key="predictions"):
    """Exports `forward` under `folder / "exports"`, and returns the export's folder."""

    def model_fn(features, mode):
        outputs = {"predictions": jnp.zeros(1), key: forward(features)}
        return summing(jnp.zeros(1), mode)._replace(**outputs)

    model = estimator(model_fn, folder / "model").train(lambda: [features])
    return model.export_saved_model(folder / "exports", lambda: declared)


def export_scorer(folder, scale=1):
    def forward(features):
        rows = ipu_ops.nn.embedding_lookup(jnp.asarray(scale * TABLE[:, None]), features["ids"])
        return {"score": rows.sum((1, 2)), "twice": 2 * features["x"]}

    return export(forward, {"ids": np.zeros((1, 2), int), "x": np.zeros(1)}, FEATURES, folder)


def call(url, body=None, **headers):
    """Returns the status and the JSON of the answer. With a `body`, the call is a POST."""
    data = json.dumps(body).encode() if isinstance(body, dict | list) else body
    try:
        response = _DIRECT.open(urllib.request.Request(url, data, headers), timeout=120)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
