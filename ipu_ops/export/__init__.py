"""Programs as files: StableHLO and weights, which run without the code that made them."""
