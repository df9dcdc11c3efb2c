"""`Trainer` that keeps a model card up to date, and uploads model files only."""

import logging
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import CommitInfo
from torch import Tensor, nn
from transformers.trainer_utils import TrainOutput

from .. import hub
from ..errors import UserError
from ..modeling.model import MultiTaskModel
from ..reporting.card import CARD, Record, write_stock_card, write_whole_card
from ..reporting.logs import by_task
from ..sampling.draw_log import write_draws
from ..tasks import Task
from . import record
from .choices import Choices
from .stages import StagedTrainer

logger = logging.getLogger("hf_mtl")

Names = str | list[str] | None


class PublishingTrainer(StagedTrainer):
    """A card has only the scores of the weights that it is saved with."""

    tasks: list[Task]
    hub_model_id: str | None
    _choices: Choices
    _scored_step: int | None = None

    @cached_property
    def _record(self) -> Record:
        own = self.model.record if isinstance(self.model, MultiTaskModel) else Record()
        if hub.is_hub_id(name := self.model.config.name_or_path):
            own.base_model = name
        return own

    @cached_property
    def _validation_by_step(self) -> dict[int, Mapping[str, float]]:
        return {}

    @cached_property
    def _saved_in(self) -> set[Path]:
        """The folders that hold the present weights."""
        return set()

    # Keeping the record

    def train(self, *args: Any, **kwargs: Any) -> TrainOutput:
        if self.args.push_to_hub:
            self._open_repository()
        self._saved_in.clear()
        self._validation_by_step.clear()
        self._scored_step = None
        return super().train(*args, **kwargs)

    def _start_record(self) -> None:
        if isinstance(self.model, MultiTaskModel):
            self.model.record = self._record  # `model_init` makes a new model for each run
        self._record.scores, self._record.methods = {}, record.methods(self._choices, self._noisy)
        for task in self.tasks:
            self._note_dataset(task.name, "train", self.train_dataset)

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        if self.state.global_step != self._scored_step:  # the weights have moved on
            self._record.scores, self._scored_step = {}, self.state.global_step
            self._saved_in.clear()
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: nn.Module | None = None) -> None:
        super()._load_from_checkpoint(resume_from_checkpoint, model)
        self._record.scores = {}
        best = self.state.best_model_checkpoint == resume_from_checkpoint
        if best and (metrics := self._validation_by_step.get(self.state.best_global_step)):
            self._note_scores(metrics, "eval", None)

    def _note_scores(self, metrics: Mapping[str, float], prefix: str, dataset: Any) -> None:
        """Validation scores are those of the trainer's own `eval_dataset`, and test scores those named `test_…`."""
        if prefix == "eval" and (dataset is None or dataset is self.eval_dataset or not self.eval_dataset):
            split = "validation"
            self._validation_by_step[self.state.global_step] = metrics
        elif prefix == "test":
            split = "test"
        else:
            return
        names, scores = [task.name for task in getattr(self, "tasks", ())], record.finite_scores(metrics, prefix)
        whole = isinstance(self.model, MultiTaskModel)
        for name, own in (by_task(scores, names) if whole else dict.fromkeys(names, scores)).items():
            if own:
                self._record.scores.setdefault(name, {})[split] = own
                self._note_dataset(name, split, self.eval_dataset if dataset is None else dataset)
        for folder in self._saved_in:
            self._write_card(folder)

    def _note_dataset(self, task: str, split: str, given: Any) -> None:
        known = self._record.datasets.setdefault(task, {})
        known.pop(split, None)
        if name := record.dataset_id(given.get(task) if isinstance(given, Mapping) else given):
            known[split] = name

    # Cards

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir).absolute()
        if self.state.global_step:
            self._record.settings = record.settings(self.args, self.state.global_step)
        super().save_model(output_dir, _internal_call)
        if not self._staged:
            self._saved_in.add(folder)
        if self.args.push_to_hub and not _internal_call:
            self._upload_or_warn(folder, "Model save")

    def _write_model(self, staged: Path, state: Mapping[str, Tensor]) -> None:
        super()._write_model(staged, state)
        (staged / CARD).unlink(missing_ok=True)  # peft writes one, with the base model's path in it
        self._write_card(staged)
        if self.state.global_step and isinstance(self.model, MultiTaskModel):
            write_draws(staged, self._choices.planner.draws)

    def create_model_card(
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
        """Write the card into `output_dir`. Later cards, and those of exports, keep what is given here."""
        own = self._record
        own.name = model_name or own.name
        own.base_model = finetuned_from if hub.is_hub_id(finetuned_from) else own.base_model
        given = {
            "language": language,
            "license": license,
            "tags": _listed(tags) + _listed(tasks),
            "datasets": [name for name in _listed(dataset_tags) if hub.is_hub_id(name)],
            "dataset_name": _listed(dataset),
            "dataset_args": _listed(dataset_args),
        }
        own.metadata |= {key: value for key, value in given.items() if value}
        if not self.run_folder.holds_other_model:
            self._write_card(self.run_folder.path)

    def _write_card(self, folder: Path) -> None:
        if not self.args.should_save or not folder.is_dir():
            return
        if isinstance(self.model, MultiTaskModel):
            write_whole_card(folder, self._record, self.model.tasks)
        elif hasattr(self, "tasks"):  # a stock script has its one task once it has training data
            write_stock_card(folder, self._record, self.tasks[0])

    # Uploading

    def init_hf_repo(self, token: str | None = None, private: bool | None = None) -> None:
        """Only check: the repository is made when training starts, so that building a trainer changes nothing."""
        self.hub_model_id = self.args.hub_model_id or Path(self.args.output_dir).resolve().name
        hub.check_target(self.hub_model_id, token or self.args.hub_token)

    def _open_repository(self) -> None:
        problem = None
        if self.is_world_process_zero():
            try:
                self.hub_model_id = hub.create_repository(str(self.hub_model_id), **self._hub_options())
            except UserError as error:
                problem = str(error)
        if problem := self._team.gather(problem)[0]:
            raise UserError(problem)

    def _hub_options(self, **given: Any) -> dict[str, Any]:
        args = self.args
        options = {"token": args.hub_token, "private": args.hub_private_repo, "revision": args.hub_revision}
        return options | {name: value for name, value in given.items() if value is not None}

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **card: Any,
    ) -> CommitInfo | None:
        """Save to `output_dir`, and upload its model files. Call it on every rank. `card` is `create_model_card`'s."""
        if not blocking:
            raise UserError("blocking=False cannot be used: a failed upload would go unnoticed. Leave it out.")
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        self.save_model(_internal_call=True)
        self.create_model_card(**card)
        self.init_hf_repo(token)
        if not self.is_world_process_zero():
            return None
        options = self._hub_options(token=token, revision=revision, private=private, commit_message=commit_message)
        commit = hub.upload(self.args.output_dir, str(self.hub_model_id), **options)
        logger.info("Uploaded: %s", commit.commit_url)
        return commit

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """`Trainer` calls this before the checkpoint is complete, and would upload all of `output_dir`."""

    def _save_checkpoint(self, model: nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        if self.args.push_to_hub and self.args.hub_strategy == "every_save" and not self.interruption.received:
            step = self.state.global_step
            folder = Path(self._get_output_dir(trial), f"checkpoint-{step}")
            self._upload_or_warn(folder, f"Training in progress, step {step}")

    def _upload_or_warn(self, folder: Path, message: str) -> None:
        """An upload on the side must not end a run that has more to do."""
        if self.is_world_process_zero():
            self.callback_handler.on_push_begin(self.args, self.state, self.control)
            try:
                hub.upload(folder, str(self.hub_model_id), **self._hub_options(commit_message=message))
            except hub.UploadError as error:
                logger.warning("%s", error)


def _listed(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())
