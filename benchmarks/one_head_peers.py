"""Peers on a stock `AutoModelFor…`, whose one head serves all of a workload's tasks. Nothing here imports hf_mtl."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoTokenizer, Trainer, TrainingArguments

from .device import DEVICE
from .peers import Looping, Tokens
from .workload import TaskRows, Workload

_IGNORED = -100
_STOCK = {  # a kind's model and collator
    "classification": (transformers.AutoModelForSequenceClassification, transformers.DataCollatorWithPadding),
    "token_classification": (
        transformers.AutoModelForTokenClassification,
        transformers.DataCollatorForTokenClassification,
    ),
    "causal_lm": (transformers.AutoModelForCausalLM, transformers.DataCollatorForSeq2Seq),
    "seq2seq": (transformers.AutoModelForSeq2SeqLM, transformers.DataCollatorForSeq2Seq),
}


@dataclass
class OneHeadWorkload(Workload):
    """A `causal_lm` learns whole texts, through LoRA."""

    kind: str
    dtype = torch.float32  # of the weights

    def lora(self) -> LoraConfig | None:
        return LoraConfig(r=8, target_modules=["c_attn"], fan_in_fan_out=True) if self.kind == "causal_lm" else None


def encoded(workload: OneHeadWorkload, task: TaskRows, tokenizer: Any) -> list[dict[str, Any]]:
    limit = {"truncation": True, "max_length": workload.max_length}
    labels = task.labels or []

    def encode(row: dict[str, Any]) -> dict[str, Any]:
        if workload.kind == "classification":
            return {**tokenizer(row["text"], **limit), "label": labels.index(row["label"])}
        if workload.kind == "token_classification":
            tokens = tokenizer(row["text"], is_split_into_words=True, **limit)
            words = tokens.word_ids()
            tags = [
                _IGNORED if word in (None, previous) else labels.index(row["label"][word])
                for word, previous in zip(words, [None, *words], strict=False)
            ]
            return {**tokens, "labels": tags}
        ids = tokenizer(row["text"], **limit)["input_ids"]
        if workload.kind == "seq2seq":
            return {"input_ids": ids, "labels": tokenizer(text_target=row["label"], **limit)["input_ids"]}
        ids += [] if ids[-1] == tokenizer.eos_token_id else [tokenizer.eos_token_id]
        return {"input_ids": ids, "labels": ids}

    return list(map(encode, task.rows))


class _SummedLosses(nn.Module):
    def __init__(self, stock: nn.Module, *, bf16: bool) -> None:
        super().__init__()
        self.stock, self.bf16 = stock, bf16

    def output(self, batch: Tokens) -> Any:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.bf16):  # `Trainer` does this for `forward` alone
            return self.stock(**batch)

    def task_loss(self, task: int, batches: list[Tokens]) -> Tensor:
        return self.output(batches[task]).loss

    def forward(self, batches: list[Tokens]) -> dict[str, Tensor]:
        return {"loss": torch.stack([self.task_loss(task, batches) for task in range(len(batches))]).sum()}


class Stock(Trainer):
    """The summed losses, from one padded pass for each task."""

    def __init__(self, workload: OneHeadWorkload, arguments: dict[str, Any]) -> None:
        tokenizer = AutoTokenizer.from_pretrained(workload.model)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        auto_model, collator = _STOCK[workload.kind]
        labels = workload.tasks[0].labels
        options = {"num_labels": len(labels)} if labels else {}
        model = auto_model.from_pretrained(workload.model, dtype=workload.dtype, use_cache=False, **options)
        lora, pad = workload.lora(), collator(tokenizer)
        super().__init__(
            _SummedLosses(get_peft_model(model, lora) if lora else model, bf16=workload.bf16),
            TrainingArguments(**arguments, remove_unused_columns=False),
            lambda items: {"batches": [dict(pad(list(rows))) for rows in zip(*items, strict=True)]},
            list(zip(*(encoded(workload, task, tokenizer) for task in workload.tasks), strict=True)),
        )
        self.shared = [parameter for parameter in model.parameters() if parameter.requires_grad]


class Loop(Looping, Stock):
    """With noisy rows as the first task and trusted rows as the second, this is noise projection."""


class DoubleBackward(Stock):
    """Masks the first task's losses by the second's gradient c: ⟨∇ℓᵢ, c⟩ is the derivative of ⟨∇ Σ zᵢℓᵢ, c⟩ in zᵢ."""

    def __init__(self, workload: OneHeadWorkload, arguments: dict[str, Any]) -> None:
        super().__init__(workload, arguments)
        self.model.stock.use_kernels = False  # on a GPU, the Hub's have no second derivative

    def training_step(self, model: _SummedLosses, inputs: Any, num_items_in_batch: Any = None) -> Tensor:
        model.train()
        inputs = self._prepare_inputs(inputs)
        direction = torch.autograd.grad(model.task_loss(1, **inputs), self.shared)
        noisy = dict(inputs["batches"][0])
        labels = noisy.pop("labels")
        with sdpa_kernel(SDPBackend.MATH):  # the fused kernels have no second derivative
            logits = model.output(noisy).logits.float()
        losses = functional.cross_entropy(logits[labels != _IGNORED], labels[labels != _IGNORED], reduction="none")
        weights = torch.ones_like(losses, requires_grad=True)
        gradient = torch.autograd.grad(losses, self.shared, weights, create_graph=True)
        [alignments] = torch.autograd.grad(gradient, weights, direction, retain_graph=True)
        del gradient, direction
        (losses * (alignments > 0)).mean().backward()
        return losses.detach().mean()


PEERS: dict[str, Callable[[OneHeadWorkload, dict[str, Any]], Trainer]] = {
    "stock": Stock,
    "loop": Loop,
    "double backward": DoubleBackward,
}
