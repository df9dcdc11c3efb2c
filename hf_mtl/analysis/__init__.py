"""Questions that take whole runs, or a whole model, to answer."""
