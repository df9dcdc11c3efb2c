"""Where a task's predictions go wrong: by class, by pair of classes and by row. The result quotes the user's rows."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..data.tag_schemes import entities, is_outside, marks_entities
from .base import BLANK, Task
from .cells import is_blank, words
from .kinds.classification import Classification
from .kinds.multi_label import MultiLabel
from .kinds.multiple_choice import MultipleChoice
from .kinds.regression import Regression
from .kinds.token_classification import TokenClassification
from .labels import LabelIndex

NONE = "(none)"
_LONGEST_TEXT = 300

type Span = tuple[str, int, int]  # a class, with its first word and its end. A row's class has (0, 0).


class _Row(NamedTuple):
    number: int
    true: set[Span]
    predicted: set[Span]
    label: str = ""
    prediction: str = ""
    size: float | None = None  # of its mistake: the model's confidence, or a regression's error
    word: int | None = None


def has_breakdown(task: Task) -> bool:
    kinds = Classification | TokenClassification | MultiLabel | MultipleChoice
    return isinstance(task.spec, kinds) or (isinstance(task.spec, Regression) and task.spec.outputs(task) == 1)


def breakdown(
    task: Task,
    inputs: Sequence[Sequence[Any]],
    cells: Sequence[Any],
    decoded: tuple[Sequence[Any], Sequence[Any]],
    most: int = 20,
) -> dict[str, Any]:
    """Every class's scores, weakest first, with the `most` commonest confusions and surest mistakes."""
    rows = list(_rows(task, cells, *decoded))
    true, predicted, hits, confusions = Counter[str](), Counter[str](), Counter[str](), Counter[tuple[str, str]]()
    for row in rows:
        for counter, spans in ((true, row.true), (predicted, row.predicted), (hits, row.true & row.predicted)):
            counter.update(span[0] for span in spans)
        confusions.update(_confused(row))
    classes: list[dict[str, Any]] = [
        {
            "class": name,
            "precision": hits[name] / max(predicted[name], 1),
            "recall": hits[name] / max(true[name], 1),
            "f1": 2 * hits[name] / (predicted[name] + true[name]),
            "support": true[name],
        }
        for name in true | predicted
    ]
    wrong = [row for row in rows if row.size is not None and math.isfinite(row.size)]
    measure = "error" if isinstance(task.spec, Regression) else "confidence"
    return {
        "classes": sorted(classes, key=lambda one: (one["f1"], -one["support"], one["class"])),
        "confusions": [
            {"label": label, "prediction": prediction, "count": count}
            for (label, prediction), count in confusions.most_common(most)
        ],
        "mistakes": [
            {"label": row.label, "prediction": row.prediction, measure: row.size, "text": _text(inputs, row)}
            for row in heapq.nlargest(most, wrong, key=lambda row: row.size or 0)
        ],
    }


def _rows(task: Task, cells: Sequence[Any], predictions: Sequence[Any], scores: Sequence[Any]) -> Iterator[_Row]:
    """The labelled rows."""
    kind, index = task.spec, LabelIndex(task)
    by_entity = kind.per_word and marks_entities(task.output_names)
    for number, (cell, prediction, score) in enumerate(zip(cells, predictions, scores, strict=True)):
        if is_blank(cell):
            continue
        if isinstance(kind, Regression | MultipleChoice):  # which have no classes
            for guess, label in zip(*kind.metric_inputs(task, [prediction], [cell]), strict=True):
                size = abs(guess - label) if isinstance(kind, Regression) else score
                if label != guess and (isinstance(kind, Regression) or label != BLANK):
                    yield _Row(number, set(), set(), f"{label:g}", f"{guess:g}", size)
            continue
        classes = [index[label] for label in kind.cell_labels(task, cell)]
        known = {place: index.names[found] for place, found in enumerate(classes) if found != BLANK}
        if classes and not known:
            continue
        if kind.per_word:
            spans = (_spans(tags, by_entity) for tags in (list(known.values()), [prediction[word] for word in known]))
            row = _Row(number, *spans)  # type: ignore[arg-type]
            if wrong := [word for word, tag in known.items() if tag != prediction[word]]:
                word = max(wrong, key=score.__getitem__)
                row = row._replace(label=known[word], prediction=prediction[word], size=score[word], word=word)
            yield row
            continue
        true, guessed = set(known.values()), set(prediction) if isinstance(kind, MultiLabel) else {prediction}
        if isinstance(kind, MultiLabel):  # how sure it is of its surest wrong decision
            sureness = [score[name] for name in guessed - true] + [1 - score.get(name, 0) for name in true - guessed]
            score = max(sureness, default=None)
        yield _Row(
            number,
            {(name, 0, 0) for name in true},
            {(name, 0, 0) for name in guessed},
            ", ".join(sorted(true)) or NONE,
            ", ".join(sorted(guessed)) or NONE,
            None if true == guessed else score,
        )


def _spans(tags: list[str], by_entity: bool) -> set[Span]:
    if by_entity:
        return {(name or "entity", start, stop) for name, start, stop in entities(tags)}
    return {(tag, word, word + 1) for word, tag in enumerate(tags) if not is_outside(tag)}


def _confused(row: _Row) -> Iterator[tuple[str, str]]:
    """Each missed class with those wrongly predicted in its very place. Either may stand alone."""
    missed, extra = sorted(row.true - row.predicted), sorted(row.predicted - row.true)
    for span in missed:
        for name in [other[0] for other in extra if other[1:] == span[1:]] or [NONE]:
            yield span[0], name
    yield from ((NONE, span[0]) for span in extra if all(span[1:] != other[1:] for other in missed))


def _text(inputs: Sequence[Sequence[Any]], row: _Row) -> str:
    cells = [column[row.number] for column in inputs]
    if row.word is None:
        text = " | ".join(" / ".join(map(str, cell)) if isinstance(cell, list) else str(cell) for cell in cells if cell)
    else:  # the word in brackets, with a few before it
        sentence, start = words(cells[0]), max(row.word - 5, 0)
        marked = (f"[{word}]" if place == row.word else word for place, word in enumerate(sentence[start:], start))
        text = "… " * bool(start) + " ".join(marked)
    return text[:_LONGEST_TEXT] + "…" * (len(text) > _LONGEST_TEXT)
