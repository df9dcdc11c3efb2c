import json
import re
from pathlib import Path

import pytest

from hf_mtl.cli.train import score_table


def read_json(path):
    return json.loads(Path(path).read_text())


def test_a_recipe_trains_saves_and_prints_its_scores(cli, project):
    shown = cli("train", project / "recipe.yaml", "--max_steps", 2)
    results = read_json("runs/recipe/all_results.json")
    assert read_json("runs/recipe/trainer_state.json")["global_step"] == 2
    assert {"train_loss", "eval_mood_accuracy"} <= set(results)
    assert re.search(rf"mood +test .*accuracy {results['test_mood_accuracy']:.4f}", shown.out)
    assert re.search(rf"slots +validation .*f1 {results['eval_slots_f1']:.4f}", shown.out)
    assert "token_classification" in shown.err, "the log says what was inferred"


def test_a_run_is_resumed_or_replaced_only_on_request(cli, project):
    command = ["train", project / "recipe.yaml", "--output_dir", "out", "--save_steps", 3]
    cli(*command)
    before = Path("out/all_results.json").read_bytes()
    assert "overwrite_output_dir" in cli(*command, status=2).err
    assert Path("out/all_results.json").read_bytes() == before
    cli(*command, "--max_steps", 5, "--resume_from_checkpoint", "true")
    assert read_json("out/trainer_state.json")["global_step"] == 5
    cli(*command, "--max_steps", 1, "--overwrite_output_dir")
    assert read_json("out/trainer_state.json")["global_step"] == 1


def test_resuming_a_finished_run_takes_no_step(cli, project):
    command = ["train", project / "recipe.yaml", "--output_dir", "out", "--save_steps", 3]
    cli(*command)
    cli(*command, "--resume_from_checkpoint", "true")
    assert read_json("out/trainer_state.json")["global_step"] == 3


def test_bare_files(cli, project, tiny_bert):
    Path("my reviews.csv").write_text((project / "mood-train.csv").read_text().replace("text,label", "body,verdict"))
    flags = ["--text", "body", "--label", "verdict", "--model_name_or_path", tiny_bert, "--max_steps", 1]
    cli("train", "my reviews.csv", "--test", "my reviews.csv", *flags)
    assert "test_my_reviews_accuracy" in read_json("runs/my_reviews/all_results.json")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--learning", "1e-4"], "Did you mean 'learning_rate'"),
        (["--max_steps", "many"], "max_steps"),
        (["--sampler", "exp4"], "exp3"),
        (["--sampler", "{name: exp3"], "--sampler"),
        (["--label", "gold"], "gold"),
        (["--kind", "clasification"], "Did you mean 'classification'"),
        (["--gradient_method", "projection"], "auxiliary"),
        (["--test", "absent.csv"], "absent.csv does not exist"),
        (["--test", "other.csv"], "other.csv"),
        (["header-only.csv"], "header-only.csv has no rows"),
        (["unlabelled.csv"], "no training row has a label"),
        (["--resume_from_checkpoint", "true"], "checkpoint"),
        (["--output_dir", "other.csv"], "other.csv"),
        (["--output_dir", "other.csv/run"], "other.csv"),
        (["--max_length", "100000"], "max_length"),
        (["--tuning_free_l2", "true", "--weight_decay", "0.1"], "weight_decay"),
        (["--report_to", "nowhere"], "nowhere"),
        (["--optim", "adamv"], "adamv"),
        (["--eval_strategy", "steps", "--validation", "unlabelled.csv"], "unlabelled.csv"),
        (["quickstart"], "either one recipe or data files"),
    ],
)
def test_mistakes_stop_before_the_first_step(cli, project, tiny_bert, monkeypatch, words, cause):
    monkeypatch.setattr("hf_mtl.trainer.MultiTaskTrainer.training_step", lambda *_: pytest.fail("training began"))
    Path("other.csv").write_text("a,b\n1,2\n")
    Path("header-only.csv").write_text("text,label\n")
    Path("unlabelled.csv").write_text("text,label\ngood,\nbad,\n")
    assert cause in cli("train", project / "mood-train.csv", *words, "--model_name_or_path", tiny_bert, status=2).err


def test_flags_for_bare_files_are_not_ignored_with_a_recipe(cli):
    assert "set `label:`" in cli("train", "quickstart", "--label", "gold", status=2).err


def test_the_quick_start_runs(cli, tiny_bert):
    cli("train", "quickstart", "--model_name_or_path", tiny_bert, "--max_steps", 2)
    results = read_json("runs/quickstart/all_results.json")
    assert {"test_intent_accuracy", "test_slots_f1", "test_emotions_f1"} <= set(results)


def test_the_table_tells_apart_tasks_with_a_common_prefix():
    metrics = {"eval_a_f1": 0.1, "test_a_f1": 0.5, "eval_a_b_f1": 0.25, "test_runtime": 3}
    assert [line.split()[:4] for line in score_table(["a", "a_b", "c"], metrics).splitlines()[2:]] == [
        ["a", "test", "f1", "0.5000"],
        ["a_b", "validation", "f1", "0.2500"],
        ["c", "none", "give", "validation"],
    ]
    assert "b_f1" not in score_table(["a", "a_b"], {"eval_a_f1": 0.1, "eval_a_b_f1": 0.25})


def test_rows_are_held_out_unless_switched_off(cli, project, tiny_bert):
    command = ["train", project / "mood-train.csv", "--model_name_or_path", tiny_bert, "--max_steps", 1]
    assert "3 of its 32 rows are held out" in cli(*command, "--output_dir", "held").err
    assert "eval_mood-train_accuracy" in read_json("held/all_results.json")
    assert "held out" not in cli(*command, "--output_dir", "whole", "--validation_share", 0).err
    assert "eval_loss" not in read_json("whole/all_results.json")


def test_a_saved_run_goes_on_with_data_of_one_class(cli, saved_run):
    Path("mood.csv").write_text("text,label\ngood,pos\ngreat,pos\n")
    cli("train", "mood.csv", "--model_name_or_path", saved_run, "--max_steps", 1)
    assert read_json("runs/mood/hf_mtl.json")["tasks"][0]["labels"] == ["neg", "pos"]
