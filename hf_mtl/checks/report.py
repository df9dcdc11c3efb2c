"""What `hf-mtl check` shows: each task's data in figures, and the problems."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

import numpy as np
from datasets import Dataset

from ..batching.omissions import Omissions
from ..batching.tokenizing import tokenize
from ..data.row_numbers import select_rows, source_name
from ..data.streaming import stream_of
from ..tasks import Task, describe
from ..tasks.kinds.sequence import Omission
from .problems import Problem
from .scan import LabelScan

_SAMPLE_ROWS = 20_000
_SHOWN_LABELS = 20
_OMISSIONS = {Omission.NO_REPLY: "chats without a reply", Omission.UNWRITTEN: "with parts that the template omits"}


@dataclass
class SplitSummary:
    """One task's rows in one file. The last two figures need a tokenizer, and count among `tokenized` rows."""

    source: str
    rows: int
    blank_labels: int
    label_counts: dict[str, int]
    tokenized: int = 0
    in_windows: int = 0
    omissions: dict[Omission, int] = field(default_factory=dict)
    is_streamed: bool = False  # the figures are then those of its first rows

    def share(self, count: int) -> str:
        """With the number of rows, unless only a sample was tokenised."""
        return f"{count / self.tokenized:.1%}" + f" ({count:,})" * (count > 0 and self.tokenized == self.rows)


def summarize(task: Task, dataset: Dataset, tokenizer: Any = None) -> SplitSummary:
    labels = LabelScan(task, dataset)
    summary = SplitSummary(source_name(dataset), len(dataset), int((~labels.labelled).sum()), labels.counts)
    summary.is_streamed = stream_of(dataset) is not None
    if tokenizer is not None and task.max_length:
        if len(dataset) > _SAMPLE_ROWS:
            rows = np.random.default_rng(0).choice(len(dataset), _SAMPLE_ROWS, replace=False)
            dataset = select_rows(dataset, np.sort(rows))
        omissions = Omissions()
        with_labels = task.spec.language_model  # targets are cut too
        table = tokenize(dataset, [task], tokenizer, with_labels=with_labels, omissions=omissions)
        summary.tokenized, summary.in_windows = len(table), int((table.sizes("lengths") > 1).sum())
        summary.omissions = {omission: count for (_, omission), count in omissions.counts.items()}
    return summary


@dataclass
class Report:
    """`splits[task][split]` describes the files as given, and `held_out[task]` counts training rows set aside."""

    tasks: list[Task]
    splits: dict[str, dict[str, SplitSummary]]
    problems: list[Problem]
    held_out: dict[str, int] = field(default_factory=dict)
    steps: int | None = None
    steps_per_epoch: int | None = None

    @property
    def errors(self) -> list[Problem]:
        return [problem for problem in self.problems if problem.is_error]

    def __str__(self) -> str:
        lines = [line for task in self.tasks for line in (*self._task_lines(task), "")]
        if self.steps is not None:
            lines.append(f"Expected steps: {self.steps:,} ({self.steps_per_epoch:,} an epoch)")
        lines += [f"warning: {problem}" for problem in self.problems if not problem.is_error]
        return "\n".join([*lines, f"Errors: {len(self.errors)}. Warnings: {len(self.problems) - len(self.errors)}."])

    def _task_lines(self, task: Task) -> Iterator[str]:
        splits = self.splits[task.name]
        table = [
            ["", *splits],
            ["rows", *(f"{split.rows:,}" for split in splits.values())],
            ["blank labels", *(f"{split.blank_labels:,}" for split in splits.values())],
        ]
        if all(split.tokenized for split in splits.values()):
            in_windows = task.spec.tags_words or task.spec.reads == "tokens"
            if in_windows:
                shares = (split.share(split.in_windows) for split in splits.values())
                table.append([f"split in windows at {task.max_length} tokens", *shares])
            for omission, title in {Omission.CUT: f"truncated at {task.max_length} tokens", **_OMISSIONS}.items():
                found = [split.omissions.get(omission, 0) for split in splits.values()]
                if any(found) or (omission is Omission.CUT and not in_windows):
                    table.append([title, *map(SplitSummary.share, splits.values(), found, strict=True)])
        counts = [split.label_counts for split in splits.values()]
        names = sorted(dict.fromkeys(chain(*counts)), key=lambda name: -counts[0].get(name, 0))
        rows = [[f"  {name!r:.60}", *(f"{by_label.get(name, 0):,}" for by_label in counts)] for name in names]
        if len(rows) > _SHOWN_LABELS:
            rows[_SHOWN_LABELS - 6 : -5] = [[f"  ... {len(rows) - _SHOWN_LABELS + 1:,} more", *[""] * len(counts)]]
        table += [["label counts", *[""] * len(counts)], *rows] if rows else []
        width = max(len(row[0]) for row in table)
        yield describe(task)
        for name, *cells in table:
            yield f"  {name:{width}}{''.join(f'{cell:>16}' for cell in cells)}".rstrip()
        if any(split.is_streamed for split in splits.values()):
            yield "  The training data is a stream. Only its first rows were read."
        if task.name in self.held_out:
            yield f"  {self.held_out[task.name]:,} of the training rows are held out for validation."
