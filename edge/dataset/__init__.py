"""Reads a user's examples from JSONL or CSV, for `edge eval` and for calibration."""

from edge.dataset.examples import Example, example_of
from edge.dataset.rows import SUFFIXES, Row, at_line, read_rows

__all__ = ["SUFFIXES", "Example", "Row", "at_line", "example_of", "read_rows"]
