import gzip
import json
import random
from itertools import islice

import numpy as np
import pandas as pd
import pytest
from datasets import ClassLabel, Dataset, Features, List, Value
from sklearn.utils.class_weight import compute_class_weight

from hf_mtl.checks.scan import LabelScan
from hf_mtl.errors import UserError
from hf_mtl.tasks import (
    BLANK,
    BadCell,
    Task,
    TaskKind,
    describe,
    input_columns,
    label_cells,
    label_column,
    resolve_task,
    scan,
    words,
)


def table(labels, feature=None, column="label"):
    features = feature and Features({"text": Value("string"), column: feature})
    return Dataset.from_dict({"text": [f"this is row {i}" for i in range(len(labels))], column: labels}, features)


def targets(task, dataset):
    units = [len(words(text)) if task.spec.per_word else 1 for text in dataset[task.text]]
    return task.spec.targets(task, label_cells(task, dataset), units)


@pytest.mark.parametrize(
    ("folder", "task", "expected"),
    [
        ("snips", Task("intent"), ("classification", "text", None, "label")),
        ("snips", Task("slots", label="tags"), ("token_classification", "tokens", None, "tags")),
        ("snips", Task("slots", kind="token_classification"), ("token_classification", "tokens", None, "tags")),
        ("stsb", Task("t"), ("regression", "text", "text_pair", "label")),
        ("goemotions", Task("t"), ("multi_label", "text", None, "labels")),
        ("agnews_crowd", Task("t"), ("classification", "text", None, "label")),
        ("banking77", Task("t"), ("classification", "text", None, "label")),
        ("sick", Task("t"), ("classification", "text", "text_pair", "label")),
        ("sick", Task("relatedness"), ("regression", "text", "text_pair", "relatedness")),
        ("ewt", Task("ner"), ("token_classification", "tokens", None, "tags")),
        ("ewt", Task("upos"), ("token_classification", "tokens", None, "upos")),
        ("ewt", Task("genre"), ("classification", "tokens", None, "genre")),
    ],
)
def test_real_data(shared, folder, task, expected):
    with gzip.open(shared / "data" / folder / "train.jsonl.gz") as lines:
        dataset = Dataset.from_list([json.loads(line) for line in islice(lines, 500)])
    resolved = resolve_task(task, dataset)
    assert (resolved.kind, resolved.text, resolved.text_pair, resolved.label) == expected
    assert resolve_task(resolved, dataset) == resolved
    assert LabelScan(resolved, dataset).index.names == list(resolved.labels or ())


def columns(*names):
    prose = [f"some words of row {i}" for i in range(6)]
    return Dataset.from_dict({name.strip("*"): ["a", "b"] * 3 if "*" in name else prose for name in names})


@pytest.mark.parametrize(
    ("task", "names", "expected"),
    [
        (Task("t"), [" Text ", "*LABEL", "id"], (" Text ", None, "LABEL")),
        (Task("t", text="text", label="label"), [" Text ", "*LABEL"], (" Text ", None, "LABEL")),
        (Task("t"), ["hypothesis", "premise", "*label"], ("premise", "hypothesis", "label")),
        (Task("t", text_pair=""), ["hypothesis", "premise", "*label"], ("premise", "", "label")),
        (Task("t"), ["sentence", "question", "*label"], ("question", "sentence", "label")),
        (Task("t"), ["text", "notes", "*label"], ("text", None, "label")),
        (Task("t"), ["*note", "avis", "review_id"], ("avis", None, "note")),
        (Task("mood"), ["text", "*label", "*mood"], ("text", None, "mood")),
        (Task("headline"), ["headline", "*label"], ("headline", None, "label")),
    ],
)
def test_columns(task, names, expected):
    resolved = resolve_task(task, columns(*names))
    assert (resolved.text, resolved.text_pair, resolved.label) == expected


@pytest.mark.parametrize(
    ("task", "names", "message"),
    [
        (Task("t"), ["text", "*one", "*two"], r"\['one', 'two'\]. Set `label`"),
        (Task("t"), ["one", "two", "*label"], r"\['one', 'two'\]. Set `text`"),
        (Task("t"), ["text"], "no label column"),
        (Task("t", label="lable"), ["text", "*label"], "Did you mean 'label'"),
        (Task("t", text="label", label="label"), ["text", "*label"], "both the column"),
    ],
)
def test_unclear_columns_are_refused(task, names, message):
    with pytest.raises(UserError, match=message):
        resolve_task(task, columns(*names))


