"""Rank a data set's rows by how likely their labels are to be wrong."""

import copy
import dataclasses
import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainerCallback, TrainingArguments
from transformers.trainer_utils import IntervalStrategy, SaveStrategy

from ..batching.rows import starts
from ..config import MultiTaskConfig
from ..data.reading import as_dataset
from ..data.row_numbers import select_rows, source_name
from ..data.writing import check_output, write_table
from ..errors import UserError
from ..noise import Labels, ModelOutputs, NoiseContext, NoiseMethod, StageData, StageName
from ..noise.interval import noise_rate_interval
from ..noise.suspicion import JUDGED_KINDS, LabelIssues, judge
from ..recipe import DEFAULT_MODEL
from ..step.model_outputs import model_outputs
from ..step.noisy_tasks import NoisyTask, without_trusted_rows
from ..step.task_objective import TaskObjective
from ..storage.atomic_write import write_json
from ..tasks import Task
from ..trainer import MultiTaskTrainer
from . import audit_texts
from .audit_inputs import AuditInputs
from .review import review_order

ADDED_COLUMNS = ("row", "suggested_label", "suspicion")
_LISTED_CONFUSIONS = 20


@dataclass
class Audit:
    """`rows` holds `row`, the input's columns, `suggested_label` and `suspicion`, worst first."""

    task: Task
    rows: Dataset
    noise_rate: float | None  # the estimated share of wrong labels: of words for tags, of rows, or None for texts
    confusions: list[dict[str, Any]]  # `given`, `suggested` and an estimated `count`, commonest first
    trusted_rows: int
    evidence: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # on target texts, in the input's order
    review_order: Sequence[int] = ()  # item numbers, most worth checking first, and none that is trusted
    noise_rate_interval: tuple[float, float] | None = None  # if training rows were checked

    def summary(self) -> dict[str, Any]:
        return {
            "task": self.task.name,
            "kind": self.task.spec.name,
            "rows": len(self.rows),
            "trusted_rows": self.trusted_rows,
            "noise_rate": self.noise_rate,
            "noise_rate_interval": self.noise_rate_interval,
            "confusions": self.confusions,
        }

    def review(self, count: int) -> Dataset:
        """That many of the rows most worth checking. None of them is trusted already."""
        if count < 1 or not self.review_order:
            raise UserError("There is nothing to review." + " Every row is trusted already." * (count > 0))
        places = np.argsort(self.rows.with_format("numpy")["row"][:])  # items are numbered by their first rows
        return select_rows(self.rows, places[list(self.review_order[:count])])

    def save(
        self, path: str | Path, *, inputs: Sequence[str | Path] = (), overwrite: bool = False, review: int | None = None
    ) -> int:
        """Write the rows, or that many to `review`, as CSV, TSV or JSON Lines, and the summary beside them.

        None of `inputs` is written over. Returns the number of rows.
        """
        check_output(path, inputs, overwrite=overwrite, beside=[summary_path(path)])
        rows = self.rows if review is None else self.review(review)
        write_table(path, rows.iter(4096), inputs=inputs)
        write_json(summary_path(path), self.summary())
        return len(rows)


def summary_path(output: str | Path) -> Path:
    return Path(f"{output}.summary.json")


def audit(
    data: Any,
    model: Any = DEFAULT_MODEL,
    *,
    trusted: Any = None,
    task: Task | None = None,
    args: TrainingArguments | None = None,
    processing_class: Any = None,
) -> Audit:
    """Train `model` on the labels as they are, for half of the schedule in `args`, and judge each of them.

    `data` and `trusted` are datasets, data frames, lists of dictionaries or paths, and `trusted` may be a list of
    them, of which a later one wins. Nothing is written.
    Under a launcher the ranks share the work, and each gets the whole result.
    """
    file = as_dataset(data)
    if taken := [column for column in ADDED_COLUMNS if column in file.column_names]:
        raise UserError(f"{source_name(file)} already has a column {taken[0]!r}, which the audit adds. Rename it.")
    inputs = AuditInputs.read(file, model, task, trusted)
    task, items = inputs.task, len(inputs.items)
    if task.spec.name not in (kinds := (*JUDGED_KINDS, *audit_texts.KINDS)):
        raise task.error(f"labels of kind {task.spec.name!r} cannot be audited, only {', '.join(kinds)}.")
    objective, noisy = train_on(inputs, args, processing_class)
    if task.spec.name not in audit_texts.KINDS:
        outputs = model_outputs(objective, noisy, features=True)
        return _report(inputs, noisy.labels, outputs)
    found = audit_texts.evidence(objective, noisy, items)
    worst = np.nan_to_num(audit_texts.suspicion(found), nan=-1)
    rows = _ranked(inputs, worst, [None] * items)
    if "opposed" in found and "opposed" not in rows.column_names:
        shares = found["opposed"][list(rows["row"])].round(6).tolist()
        rows = rows.add_column("opposed", [None if math.isnan(share) else share for share in shares])
    return Audit(task, rows, None, [], len(noisy.labels.trusted_rows), found, review_order(inputs, worst))


def train_on(
    inputs: AuditInputs, args: TrainingArguments | None, processing_class: Any
) -> tuple[TaskObjective, NoisyTask]:
    with tempfile.TemporaryDirectory() as scratch:
        trainer = MultiTaskTrainer(
            inputs.model,
            _audit_config(args, scratch),
            train_dataset=inputs.items,
            processing_class=processing_class,
            tasks=[dataclasses.replace(inputs.task, role="primary", weight=1.0, noise_method=None)],
            trusted_dataset=inputs.trusted,
        )
        return _train_uncorrected(trainer)


