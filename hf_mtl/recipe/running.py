"""Check a recipe, or train it. Both begin by preparing it."""

import logging
import math
import tempfile
from dataclasses import dataclass, field
from typing import Any

from datasets import Dataset

from ..batching.tokenizing import token_batches
from ..checks import Problem, Report, check_data, collecting, enforce, summarize
from ..checks.merging import merged
from ..checks.streams import NOT_STREAMED, resolve_streamed_labels
from ..config import MultiTaskConfig
from ..data.row_numbers import source_name
from ..data.streaming import stream_of
from ..errors import UserError
from ..modeling.loading import saved_model
from ..tasks import Task, infer_task, load_metrics, resolve_labels
from ..tasks.kinds.sequence import SequenceKind
from ..tasks.unlabelled import unlabelled_inputs
from ..tasks.votes import tallied
from ..trainer import MultiTaskTrainer
from ..training.baselines import warn_of_shortfalls
from ..training.task_data import declared_tasks
from .holdout import hold_out, without_held_out
from .keys import SPLITS
from .recipe import Recipe

logger = logging.getLogger("hf_mtl")

Data = dict[str, dict[str, Dataset]]  # by split, then by task


@dataclass
class PreparedRecipe:
    """A recipe read as far as its `problems` allow. `files` is the data as given, and `data` after the hold-out."""

    model: Any
    problems: list[Problem] = field(default_factory=list)
    config: MultiTaskConfig | None = None
    tasks: list[Task] = field(default_factory=list)
    files: Data = field(default_factory=dict)
    data: Data = field(default_factory=dict)
    peft_config: dict[str, Any] | None = None

    @property
    def held_out(self) -> dict[str, int]:
        given = self.files["validation"]
        return {name: len(rows) for name, rows in self.data["validation"].items() if name not in given}

    def build_trainer(self) -> MultiTaskTrainer:
        trainer = MultiTaskTrainer(
            model=self.model,
            tasks=self.tasks,
            args=self.config,
            train_dataset=self.data["train"],
            eval_dataset=self.data["validation"] or None,
            trusted_dataset=self.data["trusted"] or None,
            unlabeled_dataset=self.data["unlabeled"] or None,
            peft_config=self.peft_config,
            data_is_checked=True,
        )
        for task in trainer.tasks:
            # Some faults of these kinds show only in tokenising, which for test data would follow the training.
            if isinstance(task.spec, SequenceKind) and task.name in self.data["test"]:
                for _ in token_batches(self.data["test"][task.name], [task], trainer.processing_class):
                    pass
        return trainer


def prepare(recipe: Recipe) -> PreparedRecipe:
    """Read the files, resolve the tasks, hold out validation rows and check the data. Mistakes are only noted."""
    prepared = PreparedRecipe(recipe.model_name_or_path, peft_config=recipe.peft_config)
    problems = prepared.problems
    with collecting(problems):
        prepared.config = recipe.build_config()
    with collecting(problems):
        prepared.model = saved_model(prepared.model, (), getattr(prepared.config, "model_init_kwargs", None))
    files = prepared.files = recipe.read_data(lambda error: problems.append(Problem(str(error))))
    declared: list[Task] = []
    for fields in recipe.tasks:
        with collecting(problems):
            declared.append(Task(**fields))
    with collecting(problems):
        declared = declared and declared_tasks(
            declared, None, getattr(prepared.model, "tasks", ()), getattr(prepared.config, "max_length", None)
        )
    given = dict(files["train"])
    for task in declared:
        if task.name in files["train"]:
            _resolve(task, prepared)

    prepared.data = dict(files)
    needing = [task.name for task in prepared.tasks if task.name not in recipe.sources["validation"]]
    for name in [name for name in needing if stream_of(files["train"][name])]:
        needing.remove(name)
        if recipe.validation_share != 0:
            is_asked = recipe.validation_share is not None
            cause = f"validation_share {NOT_STREAMED}" if is_asked else "no rows of a stream are held out."
            problems.append(Problem(f"Task {name!r}: {cause} To validate it, give it `validation`.", is_asked))
    if prepared.config is not None and recipe.validation_share != 0:
        seed = prepared.config.seed if prepared.config.data_seed is None else prepared.config.data_seed
        train, held = hold_out(
            prepared.tasks, files["train"], needing, recipe.validation_share, seed, files["trusted"], given
        )
        unlabelled = without_held_out(prepared.tasks, files["unlabeled"], held)
        prepared.data |= {"train": train, "validation": files["validation"] | held, "unlabeled": unlabelled}
        for name in (name for name in needing if name not in held):
            message = f"Task {name!r} has too few rows to hold some out, so it is not validated. Give it `validation`."
            problems.append(Problem(message, is_error=False))
    problems += check_data(prepared.tasks, *(prepared.data[split] for split in SPLITS))
    return prepared


