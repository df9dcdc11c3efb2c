"""Tiny runs whose outcome must not depend on the layout.

A new method needs a line in `METHODS` or `STAGED`, and a place in `test_layouts.COVER`.
"""

import faulthandler
import json
import logging
import os
import shutil
import traceback
from dataclasses import dataclass, replace
from functools import cache, partial
from logging.handlers import BufferingHandler
from unittest import mock

import psutil
import pytest
import torch
from datasets import IterableDataset
from torch.nn.functional import cross_entropy
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DataCollatorForLanguageModeling,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)

from hf_mtl import MultiTaskModel, MultiTaskTrainer, Task, UserError, pipeline
from hf_mtl.analysis.audit import audit
from hf_mtl.data import streaming
from hf_mtl.gradients.shards import full_tensor, is_sharded
from hf_mtl.training import tokens
from tests import own_losses, reference, toys
from tests.devices import cuda_on_cpu, stand_in
from tests.devices.simulating import After, Poison, create_fsdp_accelerator, save_and_stop, with_scaler
from tests.modeling import test_kinds
lazy from tests import other_trainers

GLOBAL_BATCH = 12
LORA = {"r": 2, "target_modules": ["query", "value"], "init_lora_weights": False}
AUXILIARY = {"auxiliary": ("animals", "size")}
SHARES = {"mood": 3, "tags": 1, "animals": 1, "size": 2}
SIGNALS = ["gradient_norm", "l2_gain", "gradient_l2_gain"]
SIGNALS += [f"{kind}prediction_gain" for kind in ("", "self_", "target_", "mean_")]

METHODS = {
    "sum": {},
    "projection": {"gradient_method": "projection", **AUXILIARY},
    "metabalance": {"gradient_method": "metabalance", **AUXILIARY},
    "mgda": {"gradient_method": "mgda"},
    "mgda-shared-encoder": {"gradient_method": {"name": "mgda", "shared_encoder": True}},
    "fade": {"gradient_method": "fade", **AUXILIARY},
    "unit_norm": {"gradient_method": "unit_norm"},
    "torchjd": {"gradient_method": "torchjd:UPGrad"},
    # Scalings, samplers and L2 are independent, so they share runs.
    "initial-uniform": {"loss_scaling": "initial", "sampler": {"name": "uniform", "draws": 2}},
    "prior-proportional": {"loss_scaling": "prior", "sampler": {"name": "proportional", "draws": 2}},
    "current-temperature-coupled": {"loss_scaling": "current", "sampler": "temperature", "tuning_free_l2": "coupled"},
    "power_mean-fixed": {"loss_scaling": "power_mean", "sampler": {"name": "fixed", "shares": SHARES, "draws": 3}},
    "exp3-decoupled": {"sampler": {"name": "exp3", "draws": 3, "per_length": True}, "tuning_free_l2": "decoupled"},
    "flad": {"sampler": "flad", **AUXILIARY},
    "counterfactual": {"sampler": "counterfactual"},
    "noise-projection": {"noise_method": "projection", "trusted": ("mood", "tags"), "trusted_finish": "none"},
    "noise-masking": {"noise_method": "masking", "trusted": ("mood", "tags"), "trusted_finish": "none"},
}
# These have stages before or after the schedule. One task a step keeps them short.
_BRIEF = {"trusted": ("mood",), "sampler": "uniform"}
STAGED = {
    "noise-correction": {"noise_method": "correction", **_BRIEF},
    "noise-auto": _BRIEF,
    "finish": {"noise_method": "none", "trusted_finish": {"epochs": 2, "batch_size": 5}, **_BRIEF},
}
# The methods with the most state, together.
STATEFUL = {"sampler": "exp3", "loss_scaling": "initial", "tuning_free_l2": "decoupled", **METHODS["metabalance"]}
STATEFUL |= {"noise_method": "masking", "trusted": ("mood",), "trusted_finish": "none"}


@dataclass(frozen=True)
class Layout:
    ranks: int
    accumulation: int
    fsdp: bool = False
    device: str = "cpu"

    @property
    def settings(self):
        return {
            "per_device_train_batch_size": GLOBAL_BATCH // self.ranks // self.accumulation,
            "gradient_accumulation_steps": self.accumulation,
            "activation_checkpointing": self.ranks > 1,
            "use_cpu": self.device == "cpu",
            "dataloader_pin_memory": False,
        }


