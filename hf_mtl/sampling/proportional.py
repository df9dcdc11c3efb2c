"""Draw tasks by their number of batches, so that all get through their rows at the same pace."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..errors import UserError, unknown
from .base import Arm, DrawingSampler


@dataclass
class Proportional(DrawingSampler):
    name = "proportional"

    sizes: dict[str, int] | None = field(default=None, kw_only=True)  # rows by task, in place of those counted

    def check(self, arms: Sequence[Arm]) -> None:
        names = [arm.name for arm in arms]
        for name, rows in (self.sizes or {}).items():
            if name not in names:
                raise unknown("task in `sizes`:", name, names)
            self._require(rows > 0, "sizes", "above 0")
        if unsized := [arm.name for arm in arms if len(arms) > 1 and not self._rows(arm)]:
            raise UserError(
                f"Sampler {self.name!r} needs the size of task {unsized[0]!r}, which is a stream. Give it as "
                f"{{name: {self.name}, sizes: {{{unsized[0]}: ROWS}}}}, or choose another sampler."
            )

    def _rows(self, arm: Arm) -> int | None:
        return (self.sizes or {}).get(arm.name, arm.rows)

    def probabilities(self) -> np.ndarray:
        return np.array([(self._rows(arm) or 1) / arm.batch_rows for arm in self.arms])
