"""Scripts for TRL's `SFTTrainer` and for `Seq2SeqTrainer`, each with three small datasets."""

import torch
from datasets import Dataset
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)
from trl import SFTConfig, SFTTrainer

from hf_mtl import MultiTaskMixin, Task
from tests import chats, own_losses, toys


class SFT(MultiTaskMixin, SFTTrainer): ...


class Seq2Seq(MultiTaskMixin, Seq2SeqTrainer): ...


def datasets(script, rows=12):
    """The first two answer the same questions in different ways, so their gradients conflict."""
    asked = [" ".join(row["tokens"][:2]) for row in toys.sentences(rows)]
    if script == "sft":
        return {
            "chat": Dataset.from_list([{"messages": chats.chat(text, "yes" * (len(text) % 3 + 1))} for text in asked]),
            "pairs": Dataset.from_list([{"prompt": text, "completion": "Q" * (len(text) % 4 + 1)} for text in asked]),
            "text": Dataset.from_dict({"text": [text.upper() for text in asked]}),
        }
    tokenizer = toys.tokenizer()
    answers = {
        "chat": lambda text: "good",
        "pairs": lambda text: "bad " * (len(text) % 3 + 1),
        "text": lambda text: text,
    }
    return {
        name: Dataset.from_dict({"text": asked}).map(
            lambda row, answer=answer: {
                "input_ids": tokenizer(row["text"])["input_ids"],
                "labels": tokenizer(answer(row["text"]), add_special_tokens=False)["input_ids"],
            }
        )
        for name, answer in answers.items()
    }


def build(folder, script, train, *, stock=False, dropout=0.0, given=None, **settings):
    torch.manual_seed(0)
    if script == "sft":
        words = chats.tokenizer()
        ids = {"vocab_size": len(words), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
        model = AutoModelForCausalLM.from_config(toys.config("llama", dropout, **ids, tie_word_embeddings=False))
        args = own_losses.arguments(folder, SFTConfig, **{"bf16": False, "pad_to_multiple_of": None} | settings)
        return (SFTTrainer if stock else SFT)(model, args, train_dataset=train, processing_class=words, **given or {})
    model = AutoModelForSeq2SeqLM.from_config(toys.config("t5", dropout))
    args = own_losses.arguments(folder, Seq2SeqTrainingArguments, **settings)
    collator = DataCollatorForSeq2Seq(toys.tokenizer(), model)
    return (Seq2SeqTrainer if stock else Seq2Seq)(model, args, collator, train, **given or {})


def beside_reference(folder, script, method, **settings):
    """The weights at the start, after the trainer, and after the same steps by hand on the stock trainers' rows."""
    tasks = [Task("chat"), Task("pairs", role="auxiliary"), Task("text", role="auxiliary")]
    given = {"tasks": tasks, "gradient_method": method, "sampler": "all"}
    trainer = build(folder, script, datasets(script), given=given, **settings | {"max_steps": 2})
    start = toys.weights(trainer.model)
    trainer.train()
    stocks = [build(folder, script, dataset, stock=True) for dataset in datasets(script).values()]
    twin = stocks[0].model

    def step_losses(step):
        """A step takes all of a dataset's 12 rows, whose tokens count alike."""
        for stock in stocks:
            batch = stock.data_collator(list(stock.train_dataset.select_columns(["input_ids", "labels"])))
            logits, labels = twin(**batch).logits, batch["labels"]
            logits, labels = (logits[:, :-1], labels[:, 1:]) if script == "sft" else (logits, labels)
            yield cross_entropy(logits.flatten(0, 1), labels.flatten())

    expected = own_losses.by_hand(twin, twin.parameters(), step_losses, method, steps=2)
    return {"start": start, "weights": toys.weights(trainer.model), "expected": expected}, trainer
