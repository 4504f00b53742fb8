import jax
import numpy as np
from support import ipu_options
from tensorflow_loop_support import (
    Infeed,
    adam,
    compiled,
    examples,
    hidden,
    loss_of,
    plain_training,
    started,
    variables,
)
from tensorflow_support import X, assert_same_weights, tf
from tensorflow_table_support import compiled_programs

from ipu_estimator.tensorflow.graphs.variables import runtime_variable
from ipu_estimator.tensorflow.graphs.walking import variable_of
from ipu_ops.extend import Snapshot

# isort: split
from tensorflow.python import ipu

opts, pipelining = ipu.optimizers, ipu.pipelining_ops


def configure(ipus, devices):
    config = ipu_options(ipus, devices)
    config.optimizations.minimum_remote_tensor_size = 0
    config.configure_ipu_system()


def divided(named):
    """The names of the runtime's variables of which a device holds only a part."""
    arrays = {name: stored.array for name, stored in Snapshot.view(named).variables.items()}
    on_device = {name: x for name, x in arrays.items() if isinstance(x, jax.Array)}
    return {name for name, x in on_device.items() if x.addressable_shards[0].data.size < x.size}


def test_a_pipeline_divides_the_slots_and_keeps_the_weights():
    optimizer = opts.CrossReplicaOptimizer(adam())

    def pipeline():
        return pipelining.pipeline(
            [hidden, loss_of],
            gradient_accumulation_count=2,
            repeat_count=20,
            infeed_queue=infeed,
            optimizer_function=lambda loss: pipelining.OptimizerFunctionOutput(optimizer, loss),
            outfeed_mask=[True],
            replicated_optimizer_state_sharding=True,
        )

    configure(4, 4)
    with tf.Graph().as_default(), compiled_programs() as texts:
        infeed = Infeed(examples())
        train = compiled(pipeline)
        with started(infeed) as session:
            session.run(train)
            names = divided(session.ipu_runner._state.store.variables)
            assert_same_weights(variables(session), plain_training(adam, 2, 2)[1], 1e-4)
    assert {"hidden/kernel/Adam", "hidden/kernel/Adam_1", "logits/kernel/Adam"} <= names
    assert not {"hidden/kernel", "logits/kernel"} & names
    assert "reduce-scatter" in "".join(texts)


def test_keras_divides_the_slots_and_keeps_the_weights():
    def build(**options):
        model = tf.keras.Sequential([tf.keras.layers.Dense(1, kernel_initializer="ones")])
        optimizer = tf.keras.optimizers.SGD(0.01, momentum=0.9)
        model.compile(optimizer, tf.keras.losses.MeanSquaredError("sum"), **options)
        return model

    plain, x, y = build(run_eagerly=True), X[:32], X[:32, :1]
    plain.fit(x, y, batch_size=16, shuffle=False, verbose=0)
    configure(2, 2)
    with ipu.ipu_strategy.IPUStrategy().scope():
        model = build(steps_per_execution=4)
        model.set_gradient_accumulation_options(2, replicated_optimizer_state_sharding=True)
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    own = {"kernel": model.weights[0], "momentum": model.optimizer.momentums[0]}
    named = {name: runtime_variable(variable_of(x.handle)) for name, x in own.items()}
    assert divided(named) == {"momentum"}
    np.testing.assert_allclose(model.get_weights()[0], plain.get_weights()[0], atol=1e-5)


def test_scattering_and_exchanging_gather_nothing():
    def exchange():
        x = tf.range(4.0) + 10 * tf.cast(ipu.replication_ops.replication_index(), tf.float32)
        swapped = ipu.all_to_all_op.all_to_all(tf.reshape(x, [2, 2]), 0, 1, 2)
        return ipu.reduce_scatter_op.reduce_scatter(x, 2), swapped

    configure(2, 2)
    with tf.Graph().as_default(), compiled_programs() as texts:
        results = compiled(exchange)
        with started() as session:
            assert [x.tolist() for x in session.run(results)] == [[10, 12], [[0, 1, 10, 11]]]
    text = "".join(texts)
    assert "reduce-scatter" in text and "all-to-all" in text and "all-gather" not in text