def test_columns_of_another_table():
    task = resolve_task(Task("t"), columns("text", "text_pair", "*label"))
    assert input_columns(task, ["Text Pair", "TEXT "]) == ["TEXT ", "Text Pair"]
    assert label_column(task, ["x", " Label"]) == " Label"
    assert label_cells(task, columns("text"), 2, 100) == [None] * 4
    assert describe(task) == "t: classification, primary, text + text_pair -> label, 2 labels (a, b)"
    with pytest.raises(UserError, match="text_pair"):
        input_columns(task, ["text"])


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        ([1, 0, None], ["0", "1"], [1, 0, BLANK]),
        ([1.0, 0.0, float("nan")], ["0", "1"], [1, 0, BLANK]),
        (["1.0", "0", " "], ["0", "1"], [1, 0, BLANK]),
        ([True, False, None], ["false", "true"], [1, 0, BLANK]),
        (["TRUE", "FALSE", ""], ["FALSE", "TRUE"], [1, 0, BLANK]),
        (["EU", "NA", "None", "Other", "007", "7"], ["007", "7", "EU", "NA", "None", "Other"], [2, 3, 4, 5, 0, 1]),
        (["very good", "Very  Good", " very good ", "bad"], ["bad", "very good"], [1, 1, 1, 0]),
        (["10", "9", "2"], ["2", "9", "10"], [2, 1, 0]),
        ([-1, 1], ["-1", "1"], [0, 1]),
        ([-2, -1, 0, 1], ["-2", "-1", "0", "1"], [0, 1, 2, 3]),
        ([0, 1, 2, -100], ["0", "1", "2"], [0, 1, 2, BLANK]),
        ([-100, -50, 0, 50], ["-100", "-50", "0", "50"], [0, 1, 2, 3]),
        (["yes", "-1", "no"], ["no", "yes"], [1, BLANK, 0]),
        (["food, drink", "cars"], ["cars", "food, drink"], [1, 0]),
        (list(range(40)) * 2, [str(i) for i in range(40)], list(range(40)) * 2),
    ],
)
def test_classes(cells, labels, classes):
    task = resolve_task(Task("t"), table(cells))
    assert (task.kind, task.labels) == ("classification", labels)
    assert targets(task, table(cells)).tolist() == classes
    assert [cell is None for cell in label_cells(task, table(cells))] == [c == BLANK for c in classes]


@pytest.mark.parametrize(
    ("cells", "labels", "classes"),
    [
        ([-1, 0, 1], [-1, 0, 1], [0, 1, 2]),
        ([-1, 0, 1], [0, 1], [BLANK, 0, 1]),
        ([1, 0, -1], ["pos", "neg"], [1, 0, BLANK]),
        (["A", "a"], ["a", "A"], [1, 0]),
        ([1, 2], [2, 1, 0], [1, 0]),
    ],
)
def test_listed_labels(cells, labels, classes):
    assert targets(resolve_task(Task("t", labels=labels), table(cells)), table(cells)).tolist() == classes


def test_class_label_order_holds_for_other_tables():
    train = table([0, 2, -1], ClassLabel(names=["z", "unused", "a"]))
    task = resolve_task(Task("t"), train)
    assert task.labels == ["z", "unused", "a"]
    assert label_cells(task, train) == ["z", "a", None]
    assert targets(task, table([0, 1], ClassLabel(names=["a", "z"]))).tolist() == [2, 0]
    assert targets(task, table([2, 0])).tolist() == [2, 0]
    assert LabelScan(task, table(["A", None, "new", "NEW"])).counts == {"z": 0, "unused": 0, "a": 1, "new": 2}


def test_pandas_categories():
    frame = pd.DataFrame({"text": ["x y", "y z", "z x"], "label": pd.Categorical(["b", None, "a"])})
    dataset = Dataset.from_pandas(frame)
    assert targets(resolve_task(Task("t"), dataset), dataset).tolist() == [1, BLANK, 0]


def test_numbers_are_not_taken_for_indices_into_an_inferred_order():
    assert targets(resolve_task(Task("t"), table(["pos", "neg"])), table([0, 1])).tolist() == [BLANK, BLANK]


@pytest.mark.parametrize(
    "cells", [[3.5, 2.125, -1.0, None], ["3.5", "2.125", "-1", ""], ["3,5", "2,125", "-1,0", None]]
)
def test_scores(cells):
    task = resolve_task(Task("t"), table(cells))
    assert (task.kind, task.labels) == ("regression", None)
    np.testing.assert_array_equal(targets(task, table(cells))[:, 0], [3.5, 2.125, -1, np.nan])


