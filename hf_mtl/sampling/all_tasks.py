"""One batch of every task in every step."""

from dataclasses import dataclass

from .base import TaskSampler


@dataclass
class AllTasks(TaskSampler):
    name = "all"
    takes_all = True
