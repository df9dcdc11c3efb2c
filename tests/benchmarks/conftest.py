import pytest

from benchmarks.workload import TaskRows, Workload
from tests import toys


@pytest.fixture
def moods(tiny_bert):
    """Three tasks, for four steps."""
    sets = [toys.sentences(12, seed).rename_column("mood", "label") for seed in range(3)]
    tasks = [TaskRows(f"task{n}", rows.select_columns(["text", "label"]), toys.MOODS) for n, rows in enumerate(sets)]
    return Workload(tiny_bert, tasks, steps=4, batch_size=3, max_length=32)
