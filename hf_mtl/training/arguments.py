"""Refuse, by name, the `Trainer` settings that cannot be honoured."""

import copy
import dataclasses
import logging
from collections.abc import Iterable, Mapping
from typing import Any

from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations

from ..config import PLAIN_SETTINGS, MultiTaskConfig
from ..data.writing import check_folder
from ..errors import UserError
from ..reporting.console import ConsoleHandler

logger = logging.getLogger("hf_mtl")

_NO_LOADER = "rows are tokenised once and drawn inside each step, without a data loader"
_OWN_EVALUATION = "each task is evaluated whole, on its own label column"

_HEADS = ("pooling", "head_init", "head_learning_rate_factor", "tune_thresholds")
_GENERATION = ("generation_max_length", "generation_num_beams", "generation_config")

_REFUSED = {
    "deepspeed": "it partitions gradients before the tasks' can be compared; use DDP or FSDP2",
    "parallelism_config": "only data parallelism is supported",
    "ignore_data_skip": "resuming skips no batches, and always continues the row streams",
    "average_tokens_across_devices": "a loss is always averaged over the global batch",
    "use_liger_kernel": "its fused layers hide the tasks' gradients",
    "auto_find_batch_size": "the global batch defines a run; lower the batch size and raise accumulation instead",
}
# These act on `Trainer`'s data loaders and evaluation loop, which tasks do not use.
_STOCK_ONLY = {
    "dataloader_num_workers": _NO_LOADER,
    "dataloader_persistent_workers": _NO_LOADER,
    "dataloader_prefetch_factor": _NO_LOADER,
    "dataloader_multiprocessing_context": _NO_LOADER,
    "dataloader_in_order": _NO_LOADER,
    "length_column_name": "packed rows have no padding to save",
    "label_names": "Task(label=…) names the label column",
    "batch_eval_metrics": _OWN_EVALUATION,
    "eval_do_concat_batches": _OWN_EVALUATION,
    "include_for_metrics": _OWN_EVALUATION,
    "bf16_full_eval": "it would round the trained weights; bf16=True evaluates in mixed precision",
    "fp16_full_eval": "it would round the trained weights; fp16=True evaluates in mixed precision",
}


def with_choices(args: TrainingArguments | None, choices: Mapping[str, Any]) -> MultiTaskConfig:
    """The choices go into a copy, so that the next trainer with these arguments does not inherit them."""
    chosen = MultiTaskConfig.of(copy.copy(args) if choices else args)
    for name, choice in choices.items():
        setattr(chosen, name, choice)
    return chosen


def show_log(args: TrainingArguments) -> None:
    """Print what was inferred and chosen, unless the user has set logging up or asked for quiet."""
    if not logger.hasHandlers() and not args.disable_tqdm and args.log_level in ("passive", "info", "debug"):
        logger.addHandler(ConsoleHandler())
        logger.setLevel(logging.INFO if args.process_index == 0 else logging.ERROR)


def check_destinations(args: TrainingArguments) -> None:
    check_folder(args.output_dir)
    names = {name for name in args.report_to if isinstance(name, str)}
    if absent := names - {*get_available_reporting_integrations(), "all", "none"}:
        raise UserError(f"`report_to` names {min(absent)!r}, which is no installed logger. Install or remove it.")


def check_task_arguments(args: TrainingArguments) -> None:
    _check_arguments(args, _REFUSED | _STOCK_ONLY)
    _refuse_set(args, _GENERATION, "to a stock script")
    if args.train_sampling_strategy not in ("random", "sequential"):
        raise UserError(
            f"train_sampling_strategy={args.train_sampling_strategy!r} has no use: rows are packed without padding. "
            "Choose 'random' or 'sequential'."
        )


def check_stock_arguments(args: TrainingArguments) -> None:
    _check_arguments(args, _REFUSED)
    if isinstance(args, MultiTaskConfig):  # in any other class, fields of these names are the script's own
        _refuse_set(args, ("max_length", "bottleneck", "model_init_kwargs", "streaming"), "with tasks")
        _refuse_set(args, [name for name in _HEADS if getattr(args, name) != PLAIN_SETTINGS[name]], "with tasks")


def is_overridden(trainer: Any, method: str) -> bool:
    return not getattr(getattr(trainer, method), "__module__", "").startswith(("transformers.", "trl.", "hf_mtl."))


def refuse_overrides(trainer: Any, methods: Iterable[str], reason: str) -> None:
    """Refuse a subclass whose methods would never be called."""
    for method in methods:
        if is_overridden(trainer, method):
            raise UserError(f"{type(trainer).__name__} overrides {method}, but {reason} instead.")


def _refuse_set(args: TrainingArguments, names: Iterable[str], where: str) -> None:
    for name in names:
        if getattr(args, name, None):
            raise UserError(f"{name} applies only {where}. Leave it out.")


def _check_arguments(args: TrainingArguments, refused: Mapping[str, str]) -> None:
    check_destinations(args)
    defaults = {field.name: field.default for field in dataclasses.fields(TrainingArguments)}
    for name, reason in refused.items():
        value = getattr(args, name, None)
        if name in defaults and (not value if defaults[name] is True else value) and value != defaults[name]:
            raise UserError(f"{name} cannot be used with MultiTaskTrainer: {reason}. Leave it out.")
    if args.accelerator_config.split_batches:
        raise UserError("split_batches is not supported: the batch size is each device's. Divide it yourself.")
    if args.hub_strategy in ("checkpoint", "all_checkpoints"):
        raise UserError("hub_strategy cannot upload checkpoints: only model files go. Choose 'every_save' or 'end'.")
    if "lomo" in str(args.optim) or "layerwise" in str(args.optim):
        raise UserError(f"optim={args.optim} updates weights during backward, before tasks are combined. Use another.")
    if (args.activation_checkpointing_kwargs or {}).get("use_reentrant"):
        raise UserError("Reentrant checkpointing cannot keep the tasks' gradients apart. Set use_reentrant=False.")
