"""Single runs on noisy data. Each result is kept on disk, so a benchmark can stop and go on."""

import dataclasses
import functools
import json
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sklearn.model_selection import KFold
from transformers import PrinterCallback, TrainerCallback
lazy from cleanlab.filter import find_label_issues  # which the tests do not install

import hf_mtl
from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task

from . import shared_data
from .device import ON_CPU

TINY = "google/bert_uncased_L-2_H-128_A-2"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
STEPS, BATCH, FOLDS = 300, 32, 5
Result = dict[str, Any]


@functools.cache
def data(name: str, split: str = "train") -> Dataset:
    """With the columns `label` and `gold`. `snips+random` and `snips+keyword` have injected noise."""
    base, _, noise = name.partition("+")
    rows = shared_data.load(base, split)
    gold = np.array(list(rows["gold" if "gold" in rows.column_names else "label"]))
    label = np.array(list(rows["label"])) if split == "train" else gold
    texts = {column: list(rows[column]) for column in ("text", "text_pair") if column in rows.column_names}
    if noise and split == "train":
        classes, indices = np.unique(gold, return_inverse=True)
        label = classes[{"random": _random_noise, "keyword": _keyword_noise}[noise](indices, texts["text"])]
    return Dataset.from_dict({**texts, "label": label.tolist(), "gold": gold.tolist()})


def _random_noise(gold: np.ndarray, texts: list[str]) -> np.ndarray:
    """40% of the rows get any other class."""
    random, classes = np.random.default_rng(0), gold.max() + 1
    return (gold + (random.random(len(gold)) < 0.4) * random.integers(1, classes, len(gold))) % classes


def _keyword_noise(gold: np.ndarray, texts: list[str]) -> np.ndarray:
    """A keyword forces its commonest class. Random keywords are added until 30% of the labels are wrong."""
    rows, labels = defaultdict(list), gold.copy()
    for row, text in enumerate(texts):
        for word in sorted(set(text.lower().split())):
            rows[word].append(row)
    for word in np.random.default_rng(0).permutation([w for w in rows if 0.005 < len(rows[w]) / len(gold) < 0.08]):
        labels[rows[word]] = np.bincount(gold[rows[word]]).argmax()
        if (labels != gold).mean() > 0.3:
            break
    return labels


def with_gold(rows: Dataset) -> Dataset:
    return rows.remove_columns("label").add_column("label", list(rows["gold"]))


