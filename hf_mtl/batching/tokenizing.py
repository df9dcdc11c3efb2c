"""Turn a dataset's texts and labels into a `TokenTable`, once."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..data.row_numbers import row_names, rows_in, select_rows, source_name
from ..errors import UserError
from ..tasks import BLANK, BadCell, Task, input_columns, label_cells, words
from ..tasks.cells import is_blank
from ..tasks.columns import column_cells, find_column
from ..tasks.kinds.sequence import Example, SequenceKind, cut_if, text_of, truncated
from .omissions import Omissions
from .table import TokenTable, target_column

_BATCH_ROWS = 2048
_NO_TOKEN = -1
_INPUTS = Example._fields[:4]

# Plain columns of inputs spare a few texts the cost of building a `Dataset`.
type Table = Dataset | Mapping[str, list[Any]]


class NumberedRows(dict[str, list[Any]]):
    """Some rows of a larger table, which messages call by their `numbers` there."""

    def __init__(self, columns: Mapping[str, list[Any]], numbers: Sequence[int]) -> None:
        super().__init__(columns)
        self.numbers = numbers


def input_key(task: Task) -> tuple[Any, ...]:
    """Tasks with equal keys can read one tokenisation of a dataset."""
    if isinstance(task.spec, SequenceKind) or task.covariance_alignment:
        return (task.name,)
    # A long pair is cut in one way for tagging and in another for a whole row.
    return task.text, task.text_pair or None, task.max_length, bool(task.text_pair) and task.spec.per_word


def tokenize(dataset: Table, tasks: Sequence[Task], tokenizer: PreTrainedTokenizerBase, **options: Any) -> TokenTable:
    """All of `token_batches` as one table."""
    return TokenTable(list(token_batches(dataset, tasks, tokenizer, **options)), tasks)


def token_batches(
    dataset: Table,
    tasks: Sequence[Task],
    tokenizer: PreTrainedTokenizerBase,
    *,
    with_labels: bool = True,
    omissions: Omissions | None = None,
) -> Iterator[pa.RecordBatch]:
    """Tokenise the input that `tasks` share, and encode each task's labels. Cut rows are counted in `omissions`."""
    for start in range(0, row_count(dataset), _BATCH_ROWS):
        stop = start + _BATCH_ROWS
        cells = {task.name: label_cells(task, dataset, start, stop) for task in tasks if with_labels}
        with _naming_rows(tasks[0], dataset, start):
            rows = _examples(dataset, start, stop, tasks, tokenizer, cells.get(tasks[0].name))
        if omissions is not None:
            _count(omissions, rows, tasks)
        rows = [row if row.input_ids else _placeholder(tokenizer, row) for row in rows]
        lists = {name: _list_array([getattr(row, name) for row in rows]) for name in _INPUTS}
        first_tokens = lists["words"].values.to_numpy()
        lists["words"] = pa.ListArray.from_arrays(lists["words"].offsets, np.maximum(first_tokens, 0))
        for task in tasks if with_labels else ():
            units = [len(row.words) if task.spec.per_word else 1 for row in rows]
            with _naming_rows(task, dataset, start):
                targets = task.spec.targets(task, cells[task.name], units)
            if rows[0].targets is not None:
                encoded = [unit for row in rows for unit in row.targets or ()]
                targets = np.array(encoded, targets.dtype).reshape(targets.shape)
            if task.spec.per_word:
                targets[first_tokens == _NO_TOKEN] = BLANK if targets.ndim == 1 else 0
            offsets = np.cumsum([0, *units]) * int(np.prod(targets.shape[1:]))
            lists[target_column(task)] = pa.ListArray.from_arrays(offsets.astype(np.int32), targets.reshape(-1))
        yield pa.record_batch(lists)


def _count(omissions: Omissions, rows: list[Example], tasks: Sequence[Task]) -> None:
    for row in (row for row in rows if row.omissions or len(row.lengths) > 1):
        for task in tasks:
            # A task that shares a tagger's tokens reads only the first window.
            for omission in {*row.omissions, *cut_if(task.spec.reads == "rows" and len(row.lengths) > 1)}:
                omissions.add(task, omission)


def row_count(dataset: Table) -> int:
    return len(next(iter(dataset.values()), ())) if isinstance(dataset, Mapping) else len(dataset)


