"""Mask tokens for a masked language model."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .rows import Rows, starts

_MASKED_SHARE = 0.15


def mask_tokens(rows: Rows, seeds: Iterable[Sequence[int]], tokenizer: Any) -> Rows:
    """Keep 15% of each row's units, drawn from its own seed. Of their tokens 80% are masked and 10% made random."""
    ids, tokens, chosen = rows.input_ids.copy(), rows.word_tokens, []
    vocabulary, mask = len(tokenizer), tokenizer.mask_token_id
    for first, count, seed in zip(starts(rows.word_counts), rows.word_counts, seeds, strict=True):
        random = np.random.default_rng(seed)
        size = min(max(int(_MASKED_SHARE * count + random.random()), 1), count)
        units = first + np.sort(random.choice(count, size, replace=False))
        fate, places = random.random(size), tokens[units]
        ids[places] = np.select([fate < 0.8, fate < 0.9], [mask, random.integers(vocabulary, size=size)], ids[places])
        chosen.append(units)
    kept = np.concatenate(chosen)
    return replace(
        rows,
        input_ids=ids,
        words=rows.words[kept],
        word_counts=np.array([len(units) for units in chosen]),
        targets={name: targets[kept] for name, targets in rows.targets.items()},
    )