LAYOUTS = {"one": Layout(1, 1), "ddp": Layout(2, 2), "fsdp": Layout(2, 2, fsdp=True), "three": Layout(3, 2)}
ACCELERATORS = [stand_in.NAME, *["cuda"] * torch.cuda.is_available()]
LAYOUTS |= {device: Layout(1, 2, device=device) for device in ACCELERATORS}
# With the usual epsilon, Adam turns the rounding noise in a key bias's gradient into steps of full size.
COMMON = {"adam_epsilon": 1e-2, "per_device_eval_batch_size": 3, "logging_strategy": "steps", "logging_steps": 1}

MOVING = {"max_steps": 4, **STATEFUL}

sentences = cache(toys.sentences)


def build(folder, layout, *, auxiliary=(), trusted=(), dropout=0.0, frozen=False, given=None, **settings):
    """Four tasks, two of them on the same rows, and an idle head. No row count divides by 2 or 3."""
    tasks = [*toys.four_tasks(auxiliary), Task("idle", text="text", label="mood", weight=0)]
    train = {"tags": sentences(37, 1), "size": sentences(25, 2)}
    train |= dict.fromkeys(("mood", "animals", "idle"), sentences(31))
    given = {"trusted_dataset": dict.fromkeys(trusted, sentences(7, 8)) or None, **(given or {})}
    model = toys.backbone(dropout=dropout)
    if frozen:
        model.embeddings.requires_grad_(False)
        model.encoder.layer[0].requires_grad_(False)
    return toys.trainer(folder, tasks, train, model=model, given=given, **COMMON | layout.settings | settings)


def build_stock(folder, layout, *, trusted=False, dropout=0.0, given=None, **settings):
    tokenizer = toys.tokenizer()
    rows = [{**tokenizer(row["text"]), "label": toys.MOODS.index(row["mood"])} for row in sentences(31)]
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(toys.config(dropout=dropout, num_labels=3))
    args = toys.arguments(folder, **COMMON | layout.settings | settings)
    given = {"trusted_dataset": rows[:7] if trusted else None, **(given or {})}
    return MultiTaskTrainer(model, args, DataCollatorWithPadding(tokenizer), rows, rows[:13], **given)


def weights(model):
    return torch.cat([full_tensor(tensor).flatten().cpu() for tensor in model.state_dict().values()])


def outcome(trainer, **train):
    start = weights(trainer.model)
    idle = weights(trainer.model.head("idle")) if trainer.tasks[-1].name == "idle" else None
    trainer.train(**train)
    return {
        "start": start,
        "weights": weights(trainer.model),
        "log": [entry for entry in trainer.state.log_history if "loss" in entry],
        "sampler": json.dumps(trainer.run.methods.planner.state_dict()),
        "idle": [weights(trainer.model.head("idle")), idle] if idle is not None else None,
        "sharded": all(map(is_sharded, trainer.model.parameters())),
    }


def trained(folder, layout, builder=build, **settings):
    return outcome(builder(folder, layout, **settings))


def unequal_replicas(folder, layout):
    trainer = build(folder, layout, max_steps=1, given={"eval_dataset": sentences(5)})
    with torch.no_grad():
        next(trainer.model.parameters()).add_(trainer.args.process_index)
    trainer.evaluate()  # after which the stock Trainer would not make the replicas equal
    return outcome(trainer)


def evaluated(folder, layout, builder=build, **settings):
    """Evaluate and save after each step, go back to the step with the highest loss, and predict."""
    best = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    best |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    given = settings.pop("given", {}) | ({"eval_dataset": sentences(13, 5)} if builder is build else {})
    trainer = builder(folder, layout, given=given, max_steps=2, **best, **settings)
    found = outcome(trainer)
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    found["metrics"] = trainer.evaluate()
    if builder is build:
        found["predictions"] = [trainer.predict(sentences(rows, 6)).predictions for rows in (13, 1)]
        found["saved"] = weights(MultiTaskModel.from_pretrained(folder))
    else:
        logits, labels, _ = trainer.predict(trainer.eval_dataset)
        found["predictions"] = [{"task": logits}]
        found["exact"] = {"eval_loss": cross_entropy(torch.from_numpy(logits), torch.from_numpy(labels)).item()}
    return found


