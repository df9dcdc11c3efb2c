"""Recognise what stands in a label's place without being one: a mark for "no answer", or a note."""

import re
from collections.abc import Collection, Mapping
from statistics import median

from ..data.tag_schemes import marks_entities
from ..data.word_counts import word_count
from .cells import label_key, number

# What spreadsheets, databases, programs and labelling rules write for "nothing".
_MARKS = re.compile(
    r"#(n/?[abdv]|[^\W\d][\w/]*[!?])|[<(\[]?(null|nan|n/a|n\.a\.?|undefined|abstain(ed)?|tbd|todo|-9{2,}|"
    r"(un|not[ _]?)labell?ed|no[ _]?label|not[ _]available)[>)\]]?|"
    r"\\n|err:\d+|[<(\[](na|none|blank|empty|missing)[>)\]]"
)
# These are also ordinary classes, and count only if they are not written like the others.
_WORDS = re.compile(
    r"none|nil|unknown|missing|blank|empty|skip(ped)?|unsure|unclear|undecided|error|to do|not[ _](sure|applicable)"
)
_REGIONS = {"eu", "emea", "apac", "latam", "mea", "anz", "sa", "asia", "europe"}
_CODE = re.compile(r"-?(?:9[9.]+[78]?|9[78]|8{2,}|7{2,}|3276[78]|65535|214748364[78])|-[789]|-10*")
_CONTACT = re.compile(r"\w@\w|://|www\.|\d(?:[ ()+-]{0,2}\d){6}")
_RARE = 5


def placeholders(names: Collection[str], *, per_word: bool = False) -> list[str]:
    """Those of a column's distinct labels that may mean "no label"."""
    keys = {name: label_key(name) for name in names}
    found = {name for name in names if _MARKS.fullmatch(keys[name])}
    if per_word and not marks_entities(set(names) - found):  # parts of speech include punctuation and odd codes
        return sorted(found)
    doubtful = {name for name, key in keys.items() if key in ("na", "ignore") or _WORDS.fullmatch(key)}
    doubtful |= {name for name, key in keys.items() if re.fullmatch(r"[-–—_?.…/]+", key)}
    if any(number(name) is not None for name in names):
        found |= {name for name, key in keys.items() if key.lstrip("+-") in ("inf", "infinity")}
    others = [name for name in names if name not in found and name not in doubtful]
    found |= {name for name in doubtful if not _fits_in(name, others)}
    values = {name: value for name in others if (value := number(name)) is not None and value != -1}
    codes = missing_value_codes(set(values.values()))
    return sorted(found | {name for name, value in values.items() if value in codes})


def _fits_in(name: str, others: list[str]) -> bool:
    key, keys = label_key(name), set(map(label_key, others))
    if not others:
        return True
    if key == "na":  # North America or Namibia, or else R's blank
        return bool(keys & _REGIONS) or all(len(other) == 2 and other.isalpha() for other in keys)
    if key == "ignore":  # Prodigy's third answer
        return not keys <= {"accept", "reject"}
    if not key[0].isalpha():  # a scale of signs, or punctuation to restore
        return bool(keys & {",", "!"}) or (key[0] in "-–—" and "+" in keys)
    return _case(name) in map(_case, others)


def _case(name: str) -> tuple[bool, bool, bool]:
    return name.isupper(), name[0].isupper(), name[0].islower()


def missing_value_codes(values: set[float]) -> set[float]:
    """The likes of -999 and 99, where they lie off the scale that the other values span."""
    codes = {value for value in values if _CODE.fullmatch(f"{value:.12g}") and not 9 < abs(value) < 10}
    scale = values - codes
    if len(scale) < 2:
        return set()
    low, high = min(scale), max(scale)
    return {
        code
        for code in codes
        if (code < 0 <= low or code < low - (high - low) / 2 or code > high + 3 * (high - low))
        and (code != -1 or len(scale) > 2)
    }


def notes(counts: Mapping[str, int]) -> list[str]:
    """The rare labels that, unlike the common ones, are a sentence or hold an address or a telephone number."""
    most = max(counts.values(), default=0)
    rare = {name for name, count in counts.items() if count == 1 or count < min(_RARE, most / 3)}
    common = [name for name in counts if name not in rare]
    lengths = list(map(word_count, common)) or [0]
    longest = max(2, 1.5 * max(lengths), 2 * median(lengths))
    usual_contact = any(map(_CONTACT.search, common))
    return sorted(name for name in rare if word_count(name) > longest or (_CONTACT.search(name) and not usual_contact))
