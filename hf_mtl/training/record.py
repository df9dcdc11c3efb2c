"""What a model card may say about a run: Hub ids, names and numbers."""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ..config import MultiTaskConfig
from ..hub import is_hub_id
from ..step.noisy_tasks import NoisyTask
from ..step.resolving import Methods

_SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "warmup_steps", "optim", "weight_decay", "max_grad_norm"),
    *("per_device_train_batch_size", "gradient_accumulation_steps", "world_size", "label_smoothing_factor"),
    *("head_init", "head_learning_rate_factor", "bf16", "fp16", "seed"),
)
_SPEEDS = ("runtime", "samples_per_second", "steps_per_second", "model_preparation_time")


def settings(args: MultiTaskConfig, steps: int) -> dict[str, Any]:
    values = args.to_dict() | {"world_size": args.world_size}
    return {"steps": steps} | {name: values.get(name, getattr(args, name)) for name in _SETTINGS}


def methods(resolved: Methods, noisy_tasks: Sequence[NoisyTask]) -> list[tuple[str, str, str]]:
    """Each setting, the choice with its options, and its citation."""
    chosen = {"sampler": resolved.planner.sampler, "loss_scaling": resolved.scaling, "gradient_method": resolved.method}
    chosen |= {f"noise_method of {noisy.task.name}": noisy.method for noisy in noisy_tasks}
    rows = [(setting, f"{one.name} {_options(one)}".strip(), one.citation) for setting, one in chosen.items()]  # type: ignore[attr-defined]
    rows += [
        (f"trusted_finish of {noisy.task.name}", _options(noisy.finish), "") for noisy in noisy_tasks if noisy.finish
    ]
    return rows + [("tuning_free_l2", resolved.l2, "")] * (resolved.l2 != "off")


def _options(choice: Any) -> str:
    """Only numbers and single words: any other option of a user's class might be a path."""
    fields = dataclasses.fields(choice) if dataclasses.is_dataclass(choice) else ()
    values = {field.name: getattr(choice, field.name) for field in fields if field.init}
    shown = [
        f"{name}={value}"
        for name, value in values.items()
        if isinstance(value, int | float) or (isinstance(value, str) and value.isidentifier())
    ]
    return f"({', '.join(shown)})" if shown else ""


def dataset_id(dataset: Any) -> str | None:
    """The Hub id that `read_table` or `datasets.load_dataset` noted."""
    info = getattr(dataset, "info", None)
    if (named := re.fullmatch(r"(\S+) \(.+\)", getattr(info, "description", None) or "")) and is_hub_id(named[1]):
        return named[1]
    files = getattr(info, "download_checksums", None) or ()
    return next((found[1] for file in files if (found := re.match(r"hf://datasets/([^@]+)@", file))), None)


def finite_scores(metrics: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """The scores that have this prefix, without it."""
    prefixed = {key.removeprefix(f"{prefix}_"): value for key, value in metrics.items() if key.startswith(f"{prefix}_")}
    numbers = {name: float(value) for name, value in prefixed.items() if isinstance(value, int | float)}
    return {name: value for name, value in numbers.items() if not name.endswith(_SPEEDS) and math.isfinite(value)}
