"""The step, driven without a `Trainer` on an objective small enough to work out by hand."""

import pytest
import torch

from hf_mtl import Task
from hf_mtl.gradients.engine import LoopEngine
from hf_mtl.gradients.parameters import ParameterTable
from hf_mtl.gradients.process_group import ProcessGroup
from hf_mtl.methods import gradient_method, loss_scaling
from hf_mtl.step.combining import GradientCombiner, StepResult
from hf_mtl.step.objective import ForwardPass, Objective, TaskLoss
from tests import toys


class Linear(Objective):
    """Each loss is ⟨x, shared⟩ + c · head, and both tasks have the same head."""

    def __init__(self):
        model = torch.nn.ParameterDict({"shared": torch.zeros(2), "head": torch.zeros(())})
        model.device = torch.device("cpu")
        table = ParameterTable([model["shared"]], {"a": [model["head"]], "b": [model["head"]]})
        super().__init__(model, table, LoopEngine(model), ProcessGroup())

    def units(self, micro_batches):
        return {name: len(micro_batches) for name in micro_batches[0]}

    def forward_passes(self, micro_batch, loss_weights, key):
        def losses(set_row_ids):
            values = {
                n: torch.tensor(x) @ self.model["shared"] + c * self.model["head"] for n, (x, c) in micro_batch.items()
            }
            return [TaskLoss(name, loss[None], range(1), torch.zeros(1).long()) for name, loss in values.items()]

        yield ForwardPass(losses, self.engine.backward)


@pytest.mark.parametrize(("method", "expected"), [("sum", [3.0, 8.0]), ("unit_norm", [0.6, 2.8])])
def test_the_method_decides_shared_gradients_and_a_tied_head_gets_the_sum(method, expected):
    objective, tasks = Linear(), [Task("a"), Task("b", weight=2)]
    batch = {"a": ([3.0, 4.0], 1.0), "b": ([0.0, 2.0], 10.0)}
    combiner = GradientCombiner(objective, tasks, gradient_method(method), loss_scaling("none"))
    combiner.run(StepResult(0, {"a": 1, "b": 1}, [batch, batch]), {})
    direction = objective.model["shared"].grad
    assert direction / direction[0] == pytest.approx(torch.tensor(expected) / expected[0])
    assert objective.model["head"].grad == 21


def combined(plan, method, scaling="none"):
    """The shared gradient, where the tasks' own are [3, 4] and [0, 2] and their losses 7 and 2."""
    objective = Linear()
    objective.model["shared"].data.fill_(1.0)
    combiner = GradientCombiner(objective, [Task("a"), Task("b")], gradient_method(method), loss_scaling(scaling))
    combiner.run(StepResult(0, plan, [{"a": ([3.0, 4.0], 0.0), "b": ([0.0, 2.0], 0.0)}]), {})
    return objective.model["shared"].grad.tolist()


def test_a_task_counts_as_often_as_it_was_drawn():
    assert combined({"a": 1, "b": 3}, "sum") == pytest.approx([3, 10])


def test_the_method_sees_the_gradients_of_the_scaled_losses():
    assert combined({"a": 1, "b": 1}, "sum", "current") == pytest.approx([3 / 7, 4 / 7 + 1])
    assert combined({"a": 1, "b": 1}, "unit_norm", "current") == pytest.approx([0.6, 1.8])


@pytest.mark.parametrize("method", ["unit_norm", "fade", "metabalance"])
def test_heads_of_a_real_model_may_be_tied(tmp_path, method):
    def gradient(name):
        tasks = [Task("a", text="text", label="mood"), Task("b", text="text", label="mood", role="auxiliary")]
        train = {"a": toys.sentences(8, 1), "b": toys.sentences(8, 2)}
        trainer = toys.trainer(
            tmp_path / name, tasks, train, gradient_method=name, sampler="all", max_grad_norm=0, max_steps=1
        )
        first, second = (trainer.model.head(task.name).stock.classifier for task in tasks)
        second.weight = first.weight
        seen = toys.Gradients(trainer)
        trainer.train()
        trainer.save_model()
        loaded = type(trainer.model).from_pretrained(tmp_path / name)
        assert torch.equal(loaded.head("b").stock.classifier.weight, first.weight)
        return seen.updates[0][first.weight], [slot[first.weight] for slot in seen.slots[0]]

    update, by_task = gradient(method)
    assert torch.allclose(update, sum(by_task)) and not torch.allclose(*by_task)
    assert torch.allclose(update, gradient("sum")[0], atol=1e-7)
