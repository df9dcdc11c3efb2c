import random
from collections import Counter

import numpy as np
import pytest
from datasets import Dataset

from hf_mtl import Task
from hf_mtl.data.reading import read_table
from hf_mtl.data.row_numbers import rows_in
from hf_mtl.recipe import Recipe
from hf_mtl.recipe.holdout import hold_out
from hf_mtl.recipe.running import prepare
from hf_mtl.tasks import resolve_task
from tests import toys


def split(labels, share=0.2, seed=0, texts=None, **settings):
    texts = texts or [f"row {row}" for row in range(len(labels))]
    data = Dataset.from_dict({"text": texts, "label": labels, "id": list(range(len(labels)))})
    train, held = hold_out([resolve_task(Task("t", **settings), data)], {"t": data}, ["t"], share, seed)
    return train["t"], held.get("t")


def test_each_class_gives_its_share_and_tiny_ones_stay():
    rng = random.Random(0)
    for seed in range(20):
        sizes = {"a": 40, None: 9} | {name: rng.choice([1, 2, 4, 5, 7, 23, 60]) for name in "bcdef"}
        labels = rng.sample(list(sizes), sum(sizes.values()), counts=sizes.values())
        train, held = split(labels, seed=seed)
        assert sorted([*train["id"], *held["id"]]) == list(range(len(labels)))
        counts = Counter(held["label"])
        for name, size in sizes.items():
            assert counts[name] == 0 if name is None or size < 5 else abs(counts[name] - 0.2 * size) < 1


def test_the_seed_decides_and_rows_keep_their_numbers():
    first, again, other = (split(list("ab") * 30, seed=seed)[1] for seed in (1, 1, 2))
    assert list(first["id"]) == list(again["id"]) != list(other["id"])
    assert rows_in(first, [3]) == f"row {first[3]['id']} (counting from 0)"


def test_every_tag_and_label_stays_in_training():
    rng = random.Random(0)
    for seed in range(10):
        labels = [list({int(rng.expovariate(0.2)) + 2 for _ in range(3)}) for _ in range(60)]
        train, held = split(labels, 0.5, seed, kind="multi_label")
        assert {label for row in held["label"] for label in row} <= {label for row in train["label"] for label in row}


def test_scores_are_drawn_from_their_whole_range():
    _, held = split([row + 0.5 for row in range(100)], share=0.1)
    assert (np.array(held["label"]) // 10).tolist() == list(range(10))


def test_repeated_texts_stay_in_training_where_others_can_go():
    train, held = split(list("ab") * 20, texts=["same"] * 20 + [str(row) for row in range(20)])
    assert len(held) == 8
    assert set(held["text"]).isdisjoint(train["text"])


def test_too_few_rows_are_left_whole_and_many_are_capped(monkeypatch):
    train, held = split(list("abab"))
    assert (len(train), held) == (4, None)
    monkeypatch.setattr("hf_mtl.recipe.holdout.DEFAULT_MOST_ROWS", 6)
    assert [len(split(list("ab") * rows, share=None)[1]) for rows in (20, 200)] == [4, 6]


def test_tasks_that_share_a_dataset_still_do():
    data = toys.sentences(90)
    tasks = [resolve_task(task, data) for task in toys.four_tasks()]
    train, held = hold_out(tasks, {task.name: data for task in tasks}, ["mood", "size"], 0.1, 0)
    assert (len(set(map(id, train.values()))), list(held)) == (1, ["mood", "size"])
    assert held["mood"] is held["size"]
    assert Counter(held["mood"]["mood"]) == dict.fromkeys(toys.MOODS, 3)


@pytest.mark.parametrize("source", ["a.parquet", "saved"])
def test_the_two_parts_keep_their_class_names_and_are_told_apart(tmp_path, source):
    data = toys.sentences(60).class_encode_column("mood")
    data.to_parquet(tmp_path / "a.parquet")
    data.save_to_disk(tmp_path / "saved")
    data = read_table(tmp_path / source)
    train, held = (
        part["mood"] for part in hold_out([resolve_task(Task("mood"), data)], {"mood": data}, ["mood"], 0.1, 0)
    )
    assert (len(train), len(held), held.features) == (54, 6, data.features)
    assert len({part._fingerprint for part in (data, train, held)}) == 3


@pytest.mark.parametrize("checked", [30, 60])
def test_rows_that_repeat_trusted_ones_stay_in_training(checked):
    rows = Dataset.from_dict({"text": [f"row {row}" for row in range(60)], "label": ["a", "b"] * 30})
    _, held = hold_out([resolve_task(Task("t"), rows)], {"t": rows}, ["t"], 0.2, 0, {"t": rows.take(checked)})
    numbers = [int(text.split()[1]) for table in held.values() for text in table["text"]]
    assert len(numbers) == (12 if checked == 30 else 0) and all(number >= checked for number in numbers)


def test_a_task_with_votes_loses_the_same_rows_as_the_others_of_its_file(tmp_path):
    lines = [f"row {n},{'ab'[n % 2]},{'xyz'[n % 3]},{'xyz'[n % 3]}" for n in range(90)]
    (tmp_path / "a.csv").write_text("\n".join(["text,label,ann,bob", *lines]))
    (tmp_path / "r.yaml").write_text("tasks: [{name: a, train: a.csv}, {name: b, train: a.csv, votes: [ann, bob]}]")
    held = prepare(Recipe.load(tmp_path / "r.yaml").override(use_cpu=True)).data["validation"]
    assert list(held["a"]["text"]) == list(held["b"]["text"])
    assert (set(held["a"]["label"]), set(held["b"]["label"])) == (set("ab"), set("xyz"))


def test_a_task_that_reads_answers_one_by_one_loses_whole_items(tmp_path):
    lines = [f"row {n},{who},{'ab'[n % 2]},{'xyz'[n % 3]}" for who in "pqr" for n in range(60)]
    (tmp_path / "a.csv").write_text("\n".join(["text,who,a,b", *lines]))
    (tmp_path / "r.yaml").write_text("tasks: [{name: a, train: a.csv}, {name: b, train: a.csv, annotator: who}]")
    prepared = prepare(Recipe.load(tmp_path / "r.yaml").override(use_cpu=True))
    train, held = prepared.data["train"], prepared.data["validation"]
    assert list(held["a"]["text"]) == list(held["b"]["text"]) * 3
    assert (len(held["b"]), len(train["a"]), len(train["b"])) == (6, 162, 54)
    assert not prepared.problems


def test_held_out_texts_leave_the_unlabelled_data(tmp_path):
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *(f"row {n},{'ab'[n % 2]}" for n in range(60))]))
    (tmp_path / "all.txt").write_text("\n".join(f"Row {n}" for n in range(100)))
    (tmp_path / "r.yaml").write_text("tasks: [{name: a, train: a.csv, unlabeled: all.txt}]")
    prepared = prepare(Recipe.load(tmp_path / "r.yaml").override(use_cpu=True))
    held, rest = (prepared.data[split]["a"]["text"] for split in ("validation", "unlabeled"))
    assert (len(held), len(rest), len({text.lower() for text in (*held, *rest)})) == (6, 94, 100)
    assert not prepared.problems
