import json
import re
from pathlib import Path

import pytest

from hf_mtl import hub
from hf_mtl.cli.train import score_table
from hf_mtl.reporting.card import Record
from hf_mtl.storage.model_files import BREAKDOWN, written


def read_json(path):
    return json.loads(Path(path).read_text())


def test_a_recipe_trains_saves_and_prints_its_scores(cli, project):
    shown = cli("train", project / "recipe.yaml", "--max_steps", 2)
    results = read_json("runs/recipe/all_results.json")
    assert read_json("runs/recipe/trainer_state.json")["global_step"] == 2
    assert {"train_loss", "eval_mood_accuracy"} <= set(results)
    assert re.search(rf"mood +test +accuracy +{results['test_mood_accuracy']:.4f} +0.5000 +[01]\.", shown.out)
    assert re.search(rf"slots +validation +f1 +{results['eval_slots_f1']:.4f} +0.0000 +[01]\.", shown.out)
    assert "{" not in shown.out + shown.err and "LOAD REPORT" not in shown.err
    assert re.search(r"validation at step 2: mood accuracy [\d.]+, slots f1 [\d.]+, loss", shown.err)
    assert any("eval_mood_accuracy" in entry for entry in read_json("runs/recipe/trainer_state.json")["log_history"])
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


def test_the_table_prefers_test_scores_and_names_tasks_without_any():
    record = Record(scores={"a": {"validation": {"f1": 0.1}, "test": {"f1": 0.5}}, "b": {"validation": {"f1": 0.25}}})
    _, _, first, second, *_, last = score_table(["a", "b", "c"], record).splitlines()
    assert first.split() == ["a", "test", "f1", "0.5000", "-", "-"]
    assert second.split()[:4] == ["b", "validation", "f1", "0.2500"]
    assert last == "Give validation or test data for scores of c."


def test_rows_reach_the_report_but_no_file_that_is_uploaded(cli, project, tiny_bert):
    secret = "<b>good</b> zanzibar"
    Path("test.csv").write_text(f"text,label\n{secret},pos\n{secret},neg\n")  # one of them must be a mistake
    flags = ["--model_name_or_path", tiny_bert, "--max_steps", 1, "--name", "mood", "--class_weights", "balanced"]
    verdict = "mood did not beat a constant answer (test accuracy 0.5000 against 0.5000)"
    assert verdict in cli("train", project / "mood-train.csv", "--test", "test.csv", *flags).out
    run = Path("runs/mood")
    assert verdict in (run / "README.md").read_text()
    holding = [path.name for path in run.rglob("*") if path.is_file() and b"zanzibar" in path.read_bytes()]
    assert holding == [BREAKDOWN] and BREAKDOWN in written(run) and BREAKDOWN not in hub._model_files(run)
    assert "format_version" in read_json(run / BREAKDOWN)
    cli("report", run)
    page = (run / "report.html").read_text()
    assert verdict in page and "&lt;b&gt;good&lt;/b&gt; zanzibar" in page and "<b>" not in page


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
