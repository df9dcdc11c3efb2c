"""A stock script gets `Trainer`'s own update, or a refusal. `Trainer` itself is the reference."""

import copy
import dataclasses
import logging

import pytest
import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
    BertForSequenceClassification,
    DataCollatorForLanguageModeling,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

from hf_mtl import MultiTaskConfig, MultiTaskTrainer, UserError
from tests import toys

PLAIN = {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "num_train_epochs": 2, "use_cpu": True}
PLAIN |= {"per_device_train_batch_size": 4, "save_strategy": "no", "disable_tqdm": True}


def rows(label=None):
    """Thirteen, so that an epoch ends with a short batch."""
    words = toys.tokenizer()
    encoded = [words(text, return_token_type_ids=False) for text in toys.sentences(13)["text"]]
    return [{**row, **({"labels": label(n, row["input_ids"])} if label else {})} for n, row in enumerate(encoded)]


def padding(side="right"):
    words = copy.deepcopy(toys.tokenizer())
    words.padding_side = side
    return words


def classifier(cls=AutoModelForSequenceClassification.from_config, family="bert", side="right", **config):
    model = cls(toys.config(family, num_labels=3, **config))
    return model, DataCollatorWithPadding(padding(side)), rows(lambda number, ids: number % 3)


def multi_label():
    model, collator, _ = classifier(problem_type="multi_label_classification")
    return model, collator, rows(lambda number, ids: [float(number >> bit & 1) for bit in range(3)])


def tagger():
    model = AutoModelForTokenClassification.from_config(toys.config(num_labels=3))
    return model, DataCollatorForTokenClassification(padding()), rows(lambda number, ids: [token % 3 for token in ids])


def language_model(config=None):
    model = AutoModelForCausalLM.from_config(config or toys.config("llama"))
    return model, DataCollatorForLanguageModeling(padding(), mlm=False), rows()


def mixtral():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": len(toys.VOCABULARY)}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    return language_model(AutoConfig.for_model("mixtral", **sizes, output_router_logits=True, router_aux_loss_coef=1.0))


def masked_lm():
    """Its masks and its dropout are random, and must be the same draws."""
    model = AutoModelForMaskedLM.from_config(toys.config(dropout=0.1))
    return model, DataCollatorForLanguageModeling(padding(), mlm_probability=0.5), rows()


class Penalised(BertForSequenceClassification):
    def forward(self, input_ids, attention_mask, labels=None, token_type_ids=None, return_dict=True):
        output = super().forward(input_ids, attention_mask, labels=labels)
        if labels is not None:
            output.loss = output.loss + output.logits.square().mean() + 0.1
        return output


class Weighted:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return torch.nn.functional.cross_entropy(model(**inputs).logits, labels, torch.tensor([1.0, 5.0, 0.2]))


class Backwards:
    def _get_train_sampler(self, dataset=None):
        return list(range(13))[::-1]


def halved(outputs, labels, num_items_in_batch):
    return torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum") / num_items_in_batch / 2


def train(cls, folder, script, *, mixin=None, given=None, arguments=TrainingArguments, counts=True, **settings):
    torch.manual_seed(0)
    model, collator, data = script()
    if not counts:
        model.accepts_loss_kwargs = False
    start, cls = toys.weights(model), type("Script", (mixin, cls), {}) if mixin else cls
    trainer = cls(model, arguments(str(folder), **PLAIN | settings), collator, data, **given or {})
    return trainer.train().training_loss, toys.weights(model) - start


@pytest.mark.parametrize(
    ("script", "options", "packs"),
    [
        (classifier, {}, True),
        (classifier, {"label_smoothing_factor": 0.3, "gradient_accumulation_steps": 3}, True),
        (classifier, {"dataloader_drop_last": True, "train_sampling_strategy": "group_by_length"}, True),
        (multi_label, {"label_smoothing_factor": 0.3}, True),
        (tagger, {}, True),
        (language_model, {"gradient_accumulation_steps": 3}, True),
        (lambda: classifier(family="gpt2", side="left"), {}, False),
        (mixtral, {}, False),
        (masked_lm, {}, False),
        (lambda: classifier(Penalised), {"gradient_accumulation_steps": 2}, False),
        (classifier, {"mixin": Weighted}, False),
        (classifier, {"mixin": Backwards}, True),
        (classifier, {"given": {"compute_loss_func": halved}, "gradient_accumulation_steps": 2}, False),
    ],
)
def test_the_update_is_the_trainers(tmp_path, caplog, script, options, packs):
    expected_loss, expected = train(Trainer, tmp_path / "stock", script, **options)
    with caplog.at_level(logging.INFO, "hf_mtl"):
        loss, update = train(MultiTaskTrainer, tmp_path / "ours", script, **options)
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert toys.relative_error(update, expected) < 1e-3
    assert ("Training on padded batches" not in caplog.text) == packs


