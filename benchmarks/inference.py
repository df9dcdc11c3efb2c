"""Answering, scoring and tokenising, against stock transformers on our own exports."""

import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback, Trainer, TrainingArguments

import hf_mtl
from hf_mtl.batching.tokenizing import tokenize

from . import tables
from .device import DEVICE, by_device
from .one_head import multi_task_trainer, task_rows
from .one_head_peers import OneHeadWorkload
from .settings import Settings
from .startup import HF_MTL, time_command
from .stock_predict import StockPipelines
from .timing import Timing, take_turns, time_calls
from .turns import isolated
from .workload import STOCK_HEADS, TaskRows

_BATCH_SIZES = (16, 32, 64, 128)
_WARMUP_ROWS = 32
_PIPELINE_TARGET = by_device(cpu=4, gpu=6)


@dataclass
class Saved:
    """A run with a classification head for each of `workload`'s tasks, and its exports. The first task is scored."""

    folder: Path
    workload: OneHeadWorkload
    stock_batch_size: int = _BATCH_SIZES[0]

    @property
    def task(self) -> TaskRows:
        return self.workload.tasks[0]

    @property
    def texts(self) -> list[str]:
        return self.task.rows[:]["text"]

    def arguments(self) -> dict[str, Any]:
        return self.workload.arguments(str(self.folder / "unused")) | {"bf16": False}  # as the pipelines

    def write(self) -> None:
        """The heads stay untrained, which changes no time."""
        model = multi_task_trainer(self.workload, self.arguments()).model
        model.save_pretrained(self.folder / "run")
        model.export(self.folder / "exports")
        Dataset.from_dict({"text": self.texts}).to_csv(self.folder / "texts.csv")

    def pipeline(self, ours: bool) -> Callable[[Any], Any]:
        if ours:
            return hf_mtl.pipeline(self.folder / "run", device=DEVICE)
        return StockPipelines(self.folder / "exports", self.stock_batch_size)

    def trainer(self, ours: bool, rows: Dataset, *, training: bool = False) -> Trainer:
        """Ready to evaluate on the rows, or to train on them."""
        role = "train_dataset" if training else "eval_dataset"
        if ours:
            config = hf_mtl.MultiTaskConfig(**STOCK_HEADS, **self.arguments())
            tasks = [hf_mtl.Task(self.task.name)]
            trainer = hf_mtl.MultiTaskTrainer(self.folder / "run", config, tasks=tasks, **{role: rows})
        else:
            export = self.folder / "exports" / self.task.name
            tokenizer = AutoTokenizer.from_pretrained(export)
            tokens = self.mapped(rows, tokenizer)
            trainer = Trainer(
                AutoModelForSequenceClassification.from_pretrained(export),
                TrainingArguments(**self.arguments(), per_device_eval_batch_size=self.stock_batch_size),
                processing_class=tokenizer,
                compute_metrics=lambda found: {"accuracy": (found.predictions.argmax(1) == found.label_ids).mean()},
                **{role: tokens if training else tokens.sort("length")},
            )
        trainer.remove_callback(PrinterCallback)
        return trainer

    def mapped(self, rows: Dataset, tokenizer: Any) -> Dataset:
        ids = {label: number for number, label in enumerate(self.task.labels or ())}

        def encode(batch: dict[str, list[Any]]) -> dict[str, Any]:
            tokens = tokenizer(batch["text"], truncation=True, return_length=True)
            return {**tokens, "labels": [ids[label] for label in batch["label"]]}

        return rows.map(encode, batched=True, remove_columns=rows.column_names)


