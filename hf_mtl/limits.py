"""The largest inputs that are accepted. Each is well above real use, and going beyond it is refused quickly."""

MAX_CELL = 5_000_000  # characters
MAX_LINE = 50_000_000  # characters; JSON may write one as six
MAX_COLUMNS = 10_000
MAX_DEPTH = 200  # levels of nesting in JSON
MAX_CLASSES = 10_000  # when inferred; `labels` may list more
MAX_TARGETS = 250_000_000  # rows times inferred labels, in multi-label data
MAX_TASKS = 1_000
MAX_RECIPE_BYTES = 1_000_000
MAX_RECIPE_VALUES = 200_000  # with aliases expanded
MAX_RECIPE_DEPTH = 20

# A file may unpack to `MAX_EXPANSION` times its size, or to `ALWAYS_UNPACKED` bytes if that is more.
MAX_EXPANSION = 200
ALWAYS_UNPACKED = 100_000_000
ROW_BYTES = 64  # what a line, a JSON object or a JSON list counts for, besides its text
CELL_BYTES = 8  # what a cell counts for, even an empty one

TOO_MANY_COLUMNS = f"more than {MAX_COLUMNS:,} columns. Keep those that the tasks read."
CELL_TOO_LONG = f"a cell holds more than {MAX_CELL:,} characters. Shorten it, or split it over several rows."
TOO_MANY_TASKS = f"A run takes at most {MAX_TASKS:,} tasks. Split them over several runs."


def unpacked_limit(size: int) -> int:
    return max(ALWAYS_UNPACKED, MAX_EXPANSION * size)
