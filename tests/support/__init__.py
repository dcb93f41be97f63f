"""What the tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
FORMATS = ROOT / "tests" / "formats"
