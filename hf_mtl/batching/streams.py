"""An endless, resumable order of row numbers."""

import numpy as np


class TaskStream:
    """Passes over `rows`, each in an order that follows from the seed and its number. `cursor` is the whole state."""

    def __init__(self, rows: np.ndarray, seed: tuple[int, ...], *, shuffle: bool = True) -> None:
        self.rows = rows
        self.cursor = 0
        self._seed = seed
        self._shuffle = shuffle
        self._number = -1
        self._order = rows

    @property
    def size(self) -> int:
        return len(self.rows)

    def passes(self, count: int) -> np.ndarray:
        """The pass that each of the next rows belongs to."""
        return (self.cursor + np.arange(count)) // len(self.rows)

    def take(self, count: int) -> np.ndarray:
        """The next `count` rows, running on into the next pass where this one ends."""
        pieces = []
        while count:
            number, offset = divmod(self.cursor, len(self.rows))
            if self._shuffle and number != self._number:
                self._number, self._order = number, np.random.default_rng([*self._seed, number]).permutation(self.rows)
            pieces.append(self._order[offset : offset + count])
            self.cursor += len(pieces[-1])
            count -= len(pieces[-1])
        return np.concatenate(pieces)

    def sample(self, count: int, step: int) -> np.ndarray:
        """Random rows that leave the stream where it is."""
        return np.random.default_rng([*self._seed, step, 1]).choice(self.rows, count)

    def state(self) -> int:
        return self.cursor

    def restore(self, state: int) -> None:
        self.cursor = state
