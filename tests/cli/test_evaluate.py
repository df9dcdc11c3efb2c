import json

import pytest


def test_standard_output_is_json_with_the_trainers_scores(cli, project, saved_run):
    scores = json.loads(cli("evaluate", saved_run, project / "mood-test.csv", "--task", "mood").out)
    trained = json.loads((saved_run / "all_results.json").read_text())
    for metric in ("accuracy", "macro_f1", "loss"):
        assert scores[metric] == scores[f"eval_mood_{metric}"] == pytest.approx(trained[f"test_mood_{metric}"], 1e-4)


def test_mistakes(cli, project, saved_run):
    file = project / "mood-test.csv"
    assert "--task: mood, slots" in cli("evaluate", saved_run, file, status=2).err
    assert "Did you mean 'mood'" in cli("evaluate", saved_run, file, "--task", "moo", status=2).err
    assert "tags" in cli("evaluate", saved_run, file, "--task", "slots", status=2).err
    assert str(project) in cli("evaluate", project, file, "--task", "mood", status=2).err


def test_other_data_gets_the_training_datas_constant_answer_and_a_breakdown(cli, saved_run, tmp_path):
    (tmp_path / "other.csv").write_text("text,label\ngood,pos\ngood,pos\ngood,pos\ngood,neg\n")
    shown = cli("evaluate", saved_run, "other.csv", "--task", "mood", "--top", 1)
    assert json.loads(shown.out)["constant_accuracy"] == 0.25, "the training rows are tied, and `neg` comes first"
    for part in ("The 1 weakest of 2 classes", "Commonest confusions", "Surest mistakes", "a constant answer"):
        assert part in shown.err
