import csv
import json
from pathlib import Path

import pytest

import hf_mtl


def test_every_row_and_column_is_kept_across_batches(cli, saved_run, monkeypatch):
    monkeypatch.setattr("hf_mtl.cli.predict.ROWS_PER_WRITE", 2)
    rows = [["id", "Text "], ["007", "a good film"], ["", ""], ["NA", 'bad, "poor"\nfilm'], ["-1.50", "null"]]
    with open("in.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    cli("predict", saved_run, "in.csv", "--output", "out.csv")
    with open("out.csv", newline="") as file:
        written = list(csv.reader(file))
    assert [row[:2] for row in written] == rows
    assert written[0][2:] == ["mood_prediction", "mood_score", "slots_prediction", "slots_score"]
    labels, scores = hf_mtl.pipeline(saved_run).predict({"text": [row[1] for row in rows[1:]]}, ["mood"])["mood"]
    assert [row[2] or None for row in written[1:]] == labels
    assert [float(row[3]) if row[3] else None for row in written[1:]] == pytest.approx(scores, abs=1e-5)
    assert written[2] == [""] * 6


def test_a_tagger_reads_raw_text_and_a_skipped_task_is_named(cli, saved_run):
    Path("text.csv").write_text("text\na good film\n")
    assert "slots (from text)" in cli("predict", saved_run, "text.csv", "--output", "text.jsonl").out
    assert len(json.loads(Path("text.jsonl").read_text())["slots_prediction"]) == 3
    Path("words.jsonl").write_text('{"tokens": ["good"]}')
    assert "Task 'mood' is skipped" in cli("predict", saved_run, "words.jsonl", "--output", "words.csv").err


def test_cut_and_blank_rows_are_counted_over_the_whole_file(cli, saved_run, monkeypatch):
    monkeypatch.setattr("hf_mtl.cli.predict.ROWS_PER_WRITE", 2)
    long = "good " * 600
    Path("in.csv").write_text(f"text,label\n{long},pos\n,\nbad,neg\n{long},pos\n,\n")
    shown = cli("predict", saved_run, "in.csv", "--output", "out.csv").err
    assert "'mood': 2 of 5 rows are cut at max_length, 512" in shown and "'mood': 2 of 5 rows have no text" in shown
    assert "'mood': 2 of 3 rows are cut" in cli("evaluate", saved_run, "in.csv", "--task", "mood").err


def test_a_file_is_replaced_only_on_request(cli, saved_run, project):
    Path("in.csv").write_text("text\ngood\n")
    for name in ("keep.csv", "ranked.csv.summary.json"):
        Path(name).write_text("mine")
    assert "--overwrite" in cli("predict", saved_run, "in.csv", "--output", "keep.csv", status=2).err
    assert "summary.json exists" in cli("audit", project / "mood-train.csv", "--output", "ranked.csv", status=2).err
    assert Path("keep.csv").read_text() == Path("ranked.csv.summary.json").read_text() == "mine"
    cli("predict", saved_run, "in.csv", "--output", "keep.csv", "--overwrite")
    assert "mood_prediction" in Path("keep.csv").read_text()


def test_tasks_are_those_that_the_file_can_feed_or_those_chosen(cli, saved_run):
    Path("in.jsonl").write_text('{"text": "good", "tokens": ["a", "good", "film"]}')
    cli("predict", saved_run, "in.jsonl", "--output", "all.jsonl")
    cli("predict", saved_run, "in.jsonl", "--output", "one.jsonl", "--task", "slots")
    both, one = (json.loads(Path(name).read_text()) for name in ("all.jsonl", "one.jsonl"))
    assert list(one) == ["text", "tokens", "slots_prediction", "slots_score"]
    assert set(both) == {*one, "mood_prediction", "mood_score"}
    assert len(one["slots_prediction"]) == 3


@pytest.mark.parametrize(
    ("content", "words", "cause"),
    [
        ("text\ngood\n", ["--output", "in.csv"], "overwrite an input"),
        ("tokens\ngood\n", ["--output", "out.csv", "--task", "mood", "slots"], "mood reads text"),
        ("body\ngood\n", ["--output", "out.csv"], "in.csv"),
        ("text,mood_score\ngood,1\n", ["--output", "out.csv"], "already has a column 'mood_score'"),
    ],
)
def test_a_refusal_writes_nothing(cli, saved_run, content, words, cause):
    Path("in.csv").write_text(content)
    assert cause in cli("predict", saved_run, "in.csv", *words, status=2).err
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"in.csv": content}


def test_json_values_pass_through_untouched(cli, saved_run):
    rows = [{"text": "good", "n": 1}, {"text": 7, "n": 2.5}, {"text": None, "n": {"deep": [2**70]}}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert "Wrote 3 rows" in cli("predict", saved_run, "in.jsonl", "--output", "out.jsonl").out
    for row, line in zip(rows, Path("out.jsonl").read_text().splitlines(), strict=True):
        assert line.startswith(json.dumps(row)[:-1])


@pytest.mark.parametrize("late", ['{"text": "bad"', '{"text": "\\ud83d"}', '{"id": "\\ud83d"}'])
def test_a_late_mistake_leaves_no_output(cli, saved_run, monkeypatch, late):
    monkeypatch.setattr("hf_mtl.cli.predict.ROWS_PER_WRITE", 2)
    Path("in.jsonl").write_text('{"text": "good"}\n' * 5 + late)
    cli("predict", saved_run, "in.jsonl", "--output", "out.csv", status=2)
    assert [path.name for path in Path().iterdir()] == ["in.jsonl"]
