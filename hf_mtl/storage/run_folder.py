"""One run's use of `output_dir`. An earlier run there is only replaced on request, and once the new one is safe."""

import json
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

from pydantic_core import to_json

from ..errors import UserError
from . import checkpoint_folders, model_files
from .atomic_folder import STAGING, locked
from .atomic_write import writing
from .checkpoint_folders import checkpoints, complete_checkpoints
from .formats import parse_json, versioned
from .model_files import BREAKDOWN, MANIFEST, NETWORK, RESULTS, SOURCES, TOKENIZER, weights

logger = logging.getLogger("hf_mtl")

_ALL_RESULTS = "all_results.json"
_PENDING = "pending"  # where results wait while the folder's model is not theirs


def earlier_run(folder: Path) -> bool:
    ours = model_files.written(folder)
    return bool(checkpoints(folder) or weights(folder) or ours.keys() & {MANIFEST, *RESULTS})


def already_holds_run(folder: Path) -> UserError:
    return UserError(
        f"{folder} already holds a run. Choose another output_dir, continue the run with resume_from_checkpoint, or "
        "replace it with MultiTaskConfig's overwrite_output_dir."
    )


def is_shared(folder: Path, gather: Callable[[Any], list[Any]], *, is_first: bool) -> bool:
    """Whether all ranks see the first one's folder. Every rank calls this."""
    with ExitStack() as stack:
        name = problem = None
        try:
            if is_first:
                with writing(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    name = Path(
                        stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".hf_mtl")).name
                    ).name
        except UserError as error:
            problem = str(error)
        name, problem = gather((name, problem))[0]
        if problem:
            raise UserError(problem)
        return all(gather((folder / name).exists()))


class OutputArguments(Protocol):
    output_dir: str
    overwrite_output_dir: bool
    should_save: bool  # whether this rank writes


