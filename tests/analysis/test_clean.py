"""`clean` and `audit --review`. Where only the writing is at issue, trusted rows decide what changes."""

import csv
import json

import pytest
from datasets import ClassLabel, Dataset

import hf_mtl
from hf_mtl import Task, UserError
from hf_mtl.cli import main
from tests import toys
from tests.analysis.test_audit import TASKS, WRONG, spoilt

TEXTS = ["good cat", "bad dog", "fine horse", "the cat", "a dog", "big horse"]


def run(function, tmp_path, rows, task=None, steps=2, **given):
    args = toys.arguments(tmp_path / "run", max_steps=steps, learning_rate=5e-3, per_device_train_batch_size=24)
    model = toys.backbone(initializer_range=0.05)
    return function(rows, model, task=task, args=args, processing_class=toys.tokenizer(), **given)


def table(labels, texts=TEXTS):
    return [{"text": text, "label": label} for text, label in zip(texts, labels, strict=False)]


@pytest.mark.parametrize("name", ["mood", "tags"])
def test_planted_mistakes_are_at_least_halved(tmp_path, name):
    truth, rows = spoilt(name)
    found = run(hf_mtl.clean, tmp_path, rows, TASKS[name], steps=160)
    assert found.rows.column_names == [*rows.column_names, "original_label", "confidence"]
    assert list(found.rows["original_label"]) == list(rows[name])
    assert sum(new != true for new, true in zip(found.rows[name], truth[name], strict=True)) <= len(WRONG) // 2
    assert found.changed == [row for row, one in enumerate(found.rows) if one[name] != one["original_label"]]
    assert all(0 <= confidence <= 1 for confidence in found.rows["confidence"])


@pytest.mark.parametrize(
    ("labels", "fields", "checked", "expected"),
    [
        ([0, 1] * 3, {}, "1", 1),
        ([False, True] * 3, {}, 1, True),
        (["007", "08"] * 3, {}, "08", "08"),
        ([0, 1] * 3, {"labels": ["a", "b", "c"]}, "c", 2),
        (["a|b", "a", "b"] * 2, {}, ["b"], "b"),
        (["a", "a|b", "b"] * 2, {}, ["b", "a"], "a|b"),
        (['["a", "b"]', "[]", '["b"]'] * 2, {}, [], "[]"),
        ([[1, 0], [0, 1], [1, 1]] * 2, {"labels": ["a", "b"]}, ["b"], [0, 1]),
        (["O B-x", "O O"] * 3, {}, ["B-x", "O"], "B-x O"),
        ([["O", "B-x"], ["O", "O"]] * 3, {}, "B-x B-x", ["B-x", "B-x"]),
        (["0.5", "1.5"] * 3, {}, 0.123456789, "0.123456789"),
        ([{"a": 0.7, "b": 0.3}, "b"] * 3, {}, "b", "b"),
    ],
)
def test_a_trusted_label_wins_and_is_written_like_the_others(tmp_path, labels, fields, checked, expected):
    found = run(hf_mtl.clean, tmp_path, table(labels), Task("t", **fields), trusted=table([checked], ["Good  cat"]))
    first = found.rows[0]
    assert (first["label"], type(first["label"]), first["confidence"]) == (expected, type(expected), 1)
    assert list(found.rows["original_label"]) == labels
    assert found.changed[0] == 0


def test_class_labels_are_written_as_names(tmp_path):
    rows = Dataset.from_list(table([0, 1] * 3)).cast_column("label", ClassLabel(names=["x", "y"]))
    assert list(run(hf_mtl.clean, tmp_path, rows, trusted=table("yxyxyx")).rows["label"]) == list("yxyxyx")


def test_every_answer_gets_its_items_label(tmp_path):
    rows = [
        {"text": text, "who": who, "label": "xy"[(n + who) % 3 > 0]} for who in range(3) for n, text in enumerate(TEXTS)
    ]
    task, trusted = Task("t", annotator="who"), table("x")
    found = run(hf_mtl.clean, tmp_path, rows, task, trusted=trusted).rows
    assert list(found["label"]) == list(found["label"])[:6] * 3
    assert (found[6]["label"], found[6]["original_label"]) == ("x", "y")
    ranked = run(hf_mtl.audit, tmp_path, rows[::-1], task).rows.sort("row")
    assert (list(ranked["row"]), set(ranked["label"])) == (list(range(6)), {"y"})
    assert json.loads(ranked[0]["label_by_who"]) == {"0": "y", "1": "x", "2": "y"}


def test_an_audit_of_votes_shows_the_label_that_it_judged(tmp_path):
    rows = [row | {"a": "xy"[n % 2]} for n, row in enumerate(table(["y", *[None] * 5]))]
    ranked = run(hf_mtl.audit, tmp_path, rows, Task("t", votes=["a"])).rows.sort("row")
    assert (list(ranked["label"]), list(ranked["label_in_file"])) == (list("xyxyxy"), ["y", *[None] * 5])


def test_what_cannot_be_cleaned_is_refused(tmp_path):
    with pytest.raises(UserError, match="already has a column 'confidence'"):
        run(hf_mtl.clean, tmp_path, [row | {"confidence": 1} for row in table("xy")])
    with pytest.raises(UserError, match="'causal_lm' cannot be cleaned"):
        run(hf_mtl.clean, tmp_path, table(TEXTS), Task("t", kind="causal_lm", text="text", label="label"))


def test_rounds_of_review_never_repeat_a_row_and_end_in_a_clean_file(tmp_path, monkeypatch, tiny_bert):
    monkeypatch.chdir(tmp_path)
    lines = [("id", "text", "votes"), *((f"00{n}", t, json.dumps({"a": "xy"[n % 2]})) for n, t in enumerate(TEXTS * 2))]
    lines += [("", "", ""), ("1e5", "old cat", "{}")]
    with open("data.csv", "w", newline="") as file:
        csv.writer(file).writerows(lines)

    def command(*words):
        assert main([*words, "--votes", "votes", "--model_name_or_path", str(tiny_bert), "--max_steps", "2"]) == 0
        with open(words[words.index("--output") + 1], newline="") as file:
            return list(csv.DictReader(file))

    first = command("audit", "data.csv", "--review", "3", "--output", "a.csv")
    second = command("audit", "data.csv", "--review", "3", "--trusted", "a.csv", "--output", "b.csv")
    assert list(first[0]) == ["row", "id", "text", "votes", "label", "suggested_label", "suspicion"]
    assert sorted(row["text"] for row in first + second) == sorted(TEXTS)
    (tmp_path / "c.csv").write_text("text,label\ngood cat,y\n")
    trusted = [word for name in "abc" for word in ("--trusted", f"{name}.csv")]
    cleaned = command("clean", "data.csv", *trusted, "--output", "clean.csv")
    assert [(row["id"], row["text"], row["votes"]) for row in cleaned] == lines[1:]
    assert [row["label"] for row in cleaned[:-1]] == [*"yyxyxy" * 2, ""]
    assert (cleaned[-1]["label"] in "xy", cleaned[-1]["original_label"]) == (True, "")
    for output in ("clean.csv", "c.csv"):
        assert main(["clean", "data.csv", *trusted, "--output", output, *["--overwrite"] * (output == "c.csv")]) == 2
