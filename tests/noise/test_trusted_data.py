"""Checks of trusted rows, and the hold-out."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from datasets import concatenate_datasets

from hf_mtl import Task, UserError
from hf_mtl.cli import main
from hf_mtl.training.trusted_data import with_standard_errors
from tests import toys

MOOD = Task("mood", text="text", label="mood")


def trainer(tmp_path, trusted, train=None, given=None, **settings):
    given = {"trusted_dataset": trusted, **(given or {})}
    return toys.trainer(tmp_path, [MOOD], train or toys.sentences(), given=given, **settings)


def changed(rows, number, **cells):
    return rows.map(lambda row, index: cells if index == number else row, with_indices=True)


def test_an_unknown_label_is_refused_with_its_row(tmp_path):
    with pytest.raises(UserError, match=r"trusted data, row 4 .*'grim' is no training label"):
        trainer(tmp_path, changed(toys.sentences(6), 4, mood="grim"))


def test_other_columns_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"trusted data.*`label` column.*mood"):
        trainer(tmp_path, toys.sentences(6).rename_column("mood", "verdict"))


def test_conflicting_duplicates_are_refused(tmp_path):
    rows = toys.sentences(6)
    with pytest.raises(UserError, match=r"rows 0, 4 .*conflicting labels"):
        trainer(tmp_path, changed(rows, 4, text=rows[0]["text"]))


def test_overlap_with_scored_data_is_reported(tmp_path, caplog):
    trusted = toys.sentences(6, seed=50)
    made = trainer(tmp_path, trusted, given={"eval_dataset": {"mood": trusted.select([1, 2])}})
    assert "rows 1, 2 (counting from 0): 2 of 6 trusted rows overlap with the validation data" in caplog.text
    made.predict(toys.sentences(4, seed=7))
    assert "test data" not in caplog.text
    made.predict(concatenate_datasets([toys.sentences(4, seed=7), trusted.select([5])]))
    assert "row 5 (counting from 0): 1 of 6 trusted rows overlap with the test data" in caplog.text


def test_withheld_rows_are_scored_and_never_trained_on(tmp_path):
    train = toys.sentences()
    made = trainer(tmp_path, train.select(range(20)), train, trusted_holdout=0.5)
    metrics = made.train().metrics
    withheld, [own] = made.setup.trusted.withheld["mood"], made.setup.noisy_tasks
    assert len(withheld) == len(own.labels.trusted_rows) == 10
    assert len(own.labels.training_rows) == sum(text not in withheld["text"] for text in train["text"])
    accuracy = made.evaluate(withheld)["eval_mood_accuracy"]
    assert metrics["holdout_mood_accuracy"] == accuracy
    assert metrics["holdout_mood_accuracy_stderr"] == pytest.approx(math.sqrt(accuracy * (1 - accuracy) / 9))


@pytest.mark.parametrize(
    ("rows", "share", "message"), [(0, 0.5, "needs trusted rows"), (6, 0.1, "1 of 6"), (6, 1, "below 1")]
)
def test_a_hold_out_that_cannot_work_is_refused(tmp_path, rows, share, message):
    with pytest.raises(UserError, match=message):
        trainer(tmp_path, toys.sentences(rows) if rows else None, trusted_holdout=share)


def test_the_grouped_jackknife_is_near_the_textbook_error_of_a_mean():
    samples = np.random.default_rng(0).normal(size=(40, 400))
    errors = [with_standard_errors(400, lambda rows, own=own: {"m": own[rows].mean()})["m_stderr"] for own in samples]
    assert np.mean(errors) == pytest.approx(1 / 20, rel=0.08)


def test_the_shipped_recipe_runs_beside_its_three_files(tmp_path, tiny_bert):
    recipe = shutil.copy(Path(__file__).parents[2] / "recipes" / "noisy_labels.yaml", tmp_path)
    for seed, name in enumerate(("crowd", "checked", "test")):
        rows = toys.sentences(12, seed).select_columns(["text", "mood"]).rename_column("mood", "label")
        rows.to_csv(tmp_path / f"{name}.csv")
    flags = ["--model_name_or_path", tiny_bert, "--max_steps", "2", "--trusted_holdout", "0.3"]
    assert main(["train", str(recipe), "--output_dir", str(tmp_path / "run"), *flags]) == 0
    results = json.loads((tmp_path / "run" / "all_results.json").read_text())
    assert {"test_topic_accuracy", "holdout_topic_accuracy", "holdout_topic_accuracy_stderr"} <= set(results)
