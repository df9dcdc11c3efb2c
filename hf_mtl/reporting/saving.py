"""Write results whole or not at all."""

import json
import uuid
from pathlib import Path
from typing import Any

from pydantic_core import to_json


def write_whole(path: Path, text: str) -> None:
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> dict[str, Any]:
    """Returns what a reader will find there: plain values, with null for a number that is not finite."""
    text = to_json(content, indent=2, inf_nan_mode="null").decode()
    write_whole(path, text + "\n")
    return json.loads(text)
