"""Train variations of one recipe on the same rows, and remember the results."""

import dataclasses
import hashlib
import json
import logging
import math
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import PrinterCallback, ProgressCallback
from transformers.trainer_utils import SaveStrategy

from .. import __version__
from ..checks import enforce
from ..errors import UserError
from ..recipe import Recipe
from ..recipe.running import PreparedRecipe, prepare
from ..redaction import without_secrets
from ..reporting.logs import by_task
from ..storage.atomic_write import write_atomically
from ..storage.formats import DamagedFileError, read_json, reading, versioned
from ..tasks import Task
from ..trainer import MultiTaskTrainer
from .probe import Probe
from .recipes import as_yaml

logger = logging.getLogger("hf_mtl.trials")

_SCRATCH = "_training"
_PLANNED_STEPS = 1_000  # enough to know a sampler's shares
_PREFIXES = {"validation": "eval", "test": "test"}
_NOT_FOR_TRIALS = {"resume_from_checkpoint": None, "push_to_hub": False, "report_to": "none", "disable_tqdm": True}


@dataclass
class Trial:
    """One finished run. `scores[split][task]` holds the task's metrics, its main metric first and its loss last."""

    scores: dict[str, dict[str, dict[str, float]]]
    steps: int
    seconds: float
    cpu_seconds: float
    affinities: list[list[float]] | None = None  # or whatever else a probe measured


