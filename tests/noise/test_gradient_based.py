"""Masking and projection against explicit per-example gradients."""

from copy import copy

import pytest
import torch

from hf_mtl import Task
from hf_mtl.gradients.alignment import agreeing, loss_alignments
from hf_mtl.step.task_objective import TaskObjective
from tests import reference, toys

TASKS = {task.name: task for task in toys.four_tasks()}


def steered(tmp_path, name, method, train=None, trusted=None, **settings):
    train, trusted = train or toys.sentences(8), trusted or toys.sentences(6, seed=50)
    given = {"trusted_dataset": {name: trusted}}
    options = {"noise_method": method, "trusted_finish": "none", "given": given, **settings}
    trainer, seen = toys.observe_one_step(tmp_path / "run", [TASKS[name]], {name: train}, **options)
    parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    return trainer, seen, parameters, reference.flat(seen.updates[0], parameters)


def explicit(loss, parameters):
    gradients = torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("dropout", [0.0, 0.2])
@pytest.mark.parametrize(
    ("family", "name", "unit"),
    [
        *(("bert", name, "token") for name in TASKS),
        ("bert", "tags", "row"),
        ("distilbert", "mood", "row"),
        ("modernbert", "mood", "row"),
        ("modernbert", "tags", "token"),
        ("albert", "mood", "row"),
        ("albert", "tags", "row"),
    ],
)
@pytest.mark.usefixtures("as_long_texts")
def test_masking_equals_explicit_per_example_gradients(tmp_path, monkeypatch, family, name, unit, dropout):
    calls, masked_backward = [], TaskObjective.masked_backward

    def watch(self, packed, mask, forward, store):
        key = self._dropout_key
        calls.append((packed, key, copy(mask), masked_backward(self, packed, mask, forward, store)))

    monkeypatch.setattr(TaskObjective, "masked_backward", watch)
    method = {"name": "masking", "start": 0, "unit": unit}
    _, seen, parameters, update = steered(tmp_path, name, method, model=toys.backbone(family, dropout))
    [(packed, key, mask, alignments)] = calls
    objective = seen.step.objective
    with objective.running(), objective.attending(mask):  # plain autograd, under the same dropout
        objective._seed_dropout(*key)
        [(_, losses, _, unit_rows)] = objective.task_losses(packed)
        gradients = torch.stack([explicit(loss, parameters) for loss in losses])
    expected = gradients @ reference.flat(mask.direction, parameters)
    if unit == "row":
        expected = torch.zeros(8).index_add(0, unit_rows, expected)[unit_rows]
    assert torch.allclose(alignments / alignments.norm(), expected / expected.norm(), atol=1e-5)
    assert torch.allclose(update, (expected > 0).float() @ gradients / len(losses), atol=1e-5 * gradients.abs().max())
    assert seen.step.result.metrics[f"{name}/masked"] == pytest.approx((expected <= 0).float().mean().item())


def test_the_worked_example_of_masking():
    model = torch.nn.Linear(2, 1, bias=False).apply(lambda layer: torch.nn.init.zeros_(layer.weight))

    def losses(inputs, targets):
        return (model(torch.tensor(inputs))[:, 0] - torch.tensor(targets)).square() / 2

    noisy = [[1.0, 0], [0, 1], [1, 1]], [1, -1, 2]
    clean = explicit(losses([[2.0, 1]], [1]).sum(), [model.weight])
    [alignments] = loss_alignments(model, {model.weight: clean[None]}, lambda: [losses(*noisy)])
    assert alignments.tolist() == [2, -1, 6]
    masked = (agreeing(alignments) * losses(*noisy)).mean()
    assert explicit(masked, [model.weight]).tolist() == pytest.approx([-1, -2 / 3])


def stock_gradients(trainer, rows, folder, parameters):
    return reference.flat(reference.task_gradients(trainer.model, {"mood": rows}, folder)[1]["mood"], parameters)


@pytest.mark.parametrize("normaliser", ["batch", "kept"])
def test_masking_is_guided_by_the_trusted_gradient(tmp_path, normaliser):
    train, trusted = toys.sentences(6), toys.sentences(2, seed=50)
    method = {"name": "masking", "start": 0, "normaliser": normaliser}
    trainer, _, parameters, update = steered(tmp_path, "mood", method, train, trusted)
    clean = stock_gradients(trainer, trusted, tmp_path / "trusted", parameters)
    rows = [stock_gradients(trainer, train.select([row]), tmp_path / str(row), parameters) for row in range(6)]
    kept = [gradient for gradient in rows if gradient @ clean > 0]
    assert 0 < len(kept) < 6
    assert toys.relative_error(update, sum(kept) / (6 if normaliser == "batch" else len(kept))) < 1e-5


def contradicting():
    train = toys.sentences(6).map(lambda row: {"mood": "good"})
    return train, toys.sentences(6, seed=50).map(lambda row: {"mood": "bad"})


def test_projection_removes_the_conflict_over_backbone_and_head(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "mood", Task("mood", text="text", label="mood", labels=["good", "bad"]))
    train, trusted = contradicting()
    trainer, _, parameters, update = steered(tmp_path, "mood", "projection", train, trusted)
    noisy, clean = (stock_gradients(trainer, rows, tmp_path / str(id(rows)), parameters) for rows in (train, trusted))
    assert noisy @ clean < 0
    assert (update - (noisy - (noisy @ clean) / (clean @ clean) * clean)).norm() < 1e-5 * noisy.norm()


@pytest.mark.parametrize("normaliser", ["batch", "kept"])
def test_an_all_masked_batch_gives_a_zero_gradient(tmp_path, monkeypatch, normaliser):
    monkeypatch.setitem(TASKS, "mood", Task("mood", text="text", label="mood", labels=["good", "bad"]))
    _, seen, _, update = steered(
        tmp_path, "mood", {"name": "masking", "start": 0, "normaliser": normaliser}, *contradicting()
    )
    assert seen.step.result.metrics["mood/masked"] == 1
    assert not update.any()


@pytest.mark.parametrize("sampler", ["all", "exp3"])
@pytest.mark.parametrize("gradient_method", ["sum", "metabalance"])
@pytest.mark.parametrize("noise_method", ["projection", "masking", "correction", "auto"])
@pytest.mark.every_third
def test_accumulation_equals_one_large_batch(tmp_path, noise_method, gradient_method, sampler):
    moves = []
    for batch, accumulation in ((6, 1), (2, 3)):
        trainer = toys.trainer(
            tmp_path / str(batch),
            toys.four_tasks(("tags", "size")),
            given={"trusted_dataset": dict.fromkeys(("mood", "tags"), toys.sentences(5, seed=50))},
            per_device_train_batch_size=batch,
            gradient_accumulation_steps=accumulation,
            noise_method=noise_method,
            gradient_method=gradient_method,
            sampler=sampler,
            trusted_finish={"epochs": 2, "batch_size": 4},
            optim="sgd",
            learning_rate=0.05,
        )
        before = toys.weights(trainer.model)
        trainer.train()
        moves.append(toys.weights(trainer.model) - before)
    assert toys.relative_error(*moves) < 5e-5
