import json

import numpy as np
import pytest

import hf_mtl
from hf_mtl import MultiTaskTrainer, UserError, recipe
from hf_mtl.recipe import Recipe
from tests import layouts, projects


@pytest.fixture
def trained(monkeypatch):
    """The trainers that have trained."""
    trainers, train = [], MultiTaskTrainer.train

    def counted(self, *args, **kwargs):
        trainers.append(self)
        return train(self, *args, **kwargs)

    monkeypatch.setattr(MultiTaskTrainer, "train", counted)
    return trainers


def test_equal_compute_paired_seeds_and_a_winner_that_runs(tmp_path, tiny_bert, trained, monkeypatch):
    path = projects.write(tmp_path, tiny_bert, {"mood": {}, "size": {"role": "auxiliary"}}, warmup_steps=1)
    monkeypatch.chdir(tmp_path)
    found = hf_mtl.compare("recipe.yaml", variants={"drawn": {"sampler": "uniform"}}, seeds=2, seed=5)
    runs = [(len(t.tasks), t.state.global_step, t.args.warmup_steps, t.args.seed) for t in trained]
    assert runs == [(*run, seed) for seed in (5, 6) for run in [(2, 4, 1), (2, 8, 2), (1, 4, 1), (1, 8, 2), (1, 4, 1)]]
    assert found["training_rows"] == 4 * 2 * 16
    assert found == json.loads((tmp_path / "out" / "comparison.json").read_bytes())
    assert [task["higher_is_better"] for task in found["tasks"].values()] == [True, False]
    results = found["tasks"]["size"]["results"]
    paired = np.subtract(results["drawn"]["by_seed"], results["alone"]["by_seed"])
    assert results["drawn"]["difference"]["high"] == pytest.approx(paired.mean() + 12.706 * np.ptp(paired) / 2, 1e-3)

    scores = {name: variant["validation_score"] for name, variant in found["variants"].items()}
    assert scores[found["winner"]] == max(scores.values())
    monkeypatch.chdir(path.parent / "out")
    _, metrics = recipe.run(Recipe.load("best.yaml"))
    assert metrics["test_mood_accuracy"] == found["tasks"]["mood"]["results"][found["winner"]]["by_seed"][0]


@pytest.mark.slow
def test_learning_helps_and_a_configuration_does_not_differ_from_itself(tmp_path, tiny_bert):
    path = projects.write(tmp_path, tiny_bert, {"tags": {}}, max_steps=25)
    variants = {"same": {"run_name": "same"}, "frozen": {"learning_rate": 0}}
    found = hf_mtl.compare(path, variants=variants)
    verdicts = {name: result.get("verdict") for name, result in found["tasks"]["tags"]["results"].items()}
    assert verdicts == {"alone": None, "recipe": "no clear difference", "same": "no clear difference", "frozen": "hurt"}
    found = hf_mtl.compare(path, variants=variants, baseline="frozen")
    assert found["tasks"]["tags"]["results"]["recipe"]["verdict"] == "helped"


def test_a_higher_perplexity_hurts(tmp_path):
    chats = Recipe.from_files([layouts.write(tmp_path / "chats.jsonl", layouts.rows("chat", 40))])
    model, variants = str(layouts.checkpoint(tmp_path, "gpt2")), {"frozen": {"learning_rate": 0}}
    settings = {"output_dir": str(tmp_path / "out"), "max_steps": 6, "learning_rate": 0.01, "use_cpu": True}
    task = hf_mtl.compare(chats, variants=variants, seeds=2, model_name_or_path=model, **settings)["tasks"]["chats"]
    assert (task["metric"], task["higher_is_better"]) == ("perplexity", False)
    assert task["results"]["frozen"]["difference"]["mean"] > 0 and task["results"]["frozen"]["verdict"] == "hurt"


def test_runs_are_reused_only_while_settings_and_data_are_unchanged(tmp_path, tiny_bert, trained):
    path = projects.write(tmp_path, tiny_bert, {"mood": {"validation": None}, "tags": {}}, max_steps=1)

    def retrained(**settings):
        trained.clear()
        hf_mtl.compare(path, variants={}, **{"seeds": 1, **settings})
        return ["+".join(task.name for task in trainer.tasks) for trainer in trained]

    assert retrained() == ["mood+tags", "mood", "tags"]
    assert retrained(max_steps="1") == []
    next((tmp_path / "out" / "trials").iterdir()).joinpath("trial.json").unlink()  # as if it had been interrupted
    assert len(retrained()) == 1
    file = tmp_path / "tags-test.jsonl"
    file.write_text(file.read_text().replace("cat", "dog"))
    assert retrained() == ["mood+tags", "tags"]
    assert retrained(sampler="uniform")[0] == "mood+tags"


def test_a_variant_with_lora_is_trained_and_written_with_it(tmp_path, tiny_bert, trained):
    pytest.importorskip("peft")
    path = projects.write(tmp_path, tiny_bert, {"mood": {}}, max_steps=1, peft_config={"r": 2})
    found = hf_mtl.compare(path, variants={"whole": {"peft_config": None}}, seeds=1, learning_rate=0)
    assert [any("lora" in name for name in t.model.state_dict()) for t in trained] == [True, False]
    assert Recipe.load(found["recipes"][0]).peft_config == {"whole": None}.get(found["winner"], {"r": 2})


def test_trusted_rows_bring_in_the_finish_without_a_noise_method(tmp_path, tiny_bert, trained):
    task = {"trusted": "trusted.jsonl", "noise_method": "projection"}
    found = hf_mtl.compare(projects.write(tmp_path, tiny_bert, {"mood": task}, trusted_finish="none"), seeds=1)
    assert found["baseline"] == "finish_only"
    noise = [
        (trainer.setup.noisy_tasks[0].method.name, bool(trainer.setup.noisy_tasks[0].finish)) for trainer in trained
    ]
    assert noise == [("projection", False), ("none", True)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": {"x": {"gradient_method": "projection"}}}, "needs an auxiliary"),
        ({"variants": {"x": {"seed": 1}}}, "all variants share"),
        ({"variants": {"alone": {}}}, "is taken"),
        ({"variants": {"x": {"sampler": object()}}}, "cannot be written as YAML"),
        ({"baseline": "recipes"}, "Did you mean 'recipe'"),
        ({"seeds": 0}, "1 or more"),
        ({"validation_share": 0}, "needs validation data"),
    ],
)
def test_mistakes_are_refused_before_training(tmp_path, tiny_bert, trained, options, message):
    with pytest.raises(UserError, match=message):
        hf_mtl.compare(projects.write(tmp_path, tiny_bert, {"mood": {"validation": None}, "tags": {}}), **options)
    assert not trained
