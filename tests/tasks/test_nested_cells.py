import random

import numpy as np
import pytest
from datasets import Dataset

from hf_mtl import Task, UserError
from hf_mtl.tasks import label_cells, resolve_task, score
from hf_mtl.tasks.cells import as_list, as_nested


def test_what_pandas_prints_is_read_back():
    rng = random.Random(0)
    pieces = ["array(", "])", "} {", "'", '"', "\\", "\n", ", dtype=object)", "é", "a" * 40]
    for _ in range(100):
        texts = ["".join(rng.choices(pieces, k=4)) for _ in range(3)]
        answers = {"text": np.array(texts, dtype=object), "answer_start": np.array([1, 20, 3], dtype=np.int32)}
        assert as_nested(str(answers)) == {"text": texts, "answer_start": [1, 20, 3]}
        chat = [{"role": "user", "content": text} for text in texts]
        assert as_nested(str(chat)) == as_nested(str(np.array(chat))) == chat


@pytest.mark.parametrize("text", ["{unclosed", "[citation needed]", "[" * 5000, "plain"])
def test_other_texts_stay(text):
    assert as_nested(text) == text


def test_plain_text_cannot_be_scored_by_generating():
    with pytest.raises(UserError, match="no answer to compare"):
        resolve_task(Task("plain", kind="causal_lm", metric="chrf"), Dataset.from_dict({"text": ["a cat"]}))


@pytest.mark.parametrize("items", [["a", "np.int64(1)", "it's"], [1, 0], [0.0, 1.0], [True, False]])
def test_a_printed_list_of_numpy_scalars(items):
    assert as_list(str(list(np.array(items)))) == items


@pytest.mark.parametrize("collection", [tuple, set])
def test_printed_tuples_and_sets_of_labels(collection):
    cells = [str(collection(labels)) for labels in (["joy"], ["joy", "fear"], ["fear"], [])]
    task = resolve_task(Task("t"), Dataset.from_dict({"text": list("abcd"), "label": cells}))
    assert task.spec.targets(task, cells, [1] * 4).tolist() == [[0, 1], [1, 1], [1, 0], [0, 0]]


def test_unlabelled_choices_are_not_scored():
    rows = Dataset.from_dict({"text": list("abcd"), "choices": [["x", "y"]] * 4, "label": [0, 1, -1, -100]})
    task = resolve_task(Task("t"), rows)
    assert score(task, [0] * 4, label_cells(task, rows)) == {"accuracy": 0.5}


@pytest.mark.parametrize("written", [list, str])
def test_answers_may_be_a_list_of_mappings(written):
    cell = written([{"text": "Rome", "answer_start": 3}, {"text": "in Rome", "answer_start": 0}])
    assert score(Task("t", kind="question_answering"), ["in Rome"], [cell])["exact_match"] == 1


def test_naming_the_instruction_column_keeps_its_input():
    rows = Dataset.from_dict({"instruction": ["add"], "input": ["1 1"], "output": ["2"]})
    assert resolve_task(Task("t", text="instruction"), rows) == resolve_task(Task("t"), rows)
    assert not resolve_task(Task("t", text="instruction", text_pair=""), rows).text_pair
