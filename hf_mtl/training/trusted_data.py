"""The trusted rows as the user gave them: their checks, and the share that is withheld to be scored on."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from torch.utils.data import Subset

from ..checks import check_data, enforce
from ..checks.scan import InputScan, LabelScan
from ..config import MultiTaskConfig
from ..data.row_numbers import row_names, select_rows
from ..errors import UserError
from ..tasks import BLANK, Task, input_columns
from ..tasks.votes import all_tallied
from .task_data import datasets_by_task

logger = logging.getLogger("hf_mtl")

_GROUPS = 25  # that the jackknife leaves out in turn


class TrustedData:
    """Datasets are keyed by task name. Constructing this refuses trusted rows that cannot be used."""

    def __init__(self, tasks: Sequence[Task], datasets: Mapping[str, Any]) -> None:
        self._tasks = [task for task in tasks if task.name in datasets]
        self._given = datasets
        self.withheld: dict[str, Any] = {}
        self._check()

    def _check(self) -> None:
        self._problems = check_data(self._tasks, {}, trusted=self._given)
        enforce(self._problems)

    def report_overlap(self, data: Any, split: str) -> None:
        """Warn of trusted rows that also occur in this "validation" or "test" data."""
        if self._tasks:
            names = {task.name for task in self._tasks}
            theirs = {name: data[name] for name in names & set(data)} if isinstance(data, Mapping) else data
            other = {split: all_tallied(self._tasks, datasets_by_task(f"the {split} data", theirs, self._tasks))}
            found = check_data(self._tasks, {}, trusted=self._given, **other)
            enforce([problem for problem in found if problem.split == "trusted" and problem not in self._problems])

    def withhold(self, train: Mapping[str, Any], args: MultiTaskConfig) -> tuple[dict[str, Any], dict[str, Any]]:
        """The training and trusted data, without the withheld rows or any copy of their texts."""
        train, trusted, share = dict(train), dict(self._given), args.trusted_holdout
        if not 0 <= share < 1:
            raise UserError(f"trusted_holdout is a share of the trusted rows, from 0 to below 1, not {share:g}.")
        if share and not trusted:
            raise UserError("trusted_holdout needs trusted rows. Pass trusted_dataset, or leave it out.")
        for task in self._tasks if share else ():
            rows = trusted[task.name]
            keys, labelled = self._keys(task, rows), self._labelled(task, rows)
            random = np.random.default_rng(args.seed if args.data_seed is None else args.data_seed)
            drawn = keys[random.permutation(np.flatnonzero(labelled))[: round(share * labelled.sum())]]
            held = np.isin(keys, drawn) & labelled
            if not 2 <= held.sum() < labelled.sum():
                raise task.error(
                    f"trusted_holdout {share:g} would withhold {held.sum()} of {labelled.sum()} trusted rows. Scoring "
                    "needs two and training one. Change the share, or check more rows."
                )
            self.withheld[task.name] = self._select(rows, np.flatnonzero(held))
            trusted[task.name] = self._select(rows, np.flatnonzero(~held))
            if task.name in train and (copies := np.isin(self._keys(task, train[task.name]), drawn)).any():
                train[task.name] = self._select(train[task.name], np.flatnonzero(~copies))
        return train, trusted

    def without_withheld(self, unlabelled: Mapping[str, Any]) -> dict[str, Any]:
        """The unlabelled data, without any copy of a withheld row's text."""
        kept = dict(unlabelled)
        for task in (task for task in self._tasks if task.name in kept and task.name in self.withheld):
            rows = kept.pop(task.name)
            if (new := ~np.isin(self._keys(task, rows), self._keys(task, self.withheld[task.name]))).any():
                kept[task.name] = self._select(rows, np.flatnonzero(new))
        return kept

    def _keys(self, task: Task, dataset: Any) -> np.ndarray:
        return InputScan(dataset, input_columns(task, dataset.column_names)).keys

    def _labelled(self, task: Task, dataset: Any) -> np.ndarray:
        return LabelScan(task, dataset).labelled

    def _select(self, dataset: Any, rows: np.ndarray) -> Any:
        return select_rows(dataset, rows)


