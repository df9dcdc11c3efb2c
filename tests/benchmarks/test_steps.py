import pytest

from benchmarks import shared_data, steps
from benchmarks.workload import real_tasks

MIB = 2**20


def test_the_table_compares_with_each_peers_fastest_setting():
    timings = {
        "projection": steps.Timing(0.5, 3, 900 * MIB, 50 * MIB),
        "projection/no-onednn": steps.Timing(0.8, 4, 850 * MIB, 50 * MIB),
        "stock": steps.Timing(2.0, 9, 1000 * MIB, 50 * MIB),
        "stock/concatenated": steps.Timing(1.0, 5, 1500 * MIB, 50 * MIB),
    }
    assert steps.table(timings, tasks=4).splitlines()[2:] == [
        "| hf_mtl projection | 500 | 2.00× | 3.0 | 900 | 1200 |",
        "| hf_mtl projection/no-onednn | 800 | 1.25× | 4.0 | 850 | 1200 |",
        "| stock/concatenated | 1000 |  | 5.0 | 1500 |  |",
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
