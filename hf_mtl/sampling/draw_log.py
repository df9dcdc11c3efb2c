"""What each step drew, with what chance, and at what loss. Runs save it beside the model."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from ..errors import UserError
from ..storage.atomic_write import atomic_path
from ..storage.formats import FORMAT_VERSION, check_version

FILE_NAME = "draws.jsonl"


class Draw(NamedTuple):
    step: int
    task: str
    draws: int
    probability: float  # the task's expected part of its pool's draws; 1 if every step takes it
    loss: float


def write_draws(folder: Path, draws: Iterable[Draw]) -> None:
    with atomic_path(folder / FILE_NAME) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(draw._asdict() | {"format_version": FORMAT_VERSION}) + "\n" for draw in draws)


def read_draws(folder: Path) -> list[Draw]:
    path, reader = folder / FILE_NAME, TypeAdapter(Draw)
    try:
        lines = (check_version(path, json.loads(line)) for line in path.read_bytes().splitlines())
        return list(map(reader.validate_python, lines))
    except UserError:
        raise
    except OSError, ValueError:
        raise UserError(f"{path} is missing or damaged. Name the folder of a run that was trained and saved.") from None