def _resolve(task: Task, prepared: PreparedRecipe) -> None:
    """Tasks are resolved before the hold-out, so that the seed cannot change a kind or a label's spelling."""
    dataset = prepared.files["train"][task.name]
    with collecting(prepared.problems, source_name(dataset), "train"):
        inferred = infer_task(task, dataset)
        try:
            resolved = (resolve_streamed_labels if stream_of(dataset) else resolve_labels)(inferred, dataset)
        except UserError:
            if not task.has_votes:
                _prepare_splits(inferred, prepared)
                prepared.problems += check_data([inferred], {}, *(prepared.files[split] for split in SPLITS[1:]))
            raise
        _prepare_splits(resolved, prepared)
        if task.name in prepared.files["train"]:
            prepared.tasks.append(resolved)
        load_metrics(resolved)


def _prepare_splits(task: Task, prepared: PreparedRecipe) -> None:
    """Make each of the task's splits one table with at most one label a row, or else leave it out."""
    for split, datasets in prepared.files.items():
        if (given := datasets.get(task.name)) is None:
            continue
        before = len(prepared.problems)
        with collecting(prepared.problems, "" if isinstance(given, list) else source_name(given), split):
            if isinstance(given, list):
                datasets[task.name] = merged(task, given)
            elif split == "unlabeled":
                datasets[task.name] = unlabelled_inputs(task, given)
            else:
                datasets[task.name] = tallied(task, given, training=split == "train")
        if len(prepared.problems) > before:
            del datasets[task.name]


def run(recipe: Recipe) -> tuple[MultiTaskTrainer, dict[str, float]]:
    """Train, save, and score the validation and test data. The metrics are also written to `all_results.json`."""
    prepared = prepare(recipe)
    enforce(prepared.problems)
    for name, rows in prepared.held_out.items():
        logger.info(
            "%s: no validation data was given, so %d of its %d rows are held out. "
            "To train on all of them, set validation_share to 0.",
            *(name, rows, len(prepared.files["train"][name])),
        )
    trainer = prepared.build_trainer()
    trainer.setup.test_dataset = prepared.data["test"]
    trainer.setup.checks_baselines = False  # the evaluation below does, with no second pass
    with trainer.checkpointer.run_folder.held():
        trainer.checkpointer.run_folder.refuse_foreign_results()
        with trainer.checkpointer.interruption.deferred():  # a trained model is saved before Ctrl-C has its way
            metrics = dict(trainer.train().metrics)
            trainer.save_model(_internal_call=True)  # any upload waits for the scores
            trainer.save_state()
            trainer.save_metrics("train", metrics)
        breakdowns: dict[str, Any] = {}
        trainer.setup.breakdowns = breakdowns
        for split, prefix in (("validation", "eval"), ("test", "test")):
            if data := prepared.data[split]:
                scores = trainer.evaluate(data if split == "test" else None, metric_key_prefix=prefix)
                trainer.save_metrics(prefix, scores)
                metrics |= scores
        trainer.setup.breakdowns = None
        if trainer.is_world_process_zero():
            trainer.checkpointer.run_folder.save_breakdowns(breakdowns)
            warn_of_shortfalls(trainer.publisher.record, prepared.data["validation"])
        if trainer.args.push_to_hub:
            trainer.push_to_hub()
    return trainer, metrics


def check(recipe: Recipe) -> Report:
    """Do all that `run` does before its first step, writing nothing, and describe the data."""
    prepared = prepare(recipe)
    report = Report(prepared.tasks, {}, prepared.problems, prepared.held_out)
    tokenizer = None
    if prepared.config is not None and not report.errors:
        with tempfile.TemporaryDirectory() as scratch, collecting(report.problems):
            config = prepared.config
            config.output_dir, config.report_to = scratch, []  # a trainer makes its folder and wakes its loggers
            trainer = prepared.build_trainer()
            report.tasks, tokenizer = trainer.tasks, trainer.processing_class
            epoch = report.steps_per_epoch = len(trainer.get_train_dataloader()) // config.gradient_accumulation_steps
            report.steps = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * epoch)
    for task in report.tasks:
        report.splits[task.name] = {
            split: summarize(task, datasets[task.name], tokenizer)
            for split, datasets in prepared.files.items()
            if task.name in datasets
        }
    return report