def best_batch_size(saved: Saved) -> int:
    """Of one stock pipeline, on texts from the middle of the sorted ones."""
    stock, texts = StockPipelines(saved.folder / "exports", 1), saved.texts
    sample = [texts[row] for row in stock.order(texts)[len(texts) // 3 :][: 2 * max(_BATCH_SIZES)]]
    answer = stock.pipelines[saved.task.name]
    answer(sample[:_WARMUP_ROWS], batch_size=_WARMUP_ROWS)
    return min(_BATCH_SIZES, key=lambda size: timeit.timeit(partial(answer, sample, batch_size=size), number=1))


def _one_text(saved: Saved, ours: bool) -> Timing:
    answer, texts = saved.pipeline(ours), saved.texts
    for text in texts[-5:]:
        answer(text)
    return time_calls(*(partial(answer, text) for text in texts[:200]), in_a_turn=20)


def _many_texts(saved: Saved, ours: bool) -> Timing:
    answer, texts = saved.pipeline(ours), saved.texts
    answer(texts[:_WARMUP_ROWS])
    return time_calls(partial(answer, texts))


def _evaluate(saved: Saved, ours: bool) -> Timing:
    saved.trainer(ours, Dataset.from_dict(saved.task.rows[:_WARMUP_ROWS])).evaluate()
    return time_calls(saved.trainer(ours, saved.task.rows).evaluate)


def _predict(saved: Saved, ours: bool) -> Timing:
    with tempfile.TemporaryDirectory() as folder:
        source, output = str(saved.folder / "texts.csv"), f"{folder}/answers.csv"
        if ours:
            run = str(saved.folder / "run")
            return time_command(
                [*HF_MTL, "predict", run, source, "--output", output, "--overwrite", "--device", DEVICE]
            )
        script = [sys.executable, "-m", StockPipelines.__module__]
        return time_command([*script, str(saved.folder / "exports"), source, output, str(saved.stock_batch_size)])


def _tokenise(rows: Dataset, saved: Saved, ours: bool) -> Timing:
    tokenizer = AutoTokenizer.from_pretrained(saved.folder / "exports" / saved.task.name)
    if not ours:
        return time_calls(partial(saved.mapped, rows, tokenizer))
    task = hf_mtl.MultiTaskModel.from_pretrained(saved.folder / "run").task(saved.task.name)
    return time_calls(partial(tokenize, rows, [task], tokenizer))


def _set_up(rows: Dataset, saved: Saved, ours: bool) -> Timing:
    return time_calls(partial(saved.trainer, ours, rows, training=True))


def section(settings: Settings) -> Iterator[str]:
    count, many = settings.rows(1000), task_rows("sst2", settings.rows(30_000)).rows
    tasks = [task_rows(name, count) for name in ("sst2", "cola", "trec", "snips")]
    workload = OneHeadWorkload(settings.encoder, tasks, 1, settings.batch_size, settings.max_length, "classification")
    jobs = (
        ("`pipeline`, four tasks, one text", "four stock pipelines", _one_text, _PIPELINE_TARGET),
        (f"`pipeline`, four tasks, {count:,} texts", "four stock pipelines", _many_texts, _PIPELINE_TARGET),
        (f"`trainer.evaluate`, one task, {count:,} rows", "`Trainer.evaluate`", _evaluate, 1),
        (f"`hf-mtl predict`, four tasks, {count:,} rows, with imports", "a stock script", _predict, 1),
        (f"tokenising {len(many):,} rows", "`datasets.map`", partial(_tokenise, many), 1),
        ("making a trainer of those, with its checks", "load, `map`, `Trainer`", partial(_set_up, many), 1),
    )
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        saved = Saved(Path(folder), workload)
        isolated(saved.write)
        saved = replace(saved, stock_batch_size=isolated(partial(best_batch_size, saved)))
        for title, peer, job, target in jobs:
            turns = {title: partial(job, saved, True), peer: partial(job, saved, False)}
            ours, theirs = both = list(take_turns(turns, settings.rounds).values())
            times = [f"{timing.mean * 1000:.1f}" for timing in both]
            peaks = [tables.mebibytes(timing.peak_bytes) for timing in both]
            rows.append([title, peer, *times, tables.ratio(ours.speed_against(theirs), target), *peaks])
    yield (
        f"{settings.encoder}, float32, sentences of SST-2. The peers read rows sorted by length, in batches of "
        f"{saved.stock_batch_size}, the fastest of {', '.join(map(str, _BATCH_SIZES))}. hf_mtl has its defaults. "
        f"Answering and scoring warm up on {_WARMUP_ROWS} rows at most, so most of oneDNN's compiling is counted."
    )
    yield tables.markdown(["hf_mtl", "peer", "ms", "peer's ms", "speed", "peak MiB", "peer's peak MiB"], rows)
