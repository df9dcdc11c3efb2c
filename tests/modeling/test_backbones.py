"""Backbones whose settings, tokenizer or files are out of the ordinary."""

import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import distributed
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModel, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification, AutoTokenizer

import hf_mtl
from hf_mtl import MultiTaskModel, MultiTaskTrainer, Task, UserError
from hf_mtl.batching.tokenizing import tokenize
from hf_mtl.modeling.features import logits_and_features
from hf_mtl.modeling.padded import Padding
from hf_mtl.step.engine_choice import choose_engine
from tests import architectures, toys

MOOD = [Task("mood", text="text", label="mood")]
NEXT = Task("next", kind="causal_lm", text="text")
ROWS = toys.sentences(8)
TEXTS = list(ROWS["text"])


def made(folder, model, tasks=MOOD, tokenizer=None, **settings):
    return MultiTaskTrainer(model, toys.arguments(folder, **settings), None, ROWS, None, tokenizer, tasks=tasks)


@pytest.mark.parametrize(("family", "steps"), [("gpt_neox", 2), ("llama", 0)])
def test_a_config_that_pads_with_another_token_than_the_tokenizer(tmp_path, family, steps):
    trainer = toys.trainer(tmp_path, MOOD, model=toys.backbone(family, pad_token_id=4), max_steps=2)
    if steps:
        trainer.train()
    folder = trainer.model.export(tmp_path / "out")["mood"]
    stock, words = AutoModelForSequenceClassification.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    alone = torch.cat([stock(**words(text, return_tensors="pt")).logits for text in TEXTS])
    torch.testing.assert_close(stock(**words(TEXTS, padding=True, return_tensors="pt")).logits, alone)
    for size in (1, 8):
        scores = hf_mtl.pipeline(trainer.model, batch_size=size).predict(ROWS)["mood"][1]
        assert scores == pytest.approx(alone.softmax(1).amax(1).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: toys.backbone("qwen3", is_causal=False), "its tokens see the later ones"),
        (lambda: architectures.backbone("mixtral", output_router_logits=True), "its loss has a further term"),
    ],
)
def test_a_language_model_that_would_learn_something_else_is_refused(tmp_path, model, message):
    with pytest.raises(UserError, match=message):
        made(tmp_path, model(), [NEXT], toys.tokenizer()).train()


@pytest.mark.parametrize("family", ["xlnet", "fnet", "bart"])
@torch.no_grad()
def test_a_rows_features_do_not_depend_on_its_batch(tmp_path, family):
    model = made(tmp_path, architectures.backbone(family), tokenizer=toys.tokenizer()).model.eval()
    table, (task,) = tokenize(ROWS, model.tasks, model.tokenizer), model.tasks
    alone = [logits_and_features(model, table.take(np.array([row])), task)[1] for row in range(len(ROWS))]
    torch.testing.assert_close(logits_and_features(model, table.take(np.arange(len(ROWS))), task)[1], torch.cat(alone))


def test_a_tokenizer_with_more_words_than_the_model_is_refused(tmp_path):
    with pytest.raises(UserError, match="has embeddings for only 20"):
        made(tmp_path, toys.backbone(vocab_size=20), tokenizer=toys.tokenizer())


def test_a_model_on_disk_is_refused(tmp_path, tiny_bert):
    places = {"embeddings": "cpu", "encoder": "disk", "pooler": "cpu"}
    with pytest.raises(UserError, match="device_map spreads the model over cpu, disk"):
        made(tmp_path, tiny_bert, model_init_kwargs={"device_map": places, "offload_folder": str(tmp_path / "disk")})


@pytest.mark.parametrize("wrap", [lambda backbone: backbone, lambda backbone: MultiTaskModel(backbone, [])])
def test_a_model_on_two_devices_is_refused(tmp_path, wrap):
    backbone = toys.backbone()
    backbone.hf_device_map = {"embeddings": 0, "encoder": 1, "pooler": 1}
    with pytest.raises(UserError, match="device_map spreads the model over 0, 1"):
        made(tmp_path, wrap(backbone), tokenizer=toys.tokenizer())


