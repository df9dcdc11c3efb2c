"""What may be a placeholder, a note, a total or a vote is refused with its line, and ordinary labels are not."""

import csv

import pytest
from seqeval.metrics import f1_score

from hf_mtl import Task, UserError
from hf_mtl.checks import check_data
from hf_mtl.data.reading import as_dataset, read_table
from hf_mtl.tasks import label_cells, resolve_task, score

QUEUES = ["billing", "delivery", "product"] * 4
SCORES = [4.5, 1, 3, 5, 1.5, 3.5, 3, 2, 4.5, 2.5, 4, 1]
STARS = [1, 2, 3, 4, 5, 3] * 2


@pytest.fixture
def table(tmp_path):
    """Twelve rows, and from line 14 on the further ones."""

    def write(labels, *further):
        with open(tmp_path / "a.csv", "w", newline="") as file:
            rows = [(f"review number {n}", label) for n, label in enumerate(labels)]
            csv.writer(file).writerows([("text", "label"), *rows, *further])
        return read_table(tmp_path / "a.csv")

    return write


def listed(cells, **columns):
    rows = [{"text": f"review number {n} " * (n + 2), "label": cell} for n, cell in enumerate(cells)]
    return as_dataset([row | {name: column[n] for name, column in columns.items()} for n, row in enumerate(rows)])


MARKS = [
    "#N/A",
    "#DIV/0!",
    "#WERT!",
    "NULL",
    "nan",
    "n/a",
    "<NA>",
    "\\N",
    "?",
    "-",
    "...",
    "ABSTAIN",
    "-999",
    "(blank)",
    "no label",
]
NOTES = [
    "call Ann Example on 555 0100 about her bill",
    "ann@example.com",
    "555-0100",
    "ask Bob tomorrow",
    "请给安打电话问一下账单",
]


@pytest.mark.parametrize("odd", [*MARKS, "NA", "None", "UNKNOWN", "Not sure", *NOTES])
def test_a_doubtful_class_needs_listing(table, odd):
    data = table(QUEUES, ("hello", odd))
    with pytest.raises(UserError, match=r"line 14\).*`labels`") as error:
        resolve_task(Task("t"), data)
    assert repr(odd) in str(error.value)
    task = resolve_task(Task("t", labels=[*QUEUES[:3], odd]), data)
    assert task.spec.targets(task, label_cells(task, data), [1] * 13).tolist() == [0, 1, 2] * 4 + [3]
    assert resolve_task(task, data) == task


@pytest.mark.parametrize(
    "classes",
    [
        ["none", "other", "neutral", "unknown"],
        ["None", "Mild", "Severe"],
        ["NA", "EMEA", "APAC"],
        ["NA", "ZA", "BW"],
        ["+", "-", "0"],
        [".", ",", "?", "O"],
        ["skip", "play", "#love"],
        ["7", "8", "9", "77", "88", "99", "60"],
        ["Incorrect information on your credit report", "Fees", "Problem with a company's investigation of an issue"],
        ["84713000", "85171200", "90211000"],
    ],
)
def test_ordinary_classes_are_accepted_even_on_one_row(table, classes):
    assert set(resolve_task(Task("t"), table(classes[:-1] * 6 + classes[-1:])).labels) == set(classes)


def test_punctuation_is_a_part_of_speech_but_no_entity_tag():
    def tagged(*tags):
        return as_dataset([{"tokens": list("abcde"), "tags": list(tags)}] * 2)

    assert len(resolve_task(Task("t"), tagged("NN", ".", "-", "?", "NA")).labels) == 5
    with pytest.raises(UserError, match="'-' may mean"):
        resolve_task(Task("t"), tagged("O", "B-x", "I-x", "-", "O"))


def test_infinity_is_no_class_among_numbers(table):
    with pytest.raises(UserError, match="'inf' may mean"):
        resolve_task(Task("t"), table(STARS, ("hello", "inf")))


def test_minus_one_beside_a_scale(table):
    data = table([-1, 0, 1, 2] * 3)
    with pytest.raises(UserError, match=r"lines 2, 6, 10\): '-1'.*`labels: \[-1, 0, 1, 2\]`"):
        resolve_task(Task("t"), data)
    for labels, blanks in (([-1, 0, 1, 2], 0), ([0, 1, 2], 3)):
        assert label_cells(resolve_task(Task("t", labels=labels), data), data).count(None) == blanks
    with pytest.raises(UserError, match="not in `labels`"):
        resolve_task(Task("t", labels=["bad", "so-so", "good", "great"]), data)


@pytest.mark.parametrize(("scale", "kind"), [(SCORES, "regression"), (STARS, "classification")])
@pytest.mark.parametrize("code", [-999, -9, -7, -1, 98, 99, 9999])
def test_a_code_off_the_scale_needs_listing(table, scale, kind, code):
    data = table(scale, ("not tried", code))
    with pytest.raises(UserError, match=rf"line 14\): '?{code}'? may"):
        resolve_task(Task("t"), data)
    task = resolve_task(Task("t", kind=kind, labels=[code] if kind == "regression" else [*STARS[:5], code]), data)
    assert task.spec.targets(task, label_cells(task, data), [1] * 13).ravel()[-1] == (code if scale is SCORES else 5)
    assert not [problem for problem in check_data([task], {}, test={"t": data}) if problem.is_error]


