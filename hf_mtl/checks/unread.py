"""Find the columns that look like a task's input or labels, but that it does not read."""

from collections.abc import Collection, Iterator

from datasets import Dataset

from ..data.tag_schemes import entity_types, marks_entities
from ..data.word_counts import reads_as_prose
from ..tasks import Task, input_columns, words
from ..tasks.answers import TALLIED
from ..tasks.cells import as_nested
from ..tasks.classes import TOKEN_IDS
from ..tasks.infer.columns import holds_text
from ..tasks.scan import LabelColumn


def unread_columns(task: Task, dataset: Dataset, label_columns: Collection[str | None]) -> Iterator[tuple[str, bool]]:
    """Each such column's name, and whether it holds tags instead of prose."""
    inputs = input_columns(task, dataset.column_names)
    if task.text == TOKEN_IDS:
        return
    for name in dataset.column_names:
        if name in (*inputs, TALLIED) or name in label_columns or not holds_text(dataset, name):
            continue
        sample = LabelColumn(dataset, name).sample
        tags = {word for cell in sample.values() for word in words(cell)}
        if marks_entities(tags):
            if task.spec.tags_words and entity_types(tags) & entity_types(task.labels or ()):
                yield name, True
        elif task.text_pair != "":
            texts = {row: cell for row, cell in sample.items() if isinstance(as_nested(cell), str)}
            texts = {row: text for row, text in texts.items() if text not in (task.labels or ())}
            if reads_as_prose(list(texts.values())) and not _repeats_input(dataset, inputs, texts):
                yield name, False


def _repeats_input(dataset: Dataset, inputs: list[str], texts: dict[int, str]) -> bool:
    """Such as a sentence beside its words."""

    def letters(cell: object) -> str:
        return "".join(filter(str.isalnum, "".join(words(cell)).casefold()))

    read = dataset.select_columns(inputs).with_format(None)[list(texts)]
    rows = zip(texts.values(), *read.values(), strict=True)
    return sum(letters(text) in map(letters, cells) for text, *cells in rows) > 0.9 * len(texts)
