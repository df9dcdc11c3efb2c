"""Turn a dataset's texts and labels into a `TokenTable`, once."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..errors import UserError
from ..places import rows_in, source_name
from ..tasks import BLANK, BadCell, Task, input_columns, label_cells, words
from ..tasks.sequence_kind import Example, SequenceKind, text_of
from .table import TokenTable, target_column

_BATCH_ROWS = 2048
_NO_TOKEN = -1
_INPUTS = Example._fields[:4]

# Plain columns of inputs spare a few texts the cost of building a `Dataset`.
type Table = Dataset | Mapping[str, list[Any]]


def input_key(task: Task) -> tuple[Any, ...]:
    """Tasks with equal keys can read one tokenisation of a dataset."""
    if isinstance(task.spec, SequenceKind) or task.covariance_alignment:
        return (task.name,)
    # A long pair is cut in one way for tagging and in another for a whole row.
    return task.text, task.text_pair or None, task.max_length, bool(task.text_pair) and task.spec.per_word


def tokenize(
    dataset: Table, tasks: Sequence[Task], tokenizer: PreTrainedTokenizerBase, *, with_labels: bool = True
) -> TokenTable:
    """Tokenise the input that `tasks` share, and encode each task's labels."""
    return TokenTable(list(token_batches(dataset, tasks, tokenizer, with_labels=with_labels)), tasks)


def token_batches(
    dataset: Table, tasks: Sequence[Task], tokenizer: PreTrainedTokenizerBase, *, with_labels: bool = True
) -> Iterator[pa.RecordBatch]:
    for start in range(0, row_count(dataset), _BATCH_ROWS):
        stop = start + _BATCH_ROWS
        cells = {task.name: label_cells(task, dataset, start, stop) for task in tasks if with_labels}
        with _naming_rows(tasks[0], dataset, start):
            rows = _examples(dataset, start, stop, tasks, tokenizer, cells.get(tasks[0].name))
        rows = [row if row.input_ids else _placeholder(tokenizer, row) for row in rows]
        lists = {name: _list_array([getattr(row, name) for row in rows]) for name in _INPUTS}
        first_tokens = lists["words"].values.to_numpy()
        lists["words"] = pa.ListArray.from_arrays(lists["words"].offsets, np.maximum(first_tokens, 0))
        for task in tasks if with_labels else ():
            units = [len(row.words) if task.spec.per_word else 1 for row in rows]
            with _naming_rows(task, dataset, start):
                targets = task.spec.targets(task, cells[task.name], units)
            if rows[0].targets is not None:
                targets = np.array([unit for row in rows for unit in row.targets or ()], targets.dtype).reshape(
                    targets.shape
                )
            if task.spec.per_word:
                targets[first_tokens == _NO_TOKEN] = BLANK
            offsets = np.cumsum([0, *units]) * int(np.prod(targets.shape[1:]))
            lists[target_column(task)] = pa.ListArray.from_arrays(offsets.astype(np.int32), targets.reshape(-1))
        yield pa.record_batch(lists)


def row_count(dataset: Table) -> int:
    return len(next(iter(dataset.values()), ())) if isinstance(dataset, Mapping) else len(dataset)


def _as_dataset(dataset: Table) -> Dataset:
    return Dataset.from_dict(dataset) if isinstance(dataset, Mapping) else dataset


def input_cells(task: Task, dataset: Table, start: int = 0, stop: int | None = None) -> list[list[Any]]:
    if isinstance(dataset, Mapping):
        # Through Arrow, which refuses what a `Dataset` would, such as half a character.
        return [pa.array(dataset[column][start:stop]).to_pylist() for column in input_columns(task, list(dataset))]
    table = dataset.with_format("arrow")[start:stop]
    return [table[column].to_pylist() for column in input_columns(task, dataset.column_names)]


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
        return task.spec.encode(task, tokenizer, input_cells(task, dataset, start, stop), cells)
    if task.text == "input_ids":
        return _already_tokenized(_as_dataset(dataset).with_format("arrow")[start:stop], per_word)
    return (_encode_words if per_word else _encode_texts)(
        tokenizer, input_cells(task, dataset, start, stop), task.max_length
    )


@contextmanager
def _naming_rows(task: Task, dataset: Table, start: int) -> Iterator[None]:
    try:
        yield
    except BadCell as error:
        dataset = _as_dataset(dataset)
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


def _already_tokenized(table: pa.Table, per_word: bool) -> list[Example]:
    names = [name for name in ("input_ids", "token_type_ids", "attention_mask") if name in table.column_names]
    rows = []
    for row in table.select(names).to_pylist():
        mask = row.get("attention_mask") or [1] * len(row["input_ids"])
        kept = [token for token, visible in enumerate(mask) if visible]
        ids, types = ([row[name][token] for token in kept] if name in row else [] for name in _INPUTS[:2])
        tokens = np.where(mask, np.cumsum(mask) - 1, _NO_TOKEN).tolist() if per_word else []
        rows.append(Example(ids, types, [len(ids)], tokens))
    return rows


def _encode_texts(tokenizer: PreTrainedTokenizerBase, cells: list[list[Any]], max_length: int) -> list[Example]:
    texts = [[_text(cell) for cell in column] for column in cells]
    encoded = tokenizer(*texts, truncation=True, max_length=max_length, return_attention_mask=False)
    types = encoded.get("token_type_ids") or [[]] * len(texts[0])
    return [Example(ids, kinds, [len(ids)], []) for ids, kinds in zip(encoded["input_ids"], types, strict=True)]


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
    for encoding, ids, kinds, text, sentence in zip(
        encoded.encodings, encoded["input_ids"], types, texts, sentences, strict=True
    ):
        own = [token for token, sequence in enumerate(encoding.sequence_ids) if sequence == 0]
        begin, end = (own[0], own[-1] + 1) if own else (1, 1)
        firsts = _first_tokens(text, sentence, encoding.offsets[begin:end], begin)
        row = Example(ids, kinds, [len(ids)], firsts)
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
    if len(after) > allowed:  # a long second text gives way, but for its closing token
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
    return Example(ids, types, lengths, [moved[token] for token in row.words])