@pytest.mark.parametrize(
    "scores",
    [[-1, -0.5, 0, 0.5, 1], [9.99, 19.5, 99, 450, 999], [0.5, 1.5, 2.5, 4, 73_000, 3], [-10, -9, -4.5, 0, 3, 10]],
)
def test_ordinary_scores_are_accepted(table, scores):
    assert resolve_task(Task("t"), table(scores)).kind == "regression"


@pytest.mark.parametrize(
    ("labels", "rows"),
    [
        (SCORES, [("Total", 35.5)]),
        (SCORES, [("Yhteensä", 35.5)]),
        (SCORES, [("", 35.5)]),
        (SCORES, [("Average:", 2.96)]),
        (SCORES, [("Subtotal", 35.5), *[("a fine kettle", 4)] * 5]),
        (SCORES, [("Total of all the scores above", 35.5)]),
        (SCORES, [("All", 35.5), ("Per review", 2.96)]),
        (SCORES, [("Average of all reviews", 2.96)]),
        (SCORES, [("", 2.9583)]),
        (QUEUES, [("Total", "12 rows")]),
        (STARS, [("TOTAL", 36)]),
        (STARS, [("Mean", 3)]),
        (QUEUES, [("Total", 12)]),
    ],
)
def test_a_total_is_refused(table, labels, rows):
    with pytest.raises(UserError, match=r"line 14\): .* may be a total"):
        resolve_task(Task("t"), table(labels, *rows))


def test_rows_that_only_sound_like_totals(table):
    assert resolve_task(Task("t"), table(SCORES, ("Average", 2.5))).kind == "regression"
    assert resolve_task(Task("t"), table(SCORES, ("a fair kettle", 2.96))).kind == "regression"
    assert resolve_task(Task("t"), table(QUEUES, ("total", "billing"))).labels == QUEUES[:3]
    assert resolve_task(Task("t", kind="regression", labels=[35.5]), table(SCORES, ("Total", 35.5)))


@pytest.mark.parametrize(
    ("labels", "row", "cause"),
    [(SCORES, ("Total", 35.5), "a total"), (SCORES, ("gift", -999), "no score"), (QUEUES, ("hi", "NULL"), "no label")],
)
def test_other_splits_are_judged_too(table, labels, row, cause):
    task = resolve_task(Task("t"), table(labels))
    (found,) = check_data([task], {}, test={"t": table(labels, row)})
    assert found.is_error and cause in found.message and "line 14" in found.message


@pytest.mark.parametrize("write", [list, str, ";".join])
def test_votes_are_no_multi_label_data(write):
    with pytest.raises(UserError, match="annotators' votes"):
        resolve_task(Task("t"), listed([write(list(votes)) for votes in ("aaa", "aba", "bbc", "ccc")]))


def test_votes_of_zero_and_one_are_known_by_the_column_name():
    data = listed([[1, 1, 0], [0, 0, 0], [1, 0, 1]])
    assert resolve_task(Task("t"), data).label_format == "multi_hot"
    with pytest.raises(UserError, match="annotators' votes"):
        resolve_task(Task("t"), data.rename_column("label", "votes"))


def test_lists_of_at_most_one_label_need_a_kind():
    data = listed([["a"], ["b"], []])
    with pytest.raises(UserError, match="none has two labels"):
        resolve_task(Task("t"), data)
    assert resolve_task(Task("t", kind="multi_label"), data).labels == ["a", "b"]


def test_rejected_suggestions_are_not_learned():
    with pytest.raises(UserError, match=r"rows 1, 3 .*2 of the labels in 'label' were rejected or ignored"):
        resolve_task(Task("t"), listed("abab", answer=["accept", "reject", "accept", "ignore"]))
    assert resolve_task(Task("t"), listed("abab", answer=["accept"] * 4)).labels == ["a", "b"]


@pytest.mark.parametrize("written", ["{}-{}", "{1}_{0}"])
@pytest.mark.parametrize("letters", ["BMES", "BMEW", "BILU", "BIES"])
def test_every_scheme_counts_the_same_entities(letters, written):
    true = [["B-a", "I-a", "I-a", "E-a", "O", "S-b"], ["B-b", "I-b", "E-b"]]
    guessed = [["B-a", "I-a", "I-a", "E-a", "S-a", "S-b"], ["B-b", "E-b", "O"]]

    def spelt(rows):
        positions = dict(zip("BIES", letters, strict=True))
        return [[tag if tag == "O" else written.format(positions[tag[0]], tag[2:]) for tag in row] for row in rows]

    task = Task("t", kind="token_classification", labels=sorted({tag for row in spelt(true + guessed) for tag in row}))
    assert score(task, spelt(guessed), spelt(true))["f1"] == pytest.approx(f1_score(true, guessed))
