"""Each mistake is reported before anything runs."""

import numpy as np
import pytest
from support import configure

import ipu_ops
from ipu_ops import (
    IPUOutfeedMode,
    IPUOutfeedQueue,
    OptimizerFunctionOutput,
    PipelineSchedule,
    PipelineStageOptions,
    Variable,
    errors,
    optimizers,
)

FORWARD = "forward_propagation_stages_poplar_options"
BACKWARD = "backward_propagation_stages_poplar_options"
SERIAL = {"batch_serialization_iterations": 2}


def same(x):
    return x


def descend(loss):
    return OptimizerFunctionOutput(optimizers.SGD(1.0), loss)


def run(**options):
    configure(2)
    defaults = {
        "computational_stages": [lambda x: x * ipu_ops.get_variable("w", initializer=2.0), same],
        "gradient_accumulation_count": 2,
        "inputs": [1.0],
        "outfeed_queue": IPUOutfeedQueue(),
    }
    ipu_ops.pipeline(**defaults | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gradient_accumulation_count": None}, "Give `gradient_accumulation_count`"),
        ({"pipeline_depth": 2}, "not both"),
        ({"gradient_accumulation_count": 0}, "gradient_accumulation_count.*0"),
        ({"repeat_count": -1}, "repeat_count.*-1"),
        ({"batch_serialization_iterations": 0}, "batch_serialization_iterations.*0"),
        ({"computational_stages": [same]}, "at least 2 stages, got 1"),
        ({"device_mapping": [0, 1, 1]}, "3 entries.*2 stages"),
        ({"device_mapping": [0, [0, 1]]}, "Stage 1 has 1 functions.*2 shards"),
        ({"device_mapping": [0, -1]}, "negative"),
        ({FORWARD: [PipelineStageOptions()]}, f"{FORWARD}` has 1 entries.*2 stages"),
        ({BACKWARD: [PipelineStageOptions()] * 3}, f"{BACKWARD}` has 3 entries.*2 stages"),
        ({"outfeed_mask": [True, False], "optimizer_function": descend}, "2 entries.*1 outputs"),
        ({"outfeed_queue": None}, "no `outfeed_queue`"),
        ({"outfeed_loss": True}, "`outfeed_loss`.*needs an `optimizer_function`"),
        ({"outfeed_mask": [True]}, "`outfeed_mask`.*needs an `optimizer_function`"),
        ({"outfeed_mask": [True], "outfeed_loss": True, "optimizer_function": descend}, "not both"),
        ({"accumulate_outfeed": True, "outfeed_queue": None}, "mode ALL"),
        ({"reduction_method": None}, "SUM, MEAN, RUNNING_MEAN"),
        (SERIAL | {"reduction_method": "mean"}, "SUM, got MEAN"),
        ({"computational_stages": [same, same], "optimizer_function": descend}, "no variables"),
        (
            {"replicated_optimizer_state_sharding": True, "offload_weight_update_variables": False},
            "needs `offload_weight_update_variables`",
        ),
    ],
)
def test_wrong_values(options, message):
    with pytest.raises(ValueError, match=message):
        run(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"computational_stages": same}, "list or tuple of functions"),
        ({"computational_stages": [same, 3]}, "Stage 1 must be a function"),
        ({"computational_stages": [same, lambda x, y: x]}, "Stage 1"),
        ({"computational_stages": [[same, lambda x: {"x": x}], same]}, "stage 0.*not dicts"),
        ({"gradient_accumulation_count": 2.5}, "gradient_accumulation_count"),
        ({"device_mapping": 1}, "`device_mapping` must be a list or tuple"),
        ({"device_mapping": [0, 1.0]}, "must hold integers"),
        ({"infeed_queue": [1.0]}, "IPUInfeedQueue"),
        ({"outfeed_queue": []}, "IPUOutfeedQueue"),
        ({"pipeline_schedule": "Grouped"}, "PipelineSchedule"),
        ({"recomputation_mode": 1}, "RecomputationMode"),
        ({FORWARD: PipelineStageOptions()}, "list or tuple"),
        ({FORWARD: [{}, {}]}, "PipelineStageOptions, got dict"),
        ({BACKWARD: [1, 2]}, "PipelineStageOptions, got int"),
        ({"weight_update_poplar_options": {}}, "PipelineStageOptions"),
        ({"optimizer_function": optimizers.SGD(1.0)}, "must be a function"),
        ({"optimizer_function": same}, "must return an OptimizerFunctionOutput"),
        ({"optimizer_function": lambda: None}, "`optimizer_function`"),
        ({"optimizer_function": lambda loss: OptimizerFunctionOutput("sgd", loss)}, "ptimizer"),
        ({"optimizer_function": lambda _: descend("loss")}, "`loss` must be"),
    ],
)
def test_wrong_types(options, message):
    with pytest.raises(TypeError, match=message):
        run(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"continuous_weight_updates": True}, "weights are fixed"),
        (SERIAL | {"pipeline_schedule": PipelineSchedule.Grouped}, "Sequential"),
        (SERIAL | {"device_mapping": [0, 1]}, "one shard"),
    ],
)
def test_what_is_not_implemented(options, message):
    with pytest.raises(NotImplementedError, match=message):
        run(**options)


