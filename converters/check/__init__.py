"""Compares a bundle with the checkpoint that it should equal. Users reach it as `edge check` and `edge.check`."""

from converters.check.procedure import check
from converters.check.report import Agreement, Report, Scores, WorstPosition

__all__ = ["Agreement", "Report", "Scores", "WorstPosition", "check"]
