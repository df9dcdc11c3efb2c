"""One optimiser step: a plan in; `.grad` and a `StepResult` out."""

from .step import Step, StepResult

__all__ = ["Step", "StepResult"]
