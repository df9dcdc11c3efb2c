"""An endless, resumable order of a stream's rows, of which only the present blocks are in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from ..data.streaming import Position
from .rows import RowSource


@dataclass
class Block:
    """Some consecutive rows of a stream, tokenised."""

    position: Position
    tokens: pa.RecordBatch
    weights: dict[str, np.ndarray]  # by task
    labelled: np.ndarray  # the rows that some task can learn from; never none
    fingerprint: str


class BlockSource(Protocol):
    @property
    def size(self) -> int | None: ...

    def blocks(self, start: Position, fingerprint: str | None, *, shuffle: bool) -> Iterator[Block]:
        """Without end. The first has the `fingerprint`, if one is given."""
        ...

    def rows(self, blocks: Sequence[Block]) -> RowSource:
        """The blocks' rows, end to end."""
        ...


class BlockStream:
    """As `TaskStream`, but rows are shuffled within each block, and their numbers count in `window`."""

    window: RowSource

    def __init__(self, source: BlockSource, seed: tuple[int, ...], *, shuffle: bool = True) -> None:
        self.size = source.size
        self._source, self._seed, self._shuffle = source, seed, shuffle
        self._blocks = source.blocks(Position(), None, shuffle=shuffle)
        self._held: list[Block] = []
        self._order = np.zeros(0, np.int64)  # of the last block's rows
        self._offset = self._taken = 0

    def passes(self, count: int) -> np.ndarray:
        """For each of the next rows, a number that is another whenever the row comes again."""
        return self._taken + np.arange(count)

    def take(self, count: int) -> np.ndarray:
        self._taken += count
        self._held, pieces, first = self._held[-1:], [], 0
        while count:
            if self._offset == len(self._order):
                first = sum(block.tokens.num_rows for block in self._held)
                self._next_block()
            pieces.append(first + self._order[self._offset : self._offset + count])
            self._offset += len(pieces[-1])
            count -= len(pieces[-1])
        self.window = self._source.rows(self._held)
        return np.concatenate(pieces)

    def sample(self, count: int, step: int) -> np.ndarray:
        """Random rows of the present block."""
        if not self._held:
            self._next_block()
        self.window = self._source.rows(self._held[-1:])
        return np.random.default_rng([*self._seed, step, 1]).choice(self._order, count)

    def _next_block(self) -> None:
        self._held.append(block := next(self._blocks))
        random = np.random.default_rng([*self._seed, block.position.epoch, block.position.row])
        self._order, self._offset = random.permutation(block.labelled) if self._shuffle else block.labelled, 0

    def state(self) -> dict[str, Any] | None:
        if not self._held:
            return None
        block = self._held[-1]
        return {"block": asdict(block.position), "fingerprint": block.fingerprint, "at": [self._offset, self._taken]}

    def restore(self, state: dict[str, Any] | None) -> None:
        if state is not None:
            self._blocks = self._source.blocks(Position(**state["block"]), state["fingerprint"], shuffle=self._shuffle)
            self._next_block()
            self._offset, self._taken = state["at"]
