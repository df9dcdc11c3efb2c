"""The objects that `MultiTaskMixin` hands its work to: set-up, one run, evaluation, checkpoints and publishing."""
