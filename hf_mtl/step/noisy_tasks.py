"""Pair each task that has trusted rows, votes or unlabelled rows with its noise method."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from ..batching.relabelling import ConcatenatedRows
from ..batching.rows import Rows, RowSource, starts
from ..batching.sources import DataSource
from ..config import MultiTaskConfig
from ..errors import UserError
from ..noise import NOISE_METHODS, Auto, Finish, Labels, NoiseMethod, noise_method, trusted_finish
from ..noise.auto import FinishOnly
from ..noise.posterior import modes, soft
from ..options import is_one_of
from ..tasks import BLANK, Task
from ..tasks.votes import Votes

logger = logging.getLogger("hf_mtl")


@dataclass
class NoisyTask:
    task: Task
    source: int  # its place among the run's sources, of which it has one to itself
    rows: RowSource  # training rows, then trusted rows
    labels: Labels
    method: NoiseMethod
    finish: Finish | None = None
    finish_is_automatic: bool = False

    @property
    def has_noisy_validation(self) -> bool:
        """Trusted rows and votes say that the labels are noisy. Unlabelled rows do not."""
        return not self.task.clean_validation and bool(len(self.labels.trusted_rows) or self.labels.votes)

    def finish_steps(self, schedule: int) -> int:
        steps = self.finish.steps(self.labels) if self.finish else 0
        share = self.method.longest_finish if self.finish_is_automatic else None
        return steps if share is None else min(steps, math.ceil(share * schedule))


def noisy_tasks(
    args: MultiTaskConfig, sources: Sequence[DataSource], trusted: Mapping[str, RowSource]
) -> list[NoisyTask]:
    automatic = is_one_of(args.trusted_finish, "auto")
    finish = None if automatic else trusted_finish(args.trusted_finish)
    if not trusted and (finish or not is_one_of(args.noise_method, "auto", "none")):
        what = "trusted_finish" if finish else f"noise_method {noise_method(args.noise_method).name!r}"
        raise UserError(f"{what} needs trusted rows. Pass trusted_dataset (`trusted:` in a recipe), or leave it out.")
    found = []
    for number, source in enumerate(sources):
        for task in source.tasks:
            if task.name not in trusted and not is_one_of(task.noise_method, "auto", "none"):
                raise task.error("its noise_method needs trusted rows. Give it some, or leave the method out.")
            method = noise_method(args.noise_method if task.noise_method is None else task.noise_method)
            if task.name in trusted:
                labels = _labels(task, source, DataSource(trusted[task.name], [task]))
                method = method.suited_to(labels)
                if method.needs_classes and not labels.classes:
                    raise task.error(f"{method.name!r} needs one class for each label. Use 'auto' or 'masking'.")
                task_finish = _automatic_finish(method, args) if automatic else finish
                rows = ConcatenatedRows(source.rows, trusted[task.name])
                found.append(NoisyTask(task, number, rows, labels, method, task_finish, automatic))
            elif task.name in source.votes or source.unlabelled:
                # The run's method may be meant for another task, which has trusted rows.
                found.append(without_trusted_rows(source, Auto() if method.needs_trusted_rows else method, number))
    for noisy in found:
        has_unlabelled_data = isinstance(sources[noisy.source].rows, ConcatenatedRows)
        if has_unlabelled_data and noisy.method.name in NOISE_METHODS.keys() - {"auto"}:
            logger.warning(
                "%s: noise_method %r ignores the unlabelled rows. To learn from them, use 'auto'.",
                *(noisy.task.name, noisy.method.name),
            )
    return found


def _automatic_finish(method: NoiseMethod, args: MultiTaskConfig) -> Finish | None:
    if not isinstance(method, FinishOnly):
        return Finish() if method.finishes else None
    # Rows may be long, so the batch is no larger than those that are known to fit.
    fitting = args.per_device_train_batch_size * args.gradient_accumulation_steps * args.world_size
    return Finish(method.epochs, min(method.batch_size, fitting))


def without_trusted_rows(source: DataSource, method: NoiseMethod, number: int = 0) -> NoisyTask:
    """The source's only task, for a method that needs no trusted rows."""
    [task] = source.tasks
    return NoisyTask(task, number, source.rows, _labels(task, source, None), method)


