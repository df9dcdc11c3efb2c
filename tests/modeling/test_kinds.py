"""The kinds that lay out their own rows, on every covered backbone, against stock models on padded batches."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import sacrebleu
import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import hf_mtl
from hf_mtl import MultiTaskModel, MultiTaskTrainer, Task, UserError
from hf_mtl.batching.tokenizing import tokenize
from hf_mtl.tasks import resolve_task
from tests import reference, toys

ENCODERS = ["bert", "xlm-roberta", "electra", "mpnet", "deberta-v2", "modernbert"]
DECODERS = ["gpt2", "llama", "qwen2", "qwen3"]
TASKS = {
    "choice": Task("choice"),
    "answer": Task("answer", kind="question_answering", text="other", text_pair="text", label="mood"),
    "hidden": Task("hidden", kind="masked_lm", text="text"),
    "plain": Task("plain", kind="causal_lm", text="text"),
    "reply": Task("reply", kind="causal_lm", text="other", label="text"),
    "back": Task("back", kind="seq2seq", text="text", label="other", prefix="say "),
    **{task.name: task for task in toys.four_tasks()},
}
SERVED = {
    **dict.fromkeys(ENCODERS, ("choice", "answer", "hidden", "mood", "tags")),
    **dict.fromkeys(DECODERS, ("plain", "reply", "mood", "tags")),
    "t5": ("back", "mood", "tags", "answer"),
    "albert": ("choice", "answer", "hidden"),
    "bart": ("back", "mood"),
    "gpt_neox": ("plain", "reply"),
}


def data(name, rows=5, seed=0):
    sentences = toys.sentences(rows, seed)
    if name != "choice":
        return sentences
    choices = {"choices": [toys.MOODS] * rows, "label": [toys.MOODS.index(mood) for mood in sentences["mood"]]}
    return Dataset.from_dict({"text": list(sentences["text"]), "question": list(sentences["other"]), **choices})


def tokenizer(family="bert"):
    made = toys.tokenizer()
    made.eos_token = "[SEP]"
    if family not in ENCODERS:
        made.model_input_names = ["input_ids", "attention_mask"]
    return made


def build(folder, family, names, rows=5, model=None, **settings):
    train = {name: data(name, rows, seed) for seed, name in enumerate(names)}
    options = {"per_device_train_batch_size": rows, "max_length": 48, **settings}
    given = options.pop("given", {})
    arguments = toys.arguments(folder, **options)
    tasks = [TASKS[name] for name in names]
    return MultiTaskTrainer(
        model or toys.backbone(family), arguments, None, train, None, tokenizer(family), tasks=tasks, **given
    )


def pad(rows, value=0):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def stock_loss(stock, task, dataset, words, batch):
    """The loss as a stock script would compute it. `batch` supplies only the masked language model's draw."""
    rows, kind = dataset.to_dict(), task.spec.name
    if kind == "multiple_choice":
        prompts = [
            f"{text} {question}"
            for text, question in zip(rows["text"], rows["question"], strict=True)
            for _ in range(3)
        ]
        inputs = words(prompts, toys.MOODS * len(dataset), padding=True, return_tensors="pt")
        return stock(
            **{key: value.view(len(dataset), 3, -1) for key, value in inputs.items()},
            labels=torch.tensor(rows["label"]),
        ).loss
    if kind == "question_answering":  # row by row, since the stock softmax would include padding
        losses = []
        for row in dataset:
            inputs = words(row["other"], row["text"], return_tensors="pt")
            token = torch.tensor([inputs.char_to_token(row["text"].index(row["mood"]), sequence_index=1)])
            losses.append(stock(**inputs, start_positions=token, end_positions=token).loss)
        return sum(losses) / len(losses)
    if kind == "masked_lm":
        labels = np.full(len(batch.rows.input_ids), -100)
        labels[batch.rows.word_tokens] = batch.rows.targets[task.name]
        ids, labels = (np.split(values, batch.rows.first_tokens[1:]) for values in (batch.rows.input_ids, labels))
        return stock(
            input_ids=pad(ids), attention_mask=pad([[1] * len(row) for row in ids]), labels=pad(labels, -100)
        ).loss
    if kind == "causal_lm":
        ids = labels = words(rows["text"])["input_ids"]
        if task.name == "reply":
            prompts = [row[:-1] for row in words(rows["other"])["input_ids"]]
            labels = [[-100] * len(prompt) + row[1:] for prompt, row in zip(prompts, ids, strict=True)]
            ids = [prompt + row[1:] for prompt, row in zip(prompts, ids, strict=True)]
        return stock(input_ids=pad(ids), attention_mask=pad(ids) != 0, labels=pad(labels, -100)).loss
    if kind == "seq2seq":
        inputs = words([f"say {text}" for text in rows["text"]], padding=True, return_tensors="pt")
        return stock(**inputs, labels=pad(words(rows["other"])["input_ids"], -100)).loss
    return stock(**reference.stock_batch(task, dataset, words)).loss