def column_names(dataset: Table) -> list[str]:
    return list(dataset) if isinstance(dataset, Mapping) else dataset.column_names


def take_rows(dataset: Table, rows: Sequence[int]) -> Table:
    """Messages go on calling them by their first numbers."""
    if len(rows) == row_count(dataset):
        return dataset
    if not isinstance(dataset, Mapping):
        return select_rows(dataset, np.asarray(rows))
    columns = {name: [cells[row] for row in rows] for name, cells in dataset.items()}
    return NumberedRows(columns, [_number(dataset, row) for row in rows])


def _number(dataset: Table, row: int) -> int:
    return dataset.numbers[row] if isinstance(dataset, NumberedRows) else row


def input_cells(task: Task, dataset: Table, start: int = 0, stop: int | None = None) -> list[list[Any]]:
    return _cells(dataset, input_columns(task, column_names(dataset)), start, stop)


def _cells(dataset: Table, names: Sequence[str], start: int, stop: int | None) -> list[list[Any]]:
    if isinstance(dataset, Mapping):
        return [list(map(_python_value, dataset[name][start:stop])) for name in names]
    table = dataset.with_format("arrow")[start:stop]
    return [column_cells(table[name]) for name in names]


def _python_value(cell: Any) -> Any:
    cell = cell.tolist() if isinstance(cell, np.ndarray) else list(cell) if isinstance(cell, tuple) else cell
    try:
        (cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)).encode()
    except UnicodeEncodeError:  # JSON can spell a lone surrogate, which no tokenizer takes
        raise UserError(f"The text {cell!r:.80} holds half a character. Correct it in the input.") from None
    return None if isinstance(cell, float) and is_blank(cell) else cell


def _examples(
    dataset: Table,
    start: int,
    stop: int,
    tasks: Sequence[Task],
    tokenizer: PreTrainedTokenizerBase,
    cells: list[Any] | None,
) -> list[Example]:
    task, per_word = tasks[0], any(task.spec.per_word for task in tasks)
    assert task.max_length is not None
    if isinstance(task.spec, SequenceKind):
        if task.text == "input_ids":
            raise task.error(f"{task.spec.name} tokenises its own rows. Give it the texts.")
        found = {key: find_column(task, key, column_names(dataset)) for key in task.spec.optional_columns}
        optional = {key: _cells(dataset, [name], start, stop)[0] for key, name in found.items() if name}
        return task.spec.encode(task, tokenizer, input_cells(task, dataset, start, stop), cells, **optional)
    if task.text == "input_ids":
        names = [name for name in ("input_ids", "token_type_ids", "attention_mask") if name in column_names(dataset)]
        return _already_tokenized(dict(zip(names, _cells(dataset, names, start, stop), strict=True)), per_word)
    return (_encode_words if per_word else _encode_texts)(
        tokenizer, input_cells(task, dataset, start, stop), task.max_length
    )


@contextmanager
def _naming_rows(task: Task, dataset: Table, start: int) -> Iterator[None]:
    try:
        yield
    except BadCell as error:
        if isinstance(dataset, Mapping):
            place = f"the data, {row_names([_number(dataset, start + error.index)])}"
        else:
            place = f"{source_name(dataset, 'the data')}, {rows_in(dataset, [start + error.index])}"
        raise UserError(f"{place}: {task.error(f'{error}.')}") from None


def _list_array(cells: list[list[int]]) -> pa.ListArray:
    offsets = np.cumsum([0, *map(len, cells)], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, np.fromiter(chain.from_iterable(cells), np.int32, offsets[-1]))


def _text(cell: Any) -> str:
    return " ".join(words(cell)) if isinstance(cell, list) else text_of(cell)


def _placeholder(tokenizer: PreTrainedTokenizerBase, row: Example) -> Example:
    """An empty text under a tokenizer that adds no special tokens still needs one token to read."""
    types = [0] if "token_type_ids" in tokenizer.model_input_names else []
    return Example([tokenizer.eos_token_id or tokenizer.pad_token_id], types, [1], row.words, row.targets)