class Trials:
    """The data is read, and validation rows are held out, once. Every trial is scored on the same rows."""

    def __init__(self, recipe: Recipe) -> None:
        as_yaml(recipe)
        for name in filter(recipe.streams, recipe.sources["train"]):
            raise UserError(f"Task {name!r}: comparing and grouping need indexed rows. Turn `streaming` off.")
        prepared = prepare(recipe)
        enforce(prepared.problems)
        assert prepared.config is not None
        self.config, self.data = prepared.config, prepared.data
        if self.config.world_size > 1:
            raise UserError("Comparing and grouping run in one process. Start hf-mtl without a launcher.")
        self.folder = Path(self.config.output_dir).resolve()
        self.tasks = {task.name: task for task in prepared.tasks if task.weight}
        self.primaries = [name for name, task in self.tasks.items() if task.primary]
        for name in self.primaries:
            if name not in self.data["validation"]:
                raise self.tasks[name].error("choosing needs validation data. Give `validation` or validation_share.")
        # Flags arrive as text, which would make the same number another setting.
        given = {key: getattr(self.config, key) for key, value in recipe.settings.items() if isinstance(value, str)}
        self.recipe = recipe.override(**{key: value for key, value in given.items() if type(value) in (int, float)})
        self._digests = {table: _digest(table) for tables in self.data.values() for table in tables.values()}
        with tempfile.TemporaryDirectory() as scratch:
            args = self._trainer(self.recipe, scratch).args
        # Left open, these would differ between trials, or between a trial and a run of the recipe written for it.
        pinned = ("per_device_train_batch_size", "load_best_model_at_end")
        self.recipe = self.recipe.override(**{name: getattr(args, name) for name in pinned})
        self._steps, rates = self._schedule(self.recipe)
        self.rows = {name: self._steps * rate for name, rate in rates.items()}  # that the recipe's own run trains on

    def with_row_budget(self, recipe: Recipe, rows: float) -> Recipe:
        """The recipe with as many steps as train on that many rows. Settings that cannot work are refused here."""
        steps = max(1, round(rows / sum(self._schedule(recipe)[1].values())))
        warm_up = recipe.build_config().warmup_steps or 0
        scaled = {"warmup_steps": round(warm_up * steps / self._steps)} if warm_up >= 1 else {}
        return recipe.override(max_steps=steps, **scaled)

    def rows_of(self, names: Collection[str]) -> float:
        return sum(self.rows.get(name, 0.0) for name in names)

    def _schedule(self, recipe: Recipe) -> tuple[int, dict[str, float]]:
        """The number of steps, and each task's mean rows in a step under the sampler's initial policy."""
        with tempfile.TemporaryDirectory() as scratch:
            trainer = self._trainer(recipe, scratch)
        planner, args = trainer.setup.plan()[1].planner, trainer.args
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * planner.steps_per_epoch)
        draws: Counter[str] = Counter()
        for step in range(_PLANNED_STEPS):
            draws.update(planner.plan(step))
        return steps, {arm.name: arm.batch_rows * draws[arm.name] / _PLANNED_STEPS for arm in planner.arms}

    def run(self, label: str, recipe: Recipe, probe: Probe | None = None) -> Trial:
        """Train and score, unless the same settings, model and data have been. The model is not kept."""
        folder = self.folder / "trials" / self._key(recipe, probe)
        if (path := folder / "trial.json").is_file():
            try:
                with reading(path):
                    trial = Trial(**read_json(path))
                logger.info("%s: reusing %s", label, folder)
                return trial
            except DamagedFileError as error:
                logger.warning("A run is repeated (%s).", error.summary)
        logger.info("%s: training in %s", label, folder)
        folder.mkdir(parents=True, exist_ok=True)
        start, cpu_start = time.perf_counter(), time.process_time()
        for left in folder.glob(f"{_SCRATCH}*/"):  # by a killed run
            shutil.rmtree(left)
        with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
            trainer = self._trainer(recipe, scratch)
            trainer.checkpointer.interruption.waits = False  # a checkpoint would go with the folder
            if probe is not None:
                probe.attach(trainer)
            trainer.train()
            trainer.state.save_to_json(str(folder / "trainer_state.json"))
            scores = {split: _scores(trainer, self.data[split], prefix) for split, prefix in _PREFIXES.items()}
        seconds = time.perf_counter() - start, time.process_time() - cpu_start
        trial = Trial(scores, trainer.state.global_step, *seconds, probe and probe.means().tolist())
        write_atomically(folder / "recipe.yaml", as_yaml(recipe))
        write_atomically(path, json.dumps(versioned(dataclasses.asdict(trial)), indent=2))
        return trial

    def _tasks(self, recipe: Recipe) -> list[Task]:
        """The recipe's trained tasks, with what was inferred from the data filled in."""
        declared = (Task(**fields) for fields in recipe.tasks if fields["name"] in self.tasks)
        return [
            dataclasses.replace(
                self.tasks[task.name], role=task.role, weight=task.weight, noise_method=task.noise_method
            )
            for task in declared
        ]

    def _trainer(self, recipe: Recipe, folder: str) -> MultiTaskTrainer:
        config = recipe.override(output_dir=folder, **_NOT_FOR_TRIALS).build_config()
        if not config.load_best_model_at_end:
            config.save_strategy = SaveStrategy.NO
        tasks = self._tasks(recipe)
        data = {split: {t.name: rows[t.name] for t in tasks if t.name in rows} for split, rows in self.data.items()}
        prepared = PreparedRecipe(
            recipe.model_name_or_path, [], config, tasks, data=data, peft_config=recipe.peft_config
        )
        trainer = prepared.build_trainer()
        trainer.remove_callback(PrinterCallback)
        trainer.remove_callback(ProgressCallback)
        return trainer

    def _key(self, recipe: Recipe, probe: Probe | None) -> str:
        model = Path(recipe.model_name_or_path)
        files = [path for path in sorted(model.glob("*")) if path.is_file()]
        tasks = self._tasks(recipe)
        content = [
            __version__,
            [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files] or str(model),
            sorted((key, value) for key, value in without_secrets(recipe.settings).items() if key != "output_dir"),
            recipe.peft_config,
            tasks,
            [[self._digests.get(tables.get(task.name)) for tables in self.data.values()] for task in tasks],
            probe,
        ]
        return hashlib.sha256(repr(content).encode()).hexdigest()[:16]


def _digest(dataset: Dataset) -> str:
    digest = hashlib.sha256()
    for batch in dataset.iter(4096):
        digest.update(repr(batch).encode())
    return digest.hexdigest()


def _scores(trainer: MultiTaskTrainer, data: Mapping[str, Any], prefix: str) -> dict[str, dict[str, float]]:
    """One task at a time, since the keys of a task `topic_fine` also begin like those of `topic`."""
    scores = {}
    for name in (task.name for task in trainer.tasks if task.name in data):
        found = trainer.evaluate({name: data[name]}, metric_key_prefix=prefix)
        scores[name] = by_task(found, [name], f"{prefix}_")[name]
    return scores
