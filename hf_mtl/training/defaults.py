"""Choose the settings that a `MultiTaskConfig` leaves open. benchmarks/README.md has the measurements."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..config import PLAIN_SETTINGS, MultiTaskConfig, given_settings, plain_settings, watches_loss

logger = logging.getLogger("hf_mtl")

_CHECKPOINTS = 4
_MOST_STEPS_BETWEEN_CHECKPOINTS = 1000
# What a resumed run takes from its checkpoint. How often to evaluate and save may change.
_PART_OF_A_RUN = (
    *("learning_rate", "per_device_train_batch_size", "num_train_epochs", "warmup_steps"),
    *("pooling", "head_init", "head_learning_rate_factor", "tune_thresholds"),
)


@dataclass
class RunFacts:
    """What the defaults follow from."""

    rows: Sequence[int]  # of each dataset of the primary tasks
    has_validation: bool  # of a primary task, with labels that can be trusted
    generates: bool  # some task has a language-model head
    uses_adapter: bool
    config: Any = None  # the backbone's, once there is one


def learning_rate(config: Any, *, uses_adapter: bool) -> float:
    """Wider and deeper models take smaller steps."""
    config = config.get_text_config()
    width, depth = getattr(config, "hidden_size", 768), getattr(config, "num_hidden_layers", 12)
    rate = 5e-5 * (768 / width) ** 1.4 * (6 / max(depth, 6)) ** 0.5
    return float(f"{np.clip(10 * rate, 2e-4, 1e-3) if uses_adapter else np.clip(rate, 1e-5, 1e-3):.1e}")


def choose(args: MultiTaskConfig, facts: RunFacts) -> dict[str, Any]:
    """A value for every setting that may be left open, given those that the user has set."""
    given, rows = given_settings(args), max(sum(facts.rows), 1) / max(len(facts.rows), 1)
    batch_size = 8 if facts.generates else 16 if rows < 500 else 32
    epochs = 3.0 if facts.generates else round(float(np.clip(5 * (1000 / rows) ** 0.3, 2, 12)), 1)
    chosen: dict[str, Any] = {
        "per_device_train_batch_size": batch_size,
        "num_train_epochs": epochs,
        "warmup_steps": 0.06,
        "pooling": "auto",
        "head_init": "linear_probe",
        "head_learning_rate_factor": 3.0,
        "tune_thresholds": True,
    }
    if facts.config is not None:
        chosen["learning_rate"] = learning_rate(facts.config, uses_adapter=facts.uses_adapter)
    known = chosen | given
    global_batch = known["per_device_train_batch_size"] * args.gradient_accumulation_steps * args.world_size
    steps = args.max_steps if args.max_steps > 0 else known["num_train_epochs"] * sum(facts.rows) / global_batch
    if not given.keys() & {"save_strategy", "save_steps"}:
        chosen |= _checkpoints(args, given, steps, has_validation=facts.has_validation)
    return plain_settings(args) | chosen


def _checkpoints(
    args: MultiTaskConfig, given: Mapping[str, Any], steps: float, *, has_validation: bool
) -> dict[str, Any]:
    """Save whenever the run evaluates, and keep the best and the last."""
    often = (
        1 / _CHECKPOINTS if steps < _CHECKPOINTS * _MOST_STEPS_BETWEEN_CHECKPOINTS else _MOST_STEPS_BETWEEN_CHECKPOINTS
    )
    evaluates = given.get("eval_strategy", "steps" if has_validation or given.get("load_best_model_at_end") else "no")
    interval = given.get("eval_steps") or (given.get("eval_strategy") == "steps" and args.logging_steps) or often
    return {
        "eval_strategy": evaluates,
        "eval_steps": interval,
        "save_strategy": "epoch" if evaluates == "epoch" else "steps",
        "save_steps": interval,
        "save_total_limit": 2,
        "load_best_model_at_end": has_validation and evaluates != "no" and not watches_loss(args),
    }


def of_checkpoint(saved_arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What a resumed run ran with. A run of a release without some setting ran with its plain value."""
    return {name: saved_arguments.get(name, PLAIN_SETTINGS[name]) for name in _PART_OF_A_RUN}


def log_chosen(args: MultiTaskConfig) -> None:
    unused = {"pooling", "tune_thresholds", *(["num_train_epochs"] * (args.max_steps > 0))}
    if args.eval_strategy != "steps":
        unused.add("eval_steps")
    shown = [
        f"{name}: {getattr(value, 'value', value)}"
        for name, value in args.chosen.items()
        if name not in unused and value is not None
    ]
    if shown:
        logger.info("Chosen for this model and data: %s.", ", ".join(shown))
