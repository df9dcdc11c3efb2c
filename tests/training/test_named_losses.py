"""Scripts that bring their own model or `compute_loss`, against `Trainer` and against the methods written by hand."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy
from transformers import AutoModelForSequenceClassification, BertModel, BertPreTrainedModel, Trainer

from hf_mtl import MultiTaskTrainer, Task, UserError, report
from hf_mtl.storage.checkpoint_folders import complete_checkpoints
from tests import own_losses as own
from tests import toys
from tests.devices.simulating import After
from tests.own_losses import Heads

NAMES = ["mood", "wrong", "size", "close"]


def build(folder, model=None, data=None, cls=MultiTaskTrainer, settings=None, **given):
    args, collator = own.arguments(folder, **settings or {}), given.pop("data_collator", own.collator())
    return cls(Heads() if model is None else model, args, collator, own.rows() if data is None else data, **given)


def update(trainer, **options):
    start = toys.weights(trainer.model)
    trainer.train(**options)
    return toys.weights(trainer.model) - start


class Summed(Heads):
    def forward(self, input_ids, attention_mask, mood=None, size=None):
        return {"loss": sum(self.losses(input_ids, attention_mask, mood, size)[0].values())}


class Changed(Heads):
    """`change` alters the losses from the trainer's step `after` on."""

    def __init__(self, change, after=0):
        super().__init__()
        self.change, self.after, self.step = change, after, lambda: 0

    def forward(self, input_ids, attention_mask, mood=None, size=None):
        losses, _ = self.losses(input_ids, attention_mask, mood, size)
        return {"losses": self.change(losses) if self.step() >= self.after else losses}


@pytest.mark.parametrize(("model", "keyed"), [(Heads, False), (Heads, True), (Summed, False)])
def test_sum_gives_the_unchanged_scripts_update(tmp_path, model, keyed):
    """With dropout, shuffling, clipping, accumulation, and a short batch at an epoch's end."""
    settings = {"gradient_accumulation_steps": 2, "train_sampling_strategy": "random", "max_grad_norm": 1.0}
    settings |= {"max_steps": 4}
    rows = own.rows(27)
    stock = build(tmp_path / "stock", Summed(0.1), rows, Trainer, settings)
    expected = update(stock)
    ours = build(tmp_path / "ours", model(0.1), {"all": rows} if keyed else rows, settings=settings)
    assert toys.relative_error(update(ours), expected) < 1e-5
    assert ours.state.log_history[-1]["train_loss"] == pytest.approx(stock.state.log_history[-1]["train_loss"])


@pytest.mark.parametrize("method", ["projection", "metabalance"])
@pytest.mark.parametrize("datasets", [own.rows, own.two_datasets])
def test_a_method_equals_the_one_written_by_hand(tmp_path, method, datasets):
    found, trainer = own.beside_reference(tmp_path, method, datasets(), gradient_accumulation_steps=2)
    assert toys.relative_error(found["weights"] - found["start"], found["expected"] - found["start"]) < 1e-4
    figures = {f"{name}/{figure}" for name in NAMES for figure in ("loss", "weight", "share", "gradient_norm")}
    assert figures | {"close/cosine/mood"} <= trainer.state.log_history[0].keys()


def test_shared_parameters_are_found_from_the_graph(tmp_path):
    trainer = build(tmp_path, gradient_method="mgda", settings={"max_steps": 1})
    seen, model = toys.Gradients(trainer), trainer.model
    trainer.train()
    table = seen.step.objective.parameters
    assert set(table.shared) == set(model.encoder.parameters())
    heads = {"mood": set(model.mood.parameters()), "size": set(model.size.parameters())}
    assert {name: set(parameters) for name, parameters in table.by_task.items() if parameters} == heads
    assert not seen.updates[0].keys() & set(model.encoder.pooler.parameters())


