"""The cases that are meant for a GPU: BERT-base, and a decoder of a billion parameters with LoRA."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaModel, Trainer
from transformers.utils import is_flash_attn_2_available
lazy import trl

from . import one_head, steps, tables
from .one_head_peers import OneHeadWorkload, encoded
from .settings import Settings
from .timing import compare

_LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
_LLAMA_1B |= {"num_key_value_heads": 8, "vocab_size": 128_256}
_DECODER_PEERS = {"loop": 2, "trl": 1}  # and our target against each
_SMOKE_LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def encoder(settings: Settings) -> Iterator[str]:
    """The warm-up is long, so that most shapes have been compiled and recorded before the timed steps."""
    names = ["projection", "projection/no-graphs", "sum", "torchjd", "loop", "stock", "stock/concatenated"]
    if not settings.smoke:
        names += ["projection/compiled", "loop/compiled", "stock/compiled", "stock/concatenated/compiled"]
    for tasks in (4, 8):
        yield steps.case(settings, names, tasks, "mixed", settings.schedule(40, 100))


@dataclass
class DecoderWorkload(OneHeadWorkload):
    dtype = torch.bfloat16

    def lora(self) -> LoraConfig:
        return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def _padding_free(workload: DecoderWorkload, arguments: dict[str, Any]) -> Trainer:
    """TRL's plain step on the same rows, all tasks' in one batch."""
    tokenizer = AutoTokenizer.from_pretrained(workload.model)
    tasks = [encoded(workload, task, tokenizer) for task in workload.tasks]
    rows = Dataset.from_list([{"input_ids": row["input_ids"]} for same in zip(*tasks, strict=True) for row in same])
    attention = "flash_attention_2" if is_flash_attn_2_available() else "sdpa"
    model = AutoModelForCausalLM.from_pretrained(workload.model, dtype=workload.dtype, attn_implementation=attention)
    settings = arguments | {"per_device_train_batch_size": workload.batch_size * len(tasks)}
    config = trl.SFTConfig(**settings, padding_free=True, max_length=None, activation_checkpointing=False)
    return trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer, peft_config=workload.lora())


def build(name: str, workload: DecoderWorkload, arguments: dict[str, Any]) -> Trainer:
    name, _, setting = name.partition("/")
    if name not in _DECODER_PEERS:
        return one_head.build(name, workload, arguments | {"torch_compile": setting == "compiled"})
    trainer = _padding_free(workload, arguments) if name == "trl" else one_head.build(name, workload, arguments)
    if setting == "compiled":  # with symbolic shapes, so that a batch of another length needs no new graph
        [backbone] = (module for module in trainer.model.modules() if isinstance(module, LlamaModel))
        backbone.compile(dynamic=True)
    return trainer


def save_random_decoder(folder: Path, settings: Settings) -> None:
    """With the shapes of Llama 3.2 1B. Its weights have no bearing on the time."""
    tokenizer = AutoTokenizer.from_pretrained(settings.decoder)
    sizes = _SMOKE_LLAMA | {"vocab_size": len(tokenizer)} if settings.smoke else _LLAMA_1B
    ids = {name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id")}
    config = LlamaConfig(**sizes, **ids, tie_word_embeddings=True)
    AutoModelForCausalLM.from_config(config, dtype=DecoderWorkload.dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def decoder(settings: Settings) -> Iterator[str]:
    schedule, size = settings.schedule(15, 30), settings.batch_size
    sets = ("agnews_crowd", "rte", "mrpc", "sst2")
    tasks = [one_head.task_rows(name, schedule.steps * size, label="text", classes=False) for name in sets]
    suffixes = [""] if settings.smoke else ["", "/compiled"]
    ours = [f"projection{suffix}" for suffix in suffixes]
    targets = {peer + suffix: target for peer, target in _DECODER_PEERS.items() for suffix in suffixes}
    with tempfile.TemporaryDirectory() as folder:
        save_random_decoder(Path(folder), settings)
        workload = DecoderWorkload(folder, tasks, schedule.steps, size, settings.max_length, "causal_lm")
        timings = compare(build, [*ours, *targets], workload, schedule, settings.rounds)
    table = tables.training_table(timings, dict.fromkeys(ours, targets), len(tasks))
    yield f"{tables.heading('Four tasks with LoRA', replace(workload, model='A random Llama'), schedule)}\n\n{table}"
