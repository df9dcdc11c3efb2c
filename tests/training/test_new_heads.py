import pytest
import torch

from hf_mtl import MultiTaskModel, Task
from hf_mtl.tasks.kinds.regression import Regression
from tests import toys


def output_bias(trainer, name):
    return trainer.model.head(name).stock.classifier.bias


@pytest.mark.parametrize("class_weights", [None, "balanced"])
@pytest.mark.parametrize(("name", "text"), [("tags", "tokens"), ("animals", "text"), ("size", "text")])
def test_a_new_head_starts_at_the_best_answer_that_ignores_the_text(tmp_path, name, text, class_weights):
    task = Task(name, text=text, text_pair="", label=name, class_weights=None if name == "size" else class_weights)
    trainer = toys.trainer(tmp_path, [task], {name: toys.sentences(400)})
    [source], [task] = trainer.setup.sources, trainer.tasks
    [rows] = source.scan()
    targets = rows.targets[name]
    losses = task.spec.loss(task, output_bias(trainer, name).expand(len(targets), -1), targets)
    mean = losses.sum() / task.spec.unit_weights(task, targets).sum()
    assert mean.item() == pytest.approx(source.prior_loss(task), rel=1e-3)


def test_a_trained_head_keeps_its_bias(tmp_path):
    first = toys.trainer(tmp_path / "a")
    first.train()
    first.save_model()
    other_rows = toys.datasets(toys.four_tasks(), seed=50)
    second = toys.trainer(tmp_path / "b", train=other_rows, model=MultiTaskModel.from_pretrained(tmp_path / "a"))
    assert torch.equal(toys.weights(second.model), toys.weights(first.model))


def test_a_model_from_model_init_starts_in_the_same_way(tmp_path):
    trainer = toys.trainer(tmp_path)
    expected = output_bias(trainer, "size").clone()
    trainer.model_init = lambda: toys.backbone()
    trainer.args.learning_rate = 0.0
    trainer.train()
    assert expected.item() > 1
    assert torch.equal(output_bias(trainer, "size"), expected)


@pytest.mark.parametrize(
    ("kind", "weights", "sample"),
    [
        ("multi_label", [1.0, 3999.0], torch.stack([torch.arange(4096) % 2.0, torch.zeros(4096)], 1)),
        ("token_classification", [0.5, 2000.0], torch.zeros(4096, dtype=torch.int64)),
    ],
)
def test_a_rare_label_that_the_sample_lacks_keeps_its_weight(kind, weights, sample):
    task = Task("task", kind=kind, labels=["common", "rare"], class_weights=weights)
    assert task.spec.starting_bias(task, sample).abs().max() < 1


def test_a_kind_with_another_loss_does_not_inherit_the_bias(tmp_path):
    class Poisson(Regression):
        name = "poisson"

        def loss(self, task, logits, targets, label_smoothing=0.0):
            return (logits.exp() - targets * logits)[:, 0]

    trainer = toys.trainer(tmp_path, [Task("size", kind=Poisson(), text="text", label="size")])
    assert not output_bias(trainer, "size").any()