@pytest.fixture
def base(tmp_path):
    toys.backbone().save_pretrained(tmp_path / "base")
    toys.tokenizer().save_pretrained(tmp_path / "base")
    return tmp_path / "base"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_cut_file_of_the_base_model_is_named(tmp_path, base, name):
    whole = (base / name).read_bytes()
    (base / name).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=re.escape(f"{base / name} is damaged")):
        made(tmp_path / "run", str(base))


def test_a_cut_shard_is_named(tmp_path, base):
    (base / "model.safetensors").unlink()
    toys.backbone().save_pretrained(base, max_shard_size="40KB")
    last = max(base.glob("*.safetensors"))
    last.write_bytes(last.read_bytes()[:-10])
    with pytest.raises(UserError, match=re.escape(f"{last} is damaged")):
        made(tmp_path / "run", str(base))


@pytest.mark.parametrize("replacement", [None, torch.zeros(3)])
def test_weights_that_would_be_random_are_refused(tmp_path, base, replacement):
    name, weights = "encoder.layer.1.output.dense.bias", load_file(base / "model.safetensors")
    del weights[name]
    save_file(weights | ({} if replacement is None else {name: replacement}), base / "model.safetensors")
    with pytest.raises(UserError, match=name):
        made(tmp_path / "run", str(base))
    made(tmp_path / "run", AutoModel.from_pretrained(base, ignore_mismatched_sizes=True))  # the message's remedy


def test_a_tokenizer_that_is_not_the_architectures_usual_one_is_kept(tmp_path, caplog):
    trainer = made(tmp_path / "run", toys.backbone("qwen2"), tokenizer=toys.tokenizer())
    trainer.save_model()
    reloaded = MultiTaskModel.from_pretrained(tmp_path / "run")
    assert reloaded.tokenizer(TEXTS)["input_ids"] == toys.tokenizer()(TEXTS)["input_ids"]
    reloaded.export(tmp_path / "out")
    assert "with BertTokenizer.from_pretrained" in caplog.text


def test_a_whole_t5_grows_for_an_added_token_and_reloads(tmp_path):
    words, task = toys.tokenizer(), Task("back", kind="seq2seq", text="text", label="other", metric="perplexity")
    words.add_tokens(["zebra"])
    trainer = made(tmp_path, AutoModelForSeq2SeqLM.from_config(toys.config("t5")), [task], words, max_steps=1)
    trainer.train()
    trainer.save_model()
    expected = hf_mtl.pipeline(trainer.model).evaluate(ROWS, "back")
    assert hf_mtl.pipeline(tmp_path, "cpu").evaluate(ROWS, "back") == pytest.approx(expected)


@pytest.fixture
def shard(tmp_path):
    """Builds a model that FSDP gathers in half precision, on one rank."""

    def sharded(backbone, tasks):
        model = made(tmp_path, backbone, tasks, toys.tokenizer()).model
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
        mesh = distributed.init_device_mesh("cpu", (1,))
        return fully_shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))

    yield sharded
    distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("family", "tasks", "padding"),
    [("llama", [*MOOD, NEXT], Padding.RIGHT), ("bert", MOOD, Padding.RIGHT), ("xlnet", MOOD, Padding.LEFT)],
)
def test_a_sharded_model_is_probed(shard, family, tasks, padding):
    model = shard(architectures.backbone(family), tasks)
    choose_engine(model, "it is sharded")
    assert {model.padding(task) for task in model.tasks} == {padding}


@pytest.mark.parametrize(
    ("family", "options", "task", "message"),
    [("mixtral", {"output_router_logits": True}, NEXT, "further term"), ("mobilebert", {}, MOOD[0], "Launch with DDP")],
)
def test_a_sharded_model_is_refused(shard, family, options, task, message):
    with pytest.raises(UserError, match=message):
        choose_engine(shard(architectures.backbone(family, **options), [task]), "it is sharded")


@pytest.mark.parametrize(("family", "kind"), [("funnel", "masked_lm"), ("youtu", "causal_lm")])
def test_a_padding_embedding_that_loading_zeroes_is_not_trained(tmp_path, family, kind):
    trainer = made(tmp_path, architectures.backbone(family), [Task("lm", kind=kind, text="text")], toys.tokenizer())
    trainer.train()
    trainer.save_model()
    assert torch.equal(toys.weights(MultiTaskModel.from_pretrained(tmp_path)), toys.weights(trainer.model))
