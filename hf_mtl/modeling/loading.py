"""From what the user calls `model` to a `MultiTaskModel` for a run's tasks."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase

from .. import hub
from ..errors import UserError
from ..model_files import HEADS, MANIFEST
from ..tasks import Task, TaskKind
from .adapters import add_adapter
from .families import first_position
from .generation import settle_generation
from .heads import Head, backbone_of, stock_model
from .model import MultiTaskModel

logger = logging.getLogger("hf_mtl")

_DEFAULT_MAX_LENGTH = 512
_MIN_LENGTH = 4


def assemble(
    model: str | PathLike[str] | PreTrainedModel | MultiTaskModel,
    tasks: Sequence[Task],
    tokenizer: PreTrainedTokenizerBase | None,
    max_length: int | None,
    init_kwargs: Mapping[str, Any],
    peft_config: Any = None,
    bottleneck: int | None = None,
) -> MultiTaskModel:
    """The returned model's tasks have their `max_length` filled in."""
    if isinstance(model, MultiTaskModel):
        backbone, tokenizer = model.backbone, tokenizer or model.tokenizer
    elif isinstance(model, PreTrainedModel):
        backbone = backbone_of(model)
        if backbone is not model and not any(task.spec.language_model for task in tasks):
            logger.warning(
                "Only the backbone of this %s is used, under new heads. To train its own head, pass one tokenised "
                "dataset and no tasks.",
                type(model).__name__,
            )
    elif isinstance(model, str | PathLike):
        # Half-precision checkpoints would otherwise be trained in half precision, where small updates round away.
        backbone = _load_model(AutoModel, model, torch.float32, init_kwargs)
    else:
        raise UserError(
            f"model is a {type(model).__name__}. Give a model id, a folder or a transformers model, and ask for LoRA "
            "with peft_config=."
        )
    if tokenizer is None and any(task.text != "input_ids" for task in tasks):
        tokenizer = _load_tokenizer(backbone.name_or_path, tasks, init_kwargs)
    if tokenizer is not None:
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if getattr(backbone.config, "pad_token_id", None) is None:
            backbone.config.pad_token_id = tokenizer.pad_token_id
        if not tokenizer.is_fast and any(task.spec.per_word for task in tasks):
            raise UserError("Tagging needs a tokenizer that reports offsets. Use one with a tokenizer.json.")
    tasks = [dataclasses.replace(task, max_length=_max_length(task, max_length, backbone, tokenizer)) for task in tasks]
    _restore_pooler(backbone, tasks)
    assembled = model if isinstance(model, MultiTaskModel) else MultiTaskModel(backbone, [])
    assembled.tokenizer = tokenizer
    for task in tasks:
        is_first = task.spec.language_model and assembled.language_head(task) is None
        assembled.set_task(task, _pretrained_head(model, backbone, task, init_kwargs) if is_first else None)
    if peft_config is not None:
        add_adapter(backbone, peft_config)
        for task in (task for task in assembled.tasks if task.spec.language_model):
            assembled.head(task.name).requires_grad_(False)  # it is as pretrained as the backbone
    if bottleneck is not None:
        assembled.set_bottleneck(bottleneck)
    settle_generation(assembled)
    return assembled


def _pretrained_head(model: Any, backbone: PreTrainedModel, task: Task, init_kwargs: Mapping[str, Any]) -> Head | None:
    """The language-model head of the given model, or of the checkpoint that its backbone came from."""
    auto_model = task.spec.auto_model
    if task.spec.unfit_for(backbone.config):
        return None  # making a new one gives the reason
    if isinstance(model, auto_model._model_mapping[type(backbone.config)]):
        return Head(model, backbone)
    if not backbone.name_or_path:
        return None
    return Head(_load_model(auto_model, backbone.name_or_path, backbone.dtype, init_kwargs), backbone).to(
        backbone.device
    )


def saved_model(model: Any, tasks: Sequence[Task], init_kwargs: Mapping[str, Any] | None = None) -> Any:
    """The folder or Hub id of a saved run is loaded with its heads. Anything else is returned as it is."""
    options = {name: value for name, value in (init_kwargs or {}).items() if name in hub.DOWNLOAD_OPTIONS}
    local = isinstance(model, str | PathLike) and any(Path(model, name).is_file() for name in (MANIFEST, HEADS))
    if local or (hub.is_remote(model) and hub.holds_run(model, **options)):
        kinds = [task.kind for task in tasks if isinstance(getattr(task, "kind", None), TaskKind)]
        return MultiTaskModel.from_pretrained(model, kinds=kinds, **options)  # type: ignore[arg-type]
    return model


def _load(auto_class: Any, source: str | PathLike[str], options: Mapping[str, Any]) -> Any:
    try:
        return auto_class.from_pretrained(source, **{"trust_remote_code": False, **options})
    except (OSError, ValueError, TypeError) as error:
        reason = str(error).strip().splitlines()[0]
        raise UserError(
            f"Cannot load {str(source)!r}: {reason}\nGive a model id on the Hugging Face Hub, or a folder with a "
            "model and its tokenizer, and check model_init_kwargs. Pickled weights (.bin) can run code: if you trust "
            "them, set use_safetensors to false there."
        ) from error


def _load_model(auto_class: Any, source: str | PathLike[str], dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    return _load(auto_class, source, {"dtype": dtype, "use_safetensors": True, "use_kernels": False, **options})


def _load_tokenizer(source: str, tasks: Sequence[Task], init_kwargs: Mapping[str, Any]) -> PreTrainedTokenizerBase:
    if not source:
        raise UserError("This model was not loaded by name, so pass its tokenizer as processing_class=.")
    shared = ("revision", "token", "cache_dir", "subfolder", "local_files_only", "trust_remote_code")
    options = {name: value for name, value in init_kwargs.items() if name in shared}
    tokenizer = _load(AutoTokenizer, source, options)
    if Path(source).is_dir() and len(tokenizer) <= len(tokenizer.all_special_tokens):
        # Without tokenizer files transformers builds an empty vocabulary, and every word would be unknown.
        raise UserError(f"{source} holds no tokenizer. Save one there, or pass it as processing_class=.")
    if getattr(tokenizer, "add_prefix_space", None) is False and any(task.spec.tags_words for task in tasks):
        # Byte-level tokenizers then split a word alike at the start of a text, inside it and on its own.
        tokenizer = _load(AutoTokenizer, source, {**options, "add_prefix_space": True})
    return tokenizer


def _max_length(
    task: Task, default: int | None, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None
) -> int:
    positions = getattr(backbone.config, "max_position_embeddings", None)
    limit = positions - first_position(backbone) if positions and positions > 0 else 2**31
    asked = task.max_length or default
    if asked is None:
        return min(_DEFAULT_MAX_LENGTH, limit, limit if tokenizer is None else tokenizer.model_max_length)
    if not _MIN_LENGTH <= asked <= limit:
        raise UserError(f"Task {task.name!r}: set max_length between {_MIN_LENGTH} and {limit}, not {asked}.")
    return asked


def _restore_pooler(backbone: PreTrainedModel, tasks: Sequence[Task]) -> None:
    """A backbone taken from a tagger or a language model has no pooler, which BERT's row heads read."""
    if getattr(backbone, "pooler", True) is None and (whole := [task for task in tasks if not task.spec.per_word]):
        backbone.pooler = stock_model(whole[0], backbone).base_model.pooler
        backbone.to(backbone.device)
