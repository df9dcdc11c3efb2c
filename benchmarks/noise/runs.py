"""Single runs on noisy data, with no setting given but the length of a row."""

import json
import math
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from datasets import Dataset
from sklearn.metrics import average_precision_score
from sklearn.model_selection import KFold
from transformers import PrinterCallback
lazy from crowdkit.aggregation import DawidSkene  # the tests do not install the peers
lazy from snorkel.labeling.model import LabelModel

import hf_mtl
from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task

from ..quality.cases import MODELS
from ..quality.results import remembered
from .sets import NoisySet

CHECKED, FOLDS, FEW_LABELLED = 100, 5, 200
Result = dict[str, Any]


@dataclass(frozen=True)
class Runs:
    """One backbone and seed on one set. Each public method is a run, whose result `kept` keeps on disk."""

    model: str
    data: NoisySet
    seed: int

    def kept(self, run: str, *arguments: Any) -> Result:
        return remembered(getattr(Runs, run), self, *arguments)

    def noisy(self) -> Result:
        """Also the baseline `fine_tuned`: that model, then 16 epochs on the trusted rows at half the rate."""
        first, seconds = self._train(self.data.rows("train"))
        found = self._scores(first, seconds)
        settings = {"learning_rate": first.args.learning_rate / 2, "per_device_train_batch_size": 32}
        trusted = self._trusted(self.random_rows())
        second = self._train(trusted, start=first.model, max_steps=math.ceil(16 * CHECKED / 32), **settings)
        return found | {"fine_tuned": self._scores(*second)}

    def reference(self) -> Result:
        return self._scores(*self._train(self.data.rows("train", "gold")))

    def method(self, name: str = "auto", rows: str = "random") -> Result:
        """With 100 trusted rows, which are `random` or come from two rounds of `review`."""
        trusted = self._trusted(self.random_rows() if rows == "random" else self._reviewed_rows())
        return self._scores(*self._train(self.data.rows("train"), trusted_dataset=trusted, noise_method=name))

    def votes(self, checked: bool = False) -> Result:
        rows = [{"text": row["text"], "votes": json.dumps(row["votes"])} for row in self._records]
        trusted = self._trusted(self.random_rows()) if checked else None
        task = self._task(votes="votes")
        return self._scores(*self._train(Dataset.from_list(rows), task=task, trusted_dataset=trusted))

    def label_model(self, name: str) -> Result:
        """Training on the labels of `snorkel` or of crowd-kit's `dawid_skene`, with their defaults."""
        classes = self._task().labels
        cast = [(n, s, classes.index(y)) for n, row in enumerate(self._records) for s, y in row["votes"].items()]
        votes = pd.DataFrame(cast, columns=["task", "worker", "label"])
        if name == "snorkel":
            matrix = votes.pivot(index="task", columns="worker", values="label").fillna(-1).astype(int)
            fitted = LabelModel(len(classes), verbose=False)
            fitted.fit(matrix.to_numpy(), seed=self.seed, progress_bar=False)
            labels = pd.Series(fitted.predict_proba(matrix.to_numpy()).argmax(1), matrix.index)
        else:
            labels = DawidSkene().fit_predict(votes)
        rows = [{"text": self._records[row]["text"], "label": classes[label]} for row, label in labels.items()]
        return self._scores(*self._train(Dataset.from_list(rows)))

    def few_labels(self, unlabelled: bool) -> Result:
        """200 rows with reference labels, and perhaps the texts of the others."""
        rows = self.data.rows("train", "gold").shuffle(self.seed)
        others = rows.skip(FEW_LABELLED).remove_columns(self.data.case.label) if unlabelled else None
        return self._scores(*self._train(rows.take(FEW_LABELLED), unlabeled_dataset=others))

    def audit(self, checked: bool) -> Result:
        start = time.process_time()
        found = self._audit(self.random_rows() if checked else [])
        suspicion = np.array(found.rows["suspicion"][:], float)[np.argsort(found.rows["row"][:])]
        return found.summary() | {"seconds": time.process_time() - start, "suspicion": suspicion.tolist()}

    def cross_validated(self) -> Result:
        """Out-of-fold probabilities, for cleanlab."""
        start, rows = time.process_time(), self.data.rows("train")
        probabilities = np.zeros((len(rows), len(self._task().labels)))
        for seen, unseen in KFold(FOLDS, shuffle=True, random_state=self.seed).split(probabilities):
            logits = self._train(rows.select(seen))[0].predict(rows.select(unseen)).predictions["task"]
            probabilities[unseen] = torch.from_numpy(logits).softmax(1)
        return {"seconds": time.process_time() - start, "probabilities": probabilities.tolist()}

    def random_rows(self) -> list[int]:
        return np.random.default_rng(self.seed).permutation(len(self._records))[:CHECKED].tolist()

    @property
    def _records(self) -> list[dict[str, Any]]:
        return self.data.records("train")

    def _reviewed_rows(self) -> list[int]:
        rows: list[int] = []
        for _ in range(2):
            rows += self._audit(rows).review(CHECKED // 2)["row"][:]
        return rows

    def _trusted(self, rows: list[int]) -> Dataset | None:
        return self.data.rows("train", "gold").select(rows) if rows else None

    def _task(self, **fields: Any) -> Any:
        case, cells = self.data.case, [row["gold"] for row in self._records]
        labels = None if case.kind == "regression" else np.unique(np.hstack(cells)).tolist()
        columns = {"text": case.text, "text_pair": case.text_pair or "", "label": case.label}
        return Task("task", case.kind, labels=labels, **columns | fields)

    def _config(self, folder: str, **settings: Any) -> MultiTaskConfig:
        quiet: dict[str, Any] = {"save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        return MultiTaskConfig(folder, seed=self.seed, max_length=64, **quiet, **settings)

    def _audit(self, checked: list[int]) -> Any:
        with tempfile.TemporaryDirectory() as folder:
            given = {"trusted": self._trusted(checked), "task": self._task(), "args": self._config(folder)}
            return hf_mtl.audit(self.data.rows("train"), MODELS[self.model], **given)

    def _train(
        self, rows: Dataset, *, task: Task | None = None, start: Any = None, **settings: Any
    ) -> tuple[MultiTaskTrainer, float]:
        """The trainer, and the processor seconds of its `train`."""
        datasets = {name: settings.pop(name, None) for name in ("trusted_dataset", "unlabeled_dataset")}
        with tempfile.TemporaryDirectory() as folder:
            args, tasks = self._config(folder, **settings), [task or self._task()]
            trainer = MultiTaskTrainer(MODELS[self.model], args, None, rows, tasks=tasks, **datasets)
            trainer.remove_callback(PrinterCallback)
            if start is not None:
                trainer.model.load_state_dict(start.state_dict())
                trainer.args.head_init = "random"  # the heads are trained already
            began = time.process_time()
            trainer.train()
            return trainer, time.process_time() - began

    def _scores(self, trainer: MultiTaskTrainer, seconds: float) -> Result:
        """Against the reference labels. Label sets get their average precision, which needs no threshold."""
        found, case, pipe = {"seconds": seconds}, self.data.case, hf_mtl.pipeline(trainer.model)
        for split in ("validation", "test"):
            rows = self.data.rows(split)
            answers, scores = pipe.predict(rows, ["task"])["task"]
            if case.kind == "multi_label":
                pairs = zip(scores, rows[case.label], strict=True)
                true, sure = zip(*((name in gold, p) for row, gold in pairs for name, p in row.items()), strict=True)
            found[split] = (
                100 * average_precision_score(true, sure) if case.kind == "multi_label" else case.score(answers, rows)
            )
        return found
