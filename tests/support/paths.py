"""Where the files that tests read lie."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
ASSETS = ROOT / "assets"
FIXTURES = ROOT / "tests" / "fixtures"
TEMPLATES = ROOT / "tests" / "templates"
