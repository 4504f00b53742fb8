"""The script of the two workers in `test_shared_writes.py`. Each records what happened to it."""

import contextlib
import errno
import json
import os
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import ipu_estimator as ie
import ipu_ops
from ipu_estimator.checkpoints import chunks, encoding
from ipu_estimator.hooks import saving
from ipu_estimator.hooks.chief import on_chief
from ipu_ops.extend import Snapshot, current_store, regions

TABLE = np.arange(96, dtype="f").reshape(6, 16)  # Four devices split its columns.
ODD = np.arange(67, dtype="f")  # They cannot split this one.


def options(sharded):
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = 4
    config.shard_across_replicas = "weights" if sharded else None
    return config


def model_fn(features, mode):
    weights = [ipu_ops.get_variable(n, initializer=x) for n, x in [("table", TABLE), ("odd", ODD)]]
    loss = sum(map(jnp.sum, weights)) + 0 * features
    optimizer = ipu_ops.optimizers.GradientDescentOptimizer(1.0)
    train_op = ipu_ops.optimizers.CrossReplicaOptimizer(optimizer).minimize(loss)
    return ie.EstimatorSpec(mode, loss=loss, train_op=train_op)


def train(directory, steps, hooks=(), *, sharded=True):
    run = ie.IPURunConfig(1, options(sharded), 4)
    model = ie.IPUEstimator(model_fn, directory, ie.RunConfig(run, save_checkpoints_steps=1))
    return model.train(lambda: [np.float32(0)] * 99, hooks, max_steps=steps)


def error_of(fn, *args):
    try:
        fn(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def in_process_1(name, replacement):
    is_second = jax.process_index() == 1
    return mock.patch.object(chunks, name, replacement) if is_second else contextlib.nullcontext()


def full_disk(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    yield


class ReadTable(ie.hooks.SessionRunHook):
    def end(self, session):
        table = current_store().variables["table"]
        alone = ie.hooks.SessionRunHook()
        alone.end = lambda _: Snapshot.of({"table": table})
        found["numpy"] = error_of(table.numpy)
        found["chief's hook"] = error_of(on_chief(alone).end, session)
        found["gathered"] = ipu_ops.compile(lambda: table)[0].tolist()


def counting(path, pieces, size):
    if "ckpt-2" in str(path) and path.name.startswith("c"):
        found["written"][f"{path.parent.name}/{path.name}"] = size
    return write_file(path, pieces, size)


if __name__ == "__main__":
    root, process = Path(sys.argv[1]), jax.process_index()
    found, write_file = {"written": {}}, chunks.write_file
    regions.LARGE_BYTES, saving._SMALL_BYTES, chunks.write_file = 64, 0, counting
    train(root / "run", 3, [ReadTable()])
    with in_process_1("chunk_bytes", full_disk):
        found["full disk"] = error_of(train, root / "run", 9)
    found["left"] = sorted(path.name for path in (root / "run").glob("*ckpt*"))
    with in_process_1("read_file", full_disk):
        found["unreadable"] = error_of(train, root / "run", 9)
    train(root / "run", 4)

    ipu_ops.get_variable("own", initializer=ODD + process)
    ipu_ops.get_variable("same", initializer=ODD)
    ie.Saver().save(None, root / "saver/net")
    with in_process_1("write_file", lambda *_: 0), mock.patch.object(encoding, "sync"):
        found["not shared"] = error_of(ie.Saver().save, None, root / "saver/net")
    (root / f"{process}.json").write_text(json.dumps(found))
