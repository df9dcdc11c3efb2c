"""A Hugging Face `Trainer` for several tasks at once, with exact per-task gradients in one pass."""

# Lazy, so that `hf-mtl --help` does not wait for torch.
lazy from .analysis.audit import audit
lazy from .analysis.clean import clean
lazy from .analysis.compare import compare
lazy from .analysis.group import group
lazy from .config import MultiTaskConfig
lazy from .errors import UserError
lazy from .methods import GradientMethod
lazy from .modeling.inference import pipeline
lazy from .modeling.model import MultiTaskModel
lazy from .reporting.page import report
lazy from .sampling import TaskSampler
lazy from .tasks import Task, TaskKind
lazy from .trainer import MultiTaskMixin, MultiTaskTrainer

__version__ = "0.3.0"

__all__ = [
    "GradientMethod",
    "MultiTaskConfig",
    "MultiTaskMixin",
    "MultiTaskModel",
    "MultiTaskTrainer",
    "Task",
    "TaskKind",
    "TaskSampler",
    "UserError",
    "audit",
    "clean",
    "compare",
    "group",
    "pipeline",
    "report",
]
