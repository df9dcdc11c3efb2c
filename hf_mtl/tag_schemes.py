"""Read tags of the BIO, BIOES, BILOU and BMES schemes."""

import re
from collections.abc import Iterable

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