def _audit_config(args: TrainingArguments | None, folder: str) -> MultiTaskConfig:
    """The user's settings, without anything that evaluates, saves or publishes."""
    config = MultiTaskConfig.of(copy.copy(args)) if args else MultiTaskConfig(folder)
    config.output_dir, config.report_to, config.resume_from_checkpoint = folder, [], None
    config.eval_strategy, config.save_strategy = IntervalStrategy.NO, SaveStrategy.NO
    config.push_to_hub = config.load_best_model_at_end = config.eval_on_start = False
    config.noise_method, config.trusted_finish, config.trusted_holdout = "none", "none", 0.0
    return config


class _UncorrectedLabels(NoiseMethod):
    """Half the schedule on uncorrected labels: the model learns what is usual, and not yet the exceptions."""

    def stages(self, steps: int, labels: Labels) -> dict[StageName, int]:
        return {"main": math.ceil(steps / 2)}

    def stage_data(self, stage: StageName, context: NoiseContext) -> StageData:
        return StageData(context.labels.training_rows, context.labels.noisy)


class _KeepObjective(TrainerCallback):
    """Holds on to the run's objective, which the trainer frees."""

    objective: Any

    def __init__(self, trainer: MultiTaskTrainer) -> None:
        self._trainer = trainer

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self.objective = self._trainer.run.step.objective


def _train_uncorrected(trainer: MultiTaskTrainer) -> tuple[TaskObjective, NoisyTask]:
    setup, kept = trainer.setup, _KeepObjective(trainer)
    noisy = setup.noisy_tasks[0] if setup.noisy_tasks else without_trusted_rows(setup.sources[0], _UncorrectedLabels())
    setup.noisy_tasks = [noisy := dataclasses.replace(noisy, method=_UncorrectedLabels())]
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(kept)
    trainer.train()
    return kept.objective, noisy


def _report(inputs: AuditInputs, labels: Labels, outputs: ModelOutputs) -> Audit:
    task, dataset, issues = inputs.task, inputs.items, judge(outputs, labels)
    labelled = task.spec.unit_weights(task, labels.noisy) > 0
    owners = torch.from_numpy(labels.unit_rows[: len(labelled)])[labelled]
    worst = torch.full((len(dataset),), -1.0).scatter_reduce(0, owners, issues.suspicion[labelled].clamp(0, 1), "amax")
    suggested, _ = task.spec.decode(task, issues.logits, labels.unit_counts[: len(dataset)].tolist())
    counts: Counter[tuple[str | None, str | None]] = Counter()
    for given, other, weight in _confusions(task, labels, issues, labelled):
        counts[given, other] += weight  # type: ignore[assignment]
    confusions = [
        {"given": given, "suggested": other, "count": round(count)}
        for (given, other), count in counts.most_common(_LISTED_CONFUSIONS)
        if round(count)
    ]
    rate = issues.wrong[labelled].mean().clamp(0, 1).item()
    features = outputs.features
    assert features is not None
    first_units = starts(labels.unit_counts[: len(dataset)])
    order = review_order(inputs, worst.numpy(), lambda items: features[first_units[items], 1])
    rows, interval = _ranked(inputs, worst.numpy(), suggested), noise_rate_interval(labels, rate)
    return Audit(task, rows, rate, confusions, len(labels.trusted_rows), {}, order, interval)


def _ranked(inputs: AuditInputs, worst: np.ndarray, suggested: Sequence[Any]) -> Dataset:
    """`worst` is each row's suspicion, or -1 if it has no label."""
    dataset = inputs.shown()
    order, scores = np.argsort(-worst, kind="stable"), worst.tolist()
    table = dataset.with_format("arrow")[:].replace_schema_metadata()
    for column, feature in dataset.features.items():  # names read better than indices, and go back in as they are
        if names := getattr(feature, "names", None):
            cells = [None if cell is None or cell < 0 else names[cell] for cell in table[column].to_pylist()]
            table = table.set_column(table.column_names.index(column), column, [cells])
    table = table.add_column(0, "row", [inputs.first_rows()])
    table = table.append_column(
        "suggested_label", [[label if v >= 0 else None for label, v in zip(suggested, scores, strict=True)]]
    )
    table = table.append_column("suspicion", [[round(v, 6) if v >= 0 else None for v in scores]])
    return Dataset(table.take(order))


def _confusions(
    task: Task, labels: Labels, issues: LabelIssues, labelled: torch.Tensor
) -> Iterator[tuple[str | None, str | None, float]]:
    """Each doubted unit's given label, its likeliest other one, and its weight. None stands for an absent label."""
    suspect = labelled & (issues.wrong > 0)
    if not task.output_names:
        return
    given, logits, names = labels.noisy[suspect], issues.logits[suspect], task.output_names
    if labels.classes:
        others = logits.scatter(1, given[:, None], -math.inf).argmax(1)
        for label, other, weight in zip(given.tolist(), others.tolist(), issues.wrong[suspect].tolist(), strict=True):
            yield names[label], names[other], weight
    else:
        errors = given - logits.sigmoid()
        for row, label in enumerate(errors.abs().argmax(1).tolist()):
            yield (names[label], None, 1.0) if errors[row, label] > 0 else (None, names[label], 1.0)
