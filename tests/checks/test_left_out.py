"""What a task does not read, and what it has seen through another, is reported with its number."""

import pytest

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, Task
from hf_mtl.checks import check_data
from hf_mtl.data.reading import as_dataset
from hf_mtl.recipe import Recipe
from hf_mtl.recipe.running import prepare
from hf_mtl.tasks import resolve_task


def table(*names, rows=range(8), **columns):
    prose = [{name: f"the {name} of row {n}" for name in names} for n in rows]
    columns = {"label": "xy" * len(prose), **columns}
    return as_dataset([row | {name: cells[n] for name, cells in columns.items()} for n, row in enumerate(prose)])


def messages(data, task=None):
    task = resolve_task(task or Task("t"), data)
    return [problem.message for problem in check_data([task], {"t": data})]


@pytest.mark.parametrize(
    "pair", [("question", "answer"), ("query", "text"), ("text", "text2"), ("Sentence", "Sentence 2")]
)
def test_usual_pairs_are_read_in_order(pair):
    data = table(*reversed(pair))
    task = resolve_task(Task("t"), data)
    assert ((task.text, task.text_pair), messages(data)) == (pair, [])


def test_columns_that_only_look_like_a_pair():
    assert resolve_task(Task("t"), table("text", query=["NO_QUERY"] * 8)).text_pair is None
    assert resolve_task(Task("t"), table("question", "answer").rename_column("label", "topic")).text_pair is None
    assert resolve_task(Task("t"), table("question").rename_column("label", "answer")).label == "answer"


@pytest.mark.parametrize(
    "cells",
    [
        [f"another remark, number {n}" for n in range(7)],
        [f"这个水壶第{n}天就漏水" for n in range(7)],
        ["how long does delivery take"] * 4 + ["where is my last invoice"] * 3,
    ],
)
def test_prose_that_is_not_read(cells):
    data = table("text", notes=[*cells, None])
    (message,) = messages(data)
    assert "column 'notes' (7 rows) holds prose that is not read" in message
    assert messages(data, Task("t", text_pair="")) == messages(data, Task("t", text_pair="notes"))[1:] == []


def test_ids_dates_lists_and_copies_are_no_unread_prose():
    others = {"id": "abcdefgh", "date": [f"2024-01-0{n} 10:00" for n in range(8)], "source": ["web form"] * 8}
    others |= {"raw": [f"The text, of row {n}." for n in range(8)], "seen": [f"['a b', 'c {n}']" for n in range(8)]}
    assert messages(table("text", **others)) == []


def test_blank_tags_are_counted():
    data = as_dataset([{"tokens": [word, "b", "c"], "tags": ["O", "B-x", tag]} for word, tag in (("a", None), "bO")])
    assert ["blank labels within 1 row" in message for message in messages(data)] == [True]


def test_the_trainer_reports_them(tiny_bert, tmp_path, caplog):
    data = table("text", "notes", label=["x", "y", None, "-1", "x", "y", " ", "x"])
    held = table("text", rows=range(8, 12), label="xzzy")
    MultiTaskTrainer(tiny_bert, MultiTaskConfig(tmp_path, use_cpu=True), train_dataset=data, eval_dataset=held)
    for said in ("leaving out 3 rows of the train data", "'notes' (8 rows)", "counts as a miss in 2 rows"):
        assert said in caplog.text


@pytest.mark.parametrize(("weight", "expected"), [(1, [("test", (0, 1, 2))]), (0, [])])
def test_texts_that_another_task_trains_on(weight, expected):
    train = {"queue": table("text"), "mood": table("text", rows=range(20, 28))}
    tasks = [resolve_task(task, train[task.name]) for task in (Task("queue", weight=weight), Task("mood"))]
    found = check_data(tasks, train, test={"mood": table("text", rows=range(5, 13))})
    assert [(problem.split, problem.rows) for problem in found] == expected
    assert all("3 of 8 test texts overlap with the training data of 'queue'" in p.message for p in found)


def test_the_hold_out_changes_no_count(tiny_bert, tmp_path):
    files = {"queue": table("text", "notes", rows=range(40)), "mood": table("text", rows=range(50, 90))}
    for name, data in (files | {"test": table("text", rows=range(50))}).items():
        data.to_json(tmp_path / f"{name}.jsonl")
    tasks = "[{name: queue, train: queue.jsonl}, {name: mood, train: mood.jsonl, test: test.jsonl}]"
    (tmp_path / "r.yaml").write_text(f"model_name_or_path: {tiny_bert}\noutput_dir: {tmp_path}/out\ntasks: {tasks}")
    unread, overlap = prepare(Recipe.load(tmp_path / "r.yaml")).problems
    assert "(40 rows)" in unread.message and "40 of 50 test texts" in overlap.message
