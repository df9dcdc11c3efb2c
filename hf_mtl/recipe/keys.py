"""The keys that a recipe may have, read from the dataclasses' source: importing them takes seconds."""

import ast
from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ..errors import unknown

SPLITS = ("train", "validation", "test", "trusted")


def setting_keys() -> list[str]:
    stock = _fields("transformers", "training_args.py", "TrainingArguments")
    own = ["model_name_or_path", "validation_share", "peft_config"]
    return [*stock, *_fields("hf_mtl", "config.py", "MultiTaskConfig"), *own]


def task_keys() -> list[str]:
    return [*_fields("hf_mtl", "tasks/task.py", "Task"), *SPLITS]


def unknown_keys(where: str, given: Iterable[Any], known: list[str]) -> list[str]:
    """A message for each key that is not known."""
    return [str(unknown(f"key in {where}:", key, known)) for key in [key for key in given if key not in known][:20]]


@cache
def _fields(package: str, file: str, name: str) -> list[str]:
    spec = find_spec(package)
    assert spec is not None and spec.origin is not None
    module = ast.parse(Path(spec.origin).parent.joinpath(file).read_bytes())
    (definition,) = (node for node in module.body if isinstance(node, ast.ClassDef) and node.name == name)
    fields = (node for node in definition.body if isinstance(node, ast.AnnAssign))
    return [ast.unparse(node.target) for node in fields if "ClassVar" not in ast.unparse(node.annotation)]
