"""`python -m ipu_estimator` is the `ipu-estimator` command."""

import sys

from ipu_estimator.cli import main

if __name__ == "__main__":
    sys.exit(main())
