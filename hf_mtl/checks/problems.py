"""A finding about the data or the settings, and how findings reach the user."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ..errors import UserError, raise_together

logger = logging.getLogger("hf_mtl")


@dataclass(frozen=True)
class Problem:
    """An error stops training, and a warning does not. `rows` are positions in the split's dataset."""

    message: str
    is_error: bool = True
    split: str | None = None
    rows: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.message


@contextmanager
def collecting(problems: list[Problem], where: str = "", split: str | None = None) -> Iterator[None]:
    """Note a `UserError` in `problems` and carry on after the block."""
    try:
        yield
    except UserError as error:
        problems.append(
            Problem(
                str(error) if not where or str(error).startswith(f"{where}, ") else f"{where}: {error}", split=split
            )
        )


def enforce(problems: Sequence[Problem]) -> None:
    """Log the warnings, then raise one `UserError` that lists every error."""
    for problem in problems:
        if not problem.is_error:
            logger.warning("%s", problem)
    raise_together([problem.message for problem in problems if problem.is_error])
