"""Generate a task's answers with the stock `generate`."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import batched
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig, PreTrainedModel

from .. import kernels
from ..batching.omissions import Omissions
from ..batching.rows import Rows, RowSource
from ..tasks import Task
from ..tasks.chat_template import PLAIN_CHAT_TEMPLATE, ChatTemplate, ChatTemplateError
from ..tasks.kinds.causal_lm import CausalLM, prompt_format
from ..tasks.kinds.sequence import Omission
from .families import first_position
from .model import MultiTaskModel
from .padded import padded_inputs

_BATCH_ROWS = 32
# All else in a generation config samples, searches or reweights. The lengths are only an export's defaults.
_KEPT = (
    "bos_token_id",
    "pad_token_id",
    "decoder_start_token_id",
    "forced_bos_token_id",
    "max_length",
    "max_new_tokens",
)


def settle_generation(model: MultiTaskModel) -> None:
    """Record each task's prompt format, and give its head the generation config that is saved and exported."""
    tokenizer = model.tokenizer
    if tokenizer is None:
        return
    causal = [task for task in model.tasks if isinstance(task.spec, CausalLM)]
    if any(task.prompt_format == "chat" for task in causal):
        tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT_TEMPLATE
    for task in causal:
        model.set_task(replace(task, prompt_format=prompt_format(task, tokenizer)))
    # Tasks share one head, so one that chats has the last word.
    for task in sorted(model.tasks, key=lambda task: task.prompt_format == "chat"):
        if task.spec.language_model and (stock := model.head(task.name).stock).can_generate():
            stock.generation_config = greedy_config(model, task)


def greedy_config(model: MultiTaskModel, task: Task) -> GenerationConfig:
    """Greedy search that stops where the turn ends, whatever the base model's generation config asks for."""
    return _greedy_config(model, task, _template(model, task))


def _greedy_config(model: MultiTaskModel, task: Task, template: ChatTemplate | None) -> GenerationConfig:
    base = model.head(task.name).stock.generation_config
    settings = {name: getattr(base, name) for name in _KEPT}
    tokens, texts = template.stops() if template else ([], [])
    ends = base.eos_token_id if isinstance(base.eos_token_id, list) else [base.eos_token_id]
    ends = [*ends, model.tokenizer and model.tokenizer.eos_token_id, *tokens]
    ends = [token for token in dict.fromkeys(ends) if token is not None]
    if settings["pad_token_id"] is None:
        settings["pad_token_id"] = model.tokenizer and model.tokenizer.pad_token_id
    if (padding := [settings["pad_token_id"]]) in (base.bad_words_ids or ()):  # Marian never learned not to write it
        settings["bad_words_ids"] = [padding]
    if texts and task.prompt_format == "chat":
        settings["stop_strings"] = texts
    return GenerationConfig(**settings, eos_token_id=ends[0] if len(ends) == 1 else ends or None, use_cache=True)


def _template(model: MultiTaskModel, task: Task) -> ChatTemplate | None:
    if isinstance(task.spec, CausalLM) and model.tokenizer is not None and model.tokenizer.chat_template:
        with suppress(ChatTemplateError):  # tokenising a chat gives the reason
            return ChatTemplate(model.tokenizer)
    return None


@torch.no_grad()
def generate(
    model: MultiTaskModel,
    prompts: RowSource,
    task: Task,
    batch_size: int | None,
    index: Sequence[int] | np.ndarray,
    omissions: Omissions | None = None,
) -> list[str]:
    """Greedily, up to `max_length` new tokens. `prompts` were tokenised without labels.

    Answers that reach the limit are counted in `omissions`, or else reported at once.
    """
    assert task.max_length is not None
    writer, index = _Generator(model.eval(), task), np.asarray(index)
    lengths = prompts.token_counts()[index]
    limits = [writer.limit(length) for length in lengths.tolist()]
    texts, cut = [""] * len(index), 0
    # A batch runs as far as its longest prompt allows. Rows that had room left then go again, with their equals.
    waiting = np.argsort(-lengths, kind="stable").tolist()
    keys = lengths if not writer.can_pad else lengths * (lengths >= writer.positions)
    while waiting:
        batches, waiting = list(_batches(waiting, keys, batch_size or _BATCH_ROWS)), []
        for batch in batches:
            limit = min(limits[row] for row in batch)
            for row, (text, ended) in zip(batch, writer.write(prompts.take(index[batch]), limit), strict=True):
                if ended or limits[row] == limit:
                    texts[row], cut = text, cut + (not ended)
                else:
                    waiting.append(row)
        keys = lengths if not writer.can_pad else np.array(limits)
    counted = omissions or Omissions()
    counted.add(task, Omission.ANSWER_CUT, cut)
    if omissions is None:
        counted.report(len(index))
    return texts


def _batches(rows: Iterable[int], keys: np.ndarray, size: int) -> Iterator[list[int]]:
    groups = defaultdict(list)
    for row in rows:
        groups[keys[row]].append(row)
    return (list(batch) for group in groups.values() for batch in batched(group, size, strict=False))


class _Generator:
    """The task's stock model, and what turns its tokens into an answer."""

    def __init__(self, model: MultiTaskModel, task: Task) -> None:
        assert task.max_length is not None
        self._backbone, self._max_length = model.backbone, task.max_length
        self._tokenizer: Any = model.tokenizer
        self._stock: PreTrainedModel = model.head(task.name).with_backbone()
        template = _template(model, task)
        config = self._stock.generation_config = _greedy_config(model, task, template)
        config.max_length = config.max_new_tokens = None
        self._lead, self._ends = template.frame() if template and task.prompt_format == "chat" else ("", [])
        self._forwards = kernels.faster_forwards(self._stock)
        self._continues = not model.config.is_encoder_decoder
        positions = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
        self.positions = positions - first_position(model.backbone) if positions > 0 else 2**31
        # Without these, a decoder would count or read the padding on its left.
        takes = inspect.signature(self._stock.forward).parameters
        self.can_pad = not self._continues or {"attention_mask", "position_ids"} <= takes.keys()

    def _kept(self, length: int) -> int:
        """A prompt that fills all positions loses its first half."""
        return self.positions // 2 if length >= self.positions else length

    def limit(self, length: int) -> int:
        """How many tokens may follow a prompt."""
        return min(self._max_length, self.positions - (self._kept(length) if self._continues else 1))

    def write(self, prompts: Rows, limit: int) -> Iterator[tuple[str, bool]]:
        """Each answer, and whether it came to its end."""
        inputs = padded_inputs(prompts, self._backbone, left=self._continues)
        inputs.pop("token_type_ids", None)
        given = self._kept(inputs["input_ids"].shape[1]) if self._continues else 1
        if self._continues:
            inputs = {name: values[:, -given:] for name, values in inputs.items()}
        config = self._stock.generation_config
        options = {"tokenizer": self._tokenizer} if config.stop_strings else {}
        with kernels.replaced_forwards(self._forwards):
            written = self._stock.generate(**inputs, max_new_tokens=limit, **options)[:, given:].cpu().numpy()
        for ids, is_end in zip(
            written, np.isin(written, config.eos_token_id if config.eos_token_id is not None else []), strict=True
        ):
            ended = bool(is_end.any())
            text = self._tokenizer.decode(ids[: is_end.argmax() + 1] if ended else ids, skip_special_tokens=True)
            for stop in config.stop_strings or ():
                text, ended = text.partition(stop)[0], ended or stop in text
            text = text.strip().removeprefix(self._lead)
            yield (
                next((text.removesuffix(end) for end in self._ends if end and text.endswith(end)), text).strip(),
                ended,
            )
