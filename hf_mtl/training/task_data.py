"""Match a run's tasks with its datasets."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache, partial
from os import PathLike
from typing import Any

from datasets import Dataset, Value

from ..batching.collating import CollatedRows, Features
from ..batching.masking import mask_tokens
from ..batching.relabelling import ConcatenatedRows
from ..batching.rows import RowSource
from ..batching.sources import DataSource
from ..batching.tokenizing import input_key
from ..batching.weighting import WeightedRows
from ..checks.merging import merged
from ..checks.streams import NOT_STREAMED, resolve_streamed_labels
from ..data.header import COMPARED_ROWS, refuse_data_as_names
from ..data.reading import as_dataset
from ..data.streaming import Stream, as_stream, open_stream, stream_of
from ..errors import UserError, unknown
from ..gradients.process_group import ProcessGroup
from ..tasks import Task, check_names, infer_task, label_cells, load_metrics, resolve_task
from ..tasks.kinds.sequence import SequenceKind, text_of
from ..tasks.row_weights import row_weights
from ..tasks.unlabelled import unlabelled_inputs
from ..tasks.votes import read_votes
from .streamed import TokenisedStream, first_rows, naming
from .tokens import Tokenizer

logger = logging.getLogger("hf_mtl")

_SOLE_TASK = "task"
_FIXED_BY_TRAINING = ("kind", "labels", "pooling")
_OF_THE_DATA: dict[str, Any] = dict.fromkeys(("votes", "annotator", "row_weight"))  # other data may lack them


def declared_tasks(
    tasks: Sequence[Task] | None,
    train_dataset: Any,
    saved: Sequence[Task],
    max_length: int | None = None,
    *,
    trains: bool = True,
) -> list[Task]:
    """The run's tasks as the user describes them, filled in from the saved model's tasks of the same names."""
    saved = [dataclasses.replace(task, **_OF_THE_DATA) for task in saved] if trains else saved
    known = {task.name: dataclasses.replace(task, max_length=max_length or task.max_length) for task in saved}
    if tasks is None:
        names = list(train_dataset) if isinstance(train_dataset, Mapping) else list(known) or [_SOLE_TASK]
        refuse_splits(names)
        tasks = [known.get(name) or Task(name) for name in names]
    if not tasks or not all(isinstance(task, Task) for task in tasks):
        raise UserError('tasks must be a list of one or more Task objects, such as [Task("intent")].')
    check_names(tasks)
    return [_continued(task, known[task.name]) if task.name in known else task for task in tasks]


def refuse_splits(names: list[str]) -> None:
    if "train" in names and {"validation", "test", "dev", "valid"} & set(names):
        raise UserError(f"train_dataset holds the splits {names}, which would each be a task. Pass its ['train'].")


def _continued(task: Task, saved: Task) -> Task:
    unset = [field.name for field in dataclasses.fields(task) if getattr(task, field.name) is None]
    unset += [name for name in ("prefix", "covariance_alignment") if not getattr(task, name)]
    if saved.label == saved.text:  # it learned no prompts, so the new data decides
        unset = [name for name in unset if name != "prompt_format"]
    task = dataclasses.replace(task, **{name: getattr(saved, name) for name in unset})
    for name in ("kind",) if saved.kind == "regression" else _FIXED_BY_TRAINING:
        if task.to_json()[name] != saved.to_json()[name]:
            raise task.error(f"the model's head was trained with other `{name}`. Leave it out, or rename the task.")
    return task


def by_task(what: str, given: Any, tasks: Sequence[Task]) -> dict[str, Any]:
    """An argument that is keyed by task name, or is one value for all tasks."""
    names = [task.name for task in tasks]
    if not isinstance(given, Mapping):
        return {} if given is None else dict.fromkeys(names, given)
    for name in given:
        if name not in names:
            raise unknown(f"task in {what}:", name, names)
    return {name: given[name] for name in names if given.get(name) is not None}


def datasets_by_task(
    what: str, given: Any, tasks: Sequence[Task], read: Callable[[Stream], Dataset] = Stream.whole
) -> dict[str, Dataset]:
    """Tasks that were given the same object get the same `Dataset`."""
    sources, converted = by_task(what, given, tasks), {}
    for task in (task for task in tasks if task.name in sources and id(sources[task.name]) not in converted):
        source, dataset = sources[task.name], None
        with naming(task):
            if stream := source if isinstance(source, Stream) else as_stream(source):
                dataset = read(stream)
        converted[id(source)] = as_dataset(source) if dataset is None else dataset
    return {name: converted[id(source)] for name, source in sources.items()}


def training_by_task(
    given: Any, tasks: Sequence[Task], process_group: ProcessGroup, *, streaming: bool
) -> dict[str, Dataset]:
    """A stream's first rows stand for it."""
    sources, opened = by_task("train_dataset", given, tasks), cache(open_stream)
    for task in (task for task in tasks if isinstance(sources.get(task.name), str | PathLike)):
        if streaming if task.streaming is None else task.streaming:
            sources[task.name] = opened(sources[task.name])
    return datasets_by_task("train_dataset", sources, tasks, partial(first_rows, process_group=process_group))