def kept(method: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(method)
    def read_or_run(self: Runs, *arguments: Any) -> Result:
        path = self.path(method.__name__, *arguments, "result.json")
        if not path.exists():
            path.write_text(json.dumps(method(self, *arguments)))
        return json.loads(path.read_text())

    return read_or_run


@dataclasses.dataclass
class Runs:
    """The runs of one backbone, learning rate and seed on one data set. `checked` is a number of random training
    rows that get their reference label, or "audit" for the 100 worst suspects."""

    folder: Path
    name: str
    seed: int
    learning_rate: float
    model: str = TINY
    steps: int = STEPS

    def path(self, *parts: Any) -> Path:
        folder = self.folder / f"{Path(self.model).name}-{self.learning_rate}-{self.name}-{self.seed}"
        folder.mkdir(parents=True, exist_ok=True)
        return folder / "-".join(map(str, parts))

    @property
    def rows(self) -> Dataset:
        return data(self.name)

    @property
    def task(self) -> Task:
        pair = "text_pair" if "text_pair" in self.rows.column_names else None
        labels = sorted({*self.rows["gold"]})
        return Task("task", kind="classification", text="text", text_pair=pair, label="label", labels=labels)

    def checked_rows(self, checked: int | str) -> np.ndarray:
        if isinstance(checked, str):
            return np.argsort(-np.array(self.audit(0)["suspicion"]), kind="stable")[:100]
        return np.random.default_rng(self.seed).permutation(len(self.rows))[:checked]

    def trusted(self, checked: int | str) -> Dataset | None:
        return with_gold(self.rows.select(self.checked_rows(checked))) if checked else None

    def config(self, folder: str, **settings: Any) -> MultiTaskConfig:
        usual: dict[str, Any] = {"max_steps": self.steps, "learning_rate": self.learning_rate, "max_length": 64}
        usual |= {"per_device_train_batch_size": BATCH, "use_cpu": ON_CPU}
        if self.model == MINI:  # nearly twice as fast, also on a recent CPU
            usual["bf16"] = True
        quiet: dict[str, Any] = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
        return MultiTaskConfig(folder, seed=self.seed, **quiet, **usual | settings)

    def train(
        self,
        rows: Dataset,
        trusted: Dataset | None = None,
        start: Path | None = None,
        callbacks: Any = None,
        **settings: Any,
    ) -> tuple[MultiTaskTrainer, float]:
        """The trainer, and the processor seconds of its `train`."""
        with tempfile.TemporaryDirectory() as folder:
            args = self.config(folder, **settings)
            trainer = MultiTaskTrainer(
                self.model, args, None, rows, tasks=[self.task], trusted_dataset=trusted, callbacks=callbacks
            )
            trainer.remove_callback(PrinterCallback)
            if start:
                trainer.model.load_state_dict(torch.load(start))
            began = time.process_time()
            trainer.train()
            return trainer, time.process_time() - began

    def scores(self, trainer: MultiTaskTrainer, seconds: float, keep: str | None = None) -> Result:
        """Accuracy on reference labels, and the classes predicted on test."""
        if keep:
            torch.save(trainer.model.state_dict(), self.path(keep))
        validation, test = (trainer.predict(data(self.name, split)) for split in ("validation", "test"))
        return {
            "seconds": seconds,
            "validation": 100 * validation.metrics["test_task_accuracy"],
            "test": 100 * test.metrics["test_task_accuracy"],
            "predictions": test.predictions["task"].argmax(1).tolist(),
        }

    @kept
    def noisy(self) -> Result:
        return self.scores(*self.train(self.rows), keep="noisy.pt")

    @kept
    def ceiling(self) -> Result:
        if "+" in self.name:  # the same for every injected noise
            return dataclasses.replace(self, name=self.name.partition("+")[0]).ceiling()
        return self.scores(*self.train(with_gold(self.rows)))

    @kept
    def trusted_only(self, checked: int) -> Result:
        return self.scores(*self.train(self.trusted(checked), max_steps=self.steps // 3))

    @kept
    def fine_tuned(self, first: str, checked: int | str) -> Result:
        """The model of the run `first`, then 16 epochs on the trusted rows at half the rate."""
        getattr(self, first)()
        rows: Dataset = self.trusted(checked)
        settings: dict[str, Any] = {"max_steps": math.ceil(16 * max(len(rows) / BATCH, 1))}
        settings["learning_rate"] = self.learning_rate / 2
        return self.scores(*self.train(rows, start=self.path(f"{first}.pt"), **settings))

    @kept
    def method(self, name: str, checked: int | str) -> Result:
        return self.scores(*self.train(self.rows, self.trusted(checked), noise_method=name))

    @kept
    def cross_validated(self) -> Result:
        """Out-of-fold probabilities, each fold training for as many epochs as a plain run."""
        began = time.process_time()
        probabilities = np.zeros((len(self.rows), len(self.task.labels or ())))
        for seen, unseen in KFold(FOLDS, shuffle=True, random_state=self.seed).split(probabilities):
            trainer, _ = self.train(self.rows.select(seen), max_steps=self.steps * (FOLDS - 1) // FOLDS)
            logits = trainer.predict(self.rows.select(unseen)).predictions["task"]
            probabilities[unseen] = torch.from_numpy(logits).softmax(1)
        return {"seconds": time.process_time() - began, "probabilities": probabilities.tolist()}

    @property
    def label_ids(self) -> np.ndarray:
        return np.searchsorted(self.task.labels or [], list(self.rows["label"]))

    @kept
    def cleanlab(self) -> Result:
        """Retrain without the rows that cleanlab flags."""
        wrong = find_label_issues(self.label_ids, np.array(self.cross_validated()["probabilities"]), n_jobs=1)
        return self.scores(*self.train(self.rows.select(np.flatnonzero(~wrong))), keep="cleanlab.pt")

    @kept
    def audit(self, checked: int) -> Result:
        began = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            args = self.config(folder)
            found = hf_mtl.audit(self.rows, self.model, trusted=self.trusted(checked), task=self.task, args=args)
        seconds = time.process_time() - began
        suspicion = np.array(found.rows["suspicion"][:])[np.argsort(found.rows["row"][:])].tolist()
        return {"seconds": seconds, "suspicion": suspicion, "noise_rate": found.noise_rate}

    @kept
    def auto_cost(self) -> Result:
        """Timed back to back, since runs that were kept may have met another load."""
        plain, auto = (self.train(self.rows, trusted)[1] for trusted in (None, self.trusted(100)))
        return {"ratio": auto / plain}

    @kept
    def masking_cost(self) -> Result:
        """Masking a batch by as many trusted rows, against a plain step on both. The quickest of three tries each."""
        masking = {"noise_method": {"name": "masking", "start": 0, "batch_size": BATCH}}
        arms = [(self.trusted(100), masking), (None, {"per_device_train_batch_size": 2 * BATCH})]
        seconds = [[self._step_seconds(trusted, settings) for trusted, settings in arms] for _ in range(3)]
        masked, plain = np.min(seconds, 0)
        return {"ratio": masked / plain, "plain_seconds": plain}

    def _step_seconds(self, trusted: Dataset | None, settings: dict[str, Any]) -> float:
        clock = _StepClock()
        self.train(self.rows.select(range(1000)), trusted, callbacks=[clock], max_steps=16, **settings)
        return float(np.median(np.diff(clock.ends)))


class _StepClock(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.process_time())