class TokenisedTrustedData(TrustedData):
    """A stock script's datasets, whose rows hold `input_ids` and numbers for labels."""

    def _check(self) -> None:
        for task in self._tasks:
            dataset, seen = self._given[task.name], {}  # type: ignore[var-annotated]
            if not len(dataset):
                raise UserError("trusted_dataset has no rows. Add some, or leave it out.")
            for number in range(len(dataset)):
                row, where = dataset[number], f"trusted_dataset, {row_names([number])}"
                if "input_ids" not in row or _label(task, row) is None:
                    raise UserError(
                        f"{where} has the columns {list(row)}, but needs input_ids and a label. "
                        "Prepare it in the same way as train_dataset."
                    )
                label = np.asarray(_label(task, row))
                if fault := _fault(task, label):
                    raise UserError(f"{where}: {fault}. Correct it, or leave the row out.")
                first, earlier = seen.setdefault(_key(row), (number, label))
                if not task.spec.language_model and not np.array_equal(label, earlier):
                    raise UserError(
                        f"trusted_dataset, {row_names([first, number])}: the same text has conflicting labels. "
                        "Correct the wrong one."
                    )

    def report_overlap(self, data: Any, split: str) -> None:
        for task in self._tasks:
            keys = self._keys(task, self._given[task.name])
            for dataset in data.values() if isinstance(data, Mapping) else [data]:
                if not hasattr(dataset, "__len__") or not len(dataset) or "input_ids" not in dataset[0]:
                    continue  # a stream, or texts that the trainer has yet to prepare
                if len(rows := np.flatnonzero(np.isin(keys, self._keys(task, dataset)))):
                    logger.warning(
                        "trusted_dataset, %s: %d of %d trusted rows overlap with the %s data, so scores may be too "
                        "high. Keep each text in one split.",
                        *(row_names(rows), len(rows), len(keys), split),
                    )

    def _keys(self, task: Task, dataset: Any) -> np.ndarray:
        return np.array([_key(dataset[number]) for number in range(len(dataset))])

    def _labelled(self, task: Task, dataset: Any) -> np.ndarray:
        return np.array([np.any(np.asarray(_label(task, dataset[number])) != BLANK) for number in range(len(dataset))])

    def _select(self, dataset: Any, rows: np.ndarray) -> Any:
        return Subset(dataset, rows.tolist())


def _label(task: Task, row: Mapping[str, Any]) -> Any:
    own_tokens = ["input_ids"] * (task.spec.name == "causal_lm")  # its collator makes the labels from them
    return next((row[name] for name in ("labels", "label", "label_ids", *own_tokens) if name in row), None)


def _key(row: Mapping[str, Any]) -> int:
    ids = np.asarray(row["input_ids"])
    return hash(tuple((ids[np.asarray(row["attention_mask"], bool)] if "attention_mask" in row else ids).tolist()))


def _fault(task: Task, label: np.ndarray) -> str | None:
    if label.dtype.kind not in "biuf":
        return f"the label {label.tolist()!r:.80} is not a number"
    if task.spec.categorical and label.dtype.kind != "f":
        unknown = np.setdiff1d(label, [BLANK, *range(len(task.labels or ()))])
        return f"the model has no class {unknown[0]}" if len(unknown) else None
    return None


def with_standard_errors(rows: int, score: Callable[[np.ndarray], Mapping[str, float]]) -> dict[str, float]:
    """The scores of all rows, and each one's `_stderr` by the jackknife, which serves any metric."""
    everything, groups = np.arange(rows), min(rows, _GROUPS)
    scores = dict(score(everything))
    partial = [score(everything[everything % groups != group]) for group in range(groups)]
    errors = {f"{name}_stderr": np.std([found[name] for found in partial]) * np.sqrt(groups - 1) for name in scores}
    return scores | {name: float(error) for name, error in errors.items()}
