"""Write a target text for a source text, with an encoder-decoder."""

from typing import Any

from transformers import AutoModelForSeq2SeqLM

from ..base import BLANK, Task
from .language import LanguageKind
from .sequence import Example, cut_if, text_of, truncated


class Seq2Seq(LanguageKind):
    """A row's second sequence is its target, which the model shifts for the decoder."""

    name = "seq2seq"
    has_target_sequence = True
    metric_names = ("chrf", "bleu", "perplexity")
    auto_model = AutoModelForSeq2SeqLM

    def generates(self, task: Task) -> bool:
        return task.metric is None or super().generates(task)

    def encode(self, task: Task, tokenizer: Any, inputs: list[list[Any]], cells: list[Any] | None) -> list[Example]:
        texts = [
            [task.prefix + text_of(cell) for cell in inputs[0]],
            *(list(map(text_of, pair)) for pair in inputs[1:]),
        ]
        encoded, cut = truncated(tokenizer, task.max_length, *texts)
        sources = encoded["input_ids"]
        if cells is None:
            return [Example(ids, [], [len(ids)], [], None, cut_if(cut[row])) for row, ids in enumerate(sources)]
        targets, cut_targets = truncated(tokenizer, task.max_length, text_target=list(map(text_of, cells)))
        return [
            Example(
                source + target,
                [],
                [len(source), len(target)],
                list(range(len(source), len(source + target))),
                [BLANK] * len(target) if cells[row] is None else target,
                cut_if(cut[row] or cut_targets[row]),
            )
            for row, (source, target) in enumerate(zip(sources, targets["input_ids"], strict=True))
        ]
