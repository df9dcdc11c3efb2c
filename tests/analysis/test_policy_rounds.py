import pytest
from pytest import approx

from hf_mtl import UserError
from hf_mtl.analysis.policy_rounds import improve_policy
from hf_mtl.recipe import Recipe
from hf_mtl.sampling import Arm, Planner, task_sampler
from hf_mtl.sampling.draw_log import read_draws
from tests import toys


def test_each_round_follows_the_fit_to_the_one_before(tmp_path, tiny_bert):
    for name, rows in (("small", 12), ("large", 60)):
        toys.sentences(rows).select_columns(["text", "mood"]).to_csv(tmp_path / f"{name}.csv")
    recipe = Recipe.from_files([tmp_path / "small.csv", tmp_path / "large.csv"], label="mood").override(
        model_name_or_path=tiny_bert, output_dir=str(tmp_path / "out"), num_train_epochs=2, validation_share=0
    )
    rounds = improve_policy(recipe.override(use_cpu=True, save_strategy="no", per_device_train_batch_size=8))
    assert [result.folder.name for result in rounds] == ["round-0", "round-1", "round-2"]
    assert [len(read_draws(result.folder)) for result in rounds] == [18] * 3
    assert rounds[0].probabilities == {"small": 0.5, "large": 0.5} != rounds[1].probabilities
    sampler = task_sampler({"name": "counterfactual", "run": rounds[1].folder})
    arms = [Arm(name, True, 1, 1, 0) for name in ("small", "large")]
    assert rounds[2].probabilities == approx(
        Planner(sampler, arms, by_role=False, min_distinct=1, seed=0).probabilities()
    )
    with pytest.raises(UserError, match="already holds a run"):
        improve_policy(recipe)
    with pytest.raises(UserError, match="'entropy'"):
        improve_policy(recipe, entropy=0)
