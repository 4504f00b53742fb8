"""Where the tests find the project's files."""

from pathlib import Path

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
