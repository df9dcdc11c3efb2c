"""`pipeline` on a translation task, against the stock `generate`."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import hf_mtl

from . import tables
from .device import DEVICE
from .one_head import multi_task_trainer, task_rows
from .one_head_peers import OneHeadWorkload
from .settings import Settings
from .timing import Timing, take_turns, time_calls

_PREFIX, _MAX_LENGTH, _CALLS = "translate English to German: ", 48, 3
_BATCH_SIZES = (32, 64)


def stock_generator(workload: OneHeadWorkload, batch_size: int) -> Callable[[list[str]], list[str]]:
    model = AutoModelForSeq2SeqLM.from_pretrained(workload.model).to(DEVICE)
    tokenizer, limit = AutoTokenizer.from_pretrained(workload.model), workload.max_length

    def generate(texts: list[str]) -> list[str]:
        ids = tokenizer(texts, truncation=True, max_length=limit)["input_ids"]
        order, answers = sorted(range(len(texts)), key=lambda row: len(ids[row])), {}
        for batch in (order[start : start + batch_size] for start in range(0, len(order), batch_size)):
            inputs = tokenizer.pad({"input_ids": [ids[row] for row in batch]}, return_tensors="pt").to(DEVICE)
            found = model.generate(**inputs, max_new_tokens=limit, do_sample=False)
            answers.update(zip(batch, tokenizer.batch_decode(found, skip_special_tokens=True), strict=True))
        return [answers[row] for row in range(len(texts))]

    return generate


def our_generator(workload: OneHeadWorkload) -> Callable[[list[str]], Any]:
    with tempfile.TemporaryDirectory() as folder:
        return hf_mtl.pipeline(multi_task_trainer(workload, workload.arguments(folder) | {"bf16": False}).model)


def _timed(make: Callable[[], Callable[[list[str]], Any]], texts: list[str]) -> Timing:
    generate = make()
    generate(texts[:2])
    return time_calls(*(partial(generate, texts[call::_CALLS]) for call in range(_CALLS)))


def section(settings: Settings) -> Iterator[str]:
    count = settings.rows(100)
    task = task_rows("multi30k", _CALLS * count, "source", "target", classes=False)
    workload = OneHeadWorkload(settings.encoder_decoder, [task], 1, 1, min(_MAX_LENGTH, settings.max_length), "seq2seq")
    makers = {f"stock, batches of {size}": partial(stock_generator, workload, size) for size in _BATCH_SIZES}
    makers["hf_mtl"] = partial(our_generator, workload)
    texts = [_PREFIX + text for text in task.rows[:]["text"]]
    timings = take_turns({name: partial(_timed, make, texts) for name, make in makers.items()}, settings.rounds)
    rows = [
        [
            name,
            f"{own.mean:.2f}",
            "" if name == "hf_mtl" else tables.ratio(timings["hf_mtl"].speed_against(own), 1),
            tables.mebibytes(own.peak_bytes),
        ]
        for name, own in timings.items()
    ]
    yield f"{workload.model}, float32, {count} sentences of Multi30k a call, sorted by length and decoded greedily."
    yield tables.markdown(["contender", "s", "hf_mtl's speed", "peak MiB"], rows)
