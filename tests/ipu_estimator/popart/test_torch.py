"""`popart.torch`, against PyTorch's own training."""

import copy

import numpy as np
import onnx
import pytest
from popart_support import assert_trees_close, device, options_of, run

from ipu_estimator import popart

torch = pytest.importorskip("torch")
nn, optim = torch.nn, torch.optim

BATCH, BATCHES = 4, 3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def network(*last):
    return nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3), *last)


def data():
    return torch.randn(BATCH * BATCHES, 5), torch.randint(3, [BATCH * BATCHES])


def training(module, x, y, optimizer, loss, ipus=1, batches=BATCHES, **keywords):
    session = popart.torch.TrainingSession(
        module, x, y, optimizer, loss, device(ipus), BATCH, batches, **keywords
    )
    session.prepareDevice()
    session.weightsFromHost()
    return session


def train_in_torch(module, x, y, optimizer, loss, batch=BATCH):
    losses = []
    for inputs, targets in zip(x.split(batch), y.split(batch), strict=True):
        optimizer.zero_grad()
        value = loss(module(inputs), targets)
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return np.array(losses)


def assert_same_weights(session, module, names=None):
    names = names or dict(module.named_parameters())
    expected = {name: module.state_dict()[name].numpy() for name in names}
    actual = {name: np.zeros_like(value) for name, value in expected.items()}
    session.weightsToHost()
    session.readWeights(popart.PyWeightsIO(actual))
    assert_trees_close(actual, expected)


def assert_trains_as_torch(module, x, y, optimizer, loss, names=None):
    session = training(module, x, y, optimizer, loss)
    anchors = session.initAnchorArrays()
    session.run("step", x, y)
    assert_trees_close(anchors["loss_0"], train_in_torch(module, x, y, optimizer, loss))
    assert_same_weights(session, module, names)
    return session


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("SGD", {"momentum": 0.9}),
        ("SGD", {"momentum": 0.9, "nesterov": True}),
        ("Adam", {"betas": (0.8, 0.9)}),
        ("AdamW", {}),
        ("RMSprop", {"centered": True, "momentum": 0.5, "alpha": 0.9}),
        ("Adagrad", {}),
        ("Adadelta", {"rho": 0.5, "eps": 0.1}),
    ],
)
def test_optimizers(kind, settings):
    module = network()
    optimizer = getattr(optim, kind)(module.parameters(), 0.05, weight_decay=0.1, **settings)
    for _ in range(2):  # The second session starts from the optimizer's state.
        assert_trains_as_torch(module, *data(), optimizer, nn.CrossEntropyLoss())


@pytest.mark.parametrize(
    "loss",
    [nn.L1Loss(), nn.MSELoss(reduction="sum"), nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3]))],
    ids=str,
)
def test_losses(loss):
    module, (x, y) = network(), data()
    y = y if isinstance(loss, nn.CrossEntropyLoss) else torch.randn(len(x), 3)
    assert_trains_as_torch(module, x, y, optim.SGD(module.parameters(), 0.05), loss)


def test_nll_takes_probabilities_and_sums():
    module, (x, y) = network(nn.Softmax(1)), data()
    optimizer = optim.SGD(module.parameters(), 0.1)
    session = training(module, x, y, optimizer, nn.NLLLoss(ignore_index=1))
    anchors = session.initAnchorArrays()
    session.run("step", x, y)

    def loss(p, labels):
        return nn.functional.nll_loss(p.log(), labels, ignore_index=1, reduction="sum")

    assert_trees_close(anchors["loss_0"].sum(1), train_in_torch(module, x, y, optimizer, loss))
    assert_same_weights(session, module)
    assert anchors["target_0"].dtype == np.int32
    assert anchors["target_0"].tolist() == y.reshape(BATCHES, BATCH).tolist()


def test_nll_of_log_probabilities_is_pytorchs():
    module = network(nn.LogSoftmax(1))
    assert_trains_as_torch(module, *data(), optim.SGD(module.parameters(), 0.1), nn.NLLLoss())


def test_groups_frozen_weights_and_a_new_rate():
    module, (x, y), loss = network(), data(), nn.CrossEntropyLoss()
    module[0].bias.requires_grad = False
    groups = [{"params": module[0].parameters()}, {"params": [module[2].weight], "lr": 0.5}]
    optimizer, names = optim.SGD(groups, 0.1), ["0.weight", "2.weight"]
    session = assert_trains_as_torch(module, x, y, optimizer, loss, names)
    optim.lr_scheduler.ConstantLR(optimizer, 0.3)
    session.updateOptimizerFromHost(optimizer)
    session.run("step", x, y)
    train_in_torch(module, x, y, optimizer, loss)
    assert_same_weights(session, module, names)


