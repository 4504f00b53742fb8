"""What `test_hosts.py` runs, both in one process and as the script of two workers."""

import os
import signal
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import ipu_estimator as ie
import ipu_ops
from ipu_ops import Dataset, layers, optimizers

REPLICAS, STEPS = 4, 12
X = np.random.default_rng(0).normal(size=(75, 3)).astype("f4")


def batches():
    """Two rounds of four batches and then some, with one batch left over and a short one."""
    return Dataset.from_tensor_slices((X[:39], X[:39].sum(1))).batch(4)


def shuffled():
    return Dataset.from_tensor_slices((X, X.sum(1))).shuffle(75).repeat().batch(4)


def options(ipus):
    config = ipu_ops.IPUConfig()
    config.auto_select_ipus = ipus
    return config


def config(replicas, shards=1, **settings):
    run = ie.IPURunConfig(4, options(replicas * shards), replicas, shards)
    return ie.RunConfig(run, tf_random_seed=1, **settings)


def descent():
    return optimizers.CrossReplicaOptimizer(optimizers.GradientDescentOptimizer(0.02))


def network(features, labels, mode):
    training = mode == ie.ModeKeys.TRAIN
    hidden = layers.BatchNormalization()(layers.Dense(4)(features), training=training)
    y = layers.Dense(1)(layers.Dropout(0.25)(hidden, training=training))[:, 0]
    if mode == ie.ModeKeys.PREDICT:
        return ie.EstimatorSpec(mode, predictions=y)
    loss = jnp.mean((y - labels) ** 2)
    train_op = training and optimizers.GradientAccumulationOptimizer(descent(), 2).minimize(loss)
    metrics = {"label": ie.metrics.mean(labels), "output": ie.metrics.mean(y)}
    return ie.EstimatorSpec(mode, loss=loss, train_op=train_op or None, eval_metric_ops=metrics)


def pipeline(mode):
    return ie.IPUPipelineEstimatorSpec(
        mode,
        computational_stages=[
            lambda x, labels: (layers.Dense(4)(x), labels),
            lambda hidden, labels: jnp.mean((layers.Dense(1)(hidden)[:, 0] - labels) ** 2),
        ],
        gradient_accumulation_count=4,
        optimizer_function=lambda loss: ipu_ops.OptimizerFunctionOutput(descent(), loss),
    )


def weights(model, prefix):
    return {prefix + name: model.get_variable_value(name) for name in model.get_variable_names()}


def lagging():
    """Goes quiet on the second process, which is then ready for a shorter chunk than the first."""
    for i in range(24):
        time.sleep(0.3 * (i == 9) * jax.process_index())
        yield np.float32(i)


def programs():
    options(REPLICAS).configure_ipu_system()
    infeed, outfeed = ipu_ops.IPUInfeedQueue(lagging()), ipu_ops.IPUOutfeedQueue()

    def add(total, x):
        return total + x, outfeed.enqueue(total + x)

    def count_up():
        stop = 3 * ipu_ops.replication_index()
        i = ipu_ops.while_loop(lambda i: i < stop, lambda i: (i + 1, steps.enqueue(i)), [0])
        return ipu_ops.cross_replica_sum(i)

    steps = ipu_ops.IPUOutfeedQueue()
    return {
        "total": ipu_ops.compile(lambda: ipu_ops.repeat(6, add, [0.0], infeed)),
        "totals": outfeed.dequeue(),
        "count": ipu_ops.compile(count_up),
    }


def failed_check():
    """Only the last replica, on the second process, meets a bad id, in the third step."""
    options(REPLICAS).configure_ipu_system()
    table = ipu_ops.get_variable("table", initializer=np.zeros(3, "f4"))
    ids = Dataset.from_tensor_slices(np.int32([0, 1, 2, 2] * 2 + [0, 0, 0, 7] + [1] * 4))

    def step(id):
        return descent().minimize(ipu_ops.nn.embedding_lookup(table, id))

    try:
        ipu_ops.repeat(4, step, infeed_queue=ipu_ops.IPUInfeedQueue(ids))
    except ipu_ops.errors.InvalidArgumentError as error:
        return {"id is named": float("id 7 " in error.message), "table": table.numpy()}


