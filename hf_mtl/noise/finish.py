"""A last, brief stage on the trusted rows."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from ..choices import build
from ..errors import unknown
from .base import Labels, Lesson


@dataclass
class Finish:
    epochs: PositiveFloat = 16
    batch_size: PositiveInt = 32
    learning_rate_factor: PositiveFloat = 0.5

    def lesson(self, labels: Labels) -> Lesson:
        return Lesson(labels.trusted_rows, batch_size=min(self.batch_size, len(labels.trusted_rows)))

    def steps(self, labels: Labels) -> int:
        return math.ceil(self.epochs * max(len(labels.trusted_rows) / self.batch_size, 1))


def trusted_finish(choice: Any) -> Finish | None:
    """From `none`, `true`, a mapping of settings or an object."""
    if isinstance(choice, Finish):
        return choice
    if isinstance(choice, Mapping):
        return build("trusted_finish", Finish, choice)
    switches = {"none": False, "false": False, "off": False, "true": True, "on": True}
    if str(choice).lower() not in switches:
        raise unknown("trusted_finish", choice, ["auto", "none", "true", "{epochs: …}"])
    return Finish() if switches[str(choice).lower()] else None
