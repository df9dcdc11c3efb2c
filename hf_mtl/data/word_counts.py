"""Tell running text from names, in scripts with or without spaces."""

import re
from collections.abc import Sequence

_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")  # Thai to Chinese
_LETTER = re.compile(r"[^\W\d_]")


def word_count(text: str) -> int:
    """About how many words the text's beginning has. Numbers and signs are none."""
    rest, unspaced = _UNSPACED.subn(" ", text[:1000])
    return sum(bool(_LETTER.search(part)) for part in rest.split()) + (unspaced + 1) // 2


def reads_as_prose(texts: Sequence[str]) -> bool:
    """Whether a column's texts have several words and mostly differ, or else are whole sentences."""
    words, distinct = sum(map(word_count, texts)), len(set(texts))
    return distinct > 1 and words >= (2 if 2 * distinct > len(texts) else 4) * len(texts)
