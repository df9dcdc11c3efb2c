"""What a run must keep when it is resumed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from torch import nn

from ..batching.loader import BatchLayout
from ..batching.sources import DataSource
from ..config import CHOICES, MultiTaskConfig
from ..noise import Masking
from ..options import is_one_of
from ..step.noisy_tasks import NoisyTask
from ..step.stages import plan_stages

_BATCH = "the global batch"
_NOISE_METHOD = "the noise method of task {!r}"
# A checkpoint would overrule a change of these, or the card would give one value for a run that had two.
_SETTINGS = (
    *("seed", "data_seed", "train_sampling_strategy", "label_smoothing_factor", "max_grad_norm", "neftune_noise_alpha"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    *("optim_args", "head_learning_rate_factor", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
)
_PLAIN_PROMPTS = "up to 0.2.0 prompts were read with prompt_format 'plain', so set that to resume such a run"
_ADAPTER_SETTINGS = ("r", "lora_alpha", "lora_dropout", "use_rslora")


@dataclass
class RunIdentity:
    values: dict[str, Any]  # JSON values, under names that a user can read
    layout: BatchLayout
    hints: dict[str, str]  # what else may explain a change of that value

    def changes(self, saved: Mapping[str, Any]) -> list[str]:
        now = json.loads(json.dumps(self.values))
        return [self._explain(name, saved[name], now[name]) for name in now if saved.get(name, now[name]) != now[name]]

    def _explain(self, name: str, saved: Any, now: Any) -> str:
        change, layout = f"{name} was {saved!s:.200} and is now {now!s:.200}", self.layout
        if not name.startswith(_BATCH):
            return f"{change} ({self.hints[name]})" if name in self.hints else change
        if saved % layout.ranks:
            return f"{change}; use a number of devices that divides {saved}"
        each = saved // layout.ranks
        batch = max(size for size in range(1, layout.batch_size + 1) if each % size == 0)
        return f"{change}; per_device_train_batch_size={batch} with gradient_accumulation_steps={each // batch} fits"


def run_identity(
    args: MultiTaskConfig,
    model: nn.Module,
    sources: Sequence[DataSource],
    noisy_tasks: Sequence[NoisyTask],
    layout: BatchLayout,
) -> RunIdentity:
    found: dict[str, Any] = {"the list of tasks": [task.name for source in sources for task in source.tasks]}
    hints = {}
    for source in sources:
        for task in source.tasks:
            settings = {key: value for key, value in task.to_json().items() if key not in ("metric", "batch_size")}
            found |= {f"`{key}` of task {task.name!r}": value for key, value in settings.items()}
            found[f"the data of task {task.name!r}"] = f"{len(source.rows)} rows ({source.rows.fingerprint()[:12]})"
            if source.stream:
                found[f"the data of task {task.name!r}"] = f"a stream that begins {source.rows.fingerprint()[:12]}"
            if source.unlabelled:  # they come last, and so does their part of the fingerprint
                found[f"the unlabelled rows of task {task.name!r}"] = source.rows.fingerprint()[-12:]
            if task.name in source.votes:
                found[f"the votes of task {task.name!r}"] = source.votes[task.name].fingerprint()[:12]
            if task.prompt_format == "chat" and task.label != task.text:
                hints[f"the data of task {task.name!r}"] = _PLAIN_PROMPTS
            found[f"{_BATCH} of task {task.name!r}" if task.batch_size else _BATCH] = layout.rows_per_draw(task)
    found |= {name: described(getattr(args, name)) for name in CHOICES}
    found |= {f"an option of {name}": _simple_attributes(getattr(args, name)) for name in CHOICES}
    found |= {name: getattr(args, name) for name in _SETTINGS}
    found["optim"] = args.optim.removesuffix("_fused")  # the same update, on whatever device has the kernel
    for noisy in noisy_tasks:
        found[f"the trusted rows of task {noisy.task.name!r}"] = noisy.rows.fingerprint()[-12:]
        found[_NOISE_METHOD.format(noisy.task.name)] = described(noisy.method)
    if len(plan_stages(noisy_tasks, 1000)) > 1:  # the stages' bounds follow from the schedule's length
        found |= {name: getattr(args, name) for name in ("max_steps", "num_train_epochs")}
    for adapter in getattr(getattr(model, "backbone", model), "peft_config", {}).values():
        found |= {f"the adapter's {name}": getattr(adapter, name, None) for name in _ADAPTER_SETTINGS}
    found["the number of trainable parameters"] = sum(p.numel() for p in model.parameters() if p.requires_grad)
    return RunIdentity(found, layout, hints)


def as_checkpointed(
    args: MultiTaskConfig, noisy_tasks: Sequence[NoisyTask], saved: Mapping[str, Any]
) -> list[NoisyTask]:
    """Up to 0.2.0, `auto` meant masking for labels that are not classes. Such a run goes on as it began."""

    def was_masking(noisy: NoisyTask) -> bool:
        is_auto = is_one_of(noisy.task.noise_method or args.noise_method, "auto")
        return is_auto and saved.get(_NOISE_METHOD.format(noisy.task.name)) == described(Masking())

    return [
        replace(noisy, method=Masking(), finish=None if noisy.finish_is_automatic else noisy.finish)
        if was_masking(noisy)
        else noisy
        for noisy in noisy_tasks
    ]


def described(choice: Any) -> Any:
    """A choice as plain values. Of an object, its class and its simple options count."""
    if isinstance(choice, str | bool | dict | None):
        return choice
    options = [field.name for field in fields(choice) if field.init] if is_dataclass(choice) else []
    values = {name: getattr(choice, name) for name in options}
    return {"name": type(choice).__name__} | {n: v for n, v in values.items() if isinstance(v, str | int | float)}


def _simple_attributes(choice: Any) -> dict[str, Any]:
    """The options of a user's object that is no dataclass. A run works on a copy, so they stay as given."""
    attributes = {} if is_dataclass(choice) else getattr(choice, "__dict__", {})
    return {n: v for n, v in attributes.items() if isinstance(v, str | int | float) and not n.startswith("_")}
