import csv
import json
from pathlib import Path

import pytest

TEXTS = [f"the {('good', 'bad')[row % 2]} film {row}" for row in range(40)]
LABELS = [("pos", "neg")[row % 2] for row in range(40)]


def write(name, **columns):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])
    return name


@pytest.fixture
def quick(tiny_bert):
    return "--model_name_or_path", tiny_bert, "--max_steps", 2, "--use_cpu", "true"


def test_votes_train_with_plain_test_labels(cli, quick):
    write("crowd.csv", text=TEXTS, ann=LABELS, bob=LABELS, cy=["pos", ""] * 20)
    write("test.csv", text=["good", "bad"], label=["pos", "neg"])
    cli("train", "crowd.csv", "--votes", "[ann, bob, cy]", "--test", "test.csv", "--output_dir", "run", *quick)
    assert {"eval_crowd_accuracy", "test_crowd_accuracy"} <= json.loads(Path("run/all_results.json").read_text()).keys()
    for name in ("crowd.csv", "test.csv"):
        assert "accuracy" in json.loads(cli("evaluate", "run", name).out)
    sources = json.loads(Path("run/sources.json").read_text())["crowd"]
    assert (sources["ann"]["coverage"], sources["cy"]["coverage"], sources["cy"]["votes"]) == (1, 0.5, 18)
    cli("report", "run")
    assert "Sources: crowd" in Path("run/report.html").read_text(encoding="utf-8")
    cli("predict", "run", "test.csv", "--output", "out.csv")
    again = "train", "crowd.csv", "--output_dir", "run", "--overwrite_output_dir", *quick
    assert "pending" not in cli(*again, "--votes", "ann", "--votes", "bob").err
    assert list(json.loads(Path("run/sources.json").read_text())["crowd"]) == ["ann", "bob"]
    cli(*again, "--label", "ann")
    assert not Path("run/sources.json").exists()


def test_flags_and_recipes_take_weights_unlabelled_rows_and_several_trusted_files(cli, quick):
    write("data.csv", sentence=TEXTS, label=LABELS, w=[1, 2] * 20)
    write("a.csv", sentence=TEXTS[:3], label=LABELS[:3])
    write("b.csv", sentence=TEXTS[2:5], label=["neg"] * 3)
    Path("more.txt").write_text("a good film\na bad film\n")
    flags = "--row_weight", "w", "--unlabeled", "more.txt", "--trusted", "a.csv", "--trusted", "b.csv"
    table = cli("check", "data.csv", *flags, *quick).out
    assert ["rows", "40", "5", "2"] in [line.split() for line in table.splitlines()]
    task = "{name: data, train: data.csv, row_weight: w, unlabeled: more.txt, trusted: [a.csv, b.csv]}"
    Path("recipe.yaml").write_text(f"tasks: [{task}]")
    assert cli("check", "recipe.yaml", *quick).out == table
    write("b.csv", sentence=["good"], label=["positive"])
    assert "b.csv, row 0" in cli("train", "recipe.yaml", *quick, status=2).err
