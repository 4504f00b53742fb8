"""Made-up examples that a network can learn from. Each function returns features, then labels."""

import numpy as np

NUMBERS = 13  # The numeric features of a click.


def images(count: int, side: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Ten patterns under noise."""
    random = np.random.default_rng(0)
    patterns = random.random((10, side, side, channels), np.float32)
    labels = random.integers(0, 10, count, np.int32)
    return patterns[labels] + random.random((count, side, side, channels), np.float32), labels


def signals(count: int, length: int, channels: int) -> tuple[np.ndarray, np.ndarray]:
    """Waves of ten frequencies under noise."""
    random = np.random.default_rng(0)
    labels = random.integers(0, 10, count, np.int32)
    angles = np.outer(0.3 + 0.1 * labels, np.arange(length))[..., None]
    waves = np.sin(angles + random.uniform(0, 2 * np.pi, (count, 1, channels)), dtype=np.float32)
    return waves + 2 * random.standard_normal(waves.shape, np.float32), labels


def passages(count: int, length: int, vocabulary: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens, and the token after each. A token has eight successors, which follow Zipf's law."""
    random = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, vocabulary + 1)
    successors = random.choice(vocabulary, (vocabulary, 8), p=frequencies / frequencies.sum())
    tokens = random.integers(0, vocabulary, (count, length + 1), np.int32)
    for place in range(length):
        tokens[:, place + 1] = successors[tokens[:, place], random.integers(0, 8, count)]
    return tokens[:, :-1], tokens[:, 1:]


def clicks(count: int, rows: int, fields: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Ids, numbers and labels. The ids are uniform, which is the worst case for a cache."""
    random = np.random.default_rng(0)
    numbers = random.standard_normal((count, NUMBERS), np.float32)
    labels = numbers[:, 0] * numbers[:, 1] + random.standard_normal(count) > 1
    return random.integers(0, rows, (count, fields), np.int32), numbers, np.float32(labels)
