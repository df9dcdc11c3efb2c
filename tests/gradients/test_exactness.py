import logging

import pytest
import torch
from torch import nn

from hf_mtl import Task
from hf_mtl.modeling.attention import Buckets
from tests import reference, toys

COVERED = ["bert", "roberta", "distilbert", "modernbert"]
pytestmark = pytest.mark.usefixtures("as_long_texts")


def check_against_stock_models(tmp_path, model, tasks, train, *, fast, **settings):
    trainer, seen = toys.observe_one_step(
        tmp_path / "run", tasks, train, model=model, gradient_method="unit_norm", **settings
    )
    assert seen.step.objective.packed == fast
    losses, expected = reference.task_gradients(trainer.model, train, tmp_path / "export")
    assert seen.step.result.losses == pytest.approx(losses, rel=1e-5)
    parameters = [p for p in trainer.model.parameters() if p.requires_grad]
    for name, route in seen.step.result.loss_weights.items():
        ours, theirs = seen.slots[0][route.slot], expected[name]
        whole = reference.flat(theirs, parameters)
        assert toys.relative_error(reference.flat(ours, parameters), whole) < 1e-5
        for parameter in (p for p in parameters if p in theirs):
            assert (ours[parameter] - theirs[parameter]).norm() <= 1e-5 * max(
                theirs[parameter].norm(), 0.1 * whole.norm()
            )


@pytest.mark.parametrize("shared_rows", [False, True])
@pytest.mark.parametrize("family", COVERED)
def test_one_pass_equals_a_stock_model_for_each_task(tmp_path, family, shared_rows):
    tasks = toys.four_tasks()
    train = dict.fromkeys((task.name for task in tasks), toys.sentences(9)) if shared_rows else toys.datasets(tasks, 9)
    check_against_stock_models(tmp_path, toys.backbone(family), tasks, train, fast=True)


def test_mean_pooling(tmp_path):
    tasks = toys.four_tasks()
    model = toys.backbone("modernbert", classifier_pooling="mean")
    check_against_stock_models(tmp_path, model, tasks, toys.datasets(tasks, 7), fast=True)


def test_products_large_enough_for_the_blocked_kernels(tmp_path):
    tasks = toys.four_tasks()
    model = toys.backbone(hidden_size=264, intermediate_size=300, initializer_range=0.05)
    check_against_stock_models(tmp_path, model, tasks, toys.datasets(tasks, 20), fast=True)


def test_a_single_gradient_from_rules_and_autograd_together(tmp_path):
    tasks = toys.four_tasks()
    model, train = (
        toys.backbone(hidden_size=200, intermediate_size=330, initializer_range=0.05),
        toys.datasets(tasks, 20),
    )
    trainer, seen = toys.observe_one_step(tmp_path / "run", tasks, train, model=model)
    assert seen.step.combiner.store.slots == 1
    parameters, expected = list(trainer.model.parameters()), reference.task_gradients(trainer.model, train, tmp_path)[1]
    total = sum(reference.flat(gradient, parameters) for gradient in expected.values())
    assert toys.relative_error(reference.flat(seen.updates[0], parameters), total) < 1e-5


def test_the_probe_reads_tokens_from_the_whole_vocabulary(tmp_path):
    model, seen = toys.backbone(vocab_size=30_000), []
    model.embeddings.word_embeddings.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    assert toys.trainer(tmp_path, model=model).model.can_pack
    assert (seen[0] > 1000).float().mean() > 0.8


def test_the_probe_sees_a_fault_that_only_long_texts_would_meet(tmp_path, monkeypatch, caplog):
    monkeypatch.undo()
    with_queries = Buckets.with_queries
    monkeypatch.setattr(Buckets, "with_queries", lambda buckets, tokens: with_queries(buckets, tokens[:1]))
    toys.trainer(tmp_path, max_steps=1).train()
    assert "differed from the plain one" in caplog.text


