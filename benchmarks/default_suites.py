"""The small real problems on which the `auto` defaults were chosen, and one training run on them."""

import tempfile
import time
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from datasets import Dataset
from transformers import PrinterCallback

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task

from . import shared_data

MODEL = "google/bert_uncased_L-2_H-128_A-2"
STEPS = 300  # of each task, where all are primary
STEPS_WITH_AUXILIARIES = 450
EVALUATION_ROWS = 1000
AUXILIARY_ROWS = 7000  # about as many as a run reads


@dataclass(frozen=True)
class Member:
    name: str  # of the task and of its data set
    rows: int
    metric: str = "accuracy"
    role: str = "primary"
    shuffled: bool = False  # the labels are dealt to other rows

    def task(self) -> Task:
        text, label = {"snips": ("tokens", "tags"), "goemotions": ("text", "labels")}.get(self.name, ("text", "label"))
        pair = "text_pair" if self.name in ("sick", "rte", "mrpc", "stsb") else None
        return Task(self.name, text=text, text_pair=pair, label=label, role=self.role)  # type: ignore[arg-type]


def _auxiliaries(*names: str, shuffled: bool = False) -> tuple[Member, ...]:
    return tuple(Member(name, AUXILIARY_ROWS, role="auxiliary", shuffled=shuffled) for name in names)


_SST2 = Member("sst2", 300)
SUITES = {
    "four": (Member("snips", 8000, "f1"), Member("sst2", 4000), Member("stsb", 1500, "pearson"), Member("trec", 600)),
    "related": (_SST2, *_auxiliaries("goemotions", "cola", "trec")),
    "sick": (replace(_SST2, name="sick"), *_auxiliaries("rte", "mrpc", "sst2")),
    "shuffled": (_SST2, *_auxiliaries("goemotions", "cola", "trec", shuffled=True)),
    "one shuffled": (_SST2, *_auxiliaries("goemotions", "snips"), *_auxiliaries("trec", shuffled=True)),
}


@cache
def _rows(name: str, split: str, count: int, seed: int) -> Dataset:
    rows = _whole(name, split)
    return Dataset.from_dict(rows[np.random.default_rng(seed).permutation(len(rows))[:count].tolist()])


_whole = cache(shared_data.load)


def _training_rows(member: Member, seed: int) -> Dataset:
    rows = _rows(member.name, "train", member.rows, seed)
    if not member.shuffled:
        return rows
    label = str(member.task().label)
    return Dataset.from_dict(rows[:] | {label: rows.shuffle(seed)[:][label]})


def train(members: tuple[Member, ...], settings: dict[str, Any]) -> dict[str, Any]:
    """The primaries' scores in points, and each task's share of the draws in each third of the run."""
    start = time.process_time()
    primaries = [member for member in members if member.role == "primary"]
    with tempfile.TemporaryDirectory() as folder:
        args = MultiTaskConfig(
            folder,
            max_length=48,
            per_device_train_batch_size=16,
            warmup_steps=0.1,
            logging_steps=settings["max_steps"] // 3,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        rows = {member.name: _training_rows(member, args.seed) for member in members}
        trainer = MultiTaskTrainer(MODEL, args, train_dataset=rows, tasks=[member.task() for member in members])
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        logs = [entry for entry in trainer.state.log_history if "loss" in entry]
        found: dict[str, Any] = {"shares": {name: [entry[f"{name}/share"] for entry in logs] for name in rows}}
        for split in ("validation", "test"):
            scores = trainer.evaluate({m.name: _rows(m.name, split, EVALUATION_ROWS, 0) for m in primaries})
            found[split] = {m.name: 100 * scores[f"eval_{m.name}_{m.metric}"] for m in primaries}
    return found | {"seconds": time.process_time() - start}
