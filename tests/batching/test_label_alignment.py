"""Each word's tag lands on that word's first token, checked against tokenising the words one at a time."""

import random
from itertools import chain

import numpy as np
import pytest
from datasets import Dataset

from hf_mtl import Task
from hf_mtl.batching.tokenizing import tokenize
from hf_mtl.tasks import BLANK
from tests import tokenizer_families

VISIBLE = ["cat", "the", "zebra", "a", "aa", "don't", "x-ray", "é", "日本", "🙂", "New York", "[SEP]", "."]
INVISIBLE = ["", " ", "\u200b", "\u00ad", "\ufeff", "\u00a0"]
TAGS = ["O", "B-x", "I-x"]


@pytest.mark.parametrize("max_length", [6, 512])
@pytest.mark.parametrize("pair", [None, "other"])
@pytest.mark.parametrize("family", tokenizer_families.FAMILIES)
def test_every_visible_word_keeps_its_tag_on_its_first_token(family, pair, max_length):
    rng, tokenizer = random.Random(0), tokenizer_families.build(family)
    sentences = [rng.choices(VISIBLE + INVISIBLE, k=rng.randint(0, 12)) for _ in range(200)]
    tags = [rng.choices(TAGS, k=len(sentence)) for sentence in sentences]
    data = Dataset.from_dict({"tokens": sentences, "tags": tags, "other": ["the old dog"] * len(tags)})
    task = Task("t", "token_classification", "tokens", pair, "tags", labels=TAGS, max_length=max_length)
    rows = tokenize(data, [task], tokenizer).take(np.arange(len(data)))
    assert rows.lengths.max() <= max_length
    assert rows.word_counts.tolist() == list(map(len, sentences))

    found = tokenizer.convert_ids_to_tokens(rows.input_ids[rows.word_tokens].tolist())
    targets = rows.targets["t"].numpy()
    for word, tag, token, target in zip(chain(*sentences), chain(*tags), found, targets, strict=True):
        if word in VISIBLE:
            alone = tokenizer.convert_ids_to_tokens(tokenizer.encode(word, add_special_tokens=False))
            # A lone word marker may belong to an invisible word before, and a special token has one only in a text.
            markers = ("▁", "Ġ")
            assert token in alone[: 2 if alone[0] in markers else 1] or (word == "[SEP]" and token in markers), word
        assert target == TAGS.index(tag) or (word in INVISIBLE and target == BLANK)
    assert (np.diff(rows.word_tokens[targets != BLANK]) > 0).all(), "no two words are trained on one token"
