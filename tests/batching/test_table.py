import numpy as np
import pytest

from hf_mtl import Task
from hf_mtl.batching import tokenizing
from hf_mtl.tasks import resolve_task
from tests import toys


@pytest.mark.parametrize("seed", range(5))
def test_rows_taken_together_equal_rows_taken_alone(monkeypatch, seed):
    monkeypatch.setattr(tokenizing, "_BATCH_ROWS", 7)
    dataset, random = toys.sentences(30), np.random.default_rng(seed)
    task = resolve_task(Task("tags", text="tokens", label="tags", max_length=8), dataset)
    table = tokenizing.tokenize(dataset, [task], toys.tokenizer())
    index = np.concatenate(
        [np.arange(start, min(start + random.integers(1, 12), 30)) for start in random.choice(30, 6)]
    )
    together = table.take(index)
    alone = [tokenizing.tokenize(dataset.select([row]), [task], toys.tokenizer()).take(np.arange(1)) for row in index]
    for name in ("input_ids", "token_type_ids", "lengths", "sequence_counts", "words", "word_counts"):
        assert getattr(together, name).tolist() == [value for rows in alone for value in getattr(rows, name)]
    assert together.targets["tags"].tolist() == [tag for rows in alone for tag in rows.targets["tags"].tolist()]
