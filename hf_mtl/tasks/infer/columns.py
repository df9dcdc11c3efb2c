"""Choose the columns that a task leaves out."""

import re
from collections.abc import Sequence

import pyarrow as pa
lazy from datasets import Dataset

from ..base import Task
from ..cells import as_nested, words
from ..classes import TOKEN_IDS
from ..columns import column_key
from ..scan import LabelColumn, is_list_type

PARTNERS = {
    "text": ("text_pair",),
    "sentence1": ("sentence2",),
    "sentence_1": ("sentence_2",),
    "sentence_a": ("sentence_b",),
    "text1": ("text2",),
    "text_1": ("text_2",),
    "text_a": ("text_b",),
    "premise": ("hypothesis",),
    "question1": ("question2",),
    "question": ("sentence", "passage", "context"),
    "query": ("passage", "document"),
}
WORD_COLUMNS = ("tokens", "words")
SCORE_COLUMNS = ("score", "rating", "similarity", "relatedness")
_TEXTS = ("sentence", "utterance", "content", "review", "comment", "tweet", "message", "document", "body", *PARTNERS)
_LABELS = ("label", "labels")
_TAGS = ("tags", "ner_tags")
_SUBJECTS = ("category", "intent", "sentiment", "topic")  # which one text has, and a pair does not
_OTHER_LABELS = ("target", "class", *_SUBJECTS, *SCORE_COLUMNS)
_ASKING = ("query", "question")
_ANSWERING = ("answer", "response", "reply", "candidate")
_BOOKKEEPING = re.compile(
    r"(.*_)?(id|idx|uid|uuid|guid|index)|row|unnamed:_\d+|__index_level_\d+__|"
    r"(input|token_type|position)_ids|(attention|special_tokens)_mask|offset_mapping|"
)


def _named(columns: Sequence[str], *preferences: Sequence[str]) -> list[str]:
    """The columns that have a name from the first group of names that any has."""
    matches = ([column for column in columns if column_key(column) in names] for names in preferences)
    return next(filter(None, matches), [])


def _only(task: Task, key: str, candidates: list[str], dataset: Dataset) -> str:
    if len(candidates) > 1:
        raise task.error(f"the {key} column could be any of {candidates}. Set `{key}` to one of them.")
    if not candidates:
        plain = " To learn from unlabelled text, set `kind` to causal_lm or masked_lm." * (key == "label")
        raise task.error(f"found no {key} column among {dataset.column_names}. Add one, or set `{key}`.{plain}")
    return candidates[0]


def holds_text(dataset: Dataset, column: str) -> bool:
    """Whether a column holds strings, or lists of them."""
    stored = dataset.data.schema.field(column).type
    if is_list_type(stored) or pa.types.is_dictionary(stored):
        stored = stored.value_type
    return pa.types.is_string(stored) or pa.types.is_large_string(stored) or pa.types.is_string_view(stored)


def is_prose(dataset: Dataset, column: str) -> bool:
    texts = [tuple(words(cell)) for cell in LabelColumn(dataset, column).sample.values()]
    return sum(map(len, texts)) >= 2 * len(texts) and 2 * len(set(texts)) > len(texts)


def _free_columns(task: Task, dataset: Dataset) -> list[str]:
    taken = (task.text, task.text_pair, task.label, task.annotator, task.row_weight)
    return [column for column in dataset.column_names if column not in taken]


def _holds_mappings(dataset: Dataset, column: str) -> bool:
    """Such as votes that a CSV file holds as JSON."""
    cells = LabelColumn(dataset, column).sample.values()
    return 2 * sum(isinstance(as_nested(cell), dict) for cell in cells) > len(cells)


def plain_label_column(task: Task, dataset: Dataset) -> str | None:
    """Beside votes, the column whose name leaves no doubt that it holds the task's labels."""
    votes = set(map(column_key, [task.votes] if isinstance(task.votes, str) else task.votes or ()))
    columns = [name for name in dataset.column_names if column_key(name) not in votes]
    columns = [name for name in columns if name not in (task.text, task.text_pair)]
    own = [f"{column_key(task.name)}_{suffix}" for suffix in (*_LABELS, "tags")]
    return next(iter(_named(columns, own, _LABELS, _TAGS)), None)


def infer_text(task: Task, dataset: Dataset, per_word: bool) -> str:
    columns = [column for column in _free_columns(task, dataset) if holds_text(dataset, column)]
    paired = [first for first, seconds in PARTNERS.items() if _named(dataset.column_names, seconds)]
    usual = _named(columns, WORD_COLUMNS if per_word else (), ["text"], paired, _TEXTS, WORD_COLUMNS)
    if not usual and TOKEN_IDS in dataset.column_names:
        return TOKEN_IDS
    labels = _named(columns, (*_LABELS, *_TAGS, *_OTHER_LABELS))
    others = [column for column in columns if column not in labels and not _BOOKKEEPING.fullmatch(column_key(column))]
    others = [] if usual else [column for column in others if not _holds_mappings(dataset, column)]
    return _only(task, "text", usual or [column for column in others if is_prose(dataset, column)] or others, dataset)


def infer_pair(task: Task, dataset: Dataset) -> str | None:
    partners = _named(_free_columns(task, dataset), *([name] for name in PARTNERS.get(column_key(task.text or ""), ())))
    return _only(task, "text_pair", partners, dataset) if partners else None


def infer_judged_pair(task: Task, dataset: Dataset) -> tuple[str, str | None]:
    """The text and its pair, under names that could also be a label's, and so are tried once that is known."""
    text, key = str(task.text), column_key(str(task.text))
    free = [name for name in _free_columns(task, dataset) if holds_text(dataset, name)]

    def varied(*names: str) -> list[str]:
        samples = {name: LabelColumn(dataset, name).sample.values() for name in _named(free, names)}
        return [name for name, cells in samples.items() if len(set(map(str, cells))) > 1]

    if column_key(str(task.label)) not in _SUBJECTS:
        if seconds := varied(f"{key}2", f"{key}_2", f"{key}_b", *(_ANSWERING if key in _ASKING else ())):
            return text, _only(task, "text_pair", seconds, dataset)
        if key == "text" and (firsts := varied(*_ASKING)):
            return _only(task, "text", firsts, dataset), text
    return text, None


def infer_label(task: Task, dataset: Dataset, per_word: bool) -> str:
    columns = _free_columns(task, dataset)
    name = column_key(task.name)
    scores = SCORE_COLUMNS if task.kind is not None and task.spec.name == "regression" else ()
    usual = _named(
        columns,
        [name],
        [f"{name}_{suffix}" for suffix in (*_LABELS, "tags")],
        _TAGS if per_word else scores,
        _LABELS,
        (*_TAGS, *_OTHER_LABELS),
    )
    others = [column for column in columns if not _BOOKKEEPING.fullmatch(column_key(column))]
    return _only(task, "label", usual or others, dataset)
