"""The kinds of data that occupy device memory."""

import enum


class Category(enum.Enum):
    """What a variable or a buffer holds. Pass one to `declare`.

    Memory reports group their totals by category, with these values as keys. A warm start skips
    `OPTIMIZER_STATE` and `ACCUMULATORS` by default.
    """

    WEIGHTS = "weights"
    OPTIMIZER_STATE = "optimizerState"
    ACCUMULATORS = "accumulators"
    CONSTANTS = "constants"
    STASHED = "stashedActivations"
    TEMPORARIES = "temporaries"
