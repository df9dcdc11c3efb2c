"""Find what is wrong with a run's data before training, without a model."""

from .data import check_data
from .problems import Problem, collecting, enforce
from .report import Report, SplitSummary, summarize

__all__ = ["Problem", "Report", "SplitSummary", "check_data", "collecting", "enforce", "summarize"]
