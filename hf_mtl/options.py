"""Turn a choice, given as a name, a mapping or an object, into an object."""

import copy
import dataclasses
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from .errors import UserError, unknown

# The metrics of which less is better, as a regular expression.
ERROR_METRICS = "r?msl?e|mae|s?mape|mase|[wct]er|loss|error|distance|perplexity|brier"


def choose[T](field: str, choice: Any, base: type[T], classes: Mapping[str, type[T]]) -> T:
    """Build the dataclass that `choice` names. An object is copied, so that each run starts from its given state."""
    if isinstance(choice, base):
        return copy.deepcopy(choice)
    options = dict(choice) if isinstance(choice, Mapping) else {"name": choice}
    name = options.pop("name", None)
    if not isinstance(name, str) or name not in classes:
        raise unknown(field, name, classes)
    return build(f"{field} {name!r}", classes[name], options)


def build[T](what: str, cls: type[T], options: Mapping[str, Any]) -> T:
    """Construct a dataclass from a user's options, checking their names and converting their types."""
    fields: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(cls) if field.init}  # type: ignore[arg-type]
    checked = {}
    for key, value in options.items():
        if key not in fields:
            raise unknown(f"option of {what}:", key, fields)
        try:
            checked[key] = TypeAdapter(fields[key]).validate_python(value)
        except ValidationError as error:
            raise UserError(f"Option {key!r} of {what}: {error.errors()[0]['msg']}.") from None
    return cls(**checked)


def is_one_of(choice: Any, *names: str) -> bool:
    """Whether the choice is given by one of these names. None counts as "none"."""
    return isinstance(choice, str | None) and str(choice).lower() in names
