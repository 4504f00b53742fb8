"""Keras 3's `fit`, compiled by JAX. No callback runs between steps, as that would make it wait."""

import functools

import keras
from contenders import keras_models
from worker import Clock, Job, shuffled_batches

OPTIMIZERS = {
    "mlp": functools.partial(keras.optimizers.SGD, 0.05),
    "cnn": functools.partial(keras.optimizers.Adam, 1e-3),
    "resnet8": functools.partial(keras.optimizers.SGD, 0.05, momentum=0.9),
    "transformer": functools.partial(keras.optimizers.Adam, 1e-3),
}


def train(job: Job, clock: Clock, *, many: bool = False) -> None:
    keras.utils.set_random_seed(0)
    arrays = job.arrays()
    model = keras_models.build(job.model, arrays[0])
    accumulation = job.accumulation if job.accumulation > 1 else None
    model.compile(
        OPTIMIZERS[job.model](gradient_accumulation_steps=accumulation),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=job.loop if many else 1,
        jit_compile=True,
    )
    steps = job.loop * (5 if job.loop >= 100 else 1)  # Quick steps must outweigh an epoch's cost.
    tick = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: clock.tick(logs["loss"], steps)
    )
    batches = shuffled_batches(arrays, job.batch_size)
    options = {"steps_per_epoch": steps, "shuffle": False, "verbose": 0}
    model.fit(batches, epochs=10**9, callbacks=[tick], **options)


train_many = functools.partial(train, many=True)