class RunFolder:
    """Only the ranks that save touch the folder. They decide for all, since the others may see what they have written.

    Args:
        args: Read anew at each call.
        gather: Takes each rank's value, and returns those of all ranks.
        source: The name or path that the model was loaded from.
        shared: The user's script may save a tokenizer or a model here itself, as stock scripts do.
    """

    def __init__(self, args: OutputArguments, gather: Callable[[Any], list[Any]], source: str, *, shared: bool) -> None:
        self.path = Path(args.output_dir)
        self._args, self._gather, self._shared = args, gather, shared
        self._is_source = bool(source) and Path(source).resolve() == self.path.resolve()
        self._claimed = self._trained = False
        self._replacing = False  # the folder's model and results are not those of the present weights
        self._earlier_weights: dict[str, int] = {}
        self._earlier_checkpoints: list[Path] = []
        self._expected: set[str | None] = set()  # the checksums of the weights that may be replaced
        self._metrics: dict[str, Any] = {}
        self._results: dict[str, bytes] = {}

    def is_at(self, folder: str | Path) -> bool:
        return Path(folder).resolve() == self.path.resolve()

    # Taking the folder. Every rank calls these.

    @contextmanager
    def held(self, folder: Path | None = None) -> Iterator[None]:
        """Keep other runs out of `output_dir`, or out of a trial's folder within it."""
        with ExitStack() as stack:
            self._check_on_saving_ranks(lambda: stack.enter_context(locked(folder or self.path)))
            yield

    def to_resume(self, named: Path | None) -> Path:
        """The named checkpoint, or else the newest that is sound on every machine."""
        newest = None
        while True:
            problem = checkpoint = None
            try:
                checkpoint = checkpoint_folders.to_resume(self.path, named, newest)
            except UserError as error:
                problem = error
            steps = self._gather(None if checkpoint is None else 0 if named else checkpoint_folders.step_of(checkpoint))
            if None in steps and set(steps) != {None}:
                raise UserError(
                    "The machines have no checkpoint in common. "
                    f"Copy one into the output_dir of rank {steps.index(None)}."
                )
            if checkpoint is None:
                raise UserError(str(problem))
            if len(set(steps)) == 1:
                return checkpoint
            newest = min(steps)  # a run may be killed when only some of its machines have saved

    def start(self, checkpoint: Path | None) -> None:
        """Before training, which may continue a checkpoint."""
        resumes = checkpoint is not None and self.is_at(checkpoint.resolve().parent)

        def take() -> None:
            # This run's own checkpoints would mix with those of a second `train()` just as another's would.
            self._claim(allowed=resumes or (self._claimed and not complete_checkpoints(self.path)))
            checkpoint_folders.refuse_foreign(self.path)
            self._earlier_checkpoints = [] if resumes else checkpoints(self.path)
            self._earlier_weights = self._weights_now()
            self._replacing = not resumes or bool(self._earlier_weights)

        self._check_on_saving_ranks(take)
        if self._trained:
            self._metrics, self._results = {}, {}
        self._trained = True

    def claim(self) -> None:
        """Before saving a model here."""

        def take() -> None:
            with locked(self.path):
                self._note_replacing()
                self._claim(allowed=self._claimed or self._is_source)

        if not self._trained:
            self._check_on_saving_ranks(take)

    def refuse_foreign_results(self) -> None:
        self._check_on_saving_ranks(lambda: model_files.refuse_foreign(self.path, RESULTS))

    def _check_on_saving_ranks(self, check: Callable[[], Any]) -> None:
        problem = None
        try:
            if self._args.should_save:
                check()
        except UserError as error:
            problem = str(error)
        if problem := next(filter(None, self._gather(problem)), None):
            raise UserError(problem)

    def _claim(self, *, allowed: bool) -> None:
        if not self._shared:
            model_files.refuse_foreign(self.path, (*NETWORK, *TOKENIZER))
        elif not weights(self.path):
            model_files.refuse_foreign(self.path, NETWORK)
        if not (allowed or self._args.overwrite_output_dir) and earlier_run(self.path):
            raise already_holds_run(self.path)
        if not self._claimed or self._args.overwrite_output_dir:
            self._expected = self._checksums()
        self._claimed = True

    def _note_replacing(self) -> None:
        """A run that writes before it trains."""
        if self._args.overwrite_output_dir and not (self._claimed or self._is_source):
            self._replacing, self._earlier_weights = True, self._weights_now()

    def _weights_now(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_mtime_ns for name in weights(self.path)}

    def _checksums(self) -> set[str | None]:
        return {entry.checksum for name, entry in model_files.written(self.path).items() if name in weights(self.path)}

    @property
    def holds_other_model(self) -> bool:
        """Whether the folder's model, and so its card and its scores, are not this run's."""
        if self._replacing:
            return bool(self._earlier_weights) and self._earlier_weights == self._weights_now()
        return not (self._claimed or self._is_source) and bool(weights(self.path))

    # Writing. The ranks that save call these.

    @contextmanager
    def saving_model(self) -> Iterator[Path]:
        """A place to write the model to. It arrives with the results so far, and all of an earlier run goes."""
        with locked(self.path):
            if not (self._checksums() <= self._expected | model_files.SAVED_HERE or self._args.overwrite_output_dir):
                raise UserError(f"Another run has saved a model to {self.path} meanwhile. Save to another folder.")
            with model_files.replacing(self.path, keep_results=not self._replacing, back_up=True) as staged:
                yield staged
                model_files.write_files(staged, self._results if self._replacing else {})
            self._replacing = False
            self._remove_earlier_checkpoints()

    def save_metrics(self, split: str, metrics: Mapping[str, Any], *, combined: bool) -> None:
        files = {f"{split}_results.json": metrics}
        with self._writing_results():
            if combined:
                path = self.path / _ALL_RESULTS
                saved = parse_json(path) if path.is_file() and not self._replacing else {}
                self._metrics |= metrics
                files[_ALL_RESULTS] = saved | self._metrics
            self._results |= {name: json.dumps(one, indent=4, sort_keys=True).encode() for name, one in files.items()}

    def save_breakdowns(self, by_task: Mapping[str, Any]) -> None:
        with self._writing_results():
            self._results[BREAKDOWN] = json.dumps(versioned({"tasks": by_task}), indent=2).encode()

    def save_sources(self, by_task: Mapping[str, Any]) -> None:
        """Beside an earlier model they are not written, but arrive with this run's."""
        with nullcontext() if self.holds_other_model else self._writing_results():
            self._results[SOURCES] = to_json(by_task, indent=2, inf_nan_mode="null")

    def save_state(self, state: Mapping[str, Any]) -> None:
        with self._writing_results():
            self._results["trainer_state.json"] = json.dumps(state, indent=2, sort_keys=True).encode() + b"\n"

    @contextmanager
    def _writing_results(self) -> Iterator[None]:
        with locked(self.path):
            self._note_replacing()
            self._claimed |= not earlier_run(self.path)  # scores of the untrained model do not make it another run's
            before = dict(self._results)
            yield
            files = {name: text for name, text in self._results.items() if self._replacing or text != before.get(name)}
            waits = self._replacing and self.holds_other_model
            if waits:
                files = {f"{_PENDING}/{name}": text for name, text in files.items()}
                logger.warning(
                    "%s still holds an earlier model, with its scores. The new ones wait in %s/ until save_model().",
                    *(self.path, _PENDING),
                )
            model_files.add_results(self.path, files, keep_others=waits or not self._replacing)

    @contextmanager
    def saving_checkpoint(self, checkpoint: Path) -> Iterator[Path]:
        """Every rank calls this, and may write to the place that it gives. They must wait for each other inside."""
        staged = checkpoint.with_name(STAGING) / checkpoint.name
        try:
            with writing(checkpoint):
                yield staged
                if self._args.should_save:
                    checkpoint_folders.commit(staged, checkpoint)
                    self._remove_earlier_checkpoints(but=checkpoint)
        finally:
            if self._args.should_save:
                shutil.rmtree(staged.parent, ignore_errors=True)

    def _remove_earlier_checkpoints(self, but: Path | None = None) -> None:
        checkpoint_folders.remove(path for path in self._earlier_checkpoints if path != but)
        self._earlier_checkpoints = []
