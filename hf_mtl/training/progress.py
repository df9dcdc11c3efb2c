"""A progress bar and one line for each evaluation, in place of `Trainer`'s dictionaries."""

import logging
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm
from transformers import PrinterCallback, ProgressCallback, TrainerCallback, TrainerState, TrainingArguments

from ..config import MultiTaskConfig
from ..reporting.console import ConsoleHandler
from ..reporting.logs import by_task

logger = logging.getLogger("hf_mtl")

_TASKS_SHOWN = 4
_SECONDS_BETWEEN_BARS_IN_A_FILE = 10


def prints_briefly(args: TrainingArguments, callbacks: Sequence[Any] | None) -> bool:
    """Unless the user has arranged the output in some way of their own."""
    kinds = [callback if isinstance(callback, type) else type(callback) for callback in callbacks or ()]
    return (
        isinstance(args, MultiTaskConfig)
        and args.log_level not in ("info", "debug")
        and not any(issubclass(kind, ProgressCallback | PrinterCallback) for kind in kinds)
        and (not logger.hasHandlers() or any(isinstance(handler, ConsoleHandler) for handler in logger.handlers))
    )


def shorten_output(callbacks: list[TrainerCallback], tasks: Sequence[str]) -> None:
    """Each replacement is of the class that it replaces, so `remove_callback` finds it. A notebook keeps its table."""
    brief = {ProgressCallback: BriefProgress, PrinterCallback: BriefPrinter}
    callbacks[:] = [brief[type(one)](tasks) if type(one) in brief else one for one in callbacks]


class _EvaluationLines(TrainerCallback):
    def __init__(self, tasks: Sequence[str]) -> None:
        super().__init__()
        self._tasks = tasks

    def on_evaluate(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            tqdm.write(self._line(kwargs["metrics"]), file=sys.stderr)

    def _line(self, metrics: Mapping[str, float]) -> str:
        prefix = next((key.removesuffix("runtime") for key in reversed([*metrics]) if key.endswith("_runtime")), "")
        found = by_task(metrics, self._tasks, prefix)
        parts = [f"{task} {name} {value:.4f}" for task in found for name, value in [*found[task].items()][:1]]
        if len(parts) > _TASKS_SHOWN and f"{prefix}score" in metrics:
            parts = [f"mean score {metrics[f'{prefix}score']:.4f}"]
        parts = parts[:_TASKS_SHOWN] + [f"loss {metrics[key]:.4f}" for key in [f"{prefix}loss"] if key in metrics]
        return f"{'validation' if prefix == 'eval_' else prefix[:-1]}{self._when}: {', '.join(parts)}"

    _when = ""

    def on_step_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        super().on_step_end(args, state, control, **kwargs)
        self._when = f" at step {state.global_step:,}"

    def on_train_end(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        super().on_train_end(args, state, control, **kwargs)
        self._when = ""  # the weights may be an earlier step's now


class BriefProgress(_EvaluationLines, ProgressCallback):
    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **kwargs: Any) -> None:
        self.current_step = state.global_step
        if state.is_world_process_zero:
            interval = 0.1 if sys.stderr.isatty() else _SECONDS_BETWEEN_BARS_IN_A_FILE
            self.training_bar = tqdm(
                total=state.max_steps, initial=state.global_step, unit="step", dynamic_ncols=True, mininterval=interval
            )

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix_str(f"loss {logs['loss']:.4f}", refresh=False)


class BriefPrinter(_EvaluationLines, PrinterCallback):
    def on_log(self, args: Any, state: TrainerState, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if state.is_world_process_zero and "loss" in logs:
            print(f"step {state.global_step:,} of {state.max_steps:,}: loss {logs['loss']:.4f}", file=sys.stderr)
