"""A front end's view of `Program`: its keyword arguments, and what it tells observers."""

import jax
import numpy as np
import pytest

import ipu_ops
from ipu_ops import errors
from ipu_ops.devices.system import IPUConfig, System
from ipu_ops.execution import observers
from ipu_ops.program.program import Program

SCALAR = jax.ShapeDtypeStruct((), np.float32)


class Log(observers.Observer):
    def __init__(self):
        self.events = []

    def is_enabled(self):
        return not System.current().is_configured

    def before_compile(self, program, executable):
        self.events.append(("compile", program.name))

    def before_load(self, program, executable, sent):
        self.events.append(("load", [array.size for _, array in sent]))

    def before_run(self, program, executable, sent):
        self.events.append(("run", len(sent)))

    def after_run(self, program, executable, results):
        self.events.append(("results", list(map(float, results))))

    def copied_to_host(self, label, array):
        self.events.append(("read", float(array)))


def test_an_enabled_observer_sees_compilations_runs_and_transfers(monkeypatch):
    monkeypatch.setattr(observers, "_observers", [])
    total = ipu_ops.Variable(1.0, name="total")

    def add(x):
        total.assign_add(x)
        return [2 * x], None

    program = Program(add, [SCALAR], owner=add, name="add")
    observers.register(log := Log())
    program.compile()
    program(np.float32(2))
    program(np.float32(3))  # The variable is on the device by now, so only the argument is sent.
    program.wait()
    total.numpy()
    with System(IPUConfig()).applied():
        program(np.float32(4))
    runs = [("run", 2), ("results", [4]), ("run", 1), ("results", [6])]
    assert log.events == [("compile", "add"), *runs, ("read", 6)]


def test_loading_is_not_a_run(monkeypatch):
    monkeypatch.setattr(observers, "_observers", [])
    table = ipu_ops.Variable(np.ones(1 << 18, np.float32))
    program = Program(lambda: ([table[0]], None), [], owner=None)
    observers.register(log := Log())
    program.load()
    program()
    assert log.events == [("load", [1 << 18]), ("run", 0), ("results", [1])]


@pytest.mark.parametrize(("single_replica", "running"), [(False, 2), (True, 1)])
def test_keywords_choose_the_replicas(single_replica, running):
    options = {"replicas": 2, "single_replica": single_replica}
    program = Program(lambda x: ([x], None), [SCALAR], owner=None, **options)
    assert (program.replicas, program.layout.replicas, program.shards) == (2, running, 1)


def test_a_front_end_can_waive_the_memory_limit():
    config = IPUConfig()
    config.ipu_model.tiles_per_ipu, config.ipu_model.enforce_memory = 1, True
    types = [jax.ShapeDtypeStruct((1 << 20,), np.float32)]
    with System(config).applied():
        Program(lambda x: ([x + 1], None), types, owner=None, enforce_memory=False).compile()
        with pytest.raises(errors.ResourceExhaustedError):
            Program(lambda x: ([x + 1], None), types, owner=None).compile()