@pytest.mark.parametrize("family", SERVED)
@pytest.mark.every_third
def test_gradients_equal_each_tasks_stock_export(tmp_path, family, as_long_texts):
    trainer = build(
        tmp_path / "run",
        family,
        SERVED[family],
        gradient_method="unit_norm",
        learning_rate=0.0,
        max_grad_norm=0.0,
        max_steps=1,
    )
    seen = toys.Gradients(trainer)
    trainer.train()
    assert seen.step.objective.packed == (family not in ("albert", "bart", "gpt_neox"))
    result, model = seen.step.result, trainer.model
    batches = {batch.tasks[0]: batch for batch in result.micro_batches[0]}
    for name, stock in reference.stock_models(model, tmp_path / "export").items():
        loss = stock_loss(stock, model.task(name), trainer.train_dataset[name], model.tokenizer, batches[name])
        loss.backward()
        assert result.losses[name] == pytest.approx(loss.item(), rel=1e-5)
        ours = dict(model.head(name).with_backbone().named_parameters(remove_duplicate=False))
        expected = {ours[key]: p.grad for key, p in stock.named_parameters() if p.grad is not None}
        actual, parameters = seen.slots[0][result.loss_weights[name].slot], list(model.parameters())
        assert toys.relative_error(reference.flat(actual, parameters), reference.flat(expected, parameters)) < 1e-5, (
            name
        )


@pytest.mark.parametrize("family", ["bert", "deberta-v2", "gpt2", "llama", "t5"])
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.every_third
def test_a_trained_model_reloads_and_resumes(tmp_path, family, lora):
    adapter = {"peft_config": {"r": 2, "target_modules": "all-linear"}} if lora else {}
    settings = {
        "max_steps": 4,
        "save_strategy": "steps",
        "save_steps": 2,
        "max_length": 24,
        "given": adapter,
        "activation_checkpointing": True,
    }
    runs = [
        build(tmp_path / name, family, SERVED[family], model=toys.backbone(family, 0.1), **settings) for name in "ab"
    ]
    seen = toys.Gradients(runs[0])
    runs[0].train()
    runs[1].train(str(tmp_path / "a" / "checkpoint-2"))
    assert seen.step.objective.packed
    assert torch.equal(toys.weights(runs[0].model), toys.weights(runs[1].model))
    reloaded = hf_mtl.pipeline(tmp_path / "a" / "checkpoint-4", "cpu")
    reloaded.model.tokenizer = runs[0].model.tokenizer
    assert [p.requires_grad for p in reloaded.model.parameters()] == [
        p.requires_grad for p in runs[0].model.parameters()
    ]
    scores = runs[0].evaluate(runs[0].train_dataset)
    for name, dataset in runs[0].train_dataset.items():
        own = {f"eval_{name}_{metric}": value for metric, value in reloaded.evaluate(dataset, name).items()}
        assert own == pytest.approx({key: scores[key] for key in own}, rel=1e-4)


