"""What a run must keep when it is resumed."""

from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from ..config import CHOICES, MultiTaskConfig
from ..data.feed import Layout, Source

_BATCH = "the global batch"


def identity(args: MultiTaskConfig, sources: Sequence[Source], layout: Layout) -> dict[str, Any]:
    found: dict[str, Any] = {"the list of tasks": [task.name for source in sources for task in source.tasks]}
    for source in sources:
        for task in source.tasks:
            settings = {key: value for key, value in task.to_json().items() if key not in ("metric", "batch_size")}
            found |= {f"`{key}` of task {task.name!r}": value for key, value in settings.items()}
            found[f"the data of task {task.name!r}"] = f"{len(source.rows)} rows ({source.rows.fingerprint()[:12]})"
            rows = layout.rows_per_draw(task)
            found[f"{_BATCH} of task {task.name!r}" if task.batch_size else _BATCH] = rows
    found |= {name: described(getattr(args, name)) for name in CHOICES}
    return found | {name: getattr(args, name) for name in ("seed", "data_seed", "train_sampling_strategy")}


def described(choice: Any) -> Any:
    """A choice as plain values. Of an object, its class and its simple options count."""
    if isinstance(choice, str | bool | dict | None):
        return choice
    options = [field.name for field in fields(choice) if field.init] if is_dataclass(choice) else []
    values = {name: getattr(choice, name) for name in options}
    return {"name": type(choice).__name__} | {n: v for n, v in values.items() if isinstance(v, str | int | float)}


def explain_change(name: str, saved: Any, now: Any, layout: Layout) -> str:
    change = f"{name} was {saved!s:.200} and is now {now!s:.200}"
    if not name.startswith(_BATCH):
        return change
    if saved % layout.ranks:
        return f"{change}; use a number of devices that divides {saved}"
    each = saved // layout.ranks
    batch = max(size for size in range(1, layout.batch_size + 1) if each % size == 0)
    return f"{change}; per_device_train_batch_size={batch} with gradient_accumulation_steps={each // batch} fits"
