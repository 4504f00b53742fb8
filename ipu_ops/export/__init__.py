"""Programs as files: StableHLO and weights, which run without the code that made them."""

from ipu_ops.export import programs  # noqa: F401  Importing it registers its observer.
