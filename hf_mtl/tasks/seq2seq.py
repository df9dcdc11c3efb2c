"""Write a target text for a source text, with an encoder-decoder."""

from typing import Any

from transformers import AutoModelForSeq2SeqLM

from .base import BLANK
from .language import LanguageKind
from .sequence_kind import Example, text_of
lazy from .task import Task


class Seq2Seq(LanguageKind):
    """A row's second sequence is its target, which the model shifts for the decoder."""

    name = "seq2seq"
    has_target_sequence = True
    metric_names = ("chrf", "bleu", "perplexity")
    auto_model = AutoModelForSeq2SeqLM

    def generates(self, task: Task) -> bool:
        return task.metric is None or super().generates(task)

    def encode(self, task: Task, tokenizer: Any, inputs: list[list[Any]], cells: list[Any] | None) -> list[Example]:
        limit = {"truncation": True, "max_length": task.max_length}
        texts = [
            [task.prefix + text_of(cell) for cell in inputs[0]],
            *(list(map(text_of, pair)) for pair in inputs[1:]),
        ]
        sources = tokenizer(*texts, **limit)["input_ids"]
        if cells is None:
            return [Example(ids, [], [len(ids)], []) for ids in sources]
        targets = tokenizer(text_target=list(map(text_of, cells)), **limit)["input_ids"]
        return [
            Example(
                source + target,
                [],
                [len(source), len(target)],
                list(range(len(source), len(source + target))),
                [BLANK] * len(target) if cell is None else target,
            )
            for source, target, cell in zip(sources, targets, cells, strict=True)
        ]
