"""Training, scoring, the pipeline and a reloaded model give each row the answer that the export gives it alone.

`HF_MTL_ARCHITECTURES=olmo2,phi` checks other architectures than the listed ones.
"""

import functools
import os

import numpy as np
import pytest
import torch
from datasets import Dataset

import hf_mtl
from hf_mtl import MultiTaskTrainer, Task, UserError
from hf_mtl.tasks.base import ABSENT
from tests import architectures, toys

TASKS = [
    Task("mood", kind="classification", text="text", label="mood"),
    Task("tags", kind="token_classification", text="tokens", label="tags"),
    Task("choice", kind="multiple_choice", text="text", text_pair="choices", label="right"),
    Task("answer", kind="question_answering", text="other", text_pair="text", label="mood"),
    Task("hidden", kind="masked_lm", text="text"),
    Task("reply", kind="causal_lm", text="other", label="text", max_length=12),
    Task("back", kind="seq2seq", text="text", label="other", metric="perplexity", max_length=12),
]
TEXTS = ["good", "the bad cat saw a big old dog near a horse", "a good dog", "the bad cat"]
ROWS = Dataset.from_dict(
    {
        "text": TEXTS,
        "other": ["the big", "a", "old cat runs today", "saw"],
        "tokens": [text.split() for text in TEXTS],
        "mood": ["good", "bad"] * 2,
        "tags": [["B-animal" if word in toys.ANIMALS else "O" for word in text.split()] for text in TEXTS],
        "choices": [["cat", "big dog"]] * 4,
        "right": [0, 1] * 2,
    }
)
ARCHITECTURES = [
    *("albert", "bert", "big_bird", "canine", "convbert", "deberta-v2", "fnet", "modernbert:mean"),
    *("nomic_bert", "roberta", "xlnet"),
    *(
        "bloom",
        "falcon",
        "gemma2",
        "gemma3_text",
        "gpt2",
        "gpt_neox",
        "llama",
        "llama4_text",
        "mamba",
        "mixtral",
        "opt",
        "phi3",
    ),
    *("qwen2", "qwen3:bidirectional", "qwen3_next", "rwkv"),
    *("bart", "m2m_100", "marian", "prophetnet", "t5"),
]
REFUSED = {
    "canine": ["mood", "tags"],  # it crashes on short texts
    "prophetnet": ["back"],  # its loss also covers the tokens after the next
    "qwen3:bidirectional": ["reply"],
    "xlnet": ["reply"],
}


def trained(folder, model_type, tasks, seen):
    """After a step that leaves the weights as they are. None of them is at its start, which may be zero."""
    backbone = architectures.backbone(model_type)
    arguments = toys.arguments(folder, max_steps=1, learning_rate=0.0, per_device_train_batch_size=4, max_length=32)
    words = architectures.tokenizer(backbone.config)
    trainer = MultiTaskTrainer(backbone, arguments, None, ROWS, None, words, tasks=tasks, data_is_checked=True)
    for parameter in (parameter for parameter in trainer.model.parameters() if parameter.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    for module in (module for module in trainer.model.modules() if isinstance(module, torch.nn.Dropout)):
        module.p = 0.0
    record(trainer.model, seen)
    trainer.train()
    return trainer


def record(model, seen):
    """Keep the answers to all rows but made-up ones."""

    def keep(module, inputs, answers):
        for answer in answers:
            rows = inputs[0].parts[answer.part].rows
            if rows.index[0] >= 0:
                seen.append((answer.task, rows, answer.logits.detach()))

    model.register_forward_hook(keep)


@functools.cache
def alone(stock, kind, ids, types, target=None):
    inputs = {"input_ids": ids, "attention_mask": [1] * len(ids), "token_type_ids": types, "labels": target}
    inputs = {name: torch.tensor([values]) for name, values in inputs.items() if values}
    output = stock(**{name: values[None] if kind == "multiple_choice" else values for name, values in inputs.items()})
    return output.logits[0] if "logits" in output else torch.stack([output.start_logits[0], output.end_logits[0]], 1)


@torch.no_grad()
def stock_logits(stock, task, rows):
    ids, types = (
        [tuple(piece.tolist()) for piece in np.split(values, rows.lengths.cumsum()[:-1])]
        for values in (rows.input_ids, rows.token_type_ids)
    )
    if task.spec.has_target_sequence:
        return torch.cat([alone(stock, task.kind, ids[n], (), ids[n + 1]) for n in range(0, len(ids), 2)])
    logits = torch.cat([alone(stock, task.kind, *sequence) for sequence in zip(ids, types, strict=True)])
    return logits[rows.word_tokens] if task.spec.reads == "words" else logits


def check(folder, model_type):
    """Returns the trained model, if any task is left, and the refusal of each task that the config seems to serve."""
    config, refused, seen = architectures.config(model_type), {}, []
    tasks = [task for task in TASKS if not task.spec.unfit_for(config)]
    while tasks:
        try:
            trainer = trained(folder / "run", model_type, tasks, seen)
            break
        except UserError as error:
            assert not seen and f"{config.model_type} model" in str(error)
            refused |= {task.name: str(error) for task in tasks if f"Task {task.name!r}" in str(error)} or {
                task.name: str(error) for task in tasks
            }
            tasks = [task for task in tasks if task.name not in refused]
    else:
        return None, refused
    trainer.evaluate(ROWS)
    trainer.save_model()
    pipes = [hf_mtl.pipeline(trainer.model), hf_mtl.pipeline(folder / "run", "cpu")]
    record(pipes[1].model, seen)
    rows = {**ROWS.to_dict(), "text": [f"{text} [MASK]" for text in TEXTS]}
    live, together = [pipe.predict(rows) for pipe in pipes]
    assert {name: found[0] for name, found in live.items()} == {name: found[0] for name, found in together.items()}
    first = pipes[1].predict({name: cells[:1] for name, cells in rows.items()})
    assert {name: found[0][0] for name, found in together.items()} == {n: found[0][0] for n, found in first.items()}
    for task in (task for task in trainer.tasks if task.spec.language_model):
        pipes[1].evaluate(ROWS, task.name)

    exports = pipes[1].model.export(folder / "exports")
    for task in trainer.tasks:
        stock = task.spec.auto_model.from_pretrained(exports[task.name])
        answers = [(rows, logits) for name, rows, logits in seen if name == task.name]
        assert len(answers) >= 3
        for rows, logits in answers:
            expected = stock_logits(stock, task, rows)
            if logits.ndim == 1:  # in training, a language model answers with its tokens' losses
                expected = torch.nn.functional.cross_entropy(expected, rows.targets[task.name], reduction="none")
            assert toys.relative_error(logits[logits != ABSENT], expected.flatten()) < 1e-4, task.name
        if task.name == "mood" and trainer.model.padding(task).side:
            words = type(trainer.model.tokenizer).from_pretrained(exports[task.name])
            batch = stock(**words(TEXTS, padding=True, return_tensors="pt")).logits
            assert toys.relative_error(batch.flatten(), stock_logits(stock, task, in_order(answers))) < 1e-4
    alone.cache_clear()
    return trainer.model, refused


def in_order(answers):
    return next(rows for rows, _ in answers if rows.targets and rows.index.tolist() == [0, 1, 2, 3])


@pytest.mark.parametrize("model_type", os.environ.get("HF_MTL_ARCHITECTURES", ",".join(ARCHITECTURES)).split(","))
def test_every_way_of_running_gives_the_exports_answer(tmp_path, model_type):
    _, refused = check(tmp_path, model_type)
    assert sorted(refused) == REFUSED.get(model_type, [])
