"""A 4-bit backbone under LoRA, against the same run on its weights in floating point."""

import pytest
import torch
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    BitsAndBytesConfig,
    DataCollatorForLanguageModeling,
    Trainer,
    TrainingArguments,
)

from hf_mtl import MultiTaskModel, MultiTaskTrainer, UserError, pipeline
from hf_mtl.modeling.quantization import quantized_layers
from tests import toys
from tests.modeling import test_kinds

bitsandbytes = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")

NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
LORA = {"r": 2, "target_modules": "all-linear", "init_lora_weights": False}
WIDTHS = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "initializer_range": 0.1}
AUTO = {"bert": AutoModelForMaskedLM, "llama": AutoModelForCausalLM, "gpt2": AutoModelForCausalLM}
NAMES = {"bert": ("hidden", "mood"), "llama": ("reply", "mood"), "gpt2": ("reply",)}


def saved(folder, family):
    torch.manual_seed(0)
    config = toys.config(family, **({"n_embd": 64, "n_layer": 1} if family == "gpt2" else WIDTHS))
    AUTO[family].from_config(config).save_pretrained(folder / family)
    return str(folder / family)


def in_4_bits(auto, path, **options):
    return auto.from_pretrained(path, quantization_config=BitsAndBytesConfig(**NF4, **options))


def build(folder, model, family="llama", lora=LORA, given=None, **settings):
    args = toys.arguments(folder, **{"max_length": 48, "max_steps": 2, "per_device_train_batch_size": 3} | settings)
    train = {name: test_kinds.data(name, 7, seed) for seed, name in enumerate(NAMES[family])}
    tasks, tokenizer = [test_kinds.TASKS[name] for name in train], test_kinds.tokenizer(family)
    return MultiTaskTrainer(model, args, None, train, None, tokenizer, tasks=tasks, peft_config=lora, **given or {})


def adapter(model):
    return torch.cat([p.detach().flatten() for name, p in model.named_parameters() if "lora_" in name])


@pytest.mark.parametrize(
    "settings",
    [
        {"gradient_method": "unit_norm", "activation_checkpointing": True},
        {
            "noise_method": {"name": "masking", "start": 0},
            "given": {"trusted_dataset": {"reply": test_kinds.data("reply", 3, 5)}},
        },
    ],
    ids=["checkpointing", "masking"],
)
def test_packed_training_in_4_bits_is_that_on_the_rounded_weights(tmp_path, caplog, monkeypatch, settings):
    path, updates = saved(tmp_path, "llama"), []
    for is_quantized in (True, False):
        model = in_4_bits(AutoModelForCausalLM, path)
        if not is_quantized:
            model = model.dequantize(torch.float32)
            monkeypatch.setattr(MultiTaskModel, "can_pack", False)
        trainer = build(tmp_path / "run", model, optim="sgd", **settings)
        before = adapter(trainer.model)
        with caplog.at_level("INFO", "hf_mtl"):
            trainer.train()
        assert bool(quantized_layers(trainer.model)) == is_quantized and "Fast path" in caplog.text
        updates.append(adapter(trainer.model) - before)
    assert toys.relative_error(*updates) < 1e-3


@pytest.mark.parametrize(("family", "options"), [("llama", {}), ("gpt2", {}), ("bert", {"use_dora": True})])
def test_a_run_resumes_reloads_and_exports(tmp_path, family, options):
    path, run = saved(tmp_path, family), tmp_path / "run"

    def trained(checkpoint=None):
        model, settings = path, {"model_init_kwargs": {"quantization_config": NF4}, "save_steps": 1}
        if family == "bert":  # whose head is quantised too, and which gains a pooler that is not
            model, settings["model_init_kwargs"] = in_4_bits(AUTO[family], path), None
        trainer = build(run, model, family, LORA | options, save_strategy="no" if checkpoint else "steps", **settings)
        trainer.train(checkpoint)
        return trainer

    unbroken, resumed = trained(), trained(str(run / "checkpoint-1"))
    assert torch.equal(adapter(resumed.model), adapter(unbroken.model))
    resumed.save_model()
    reloaded = MultiTaskModel.from_pretrained(run)
    assert quantized_layers(reloaded).keys() == quantized_layers(resumed.model).keys() != set()
    name, ids = NAMES[family][0], torch.tensor([[2, 7, 9, 11, 6, 3]])
    expected = resumed.model.eval().head(name).with_backbone()(ids).logits
    assert torch.equal(reloaded.head(name).with_backbone()(ids).logits, expected)
    exported = AUTO[family].from_pretrained(reloaded.export(tmp_path / "out")[name])
    assert not hasattr(exported.config, "quantization_config")
    torch.testing.assert_close(exported(ids).logits, expected, rtol=1e-4, atol=1e-4)
    assert pipeline(run).predict(test_kinds.data(NAMES[family][-1], 2, 9), NAMES[family][-1:])


def test_computing_in_bf16_keeps_the_one_pass_path(tmp_path, caplog):
    options = {"quantization_config": NF4 | {"bnb_4bit_compute_dtype": "bfloat16"}}
    with caplog.at_level("INFO", "hf_mtl"):
        build(tmp_path / "run", saved(tmp_path, "llama"), model_init_kwargs=options, bf16=True, max_steps=1).train()
    assert "Fast path" in caplog.text


def test_evaluating_never_repacks_the_weights(tmp_path):
    model = in_4_bits(AutoModel, saved(tmp_path, "llama"))
    for layer in (layers := quantized_layers(model).values()):
        layer.support_avx512bf16_for_cpu = True
    build(tmp_path / "run", model).evaluate({"mood": test_kinds.data("mood", 2, 9)})
    assert not any(getattr(layer.weight.quant_state, "packing_format_for_cpu", False) for layer in layers)


def test_a_stock_script_gets_the_trainers_update(tmp_path):
    path, tokenizer, updates = saved(tmp_path, "llama"), toys.tokenizer(), []
    rows = [{"input_ids": ids} for ids in tokenizer(list(toys.sentences(8)["text"]))["input_ids"]]
    for trainer_class in (Trainer, MultiTaskTrainer):
        torch.manual_seed(0)
        model = peft.prepare_model_for_kbit_training(in_4_bits(AutoModelForCausalLM, path), False)
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **LORA))
        plain = {"optim": "sgd", "learning_rate": 0.1, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args, before = (
            TrainingArguments(tmp_path / "run", max_steps=2, activation_checkpointing=True, **plain),
            adapter(model),
        )
        trainer_class(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows).train()
        updates.append(adapter(model) - before)
    assert toys.relative_error(*updates) < 1e-3


def test_what_cannot_be_trained_is_refused(tmp_path):
    path = saved(tmp_path, "llama")
    for config, lora, message in [
        (NF4, None, "Add a LoRA adapter"),
        ({"load_in4bit": True}, LORA, "Did you mean 'load_in_4bit'"),
        ({"load_in_8bit": True}, LORA, "needs load_in_4bit"),
        (BitsAndBytesConfig(load_in_8bit=True), LORA, "only those in bitsandbytes' 4 bits"),
    ]:
        with pytest.raises(UserError, match=message):
            build(tmp_path / "run", path, lora=lora, model_init_kwargs={"quantization_config": config})
