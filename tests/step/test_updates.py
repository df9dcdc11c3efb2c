"""The update that reaches the optimiser, against gradients of stock models combined by hand."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize, nnls

from hf_mtl import GradientMethod, Task
from tests import reference, toys

AUXILIARY = ("tags", "size")
METHODS = [
    "sum",
    "projection",
    "metabalance",
    {"name": "metabalance", "strategy": "A"},
    "mgda",
    {"name": "mgda", "shared_encoder": True},
    "unit_norm",
    "torchjd:UPGrad",
]


def observed(tmp_path, tasks, train=None, **settings):
    train = train or toys.datasets(tasks, 8)
    trainer, seen = toys.observe_one_step(tmp_path / "run", tasks, train, **settings)
    losses, gradients = reference.task_gradients(trainer.model, train, tmp_path / "export")
    shared = list(trainer.model.backbone.parameters())
    jacobian = torch.stack([reference.flat(gradients[task.name], shared) for task in tasks])
    return trainer.model, seen.updates[0], losses, gradients, jacobian, reference.flat(seen.updates[0], shared)


def assert_heads(model, update, gradients, factors):
    for task, factor in zip(model.tasks, factors, strict=True):
        own = list(model.head(task.name).parameters())
        assert (
            toys.relative_error(reference.flat(update, own), factor * reference.flat(gradients[task.name], own)) < 1e-5
        )


def test_sum_weighs_backbone_and_heads(tmp_path):
    tasks = toys.four_tasks()
    weights = [2.0, 0.5, 1.0, 3.0]
    for task, weight in zip(tasks, weights, strict=True):
        task.weight = weight
    model, update, _, gradients, jacobian, shared = observed(tmp_path, tasks)
    assert toys.relative_error(shared, torch.tensor(weights) @ jacobian) < 1e-5
    assert_heads(model, update, gradients, weights)


def test_projection_under_conflict(tmp_path):
    rows = toys.sentences(8)
    tasks = [
        Task(name, text="text", label="size", role=role) for name, role in (("up", "primary"), ("down", "auxiliary"))
    ]
    train = {
        "up": rows.map(lambda row: {"size": row["size"] + 9}),
        "down": rows.map(lambda row: {"size": row["size"] - 9}),
    }
    model = toys.trainer(tmp_path, tasks, train).model
    model.heads[0].stock.classifier.bias.data.fill_(1.0)  # between the two tasks' labels
    model.heads[1].load_state_dict(model.heads[0].state_dict())
    model, update, _, gradients, jacobian, shared = observed(
        tmp_path, tasks, train, model=model, gradient_method="projection"
    )
    multiplier, _ = nnls(jacobian[1:].T.double().numpy(), -jacobian[0].double().numpy())
    assert multiplier[0] > 0.1
    assert (shared - jacobian[0] - multiplier[0] * jacobian[1]).norm() < 1e-5 * jacobian[0].norm()
    assert_heads(model, update, gradients, [1, 1])


def test_metabalance_weighs_each_tensor(tmp_path):
    tasks = toys.four_tasks(AUXILIARY)
    model, update, _, gradients, _, _ = observed(tmp_path, tasks, gradient_method="metabalance")
    for parameter in (model.backbone.encoder.layer[0].output.dense.weight, model.get_input_embeddings().weight):
        target = gradients["mood"][parameter] + gradients["animals"][parameter]
        helpers = [gradients[name][parameter] for name in AUXILIARY]
        expected = target + sum((1 + 0.7 * (target.norm() / own.norm() - 1)) * own for own in helpers)
        assert toys.relative_error(update[parameter], expected) < 1e-5


def test_shared_encoder_mgda_takes_its_weights_from_the_encoder_output(tmp_path):
    tasks = [Task("mood", text="text", label="mood"), Task("animals", text="text", label="animals")]
    train = dict.fromkeys(("mood", "animals"), toys.sentences(8))
    method = {"name": "mgda", "shared_encoder": True}
    model, update, _, gradients, jacobian, shared = observed(tmp_path, tasks, train, gradient_method=method)
    at_output = []
    for name, stock in reference.stock_models(model, tmp_path / "again").items():
        output = stock(
            **reference.stock_batch(model.task(name), train[name], model.tokenizer), output_hidden_states=True
        )
        at_output.append(torch.autograd.grad(output.loss, output.hidden_states[-1])[0].flatten().double().numpy())
    norm = lambda a: np.sum((a[0] * at_output[0] + (1 - a[0]) * at_output[1]) ** 2)  # noqa: E731
    share = minimize(norm, [0.5], bounds=[(0, 1)], tol=1e-14).x[0]
    assert 0.01 < share < 0.99
    assert toys.relative_error(shared, share * jacobian[0] + (1 - share) * jacobian[1]) < 1e-4
    assert_heads(model, update, gradients, [1, 1])


@pytest.mark.parametrize("scaling", ["current", "initial"])
def test_scaling_by_the_loss_reaches_backbone_and_heads(tmp_path, scaling):
    model, update, losses, gradients, jacobian, shared = observed(tmp_path, toys.four_tasks(), loss_scaling=scaling)
    factors = [1 / loss for loss in losses.values()]
    assert toys.relative_error(shared, torch.tensor(factors) @ jacobian) < 1e-5
    assert_heads(model, update, gradients, factors)


def test_prior_scaling_divides_by_the_label_entropy(tmp_path):
    tasks = [Task("mood", text="text", label="mood")]
    *_, jacobian, shared = observed(tmp_path, tasks, {"mood": toys.sentences(9)}, loss_scaling="prior")
    assert toys.relative_error(shared, jacobian[0] / np.log(3)) < 1e-5


class FirstOnly(GradientMethod):
    def weigh(self, gram, tasks):
        return torch.eye(len(gram))[0]


def test_heads_keep_their_gradient_when_a_method_drops_their_task(tmp_path):
    model, update, _, gradients, jacobian, shared = observed(tmp_path, toys.four_tasks(), gradient_method=FirstOnly())
    assert toys.relative_error(shared, jacobian[0]) < 1e-5
    assert_heads(model, update, gradients, [1] * 4)


def moved(tmp_path, batch, accumulation, **settings):
    tasks = toys.four_tasks(() if "torchjd" in str(settings) else AUXILIARY)
    train = toys.datasets(tasks, 30)
    train["animals"] = train["mood"]
    trainer = toys.trainer(
        tmp_path / str(batch),
        tasks,
        train,
        per_device_train_batch_size=batch,
        gradient_accumulation_steps=accumulation,
        optim="sgd",
        learning_rate=0.1,
        max_steps=4,
        **settings,
    )
    before = toys.weights(trainer.model)
    trainer.train()
    return toys.weights(trainer.model) - before


@pytest.mark.parametrize(
    "settings",
    [
        *({"gradient_method": method} for method in METHODS),
        *({"loss_scaling": scaling} for scaling in ("initial", "prior", "current", "power_mean")),
        *({"tuning_free_l2": mode} for mode in ("coupled", "decoupled")),
        {"sampler": {"name": "exp3", "draws": 3}, "gradient_method": "metabalance"},
        {"sampler": {"name": "uniform", "draws": 5}, "label_smoothing_factor": 0.1},
    ],
    ids=str,
)
@pytest.mark.every_third
def test_accumulation_equals_one_large_batch(tmp_path, settings):
    assert toys.relative_error(moved(tmp_path, 4, 2, **settings), moved(tmp_path, 8, 1, **settings)) < 2e-5


def test_idle_heads_keep_no_gradient(tmp_path):
    trainer = toys.trainer(tmp_path, sampler="uniform", max_steps=6)
    seen = toys.Gradients(trainer)
    trainer.train()
    for update in seen.updates:
        assert sum(any(p in update for p in head.parameters()) for head in trainer.model.heads) == 1


def test_blank_labels_give_no_gradient(tmp_path):
    tasks = [Task("mood", text="text", label="mood"), Task("size", text="text", label="size")]
    rows = toys.sentences(9)
    partly = rows.map(lambda row, index: {"size": row["size"] if index < 4 else None}, with_indices=True)
    trainer, seen = toys.observe_one_step(tmp_path / "run", tasks, dict.fromkeys(("mood", "size"), partly))
    _, gradients = reference.task_gradients(
        trainer.model, {"mood": rows, "size": rows.select(range(4))}, tmp_path / "e"
    )
    parameters = list(trainer.model.parameters())
    expected = sum(reference.flat(gradient, parameters) for gradient in gradients.values())
    assert toys.relative_error(reference.flat(seen.updates[0], parameters), expected) < 1e-5


@pytest.mark.parametrize("mode", ["coupled", "decoupled"])
def test_tuning_free_l2_cancels_outward_steps(tmp_path, mode):
    def growth(setting, seed):
        model = toys.backbone(seed=seed, initializer_range=0.02)
        trainer = toys.trainer(
            tmp_path / f"{setting}{seed}",
            model=model,
            tuning_free_l2=setting,
            optim="sgd",
            max_steps=1,
            learning_rate=0.1,
            seed=seed,
        )
        for head in trainer.model.heads:  # far from the labels, so that some steps point outwards
            head.stock.classifier.bias.data.zero_()
        names = trainer.get_decay_parameter_names(trainer.model)
        decayed = [p for name, p in trainer.model.named_parameters() if name in names]
        before = torch.cat([p.detach().flatten() for p in decayed]).double()
        trainer.train()
        return ((torch.cat([p.detach().flatten() for p in decayed]) - before) @ before).item()

    free = [growth("off", seed) for seed in range(4)]
    assert max(free) > 1e-4
    assert [growth(mode, seed) for seed in range(4)] == pytest.approx([min(value, 0) for value in free], abs=1e-6)


def test_a_list_of_options_follows_the_tasks_order_when_some_share_rows(tmp_path):
    pytest.importorskip("torchjd")
    tasks = toys.four_tasks()[:3]
    train = toys.datasets(tasks, 4)
    train[tasks[0].name] = train[tasks[2].name]
    tasks[2] = replace(tasks[2], text=tasks[0].text)
    method = {"name": "torchjd:Constant", "weights": [1, 2, 3]}
    _, seen = toys.observe_one_step(tmp_path, tasks, train, gradient_method=method)
    assert list(seen.step.result.losses) == [tasks[number].name for number in (0, 2, 1)]
    assert [seen.step.result.metrics[f"{task.name}/weight"] for task in tasks] == [1, 2, 3]