@pytest.mark.parametrize(
    ("family", "name"), [("bert", "hidden"), ("bert", "answer"), ("gpt2", "reply"), ("t5", "back")]
)
def test_accumulation_equals_one_large_batch(tmp_path, family, name):
    losses = [
        build(
            tmp_path / str(size),
            family,
            [name],
            9,
            per_device_train_batch_size=size,
            gradient_accumulation_steps=6 // size,
            optim="sgd",
        )
        .train()
        .training_loss
        for size in (6, 2)
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)


@pytest.mark.parametrize(
    ("family", "name", "reason"),
    [
        ("bert", "plain", "no decoder"),
        ("gpt2", "hidden", "AutoModelForMaskedLM"),
        ("gpt2", "choice", "MultipleChoice"),
        ("bert", "back", "Seq2Seq"),
        ("bart", "hidden", "no encoder"),
    ],
)
def test_a_kind_that_the_backbone_cannot_serve_is_refused(tmp_path, family, name, reason):
    with pytest.raises(UserError, match=reason):
        build(tmp_path, family, [name])


def test_language_tasks_share_one_pretrained_head(tmp_path):
    stock = AutoModelForCausalLM.from_config(toys.config("llama", tie_word_embeddings=False))
    stock.save_pretrained(tmp_path / "base")
    model = build(tmp_path / "run", "llama", ["plain", "reply"], model=str(tmp_path / "base")).model
    assert model.head("plain") is model.head("reply")
    assert torch.equal(model.head("plain").stock.lm_head.weight, stock.lm_head.weight)
    assert model.parameter_table().task_specific == []


def test_an_output_layer_that_its_config_calls_tied_stays_apart(tmp_path):
    stock = AutoModelForSeq2SeqLM.from_config(toys.config("t5"))
    stock.lm_head.weight = torch.nn.Parameter(torch.randn_like(stock.lm_head.weight))
    build(tmp_path, "t5", ["back"], model=stock).save_model()
    [exported] = reference.stock_models(MultiTaskModel.from_pretrained(tmp_path), tmp_path / "export").values()
    assert torch.equal(exported.lm_head.weight, stock.lm_head.weight)
    assert torch.equal(exported.shared.weight, stock.shared.weight)


@pytest.mark.parametrize(("family", "name"), [("gpt2", "reply"), ("t5", "back")])
def test_generation_equals_the_exports_and_is_scored_by_sacrebleu(tmp_path, family, name, monkeypatch):
    monkeypatch.setattr(TASKS[name], "metric", "chrf")
    trainer = build(tmp_path / "run", family, [name], max_steps=25)
    trainer.train()
    rows, task, words = trainer.train_dataset[name], trainer.tasks[0], trainer.model.tokenizer
    ours, _ = hf_mtl.pipeline(trainer.model).predict(rows)[name]
    [stock] = reference.stock_models(trainer.model, tmp_path / "export").values()
    for text, answer in zip(rows[task.text], ours, strict=True):
        ids = words(task.prefix + text, return_tensors="pt")["input_ids"]
        ids = ids if family == "t5" else ids[:, :-1]
        output = stock.generate(ids, max_new_tokens=48)[0, 0 if family == "t5" else ids.shape[1] :]
        assert words.decode(output, skip_special_tokens=True) == answer
    scores = trainer.evaluate(rows)
    assert scores["eval_score"] == pytest.approx(sacrebleu.corpus_chrf(ours, [list(rows[task.label])]).score / 100)
    assert scores[f"eval_{name}_perplexity"] == pytest.approx(math.exp(scores["eval_loss"]))
    assert scores["eval_score"] > 0.1