def _labels(task: Task, training: DataSource, trusted: DataSource | None) -> Labels:
    targets, counts = _read(task, training)
    repeats, trusted_rows = np.full(len(targets), -1), training.labelled_rows[:0]
    trusted_targets, trusted_counts = _read(task, trusted) if trusted else (targets[:0], counts[:0])
    if trusted:
        known = _trusted_units(task, trusted, trusted_targets, trusted_counts)
        keys = (key for rows in training.scan() for key in _row_keys(rows))
        for key, first, count in zip(keys, starts(counts), counts, strict=True):
            if key in known:
                repeats[first : first + count] = known[key]
        if (repeats >= 0).all():
            logger.warning("%s: every training row is among the trusted rows. Keep only those you checked.", task.name)
        trusted_rows = len(counts) + trusted.labelled_rows
    weightless = _weightless_rows(task, training)
    targets, votes = _without_units(np.repeat(weightless, counts), task, targets, training.votes.get(task.name))
    classes, distributions = len(task.labels) if task.labels and task.spec.categorical else None, None
    if classes and (targets.is_floating_point() or trusted_targets.is_floating_point()):
        distributions = torch.cat(
            [t if t.is_floating_point() else soft(t, classes) for t in (targets, trusted_targets)]
        )
        targets, trusted_targets = modes(distributions).split([len(targets), len(trusted_targets)])
    with_label = np.repeat(np.arange(len(counts)), counts)[task.spec.unit_weights(task, targets).numpy() > 0]
    return Labels(
        noisy=targets,
        trusted=trusted_targets,
        unit_counts=np.concatenate([counts, trusted_counts]),
        training_rows=training.labelled_rows,
        trusted_rows=trusted_rows,
        repeats=repeats,
        classes=classes,
        kind=task.spec.name,
        soft=distributions,
        votes=votes,
        unlabelled_rows=np.setdiff1d(np.flatnonzero((counts > 0) & ~weightless & training.unlabelled), with_label),
    )


def _weightless_rows(task: Task, source: DataSource) -> np.ndarray:
    if not task.row_weight:
        return np.zeros(len(source.rows), bool)
    return (torch.cat([rows.weights.get(task.name, torch.ones(len(rows))) for rows in source.scan()]) == 0).numpy()


def _without_units(units: np.ndarray, task: Task, targets: Tensor, votes: Votes | None) -> tuple[Tensor, Votes | None]:
    """With these units blank, so that no estimate rests on them."""
    if not units.any():
        return targets, votes
    left_out, targets = torch.from_numpy(units), targets.clone()
    targets[left_out] = BLANK if not targets.is_floating_point() else 0 if task.spec.categorical else math.nan
    if votes:
        kept = ~left_out[votes.units]
        votes = replace(votes, units=votes.units[kept], sources=votes.sources[kept], labels=votes.labels[kept])
    return targets, votes


def _trusted_units(task: Task, trusted: DataSource, targets: Tensor, counts: np.ndarray) -> dict[bytes, np.ndarray]:
    """For each trusted row with a label, the numbers of its units, with -1 for a blank one."""
    labelled = task.spec.unit_weights(task, targets).numpy() > 0
    if not labelled.any():
        raise task.error("no trusted row has a label. Fill in their label column.")
    known, keys = {}, (key for rows in trusted.scan() for key in _row_keys(rows))
    for key, first, count in zip(keys, starts(counts), counts, strict=True):
        units = np.arange(first, first + count)
        if labelled[units].any():
            known[key] = np.where(labelled[units], units, -1)
    return known


def _read(task: Task, source: DataSource) -> tuple[Tensor, np.ndarray]:
    chunks = [(rows.targets[task.name], rows.unit_counts(task.spec.per_word)) for rows in source.scan()]
    return torch.cat([targets for targets, _ in chunks]), np.concatenate([counts for _, counts in chunks])


def _row_keys(rows: Rows) -> Iterator[bytes]:
    """Rows are equal if the model cannot tell them apart."""
    tokens, words = np.split(rows.input_ids, rows.first_tokens[1:]), np.split(rows.words, starts(rows.word_counts)[1:])
    return (ids.tobytes() + b"|" + places.tobytes() for ids, places in zip(tokens, words, strict=True))
