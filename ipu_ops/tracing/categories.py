"""What memory is used for."""

import enum


class Category(enum.Enum):
    """The values are the keys in a report."""

    WEIGHTS = "weights"
    OPTIMIZER_STATE = "optimizerState"
    ACCUMULATORS = "accumulators"
    CONSTANTS = "constants"
    STASHED = "stashedActivations"
    TEMPORARIES = "temporaries"
