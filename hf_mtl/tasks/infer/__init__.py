"""Infer what a task leaves out (its columns, kind and labels) from its training data."""
