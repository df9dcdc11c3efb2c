"""The head on the mean hidden state, against a computation by hand, and its export against it."""

import pytest
import torch
from torch.nn import functional
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from hf_mtl import MultiTaskModel, MultiTaskTrainer, Task, UserError, pipeline
from tests import toys

FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "electra", "distilbert"]
TASKS = [task for task in toys.four_tasks() if task.name != "tags"]
ROWS = toys.sentences(9, 7)


def trained(folder, family="bert", tasks=TASKS, **settings):
    model = toys.backbone(family, initializer_range=0.2)
    trainer = toys.trainer(folder, tasks, model=model, pooling="auto", head_init="linear_probe", **settings)
    trainer.train()
    return trainer


def inputs(task, tokenizer, model):
    batch = tokenizer(ROWS["text"][:], ROWS["other"][:] if task.text_pair else None, padding=True, return_tensors="pt")
    return {name: batch[name] for name in batch if name != "token_type_ids" or model.config.model_type != "distilbert"}


@pytest.mark.parametrize(
    ("family", "given"), [*((family, None) for family in FAMILIES), ("bert", {"peft_config": {"r": 2}})]
)
def test_the_model_its_reload_and_its_export_compute_the_normalised_mean(tmp_path, family, given):
    trainer = trained(tmp_path / "run", family, given=given)
    trainer.save_model()
    model, predictions = MultiTaskModel.from_pretrained(tmp_path / "run"), trainer.predict(ROWS).predictions
    for name, folder in model.export(tmp_path / "export").items():
        batch = inputs(model.task(name), AutoTokenizer.from_pretrained(folder), model)
        with torch.no_grad():
            hidden = model.backbone(**batch).last_hidden_state
            means = torch.stack(
                [row[: mask.sum()].mean(0) for row, mask in zip(hidden, batch["attention_mask"], strict=True)]
            )
            expected = model.head(name).stock.classifier(functional.layer_norm(means, means.shape[1:], eps=1e-12))
            exported = AutoModelForSequenceClassification.from_pretrained(folder)(**batch).logits
        assert expected.std(0).min() > 0.01
        assert torch.allclose(torch.from_numpy(predictions[name]), expected, atol=2e-4)
        assert torch.allclose(exported, expected, atol=2e-4)


@pytest.mark.parametrize("family", ["bert", "distilbert"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float16, 0.02), (torch.bfloat16, 0.15)])
def test_the_export_survives_half_precision(tmp_path, family, dtype, tolerance):
    model = trained(tmp_path, family, TASKS[:1]).model
    [folder] = model.export(tmp_path / "export").values()
    batch = inputs(TASKS[0], model.tokenizer, model)
    half, full = (
        AutoModelForSequenceClassification.from_pretrained(folder, dtype=d)(**batch).logits
        for d in (dtype, torch.float32)
    )
    assert toys.relative_error(half.float(), full) < tolerance


def test_packed_and_padded_steps_agree(tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.01, "gradient_method": "unit_norm"}
    packed, padded = (trained(tmp_path / str(alpha), neftune_noise_alpha=alpha, **settings) for alpha in (None, 1e-12))
    assert torch.allclose(toys.weights(packed.model), toys.weights(padded.model), atol=1e-4)


def test_auto_keeps_the_stock_head_where_the_mean_could_not_be_exported(tmp_path):
    many = Task("mood", text="text", label="mood", labels=[*toys.MOODS, *map(str, range(40))])
    for settings in ({"model": toys.backbone("gpt2")}, {"bottleneck": 4}, {"model": toys.backbone("distilbert")}):
        assert toys.trainer(tmp_path, [many], pooling="auto", **settings).tasks[0].pooling == "stock"
        with pytest.raises(UserError, match="mean pooling"):
            toys.trainer(tmp_path, [many], pooling="mean", **settings)


def test_a_saved_head_keeps_its_pooling_and_an_export_is_not_trained_on(tmp_path):
    first = trained(tmp_path / "first", tasks=TASKS[:1])
    first.save_model()
    second = toys.trainer(tmp_path / "second", TASKS[:1], model=str(tmp_path / "first"), pooling="stock")
    assert pipeline(second.model).predict(ROWS) == pipeline(first.model).predict(ROWS)
    [folder] = first.model.export(tmp_path / "export").values()
    with pytest.raises(UserError, match="only averages the tokens"):
        toys.trainer(tmp_path / "third", model=str(folder))
    stock, rows = AutoModelForSequenceClassification.from_pretrained(folder), [{"input_ids": [2, 3], "labels": 0}]
    with pytest.raises(UserError, match="only averages the tokens"):
        MultiTaskTrainer(stock, toys.arguments(tmp_path / "third"), train_dataset=rows)