def beside_trainer(folder, layout):
    """A stock causal-LM script under both trainers, past an epoch's end. Micro-batches differ in their token counts."""
    tokenizer = toys.tokenizer()
    rows = [{"input_ids": tokenizer(row["text"])["input_ids"]} for row in sentences(31)]
    settings = {
        "max_steps": 4,
        "learning_rate": 1e-2,
        "max_grad_norm": 0.0,
        "save_strategy": "no",
        "disable_tqdm": True,
    }

    def train(trainer_class):
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(toys.config("llama"))
        args = TrainingArguments(str(folder), **settings | COMMON | layout.settings)
        trainer = trainer_class(model, args, DataCollatorForLanguageModeling(tokenizer, mlm=False), rows)
        start = weights(model)
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return {"start": start, "weights": weights(model), "losses": losses}

    return train(MultiTaskTrainer) | {"trainer": train(Trainer)}


def named_losses(folder, layout, method, datasets):
    """Beside the method written by hand. The last evaluation batch leaves the second rank without a row."""
    found, trainer = own_losses.beside_reference(folder, method, datasets(), **COMMON | layout.settings)
    rows = own_losses.rows(8, 3)
    loss = trainer.evaluate(rows)["eval_size_loss"]
    return found | {"losses": [loss, trainer.model(**own_losses.collator()(rows))["losses"]["size"].item()]}


def on_sft_trainer(folder, layout, method, **settings):
    return other_trainers.beside_reference(folder, "sft", method, **COMMON | layout.settings | settings)[0]


def of_kinds(folder, layout, family, names):
    """Language models' heads are tied to the embeddings, and must stay so through sharding, saving and loading."""
    settings = COMMON | layout.settings | {"max_steps": 2, "gradient_method": "unit_norm", "save_steps": 1}
    tasks = [test_kinds.TASKS[name] for name in names]
    tasks = [replace(task, metric="perplexity") if task.kind == "seq2seq" else task for task in tasks]
    train = {name: test_kinds.data(name, 13, seed) for seed, name in enumerate(names)}

    def trainer(**more):
        args = toys.arguments(folder, max_length=48, **settings, **more)
        return MultiTaskTrainer(
            toys.backbone(family), args, None, train, None, test_kinds.tokenizer(family), tasks=tasks
        )

    first = trainer(save_strategy="steps")
    found = outcome(first)
    found["metrics"] = first.evaluate({name: test_kinds.data(name, 3, 9) for name in names})
    found["saved"] = weights(MultiTaskModel.from_pretrained(folder / "checkpoint-2"))
    found["resumed"] = outcome(trainer(), resume_from_checkpoint=str(folder / "checkpoint-1"))["weights"]
    return found


def chunked(folder, layout):
    """Ranks compute the logits of a tied head in unequally many chunks."""
    with mock.patch("hf_mtl.modeling.network.chunk_size", lambda vocabulary: 4):
        return of_kinds(folder, layout, "llama", ("reply", "mood"))


def answered(folder, layout, family, **settings):
    """Each task's gradient, and the pipeline's answers."""
    names, still = test_kinds.SERVED[family], {"learning_rate": 0.0, "max_steps": 1, "gradient_method": "unit_norm"}
    trainer = test_kinds.build(folder, family, names, 13, **layout.settings | still | settings)
    if trainer.accelerator.scaler is not None:  # whose usual first steps overflow
        trainer.accelerator.scaler = torch.amp.GradScaler(layout.device, init_scale=256.0)
    seen = toys.Gradients(trainer)
    trainer.train()
    parameters, pipe = list(trainer.model.parameters()), pipeline(trainer.model)
    return {
        "gradients": [reference.flat(slot, parameters).cpu() / seen.step.result.loss_scale for slot in seen.slots[0]],
        "answers": {name: pipe.predict(test_kinds.data(name, 2, 9), [name])[name][0] for name in names},
        "packed": seen.step.objective.packed,
        "device": trainer.model.device.type,
    }


def scaled(folder, layout, scale=1024.0, **settings):
    return outcome(with_scaler(build(folder, layout, **settings), scale))


def static(folder, layout):
    """On imitated CUDA kernels and graphs."""
    with pytest.MonkeyPatch.context() as patch:
        cuda_on_cpu.offer(patch)
        found = trained(folder, layout, max_steps=2, activation_checkpointing=False, **METHODS["projection"])
        assert cuda_on_cpu.Graphs.replays > 6  # which the probe takes
    return found


