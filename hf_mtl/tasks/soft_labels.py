"""Labels that map classes to probabilities."""

from collections.abc import Iterable
from typing import Any

from .cells import as_nested, is_blank, label_key, number

TOLERANCE = 0.02  # of a sum of rounded probabilities


def as_mapping(cell: Any) -> dict[Any, Any] | None:
    """The filled entries of the mapping in a cell, or None if it holds none."""
    if isinstance(cell, str):
        cell = as_nested(cell) if "{" in cell else None
    return {key: value for key, value in cell.items() if not is_blank(value)} if isinstance(cell, dict) else None


def probabilities(cell: Any, *, exclusive: bool) -> dict[Any, float] | None:
    """A soft label's probability of each class, or None for any other cell. Raises `ValueError`.

    The numbers of `exclusive` classes are scaled to add up to 1, so counts will do.
    """
    if (mapping := as_mapping(cell)) is None:
        if isinstance(cell, str) and cell.lstrip().startswith(('{"', "{'")) and ('":' in cell or "':" in cell):
            raise ValueError(f"the label {cell!r:.80} cannot be read; write it as JSON")
        return None
    found = {}
    for label, given in mapping.items():
        if (value := number(given)) is None:
            raise ValueError(f"the label is a nested value, in which {given!r:.60} is no probability; give a number")
        if value < 0 or (value > 1 and not exclusive):
            raise ValueError(f"{label!r:.60} has the probability {given!r:.60}; give a number from 0 to 1")
        found[label] = value
    if not exclusive or not found:
        return found
    if not (total := sum(found.values())):
        raise ValueError("every probability is 0; correct the label, or leave it blank")
    return {label: value / total for label, value in found.items()}


def likeliest(cell: Any) -> Any:
    """A soft label's likeliest class, and of equals the first by name. Any other cell is returned as it is."""
    if (mapping := as_mapping(cell)) is None:
        return cell
    return min(mapping, key=lambda label: (-(number(mapping[label]) or 0), label_key(label)), default=None)


def are_probabilities(mappings: Iterable[dict[Any, Any]]) -> bool:
    """Whether they cannot be taken for sources' votes, as mappings to names or to whole numbers can."""
    values = [number(value) for mapping in mappings for value in mapping.values()]
    return None not in values and any(0 < (value or 0) < 1 for value in values)
