"""Read YAML safely, within limits."""

from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from ..data.files import require_path
from ..errors import UserError
from ..limits import MAX_RECIPE_BYTES, MAX_RECIPE_DEPTH, MAX_RECIPE_VALUES


def parse_yaml(text: str | bytes, where: str) -> Any:
    """YAML 1.2, in which `off` is a word and `5e-5` a number. Duplicate keys and runaway aliases are refused."""
    try:
        _check_extent(YAML(typ="safe", pure=True).compose(text), where)
        return YAML(typ="safe", pure=True).load(text)
    except UserError:
        raise
    except RecursionError:
        raise UserError(f"{where} is nested more than {MAX_RECIPE_DEPTH} levels deep. Flatten it.") from None
    except MarkedYAMLError as error:
        remedy = "Keep one of the two." if isinstance(error, DuplicateKeyError) else "Correct the YAML there."
        raise UserError(f"{where}, line {error.problem_mark.line + 1}: {error.problem}. {remedy}") from None
    except (YAMLError, ValueError, TypeError) as error:
        raise UserError(f"{where} is not valid YAML in UTF-8. Correct it and save it again. {error}") from None


def read_yaml(path: Path) -> Any:
    require_path(path)
    try:
        with path.open("rb") as file:
            text = file.read(MAX_RECIPE_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name a readable YAML file.") from None
    if len(text) > MAX_RECIPE_BYTES:
        raise UserError(f"{path} is larger than {MAX_RECIPE_BYTES:,} bytes. Keep data in files that the recipe names.")
    return parse_yaml(text, str(path))


def _check_extent(root: Node | None, where: str) -> None:
    """A few lines of aliases can stand for billions of values, so count them before anything is built."""
    level, count = [root], 0
    for _ in range(MAX_RECIPE_DEPTH):
        below: list[Node | None] = []
        for node in level:
            if isinstance(node, SequenceNode):
                below += node.value
            elif isinstance(node, MappingNode):
                below += [part for pair in node.value for part in pair]
            if count + len(below) > MAX_RECIPE_VALUES:
                raise UserError(f"{where} expands to more than {MAX_RECIPE_VALUES:,} values. Remove nested aliases.")
        if not below:
            return
        level, count = below, count + len(below)
    raise UserError(f"{where} is nested more than {MAX_RECIPE_DEPTH} levels deep. Flatten it.")
