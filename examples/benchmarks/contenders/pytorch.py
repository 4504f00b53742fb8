"""Eager PyTorch: channels last, fused optimizers, and batches indexed from resident tensors."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from worker import Clock, Job, shuffled_rows


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(True), nn.Linear(128, 10))


def cnn() -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.ReLU(True), nn.MaxPool2d(2))

    return nn.Sequential(stage(1, 16), stage(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def normalized(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=0.01))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        first, second = normalized(inputs, outputs, 3, stride), normalized(outputs, outputs, 3, 1)
        self.branch = nn.Sequential(first, nn.ReLU(True), second)
        self.shortcut = nn.Identity() if stride == 1 else normalized(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def resnet8() -> nn.Module:
    blocks = Residual(16, 16), Residual(16, 32), Residual(32, 64)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    return nn.Sequential(normalized(3, 16, 3, 1), nn.ReLU(True), *blocks, *head)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.LayerNorm(128), nn.Linear(128, 3 * 128))
        self.merge = nn.Linear(128, 128)
        hidden = nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128)
        self.perceptron = nn.Sequential(nn.LayerNorm(128), *hidden)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, 4, 32)).permute(2, 0, 3, 1, 4)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(95, 128), nn.Embedding(64, 128)
        self.rest = nn.Sequential(Block(), Block(), nn.LayerNorm(128), nn.Linear(128, 95))

    def forward(self, characters: Tensor) -> Tensor:
        return self.rest(self.characters(characters) + self.positions.weight).flatten(0, 1)


MODELS = {
    "mlp": (mlp, torch.optim.SGD, {"lr": 0.05}),
    "cnn": (cnn, torch.optim.Adam, {"lr": 1e-3}),
    "resnet8": (resnet8, torch.optim.SGD, {"lr": 0.05, "momentum": 0.9}),
    "transformer": (Transformer, torch.optim.Adam, {"lr": 1e-3}),
}


def initialize_as_flax(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding):
        nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        if getattr(module, "bias", None) is not None:
            nn.init.zeros_(module.bias)


def train(job: Job, clock: Clock) -> None:
    device = "cuda" if job.gpu else "cpu"
    if job.gpu:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
        torch.backends.cudnn.benchmark = True
    torch.manual_seed(0)
    build, make_optimizer, settings = MODELS[job.model]
    model = build().apply(initialize_as_flax).to(device, memory_format=torch.channels_last)
    optimizer = make_optimizer(model.parameters(), fused=True, **settings)
    features, labels = (torch.from_numpy(array).to(device) for array in job.arrays())
    labels = labels.long()
    for loop in shuffled_rows(len(labels), job.loop, job.batch_size):
        for step, rows in enumerate(torch.from_numpy(loop).to(device), start=1):
            x, y = features.index_select(0, rows), labels.index_select(0, rows)
            logits = model(x.permute(0, 3, 1, 2) if x.ndim == 4 else x)
            loss = functional.cross_entropy(logits, y.flatten())
            (loss / job.accumulation if job.accumulation > 1 else loss).backward()
            if step % job.accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
        clock.tick(loss.item())  # Also waits for the update, which is on the same stream.
