"""Read one cell of a table as a label, a number or a list, however its file stored it."""

import ast
import json
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

import numpy as np

_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))[.,]0{1,2}")  # not three zeros: "1,000" may be a thousand
_EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE]\+0\d")  # as NumPy and spreadsheets write any number
_GROUPED = re.compile(r"[+-]?\d{1,3}([.,' ])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")  # the fraction shows which mark is which
_NUMBER = re.compile(r"[+-]?(?:\d++(?:[.,]\d*+)?|[.,]\d++)(?:[eE][+-]?\d++)?")
_SAME_LABEL = {"false": "0", "true": "1", "+1": "1"}
_LIST_ITEM = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|-?\d++\.?+\d*+|True|False|None"""
_PRINTED_LIST = re.compile(rf"\[\s*+(?:(?:{_LIST_ITEM})[,\s]*+)*+\]")
_PRINTED_TUPLE_OR_SET = re.compile(r"\(([^,]*+,.*|)\)|\{(.+)\}|set\(\)", re.DOTALL)
# NumPy 2 prints a scalar as np.int64(1) or np.True_. The last choice steps over quoted text.
_NUMPY_SCALAR = re.compile(rf"np\.\w++\(({_LIST_ITEM}|[\d.e+-]++)\)|np\.(True|False)_|({_LIST_ITEM})")

# Quoted text, which stays; a comma that is missing between mappings; and the call around an array.
_NUMPY_PRINTING = re.compile(rf"({_LIST_ITEM})|(\}}(?=\s*+\{{))|array\(|(?<=\])(?:,\s*+dtype=[\w'<]++)?\)")


def is_blank(cell: Any) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return cell is None or (isinstance(cell, float) and math.isnan(cell))


def label_name(label: Any) -> str:
    """A label as text: as written, but trimmed, and with 1.0 as "1"."""
    name = str(label).lower() if isinstance(label, bool) else str(label).strip()
    if _EXPONENT.fullmatch(name):
        name = str(float(name))
    return whole[1] if (whole := _WHOLE.fullmatch(name)) else name


def label_key(label: Any) -> str:
    """What the spellings of one label share. Case, spacing and width are ignored, and true, 1 and 1.0 agree."""
    key = " ".join(unicodedata.normalize("NFKC", label_name(label)).casefold().split())
    return _SAME_LABEL.get(key, key)


def number(cell: Any) -> float | None:
    """The finite number in a cell, or None. A comma is a decimal mark."""
    text = str(int(cell) if isinstance(cell, bool) else cell).strip()
    if not text.isascii():
        text = re.sub("[\u00a0\u202f]", " ", text).replace("−", "-").replace("．", ".")
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped[1], "")
    if not _NUMBER.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


def as_list(cell: Any) -> list[Any] | None:
    """The list in a cell, or None. Text may hold one as JSON, or as pandas and NumPy print it."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if isinstance(cell, list | tuple):
        return list(cell)
    if not isinstance(cell, str) or not (text := cell.strip()).startswith("["):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if "np." in text:
        text = _NUMPY_SCALAR.sub(r"\1\2\3", text)
    if _PRINTED_LIST.fullmatch(text):
        # Item by item, because NumPy prints no commas and Python would join the neighbouring strings.
        with suppress(ValueError, SyntaxError):
            return [ast.literal_eval(item) for item in re.findall(_LIST_ITEM, text)]
    return None


def as_collection(cell: Any) -> list[Any] | None:
    """As `as_list`, but also the items of a printed tuple or set."""
    if isinstance(cell, str) and (printed := _PRINTED_TUPLE_OR_SET.fullmatch(cell.strip())):
        cell = f"[{printed[1] or printed[2] or ''}]"
    return as_list(cell)


def as_nested(cell: Any) -> Any:
    """The mapping or list in a text, as JSON or as pandas prints it. Any other cell is returned as it is."""
    if isinstance(cell, str) and (text := cell.strip()).startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        if "np." in text:
            text = _NUMPY_SCALAR.sub(r"\1\2\3", text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_NUMPY_PRINTING.sub(lambda found: found[1] or ("}," if found[2] else ""), text))
    return cell


def words(cell: Any) -> list[str]:
    """A tagged sentence's words, from a list, a list written as text, or text split at white space."""
    items = as_list(cell)
    if isinstance(cell, str) and (items is None or any(isinstance(item, int | float) for item in items)):
        return cell.split()  # "[ 1 ]" is three words
    if items is None:
        return [] if is_blank(cell) else [str(cell)]
    return ["" if item is None else str(item) for item in items]
