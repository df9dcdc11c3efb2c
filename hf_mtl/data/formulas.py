"""Keep a text that begins like a formula from being run by a spreadsheet, reversibly."""

import re

# Leading apostrophes count too, so that a text that already has one survives the round trip.
_FORMULA = re.compile(r"'*(?:\s*[=+\-@]|[\t\r])")
_NUMBER = re.compile(r"'*[+-](?:\d+(?:[.,]\d*)?|\.\d+)(?:[eE][+-]?\d+)?")


def protect(text: str) -> str:
    return f"'{text}" if _is_formula(text) else text


def restore(text: str) -> str:
    return text[1:] if text.startswith("'") and _is_formula(text) else text


def _is_formula(text: str) -> bool:
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)
