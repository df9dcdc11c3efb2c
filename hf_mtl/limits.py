"""The largest inputs that are accepted. Each is well above real use, and going beyond it is refused quickly."""

MAX_CELL = 5_000_000  # characters
MAX_COLUMNS = 10_000
MAX_DEPTH = 200  # levels of nesting in JSON
MAX_CLASSES = 10_000  # when inferred; `labels` may list more
MAX_TASKS = 1_000
MAX_RECIPE_BYTES = 1_000_000
MAX_RECIPE_VALUES = 200_000  # with aliases expanded
MAX_RECIPE_DEPTH = 20

CELL_TOO_LONG = f"a cell holds more than {MAX_CELL:,} characters. Shorten it, or split it over several rows."
TOO_MANY_TASKS = f"A run takes at most {MAX_TASKS:,} tasks. Split them over several runs."
