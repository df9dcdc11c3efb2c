"""One task against the stock Trainer, on each family of models, and two tasks on the language models."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from transformers import AutoTokenizer

from . import tables
from .device import by_device
from .one_head import build, task_rows
from .one_head_peers import OneHeadWorkload
from .settings import Settings
from .timing import Schedule, compare, take_turns, time_training
from .workload import TaskRows

_SORTED_BATCHES = 50  # as many as `group_by_length` sorts together in a run of ordinary length
_GROUPED = "stock, grouped"
_TARGETS = {"sum": dict.fromkeys(("stock", _GROUPED), by_device(cpu=1.3, gpu=1.5))}


def row_orders(lengths: Sequence[int], batch_size: int, schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
    """Row numbers for a run without and with length grouping, whose timed steps hold the same rows in all.

    In a run this short `group_by_length` would hardly sort. So the timed batches are spread evenly over those that
    it makes of many rows.
    """
    warmup = np.arange(schedule.warmup * batch_size)
    batches = (len(warmup) + np.argsort(lengths[len(warmup) :], kind="stable")).reshape(-1, batch_size)
    grouped = batches[((np.arange(schedule.timed) + 0.5) * len(batches) / schedule.timed).astype(int)].reshape(-1)
    return np.concatenate([warmup, np.random.default_rng(0).permutation(grouped)]), np.concatenate([warmup, grouped])


def _one_task(settings: Settings, title: str, model: str, kind: str, pool: TaskRows, schedule: Schedule) -> str:
    size = settings.batch_size
    texts = pool.rows[: (schedule.warmup + _SORTED_BATCHES) * size]["text"]
    lengths = list(map(len, AutoTokenizer.from_pretrained(model)(texts, verbose=False)["input_ids"]))
    shuffled, grouped = (
        OneHeadWorkload(
            model, [replace(pool, rows=pool.rows.select(order))], schedule.steps, size, settings.max_length, kind
        )
        for order in row_orders(lengths, size, schedule)
    )
    whole = replace(schedule, seconds=math.inf)  # only all timed steps together are the same rows
    jobs = {name: partial(time_training, build, name, shuffled, whole) for name in ("sum", "stock")}
    jobs[_GROUPED] = partial(time_training, build, "stock", grouped, whole)
    table = tables.training_table(take_turns(jobs, settings.rounds), _TARGETS, 1)
    return f"{tables.heading(f'One task, {title}', shuffled, schedule)}\n\n{table}"


def _two_tasks(settings: Settings, title: str, model: str, kind: str, pools: Sequence[TaskRows]) -> str:
    schedule, size = settings.schedule(1, 3, seconds=5), settings.batch_size
    tasks = [replace(pool, rows=pool.rows.take(schedule.steps * size)) for pool in pools]
    workload = OneHeadWorkload(model, tasks, schedule.steps, size, settings.max_length, kind)
    timings = compare(build, ["projection", "loop", "stock"], workload, schedule, settings.rounds)
    table = tables.training_table(timings, {"projection": {"loop": 1, "stock": 1}}, 2)
    return f"{tables.heading(f'Two tasks, {title}', workload, schedule)}\n\n{table}"


def section(settings: Settings) -> Iterator[str]:
    yield f"`{_GROUPED}` has batches as even as `group_by_length` makes them from {_SORTED_BATCHES} batches of rows."
    rows = 2 * _SORTED_BATCHES * settings.batch_size
    news = task_rows("agnews_crowd", rows)
    yield _one_task(settings, "encoder", settings.encoder, "classification", news, settings.schedule(2, 8))
    yield _one_task(settings, "tiny encoder", settings.tiny_encoder, "classification", news, settings.schedule(10, 50))
    questions, title = task_rows("trec", rows), "tiny encoder, short texts"
    yield _one_task(settings, title, settings.tiny_encoder, "classification", questions, settings.schedule(10, 50))
    texts = [task_rows(name, rows, label="text", classes=False) for name in ("sst2", "trec")]
    directions = (("source", "target"), ("target", "source"))
    translations = [task_rows("multi30k", rows, *columns, classes=False) for columns in directions]
    for title, model, kind, pools in (
        ("decoder with LoRA", settings.decoder, "causal_lm", texts),
        ("encoder-decoder", settings.encoder_decoder, "seq2seq", translations),
    ):
        yield _one_task(settings, title, model, kind, pools[0], settings.schedule(2, 4))
        yield _two_tasks(settings, title, model, kind, pools)