def test_hints_and_numpy_integers_are_accepted():
    outfeed, hint = IPUOutfeedQueue(), PipelineStageOptions(matmul_options={"partialsType": "half"})
    hints = {FORWARD: [hint, [hint]], BACKWARD: (hint, hint), "offload_activations": True}
    counts = {"gradient_accumulation_count": np.int64(3), "device_mapping": list(np.arange(2))}
    run(outfeed_queue=outfeed, **hints, **counts)
    assert outfeed.dequeue().tolist() == [2, 2, 2]


def test_an_accumulated_outfeed_needs_mode_all():
    with pytest.raises(ValueError, match="mode ALL"):
        run(accumulate_outfeed=True, outfeed_queue=IPUOutfeedQueue(IPUOutfeedMode.LAST))


@pytest.mark.parametrize("wrap", [same, optimizers.CrossReplicaOptimizer])
def test_the_optimizer_must_not_accumulate(wrap):
    opt = wrap(optimizers.GradientAccumulationOptimizerV2(optimizers.SGD(1.0), 2))
    with pytest.raises(ValueError, match="accumulates gradients by itself"):
        run(optimizer_function=lambda loss: OptimizerFunctionOutput(opt, loss))


@pytest.mark.parametrize(
    "use", [lambda w, x: w * x, lambda w, x: ipu_ops.repeat(2, lambda y: w * y, [x])]
)
def test_a_variable_belongs_to_one_shard(use):
    w = Variable(1.0, name="tied")
    with pytest.raises(errors.UnimplementedError, match=r"Stage 0.*stage 2.*tied.*device_mapping"):
        run(
            computational_stages=[lambda x: w * x, same, lambda x: use(w, x)],
            device_mapping=[0, 0, 1],
        )


def test_the_stages_must_fit_the_ipus():
    with pytest.raises(errors.InternalError, match=r"3 shards.*4 IPUs.*has 2"):
        run(device_mapping=[0, 2])


@pytest.mark.parametrize("name", ["gradient_accumulation_count", "repeat_count"])
def test_counts_must_not_differ_between_replicas(name, devices):
    def program():
        counts = {"gradient_accumulation_count": 1, name: ipu_ops.replication_index() + 1}
        ipu_ops.pipeline([same, same], inputs=[1.0], outfeed_queue=IPUOutfeedQueue(), **counts)

    configure(4, devices)
    with pytest.raises(errors.UnimplementedError, match="same on all replicas"):
        ipu_ops.compile(program)


def test_stages_on_two_devices_must_not_read_one_infeed():
    def stage(x):
        return x + infeed._dequeue()

    configure(2, devices=2)
    infeed = ipu_ops.IPUInfeedQueue(ipu_ops.Dataset.range(9))
    with pytest.raises(errors.UnimplementedError, match="read one infeed"):
        ipu_ops.pipeline([stage, stage], 2, inputs=[0], outfeed_queue=IPUOutfeedQueue())


def test_a_repeat_count_in_the_place_of_the_dtype_is_named():
    with pytest.raises(TypeError, match="gradient_accumulation_dtype"):
        ipu_ops.pipeline([abs, abs], 4, 2)


@pytest.mark.parametrize("place", [1, 2])
def test_a_none_moves_no_later_output_up(place):
    missing = []

    def first(x):
        return [None if i == place else x for i in range(3)]

    def second(x, y=None, z=None):
        missing.append([x is None, y is None, z is None].index(True))
        return x

    run(computational_stages=[first, second])
    assert missing == [place]