def poisoned(folder, layout, scale=None):
    trainer = build(folder, layout, **METHODS["metabalance"])
    Poison(trainer, "tags", {1})
    return outcome(with_scaler(trainer, scale) if scale else trainer)


def resumed(folder, layout, builder=build, stop=4, **settings):
    """A run with dropout that is resumed inside its second epoch, and the unbroken one."""
    settings = {"dropout": 0.1, "max_steps": stop + 2, **settings}
    first = builder(folder, layout, **settings)
    first.add_callback(After(stop, lambda control: setattr(control, "should_save", True)))
    unbroken = outcome(first)
    second = outcome(builder(folder, layout, **settings), resume_from_checkpoint=True)
    return second | {"unbroken": unbroken, "epoch": unbroken["log"][stop - 1]["epoch"]}


def resumed_in_stages(folder, layout, every, **settings):
    """An unbroken run with dropout, and the weights that a run ends with from each of its checkpoints."""
    settings = {"dropout": 0.1, "save_steps": every, **settings}
    found = outcome(build(folder, layout, save_strategy="steps", **settings))
    found["resumed"] = {
        step: outcome(build(folder, layout, **settings), resume_from_checkpoint=str(folder / f"checkpoint-{step}"))[
            "weights"
        ]
        for step in range(every, found["log"][-1]["step"], every)
    }
    return found


def moved(folder, layout):
    """Resume here what a single process began."""
    return outcome(build(folder, layout, **MOVING), resume_from_checkpoint=str(folder.parents[1] / "checkpoint-2"))


def begin(folder, layout):
    trainer = build(folder, layout, **MOVING)
    trainer.add_callback(After(2, save_and_stop))
    return outcome(trainer)


def audited(folder, layout):
    args, task = toys.arguments(folder, **COMMON | layout.settings), Task("mood", text="text", label="mood")
    rows = audit(sentences(131), toys.backbone(), task=task, args=args, processing_class=toys.tokenizer()).rows
    return {"suspicion": sorted(zip(rows["row"], rows["suspicion"], strict=True))}


