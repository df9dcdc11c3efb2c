"""Tokenise each dataset once on each machine."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain

import pyarrow as pa
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from ..batching.omissions import Omissions
from ..batching.table import TokenTable
from ..batching.tokenizing import token_batches, tokenize
from ..data.row_numbers import source_name
from ..errors import UserError
from ..gradients.process_group import ProcessGroup
from ..tasks import Task


class Tokenizer:
    """Tokens go to a mapped file if the dataset is on disk, or if several ranks would each hold a copy."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, process_group: ProcessGroup, local_rank: int, folder: str
    ) -> None:
        self.tokenizer = tokenizer
        self.process_group = process_group
        self._writer = process_group.rank - local_rank  # the first rank on this machine
        self._folder = folder

    def __call__(self, dataset: Dataset, tasks: Sequence[Task], split: str | None = "training") -> TokenTable:
        """Rows that are cut are reported as rows of the `split`, if one is named."""
        omissions = Omissions()
        table = self._table(dataset, tasks, omissions)
        if split and self.process_group.rank == 0:
            source = source_name(dataset, "")
            omissions.report(len(dataset), f"{split} rows" + f" from {source}" * bool(source))
        return table

    def _table(self, dataset: Dataset, tasks: Sequence[Task], omissions: Omissions) -> TokenTable:
        if self.process_group.size == 1 and not dataset.cache_files:
            return tokenize(dataset, tasks, self.tokenizer, omissions=omissions)
        path, problem = None, None
        try:
            if self.process_group.rank == self._writer:
                os.makedirs(self._folder, exist_ok=True)
                handle, path = tempfile.mkstemp(".arrow", "_tokens", self._folder)
                os.close(handle)
                try:
                    self._write(path, dataset, tasks, omissions)
                except UserError as error:  # the other ranks are waiting, and must stop too
                    problem = error
            written, problem = self.process_group.gather((path, problem))[self._writer]
            if problem is not None:
                raise problem
            table = TokenTable(list(pa.ipc.open_stream(pa.memory_map(written))), tasks)
            self.process_group.gather(None)
            return table
        finally:
            # The mapping outlives the name, so not even a kill leaves users' tokens behind. Windows keeps the file.
            if path is not None:
                with suppress(PermissionError):
                    os.unlink(path)

    def _write(self, path: str, dataset: Dataset, tasks: Sequence[Task], omissions: Omissions) -> None:
        batches = token_batches(dataset, tasks, self.tokenizer, omissions=omissions)
        first = next(batches)
        with pa.ipc.new_stream(path, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write_batch(batch)
