"""A span of a context of any length that answers a question."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForQuestionAnswering

from ..base import ABSENT, BLANK, BadCell, Task, entropy
from ..cells import as_nested
from ..metrics import answer_scores, compute
from .sequence import Example, SequenceKind, cut_if, text_of

_LONGEST_ANSWER = 30  # tokens


class _Window(NamedTuple):
    input_ids: list[int]
    token_type_ids: list[int]
    first: int  # the place of its first token of the context
    offsets: list[tuple[int, int]]  # of its tokens of the context
    cuts_question: bool


class QuestionAnswering(SequenceKind):
    """`text` is the question and `text_pair` the context, which is read in windows that overlap by a third.

    A unit is a window. One that does not hold the answer points at its first token.
    """

    name = "question_answering"
    per_word = True
    reads = "tokens"
    metric_names = ("f1", "exact_match")
    auto_model = AutoModelForQuestionAnswering

    def head_config(self, task: Task) -> dict[str, Any]:
        return {"num_labels": 2}

    def outputs(self, task: Task) -> int:
        return 2 * (task.max_length or 0)

    def targets(self, task: Task, cells: Sequence[Any], units: Sequence[int]) -> np.ndarray:
        return np.full((sum(units), 2), BLANK)

    def encode(self, task: Task, tokenizer: Any, inputs: list[list[Any]], cells: list[Any] | None) -> list[Example]:
        examples = []
        for row, windows in enumerate(_windows(task, tokenizer, inputs)):
            lengths = [len(window.input_ids) for window in windows]
            targets = [(BLANK, BLANK)] * len(windows)
            if cells is not None and cells[row] is not None:
                span = _answer_span(cells[row], text_of(inputs[1][row]), row)
                targets = [_answer_tokens(window, span) for window in windows]
            ids = list(chain(*(window.input_ids for window in windows)))
            types = list(chain(*(window.token_type_ids for window in windows)))
            firsts = np.cumsum([0, *lengths[:-1]]).tolist()
            examples.append(Example(ids, types, lengths, firsts, targets, cut_if(windows[0].cuts_question)))
        return examples

    def unit_weights(self, task: Task, targets: Tensor) -> Tensor:
        return (targets[:, 0] != BLANK).float()

    def loss(self, task: Task, logits: Tensor, targets: Tensor, label_smoothing: float = 0.0) -> Tensor:
        logits = logits.unflatten(1, (-1, 2))
        losses = functional.cross_entropy(logits, targets, ignore_index=BLANK, reduction="none")
        if label_smoothing:
            real = logits != ABSENT
            spread = -(logits.log_softmax(1) * real).sum(1) / real.sum(1) * (targets != BLANK)
            losses = torch.lerp(losses, spread, label_smoothing)
        return losses.mean(1)

    def prior_loss(self, task: Task, targets: Tensor) -> float:
        return float(sum(entropy(ends.bincount()) for ends in targets[targets[:, 0] != BLANK].T)) / 2

    def answers(
        self, task: Task, tokenizer: Any, inputs: list[list[Any]], logits: Tensor
    ) -> tuple[list[Any], list[Any]]:
        """Each row's best span over all its windows, and its probability within its window."""
        found, scores, units = [], [], iter(logits.unflatten(1, (-1, 2)))
        for context, windows in zip(inputs[1], _windows(task, tokenizer, inputs), strict=True):
            best = (-np.inf, "", 0.0)
            for window, window_logits in zip(windows, units, strict=False):
                if not window.offsets:
                    continue
                inside = slice(window.first, window.first + len(window.offsets))
                ends = functional.pad(window_logits[inside, 1], (0, _LONGEST_ANSWER - 1), value=-np.inf)
                spans = window_logits[inside, :1] + ends.unfold(0, _LONGEST_ANSWER, 1)
                start, extent = divmod(int(spans.argmax()), _LONGEST_ANSWER)
                text = text_of(context)[window.offsets[start][0] : window.offsets[start + extent][1]].strip()
                probability = (spans.max() - window_logits.logsumexp(0).sum()).exp()
                best = max(best, (float(spans.max()), text, float(probability)))
            found.append(best[1])
            scores.append(best[2])
        return found, scores

    def metrics(self, task: Task, predictions: Sequence[Any], cells: Sequence[Any]) -> dict[str, float]:
        return compute(answer_scores, *self.metric_inputs(task, predictions, cells))

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        predicted, true = super().metric_inputs(task, predictions, cells)
        return predicted, [_answers(cell, row)[0] for row, cell in enumerate(true)]


