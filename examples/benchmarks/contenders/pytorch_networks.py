"""The networks of `networks.py` in PyTorch. Each takes a batch as Flax's does, channels last."""

import itertools
from collections.abc import Sequence

import torch
from synthetic import NUMBERS
from torch import Tensor, nn
from torch.nn import functional


class ChannelsLast(nn.Sequential):
    """Layers over images or signals, which it views with channels first and does not copy.

    A signal becomes an image of one row, since `nn.Conv1d` has no channels-last format.
    """

    def forward(self, x: Tensor) -> Tensor:
        return super().forward((x[:, None] if x.ndim == 3 else x).permute(0, 3, 1, 2))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(True), nn.Linear(128, 10))


def cnn() -> nn.Module:
    def stage(inputs: int, outputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 1, 1), nn.ReLU(True), nn.MaxPool2d(2))

    return ChannelsLast(stage(1, 16), stage(16, 32), nn.Flatten(), nn.Linear(32 * 7 * 7, 10))


def normalized(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=0.01))


def classifier(width: int) -> nn.Module:
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, size: int, stride: int) -> None:
        super().__init__()
        first, second = normalized(inputs, outputs, size, stride), normalized(outputs, outputs, 3)
        self.branch = nn.Sequential(first, nn.ReLU(True), second)
        self.shortcut = nn.Identity() if stride == 1 else normalized(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


def residual(
    stem: int = 3, widths: Sequence[int] = (16, 32, 64), kernels: Sequence[int] = (3, 3, 3)
) -> nn.Module:
    blocks = map(ResidualBlock, [widths[0], *widths], widths, kernels, (1, 2, 2))
    first = normalized(3, widths[0], stem), nn.ReLU(True)
    return ChannelsLast(*first, *blocks, classifier(widths[-1]))


def separable(widths: Sequence[int], kernels: Sequence[int]) -> nn.Module:
    def block(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
        depthwise = normalized(inputs, inputs, size, stride, groups=inputs), nn.ReLU(True)
        return nn.Sequential(*depthwise, normalized(inputs, outputs, 1), nn.ReLU(True))

    blocks = map(block, widths, widths[1:], kernels, (1, 2, 1, 2, 1))
    return ChannelsLast(normalized(3, widths[0], 3), nn.ReLU(True), *blocks, classifier(widths[-1]))


def conv1d(channels: int, widths: Sequence[int], kernels: Sequence[int]) -> nn.Module:
    layers = []
    for inputs, outputs, size in zip([channels, *widths], widths, kernels, strict=False):
        conv = nn.Conv2d(inputs, outputs, (1, size), padding=(0, size // 2))
        layers += nn.MaxPool2d((1, 2)), conv, nn.ReLU(True)
    return ChannelsLast(*layers[1:], classifier(widths[-1]))


class LSTM(nn.Module):
    def __init__(self, vocabulary: int, embedding: int, width: int, layers: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, embedding)
        self.lstm = nn.LSTM(embedding, width, layers)
        self.head = nn.Linear(width, vocabulary)
        for layer in range(layers):  # Flax has one bias where PyTorch has two.
            getattr(self.lstm, f"bias_ih_l{layer}").requires_grad_(False)

    def forward(self, tokens: Tensor) -> Tensor:
        """Gives the logits with time first, which is how the LSTM's kernel works."""
        return self.head(self.lstm(self.tokens(tokens.T))[0])


class DecoderBlock(nn.Module):
    def __init__(self, width: int, heads: int, activation: nn.Module) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width, 1e-6), nn.Linear(width, 3 * width))
        self.merge = nn.Linear(width, width)
        hidden = nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width)
        self.perceptron = nn.Sequential(nn.LayerNorm(width, 1e-6), *hidden)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project(x).unflatten(-1, (3, self.heads, -1)).unbind(2)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.merge(heads.transpose(1, 2).flatten(2))
        return x + self.perceptron(x)


class Decoder(nn.Module):
    def __init__(
        self, vocabulary: int, width: int, heads: int, layers: int, length: int, gelu: bool = True
    ) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
        activation = nn.GELU("tanh") if gelu else nn.ReLU()
        blocks = [DecoderBlock(width, heads, activation) for _ in range(layers)]
        self.rest = nn.Sequential(*blocks, nn.LayerNorm(width, 1e-6), nn.Linear(width, vocabulary))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.rest(self.tokens(tokens) + self.positions.weight)


def transformer() -> nn.Module:
    return Decoder(vocabulary=95, width=128, heads=4, layers=2, length=64, gelu=False)


class Click(nn.Module):
    def __init__(self, rows: int, fields: int, width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        weight = torch.empty(rows, width).uniform_(0, 0.05)
        self.table = nn.Embedding.from_pretrained(weight, freeze=False, sparse=True)
        self.perceptron = nn.Sequential()
        for inputs, outputs in itertools.pairwise([fields * width + NUMBERS, *hidden]):
            self.perceptron.extend([nn.Linear(inputs, outputs), nn.ReLU(True)])
        self.perceptron.append(nn.Linear(hidden[-1], 1))

    def forward(self, ids: Tensor, numbers: Tensor) -> Tensor:
        return self.perceptron(torch.hstack([self.table(ids).flatten(1), numbers]))[:, 0]


@torch.no_grad()
def initialize_as_flax(module: nn.Module) -> None:
    if isinstance(module, nn.LSTM):
        for inputs, recurrent, *biases in module.all_weights:
            nn.init.kaiming_normal_(inputs, nonlinearity="linear")
            for gate in recurrent.chunk(4):
                nn.init.orthogonal_(gate)
            for bias in biases:
                bias.zero_()
    elif isinstance(module, nn.Linear | nn.Conv2d | nn.Embedding):
        if not getattr(module, "sparse", False):
            nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
        if getattr(module, "bias", None) is not None:
            module.bias.zero_()