def sharded():
    """Trains a table and its Adam state, of which each device holds a quarter."""
    config = options(REPLICAS)
    config.shard_across_replicas = "weights"
    config.configure_ipu_system()
    table = ipu_ops.get_variable("sharded", initializer=X[:72])
    optimizer = optimizers.CrossReplicaOptimizer(optimizers.AdamOptimizer(0.1))
    ids = ipu_ops.IPUInfeedQueue(Dataset.range(0, 72, 9))
    ipu_ops.repeat(2, lambda id: optimizer.minimize(jnp.sin(table[id]).sum()), infeed_queue=ids)
    held = ipu_ops.extend.Snapshot.view({"table": table}).variables["table"].array
    return {"sharded": ipu_ops.compile(lambda: table)[0], "part": held.addressable_data(0).shape}


def from_file(directory):
    """Returns results from a CSV file, and the share of its rows that this process mapped."""
    rows = np.random.default_rng(1).normal(size=(203, 3))
    path, mapped = directory / f"rows-{jax.process_index()}.csv", []
    np.savetxt(path, rows, delimiter=",", header="a,b,c", comments="")

    def split(batch):
        mapped.append(len(batch["a"]))
        return np.stack([batch["a"], batch["b"]], 1), batch["c"]

    def model_fn(features, labels, mode):
        y = layers.Dense(1)(features)[:, 0]
        if mode == ie.ModeKeys.PREDICT:
            return ie.EstimatorSpec(mode, predictions=y)
        loss = jnp.mean((y - labels) ** 2)
        return ie.EstimatorSpec(mode, loss=loss, train_op=descent().minimize(loss))

    def in_order():
        return Dataset.from_csv(path).batch(2).map(split)

    model = ie.IPUEstimator(model_fn, directory / "file", config(REPLICAS))
    model.train(lambda: Dataset.from_csv(path).shuffle(50).batch(2).map(split))
    found = {"file/loss": model.evaluate(in_order)["loss"], "file/y": list(model.predict(in_order))}
    return weights(model, "file/") | found, sum(mapped) / (3 * len(rows))


class Fault(ie.hooks.SessionRunHook):
    """Kills the last process at step 8."""

    def before_run(self, run_context):
        is_last = jax.process_index() == jax.process_count() - 1
        if is_last and run_context.session.run(ie.get_global_step()) == 8:
            os.kill(os.getpid(), signal.SIGKILL)


def train(directory, hooks=()):
    model = ie.IPUEstimator(network, directory, config(REPLICAS, save_checkpoints_steps=4))
    return model.train(shuffled, hooks, max_steps=STEPS)


def results(directory):
    model = train(directory / "network")
    piped = ie.IPUPipelineEstimator(pipeline, directory / "pipeline", config(2, shards=2))
    return {
        **weights(model, "network/"),
        **model.evaluate(batches),
        "predictions": list(model.predict(batches)),
        **weights(piped.train(shuffled, steps=8), "pipeline/"),
        **programs(),
        **failed_check(),
        **sharded(),
    }


def refusal():
    options(3).configure_ipu_system()
    try:
        ipu_ops.compile(lambda: 1.0)
    except ValueError as error:
        return str(error)


if __name__ == "__main__":
    directory = Path(sys.argv[1])
    if sys.argv[2:] == ["--fault"]:
        train(directory / "network", [Fault()])
    else:
        of_file, share = from_file(directory)
        assert 0.45 < share < 0.55, share
        found = {**results(directory), **of_file, "refusal": refusal()}
        np.savez(directory / f"{jax.process_index()}.npz", **found)
