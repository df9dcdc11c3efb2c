"""Replies are greedy, stop where the turn ends and do not depend on their batch, in the pipeline and in exports."""

import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import hf_mtl
from hf_mtl import MultiTaskTrainer, Task
from hf_mtl.reporting.usage import multitask_snippet, stock_snippet
from tests import chats, toys

ECHO = [{"messages": chat} for chat in chats.ECHO]
SEARCHING = {
    "num_beams": 4,
    "num_return_sequences": 2,
    "min_length": 60,
    "repetition_penalty": 5.0,
    "no_repeat_ngram_size": 1,
    "suppress_tokens": list(range(8, 90)),
    "return_dict_in_generate": True,
}


def trained(folder, base, rows, steps=100, **task):
    arguments = toys.arguments(folder / "run", max_steps=steps, per_device_train_batch_size=2)
    trainer = MultiTaskTrainer(base, arguments, None, rows, tasks=[Task("chat", **{"max_length": 96, **task})])
    if steps:
        trainer.train()
    trainer.save_model()
    return trainer


def edit(path, change):
    path = Path(path)
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def exported_reply(model, folder, question):
    folder = model.export(folder)["chat"]
    words = AutoTokenizer.from_pretrained(folder)
    inputs = words.apply_chat_template(chats.chat(question), add_generation_prompt=True, return_tensors="pt")
    ids = AutoModelForCausalLM.from_pretrained(folder).generate(**inputs, max_new_tokens=40, tokenizer=words)
    return words.decode(ids[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize(
    ("template", "end"),
    [("closing", "<|im_end|>"), ("other_last_end", "<|im_end|>"), ("end_of_several_tokens", "</turn>")],
)
def test_a_reply_stops_at_the_end_of_its_turn(tmp_path, template, end):
    trained(tmp_path, chats.decoder(tmp_path / "base", template), ECHO)
    pipe = hf_mtl.pipeline(tmp_path / "run", "cpu")
    question, answer = chats.chat("Tea or coffee?"), {"chat": {"label": "tea", "score": None}}
    assert pipe({"messages": question}) == pipe(question) == pipe("Tea or coffee?") == answer
    mixed = pipe([chats.ECHO[0][:3], "Left or right?", {"messages": chats.ECHO[1]}])
    assert [one["chat"]["label"] for one in mixed] == ["iced", "left", "later"]
    assert exported_reply(pipe.model, tmp_path / "export", "Tea or coffee?") == f"tea{end}"


def test_generation_is_greedy_whatever_the_base_model_asks_for(tmp_path, monkeypatch, capsys):
    base = chats.decoder(tmp_path / "base", "rewriting")
    edit(f"{base}/generation_config.json", lambda config: config | SEARCHING)
    trainer = trained(tmp_path, base, chats.INSTRUCTIONS, metric="chrf")
    assert trainer.evaluate(chats.INSTRUCTIONS)["eval_chat_chrf"] == 1
    assert exported_reply(trainer.model, tmp_path / "export", "Name a bird") == "<think></think>\nWren<|im_end|>"
    for folder, snippet in (
        ("run", multitask_snippet(trainer.tasks)),
        ("export/chat", stock_snippet(trainer.tasks[0], adapter=False, tokenizer=True)),
    ):
        monkeypatch.chdir(tmp_path / folder)
        exec(snippet, {})
    assert "user\nHello!\nassistant\n" in capsys.readouterr().out


def greedy(step, ids, count, end):
    """One token at a time, without `generate`."""
    written = []
    while len(written) < count and end not in written:
        written.append(int(step(torch.tensor([ids + written]))[0, -1].argmax()))
    return written


@torch.no_grad()
def test_seq2seq_is_greedy_after_its_forced_first_token(tmp_path):
    words = chats.tokenizer(None)
    torch.manual_seed(0)
    config = toys.config("bart", vocab_size=len(words), eos_token_id=0, pad_token_id=1, init_std=0.5)
    stock = AutoModelForSeq2SeqLM.from_config(config).eval()
    stock.generation_config.update(forced_bos_token_id=95, **SEARCHING)
    stock.save_pretrained(tmp_path / "base")
    words.save_pretrained(tmp_path / "base")
    trained(tmp_path, str(tmp_path / "base"), [{"source": "a", "target": "b"}], 0, kind="seq2seq", max_length=9)
    source = torch.tensor([words("abc")["input_ids"]])
    expected = [95, *greedy(lambda ids: stock(source, decoder_input_ids=ids).logits, [3, 95], 8, 0)]
    assert hf_mtl.pipeline(tmp_path / "run", "cpu")("abc")["chat"]["label"] == words.decode(expected, True).strip()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"n_positions": 24}),
        ("llama", {"max_position_embeddings": 24}),
        ("blenderbot", {"max_position_embeddings": 24, "is_encoder_decoder": False, "is_decoder": True}),
    ],
)
@torch.no_grad()
def test_an_answer_does_not_depend_on_its_batch(tmp_path, family, options, caplog, monkeypatch):
    monkeypatch.setitem(toys._CONFIGS, "blenderbot", toys._CONFIGS["bart"] | {"init_std": 0.5})
    base = chats.decoder(tmp_path / "base", None, family, **options)
    stock, words = AutoModelForCausalLM.from_pretrained(base), chats.tokenizer(None)
    trainer = trained(tmp_path, stock, [{"prompt": "a", "completion": "b"}], 0, max_length=24)
    prompts = ["a", "tea", "a longer prompt", "one that is nearly ful", "x" * 30 + "one that is too long"]
    expected = []
    for ids in words(prompts)["input_ids"]:
        ids = ids if len(ids) < 24 else ids[-12:]
        expected.append(greedy(lambda ids: stock(ids).logits, ids, 24 - len(ids), 0))
    answers = hf_mtl.pipeline(trainer.model)(prompts)
    assert [answer["chat"]["label"] for answer in answers] == [words.decode(ids, True).strip() for ids in expected]
    assert f"{sum(0 not in ids for ids in expected)} of 5 inputs get an answer that is cut" in caplog.text