def test_an_answer_late_in_a_long_context_is_learned_and_found(tmp_path):
    random = np.random.default_rng(0)
    contexts = [" ".join([*random.choice(toys.FILLER[:-1], 20 + row % 23), "cat", "saw", "a"]) for row in range(32)]
    answers = [{"text": ["cat"], "answer_start": [context.index("cat")]} for context in contexts]
    rows = Dataset.from_dict({"question": ["the big"] * 32, "context": contexts, "answers": answers})
    trainer = toys.trainer(tmp_path, [Task("qa")], rows, max_length=16, max_steps=40)
    trainer.train()
    assert trainer.evaluate(rows)["eval_qa_exact_match"] == 1
    assert hf_mtl.pipeline(trainer.model)(("the big", "old " * 90 + "cat saw a dog"))["qa"]["label"] == "cat"


def test_answer_scores_follow_squad():
    task = Task("qa", kind="question_answering")
    cells = [{"text": ["The Cat.", "dog"], "answer_start": [0, 0]}, "big old horse"]
    assert task.spec.metrics(task, ["cat", "a horse runs"], cells) == pytest.approx(
        {"f1": (1 + 0.4) / 2, "exact_match": 0.5}
    )


def test_rows_may_differ_in_their_number_of_choices(tmp_path):
    rows = Dataset.from_dict(
        {"text": ["cat", "dog"], "choices": [["good", "bad"], ["a", "big", "old"]], "label": ["B", "C"]}
    )
    trainer = toys.trainer(tmp_path, [Task("pick")], rows, max_steps=15, label_smoothing_factor=0.1)
    assert trainer.train().training_loss < 2
    assert hf_mtl.pipeline(trainer.model).predict(rows)["pick"][0] == [1, 2]
    with pytest.raises(UserError, match=r"row 0.*2 choices"):
        trainer.evaluate(rows.map(lambda row: {"label": "C"}))


def learned_text(task, rows):
    words = tokenizer("gpt2")
    task = resolve_task(task, rows)
    return words.decode(tokenize(rows, [task], words).targets(task.name))


def test_the_loss_is_on_the_answer_alone():
    turns = [("system", "old"), ("user", "cat"), ("assistant", "good dog"), ("user", "horse"), ("assistant", "bad")]
    chat = Dataset.from_dict({"messages": [[{"role": role, "content": text} for role, text in turns]]})
    assert learned_text(Task("chat", max_length=64), chat) == "good dog [SEP] bad [SEP]"
    pairs = Dataset.from_dict({"prompt": ["cat " * 50], "completion": ["good dog"]})
    assert learned_text(Task("pair", max_length=8), pairs) == "good dog [SEP]"


def test_masks_follow_from_the_seed_and_change_with_each_pass(tmp_path):
    loaders = [
        build(tmp_path, "bert", ["hidden"], 40, train_sampling_strategy="sequential").setup.plan()[0] for _ in range(2)
    ]
    [[first]], [[again]], [[second]] = (loader.draw({"hidden": 1}) for loader in (*loaders, loaders[0]))
    assert (first.rows.input_ids == again.rows.input_ids).all()
    assert (first.rows.input_ids != second.rows.input_ids).any()
    assert 0.12 < len(first.rows.words) / (len(first.rows.input_ids) - 80) < 0.22
    assert 0.65 < (first.rows.input_ids[first.rows.word_tokens] == toys.VOCABULARY.index("[MASK]")).mean() < 0.95


def test_masks_are_filled_as_the_export_fills_them(tmp_path):
    model = build(tmp_path, "bert", ["hidden"]).model
    [stock] = reference.stock_models(model, tmp_path / "export").values()
    best = stock(**model.tokenizer("the [MASK] runs", return_tensors="pt")).logits[0, 2].softmax(0).max(0)
    answer = hf_mtl.pipeline(model)("the [MASK] runs")["hidden"]
    assert answer == {
        "label": [model.tokenizer.decode([best.indices])],
        "score": [pytest.approx(best.values.item(), rel=1e-4)],
    }


