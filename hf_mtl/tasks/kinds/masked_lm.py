"""Recover hidden tokens of unlabelled text."""

from typing import Any

from transformers import AutoModelForMaskedLM

from ..base import Task
from .language import LanguageKind
from .sequence import Example, cut_if, text_of, truncated


class MaskedLM(LanguageKind):
    """Every ordinary token is a unit until some are drawn to be hidden. To answer a text, its mask tokens are."""

    name = "masked_lm"
    masks_tokens = True
    auto_model = AutoModelForMaskedLM

    def unfit_for(self, config: Any) -> str | None:
        return "it is no encoder" if config.is_encoder_decoder else super().unfit_for(config)

    def generates(self, task: Task) -> bool:
        return False

    def encode(self, task: Task, tokenizer: Any, inputs: list[list[Any]], cells: list[Any] | None) -> list[Example]:
        if tokenizer.mask_token_id is None:
            raise task.error("the tokenizer has no mask token. Choose a backbone that was trained on masked text.")
        texts = [" ".join(cell) if isinstance(cell, list) else text_of(cell) for cell in inputs[0]]
        encoded, cut = truncated(tokenizer, task.max_length, texts)
        special, mask, examples = set(tokenizer.all_special_ids), tokenizer.mask_token_id, []
        for ids, is_cut in zip(encoded["input_ids"], cut, strict=True):
            units = [
                place for place, token in enumerate(ids) if (token == mask if cells is None else token not in special)
            ]
            types = [0] * len(ids) if "token_type_ids" in encoded else []
            examples.append(Example(ids, types, [len(ids)], units, [ids[place] for place in units], cut_if(is_cut)))
        return examples
