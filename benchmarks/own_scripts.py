"""Time a step on a script's named losses, and on `SFTTrainer` with several datasets, against other ways to take it."""

import argparse
import gc
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchjd import autojac
from torchjd.aggregation import DualProj
from transformers import (
    AutoModel,
    AutoTokenizer,
    DataCollatorWithPadding,
    PrinterCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from trl import SFTConfig, SFTTrainer

from hf_mtl import MultiTaskMixin, MultiTaskTrainer, Task

from . import shared_data
from .measuring import machine
from .peers import projection_multiples
from .settings import Settings

DECODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CATEGORIES = ("open_qa", "general_qa", "classification", "brainstorming")
CLASSES = (77, 2, 2, 2)
_COMMON = {"use_cpu": True, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
_COMMON |= {"train_sampling_strategy": "sequential", "dataloader_pin_memory": False}

type Contenders = Mapping[str, Callable[[str], Trainer]]  # each takes its output folder


class FourHeads(nn.Module):
    def __init__(self, name: str, *, summed: bool) -> None:
        super().__init__()
        self.encoder, self.summed = AutoModel.from_pretrained(name, add_pooling_layer=False), summed
        self.heads = nn.ModuleList(nn.Linear(self.encoder.config.hidden_size, classes) for classes in CLASSES)

    def losses(self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor) -> tuple[Tensor, list[Tensor]]:
        features = self.encoder(input_ids, attention_mask).last_hidden_state[:, 0]
        return features, [cross_entropy(head(features), one) for head, one in zip(self.heads, targets.T, strict=True)]

    def forward(self, input_ids: Tensor, attention_mask: Tensor, targets: Tensor) -> dict[str, Any]:
        _, losses = self.losses(input_ids, attention_mask, targets)
        return {"loss": sum(losses)} if self.summed else {"losses": dict(zip("abcd", losses, strict=True))}


class Loop(Trainer):
    """One forward pass, and a backward pass for each loss into flat buffers that are made once."""

    gradients: Tensor | None = None

    def training_step(self, model: FourHeads, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        _, losses = model.train().losses(**inputs)
        shared = list(model.encoder.parameters())
        sizes = [parameter.numel() for parameter in shared]
        self.gradients = gradients = torch.empty(len(losses), sum(sizes)) if self.gradients is None else self.gradients

        def point_gradients_at(flat: Tensor) -> None:
            for parameter, piece in zip(shared, flat.split(sizes), strict=True):
                parameter.grad = piece.view_as(parameter)

        for loss, gradient in zip(losses, gradients, strict=True):
            point_gradients_at(gradient.zero_())
            loss.backward(retain_graph=loss is not losses[-1])
        multiples = torch.from_numpy(projection_multiples((gradients @ gradients.T).double().numpy())).float()
        point_gradients_at(gradients[0].addmv_(gradients[1:].T, multiples))
        return sum(losses).detach()


class TorchJD(Trainer):
    def __init__(self, *args: Any, chunk_size: int | None) -> None:
        super().__init__(*args)
        self.aggregator, self.chunk_size = DualProj(pref_vector=torch.eye(len(CLASSES))[0]), chunk_size

    def training_step(self, model: FourHeads, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        features, losses = model.train().losses(**inputs)
        shared, heads = list(model.encoder.parameters()), [list(head.parameters()) for head in model.heads]
        autojac.mtl_backward(
            losses, features, tasks_params=heads, shared_params=shared, parallel_chunk_size=self.chunk_size
        )
        autojac.jac_to_grad(shared, self.aggregator, optimize_gramian_computation=True)
        return sum(losses).detach()


def named_losses(name: str, steps: int, batch_size: int = 16) -> Contenders:
    tokenizer, data = AutoTokenizer.from_pretrained(name), shared_data.load("banking77").shuffle(0)
    intents = sorted(set(data["label"]))
    rows = [
        {
            **tokenizer(row["text"], truncation=True, max_length=128),
            "targets": [intents.index(row["label"]), *(int(word in row["label"]) for word in ("card", "top", "trans"))],
        }
        for row in data.select(range(steps * batch_size))
    ]

    def make(cls: type, folder: str, **options: Any) -> Trainer:
        args = TrainingArguments(folder, max_steps=steps, per_device_train_batch_size=batch_size, **_COMMON)
        model = FourHeads(name, summed=cls is not MultiTaskTrainer)
        return cls(model, args, DataCollatorWithPadding(tokenizer), rows, **options)

    tasks = [Task("a"), *(Task(name, role="auxiliary") for name in "bcd")]
    return {
        "projection": partial(make, MultiTaskTrainer, tasks=tasks, gradient_method="projection"),
        "loop": partial(make, Loop),
        "TorchJD, loss by loss": partial(make, TorchJD, chunk_size=1),
        "TorchJD, vectorised": partial(make, TorchJD, chunk_size=None),
        "sum": partial(make, MultiTaskTrainer, gradient_method="sum"),
        "stock sum": partial(make, Trainer),
    }


class MixedSFTTrainer(MultiTaskMixin, SFTTrainer): ...


def chats(name: str, steps: int, batch_size: int = 2) -> Contenders:
    """Each contender's step has the same rows: `batch_size` of each category."""
    data = shared_data.load("dolly").to_list()
    rows = {
        category: [
            {
                "prompt": [{"role": "user", "content": row["instruction"]}],
                "completion": [{"role": "assistant", "content": row["response"]}],
            }
            for row in data
            if row["category"] == category and len(row["instruction"]) < 200
        ][: steps * batch_size]
        for category in CATEGORIES
    }

    def config(folder: str, size: int, **settings: Any) -> SFTConfig:
        fastest = {"activation_checkpointing": False, "bf16": False, "pad_to_multiple_of": None}
        settings |= {"max_steps": steps, "max_length": 128, "model_init_kwargs": {"dtype": "float32"}}
        return SFTConfig(folder, per_device_train_batch_size=size, **_COMMON | fastest | settings)

    def ours(folder: str, **settings: Any) -> Trainer:
        datasets = {category: Dataset.from_list(some) for category, some in rows.items()}
        args = config(folder, batch_size, **settings)
        return MixedSFTTrainer(name, args, train_dataset=datasets, sampler="all", gradient_method="unit_norm")

    def stock(folder: str, **settings: Any) -> Trainer:
        dataset = Dataset.from_list([row for turn in zip(*rows.values(), strict=True) for row in turn])
        return SFTTrainer(name, config(folder, batch_size * len(rows), **settings), train_dataset=dataset)

    return {
        "unit_norm": ours,
        "unit_norm, padding_free": partial(ours, padding_free=True),
        "SFTTrainer": stock,
        "SFTTrainer, padding_free": partial(stock, padding_free=True),
    }


class _Clock(TrainerCallback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.times.append(time.process_time())


def step_seconds(make: Callable[[str], Trainer], warmup: int) -> float:
    """The mean processor time of a whole optimiser step."""
    set_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        trainer, clock = make(folder), _Clock()
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
    return statistics.fmean(later - earlier for earlier, later in pairwise(clock.times[warmup - 1 :]))


def compare(title: str, contenders: Contenders, warmup: int, rounds: int) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, make in contenders.items():
            seconds[name].append(step_seconds(make, warmup))
            gc.collect()
    medians = {name: statistics.median(found) for name, found in seconds.items()}
    print(f"\n| {title} | ms a step | times the first | each round |\n|---|--:|--:|---|")
    for name, median in medians.items():
        each = ", ".join(f"{1000 * one:.0f}" for one in seconds[name])
        print(f"| {name} | {1000 * median:,.0f} | {median / next(iter(medians.values())):.2f} | {each} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", choices=["tiny", "small", "chat"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    os.environ.setdefault("CI", "1")  # or TRL's trainers report their use to the Hub
    torch.set_num_threads(1)
    print(machine())
    sections = {
        "tiny": lambda: compare("BERT-tiny", named_losses(Settings.tiny_encoder, 15), 3, options.rounds),
        "small": lambda: compare("all-MiniLM-L6-v2", named_losses(Settings.encoder, 5), 2, options.rounds),
        "chat": lambda: compare("SmolLM2-135M-Instruct", chats(DECODER, 4), 1, options.rounds),
    }
    for section in options.sections or sections:
        sections[section]()


if __name__ == "__main__":
    main()
