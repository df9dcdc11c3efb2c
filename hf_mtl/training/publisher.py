"""Keep the model card true to the weights that it is saved with, and upload model files."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo

from .. import hub
from ..config import MultiTaskConfig
from ..errors import UserError
from ..gradients.process_group import ProcessGroup
from ..modeling.model import MultiTaskModel
from ..reporting.card import Record, write_multitask_card, write_stock_card
from ..reporting.logs import by_task
from ..step.noisy_tasks import NoisyTask
from ..step.resolving import Methods
from ..storage.card_files import CARD
from ..tasks import Task
from . import record
from .module_weights import name_or_path

logger = logging.getLogger("hf_mtl")

type Names = str | list[str] | None


class Publisher:
    """Call `describe` before anything that reads or writes the card."""

    def __init__(self, args: MultiTaskConfig, process_group: ProcessGroup) -> None:
        self._args = args
        self._process_group = process_group
        self._validation_by_step: dict[int, Mapping[str, float]] = {}
        self._saved_in: set[Path] = set()  # the folders that hold the present weights
        self._model: MultiTaskModel | None = None

    def describe(self, model: Any, tasks: Sequence[Task]) -> None:
        """`model_init` makes a new model for each run, which takes the record over."""
        self._tasks, self._model = tasks, model if isinstance(model, MultiTaskModel) else None
        if not hasattr(self, "record"):
            self.record = Record() if self._model is None else self._model.record
            if hub.is_hub_id(name := name_or_path(model)):
                self.record.base_model = name
        elif self._model is not None:
            self._model.record = self.record

    # The record

    def add_training(self, methods: Methods, noisy_tasks: Sequence[NoisyTask], dataset: Any) -> None:
        self.record.scores, self.record.methods = {}, record.methods(methods, noisy_tasks)
        for task in self._tasks:
            self._add_dataset(task.name, "train", dataset)

    def add_settings(self, step: int) -> None:
        if step:
            self.record.settings = record.settings(self._args, step)

    def add_validation(self, metrics: Mapping[str, float], dataset: Any, step: int) -> None:
        self._validation_by_step[step] = metrics
        self.add_scores("validation", metrics, "eval", dataset)

    def add_scores(self, split: str, metrics: Mapping[str, float], prefix: str, dataset: Any) -> None:
        names, scores = [task.name for task in self._tasks], record.finite_scores(metrics, prefix)
        unprefixed = dict.fromkeys(names, scores) if self._model is None and len(names) == 1 else {}
        for name, found in (by_task(scores, names) or unprefixed).items():
            if found:
                self.record.scores.setdefault(name, {})[split] = found
                self._add_dataset(name, split, dataset)
        for folder in self._saved_in:
            self.write_card(folder)

    def _add_dataset(self, task: str, split: str, given: Any) -> None:
        known = self.record.datasets.setdefault(task, {})
        known.pop(split, None)
        if name := record.dataset_id(given.get(task) if isinstance(given, Mapping) else given):
            known[split] = name

    def add_metadata(
        self,
        language: str | None = None,
        license: str | None = None,
        tags: Names = None,
        model_name: str | None = None,
        finetuned_from: str | None = None,
        tasks: Names = None,
        dataset_tags: Names = None,
        dataset: Names = None,
        dataset_args: Names = None,
    ) -> None:
        """The arguments of `Trainer.create_model_card`."""
        self.record.name = model_name or self.record.name
        self.record.base_model = finetuned_from if hub.is_hub_id(finetuned_from) else self.record.base_model
        given = {
            "language": language,
            "license": license,
            "tags": _listed(tags) + _listed(tasks),
            "datasets": [name for name in _listed(dataset_tags) if hub.is_hub_id(name)],
            "dataset_name": _listed(dataset),
            "dataset_args": _listed(dataset_args),
        }
        self.record.metadata |= {key: value for key, value in given.items() if value}

    def begin_run(self) -> None:
        """Before a new run."""
        self._validation_by_step.clear()
        self._saved_in.clear()

    def weights_changed(self) -> None:
        self.record.scores = {}
        self._saved_in.clear()

    def go_back_to(self, step: int, dataset: Any) -> None:
        """The weights are those of an earlier step again."""
        self.weights_changed()
        if metrics := self._validation_by_step.get(step):
            self.add_scores("validation", metrics, "eval", dataset)

    # Cards

    def keep_card_current(self, folder: Path) -> None:
        """The folder holds the present weights, so its card gets their later scores too."""
        self._saved_in.add(folder)

    def write_card(self, folder: Path, *, is_new: bool = False) -> None:
        if is_new:
            (folder / CARD).unlink(missing_ok=True)  # peft writes one, with the base model's path in it
        if not self._args.should_save or not folder.is_dir():
            return
        if self._model is not None:
            write_multitask_card(folder, self.record, self._model.tasks)
        elif self._tasks and self._tasks[0].kind:  # a stock script has its one task once it has training data
            write_stock_card(folder, self.record, *self._tasks)

    # Uploading

    def check_repository(self, token: str | None) -> str:
        repo_id = self._args.hub_model_id or Path(self._args.output_dir).resolve().name
        hub.check_target(repo_id, token or self._args.hub_token)
        return repo_id

    def open_repository(self, repo_id: str) -> str:
        """Every rank calls this, and gets the repository's full id or the first rank's error."""
        problem = None
        if self._process_group.rank == 0:
            try:
                repo_id = hub.create_repository(repo_id, **self._hub_options())
            except UserError as error:
                problem = str(error)
        repo_id, problem = self._process_group.broadcast((repo_id, problem))
        if problem:
            raise UserError(problem)
        return repo_id

    def upload(self, folder: Path, repo_id: str, **options: Any) -> CommitInfo | None:
        if self._process_group.rank:
            return None
        commit = hub.upload(folder, repo_id, **self._hub_options(**options))
        logger.info("Uploaded: %s", commit.commit_url)
        return commit

    def upload_or_warn(self, folder: Path, repo_id: str, message: str) -> None:
        """An upload on the side must not end a run that has more to do."""
        try:
            hub.upload(folder, repo_id, **self._hub_options(commit_message=message))
        except hub.UploadError as error:
            logger.warning("%s", error)

    def _hub_options(self, **given: Any) -> dict[str, Any]:
        args = self._args
        options = {"token": args.hub_token, "private": args.hub_private_repo, "revision": args.hub_revision}
        return options | {name: value for name, value in given.items() if value is not None}


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
