"""A shared backbone with heads: running, saving, loading and exporting it."""
