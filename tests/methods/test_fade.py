import pytest
import torch
from pytest import approx

from hf_mtl import UserError
from hf_mtl.methods import StepTasks, gradient_method
from tests import toys


def test_auxiliaries_fade_from_the_backbone_but_their_heads_keep_learning(tmp_path):
    tasks = toys.four_tasks(("tags", "animals", "size"))
    tasks[1].weight = 2.0
    still = {"learning_rate": 0.0, "max_grad_norm": 0.0, "max_steps": 4}

    def updates(method, tasks):
        trainer = toys.trainer(tmp_path, tasks, toys.datasets(tasks, 8), gradient_method=method, **still)
        seen = toys.Gradients(trainer)
        trainer.train()
        parts = trainer.model.backbone, trainer.model.heads
        return [[torch.cat([own[p].flatten() for p in part.parameters()]) for own in seen.updates] for part in parts]

    (alone, _), (summed, heads) = updates("sum", tasks[:1]), updates("sum", tasks)
    faded, faded_heads = updates({"name": "fade", "until": 0.5}, tasks)
    for step, share in enumerate([1, 0.5, 0, 0]):
        assert toys.relative_error(faded[step], alone[step].lerp(summed[step], share)) == approx(0, abs=1e-4)
        assert toys.relative_error(faded_heads[step], heads[step]) == approx(0, abs=1e-4)


@pytest.mark.parametrize("method, message", [("fade", "needs an auxiliary"), ({"name": "fade", "until": 0}, "'until'")])
def test_refusals(tmp_path, method, message):
    with pytest.raises(UserError, match=message):
        toys.trainer(tmp_path, gradient_method=method)


@pytest.mark.parametrize(("elapsed", "share"), [(0, 1), (0.25, 0.5), (0.5, 0), (0.9, 0)])
def test_metabalance_can_fade_too(elapsed, share):
    gram = torch.diag(torch.tensor([4.0, 0.25], dtype=torch.float64))[None]
    tasks = StepTasks(("main", "other"), (True, False), (1.0, 1.0), elapsed)
    weights = gradient_method({"name": "metabalance", "relax": 0.5, "until": 0.5}).weigh(gram, tasks)
    assert weights[0].tolist() == approx([1, share * (1 + 0.5 * (2 / 0.5 - 1))])
