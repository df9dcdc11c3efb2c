"""From what the user calls `model` to a `MultiTaskModel` for a run's tasks."""

import dataclasses
import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import nn
from transformers import AutoModel, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from .. import compat, hub
from ..errors import UserError
from ..storage.model_files import HEADS, MANIFEST
from ..tasks import Task, TaskKind
from . import adapters, quantization, vocabulary
from .families import first_position
from .generation import settle_generation
from .heads import Head, backbone_of, refusing, stock_model
from .mean_pooling import choose_pooling, refuse_pooling_layer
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
    pooling: str = "stock",
) -> MultiTaskModel:
    """The returned model's tasks have their `max_length` and `pooling` filled in."""
    as_published = tokenizer is None and hub.is_remote(model)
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
    require_one_device(model if isinstance(model, nn.Module) else backbone)
    refuse_pooling_layer(backbone.config)
    _settle_attention(backbone)
    if tokenizer is None and any(task.text != "input_ids" for task in tasks):
        tokenizer = _load_tokenizer(backbone.name_or_path, tasks, init_kwargs)
    if tokenizer is not None:
        if not isinstance(model, MultiTaskModel):
            rows = getattr(backbone.config.get_text_config(), "vocab_size", None)
            as_published &= rows is None or len(tokenizer) <= rows
            vocabulary.fit_embeddings(model if isinstance(model, PreTrainedModel) else backbone, tokenizer)
            if isinstance(model, PreTrainedModel) and model.base_model is not backbone:  # T5's has its own config
                backbone.config.vocab_size = model.config.vocab_size
        elif tokenizer is not model.tokenizer:
            vocabulary.fit_embeddings(backbone, tokenizer, may_grow=False)
        vocabulary.align_tokens(backbone, tokenizer)
        vocabulary.keep_when_saved(tokenizer)
        if not tokenizer.is_fast and any(task.spec.per_word for task in tasks):
            raise UserError("Tagging needs a tokenizer that reports offsets. Use one with a tokenizer.json.")
    tasks = [dataclasses.replace(task, max_length=_max_length(task, max_length, backbone, tokenizer)) for task in tasks]
    if pooling == "auto" and (bottleneck or getattr(model, "bottleneck", None)):
        pooling = "stock"
    known = {task.name: task.pooling or "stock" for task in getattr(model, "tasks", ())}
    for task in tasks:
        task.pooling = known.get(task.name) or choose_pooling(task, backbone, pooling)
    _restore_pooler(backbone, tasks)
    quantization.settle(backbone)
    vocabulary.hold_padding_embedding(backbone)
    assembled = model if isinstance(model, MultiTaskModel) else MultiTaskModel(backbone, [])
    assembled.tokenizer = tokenizer
    for task in tasks:
        is_first = task.spec.language_model and assembled.language_head(task) is None
        assembled.set_task(task, _pretrained_head(model, backbone, task, init_kwargs) if is_first else None)
    vocabulary.share_special_ids(backbone.config, [assembled.head(task.name).stock for task in assembled.tasks])
    if peft_config is not None:
        adapters.add_adapter(backbone, peft_config)
        adapters.require_modules_to_save(backbone, assembled.heads)
        adapters.fit_heads(backbone, assembled.language_models)
        if tokenizer is not None and not as_published:
            adapters.warn_of_frozen_tokens(backbone, assembled.language_models, tokenizer)
    if not adapters.has_adapter(backbone):
        quantization.require_frozen(backbone)
    if bottleneck is not None:
        assembled.set_bottleneck(bottleneck)
    settle_generation(assembled)
    return assembled


def require_one_device(model: nn.Module) -> None:
    for places in (vars(module).get("hf_device_map") or {} for module in model.modules()):
        if len(devices := set(map(str, places.values()))) > 1 or "disk" in devices:
            raise UserError(
                f"A device_map spreads the model over {', '.join(sorted(devices))}, and cannot keep the tasks' "
                "gradients apart. Load it without one, and launch with DDP or FSDP2 instead."
            )


