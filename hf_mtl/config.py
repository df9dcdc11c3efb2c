"""`TrainingArguments` with the multi-task choices."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar

from transformers import TrainingArguments
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from .compat import JSON_ARGUMENTS
from .errors import UserError, unknown
from .options import ERROR_METRICS

CHOICES = ("sampler", "loss_scaling", "gradient_method", "noise_method", "trusted_finish", "tuning_free_l2")

# The settings that may be left open, with the values under which a run behaves as `Trainer`'s would.
PLAIN_SETTINGS: dict[str, Any] = {
    name: getattr(TrainingArguments, name)
    for name in (
        *("learning_rate", "per_device_train_batch_size", "num_train_epochs", "warmup_steps", "load_best_model_at_end"),
        *("eval_strategy", "eval_steps", "save_strategy", "save_steps", "save_total_limit"),
    )
} | {"pooling": "stock", "head_init": "random", "head_learning_rate_factor": 1.0, "tune_thresholds": False}

_NAMED = {"pooling": ("auto", "mean", "stock"), "head_init": ("linear_probe", "random")}
_LOWER_IS_BETTER = re.compile(rf"loss$|(^|_)({ERROR_METRICS})(_score)?$", re.I)  # a task's name may come first


def _option(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


def _open(help: str) -> Any:
    return _option(None, help)


@dataclass
class MultiTaskConfig(TrainingArguments):
    """Each choice takes a name, a mapping such as `{"name": "metabalance", "relax": 0.7}`, or an object.

    A setting that is None is chosen for the model and the data, and logged. Evaluation batches have 64 rows, the log
    is written every 50 steps, and the best model is the one with the highest `eval_score`.
    """

    _VALID_DICT_FIELDS: ClassVar[list[str]] = [*JSON_ARGUMENTS, "model_init_kwargs"]
    best_metric_is_default = False
    chosen: ClassVar[Mapping[str, Any]] = {}  # the open settings, once a trainer has filled them in

    learning_rate: float = _open("The backbone's peak learning rate. By default from the model's size.")
    per_device_train_batch_size: int = _open("Rows of one task's batch on each device. By default from the data.")
    num_train_epochs: float = _open("Passes over the primary tasks' rows. By default more for fewer rows.")
    warmup_steps: float = _open("Steps in which the learning rate rises; below 1, a share. By default 0.06.")
    eval_strategy: IntervalStrategy | str = _open("When to evaluate. By default four times, given validation data.")
    save_strategy: SaveStrategy | str = _open("When to save a checkpoint. By default with each evaluation.")
    save_steps: float = _open("Steps between checkpoints; below 1, a share of all steps.")
    load_best_model_at_end: bool = _open("Keep the weights that scored best. By default yes, unless saving is set.")

    pooling: str = _open("What a text's head reads: auto, mean, or stock for transformers' own head.")
    head_init: str = _open("How a new head starts: linear_probe, the default, or random.")
    head_learning_rate_factor: float = _open("How many times as fast as the backbone heads learn. By default 3.")
    tune_thresholds: bool = _open("Whether multi-label scores are cut where F1 is best. By default yes.")

    per_device_eval_batch_size: int = _option(64, "Rows in an evaluation batch on each device.")
    logging_steps: float = _option(50, "Log every this many steps; below 1, a share of all steps.")

    max_length: int | None = _option(None, "Tokens in a sequence. By default the model's limit, at most 512.")
    model_init_kwargs: dict[str, Any] | None = _option(None, "Passed to from_pretrained when the model is a name.")
    bottleneck: int | None = _option(None, "Let all heads read the backbone through this many shared directions.")
    streaming: bool = _option(False, "Read training files and Hub datasets as they are needed. It takes max_steps.")
    overwrite_output_dir: bool = _option(False, "Replace a run that output_dir already holds.")
    static_shapes: bool = _option(True, "On CUDA, round batches up to a few shapes, for fused kernels and graphs.")
    cuda_graphs: bool = _option(True, "On CUDA, replay the backbone's passes as graphs, which keep their memory.")

    sampler: Any = _option("auto", "Which tasks supply a step's rows.")
    loss_scaling: Any = _option("auto", "How each loss is normalised.")
    gradient_method: Any = _option("auto", "How the tasks' gradients become one.")
    noise_method: Any = _option("auto", "How trusted rows steer noisy ones.")
    trusted_finish: Any = _option("auto", "A last, brief phase on the trusted rows.")
    trusted_holdout: float = _option(0.0, "The share of trusted rows that is withheld and scored on.")
    tuning_free_l2: Any = _option("off", "Whether weight growth is cancelled: off, coupled or decoupled.")

    def __post_init__(self) -> None:
        # The stock checks need a value for every setting.
        fill_in(self, plain_settings(self))
        super().__post_init__()
        for name in ("per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps"):
            if getattr(self, name) < 1:
                raise UserError(f"{name} must be 1 or more, not {getattr(self, name)}.")
        for name, known in _NAMED.items():
            if getattr(self, name) not in known:
                raise unknown(name, getattr(self, name), known)
        if not 0 < self.head_learning_rate_factor < math.inf:
            raise UserError(f"head_learning_rate_factor must be above 0, not {self.head_learning_rate_factor}.")
        for name in self.chosen:
            setattr(self, name, None)
        del self.chosen

    @classmethod
    def of(cls, args: TrainingArguments | None) -> MultiTaskConfig:
        """Other `TrainingArguments` keep their class and every value, and get plain values of the added fields."""
        if args is None:
            return cls("tmp_trainer")
        for name in (*(added.name for added in fields(cls) if added.init), "best_metric_is_default", "chosen"):
            if not hasattr(args, name):
                setattr(args, name, PLAIN_SETTINGS.get(name, getattr(cls, name, None)))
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


def given_settings(args: MultiTaskConfig) -> dict[str, Any]:
    """Of the settings that may be left open, those that the user has set, at any time."""
    values = {name: getattr(args, name) for name in PLAIN_SETTINGS}
    return {name: value for name, value in values.items() if value is not None and args.chosen.get(name) != value}


def plain_settings(args: MultiTaskConfig) -> dict[str, Any]:
    """`PLAIN_SETTINGS`, made to agree with what the user has set."""
    given, plain = given_settings(args), dict(PLAIN_SETTINGS)
    if given.get("eval_strategy") == "steps":
        plain["eval_steps"] = args.logging_steps or None
    if given.get("load_best_model_at_end"):  # which needs a checkpoint of each evaluation
        strategy = given.get("eval_strategy") or ("epoch" if given.get("save_strategy") == "epoch" else "steps")
        steps = given.get("eval_steps") or plain["eval_steps"] or given.get("save_steps") or plain["save_steps"]
        plain |= {"eval_strategy": strategy, "save_strategy": strategy, "eval_steps": steps, "save_steps": steps}
    return plain


def fill_in(args: MultiTaskConfig, values: Mapping[str, Any]) -> None:
    """Set those of the values that the user has not."""
    given = given_settings(args)
    types = {"eval_strategy": IntervalStrategy, "save_strategy": SaveStrategy}
    chosen = {
        name: types[name](values[name]) if name in types else values[name] for name in values if name not in given
    }
    for name, value in (chosen | {"chosen": chosen}).items():
        setattr(args, name, value)
    if args.metric_for_best_model is None and args.load_best_model_at_end and not watches_loss(args):
        args.metric_for_best_model, args.best_metric_is_default = "score", True
    if args.greater_is_better is None and args.metric_for_best_model:
        args.greater_is_better = not _LOWER_IS_BETTER.search(args.metric_for_best_model)


def watches_loss(args: TrainingArguments) -> bool:
    """Whether the scheduler expects `metric_for_best_model` to fall."""
    return args.lr_scheduler_type in ("reduce_lr_on_plateau", "greedy")
