import json

import pytest

import hf_mtl
from hf_mtl import UserError, recipe
from hf_mtl.analysis.networks import Network
from hf_mtl.analysis.recipes import with_tasks
from hf_mtl.recipe import Recipe
from tests import projects, toys


@pytest.mark.parametrize("setting", [1, 2, 3, 4])
@pytest.mark.parametrize(("method", "key"), [("full", "optimal"), ("esa", "esa"), ("hoa", "hoa")])
def test_reproduces_taskonomy(shared, tmp_path, setting, method, key):
    path = shared / "reference" / f"taskonomy_setting{setting}.json"
    reference = json.loads(path.read_bytes())
    for expected in reference["expected"][key]:
        found = hf_mtl.group(losses=path, budget=expected["budget"], method=method, output_dir=tmp_path)
        names = {model["name"] for model in found["models"]}
        assert found["selection_total"] == pytest.approx(expected["selection_total"], abs=1e-6)
        [answer] = (choice for choice in [expected, *expected["tied_alternatives"]] if set(choice["networks"]) == names)
        # The authors take each task's best among the chosen networks again on test.
        again = sum(min(model["test"].get(task, 9) for model in found["models"]) for task in reference["tasks"])
        assert again == pytest.approx(answer["test_total"], abs=1e-6)
        if not expected["tied_alternatives"]:
            assert found["test_total"] == pytest.approx(answer["test_total_fixed_assignment"], abs=1e-6)


@pytest.fixture(scope="module")
def three_tasks(tmp_path_factory, tiny_bert):
    return projects.write(tmp_path_factory.mktemp("group"), tiny_bert, {"mood": {}, "tags": {}, "size": {}})


def test_full_search_writes_recipes_that_train_the_same_models(three_tasks, tmp_path, monkeypatch):
    found = hf_mtl.group(three_tasks, budget=2, method="full")
    assert len(found["networks"]) == 7 and found["cost"] <= 2
    assert set(found["serving"]) == {"mood", "tags", "size"}
    monkeypatch.chdir(tmp_path)
    model = found["models"][0]
    trainer, metrics = recipe.run(Recipe.load(model["recipe"]).override(output_dir="again"))
    assert [task.name for task in trainer.tasks] == model["tasks"]
    assert {name: metrics[f"test_{name}_loss"] for name in model["tasks"]} == pytest.approx(model["test"])

    again = hf_mtl.group(losses=three_tasks.parent / "out" / "grouping.json", budget=1)
    assert set(again["serving"].values()) == {"mood+tags+size"}


@pytest.mark.parametrize(("method", "runs"), [("hoa", 6), ("esa", 7), ("pace", 1), ("tag", 1), ("tag_first_order", 1)])
def test_estimates_search_with_less_training_and_then_train_the_winner(three_tasks, method, runs):
    found = hf_mtl.group(three_tasks, budget=1, method=method, measure="score")
    assert (found["search"]["runs"], found["search_and_winners"]["runs"]) == (runs, runs + 1)
    [model] = found["models"]
    assert model["serves"] == ["mood", "tags", "size"] and Recipe.load(model["recipe"]).settings["max_steps"] == 4
    assert -1 <= model["test"]["mood"] < 0  # a negated accuracy


def test_cheap_models_serve_primaries_and_auxiliaries_need_none(tmp_path, tiny_bert):
    toys.backbone(num_hidden_layers=1).save_pretrained(small := tmp_path / "small")
    toys.tokenizer().save_pretrained(small)
    path = projects.write(
        tmp_path, tiny_bert, {"mood": {}, "tags": {"role": "auxiliary"}}, gradient_method="projection"
    )
    found = hf_mtl.group(path, budget=0.5, cheap_model=str(small))
    assert [network["name"] for network in found["networks"]] == ["mood (cheap)", "mood", "mood+tags"]
    assert found["serving"] == {"mood": "mood (cheap)"}
    assert Recipe.load(found["models"][0]["recipe"]).model_name_or_path == str(small)


def test_a_group_keeps_its_own_part_of_a_list_by_task(three_tasks, tmp_path):
    table = [Network("a", validation={"mood": -1, "size": -1}), Network("b", validation={"tags": -1})]
    method = {"name": "torchjd:UPGrad", "pref_vector": [3, 2, 1]}
    settings = {"gradient_method": method, "output_dir": str(tmp_path)}
    found = hf_mtl.group(three_tasks, losses=table, budget=2, measure="score", **settings)
    methods = [Recipe.load(model["recipe"]).settings["gradient_method"] for model in found["models"]]
    assert methods == [method | {"pref_vector": [3, 1]}, "sum"]
    assert found["measure"] == "score"
    with pytest.raises(hf_mtl.UserError, match="would learn nothing"):
        hf_mtl.group(three_tasks, budget=2, **settings | {"gradient_method": method | {"pref_vector": [1, 0, 0]}})


def test_a_task_alone_needs_no_preference(three_tasks):
    recipe = Recipe.load(three_tasks).override(gradient_method={"name": "torchjd:UPGrad", "pref_vector": [1, 0, 0]})
    assert with_tasks(recipe, ["tags"]).settings["gradient_method"] == "sum"


def test_groups_overlap_and_an_edited_recipe_is_kept(three_tasks, tmp_path):
    table = [
        Network("a", validation={"mood": 1, "tags": 1}),
        Network("b", validation={"tags": 2, "size": 1}),
        Network("c", validation={"size": 2}),
    ]
    (tmp_path / "group-a.yaml").write_text("mine")
    found = hf_mtl.group(three_tasks, losses=table, budget=3, output_dir=str(tmp_path))
    assert found["serving"] == {"mood": "a", "tags": "a", "size": "b"}
    tasks = [[task["name"] for task in Recipe.load(model["recipe"]).tasks] for model in found["models"]]
    assert tasks == [["mood", "tags"], ["tags", "size"]]
    assert (tmp_path / "group-a.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budget": 0.9}, "Raise it to 1"),
        ({"budget": float("nan")}, "above 0"),
        ({"method": "hao"}, "Did you mean 'hoa'"),
        ({"method": "tag", "cheap_model": "small"}, "gradients, not losses"),
        ({"losses": [Network("a", validation={"mod": 1})]}, "Did you mean 'mood'"),
        ({"losses": [Network("a", validation={"mood": 1})]}, "loss for the task 'tags'"),
        ({"losses": [Network("a", validation={"mood": 1, "tags": 1})], "method": "hoa"}, "Add that pair"),
    ],
)
def test_mistakes_are_refused_before_training(three_tasks, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        hf_mtl.group(three_tasks, **{"budget": 2, "output_dir": str(tmp_path), **options})
    assert not list(tmp_path.iterdir())
