"""Sources that count what is read, and ways to interrupt and resume an input."""

import contextlib
import json

from ipu_estimator import RunConfig
from ipu_estimator.estimator.engine.inputs import Input


def consume(reader, count):
    found = []
    while len(found) < count and (spec := reader.spec_at(0)):
        size, (array, *_) = reader.peek(count - len(found), spec)
        reader.advance(size)
        found += array.tolist()
    return found


def opened(make, place=None, **config):
    data = Input(make, RunConfig(**config))
    data.open(json.loads(json.dumps(place)))
    return contextlib.closing(data)


def interrupt(make, position, count=5):
    """The place after `position` elements, and the elements that come next."""
    with opened(make) as data:
        consume(data.reader, position)
        data.reader.peek(count, data.element)
        return data.place(), consume(data.reader, count)


def resume(make, place, count=5):
    with opened(make, place) as data:
        return consume(data.reader, count)


class Counter:
    """Counts like a Grain iterator, with a state that it changes in place."""

    def __init__(self, encode=lambda state: state, decode=dict):
        self.state, self.reads, self.encode, self.decode = {"next": 0}, 0, encode, decode

    def __iter__(self):
        return self

    def __next__(self):
        self.reads += 1
        self.state["next"] += 1
        return self.state["next"] - 1

    def get_state(self):
        return self.encode(self.state)

    def set_state(self, state):
        self.state = self.decode(state)
