"""Planted wrong labels must come first, and the output must go back in as trusted rows."""

import csv
import functools
import json

import numpy as np
import pytest
from datasets import ClassLabel, Dataset

import hf_mtl
from hf_mtl import Task, UserError
from hf_mtl.cli import main
from hf_mtl.data.writing import write_table
from tests import toys

TASKS = {task.name: task for task in toys.four_tasks()} | {"size": Task("size", text="text", label="size")}
WRONG = list(range(0, 300, 30))
SPOIL = {
    "mood": lambda cell: "bad",  # these rows are all "good"
    "tags": lambda cell: ["O" if cell[0] != "O" else "B-animal", *cell[1:]],
    "animals": lambda cell: sorted({*cell} ^ {"cat"}),
    "size": lambda cell: cell + 4,
}


@functools.cache
def spoilt(name):
    short = [row for row in toys.sentences(1800).to_list() if len(row["tokens"]) < 5 and "zebra" not in row["text"]]
    by_mood = [[row for row in short if row["mood"] == mood] for mood in toys.MOODS]
    clean = Dataset.from_list([by_mood[number % 3][number // 3] for number in range(300)])
    return clean, Dataset.from_list(
        [{**r, name: SPOIL[name](r[name])} if i in WRONG else r for i, r in enumerate(clean)]
    )


def in_order(rows):
    return rows.select(np.argsort(rows["row"][:]))


def audit(tmp_path, rows, name, steps=160, **given):
    args = toys.arguments(tmp_path / "run", max_steps=steps, learning_rate=5e-3, per_device_train_batch_size=24)
    model = toys.backbone(initializer_range=0.05)
    return hf_mtl.audit(rows, model, task=TASKS[name], args=args, processing_class=toys.tokenizer(), **given)


@pytest.mark.parametrize("name", TASKS)
def test_planted_mistakes_come_first(tmp_path, name):
    clean, rows = spoilt(name)
    found = audit(tmp_path, rows, name, steps=80 if name == "size" else 160)  # later it fits the outliers
    assert found.rows.column_names == ["row", *rows.column_names, "suggested_label", "suspicion"]
    assert in_order(found.rows).select_columns(rows.column_names).to_list() == rows.to_list()
    assert np.all(np.diff(found.rows["suspicion"][:]) <= 0)
    caught = [row for row in found.rows.select(range(12)) if row["row"] in WRONG]
    assert len(caught) >= 8
    truths = [clean[row["row"]][name] for row in caught]
    truths = [pytest.approx(truth, abs=1) for truth in truths] if name == "size" else truths
    assert sum(row["suggested_label"] == truth for row, truth in zip(caught, truths, strict=True)) >= 6
    planted = len(WRONG) / (sum(map(len, rows["tags"])) if name == "tags" else len(rows))
    assert planted / 3 < found.noise_rate < 3 * planted
    assert not (tmp_path / "run").exists()
    if name == "mood":
        assert found.confusions[0] == {"given": "bad", "suggested": "good", "count": pytest.approx(10, abs=3)}


@pytest.mark.parametrize("name", TASKS)
def test_a_trusted_label_settles_its_row(tmp_path, name):
    clean, rows = spoilt(name)
    found = audit(tmp_path, rows, name, steps=2, trusted=clean.select([0, 1])).rows
    found = in_order(found)
    assert [found[row]["suspicion"] for row in (0, 1)] == pytest.approx([1, 0], abs=1e-4)
    assert found[0]["suggested_label"] == (pytest.approx(clean[0][name]) if name == "size" else clean[0][name])


def test_unlabelled_rows_come_last_and_class_indices_become_names(tmp_path):
    rows = Dataset.from_dict({"text": ["good cat", "bad dog", "a cat", "good dog"], "mood": [0, 1, -1, 0]})
    found = audit(tmp_path, rows.cast_column("mood", ClassLabel(names=["good", "bad"])), "mood", steps=2).rows
    assert found[-1] == {"row": 2, "text": "a cat", "mood": None, "suggested_label": None, "suspicion": None}
    assert in_order(found)["mood"][:2] == ["good", "bad"]


def test_a_column_that_the_audit_adds_is_not_overwritten(tmp_path):
    with pytest.raises(UserError, match="already has a column 'suspicion'"):
        audit(tmp_path, toys.sentences().rename_column("size", "suspicion"), "mood")


@pytest.mark.parametrize("name", TASKS)
def test_the_edited_output_goes_back_in_as_trusted_rows(tmp_path, tiny_bert, capsys, name):
    data, output, checked = (tmp_path / f"{stem}.csv" for stem in ("data", "suspects", "checked"))
    rows = toys.sentences(24).add_column("note", ["=1+1"] * 24)
    write_table(data, [rows[:]], inputs=[])
    flags = ["--model_name_or_path", tiny_bert, "--text", TASKS[name].text, "--label", name, "--max_steps", "2"]
    command = ["audit", str(data), "--output", str(output), *flags]
    assert main(command) == 0
    with output.open(newline="") as file:
        suspects = list(csv.DictReader(file))
    assert sorted(int(row["row"]) for row in suspects) == list(range(24))
    assert {row["note"] for row in suspects} == {"'=1+1"}
    assert json.loads((tmp_path / "suspects.csv.summary.json").read_text())["rows"] == 24

    with checked.open("w", newline="") as file:
        writer = csv.DictWriter(file, suspects[0])
        writer.writeheader()
        writer.writerows({**row, name: row["suggested_label"]} for row in suspects[:6])
    assert main(["train", str(data), "--trusted", str(checked), "--output_dir", str(tmp_path / "run"), *flags]) == 0
    assert main([*command, "--trusted", str(checked)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command, "--trusted", str(checked), "--overwrite"]) == 0
    assert json.loads((tmp_path / "suspects.csv.summary.json").read_text())["trusted_rows"] == 6
