"""Exact per-task gradients. This package is handed loss functions, and knows nothing of tasks or heads."""
