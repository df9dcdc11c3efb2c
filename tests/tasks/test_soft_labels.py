import json

import pytest
import torch
from datasets import Dataset

from hf_mtl import Task
from hf_mtl.data.reading import as_dataset
from hf_mtl.errors import UserError
from hf_mtl.tasks import resolve_task

from .. import toys

TEXTS = ["good cat", "bad dog", "fine horse", "the cat"]
MIXED = [{"x": 0.7, "y": 0.3}, "y", None, {"Y": 0.6, "z": 0.4, "x": 0}]
TARGETS = [[0.7, 0.3, 0], [0, 1, 0], [0, 0, 0], [0, 0.6, 0.4]]


def rows(labels):
    return as_dataset([{"text": text, "label": label} for text, label in zip(TEXTS, labels, strict=True)])


def as_text(labels, write=json.dumps):
    return [write(label) if isinstance(label, dict | list) else label for label in labels]


def trained(tmp_path, data, given=None, **fields):
    made = toys.trainer(tmp_path, [Task("t", **fields)], {"t": data}, given=given, head_init="linear_probe")
    made.train()
    return made, next(made.setup.sources[0].scan()).targets["t"]


@pytest.mark.parametrize(
    "data",
    [
        rows(MIXED),
        rows(as_text(MIXED)),
        rows(as_text(MIXED, repr)),
        Dataset.from_dict(
            {"text": TEXTS, "label": [dict(zip("xyz", (p or None for p in row), strict=True)) for row in TARGETS]}
        ),
    ],
)
def test_soft_and_hard_labels_become_distributions(tmp_path, data):
    made, targets = trained(tmp_path, data)
    assert (made.tasks[0].kind, made.tasks[0].labels) == ("classification", ["x", "y", "z"])
    torch.testing.assert_close(targets, torch.tensor(TARGETS))
    assert made.model.record.constants == {"t": 1}

    output = made.predict(data)
    logits = torch.from_numpy(output.predictions["t"])[[0, 1, 3]]
    loss = torch.nn.functional.cross_entropy(logits, targets[[0, 1, 3]])
    assert output.metrics["test_t_loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert output.metrics["test_t_accuracy"] == pytest.approx(
        (logits.argmax(1) == torch.tensor([0, 1, 1])).float().mean()
    )
    assert output.label_ids["t"].tolist() == [0, 1, -100, 1]


def test_a_task_with_hard_labels_is_scored_on_the_likeliest_class(tmp_path):
    made, _ = trained(tmp_path, rows(list("xyzx")))
    soft, hard = (made.evaluate(rows(labels)) for labels in (MIXED, ["x", "y", None, "y"]))
    assert (soft["eval_loss"], soft["eval_score"]) == (hard["eval_loss"], hard["eval_score"])


@pytest.mark.parametrize("write", [list, as_text])
def test_label_sets_keep_each_probability(tmp_path, write):
    data = rows(write([{"x": 0.9, "y": 0.8}, ["y"], None, {"z": 0.2}]))
    made, targets = trained(tmp_path, data)
    torch.testing.assert_close(targets.nan_to_num(-1), torch.tensor([[0.9, 0.8, 0], [0, 1, 0], [-1] * 3, [0, 0, 0.2]]))
    assert made.evaluate(data)["eval_t_f1"] == made.evaluate(rows([["x", "y"], ["y"], None, []]))["eval_t_f1"]


@pytest.mark.parametrize("write", [list, as_text])
def test_each_word_may_have_a_soft_tag(tmp_path, write):
    data = rows(write([["O", {"B-x": 0.75, "O": 0.25}], ["O", None], None, ["O", "B-x"]]))
    made, targets = trained(tmp_path, data)
    assert targets.tolist() == [[0, 1], [0.75, 0.25], [0, 1], [0, 0], [0, 0], [0, 0], [0, 1], [1, 0]]
    hard = rows([["O", "B-x"], ["O", None], None, ["O", "B-x"]])
    assert made.evaluate(data)["eval_t_accuracy"] == made.evaluate(hard)["eval_t_accuracy"]


def test_counts_need_the_kind_and_the_column_named(tmp_path):
    data = rows([{"x": 3, "y": 1}, {"y": 2}, {"x": 1}, {"y": 1}])
    with pytest.raises(UserError, match="name the column as `votes`"):
        resolve_task(Task("t", kind="classification"), data)
    made, targets = trained(tmp_path, data, kind="classification", label="label", class_weights="balanced")
    assert targets[0].tolist() == [0.75, 0.25]
    assert made.tasks[0].class_weights == pytest.approx([2 / 1.75, 2 / 2.25])


def test_soft_labels_train_beside_trusted_rows(tmp_path):
    made, _ = trained(tmp_path, rows(MIXED), {"trusted_dataset": [{"text": "good cat", "label": "z"}]})
    assert made.state.global_step >= 3


@pytest.mark.parametrize(
    ("label", "fields", "message"),
    [
        ({"x": -0.5, "y": 1.5}, {}, "'x' has the probability -0.5"),
        ({"x": 0.5, "y": 0.2}, {}, "add up to 0.7"),
        ({"x": 0.0}, {"kind": "classification"}, "every probability is 0"),
        ({"x": 1.5}, {"kind": "multi_label"}, "'x' has the probability 1.5"),
        ({"x": 0.9, "w": 0.1}, {"labels": ["x", "y"]}, "'w' is not in `labels`"),
        ('{"x": 0.5, "y": 0.5', {}, "cannot be read"),
    ],
)
def test_mistakes_are_named_with_their_row(label, fields, message):
    with pytest.raises(UserError, match=f"row 2 .*{message}"):
        resolve_task(Task("t", **fields), rows(as_text([{"x": 0.5, "y": 0.5}, "y", label, "x"])))