@pytest.mark.parametrize("family", ["gpt2", "t5"])
def test_stock_generating_scripts_drop_in(tmp_path, family):
    words, is_t5 = tokenizer(family), family == "t5"
    model = (AutoModelForSeq2SeqLM if is_t5 else AutoModelForCausalLM).from_config(toys.config(family))
    collator = DataCollatorForSeq2Seq(words, model) if is_t5 else DataCollatorForLanguageModeling(words, mlm=False)
    rows, trusted = (
        toys.sentences(16, seed).map(lambda row: words(row["text"], text_target=row["other"] if is_t5 else None))
        for seed in (0, 9)
    )
    settings = {
        "optim": "sgd",
        "learning_rate": 0.1,
        "max_steps": 4,
        "train_sampling_strategy": "sequential",
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
        "predict_with_generate": is_t5,
        "generation_max_length": 6,
    }

    def run(cls, name, **given):
        arguments = Seq2SeqTrainingArguments(str(tmp_path / name), **settings)
        trainer = cls(copy.deepcopy(model), arguments, collator, rows, rows, words, **given)
        trainer.train()
        return toys.weights(trainer.model) - toys.weights(model), trainer.predict(rows.select(range(3))).predictions

    (stock, expected), (ours, predicted) = run(Seq2SeqTrainer, "stock"), run(MultiTaskTrainer, "ours")
    assert toys.relative_error(ours, stock) < 1e-4
    assert np.allclose(predicted, expected, atol=1e-4)
    assert 0.01 < toys.relative_error(run(MultiTaskTrainer, "steered", trusted_dataset=trusted)[0], stock) < 10


def test_a_task_is_added_to_a_saved_model_and_another_dropped(tmp_path):
    first = build(tmp_path / "first", "bert", ["mood", "tags"])
    first.train()
    first.save_model()
    model = MultiTaskModel.from_pretrained(tmp_path / "first")
    model.backbone.requires_grad_(False)
    model.drop_task("mood")
    second = build(tmp_path / "second", "bert", ["choice"], model=model)
    second.train()
    second.save_model()
    pipe, rows = hf_mtl.pipeline(tmp_path / "second", "cpu"), toys.sentences(4)
    assert [task.name for task in pipe.tasks] == ["tags", "choice"]
    assert pipe.predict(rows, ["tags"]) == hf_mtl.pipeline(first.model).predict(rows, ["tags"])


@pytest.mark.parametrize("family", ["bert", "roberta", "distilbert", "modernbert", "gpt2"])
def test_alignment_and_bottleneck_are_trained_saved_and_folded_into_exports(tmp_path, family):
    tasks = toys.four_tasks()[:3]
    tasks[0].covariance_alignment = tasks[1].covariance_alignment = True
    rows = toys.sentences(12)
    trainer = toys.trainer(
        tmp_path / "run", tasks, rows, model=toys.backbone(family), bottleneck=5, gradient_method="mgda"
    )
    seen, before = toys.Gradients(trainer), toys.weights(trainer.model.bottleneck)
    trainer.train()
    trainer.save_model()
    assert seen.step.objective.packed
    assert not torch.equal(trainer.model.head("mood").alignment.weight, torch.eye(24))
    assert not torch.equal(toys.weights(trainer.model.bottleneck), before)
    losses, _ = reference.task_gradients(
        MultiTaskModel.from_pretrained(tmp_path / "run"), trainer.train_dataset, tmp_path / "export"
    )
    scores = trainer.evaluate(rows)
    assert losses == pytest.approx({name: scores[f"eval_{name}_loss"] for name in losses}, rel=1e-4)
    with pytest.raises(UserError, match="folded"):
        build(tmp_path / "refused", "gpt2", ["plain"], bottleneck=5)


@pytest.mark.parametrize("metric", ["perplexity", ["perplexity"], {"name": "perplexity"}])
@pytest.mark.parametrize(("family", "name"), [("gpt2", "plain"), ("t5", "back")])
def test_perplexity_needs_no_generated_texts_however_it_is_named(tmp_path, family, name, metric, monkeypatch):
    monkeypatch.setitem(TASKS, name, replace(TASKS[name], metric=metric))
    scores = build(tmp_path, family, [name]).evaluate(data(name))
    assert {key for key in scores if name in key} == {f"eval_{name}_perplexity", f"eval_{name}_loss"}
