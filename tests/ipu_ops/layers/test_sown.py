"""What Flax modules `sow`."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import ipu_ops
from ipu_ops.layers import Flax
from ipu_ops.optimizers import SGD

# nnx.Module.sow says that it is on its way out, but models use it.
pytestmark = pytest.mark.filterwarnings("ignore:.*sow:DeprecationWarning")

SUMMING = {"reduce_fn": jnp.add, "init_fn": lambda: 0.0}


class Linen(nn.Module):
    """Gives `w * x`, and sows the penalty `w**2`."""

    place: tuple = ("losses", "size")
    is_summed: bool = False

    @nn.compact
    def __call__(self, x, _=None):
        w = self.param("w", lambda _: jnp.float32(2))
        self.sow(*self.place, w**2, **SUMMING if self.is_summed else {})
        self.sow("intermediates", "input", x)
        return w * x, None


class Loss(nnx.Variable):
    pass


class Nnx(nnx.Module):
    def __init__(self, how):
        self.w, self.how = nnx.Param(jnp.float32(2)), how
        if how == "assigned":
            self.size = Loss(jnp.float32(0))
        if how == "run before":
            self(jnp.float32(0))

    def __call__(self, x):
        if self.how == "assigned":
            self.size[...] += self.w[...] ** 2
        else:
            options = SUMMING if self.how == "summed" else {}
            self.sow(nnx.Intermediate, "size_loss", self.w[...] ** 2, **options)
        return self.w[...] * x, None


def scanned(**axes):
    return nn.scan(Linen, {"params": 0} | axes, split_rngs={"params": True}, length=2)()


MODULES = {
    "linen": Linen,
    "linen summed": lambda: Linen(is_summed=True),
    "linen intermediate": lambda: Linen(("intermediates", "size_loss")),
    "linen remat": lambda: nn.remat(Linen)(),
    **{
        f"nnx {how}": lambda how=how: Nnx(how)
        for how in ("sown", "summed", "assigned", "run before")
    },
}
every_module = pytest.mark.parametrize("make", MODULES.values(), ids=MODULES)


@every_module
def test_a_sown_loss_is_this_steps_own_and_has_a_gradient(make):
    layer, outfeed = Flax(make(), "net"), ipu_ops.IPUOutfeedQueue()

    def step():
        y, _ = layer(jnp.float32(1))
        loss = y + sum(layer.losses)
        return outfeed.enqueue(loss), SGD(0.1).minimize(loss)

    ipu_ops.repeat(2, step)
    np.testing.assert_allclose(outfeed.dequeue(), [2 + 4, 1.5 + 2.25])
    assert float(layer.trainable_variables[0]) == pytest.approx(1.5 - 0.1 * (1 + 3))


@every_module
def test_training_without_reading_a_sown_loss_is_refused(make):
    layer = Flax(make(), "net")
    with pytest.raises(ValueError, match=r"size.* in the layer 'net'.*sum\(layer.losses\)"):
        ipu_ops.compile(lambda x: SGD().minimize(layer(x)[0]), [1.0])
    assert ipu_ops.compile(lambda x: layer(x)[0], [1.0]) == [2]


def test_each_calls_losses_must_be_read():
    layer = Flax(Linen())
    with pytest.raises(ValueError, match="After each call"):
        ipu_ops.compile(lambda x: SGD().minimize(layer(layer(x)[0])[0] + sum(layer.losses)), [1.0])


def test_other_sown_values_are_those_of_the_last_call():
    layer = Flax(Linen())
    for x in (3.0, 5.0):
        layer(np.array(x))
    assert layer.sown == {"losses/size": (4,), "intermediates/input": (5,)}
    assert [variable.name for variable in layer.variables] == ["linen/w"]


def test_a_summed_value_that_is_no_loss_is_state():
    layer = Flax(Linen(("totals", "size"), is_summed=True))
    layer(np.array(1.0))
    before = float(layer.variables[1])
    layer(np.array(1.0))
    assert (float(layer.variables[1]) - before, layer.losses) == (4, [])


def test_scan_stacks_losses_and_may_not_drop_them():
    layer = Flax(scanned(losses=0))
    layer(np.array(1.0), None)
    assert layer.losses == [4 + 4]
    with pytest.raises(ValueError, match=r"'losses/size'.*variable_axes"):
        Flax(scanned())(np.array(1.0), None)
