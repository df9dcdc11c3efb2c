import random

import numpy as np
import pytest
from datasets import Dataset

from hf_mtl import Task, UserError
from hf_mtl.checks import check_data, enforce
from hf_mtl.data.row_numbers import select_rows
from hf_mtl.tasks import resolve_task


def table(texts, labels):
    return Dataset.from_dict({"text": list(texts), "label": list(labels)})


def problems(train, task=None, **others):
    task = resolve_task(task or Task("t"), train)
    return check_data([task], {"t": train}, **{split: {"t": data} for split, data in others.items()})


def test_clean_data_has_no_problem():
    assert problems(table("abcd", "xyxy"), validation=table("ef", "xy"), trusted=table("ab", "yx")) == []


def test_trusted_rows_in_the_test_data_are_reported():
    (found,) = problems(
        table("abcd", "xyxy"), test=table(["e", "Good  film"], "xy"), trusted=table(["a", "good film"], "xx")
    )
    assert (found.split, found.rows, found.is_error) == ("trusted", (1,), False)
    assert "1 of 2 trusted rows overlap with the test data" in found.message


def test_overlap_and_conflicts_agree_with_comparing_every_two_rows():
    rng = random.Random(0)
    for _ in range(25):
        train, test = ([(str(rng.randrange(25)), rng.choice(["x", "X ", "y", None])) for _ in range(20)] for _ in "ab")
        found = problems(table(*zip(*train, strict=True)), test=table(*zip(*test, strict=True)))
        rows = {
            key: sorted(row for p in found if key in p.message for row in p.rows) for key in ("conflict", "overlap")
        }
        known = [(text, label.lower().strip()) for text, label in train if label]
        assert rows["overlap"] == [row for row, (text, label) in enumerate(test) if label and text in dict(known)]
        assert rows["conflict"] == [
            row for row, (text, label) in enumerate(train) if label and {(text, "x"), (text, "y")} <= set(known)
        ]


def test_pairs_are_duplicates_only_if_both_texts_are():
    train = Dataset.from_dict({"text": list("aaa"), "text_pair": list("bcb"), "label": ["1.5", "2", "2.5"]})
    assert [problem.rows for problem in problems(train)] == [(0, 2)]


def test_every_unreadable_label_is_found():
    bad = [3, 2047, 2048, *range(3000, 3012)]
    tags = [["O"] if row in bad else ["O", "B-x"] for row in range(4000)]
    found = problems(Dataset.from_dict({"tokens": [["a", str(row)] for row in range(4000)], "tags": tags}))
    assert [row for problem in found for row in problem.rows] == bad
    assert all(problem.is_error for problem in found)


def test_warnings_about_labels_and_texts():
    train = table([*map(str, range(21)), " "], "x" * 20 + "yy")
    empty, skew, unseen = problems(train, validation=table("pqr", "xzz"))
    assert (empty.rows, unseen.rows, "class_weights" in skew.message) == ((21,), (1, 2), True)
    assert "'z' is no training label" in unseen.message
    assert len(problems(train, Task("t", class_weights="balanced"))) == 1


def test_errors_are_raised_together_and_warnings_logged(caplog):
    found = problems(
        table("aabc", "xyxy"),
        validation=Dataset.from_dict({"body": ["a"]}),
        test=table(["x" * 5_000_001], "x"),
        trusted=table("a", [None]),
    )
    with pytest.raises(UserError, match=r"(?s)4 problems.*`text`.*`label`.*5,000,000 characters.*no row has a label"):
        enforce(found)
    assert "conflicting labels" in caplog.text


@pytest.mark.parametrize(("usual", "odd"), [("ab", ["c"]), ("ab", ["a.", "a."]), ("01", ["maybe", "maybe"])])
def test_labels_that_look_like_slips(usual, odd):
    labels = [*usual * 3, *odd]
    (found,) = problems(table(map(str, range(len(labels))), labels))
    assert (found.rows, repr(odd[0]) in found.message) == (tuple(range(6, len(labels))), True)


def test_a_column_without_texts():
    assert [problem.is_error for problem in problems(table(["", " "], [1.5, 2]))] == [True]


@pytest.mark.parametrize("nested", [[[0, 1], [1, 2]], [{"name": "x"}, {"name": "y"}]])
@pytest.mark.parametrize(
    ("kind", "labels"), [("multi_label", ["x", "y"]), ("multi_label", [0, 1]), ("token_classification", ["x", "y"])]
)
def test_nested_labels_outside_training_are_an_error(kind, labels, nested):
    found = problems(table(["a b", "c d"], [labels] * 2), Task("t", kind=kind), test=table(["e f"], [nested]))
    assert [problem.rows for problem in found if problem.is_error and "nested value" in problem.message] == [(0,)]


@pytest.mark.parametrize("split", ["validation", "test", "trusted"])
def test_a_number_that_may_be_thousands_is_refused_in_any_split(split):
    train = table("abc", ["950", "1250", "2500.5"])
    (found,) = problems(train, **{split: table("de", ["900", "1,250"])})
    assert found.is_error and f"the {split} data" in found.message and "may be thousands" in found.message
    assert problems(train, **{split: table("de", ["900,5", "1,250"])}) == []


def test_held_out_rows_are_read_as_their_whole_file_is():
    whole = table("abcd", ["3,5", "1,125", "2,125", "4,250"])
    whole.info.description = "scores.csv"
    train, validation = (select_rows(whole, np.array(rows)) for rows in ([0, 1], [2, 3]))
    assert check_data([resolve_task(Task("t"), whole)], {"t": train}, {"t": validation}) == []
