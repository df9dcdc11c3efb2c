"""Find the entities that BIO, BIOES or BILOU tags mark."""

import re
from collections.abc import Iterable, Sequence

_ENTITY_TAG = re.compile(r"([BIESLU])(?:[-_](.+))?", re.IGNORECASE)


def is_outside(tag: str) -> bool:
    return tag in ("O", "o")


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether these tags are of a BIO-like scheme, as opposed to plain classes such as parts of speech."""
    distinct = set(tags)
    matches = [_ENTITY_TAG.fullmatch(tag) for tag in distinct if not is_outside(tag)]
    typed = sum(bool(match and match[2]) for match in matches)
    return 2 * typed > len(matches) or ({"B", "I"} <= distinct and all(matches))


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each entity's type, first word and end. As in CoNLL scoring, a stray inside tag also begins one."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for word, tag in enumerate(tags):
        if is_outside(tag):
            open_type = None
            continue
        match = _ENTITY_TAG.fullmatch(tag)
        position, entity_type = (match[1].upper(), match[2] or "") if match else ("I", tag)
        start = found.pop()[1] if position in "IEL" and entity_type == open_type else word
        found.append((entity_type, start, word + 1))
        open_type = entity_type if position in "BI" else None
    return set(found)
