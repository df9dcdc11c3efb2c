"""What the pipeline takes as input, and what it says about rows that it cannot read whole."""

import numpy as np
import pandas as pd
import pytest
from datasets import Dataset
from transformers import ByT5Tokenizer

import hf_mtl
from hf_mtl import Task, UserError
from hf_mtl.batching.omissions import Omissions
from hf_mtl.batching.tokenizing import tokenize
from hf_mtl.tasks import resolve_task
from hf_mtl.tasks.kinds.sequence import Omission
from tests import toys

NOTHING = {"label": None, "score": None}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return toys.trainer(tmp_path_factory.mktemp("run"), max_length=32).model


def test_a_row_without_text_gets_no_prediction(model, caplog):
    pipe = hf_mtl.pipeline(model)
    answers = pipe(["", "  ", None, float("nan"), [], "a cat"])
    assert answers[:5] == [{"mood": NOTHING, "tags": NOTHING | {"words": []}, "animals": NOTHING}] * 5
    assert answers[5] == pipe("a cat")
    assert "Task 'mood': 5 of 6 inputs have no text" in caplog.text
    pairs = pipe([("a cat", "old"), ("a cat", ""), "a cat", None], tasks=["size"])
    assert [answer["size"] == NOTHING for answer in pairs] == [False, True, True, True]


@pytest.mark.parametrize(
    "table", [pd.DataFrame, Dataset.from_dict, lambda rows: pd.DataFrame(rows, [7, 3, 3], dtype="string")]
)
def test_a_table_gets_an_answer_for_each_row(model, table):
    pipe, texts = hf_mtl.pipeline(model), ["a cat", None, "the old dog"]
    rows = table({"id": ["x", "y", "z"], "Text": texts})
    assert pipe(rows) == pipe(texts)
    assert pipe.predict(rows)["mood"] == tuple([one["mood"][key] for one in pipe(texts)] for key in NOTHING)


def test_a_frame_may_hold_arrays_and_be_evaluated(model):
    pipe, rows = hf_mtl.pipeline(model), toys.sentences(6)
    assert isinstance(rows.to_pandas()["tokens"][0], np.ndarray)
    assert pipe.predict(rows.to_pandas()) == pipe.predict(rows)
    assert pipe.evaluate(rows.to_pandas(), "tags") == pipe.evaluate(rows, "tags")


def test_a_skipped_task_is_named_once_and_a_chosen_one_is_refused(model, caplog):
    pipe = hf_mtl.pipeline(model)
    assert list(pipe.predict({"text": ["a cat"]})) == list(pipe("a cat")) == ["mood", "tags", "animals"]
    assert caplog.text.count("Task 'size' is skipped: it reads text + other") == 1
    with pytest.raises(UserError, match=r"size reads text \+ other"):
        pipe("a cat", tasks=["mood", "size"])


def test_a_pair_whose_second_column_is_called_text_takes_a_tuple(tmp_path):
    pipe = hf_mtl.pipeline(toys.trainer(tmp_path, [Task("mood", text="other", text_pair="text", label="mood")]).model)
    assert pipe(("a cat", "the dog")) == pipe({"other": "a cat", "text": "the dog"})


def _cats(count):
    return " ".join(["cat"] * count)


@pytest.mark.parametrize(
    ("settings", "fits"),  # the most words that 12 tokens hold
    [
        ({"label": "mood"}, 10),
        ({"label": "mood", "text_pair": "short"}, 8),
        ({"label": "tags", "text": "short", "text_pair": "long", "kind": "token_classification"}, 8),
        ({"kind": "masked_lm"}, 10),
        ({"kind": "causal_lm"}, 10),
        ({"kind": "causal_lm", "text": "short", "label": "long"}, 9),
        ({"kind": "seq2seq", "label": "short"}, 10),
        ({"kind": "seq2seq", "text": "short", "label": "long"}, 10),
        ({"kind": "question_answering", "text_pair": "short", "label": "answer"}, 8),
    ],
)
def test_cut_rows_are_counted_exactly(settings, fits):
    columns = {"short": ["dog"] * 4, "answer": ["dog"] * 4, "mood": ["good", "bad"] * 2, "tags": [["O"], ["B-x"]] * 2}
    rows = Dataset.from_dict({"long": [_cats(count) for count in (1, fits, fits + 1, 40)], **columns})
    words, omissions = toys.tokenizer(), Omissions()
    words.eos_token = "[SEP]"
    task = resolve_task(Task("t", **{"text": "long", "max_length": 12, **settings}), rows)
    tokenize(rows, [task], words, omissions=omissions)
    assert omissions.counts == {("t", Omission.CUT): 2}


@pytest.mark.parametrize("settings", [{"label": "mood"}, {"kind": "seq2seq", "text": "mood", "label": "text"}])
def test_cut_rows_are_counted_with_a_tokenizer_written_in_python(settings):
    rows, omissions = Dataset.from_dict({"text": ["a" * 7, "a" * 8, "a"], "mood": ["a", "b", "a"]}), Omissions()
    tokenize(rows, [resolve_task(Task("t", max_length=8, **settings), rows)], ByT5Tokenizer(), omissions=omissions)
    assert omissions.counts == {("t", Omission.CUT): 1}


def test_cut_rows_are_reported_in_training_evaluation_and_prediction(tmp_path, caplog):
    def rows(*counts):
        return [
            {"text": _cats(count), "mood": toys.MOODS[row % 2], "tags": ["B-x"] + ["O"] * (count - 1)}
            for row, count in enumerate(counts)
        ]

    tasks = [Task("mood", label="mood"), Task("tags", label="tags")]  # the tagger reads on in further windows
    trainer = toys.trainer(tmp_path, tasks, rows(2, 6, 7, 9), max_length=8, given={"eval_dataset": rows(3, 20)})
    pipe = hf_mtl.pipeline(trainer.model)
    trainer.predict(rows(7, 8, 9))
    pipe.evaluate(rows(1, 1, 1, 1, 7), "mood")
    pipe([_cats(7), "cat"])
    pipe("cat")
    assert [
        message.partition(" are cut at max_length, 8 tokens")[0] for message in caplog.messages if "cut" in message
    ] == [
        f"Task 'mood': {count}"
        for count in (
            "1 of 2 evaluation rows",
            "2 of 4 training rows",
            "3 of 3 evaluation rows",
            "1 of 5 rows",
            "1 of 2 inputs",
        )
    ]
