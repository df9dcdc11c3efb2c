import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

from hf_mtl import Task
from hf_mtl.reporting.standings import breakdown_blocks
from hf_mtl.tasks.breakdown import breakdown


def values(rows):
    return [tuple(row.values()) for row in rows]


def test_classes_agree_with_sklearn_and_are_shown_briefly():
    names, rng = [f"c{number:02}" for number in range(77)], np.random.default_rng(0)
    true, other, scores = rng.choice(names, 900), rng.choice(names, 900), rng.random(900)
    predicted = np.where(rng.random(900) < 0.6, true, other)
    texts = [f"row\x1b\n{row}" for row in range(900)]
    found = breakdown(Task("t", "classification", labels=names), [texts], true.tolist(), (predicted.tolist(), scores))
    expected = np.transpose(precision_recall_fscore_support(true, predicted, labels=names, average=None))
    assert np.allclose([row[1:] for row in sorted(values(found["classes"]))], expected)
    assert found["classes"][0]["f1"] == pytest.approx(expected[:, 2].min())
    assert found["mistakes"][0]["text"] == texts[np.argmax(scores * (true != predicted))]
    shown = "\n".join(map(str, breakdown_blocks(found, 10, 60)))
    assert len(shown.splitlines()) < 40 and "\x1b" not in shown


def test_tags_are_counted_by_entity():
    task = Task("t", "token_classification", labels=["O", "B-per", "I-per", "B-loc"])
    texts = [["Ann", "Lee", "in", "Rome"], ["to", "Oslo"], ["no", "label"]]
    cells = [["B-per", "I-per", "O", "B-loc"], ["O", "B-loc"], None]
    predicted = [["B-per", "O", "O", "B-loc"], ["O", "B-per"], ["B-loc", "O"]]
    found = breakdown(task, [texts], cells, (predicted, [[1, 0.6, 1, 1], [1, 0.9], [1, 1]]))
    assert values(found["classes"]) == [("per", 0, 0, 0, 1), ("loc", 1, 0.5, 2 / 3, 2)]
    assert set(values(found["confusions"])) == {("per", "(none)", 1), ("(none)", "per", 1), ("loc", "per", 1)}
    assert values(found["mistakes"]) == [("B-loc", "B-per", 0.9, "to [Oslo]"), ("I-per", "O", 0.6, "Ann [Lee] in Rome")]


def test_label_sets_choices_and_numbers():
    scores = [{"a": 0.1, "b": 0.7}, {"a": 0.8, "b": 0.2}, {"a": 0.6, "b": 0.2}]
    task = Task("t", "multi_label", labels=["a", "b"])
    found = breakdown(task, [list("xyz")], [["a"], ["a"], []], ([["b"], ["a"], ["a"]], scores))
    assert values(found["classes"]) == [("b", 0, 0, 0, 0), ("a", 0.5, 0.5, 0.5, 2)]
    assert values(found["mistakes"]) == [("a", "b", 0.9, "x"), ("(none)", "a", 0.6, "z")]
    task = Task("t", "multiple_choice", labels=["0", "1"])
    found = breakdown(task, [list("xy"), [["p", "q"]] * 2], ["B", 0], ([0, 0], [0.7, 0.9]))
    assert values(found["mistakes"]) == [("1", "0", 0.7, "x | p / q")]
    found = breakdown(Task("t", "regression"), [list("xyz")], [1.0, None, 5.0], ([1.5, 9.0, 2.0], [None] * 3))
    assert values(found["mistakes"]) == [("5", "2", 3, "z"), ("1", "1.5", 0.5, "x")] and not found["classes"]