def test_a_model_saved_before_prompt_formats_answers_as_it_was_trained(tmp_path):
    trained(tmp_path, chats.decoder(tmp_path / "base"), chats.INSTRUCTIONS, 60, prompt_format="plain")
    edit(tmp_path / "run" / "hf_mtl.json", lambda manifest: manifest["tasks"][0].pop("prompt_format") and manifest)
    assert hf_mtl.pipeline(tmp_path / "run", "cpu")("Name a bird")["chat"]["label"] == "Wren"
    assert trained(tmp_path / "on", str(tmp_path / "run"), chats.INSTRUCTIONS, 0).tasks[0].prompt_format == "plain"
    assert trained(tmp_path / "new", str(tmp_path / "base"), chats.INSTRUCTIONS, 0).tasks[0].prompt_format == "chat"


def test_a_chat_model_saved_before_prompt_formats_continues_a_text_until_it_is_trained_on(tmp_path):
    trained(tmp_path, chats.decoder(tmp_path / "base"), ECHO, 0)
    edit(tmp_path / "run" / "hf_mtl.json", lambda manifest: manifest["tasks"][0].pop("prompt_format") and manifest)
    assert hf_mtl.pipeline(tmp_path / "run", "cpu").tasks[0].prompt_format == "plain"
    assert trained(tmp_path / "on", str(tmp_path / "run"), ECHO, 0).tasks[0].prompt_format == "chat"


def test_resuming_plain_prompts_as_chats_names_the_setting(tmp_path):
    base, arguments = chats.decoder(tmp_path / "base"), toys.arguments(tmp_path / "run", max_steps=2)
    arguments.set_save("steps", steps=1)

    def trainer(**task):
        return MultiTaskTrainer(base, arguments, None, chats.INSTRUCTIONS, tasks=[Task("chat", **task)])

    trainer(prompt_format="plain").train()
    with pytest.raises(hf_mtl.UserError, match="with prompt_format 'plain'"):
        trainer().train(str(tmp_path / "run" / "checkpoint-1"))
