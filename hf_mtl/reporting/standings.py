"""Each task's headline score beside its baselines, and its breakdown, for the console, the card and the page alike."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .summaries import Table, number

LEGEND = (
    "The constant baseline gives the training data's commonest answer or mean. "
    "The frozen one is a linear head on the backbone before fine-tuning."
)
_TIE = 5e-5  # scores are shown to four places


@dataclass
class Standing:
    task: str
    split: str
    metric: str
    score: float
    baselines: Mapping[str, float] = field(default_factory=dict)
    lower_is_better: bool = False

    def _lead(self, score: float, other: float) -> float:
        return other - score if self.lower_is_better else score - other

    @property
    def shortfall(self) -> str | None:
        """Which baseline the task did not beat, and what to try."""
        constant, frozen = self.baselines.get("constant"), self.baselines.get("frozen")
        opening = f"{self.task} did not beat"
        scores = f"{self.split} {self.metric} {self.score:.4f} against"
        if constant is not None and self._lead(self.score, constant) < _TIE:
            if frozen is not None and self._lead(frozen, constant) >= _TIE:
                advice = f"The frozen backbone scored {frozen:.4f}, so training did harm: try a lower learning_rate."
            else:
                advice = (
                    "Check the text and label columns, then try more rows or steps, a backbone for this language, or "
                    "for rare classes class_weights: balanced."
                )
            return f"{opening} a constant answer ({scores} {constant:.4f}). {advice}"
        if frozen is None or (lead := self._lead(self.score, frozen)) >= _TIE:
            return None
        if lead > -_TIE and self.score == 1 and not self.lower_is_better:
            return None  # nothing can beat a perfect score
        advice = "Try more rows or steps, or a larger backbone."
        if lead <= -_TIE:
            advice = "Try a lower learning_rate, more rows, or, if it shares the model, training it alone."
        return f"{opening} the frozen backbone ({scores} {frozen:.4f}). {advice}"


def standings(record: Any, tasks: Iterable[str], splits: Sequence[str] = ("test", "validation")) -> list[Standing]:
    """From a `Record`, for each task that has scores, on the first of the splits that has them."""
    found = []
    for task in tasks:
        scored = record.scores.get(task, {})
        if split := next((split for split in splits if scored.get(split)), None):
            scores, known = scored[split], record.baselines.get(task, {}).get(split, {})
            metric, lower_is_better = record.headlines.get(task, (None, False))
            if metric not in scores:
                metric, known = next(iter(scores)), {}
            baselines = {name: values[metric] for name, values in known.items() if metric in values}
            found.append(Standing(task, split, metric, scores[metric], baselines, lower_is_better))
    return found


def standings_table(found: Sequence[Standing]) -> Table:
    rows = [
        [
            *(one.task, one.split, one.metric + " (lower is better)" * one.lower_is_better, number(one.score)),
            *(number(one.baselines.get(name)) for name in ("constant", "frozen")),
        ]
        for one in found
    ]
    return Table(["task", "data", "metric", "score", "constant", "frozen"], rows)


def remarks(found: Sequence[Standing]) -> list[str]:
    """What goes under the table."""
    return [LEGEND] * any(one.baselines for one in found) + [text for one in found if (text := one.shortfall)]


def breakdown_blocks(breakdown: Mapping[str, Any], most: int, width: int) -> Iterator[str | Table]:
    """A heading and a table for each part, of `most` rows and with cells of `width` characters at most."""
    classes, mistakes = breakdown["classes"], breakdown["mistakes"]
    headings = {
        "classes": f"The {most} weakest of {len(classes):,} classes" if len(classes) > most else "Scores by class",
        "confusions": "Commonest confusions",
        "mistakes": "Largest errors" if mistakes and "error" in mistakes[0] else "Surest mistakes",
    }
    for part, heading in headings.items():
        if rows := breakdown[part][:most]:
            yield heading
            yield Table([*rows[0]], [[_cell(value, width) for value in row.values()] for row in rows])


def _cell(value: Any, width: int) -> str:
    """On one line, and without control characters, which a terminal would act on."""
    if not isinstance(value, str):
        return format(value, ".3f" if isinstance(value, float) else ",")
    text = " ".join("".join(char if char.isprintable() else " " for char in value).split())
    return text if len(text) <= width else text[: width - 1] + "…"