def _settle_attention(backbone: PreTrainedModel) -> None:
    """Where the kind of attention changes the answers, it must be the same for every text and after reloading."""
    config = backbone.config
    if getattr(config, "attention_type", None) == "block_sparse":
        logger.warning("Using full attention: block-sparse attention turns into it for good at the first short text.")
        config.attention_type = "original_full"
        for module in list(backbone.modules()):
            getattr(module, "set_attention_type", lambda _: None)("original_full")
    if compat.prefers_eager_attention(backbone):
        config.attn_implementation = "eager"  # under this name it is saved; SDPA leaves out Gemma 2's soft cap


def _pretrained_head(model: Any, backbone: PreTrainedModel, task: Task, init_kwargs: Mapping[str, Any]) -> Head | None:
    """The language-model head of the given model, or of the checkpoint that its backbone came from."""
    auto_model = task.spec.auto_model
    if task.spec.unfit_for(backbone.config):
        return None  # making a new one gives the reason
    if isinstance(model, compat.auto_classes(auto_model)[type(backbone.config)]):
        return _language_head(model, backbone)
    if not backbone.name_or_path:
        return None
    stock = _load_model(auto_model, backbone.name_or_path, backbone.dtype, init_kwargs)
    if stock.config.get_text_config().vocab_size != (rows := backbone.config.get_text_config().vocab_size):
        stock.resize_token_embeddings(rows)
    return _language_head(stock, backbone).to(backbone.device)


def _language_head(stock: PreTrainedModel, backbone: PreTrainedModel) -> Head:
    head = Head(stock, backbone)
    quantization.dequantize(head, backbone.dtype)  # heads are saved as plain tensors
    return head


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
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the tokenizers library raises nothing more specific
        reason = str(error).strip().partition("\n")[0]
        if damaged := _damaged_file(source, options):
            raise UserError(f"{damaged} is damaged ({reason}). Download or copy it again.") from error
        raise UserError(
            f"Cannot load {str(source)!r}: {reason}\nGive a model id on the Hugging Face Hub, or a folder with a "
            "model and its tokenizer, and check model_init_kwargs. Pickled weights (.bin) can run code: if you trust "
            "them, set use_safetensors to false there."
        ) from error


def _damaged_file(source: str | PathLike[str], options: Mapping[str, Any]) -> Path | None:
    """transformers seldom says which file it could not read."""
    folder = Path(source)
    if not folder.is_dir():
        where = {name: options.get(name) for name in ("revision", "cache_dir")}
        with suppress(OSError, ValueError):
            folder = Path(cached_file(str(source), "config.json", local_files_only=True, **where)).parent
    folder /= options.get("subfolder") or ""
    for path in sorted(folder.glob("*")):
        try:
            if path.suffix == ".safetensors":
                safe_open(path, "pt")
            elif path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.match("pytorch_model*.bin") and options.get("use_safetensors") is False:
                torch.load(path, map_location="meta", weights_only=True)
        except Exception:
            return path
    return None


def _load_model(auto_class: Any, source: str | PathLike[str], dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    defaults = {"dtype": dtype, "use_safetensors": True, "use_kernels": False}
    asked = {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = _load(auto_class, source, {**defaults, **quantization.with_config_object(options), **asked})
    unread = {name for name in report["missing_keys"] if auto_class is AutoModel and "pooler" not in name}
    if not options.get("ignore_mismatched_sizes"):
        unread |= {name for name, *_ in report["mismatched_keys"]}
    if unread:
        raise UserError(
            f"The weights in {str(source)!r} (model.safetensors, or its shards) do not fit its config.json: "
            f"{len(unread)} are missing or of another shape, such as {min(unread)}, and would be random. Download or "
            "copy the model again. If that is meant, load it yourself and pass it as the model."
        )
    return model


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
    positions = getattr(backbone.config.get_text_config(), "max_position_embeddings", None)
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
        with refusing(whole[0], backbone.config, "making its head"):
            backbone.pooler = stock_model(whole[0], backbone.config).base_model.pooler
        backbone.to(backbone.device)
