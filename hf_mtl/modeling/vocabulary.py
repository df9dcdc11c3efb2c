"""Make a tokenizer, a backbone and its heads agree on their tokens."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.tokenization_auto import MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
from transformers.trainer_utils import align_special_tokens

from ..errors import UserError

logger = logging.getLogger("hf_mtl")

_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id")
_ZERO_PADDING_ON_LOADING = ("funnel", "youtu")


def fit_embeddings(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, *, may_grow: bool = True) -> None:
    """Give the tokenizer's added tokens the rows that they lack."""
    rows = getattr(model.config.get_text_config(), "vocab_size", None) or len(tokenizer)
    if len(tokenizer) <= rows:
        return
    if tokenizer.vocab_size > rows or not may_grow:
        raise UserError(
            f"The tokenizer has {len(tokenizer):,} tokens, but this {model.config.model_type} model has embeddings for "
            f"only {rows:,}. Use the model's own tokenizer."
        )
    logger.warning(
        "The tokenizer has %d added tokens that the model lacks. They get new embeddings.", len(tokenizer) - rows
    )
    model.resize_token_embeddings(len(tokenizer))


def align_tokens(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Do now what `Trainer.train` would do later, behind the heads' backs."""
    config = backbone.config.get_text_config()
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    padding = getattr(config, "pad_token_id", None)
    if padding is None:
        config.pad_token_id = tokenizer.pad_token_id
    elif padding != tokenizer.pad_token_id and _counts_positions_from(backbone, padding):
        if padding not in tokenizer.all_special_ids:
            raise UserError(
                f"This {config.model_type} model counts positions from its pad_token_id, {padding}, but the tokenizer "
                f"pads with {tokenizer.pad_token_id}. Use the model's own tokenizer, or correct the id in its config."
            )
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
    align_special_tokens(backbone, tokenizer)


def _counts_positions_from(backbone: PreTrainedModel, padding: int) -> bool:
    """Then another id would be another model, once it is reloaded."""
    modules = (module for name, module in backbone.named_modules() if "position" in name)
    return any(getattr(module, "padding_idx", None) == padding for module in modules)


def hold_padding_embedding(backbone: PreTrainedModel) -> None:
    """Where transformers zeroes this row at each load, a tied output layer must not learn to rely on it."""
    config = backbone.config
    if config.model_type in _ZERO_PADDING_ON_LOADING and config.pad_token_id is not None:
        weight, row = backbone.get_input_embeddings().weight, torch.tensor([config.pad_token_id])
        weight.data[row] = 0
        if weight.requires_grad:
            weight.register_hook(lambda gradient: gradient.index_fill(0, row.to(gradient.device), 0))


def share_special_ids(config: Any, stocks: Sequence[PreTrainedModel]) -> None:
    """Each head has its own copy of the backbone's config."""
    config = config.get_text_config()
    for stock in stocks:
        stock.config.get_text_config().update({n: getattr(config, n) for n in _SPECIAL_IDS if hasattr(config, n)})
        if stock.can_generate():
            stock.generation_config.pad_token_id = getattr(config, "pad_token_id", None)


def keep_when_saved(tokenizer: PreTrainedTokenizerBase) -> None:
    """A tokenizer saves these settings only if it was made with them."""
    for name in ("padding_side", "truncation_side", "model_input_names"):
        tokenizer.init_kwargs[name] = getattr(tokenizer, name)


def warn_of_other_class(folder: Path, tokenizer: PreTrainedTokenizerBase, model_type: str) -> None:
    """For some architectures `AutoTokenizer` ignores the saved class, and no file can stop it."""
    if model_type in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS:
        other, text = AutoTokenizer.from_pretrained(folder, trust_remote_code=False), "It's 2048 km  to Zürich.\n\nOK?"
        if other.encode(text) != tokenizer.encode(text):
            logger.warning(
                "For a %s model AutoTokenizer takes %s, which splits texts otherwise than in training. Load the "
                "export's tokenizer with %s.from_pretrained.",
                *(model_type, type(other).__name__, type(tokenizer).__name__),
            )