def trusted_by_task(given: Any, tasks: Sequence[Task]) -> dict[str, Dataset]:
    """A task may have a list of datasets, which is told from a list of rows by what it holds."""
    found = {}
    for task in (task for task in tasks if task.name in by_task("trusted_dataset", given, tasks)):
        data = given[task.name] if isinstance(given, Mapping) else given
        several = isinstance(data, list | tuple) and data and not any(isinstance(one, Mapping | None) for one in data)
        found[task.name] = merged(task, [as_dataset(one) for one in (data if several else [data])])
    return found


def unlabelled_by_task(given: Any, tasks: Sequence[Task]) -> dict[str, Dataset]:
    datasets = datasets_by_task("unlabeled_dataset", given, tasks)
    return {task.name: unlabelled_inputs(task, datasets[task.name]) for task in tasks if task.name in datasets}


def require_data(task: Task, train: Collection[str]) -> None:
    if task.weight and task.name not in train:
        raise task.error(f"train_dataset has only {', '.join(train)}. Add its data, or set its weight to 0.")


def nothing_trained() -> UserError:
    return UserError("Every task has weight 0, so nothing would be trained. Give one a weight above 0.")


def resolved_tasks(tasks: Sequence[Task], train: Mapping[str, Dataset], other: Mapping[str, Dataset]) -> list[Task]:
    resolved = []
    for task in tasks:
        if train:
            require_data(task, train)
        if task.name in train or (task.name in other and not (task.kind and task.text and task.label)):
            dataset = train[task.name] if task.name in train else other[task.name]
            try:
                if not (task.text and task.label):
                    _refuse_data_as_names(dataset)
                if stream_of(dataset):
                    task = resolve_streamed_labels(infer_task(task, dataset), dataset)
                else:
                    task = resolve_task(task, dataset)
            except UserError as error:
                where = dataset.info.description
                is_new = where and "\n" not in where and not str(error).startswith(f"{where}, ")
                raise UserError(f"{where}: {error}" if is_new else error) from None
        elif not (task.kind and task.text):
            raise task.error("there is no data to infer it from. Pass train_dataset.")
        load_metrics(task)
        resolved.append(task)
    return resolved


def _refuse_data_as_names(dataset: Dataset) -> None:
    """pandas and `load_dataset` take a file's first row as its header, whatever it holds."""
    if all(isinstance(feature, Value) for feature in dataset.features.values()):
        rows = [list(map(text_of, row.values())) for row in dataset.with_format("arrow")[:COMPARED_ROWS].to_pylist()]
        refuse_data_as_names(dataset.column_names, rows, "the column names", "Load the file again, naming its columns.")