def _already_tokenized(columns: dict[str, list[Any]], per_word: bool) -> list[Example]:
    rows = []
    for row in (dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)):
        mask = row.get("attention_mask") or [1] * len(row["input_ids"])
        kept = [token for token, visible in enumerate(mask) if visible]
        ids, types = ([row[name][token] for token in kept] if name in row else [] for name in _INPUTS[:2])
        tokens = np.where(mask, np.cumsum(mask) - 1, _NO_TOKEN).tolist() if per_word else []
        rows.append(Example(ids, types, [len(ids)], tokens))
    return rows


def _encode_texts(tokenizer: PreTrainedTokenizerBase, cells: list[list[Any]], max_length: int) -> list[Example]:
    texts = [[_text(cell) for cell in column] for column in cells]
    encoded, cut = truncated(tokenizer, max_length, *texts)
    types = encoded.get("token_type_ids") or [[]] * len(texts[0])
    rows = zip(encoded["input_ids"], types, cut, strict=True)
    return [Example(ids, type_ids, [len(ids)], [], None, cut_if(is_cut)) for ids, type_ids, is_cut in rows]


def _encode_words(tokenizer: PreTrainedTokenizerBase, cells: list[list[Any]], max_length: int) -> list[Example]:
    """Words are tokenised as running text, as the stock pipeline will see them, and found again by offset."""
    sentences = [[] if cell is None else words(cell) for cell in cells[0]]
    texts = [
        cell if isinstance(cell, str) and cell.split() == sentence else " ".join(sentence)
        for cell, sentence in zip(cells[0], sentences, strict=True)
    ]
    pairs = [[_text(cell) for cell in column] for column in cells[1:]]
    encoded = tokenizer(texts, *pairs, truncation=False, return_attention_mask=False, verbose=False)
    types = encoded.get("token_type_ids") or [[]] * len(texts)
    rows = []
    for encoding, ids, type_ids, text, sentence in zip(
        encoded.encodings, encoded["input_ids"], types, texts, sentences, strict=True
    ):
        inside = [token for token, sequence in enumerate(encoding.sequence_ids) if sequence == 0]
        begin, end = (inside[0], inside[-1] + 1) if inside else (1, 1)
        firsts = _first_tokens(text, sentence, encoding.offsets[begin:end], begin)
        row = Example(ids, type_ids, [len(ids)], firsts)
        rows.append(row if len(ids) <= max_length else _windows(row, begin, end, max_length))
    return rows


def _first_tokens(text: str, sentence: list[str], offsets: list[tuple[int, int]], begin: int) -> list[int]:
    ends = [end for _, end in offsets]
    firsts = []
    cursor = taken = 0
    for word in sentence:
        start = text.index(word, cursor)
        cursor = start + len(word)
        token = bisect_right(ends, start)
        found = word and token < len(offsets) and offsets[token][0] < cursor
        if found and token > taken and offsets[token - 1][1] == start and not text[slice(*offsets[token - 1])].strip():
            token -= 1  # a bare word marker opens the word, as in `word_ids`
        taken = token + 1 if found else taken
        firsts.append(begin + token if found else _NO_TOKEN)
    return firsts


def _windows(row: Example, begin: int, end: int, max_length: int) -> Example:
    """Cut the tokens from `begin` to `end` into sequences, each between the tokens before and after them."""
    before, after = list(range(begin)), list(range(end, len(row.input_ids)))
    allowed = max(max_length - end, max_length // 2 - begin, 1)
    if is_cut := len(after) > allowed:  # a long second text gives way, but for its closing token
        after = after[: allowed - 1] + after[-1:]
    room = max(max_length - len(before) - len(after), 1)
    firsts = [token for token in row.words if token != _NO_TOKEN]
    tokens: list[int] = []
    lengths = []
    moved = {_NO_TOKEN: _NO_TOKEN}
    start, word = begin, 0
    while True:
        stop = min(start + room, end)
        next_word = bisect_left(firsts, stop)
        moved.update({token: len(tokens) + begin + token - start for token in firsts[word:next_word]})
        tokens += [*before, *range(start, stop), *after]
        lengths.append(len(before) + stop - start + len(after))
        if next_word == len(firsts):
            break
        start, word = firsts[next_word], next_word
    ids, types = (
        [values[token] for token in tokens] if values else [] for values in (row.input_ids, row.token_type_ids)
    )
    return Example(ids, types, lengths, [moved[token] for token in row.words], None, cut_if(is_cut))
