"""A recipe, from a YAML file or bare data files, to a checked or finished run.

Reading a recipe imports none of torch, transformers and datasets, so that a typo is reported at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .recipe import DEFAULT_MODEL, QUICKSTART, SPLITS, Recipe

__all__ = ["DEFAULT_MODEL", "QUICKSTART", "SPLITS", "Recipe", "check", "prepare", "run"]

if TYPE_CHECKING:
    from .running import check, prepare, run


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".running", __name__), name)
