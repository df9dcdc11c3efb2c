import pytest

from benchmarks import shared_data, steps
from benchmarks.timing import Timing
from benchmarks.workload import real_tasks

MIB = 2**20


def test_the_table_compares_with_each_peers_fastest_setting_over_common_steps():
    timings = {
        "projection": Timing([0.5, 0.5, 2.0], 900 * MIB, 0.7, 4, 50 * MIB),
        "sum": Timing([0.4, 0.4, 1.6], 1300 * MIB, 0.6, 3, 50 * MIB),
        "stock": Timing([2.0, 2.0], 1000 * MIB, 2.5),
        "stock/concatenated": Timing([1.0, 1.0, 7.0], 1500 * MIB, 1.5, 11),
    }
    header, _, *rows = steps.table(timings, tasks=4).splitlines()
    assert header.startswith("| contender | ms/step | against sum | against stock/concatenated | timed steps |")
    assert rows == [
        "| hf_mtl projection | 1000 | **0.80× < 0.9** | 3.00× ≥ 1.5 | 3 | 700 | 4.0 | 900 | 1200 |",
        "| hf_mtl sum | 800 |  | 3.75× ≥ 1 | 3 | 600 | 3.0 | **1300** | 1200 |",
        "| stock/concatenated | 3000 |  |  | 3 | 1500 | 11.0 | 1500 |  |",
    ]


def test_a_reused_set_gives_other_rows(shared):
    tasks = real_tasks("mixed", 9, rows=8)
    assert [task.name for task in tasks if task.labels is None] == ["stsb_0"]
    assert (tasks[0].name, tasks[8].name) == ("rte_0", "rte_1")
    assert set(tasks[0].rows["text_pair"]).isdisjoint(tasks[8].rows["text_pair"])


def test_missing_data_names_the_setting(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MTL_SHARED", str(tmp_path))
    with pytest.raises(SystemExit, match="HF_MTL_SHARED"):
        shared_data.load("rte")


def test_the_command_prints_a_row_for_each_contender(shared, tiny_bert, capsys):
    steps.main(["--model", tiny_bert, "--tasks", "5", "--steps", "1", "--contenders", "mgda", "stock"])
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
    assert rows[2:] == ["| hf_mtl mgda", "| stock"]
