"""A recipe, from a YAML file or bare data files, to a checked or finished run.

Reading a recipe imports none of torch, transformers and datasets, so that a typo is reported at once.
"""

from .recipe import DEFAULT_MODEL, QUICKSTART, SPLITS, Recipe
lazy from .running import check, prepare, run

__all__ = ["DEFAULT_MODEL", "QUICKSTART", "SPLITS", "Recipe", "check", "prepare", "run"]
