"""The file that a comparison or a grouping ends with."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import UserError
from ..storage.atomic_folder import locked
from ..storage.formats import DamagedFileError, read_json

COMPARISON, GROUPING = "comparison.json", "grouping.json"
_KEYS = {COMPARISON: {"winner", "variants", "output_dir"}, GROUPING: {"serving", "models", "output_dir"}}


@contextmanager
def locked_result(path: Path) -> Iterator[None]:
    """Keep other runs out of the file's folder. A file of that name is refused unless it is an earlier result."""
    with locked(path.parent):
        is_ours = not path.exists()
        with suppress(DamagedFileError):
            is_ours = is_ours or _KEYS[path.name] <= read_json(path).keys()
        if not is_ours:
            raise UserError(f"{path} exists and is not as hf-mtl writes it. Move it, or choose another output_dir.")
        yield
