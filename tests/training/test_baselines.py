import logging

import pytest
import torch
from datasets import Dataset
from transformers import PrinterCallback, TrainingArguments

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task
from hf_mtl.reporting.standings import Standing
from hf_mtl.tasks.constant import constant_answer, constant_scores


@pytest.mark.parametrize(
    ("kind", "train", "test", "answer", "expected"),
    [
        ("classification", ["b", "b", "a", None], ["a", "a", "a", "b", None], 1, {"accuracy": 0.25, "macro_f1": 0.2}),
        ("token_classification", [["b", "b"], ["a", "b"]], [["a", "b"], None], 1, {"f1": 0.5, "accuracy": 0.5}),
        ("multi_label", [["a", "b"], ["b"], None], [["a", "b"], []], 1, {"f1": 0.5}),
        ("multiple_choice", ["B", 1, 0], [1, 0, 0, 0], 1, {"accuracy": 0.25}),
        ("regression", [1.0, None, 4.0], [0.0, 1.0], 2.5, {"pearson": 0, "spearman": 0}),
    ],
)
def test_the_constant_answer_comes_from_the_training_labels(kind, train, test, answer, expected):
    task = Task("t", kind, labels=None if kind == "regression" else ["a", "b"])
    targets = torch.from_numpy(task.spec.targets(task, train, [2] * len(train)))
    assert constant_answer(task, targets.split(2)) == answer
    assert constant_scores(task, answer, test) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("score", "constant", "frozen", "lower", "said"),
    [
        (0.9, 0.5, 0.8, False, None),
        (1.0, 0.5, 1.0, False, None),
        (0.7, 0.5, 0.8, False, "frozen backbone (test m 0.7000 against 0.8000)"),
        (0.5, 0.5, 0.8, False, "training did harm"),
        (0.5, 0.5, 0.4, False, "Check the text and label columns"),
        (0.3, 0.9, 0.4, True, None),
        (0.5, 0.9, 0.4, True, "frozen backbone (test m 0.5000 against 0.4000)"),
        (1.0, 0.9, 0.4, True, "a constant answer"),
    ],
)
def test_shortfalls(score, constant, frozen, lower, said):
    shortfall = Standing("t", "test", "m", score, {"constant": constant, "frozen": frozen}, lower).shortfall
    assert shortfall is None if said is None else said in shortfall


def rows(labels):
    return Dataset.from_dict({"text": ["a good film"] * len(labels), "label": list(labels)})


def build(model, args, task=None, train="xxxy", **options):
    return MultiTaskTrainer(
        model, args, train_dataset=rows(train * 4), eval_dataset=rows(train), tasks=[task or Task("t")], **options
    )


def test_training_warns_and_baselines_follow_the_rows_that_are_scored(tiny_bert, tmp_path, caplog):
    trainer = build(tiny_bert, MultiTaskConfig(tmp_path, max_steps=1, save_strategy="no", use_cpu=True))
    trainer.setup.test_dataset = {"t": rows("xy")}
    trainer.train()
    assert "t did not beat a constant answer (validation accuracy 0.7500 against 0.7500)" in caplog.text
    known = trainer.model.record.baselines["t"]
    assert set(known["test"]) == {"constant", "frozen"}
    trainer.predict(rows("xyyy"))
    assert known["test"] == {"constant": pytest.approx({"accuracy": 0.25, "macro_f1": 0.2})}


def test_a_metric_where_lower_is_better_is_noted(tiny_bert, tmp_path):
    class Error:
        def compute(self, predictions, references):
            return {"mae": max(abs(guess - true) for guess, true in zip(predictions, references, strict=True))}

    args = TrainingArguments(tmp_path, max_steps=1, save_strategy="no", use_cpu=True)
    trainer = build(tiny_bert, args, Task("t", "regression", metric=Error()), [0.5, 2.5])
    trainer.train()
    assert trainer.model.record.headlines == {"t": ("mae", True)}
    assert trainer.model.record.baselines["t"]["validation"]["constant"]["mae"] == 1


@pytest.mark.parametrize(
    ("arguments", "callbacks", "logs_itself", "is_brief"),
    [
        (MultiTaskConfig, [], False, True),
        (MultiTaskConfig, [PrinterCallback], False, False),
        (MultiTaskConfig, [], True, False),
        (TrainingArguments, [], False, False),
    ],
)
def test_dictionaries_are_printed_only_where_the_user_expects_them(
    tiny_bert, tmp_path, capsys, monkeypatch, arguments, callbacks, logs_itself, is_brief
):
    monkeypatch.setattr(logging.getLogger("hf_mtl"), "handlers", [logging.NullHandler()] * logs_itself)
    monkeypatch.setattr(logging.getLogger("hf_mtl"), "propagate", False)
    args = arguments(tmp_path, max_steps=1, logging_steps=1, save_strategy="no", use_cpu=True, disable_tqdm=True)
    trainer = build(tiny_bert, args, callbacks=callbacks)
    trainer.train()
    out, err = capsys.readouterr()
    assert ("step 1 of 1: loss" in err, "{'loss'" not in out) == (is_brief, is_brief)
    assert "loss" in trainer.state.log_history[0]
