"""Read tags of the BIO, BIOES, BILOU and BMES schemes."""

import re
from collections.abc import Iterable, Sequence

_PREFIXED = re.compile(r"(?P<position>[BIMELSUW])(?:[-_](?P<type>.+))?", re.IGNORECASE)
_SUFFIXED = re.compile(r"(?P<type>.+)[-_](?P<position>[BIMELSUW])", re.IGNORECASE)
_SYNONYMS = {"M": "I", "L": "E", "U": "S", "W": "S"}


def is_outside(tag: str) -> bool:
    return tag in ("O", "o")


def split_tag(tag: str) -> tuple[str, str] | None:
    """The word's position in its entity, as B, I, E or S, and the entity's type."""
    if not (matches := [match for form in (_PREFIXED, _SUFFIXED) if (match := form.fullmatch(tag))]):
        return None
    match = max(matches, key=lambda match: match["position"].isupper())
    position = match["position"].upper()
    return _SYNONYMS.get(position, position), match["type"] or ""


def entity_types(tags: Iterable[str]) -> set[str]:
    return {parts[1] for parts in map(split_tag, tags) if parts}


def marks_entities(tags: Iterable[str]) -> bool:
    """Whether these tags are of such a scheme, as opposed to plain classes such as parts of speech."""
    distinct = set(tags)
    parts = [split_tag(tag) for tag in distinct if not is_outside(tag)]
    typed = sum(bool(part and part[1]) for part in parts)
    return 2 * typed > len(parts) or ("B" in distinct and bool(distinct & {"I", "E"}) and all(parts))


def entities(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """Each entity's type, first word and end. As in CoNLL scoring, a stray inside tag also begins one."""
    found: list[tuple[str, int, int]] = []
    open_type = None
    for word, tag in enumerate(tags):
        if is_outside(tag):
            open_type = None
            continue
        position, entity_type = split_tag(tag) or ("I", tag)
        start = found.pop()[1] if position in "IE" and entity_type == open_type else word
        found.append((entity_type, start, word + 1))
        open_type = entity_type if position in "BI" else None
    return set(found)