def test_many_whole_scores_are_regression():
    assert resolve_task(Task("t"), table(list(range(100)) * 2, column="score")).kind == "regression"


@pytest.mark.parametrize(
    ("dataset", "labels"),
    [
        (table([["a", "c"], ["b"], [], None]), "abc"),
        (table([[0, 2], [1], [], None]), "012"),
        (table([[0, 2], [1], [], None]), None),
        (table([[0, 2], [1], [], None], List(ClassLabel(names=["z", "y", "x"]))), "zyx"),
        (table([[1, 0, 1], [0, 1, 0], [0, 0, 0], None]), "012"),
        (table([[1.0, 0.0, 1.0], [0.0, 1.0, 0.0], [0.0, 0.0, 0.0], None]), None),
        (table(["[1, 0, 1]", "[0 1 0]", "[0, 0, 0]", ""]), "012"),
        (table(['["a", "c"]', '["b"]', "[]", None]), "abc"),
        (table(["['a', 'c']", "['b']", "[]", None]), "abc"),
        (table(["['a' 'c']", "['b']", "[]", None]), "abc"),
    ],
)
def test_multi_label_forms(dataset, labels):
    task = resolve_task(Task("t", labels=None if labels else list("pqr"), class_weights="balanced"), dataset)
    assert (task.kind, task.labels, task.class_weights) == ("multi_label", list(labels or "pqr"), [2, 2, 2])
    np.testing.assert_array_equal(targets(task, dataset), [[1, 0, 1], [0, 1, 0], [0, 0, 0], [np.nan] * 3])


def test_joined_labels_are_multi_label():
    task = resolve_task(Task("t"), table(["joy", "anger", "joy, anger", "anger;joy"]))
    assert (task.kind, task.labels) == ("multi_label", ["anger", "joy"])


def test_two_labels_as_vectors_or_indices():
    vectors, indices = table([[0, 1], [1, 0]]), table([[0, 1], [1]])
    assert targets(resolve_task(Task("t"), vectors), vectors)[0].tolist() == [0, 1]
    assert targets(resolve_task(Task("t"), indices), indices)[0].tolist() == [1, 1]


@pytest.mark.parametrize("write", [list, json.dumps, str, " ".join])
@pytest.mark.parametrize(("outside", "inside"), [("O", "B-x"), ("VERB", "NOUN")])
def test_tag_forms(write, outside, inside):
    sentences = [["it's", "Ann"], ["go", "to", "Rome"], ["blank"]]
    tags = [write([outside, inside]), write([outside, outside, inside]), None]
    dataset = Dataset.from_dict({"text": [write(sentence) for sentence in sentences], "tags": tags})
    task = resolve_task(Task("t"), dataset)
    assert (task.kind, task.labels) == ("token_classification", [inside, outside])
    assert targets(task, dataset).tolist() == [1, 0, 1, 1, 0, BLANK]


def test_words():
    assert words(["a", "", "\u200b", None]) == ["a", "", "\u200b", ""]
    assert words("[ 1 ]") == ["[", "1", "]"]
    assert words("[sic] so") == ["[sic]", "so"]
    assert words(None) == []


def test_unequal_words_and_tags_name_the_row():
    dataset = Dataset.from_dict({"tokens": [["a"], ["b", "c", "d"]], "tags": [["O"], ["O", "B-x"]]})
    with pytest.raises(BadCell, match="3 words but 2 tags") as caught:
        targets(resolve_task(Task("t"), dataset), dataset)
    assert caught.value.index == 1


def test_tokenised_data_keeps_its_class_numbers():
    inputs = {"input_ids": [[1, 5, 6, 2], [1, 7, 2]], "attention_mask": [[1] * 4, [1] * 3]}
    dataset = Dataset.from_dict({**inputs, "labels": [[-100, 0, 3, -100], [-100, 1, -100]]}).with_format("torch")
    task = resolve_task(Task("t"), dataset)
    assert (task.kind, task.text, task.labels) == ("token_classification", "input_ids", list("0123"))
    assert task.spec.targets(task, label_cells(task, dataset), [4, 3]).tolist() == [-100, 0, 3, -100, -100, 1, -100]
    assert resolve_task(Task("t"), Dataset.from_dict({**inputs, "y": [0, 1]})).kind == "classification"


