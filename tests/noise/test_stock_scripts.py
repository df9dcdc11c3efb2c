"""A stock script gains trusted rows by swapping the class and adding one argument."""

import functools

import numpy as np
import pytest
import torch
from transformers import (
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, UserError
from tests import toys

TOKENIZER = toys.tokenizer()
SETTINGS = {"disable_tqdm": True, "save_strategy": "no", "use_cpu": True, "learning_rate": 5e-3, "max_steps": 60}


@functools.cache
def sequences(rows, seed, noise=0.0):
    """The noise turns "bad" into "good"."""
    random = np.random.default_rng(seed)

    def encode(row):
        label = toys.MOODS.index(row["mood"])
        return {**TOKENIZER(row["text"]), "label": 0 if label == 1 and random.random() < noise else label}

    return toys.sentences(rows, seed).map(encode)


@functools.cache
def tagged(rows, seed, noise=0.0):
    """The noise misses dogs, as a gazetteer would."""
    random = np.random.default_rng(seed)

    def encode(row):
        encoding = TOKENIZER(row["tokens"], is_split_into_words=True)
        tags = [word in toys.ANIMALS and not (word == "dog" and random.random() < noise) for word in row["tokens"]]
        words = encoding.word_ids()
        firsts = [word is not None and word != before for word, before in zip(words, [None, *words], strict=False)]
        return {**encoding, "labels": [int(tags[w]) if first else -100 for w, first in zip(words, firsts, strict=True)]}

    return toys.sentences(rows, seed).map(encode)


def accuracy(prediction):
    logits, labels = prediction
    return {"accuracy": (logits.argmax(-1) == labels)[labels != -100].mean()}


SEQUENCES = (sequences, AutoModelForSequenceClassification, DataCollatorWithPadding, 3)
TOKENS = (tagged, AutoModelForTokenClassification, DataCollatorForTokenClassification, 2)


def script(cls, args, kind, **added):
    data, auto_model, collator, classes = kind
    torch.manual_seed(0)
    model = auto_model.from_config(toys.config(num_labels=classes, initializer_range=0.05))
    return cls(model, args, collator(TOKENIZER), data(240, 0, 0.7), data(60, 1), compute_metrics=accuracy, **added)


@pytest.mark.parametrize(("kind", "trusted_seed"), [(SEQUENCES, 2), (TOKENS, 0)], ids=["new rows", "repeated tokens"])
def test_trusted_rows_undo_the_noise_and_a_stock_model_is_saved(tmp_path, kind, trusted_seed):
    args = TrainingArguments(str(tmp_path), per_device_train_batch_size=16, **SETTINGS)
    stock = script(Trainer, args, kind)
    ours = script(MultiTaskTrainer, args, kind, trusted_dataset=kind[0](30, trusted_seed))
    stock.train(), ours.train()
    assert 1 - ours.evaluate()["eval_accuracy"] < (1 - stock.evaluate()["eval_accuracy"]) / 3
    ours.save_model()
    assert torch.equal(toys.weights(kind[1].from_pretrained(tmp_path)), toys.weights(ours.model))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda row, index: {"label": 7 if index == 3 else 0}, r"row 3 .*no class 7"),
        (lambda row, index: {"input_ids": [2, 9, 3], "attention_mask": [1] * 3}, r"rows 0, 1 .*conflicting"),
        (None, r"row 0 .*needs input_ids"),
    ],
)
def test_unusable_trusted_rows_are_refused(tmp_path, spoil, message):
    trusted = sequences(6, 2).map(spoil, with_indices=True) if spoil else toys.sentences(6)
    with pytest.raises(UserError, match=message):
        script(MultiTaskTrainer, TrainingArguments(str(tmp_path), **SETTINGS), SEQUENCES, trusted_dataset=trusted)


@pytest.mark.parametrize("kind", [SEQUENCES, TOKENS], ids=["sequences", "tokens"])
def test_overlap_and_hold_out(tmp_path, caplog, kind):
    args = MultiTaskConfig(str(tmp_path), trusted_holdout=0.5, **SETTINGS | {"max_steps": 2})
    ours = script(MultiTaskTrainer, args, kind, trusted_dataset=kind[0](12, 1))
    assert "12 of 12 trusted rows overlap with the validation data" in caplog.text
    metrics = ours.train().metrics
    assert metrics["holdout_accuracy"] == ours.evaluate(ours.setup.trusted.withheld["task"])["eval_accuracy"]
    assert 0 < metrics["holdout_accuracy_stderr"] < 0.5