def on_two_hosts(folder, layout):
    """Each rank is the first of its machine. One was killed before it had saved step 3."""
    rank = int(os.environ["RANK"])
    own, given = folder / f"host-{rank}", {"eval_dataset": sentences(3, 5)}
    saving = {"save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1, "dropout": 0.1}
    saving |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    with mock.patch.object(TrainingArguments, "local_process_index", 0):
        assert not build(folder / "shared", layout, save_on_each_node=True).args.save_on_each_node
        unbroken = outcome(build(own, layout, given=given, **saving))
        if rank:
            shutil.rmtree(own / "checkpoint-3")
        trainer = build(own, layout, given=given, **saving)
        found = outcome(trainer, resume_from_checkpoint=True)
        trainer.save_model()
        assert trainer.checkpointer.resumed == own / "checkpoint-2"
        build_stock(folder / f"stock-{rank}", layout).save_model()
        AutoModelForSequenceClassification.from_pretrained(folder / f"stock-{rank}")
        with pytest.raises(UserError, match="Copy one into the output_dir of rank 1"):
            build(folder / "new" if rank else own, layout, given=given, **saving).train(True)
    again = {"saved": MultiTaskModel.from_pretrained(own), "last": MultiTaskModel.from_pretrained(own / "checkpoint-3")}
    return found | {"unbroken": unbroken} | {name: weights(model) for name, model in again.items()}


def streamed(folder, layout):
    """Only the first rank's stream has the rows. A later run fails within it, and is resumed."""

    def trainer(fails_at=None, **more):
        def rows():
            for number, row in enumerate(sentences(41, int(os.environ.get("RANK", 0)))):
                if number == fails_at:
                    raise OSError("cut off")
                yield row

        settings = COMMON | layout.settings | {"max_steps": 4} | more
        return toys.trainer(folder, toys.four_tasks()[:1], IterableDataset.from_generator(rows), **settings)

    with mock.patch.object(streaming, "BLOCK_ROWS", 10):
        found = outcome(trainer())
        with pytest.raises(UserError, match="Task 'mood': the stream failed after 30 rows"):
            trainer(35, save_strategy="steps", save_steps=2).train()
        assert torch.equal(outcome(trainer(), resume_from_checkpoint=True)["weights"], found["weights"])
    return found


def tokenized(folder, layout):
    """How often this rank tokenises, and how many token files it has mapped."""
    with mock.patch.object(tokens, "token_batches", wraps=tokens.token_batches) as tokenising:
        trainer = build(folder, layout)
    trainer.accelerator.wait_for_everyone()
    return {
        "calls": tokenising.call_count,
        "sources": len(trainer.setup.sources),
        "mapped": mapped(folder),
        "left": os.listdir(folder),
    }


def mapped(folder):
    """The files of the folder that this process has mapped."""
    return {region.path for region in psutil.Process().memory_maps() if region.path.startswith(str(folder))}


SAME = {
    # A sampler gets a third step, to act on what it has learned.
    **{name: partial(trained, max_steps=2 + ("sampler" in more), **more) for name, more in (METHODS | STAGED).items()},
    "stock-trusted": partial(trained, builder=build_stock, trusted=True),
    **{f"signal-{name}": partial(trained, sampler={"name": "exp3", "signal": name}) for name in SIGNALS},
    "stateful": partial(trained, **MOVING),
    "frozen": partial(trained, frozen=True, max_steps=2, **METHODS["projection"]),
    "scaler": partial(scaled, **STATEFUL),
    "static": static,
    "streamed": streamed,
    "non-finite": poisoned,
    "overflow": partial(poisoned, scale=1024.0),
    "unequal-replicas": unequal_replicas,
}
EVALUATED = {
    "encoder-kinds": partial(of_kinds, family="bert", names=("choice", "answer", "hidden")),
    "decoder-kinds": chunked,
    "seq2seq-kinds": partial(of_kinds, family="t5", names=("back", "tags")),
    "evaluated": evaluated,
    "lora": partial(evaluated, given={"peft_config": LORA}, **METHODS["projection"]),
    "stock": partial(evaluated, builder=build_stock),
    "stock-lora": partial(evaluated, builder=build_stock, given={"peft_config": LORA}),
}
RESUMED = {
    "resumed": partial(resumed, stop=7, **STATEFUL),
    "resumed-lora": partial(resumed, given={"peft_config": LORA}),
    "resumed-stock": partial(resumed, builder=build_stock),
    "resumed-stock-lora": partial(resumed, builder=build_stock, given={"peft_config": LORA}),
}
ALL = EVALUATED | RESUMED | SAME | {"tokenized": tokenized, "moved": moved, "begun": begin, "audited": audited}
ALL["resumed-in-stages"] = partial(resumed_in_stages, every=3, **STAGED["noise-auto"])
ALL["two-hosts"] = on_two_hosts
ALL["stock-causal-lm"] = beside_trainer
BY_HAND = {
    "named-projection": partial(named_losses, method="projection", datasets=own_losses.rows),
    "named-metabalance": partial(named_losses, method="metabalance", datasets=own_losses.two_datasets),
}
BY_HAND["sft-projection"] = partial(on_sft_trainer, method="projection")
BY_HAND["sft-packed-metabalance"] = partial(on_sft_trainer, method="metabalance", padding_free=True)
ALL |= BY_HAND
ALL["bf16"] = partial(trained, bf16=True, max_steps=2, **METHODS["projection"])
BACKBONES = {
    f"{family}-{precision}": partial(answered, family=family, bf16=precision == "bf16", fp16=precision == "fp16")
    for family in ("bert", "modernbert", "mpnet", "deberta-v2", "albert", "gpt2", "qwen2", "t5")
    for precision in ("float32", "bf16", "fp16")
}


def run_all(folder, layout, names=ALL):
    """On each rank: write every scenario's outcome and messages, or its traceback."""
    faulthandler.enable()
    folder.mkdir(exist_ok=True)
    if layout.device == stand_in.NAME:
        stand_in.install()
    if layout.fsdp:
        MultiTaskTrainer.create_accelerator_and_postprocess = create_fsdp_accelerator
    messages = BufferingHandler(10**6)
    logging.getLogger("hf_mtl").addHandler(messages)
    logging.getLogger("hf_mtl").setLevel(logging.INFO)
    for name in names:
        try:
            found = (ALL | BACKBONES)[name](folder / name, layout)
        except Exception:
            found = {"error": traceback.format_exc()}
        found["messages"] = "\n".join(record.getMessage() for record in messages.buffer)
        messages.flush()
        torch.save(found, folder / f"{name}.{os.environ.get('RANK', 0)}.pt")