@pytest.mark.parametrize("script", [classifier, tagger])
def test_accumulation_averages_a_loss_that_ignores_the_count_of_labels(tmp_path, script):
    _, expected = train(Trainer, tmp_path / "stock", script, counts=False, gradient_accumulation_steps=2)
    _, update = train(MultiTaskTrainer, tmp_path / "ours", script, gradient_accumulation_steps=2)
    assert toys.relative_error(update, expected) < 1e-3


def test_batches_that_cannot_be_packed_share_a_step_with_those_that_can(tmp_path):
    def script():
        model, right, data = classifier(family="gpt2")
        left = DataCollatorWithPadding(padding("left"))
        return model, lambda batch: (left if batch[0]["labels"] == 1 else right)(batch), data

    options = {"gradient_accumulation_steps": 4, "counts": False, "train_sampling_strategy": "sequential"}
    (_, expected), (_, update) = (train(cls, tmp_path, script, **options) for cls in (Trainer, MultiTaskTrainer))
    assert toys.relative_error(update, expected) < 1e-3


@pytest.mark.parametrize(
    ("script", "options", "message"),
    [
        (mixtral, {}, "router's loss"),
        (lambda: classifier(Penalised), {}, "not the plain mean"),
        (masked_lm, {}, "can only be trained plainly"),
        (classifier, {"mixin": Weighted}, "overrides compute_loss"),
        (classifier, {"mixin": Backwards}, "overrides _get_train_sampler"),
        (classifier, {"given": {"compute_loss_func": halved}}, "compute_loss_func"),
    ],
)
def test_a_method_refuses_what_it_would_drop(tmp_path, script, options, message):
    with pytest.raises(UserError, match=message):
        train(MultiTaskTrainer, tmp_path, script, arguments=MultiTaskConfig, loss_scaling="initial", **options)


def test_multi_label_targets_are_not_smoothed_under_a_method(tmp_path):
    options = {"arguments": MultiTaskConfig, "loss_scaling": "initial"}
    losses = [train(MultiTaskTrainer, tmp_path, multi_label, label_smoothing_factor=f, **options)[0] for f in (0, 0.3)]
    assert losses[0] == losses[1]


@dataclasses.dataclass
class ScriptArguments(TrainingArguments):
    max_length: int = 7

    @property
    def doubled(self):
        return 2 * self.max_length

    def get_warmup_steps(self, num_training_steps):
        return 5


def test_a_subclass_of_the_arguments_keeps_all_it_has(tmp_path):
    runs = [train(cls, tmp_path, classifier, arguments=ScriptArguments)[1] for cls in (MultiTaskTrainer, Trainer)]
    assert toys.relative_error(*runs) < 1e-3 < toys.relative_error(runs[0], train(Trainer, tmp_path, classifier)[1])
    args = ScriptArguments(str(tmp_path), **PLAIN)
    trainer = MultiTaskTrainer(toys.backbone(), args, None, toys.sentences(), None, toys.tokenizer(), tasks=MOOD)
    assert trainer.args is args
    assert (args.doubled, args.to_dict()["max_length"]) == (14, 7)


MOOD = toys.four_tasks()[:1]


@pytest.mark.parametrize("method", ["get_train_dataloader", "prediction_step"])
def test_tasks_refuse_an_override_that_would_never_be_called(tmp_path, method):
    cls = type("Script", (MultiTaskTrainer,), {method: lambda *args: None})
    with pytest.raises(UserError, match=f"Script overrides {method}"):
        cls(toys.backbone(), toys.arguments(tmp_path), None, toys.sentences(), None, toys.tokenizer(), tasks=MOOD)


def test_an_adapter_follows_the_seed_and_later_data_is_trained_on(tmp_path):
    model, collator, data = classifier()
    ends = []
    for first in (data, data[:2]):
        torch.rand(len(first))
        args, lora = MultiTaskConfig(str(tmp_path), **PLAIN, loss_scaling="initial"), {"r": 2}
        trainer = MultiTaskTrainer(copy.deepcopy(model), args, collator, first, peft_config=lora)
        trainer.train_dataset = data
        trainer.train()
        ends.append(toys.weights(trainer.model))
    assert torch.equal(*ends)