@pytest.mark.parametrize(
    ("settings", "cells", "message"),
    [
        ({}, [], "no rows"),
        ({}, [None, " "], "no training row has a label"),
        ({}, [-100, -100], "no training row has a label"),
        ({}, ["a", "A"], "only one class"),
        ({}, [0.5, 0.5], "only one value"),
        ({}, list(range(50)), "id or free text"),
        ({}, [f"a remark on case number {i}" for i in range(50)], "id or free text"),
        ({}, list(range(1900, 2000)) * 2, "Set `kind`"),
        ({}, [-1, 0, 1], r"labels: \[-1, 0, 1\]"),
        ({"labels": ["neg", "neutral", "pos"]}, [-1, 0, 1], "not in `labels`"),
        ({"labels": ["a", "b"]}, ["a", "b", "c"], "row 2 .*'c'"),
        ({}, ["3.5", "2.5", "n/a"], "row 2 .* not a number"),
        ({}, ["3.5", "?", "2.5", "n/a", "1.5"], "rows 1, 3 .* not a number"),
        ({}, [1.5, float("inf"), 2.5], "row 1 .* not a number"),
        ({}, ["950", "1,250", "2,500"], "row 1 .* thousands"),
        ({"kind": "regression"}, ["950", "1,000", "2,000"], "row 1 .* thousands"),
        ({}, ["3,5", "1.250"], "row 1 .* thousands"),
        ({}, [[0.2, 0.8], [0.5, 0.5]], "lists of scores"),
        ({}, ["[0.2, 0.8]", "[0.5, 0.5]"], "lists of scores"),
        ({}, [[0, 1, 0], [1, 1]], "row 1 .* 3 zeros and ones"),
        ({}, [{"a": 1}, {"a": 2}], "nested"),
        ({"kind": "classification"}, [["a"], ["b"]], "holds lists"),
        ({"class_weights": [1]}, ["a", "b"], "1 entries for 2 labels"),
        ({"class_weights": {"c": 2}}, ["a", "b"], "'c'"),
        ({"class_weights": "balanced"}, [0.5, 1.5], "regression takes no"),
    ],
)
def test_mistakes_are_refused(settings, cells, message):
    with pytest.raises(UserError, match=message):
        resolve_task(Task("t", **settings), table(cells))


def test_class_weights_by_label():
    assert resolve_task(Task("t", class_weights={1: 3}), table(["0", "1"])).class_weights == [1, 3]


@pytest.mark.parametrize("seed", range(5))
def test_selected_rows_in_many_batches_match_a_plain_count(seed, monkeypatch):
    monkeypatch.setattr(scan, "BATCH_ROWS", 7)
    rng = random.Random(seed)
    cells = rng.choices(["a", "A ", "b", "c", None], [8, 1, 4, 2, 3], k=200)
    dataset = table([*cells, "left out"]).select(rng.sample(range(200), 150))
    clean = [cell.strip().lower() for cell in dataset["label"] if cell]
    task = resolve_task(Task("t", class_weights="balanced"), dataset)
    assert task.labels == ["a", "b", "c"]
    assert task.class_weights == pytest.approx(compute_class_weight("balanced", classes=np.unique(clean), y=clean))
    assert [task.labels[i] for i in targets(task, dataset) if i != BLANK] == clean


def test_custom_kind_gets_its_columns():
    class Spans(TaskKind):
        name = "spans"

    task = resolve_task(Task("t", kind=Spans()), table([{"start": 1}, {"start": 2}]))
    assert (task.text, task.label, task.labels) == ("text", "label", None)


def test_numbers_as_spreadsheets_write_them():
    cells = ["1,250.5", "1.250,5", "1\u202f250,5", "1'250.5", "−2.5", "３．５"]
    dataset = table(cells)
    assert targets(resolve_task(Task("t"), dataset), dataset).ravel().tolist() == [1250.5] * 4 + [-2.5, 3.5]
    with pytest.raises(UserError, match="thousands"):
        resolve_task(Task("t"), table(["1,250.5", "2,500"]))


def test_labels_in_exponent_form_or_full_width():
    assert resolve_task(Task("t"), table(["0", "0e+00", "０", "1.000000e+00"])).labels == ["0", "1"]
    assert resolve_task(Task("t"), table(["1e3", "1000", "pos", "ｐｏｓ"])).labels == ["1000", "1e3", "pos"]
