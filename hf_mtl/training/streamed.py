"""Train on streams. The first rank reads and tokenises them, so all ranks agree on the rows and on any failure."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, count
from typing import Any

import numpy as np
from datasets import Dataset

from ..batching.blocks import Block
from ..batching.rows import RowSource
from ..batching.sources import DataSource
from ..batching.table import TokenTable
from ..batching.tokenizing import token_batches
from ..batching.weighting import WeightedRows
from ..checks.streams import NOT_STREAMED, check_block
from ..data.streaming import Position, Stream, standing_for, with_names
from ..errors import UserError
from ..gradients.process_group import ProcessGroup
from ..noise import Masking, Projection
from ..noise.base import NoNoiseMethod
from ..step.noisy_tasks import NoisyTask
from ..tasks import Task
from ..tasks.row_weights import row_weights

logger = logging.getLogger("hf_mtl")


@contextmanager
def naming(task: Task) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if "Task '" in str(error):
            raise
        raise task.error(str(error)) from error.__cause__


def _from_first_rank[T](process_group: ProcessGroup, compute: Callable[[], T]) -> T:
    try:
        found = compute() if process_group.rank == 0 else None
    except UserError as error:
        process_group.broadcast(UserError(str(error)))
        raise
    shared = process_group.broadcast(found)
    if isinstance(shared, UserError):
        raise shared
    return found if process_group.rank == 0 else shared  # type: ignore[return-value]


def first_rows(stream: Stream, process_group: ProcessGroup) -> Dataset:
    return standing_for(stream, _from_first_rank(process_group, stream.first_rows))


class TokenisedStream:
    """The `BlockSource` of the tasks that share a stream's input. `collated` applies their collator, if any."""

    def __init__(
        self,
        stream: Stream,
        columns: Sequence[str],
        tasks: Sequence[Task],
        tokenizer: Any,
        process_group: ProcessGroup,
        collated: Callable[[RowSource], RowSource],
    ) -> None:
        self.size = stream.size
        self._stream, self._columns, self._tasks = stream, columns, tasks
        self._tokenizer, self._process_group, self._collated = tokenizer, process_group, collated
        self._warned: set[tuple[str, str]] = set()

    def blocks(self, start: Position, fingerprint: str | None, *, shuffle: bool) -> Iterator[Block]:
        blocks = self._endless(start, fingerprint, shuffle)
        while True:
            yield _from_first_rank(self._process_group, partial(next, blocks))

    def rows(self, blocks: Sequence[Block]) -> RowSource:
        rows = self._collated(TokenTable([block.tokens for block in blocks], self._tasks))
        weights = {name: np.concatenate([block.weights[name] for block in blocks]) for name in blocks[0].weights}
        return WeightedRows(rows, weights) if weights else rows

    def _endless(self, start: Position, fingerprint: str | None, shuffle: bool) -> Iterator[Block]:
        with naming(self._tasks[0]):
            if fingerprint is not None:
                yield from self._resumed(start, fingerprint, shuffle)
            for epoch in count(start.epoch + (fingerprint is not None)):
                blocks = self._epoch(Position(epoch), shuffle)
                if (first := next(blocks, None)) is None:
                    raise UserError(
                        f"{self._stream.where} gave no labelled row when it was read again. A stream starts over "
                        "when it ends, so it must give its rows each time."
                    )
                yield first
                del first
                yield from blocks

    def _resumed(self, start: Position, fingerprint: str, shuffle: bool) -> Iterator[Block]:
        """A dataset's own state is not always exact: it leaves out the rows in a shuffle buffer."""
        if start.state is not None:
            with suppress(UserError):
                blocks = self._epoch(start, shuffle)
                if (first := next(blocks, None)) and first.fingerprint == fingerprint:
                    return chain([first], blocks)
        if start.row:
            logger.info(
                "%s: reading %s rows again, to find the place to resume.", self._tasks[0].name, f"{start.row:,}"
            )
        blocks = self._epoch(replace(start, state=None), shuffle)
        if (first := next(blocks, None)) and first.fingerprint == fingerprint:
            return chain([first], blocks)
        raise UserError(
            f"cannot resume, since {self._stream.where} now has other rows after its first {start.row:,}. Restore "
            "them, give any shuffling a seed, or start a new run."
        )

    def _epoch(self, start: Position, shuffle: bool) -> Iterator[Block]:
        for position, rows in self._stream.blocks(start, shuffle=shuffle):
            if len((block := self._tokenised(position, with_names(rows, self._columns))).labelled):
                yield block

    def _tokenised(self, position: Position, dataset: Dataset) -> Block:
        for task in self._tasks:
            for sort, problem in check_block(task, dataset).items():
                if position.row and (task.name, sort) not in self._warned:  # the first block was checked beforehand
                    self._warned.add((task.name, sort))
                    logger.warning("%s Later such rows are not reported.", problem)
        [tokens] = token_batches(dataset, self._tasks, self._tokenizer)
        weights = {task.name: row_weights(task, dataset) for task in self._tasks if task.row_weight}
        rows = WeightedRows(TokenTable([tokens], self._tasks), weights)
        labelled, _ = DataSource(rows, self._tasks).find_labelled()
        return Block(position, tokens, weights, labelled, rows.fingerprint()[:16])


def refuse_relabelling(sources: Sequence[DataSource], noisy_tasks: Sequence[NoisyTask]) -> None:
    for noisy in noisy_tasks:
        if sources[noisy.source].stream and not isinstance(noisy.method, NoNoiseMethod | Masking | Projection):
            raise noisy.task.error(
                f"noise_method {noisy.method.name!r} relabels the training rows, and so {NOT_STREAMED} "
                "Choose 'none', 'projection' or 'masking'."
            )
