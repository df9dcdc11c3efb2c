"""Let TRL's `SFTTrainer`, which takes one dataset, prepare several. TRL is only imported under that trainer."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from datasets import Dataset
from transformers import TrainingArguments
lazy from trl import SFTConfig

from .. import compat
from ..errors import UserError
from .task_data import refuse_splits


def is_sft(trainer: Any) -> bool:
    """Refuses TRL's other trainers, whose data and steps are of other sorts."""
    names = [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]
    if names and names[0] != "SFTTrainer":
        raise UserError(f"MultiTaskMixin cannot extend {names[0]}. Of TRL's trainers, it serves only SFTTrainer.")
    return bool(names)


def sft_config(args: TrainingArguments | None, model: Any) -> TrainingArguments:
    """As `SFTTrainer` would make it, which is too late for the mixin."""
    if args is None:
        return SFTConfig(f"{(model if isinstance(model, str) else model.config.name_or_path).split('/')[-1]}-SFT")
    if type(args) is TrainingArguments:
        given = {field.name for field in dataclasses.fields(args) if field.init}
        return SFTConfig(**{k: v for k, v in args.to_dict().items() if k in given} | {"hub_token": args.hub_token})
    if not isinstance(args, SFTConfig):
        raise UserError("SFTTrainer needs an SFTConfig. Pass sampler, gradient_method and the like to the trainer.")
    return args


def sft_arguments(given: Mapping[str, Any], args: Any, peft_config: Any, trusted: Any) -> dict[str, Any]:
    """For its constructor, which learns from one dataset what the rows are like."""
    if args.activation_offloading:
        raise UserError("activation_offloading acts within SFTTrainer's own step, which is replaced. Leave it out.")
    if trusted is not None and (args.packing or args.padding_free or args.loss_type != "nll"):
        raise UserError(
            "Trusted rows need each row's own cross-entropy. Leave out packing, padding_free and loss_type: the rows "
            "run without padding anyway."
        )
    train = _named("train_dataset", given["train_dataset"])
    refuse_splits(list(given["train_dataset"]) if isinstance(given["train_dataset"], Mapping) else [])
    if not train:
        raise UserError("SFTTrainer needs a train_dataset.")
    for where, dataset in (train | _named("trusted_dataset", trusted)).items():
        if not isinstance(dataset, Dataset):
            raise UserError(f"{where} is a {type(dataset).__name__}, but must be a datasets.Dataset, and no stream.")
        if not len(dataset):
            raise UserError(f"{where} has no rows. Add some, or leave it out.")
    arguments = {**given, "train_dataset": _most_telling(list(train.values())), "peft_config": peft_config}
    return {name: value for name, value in arguments.items() if value is not None}


def prepare_datasets(trainer: Any, train: Any) -> None:
    """Those that the constructor was not given."""
    if isinstance(train, Mapping):
        done = _most_telling(list(train.values()))
        trainer.train_dataset = {
            name: trainer.train_dataset if dataset is done else compat.prepare_sft_dataset(trainer, dataset, name)
            for name, dataset in train.items()
        }
    if isinstance(trusted := trainer.trusted_dataset, Mapping):
        trainer.trusted_dataset = {name: compat.prepare_sft_dataset(trainer, trusted[name], name) for name in trusted}
    elif trusted is not None:
        trainer.trusted_dataset = compat.prepare_sft_dataset(trainer, trusted, "trusted")


def has_plain_loss(trainer: Any) -> bool:
    return trainer.args.loss_type == "nll" and not trainer.aux_loss_enabled


def _named(argument: str, given: Any) -> dict[str, Any]:
    if isinstance(given, Mapping):
        return {f"{argument}[{key!r}]": dataset for key, dataset in given.items()}
    return {} if given is None else {argument: given}


def _most_telling(datasets: list[Dataset]) -> Dataset:
    """Completions turn the masking of prompts on, and chats the end of a turn. Neither changes other datasets."""
    return max(datasets, key=lambda one: ("completion" in one.column_names, "messages" in one.column_names))