def sharing_input(tasks: Iterable[Task], datasets: Mapping[str, Dataset], *keys: Any) -> list[list[Task]]:
    """Groups of tasks that read the same columns of the same dataset, and agree on each of the `keys` functions."""
    groups: dict[Any, list[Task]] = {}
    for task in tasks:
        if task.name in datasets:
            # Each `DatasetDict` lookup or `with_format` makes another object of the same rows.
            identity = stream_of(datasets[task.name]) or datasets[task.name]._fingerprint
            groups.setdefault((identity, input_key(task), *(key(task) for key in keys)), []).append(task)
    return list(groups.values())


def sources(
    tokenizer: Tokenizer,
    tasks: Sequence[Task],
    datasets: Mapping[str, Dataset],
    collators: Mapping[str, Any],
    noisy: Collection[str] = (),
    unlabelled: Mapping[str, Dataset] | None = None,
) -> list[DataSource]:
    """Tokenise the rows of each group of tasks once. A noisy task draws rows by its own rules, so it stays alone."""
    unlabelled = unlabelled or {}
    alone = {*collators, *noisy, *unlabelled, *(task.name for task in tasks if task.has_votes)}
    found = []
    for group in sharing_input(
        tasks, datasets, lambda task: task.batch_size, lambda task: task.name in alone and task.name
    ):
        first, dataset = group[0], datasets[group[0].name]
        table, collator = tokenizer(dataset, group), collators.get(first.name)
        if first.spec.masks_tokens and first.name in noisy:
            raise first.error("masked_lm has no labels that could be wrong. Give it no trusted rows.")
        if (
            collator
            and first.spec.per_word
            and (first.has_votes or first.name in unlabelled or first.label_format == "probabilities")
        ):
            raise first.error(
                "a data_collator needs one tag a word: no votes, soft labels or unlabelled rows. Give none."
            )
        source = DataSource(_collated(table, first, collator), group)
        if first.spec.masks_tokens:
            source.mask = partial(mask_tokens, tokenizer=tokenizer.tokenizer)
        if weights := {task.name: row_weights(task, dataset) for task in group if task.row_weight}:
            source.rows = WeightedRows(source.rows, weights)
        if first.has_votes:
            source.votes = {first.name: read_votes(first, dataset, table.targets(first.name))}
            source.unlabelled = any(cell is None for cell in label_cells(first, dataset))
        if stream := stream_of(dataset):
            if first.name in unlabelled:
                raise first.error(f"learning from unlabelled data {NOT_STREAMED} Leave it out.")
            collated = partial(_collated, task=first, collator=collator)
            source.stream = TokenisedStream(
                stream, dataset.column_names, group, tokenizer.tokenizer, tokenizer.process_group, collated
            )
            logger.info("%s: streamed. It was inferred and checked on its first %d rows.", first.name, len(dataset))
        if first.name in unlabelled:
            more = _collated(tokenizer(unlabelled[first.name], group, "unlabelled"), first, collator)
            source.rows, source.unlabelled = ConcatenatedRows(source.rows, more), True
        found.append(source)
        if len(group) > 1:
            logger.info("%s share their rows and encoder pass.", " and ".join(task.name for task in group))
    return found


def trusted_rows(
    tokenizer: Tokenizer, tasks: Sequence[Task], datasets: Mapping[str, Dataset], collators: Mapping[str, Any]
) -> dict[str, RowSource]:
    """Each weighs 1, and has one label."""
    return {
        task.name: _collated(tokenizer(datasets[task.name], [task]), task, collators.get(task.name))
        for task in tasks
        if task.name in datasets
    }


def _collated(table: RowSource, task: Task, collator: Any) -> RowSource:
    if collator and isinstance(task.spec, SequenceKind):
        raise task.error(f"{task.spec.name} lays out its own rows. Give it no data_collator.")
    return CollatedRows(Features(table, task), collator, task) if collator else table
