"""PyTorch, eager or compiled: channels last, fused optimizers, and batches of resident tensors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from contenders import pytorch_networks as networks
from torch import Tensor, nn, optim
from torch.nn import functional
from worker import Clock, Job, shuffled_rows


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


class Workload(NamedTuple):
    network: Callable[..., nn.Module]
    optimizer: Callable[..., optim.Optimizer]
    loss: Callable[[Tensor, Tensor], Tensor] = cross_entropy


MOMENTUM = functools.partial(optim.SGD, lr=0.05, momentum=0.9)
WORKLOADS = {
    "mlp": Workload(networks.mlp, functools.partial(optim.SGD, lr=0.05)),
    "cnn": Workload(networks.cnn, optim.Adam),
    "resnet8": Workload(networks.residual, MOMENTUM),
    "transformer": Workload(networks.transformer, optim.Adam),
    "residual": Workload(networks.residual, MOMENTUM),
    "separable": Workload(networks.separable, MOMENTUM),
    "conv1d": Workload(networks.conv1d, optim.Adam),
    "lstm": Workload(
        networks.LSTM,
        functools.partial(optim.Adam, lr=2e-3),
        lambda logits, labels: cross_entropy(logits, labels.T),
    ),
    "decoder": Workload(networks.Decoder, optim.AdamW),
    "click": Workload(
        networks.Click,
        functools.partial(optim.Adagrad, lr=0.05, initial_accumulator_value=0.1),
        functional.binary_cross_entropy_with_logits,
    ),
}


def make_optimizers(work: Workload, model: nn.Module) -> list[optim.Optimizer]:
    """A fused optimizer takes no sparse gradient, so a table has its own."""
    if isinstance(model, networks.Click):
        fused = model.table.weight.is_cpu
        dense = work.optimizer(model.perceptron.parameters(), fused=fused)
        return [dense, work.optimizer(model.table.parameters())]
    return [work.optimizer([p for p in model.parameters() if p.requires_grad], fused=True)]


def cache_state() -> str:
    missed = torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"]
    return f"Inductor's cache was {'cold' if missed else 'warm'}"


def train(job: Job, clock: Clock, *, compiled: bool = False) -> None:
    device = "cuda" if job.gpu else "cpu"
    if job.gpu:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = True
    torch.set_flush_denormal(True)  # As XLA does.
    torch.manual_seed(0)
    work = WORKLOADS[job.model]
    model = work.network(**job.sizes).apply(networks.initialize_as_flax)
    model = model.to(device, memory_format=torch.channels_last)
    optimizers = make_optimizers(work, model)
    *features, labels = (torch.from_numpy(array).to(device) for array in job.arrays())
    arrays = labels if labels.is_floating_point() else labels.long(), *features

    def loss_of(y: Tensor, *x: Tensor) -> Tensor:
        return work.loss(model(*x), y)

    if compiled:
        loss_of = torch.compile(loss_of, dynamic=False)
        if isinstance(model, networks.Click):  # A compiled graph cannot give a sparse gradient.
            model.table.forward = torch.compiler.disable(model.table.forward)
    for loop in shuffled_rows(len(labels), job.loop, job.batch_size):
        for step, rows in enumerate(torch.from_numpy(loop).to(device), start=1):
            loss = loss_of(*(array.index_select(0, rows) for array in arrays))
            (loss / job.accumulation if job.accumulation > 1 else loss).backward()
            if step % job.accumulation == 0:
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        clock.remark = cache_state() if compiled else ""
        clock.tick(loss.item())  # Also waits for the update, which is on the same stream.


train_compiled = functools.partial(train, compiled=True)
