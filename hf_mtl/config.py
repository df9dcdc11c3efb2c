"""`TrainingArguments` with the multi-task choices."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from transformers import TrainingArguments

from .compat import JSON_ARGUMENTS
from .errors import UserError

CHOICES = ("sampler", "loss_scaling", "gradient_method", "noise_method", "trusted_finish", "tuning_free_l2")

_LOWER_IS_BETTER = ("loss", "mse", "mae", "perplexity")


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


@dataclass
class MultiTaskConfig(TrainingArguments):
    """Each choice takes a name, a mapping such as `{"name": "metabalance", "relax": 0.7}`, or an object.

    Changed defaults: evaluation batches have 64 rows, the log is written every 50 steps, and the best model is the
    one with the highest `eval_score`. `per_device_train_batch_size` counts the rows of one task's batch.
    """

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [*JSON_ARGUMENTS, "model_init_kwargs"]
    best_metric_is_default = False

    per_device_eval_batch_size: int = _option(64, "Rows in an evaluation batch on each device.")
    logging_steps: float = _option(50, "Log every this many steps; below 1, a share of all steps.")

    max_length: int | None = _option(None, "Tokens in a sequence. By default the model's limit, at most 512.")
    model_init_kwargs: dict[str, Any] | None = _option(None, "Passed to from_pretrained when the model is a name.")
    bottleneck: int | None = _option(None, "Let all heads read the backbone through this many shared directions.")
    overwrite_output_dir: bool = _option(False, "Replace a run that output_dir already holds.")

    sampler: Any = _option("auto", "Which tasks supply a step's rows.")
    loss_scaling: Any = _option("auto", "How each loss is normalised.")
    gradient_method: Any = _option("auto", "How the tasks' gradients become one.")
    noise_method: Any = _option("auto", "How trusted rows steer noisy ones.")
    trusted_finish: Any = _option("auto", "A last, brief phase on the trusted rows.")
    trusted_holdout: float = _option(0.0, "The share of trusted rows that is withheld and scored on.")
    tuning_free_l2: Any = _option("off", "Whether weight growth is cancelled: off, coupled or decoupled.")

    def __post_init__(self) -> None:
        watches_loss = self.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")  # these expect a falling figure
        if getattr(self, "metric_for_best_model", None) is None and self.load_best_model_at_end and not watches_loss:
            self.metric_for_best_model, self.best_metric_is_default = "score", True
        direction = getattr(self, "greater_is_better", None)
        if direction is None and (self.metric_for_best_model or "").endswith(_LOWER_IS_BETTER):
            self.greater_is_better = False
        super().__post_init__()
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} must be 1 or more, not {getattr(self, name)}.")

    @classmethod
    def of(cls, args: TrainingArguments | None) -> MultiTaskConfig:
        """Other `TrainingArguments` keep their class and every value, and get the added fields' defaults."""
        if args is None:
            return cls("tmp_trainer")
        for name in (*(added.name for added in fields(cls) if added.init), "best_metric_is_default"):
            if not hasattr(args, name):
                setattr(args, name, getattr(cls, name, None))
        return args

    def to_dict(self) -> dict[str, Any]:
        """As the stock method, with choices that are objects written out for loggers."""
        values = super().to_dict()
        if "token" in (values["model_init_kwargs"] or {}):
            values["model_init_kwargs"] = {**values["model_init_kwargs"], "token": "<TOKEN>"}
        for name in CHOICES:
            if not isinstance(values[name], str | bool | Mapping | None):
                values[name] = repr(values[name])
        return values
