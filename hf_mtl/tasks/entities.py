"""Find the entities that a sentence's tags mark."""

from collections.abc import Sequence

from ..tag_schemes import is_outside, split_tag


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