def _windows(task: Task, tokenizer: Any, inputs: list[list[Any]]) -> list[list[_Window]]:
    assert task.max_length is not None
    encoded = tokenizer(*([text_of(cell) for cell in column] for column in inputs), truncation=False, verbose=False)
    rows: list[list[_Window]] = []
    for row, encoding in enumerate(encoded.encodings):
        ids, types = encoded["input_ids"][row], encoded["token_type_ids"][row] if "token_type_ids" in encoded else []
        context = [token for token, sequence in enumerate(encoding.sequence_ids) if sequence == 1]
        begin, end = (context[0], context[-1] + 1) if context else (len(ids), len(ids))
        before, after = list(range(begin)), list(range(end, len(ids)))
        if len(ids) > task.max_length and begin > task.max_length // 2:  # a long question gives way, but for its end
            before = before[: task.max_length // 2 - 1] + before[-1:]
        room = max(task.max_length - len(before) - len(after), 1)
        overlap, offsets = room // 3, encoding.offsets
        rows.append([])
        for start in range(begin, max(end - overlap, begin + 1), room - overlap):
            stop = min(start + room, end)
            tokens = [*before, *range(start, stop), *after]
            kept_ids, kept_types = ([values[token] for token in tokens] if values else [] for values in (ids, types))
            rows[-1].append(_Window(kept_ids, kept_types, len(before), offsets[start:stop], len(before) < begin))
    return rows


def _answers(cell: Any, row: int) -> tuple[list[str], list[int]]:
    """From `{"text": […], "answer_start": […]}` or a list of mappings, also as text, or from the answer alone."""
    parsed = as_nested(cell)
    if isinstance(parsed, list) and parsed and all(isinstance(answer, dict) for answer in parsed):
        starts = [answer["answer_start"] for answer in parsed if "answer_start" in answer]
        parsed = {"text": [answer.get("text") for answer in parsed], "answer_start": starts}
    if not isinstance(parsed, dict):
        return [str(text) for text in (cell if isinstance(cell, list) else [cell])], []
    texts, places = (
        value if isinstance(value, list) else [value] for value in (parsed.get("text"), parsed.get("answer_start", []))
    )
    if not all(isinstance(text, str) for text in texts) or not all(isinstance(place, int) for place in places):
        raise BadCell(row, "an answer needs `text`, and `answer_start` in characters")
    return texts, places  # type: ignore[return-value]


def _answer_span(cell: Any, context: str, row: int) -> tuple[int, int]:
    texts, places = _answers(cell, row)
    if not texts or not texts[0].strip():
        raise BadCell(row, "the question has no answer, and one is always predicted; remove the row")
    start = places[0] if places else context.find(texts[0])
    if start < 0 or not context.startswith(texts[0], start):
        raise BadCell(row, f"the context does not hold the answer {texts[0]!r:.60}{f' at {start}' if places else ''}")
    return start + len(texts[0]) - len(texts[0].lstrip()), start + len(texts[0].rstrip())


def _answer_tokens(window: _Window, span: tuple[int, int]) -> tuple[int, int]:
    inside = [token for token, (start, end) in enumerate(window.offsets) if start < span[1] and end > span[0]]
    if not inside or window.offsets[0][0] > span[0] or window.offsets[-1][1] < span[1]:
        return 0, 0
    return window.first + inside[0], window.first + inside[-1]