class Tied(nn.Module):
    """One table is tied to a layer, one is also read directly, and one is a task's own. It keeps running means."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.tied, self.read, self.own = (nn.Embedding(len(toys.VOCABULARY), 4, padding_idx=0) for _ in range(3))
        self.norm, self.output = nn.BatchNorm1d(4), nn.Linear(4, len(toys.VOCABULARY))
        self.output.weight = self.tied.weight

    def forward(self, input_ids, mood):
        hidden = self.norm((self.tied(input_ids) + self.read(input_ids)).mean(1))
        first = cross_entropy(self.output(hidden), mood)
        second = cross_entropy((hidden + self.own(input_ids).mean(1)) @ self.read.weight.T, mood)
        return {"losses": {"first": first, "second": second}, "loss": first + second}


def test_tied_tables_and_buffers_train_and_save_as_they_are(tmp_path):
    given = {"data_collator": lambda rows: {k: v for k, v in own.collator()(rows).items() if k != "attention_mask"}}
    stock = build(tmp_path / "stock", Tied(), cls=Trainer, **given)
    ours = build(tmp_path / "ours", Tied(), sampler="all", **given)
    assert toys.relative_error(update(ours), update(stock)) < 1e-5
    ours.save_model()
    reloaded = Tied()
    reloaded.load_state_dict(load_file(tmp_path / "ours" / "model.safetensors"))
    torch.testing.assert_close(reloaded.state_dict(), stock.model.state_dict())


class Scheduled(MultiTaskTrainer):
    """As such subclasses are written: it sets what it needs late, and reads the state."""

    def __init__(self, *args, **named):
        super().__init__(*args, **named)
        self.strength = 0.5

    def losses(self, model, inputs):
        outputs = model(**inputs, output_hidden_states=True)
        ramp = self.strength * (1 + self.state.global_step / self.state.max_steps)
        return {"mood": outputs.loss, "small": ramp * outputs.hidden_states[-1][:, 0, 0].square().mean()}

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return self.losses(model, inputs)


class ScheduledSum(Trainer):
    strength = 0.5

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return sum(Scheduled.losses(self, model, inputs).values())


def classifier():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(toys.config(num_labels=3))


def labelled(count=36, seed=0):
    return [{"labels": row.pop("mood"), **row} for row in own.rows(count, seed, ["mood"])]


def test_a_subclass_may_name_the_losses(tmp_path):
    expected = update(build(tmp_path / "stock", classifier(), labelled(), ScheduledSum))
    ours = build(tmp_path / "ours", classifier(), labelled(), Scheduled)
    assert toys.relative_error(update(ours), expected) < 1e-5
    assert [task.name for task in ours.tasks] == ["mood", "small"]
    assert {"eval_mood_loss", "eval_small_loss"} <= ours.evaluate(labelled(5)).keys()


@pytest.mark.parametrize(
    "choices",
    [
        {"gradient_method": "unit_norm", "loss_scaling": "power_mean", "sampler": "uniform"},
        {"gradient_method": "torchjd:UPGrad", "loss_scaling": "current", "tuning_free_l2": "coupled"},
        {"sampler": {"name": "exp3", "signal": "self_prediction_gain", "per_length": True}},
        {"sampler": "flad", "tasks": own.tasks()},
    ],
)
def test_samplers_scalings_and_l2_act(tmp_path, choices):
    plain = update(build(tmp_path / "plain", data=own.two_datasets(), sampler="all"))
    found = update(build(tmp_path / "chosen", data=own.two_datasets(), **choices))
    assert found.isfinite().all() and found.any() and toys.relative_error(found, plain) > 0.01


class Pretrained(BertPreTrainedModel):
    """`from_pretrained` could not build it from a checkpoint alone."""

    def __init__(self, config, classes):
        super().__init__(config)
        self.encoder, self.mood, self.size = BertModel(config), nn.Linear(24, classes), nn.Linear(24, 1)
        self.post_init()

    losses, forward = Heads.losses, Heads.forward


def pretrained(dropout):
    torch.manual_seed(0)
    return Pretrained(toys.config(dropout=dropout), 3)


@pytest.mark.parametrize(
    ("model", "data", "sampler"), [(pretrained, own.rows, "all"), (Heads, own.two_datasets, "exp3")]
)
def test_resuming_is_exact(tmp_path, model, data, sampler):
    def trainer(rows, **more):
        settings = {"max_steps": 9, "optim": "adamw_torch", "train_sampling_strategy": "random", **more}
        choices = {"gradient_method": "metabalance", "loss_scaling": "initial", "tuning_free_l2": "decoupled"}
        return build(tmp_path, model(0.1), rows, settings=settings, tasks=own.tasks(), sampler=sampler, **choices)

    expected = update(trainer(data(), save_strategy="steps", save_steps=7))
    checkpoint = str(tmp_path / "checkpoint-7")
    assert torch.equal(update(trainer(data()), resume_from_checkpoint=checkpoint), expected)
    other = data()
    (other["size"] if isinstance(other, dict) else other)[3]["size"] += 1
    with pytest.raises(UserError, match="the data of task 'size'"):
        trainer(other).train(checkpoint)


def test_each_loss_is_scored_and_reported(tmp_path):
    def accuracy(output):
        return {"accuracy": (output.predictions.argmax(1) == output.label_ids[0]).mean()}

    rows, settings = own.rows(11, 3), {"per_device_eval_batch_size": 4}
    trainer = build(tmp_path, settings=settings, tasks=own.tasks(), eval_dataset=rows, compute_metrics=accuracy)
    trainer.train()
    metrics, batch = trainer.evaluate(), own.collator()(rows)
    losses, logits = trainer.model.losses(**batch)
    expected = {f"eval_{name}_loss": losses[name].item() for name in ("mood", "wrong", "size")}
    expected |= {
        "eval_loss": losses["mood"].item(),
        "eval_accuracy": (logits.argmax(1) == batch["mood"]).sum().item() / 11,
    }
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert trainer.predict(own.rows(11, 3, [])).predictions == pytest.approx(logits.detach().numpy(), abs=1e-5)
    trainer.save_state()
    assert all(name in report(tmp_path).read_text() for name in NAMES)


def test_datasets_have_their_own_collators_and_scores(tmp_path):
    data, best = own.two_datasets(), {"load_best_model_at_end": True, "eval_strategy": "steps", "eval_steps": 2}
    seen = {"mood": set(), "size": set()}
    collators = {name: lambda rows, name=name: seen[name].update(rows[0]) or own.collator()(rows) for name in data}
    trainer = build(
        tmp_path,
        data=data,
        settings={**best, "save_strategy": "steps", "save_steps": 2},
        data_collator=collators,
        eval_dataset=data,
        compute_metrics={"size": lambda output: {"rows": len(output.label_ids)}},
        tasks=[Task("size", weight=2), Task("wrong", weight=0), Task("close", role="auxiliary")],
    )
    trainer.train()
    metrics = trainer.evaluate()
    assert (
        "size" not in seen["mood"] and "mood" not in seen["size"] and "wrong/loss" not in trainer.state.log_history[0]
    )
    assert metrics["eval_size_rows"] == 24 and "eval_mood_rows" not in metrics
    for name, rows in data.items():
        loss = trainer.model(**own.collator()(rows))["losses"][name]
        assert metrics[f"eval_{name}_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert metrics["eval_loss"] == pytest.approx(trainer.state.best_metric)
    assert metrics["eval_loss"] == pytest.approx(sum(metrics[f"eval_{name}_loss"] for name in NAMES[:3]) / 3)


FAULTS = {
    "missing": lambda losses: {name: loss for name, loss in losses.items() if name != "size"},
    r"scalar tensor, but is of shape \(2,\)": lambda losses: losses | {"size": losses["size"].expand(2)},
    "scalar tensor, but is a float": lambda losses: losses | {"size": 0.5},
    "not finite": lambda losses: losses | {"size": losses["size"] * torch.nan},
}


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_loss_names_its_task_and_leaves_the_checkpoint(tmp_path, fault, after):
    model, saving = Changed(FAULTS[fault], after), {"save_strategy": "steps", "save_steps": 1}
    with pytest.raises(UserError, match=f"Task 'size': .*{fault}"):
        trainer = build(tmp_path, model, settings=saving, tasks=own.tasks())
        model.step = lambda: trainer.state.global_step
        trainer.train()
    assert len(complete_checkpoints(tmp_path)) == after
    if after:
        resumed = update(build(tmp_path, tasks=own.tasks()), resume_from_checkpoint=True)
        assert torch.equal(resumed, update(build(tmp_path / "unbroken", tasks=own.tasks())))


def frozen():
    model = Heads()
    model.encoder.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (lambda: {"model": Changed(lambda losses: losses | {"size": losses["size"].detach()})}, "'size'.*no trainable"),
        (lambda: {"model": Changed(lambda losses: list(losses.values()))}, "must map task names"),
        (lambda: {"model": Changed(lambda losses: losses | {"loss": sum(losses.values())})}, "others twice"),
        (lambda: {"model": Summed(), "tasks": own.tasks()}, "'wrong': its loss is missing"),
        (lambda: {"data": {"mood": own.rows(), "size": own.rows(6, 1, ["mood"])}}, "'wrong'.* both 'mood' and 'size'"),
        (lambda: {"data": {"mood": own.rows(), "size": []}}, r"train_dataset\['size'\] has no rows"),
        (lambda: {"data": toys.sentences().to_pandas()}, "is a DataFrame"),
        (lambda: {"data": {"train": own.rows(), "test": own.rows()}}, "splits"),
        (lambda: {"tasks": [Task("mood", label="mood")]}, "`label` has no use"),
        (lambda: {"trusted_dataset": own.rows(6)}, "each row's own loss"),
        (lambda: {"loss_scaling": "prior"}, "'prior'"),
        (lambda: {"gradient_method": {"name": "mgda", "shared_encoder": True}}, "shared_encoder"),
        (
            lambda: {"model": frozen(), "tasks": [Task(n, weight=0) for n in NAMES[1::2]], "gradient_method": "mgda"},
            "frozen",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_mistakes_are_refused_at_construction(tmp_path, given, message):
    with pytest.raises(UserError, match=message):
        build(tmp_path, **given())


@pytest.mark.parametrize("weight", [1.0, 0.1])
def test_a_total_whose_weights_are_lost_gets_a_warning(tmp_path, caplog, weight):
    class WithTotal(Heads):
        def forward(self, input_ids, attention_mask, mood=None):
            losses, _ = self.losses(input_ids, attention_mask, mood)
            return {"loss": losses["mood"] + 0.1 * losses["wrong"], "losses": losses}

    build(tmp_path, WithTotal(), tasks=[Task("wrong", weight=weight)])
    assert ("is not trained on" in caplog.text) == (weight == 1.0)


def test_a_callback_may_thaw_the_layers_that_a_loss_needs(tmp_path, caplog):
    trainer = build(tmp_path, frozen())
    trainer.add_callback(After(2, lambda control: trainer.model.requires_grad_(True)))
    seen = toys.Gradients(trainer)
    trainer.train()
    table = trainer.model.encoder.embeddings.word_embeddings.weight
    assert [table in gradients for gradients in seen.updates] == [False, False, True]
    assert "Task 'wrong': its loss depended on no trainable parameter" in caplog.text


def test_choices_do_not_stay_in_the_arguments(tmp_path):
    args = own.arguments(tmp_path)
    assert MultiTaskTrainer(Heads(), args, own.collator(), own.rows(), sampler="uniform").args.sampler == "uniform"
    assert MultiTaskTrainer(Heads(), args, own.collator(), own.rows()).args.sampler == "auto"
