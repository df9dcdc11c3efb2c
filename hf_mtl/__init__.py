"""A Hugging Face `Trainer` for several tasks at once, with exact per-task gradients in one pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Imported on first use, so that `hf-mtl --help` does not wait for torch.
_HOMES = {
    "GradientMethod": "methods",
    "MultiTaskConfig": "config",
    "MultiTaskModel": "modeling.model",
    "MultiTaskTrainer": "trainer",
    "Task": "tasks",
    "TaskKind": "tasks",
    "TaskSampler": "sampling",
    "UserError": "errors",
    "audit": "analysis.audit",
    "compare": "analysis.compare",
    "group": "analysis.group",
    "pipeline": "modeling.inference",
    "report": "reporting.page",
}

__all__ = [
    "GradientMethod",
    "MultiTaskConfig",
    "MultiTaskModel",
    "MultiTaskTrainer",
    "Task",
    "TaskKind",
    "TaskSampler",
    "UserError",
    "audit",
    "compare",
    "group",
    "pipeline",
    "report",
]

if TYPE_CHECKING:
    from .analysis.audit import audit
    from .analysis.compare import compare
    from .analysis.group import group
    from .config import MultiTaskConfig
    from .errors import UserError
    from .methods import GradientMethod
    from .modeling.inference import pipeline
    from .modeling.model import MultiTaskModel
    from .reporting.page import report
    from .sampling import TaskSampler
    from .tasks import Task, TaskKind
    from .trainer import MultiTaskTrainer


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_HOMES[name]}", __name__), name)