@pytest.mark.parametrize("family", COVERED)
def test_activation_checkpointing_and_frozen_layers(tmp_path, family):
    model = toys.backbone(family)
    for name, parameter in model.named_parameters():
        parameter.requires_grad = "embeddings" not in name and not (".0." in name and "weight" in name)
    tasks = toys.four_tasks()
    check_against_stock_models(
        tmp_path, model, tasks, toys.datasets(tasks, 6), fast=True, activation_checkpointing=True
    )


@pytest.mark.parametrize("family", ["albert", "megatron-bert", "mobilebert"])
def test_other_backbones_take_the_slower_exact_path_and_say_so(tmp_path, family, caplog):
    tasks = toys.four_tasks()
    check_against_stock_models(tmp_path, toys.backbone(family), tasks, toys.datasets(tasks, 6), fast=False)
    assert "one padded pass per task, because the one-pass path does not cover" in caplog.text


def test_the_log_names_the_fast_path(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "hf_mtl"):
        toys.trainer(tmp_path, max_steps=1).train()
    assert "Fast path" in caplog.text


class Gain(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)

    def forward(self, states):
        return torch.tanh(states * self.gain)


def mix_tokens(model):
    model.embeddings.register_forward_hook(lambda module, inputs, output: output + output.roll(1, dims=1))


def use_a_weight_from_outside(model):
    weight = model.embeddings.LayerNorm.weight
    model.embeddings.register_forward_hook(lambda module, inputs, output: output * weight)


@pytest.mark.parametrize(("alter", "reason"), [(mix_tokens, "differed"), (use_a_weight_from_outside, "outside")])
def test_a_model_that_does_not_match_falls_back(tmp_path, caplog, alter, reason):
    model = toys.backbone()
    alter(model)
    tasks = toys.four_tasks()
    _, seen = toys.observe_one_step(tmp_path, tasks, toys.datasets(tasks, 4), model=model)
    assert not seen.step.objective.packed
    assert reason in caplog.text


def test_a_layer_without_a_rule_of_its_own_is_split_too(tmp_path):
    tasks = [Task("mood", text="text", label="mood"), Task("tags", text="tokens", label="tags")]
    slots = []
    for neftune in (None, 1e-12):  # NEFTune forces one pass per task
        model = toys.backbone()
        model.encoder.layer[0].intermediate.intermediate_act_fn = Gain(40)
        trainer, seen = toys.observe_one_step(
            tmp_path / str(neftune),
            tasks,
            toys.datasets(tasks, 5),
            model=model,
            gradient_method="mgda",
            neftune_noise_alpha=neftune,
        )
        assert seen.step.objective.packed == (neftune is None)
        slots.append(torch.stack([reference.flat(slot, list(trainer.model.parameters())) for slot in seen.slots[0]]))
    assert toys.relative_error(*slots) < 1e-5


def test_gradients_under_dropout_match_finite_differences(tmp_path):
    tasks = toys.four_tasks()
    model = toys.backbone(dropout=0.2).double()
    trainer, seen = toys.observe_one_step(tmp_path, tasks, toys.datasets(tasks, 5), model=model, gradient_method="mgda")
    result, passes = seen.step.result, seen.step.objective
    direction = {parameter: torch.randn_like(parameter) for parameter in trainer.model.parameters()}
    direction[model.embeddings.word_embeddings.weight][0] = 0
    sums = []
    for move in (1e-4, -2e-4):
        for parameter, change in direction.items():
            parameter.data += move * change
        sums.append(passes.losses(result.micro_batches, result.loss_weights, [0]))
    for name, route in result.loss_weights.items():
        slope = sum((gradient * direction[p]).sum() for p, gradient in seen.slots[0][route.slot].items())
        assert (sums[0][name] - sums[1][name]) / 2e-4 / result.units[name] == pytest.approx(slope.item(), rel=2e-2)


def test_the_backbone_is_left_as_it_was(tmp_path):
    model = toys.backbone(dropout=0.1)
    before = model.config._attn_implementation
    toys.trainer(tmp_path, model=model).train()
    assert model.config._attn_implementation == before
    assert not any("forward" in vars(module) or module._forward_pre_hooks for module in model.modules())
