import random

import numpy as np
import pytest
from datasets import Dataset

from hf_mtl import Task, UserError
from hf_mtl.tasks import resolve_task
from hf_mtl.tasks.cells import as_nested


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