def test_batch_norm_trains_and_the_module_is_untouched():
    module = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.Flatten())
    x, y, loss = torch.randn(BATCH * BATCHES, 1, 4, 4), data()[1], nn.CrossEntropyLoss()
    optimizer, before = optim.SGD(module.parameters(), 0.1), copy.deepcopy(module.state_dict())
    training(module, x, y, optimizer, loss).run("step", x, y)
    torch.testing.assert_close(module.state_dict(), before)
    assert_trains_as_torch(module, x, y, optimizer, loss, ["0.weight", "1.bias", "1.running_mean"])


def test_dropout_is_on_in_training():
    module, (x, y) = network(nn.Dropout(0.5)), data()
    session = training(module, x, y, popart.ConstSGD(0.1), nn.CrossEntropyLoss())
    anchors = session.initAnchorArrays()
    session.run("step", x, y)
    assert 0.1 < (anchors["output_0"] == 0).mean() < 0.9


def test_replicas_sum_their_gradients():
    module, (x, y), loss = network(), data(), nn.CrossEntropyLoss(reduction="sum")
    optimizer = optim.SGD(module.parameters(), 0.1)
    session = training(module, x, y, optimizer, loss, 3, 1, userOptions=options_of(replicas=3))
    session.run("step", x, y)
    train_in_torch(module, x, y, optimizer, loss, batch=len(x))
    assert_same_weights(session, module)


def test_inference_with_several_tensors():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network(nn.Dropout(0.5))

        def forward(self, unused, x):
            return self.net(x).square().sum(1), self.net(x)

    module, (x, y) = Pair(), data()
    session = popart.torch.InferenceSession(
        module, (y, x), None, torch.zeros(()), device(), BATCH, BATCHES
    )
    assert module.training
    session.prepareDevice()
    anchors = session.initAnchorArrays()
    session.run("step", y, x)
    total, logits = (t.detach().unflatten(0, (BATCHES, -1)).numpy() for t in module.eval()(y, x))
    assert_trees_close(anchors, {"output_0": total, "output_1": logits, "loss_0": total})
    with pytest.raises(popart.popart_exception, match=r"a name and then .*input_1"):
        session.run(y, x)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: {"torchModel": "net.onnx"}, "must be a torch.nn.Module"),
        (lambda m: {"batch_size": 5}, r"shape \[12, 5\].* which is 5"),
        (lambda m: {"targets": None}, "loss_0 needs target_0"),
        (lambda m: {"losses": "mse"}, "must be a PyTorch loss"),
        (lambda m: {"optimizer": optim.LBFGS(m.parameters())}, "AdamW.* got LBFGS"),
        (lambda m: {"optimizer": optim.Adam(m.parameters(), amsgrad=True)}, "no `amsgrad`"),
        (lambda m: {"optimizer": optim.SGD(network().parameters())}, "trains none"),
    ],
)
def test_mistakes(change, message):
    module, (x, y) = network(), data()
    arguments = {"torchModel": module, "inputs": x, "targets": y, "losses": nn.NLLLoss()}
    arguments |= {"optimizer": popart.ConstSGD(0.1), "deviceInfo": device()}
    with pytest.raises(popart.popart_exception, match=message):
        popart.torch.TrainingSession(**arguments | change(module))


def test_a_writer_agrees_with_a_session_on_its_file(tmp_path):
    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, inputs):
            logits = self.net(inputs[0])
            return nn.functional.cross_entropy(logits, inputs[1]), logits

    shapes, path = popart.InputShapeInfo(), tmp_path / "my modèl.onnx"
    shapes.add("x", popart.TensorInfo("FLOAT", [BATCH, 5]))
    shapes.add("y", popart.TensorInfo("INT32", [BATCH]))
    sgd = popart.SGD({"defaultMomentum": (0.9, True), "defaultWeightDecay": (0.1, True)})
    flow = popart.DataFlow(BATCHES, ["loss", "logits"])
    writer = popart.torch.torchwriter.PytorchNetWriter(
        ["x", "y"], ["loss", "logits"], sgd, flow, shapes, WithLoss(), BATCH
    )
    writer.saveModel(path)
    assert onnx.load(path).graph.input[1].type.tensor_type.elem_type == onnx.TensorProto.INT32
    inputs = {name: tensor.numpy() for name, tensor in zip("xy", data(), strict=True)}

    session = popart.InferenceSession(path, flow, device())
    session.prepareDevice()
    expected = {name: np.stack(rows) for name, rows in writer.infer(inputs).items()}
    assert_trees_close(run(session, inputs), expected)

    session = popart.TrainingSession(path, flow, "loss", sgd, device())
    session.prepareDevice()
    session.weightsFromHost()
    for _ in range(2):
        run(session, inputs)
        writer.train(inputs)
    assert_same_weights(session, writer.module)
