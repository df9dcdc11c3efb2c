import pytest
import torch

from hf_mtl import Task
from hf_mtl.errors import UserError

from .. import toys

WEIGHTS = [2, 0, 1, 3, 1, 1, 0, 1, 2, 1, 1, 1]
ROWS = toys.sentences(12).add_column("w", WEIGHTS)
FIELDS = {
    "classes": {"text": "text", "label": "mood", "labels": toys.MOODS, "class_weights": [1, 2, 3]},
    "tags": {"text": "tokens", "label": "tags"},
    "label sets": {"text": "text", "label": "animals", "labels": toys.ANIMALS},
    "numbers": {"text": "text", "label": "size"},
    "generation": {"kind": "causal_lm", "text": "other", "label": "text"},
}


def step(folder, rows, fields, **settings):
    family = "llama" if fields.get("kind") else "bert"
    made, seen = toys.observe_one_step(
        folder, [Task("t", **fields)], {"t": rows}, model=toys.backbone(family), **settings
    )
    return made, torch.cat([gradient.flatten() for gradient in seen.updates[0].values()])


@pytest.mark.parametrize("kind", FIELDS)
def test_a_weight_counts_as_that_many_copies_of_the_row(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("hf_mtl.training.task_setup.start_at_prior", lambda *_: None)
    copies = ROWS.select([row for row, weight in enumerate(WEIGHTS) for _ in range(weight)])
    _, expected = step(tmp_path / "a", copies, FIELDS[kind])
    halves = {"per_device_train_batch_size": 5, "gradient_accumulation_steps": 2}  # of the ten that weigh anything
    _, found = step(tmp_path / "b", ROWS, FIELDS[kind] | {"row_weight": "w"}, **halves)
    assert toys.relative_error(found, expected) < 1e-4


def test_trusted_and_unlabelled_rows_weigh_one(tmp_path):
    given = {"trusted_dataset": toys.sentences(3, 5), "unlabeled_dataset": toys.sentences(2, 6)}
    made = toys.trainer(tmp_path, [Task("t", **FIELDS["classes"], row_weight="w")], {"t": ROWS}, given=given)
    rows = made.setup.noisy_tasks[0].rows.take(torch.tensor([15, 3, 12, 0]).numpy())
    assert dict(zip(rows.index.tolist(), rows.weights["t"].tolist(), strict=True)) == {0: 2, 3: 3, 12: 1, 15: 1}
    made.train()


def test_the_linear_probe_follows_the_weights(tmp_path):
    rows = [{"text": "good cat", "label": label, "w": weight} for label, weight in (("a", 9), ("b", 1), ("b", 1))]
    made = toys.trainer(
        tmp_path, [Task("t", row_weight="w")], {"t": rows * 4}, head_init="linear_probe", learning_rate=0.0
    )
    made.train()
    assert made.predict(rows).predictions["t"].argmax(1).tolist() == [0, 0, 0]


def test_an_item_weighs_the_mean_of_its_answers(tmp_path):
    rows = [
        {"text": text, "who": who, "label": text, "w": w} for text, who, w in (("a", 1, 1), ("b", 1, 5), ("a", 2, 2))
    ]
    made = toys.trainer(tmp_path, [Task("t", annotator="who", row_weight="w")], {"t": rows})
    assert next(made.setup.sources[0].scan()).weights["t"].tolist() == [1.5, 5]


@pytest.mark.parametrize("weight", ["-1", "", "nan", "inf", "high", "1e30"])
def test_a_weight_must_be_a_number_that_is_not_negative(tmp_path, weight):
    rows = [{"text": "a", "label": "x", "w": "0,5"}, {"text": "b", "label": "y", "w": weight}]
    with pytest.raises(UserError, match=r"column 'w', row 1 .*: the weight is"):
        toys.trainer(tmp_path, [Task("t", row_weight="w")], {"t": rows})


def test_other_weights_are_other_data(tmp_path):
    tasks, other = [Task("t", **FIELDS["classes"], row_weight="w")], toys.sentences(12).add_column("w", WEIGHTS[::-1])
    first, second = (toys.trainer(tmp_path, tasks, {"t": rows}).setup.identity() for rows in (ROWS, other))
    assert [change[:20] for change in second.changes(first.values)] == ["the data of task 't'"]
