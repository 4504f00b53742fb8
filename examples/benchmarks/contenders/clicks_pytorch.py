"""The click model in eager PyTorch, with sparse gradients. `Job.size` is the number of rows."""

import torch
from clicks import HIDDEN, NUMBERS, RATE, WIDTH
from torch import nn
from worker import Clock, Job, shuffled_rows


def train(job: Job, clock: Clock) -> None:
    torch.manual_seed(0)
    ids, numbers, labels = map(torch.from_numpy, job.arrays())
    table = nn.Embedding(job.size, WIDTH, sparse=True)
    nn.init.uniform_(table.weight, -0.05, 0.05)
    perceptron, inputs = nn.Sequential(), ids.shape[1] * WIDTH + NUMBERS
    for width in HIDDEN:
        perceptron.extend([nn.Linear(inputs, width), nn.ReLU(True)])
        inputs = width
    perceptron.append(nn.Linear(inputs, 1))
    settings = {"lr": RATE, "initial_accumulator_value": 0.1}
    optimizers = [
        torch.optim.Adagrad(table.parameters(), **settings),
        torch.optim.Adagrad(perceptron.parameters(), fused=True, **settings),
    ]
    for loop in shuffled_rows(len(labels), job.loop, job.batch_size):
        for rows in torch.from_numpy(loop):
            some_ids, some_numbers, y = (x.index_select(0, rows) for x in (ids, numbers, labels))
            logits = perceptron(torch.hstack([table(some_ids).flatten(1), some_numbers]))
            loss = nn.functional.binary_cross_entropy_with_logits(logits[:, 0], y)
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        clock.tick(loss.item())
