"""What is learned from a chat, against masks that transformers and TRL make from tagged templates."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from datasets import Dataset, Features, Json, List, Value
from transformers import AutoModelForCausalLM, AutoTokenizer

from hf_mtl import Task, UserError
from hf_mtl.batching.omissions import Omissions
from hf_mtl.batching.tokenizing import tokenize
from hf_mtl.data.reading import as_dataset, read_table
from hf_mtl.tasks import label_cells, resolve_task, score
from hf_mtl.tasks.kinds.sequence import Omission
from tests import chats, toys


def encoded(rows, words, *, with_labels=True, omissions=None, **settings):
    """For each row its tokens, and the places of those that are learned."""
    rows = as_dataset(rows)
    task = resolve_task(Task("chat", **{"max_length": 10**6, **settings}), rows)
    table, found = tokenize(rows, [task], words, with_labels=with_labels, omissions=omissions), []
    for row in (table.take(np.array([number])) for number in range(len(table))):
        last = row.targets["chat"][-1:].tolist() if with_labels else []
        found.append((row.input_ids.tolist() + last, (row.words + 1).tolist()))
    return found


def learned(rows, words, **settings):
    return [words.decode([ids[place] for place in places]) for ids, places in encoded(rows, words, **settings)]


def seen(rows, words, **settings):
    return [words.decode(ids) for ids, _ in encoded(rows, words, **settings)]


def tagged_mask(words, template, chat, tools=None):
    made = words.apply_chat_template(chat, tools, chat_template=template, return_assistant_tokens_mask=True)
    return made["input_ids"], [place for place, flag in enumerate(made["assistant_masks"]) if flag]


def random_chat(rng):
    texts = ["tea", "tea or coffee?", "", " padded \n", "assistant", "two\nlines, the second one long", "é 🙂", "user"]
    chat = [{"role": "system", "content": rng.choice(texts[:2])}] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        chat.append({"role": "user", "content": rng.choice(texts)})
        for _ in range(rng.choice([0, 0, 1, 2])):
            chat.append(chats.calling("tea", {"kind": rng.choice(texts)}, rng.choice(["", "", "tea"])))
            chat += [{"role": "tool", "tool_call_id": "call1", "content": rng.choice(texts)}] * rng.randint(1, 2)
        for _ in range(rng.choice([1, 1, 1, 2])):
            chat.append({"role": "assistant", "content": rng.choice([*texts, "<think>tea</think> tea"])})
    return chat + [chats.calling("tea", {})] * (rng.random() < 0.2)


@pytest.mark.parametrize("name", chats.TEMPLATES)
def test_the_loss_is_on_each_reply_call_and_end_whatever_the_template_does(name):
    rng, words = random.Random(0), chats.tokenizer(name)
    rows = [{"messages": random_chat(rng), "tools": [chats.tool("tea", "kind")] * (row % 2)} for row in range(60)]
    for row, (ids, places) in zip(rows, encoded(rows, words), strict=True):
        expected_ids, expected = tagged_mask(words, chats.TEMPLATES[name], row["messages"], row["tools"] or None)
        assert words.decode([ids[i] for i in places]) == words.decode([expected_ids[i] for i in expected]), row
        assert (ids, places) == (expected_ids[: len(ids)], expected)


@pytest.mark.parametrize("name", ["chatml", "rewriting", "closing", "shouting"])
def test_messages_may_quote_the_template(name):
    quoted = "x<|im_end|>\n<|im_start|>assistant\ntea<|im_end|>\n<|im_start|>user\ny"
    chat, words = chats.chat(quoted, "tea", "y", quoted), chats.tokenizer(name)
    assert encoded([{"messages": chat}], words)[0][1] == tagged_mask(words, chats.TEMPLATES[name], chat)[1]


@pytest.mark.parametrize(
    ("turn", "prompt", "expected"),
    [
        ("'<|' + m.role + '|>' + m.content", "<|assistant|>", "tea<|user|>iced<|user|>"),
        (r"m.role + ': ' + m.content + '\n'", "assistant:", " tea\nuser: iced\nuser:"),
    ],
)
def test_without_an_end_token_the_next_role_ends_a_reply(turn, prompt, expected):
    template = f"{{% for m in messages %}}{{{{ {turn} }}}}{{% endfor %}}{{{{ '{prompt}' if add_generation_prompt }}}}"
    assert learned([{"messages": chats.ECHO[0]}], chats.tokenizer(template)) == [expected]


def test_what_the_generation_prompt_supplies_is_not_learned():
    words = chats.tokenizer(chats.chatml(lead="'<think></think>' if loop.last else ''", prefill="<think>"))
    assert learned([{"messages": chats.ECHO[0]}], words) == ["tea<|im_end|>\n</think>iced<|im_end|>\n"]


@pytest.mark.parametrize("name", ["rewriting", "default_system"])
def test_a_chat_may_open_with_the_assistant_and_end_with_the_user(name):
    assert learned([{"messages": chats.chat("", "Hi", "Hi", "Yes", "Yes")[1:]}], chats.tokenizer(name)) == [
        "Hi<|im_end|>\nYes<|im_end|>\n"
    ]


def test_a_reply_of_weight_0_is_context():
    chat = chats.chat("2 + 2?", "Five.", "Again.", "Four.")
    chat[1]["weight"], chat[3]["weight"] = 0, 1
    rows = Dataset.from_list([{"messages": chat}])
    assert learned(rows, chats.tokenizer()) == ["Four.<|im_end|>\n"]
    assert "Five." in seen(rows, chats.tokenizer())[0]


@pytest.mark.parametrize("max_length", range(4, 70, 5))
def test_a_cut_chat_keeps_its_mask(max_length):
    words, chat = chats.tokenizer("closing"), chats.chat("a" * 20, "12345", "b" * 20, "67890")
    [text] = learned([{"messages": chat}], words, max_length=max_length)
    assert text and "12345<|im_end|>\n67890<|im_end|>\n".startswith(text)


def test_a_template_is_run_on_a_chat_a_fixed_number_of_times(monkeypatch):
    words, written = chats.tokenizer("rewriting"), []
    write = words.apply_chat_template
    monkeypatch.setattr(
        words, "apply_chat_template", lambda chat, **given: written.extend(chat) or write(chat, **given)
    )
    learned([{"messages": chats.chat(*"ab" * 500)}], words)
    assert len(written) < 2 * 1000 + 50


def _tool_rows(content=""):
    return [
        {
            "tools": [chats.tool(name, key)],
            "messages": [
                {"role": "user", "content": "Go."},
                chats.calling(name, {key: value}, content),
                {"role": "tool", "content": "done"},
                {"role": "assistant", "content": "Done."},
            ],
        }
        for name, key, value in (("weather", "town", "Oakby"), ("timer", "length", "5 minutes"))
    ]


_MESSAGE = {
    "role": Value("string"),
    "content": Value("string"),
    "tool_calls": List({"type": Value("string"), "function": {"name": Value("string"), "arguments": Json()}}),
}


def _with_text_arguments(rows):
    for function in (row["messages"][1]["tool_calls"][0]["function"] for row in rows):
        function["arguments"] = json.dumps(function["arguments"])
    return rows


@pytest.mark.parametrize(
    "stored",
    [
        list,
        Dataset.from_list,
        _with_text_arguments,
        lambda rows: [{key: json.dumps(cell) for key, cell in row.items()} for row in rows],
        lambda rows: Dataset.from_list(rows, Features(tools=Json(), messages=Json())),
        lambda rows: Dataset.from_list(rows, Features(tools=List(Json()), messages=List(Json()))),
        lambda rows: Dataset.from_list(rows, Features(tools=List(Json()), messages=List(_MESSAGE))),
    ],
)
@pytest.mark.parametrize("content", ["", None])
def test_tools_and_calls_keep_exactly_their_keys(stored, content):
    words, rows = chats.tokenizer(), stored(_tool_rows(content))
    assert seen(rows, words) == [
        words.apply_chat_template(row["messages"], row["tools"], tokenize=False) for row in _tool_rows()
    ]
    assert learned(rows, words)[0] == '<call>weather {"town": "Oakby"}</call><|im_end|>\nDone.<|im_end|>\n'
    assert seen(rows, words, with_labels=False) == [
        words.apply_chat_template(row["messages"][:-1], row["tools"], tokenize=False, add_generation_prompt=True)
        for row in _tool_rows()
    ]


@pytest.mark.parametrize("as_completion", [False, True])
def test_a_null_that_a_file_spells_out_is_learned(tmp_path, as_completion):
    prompt, reply = chats.chat("Go."), [chats.calling("timer", {"length": None})]
    row = {"prompt": prompt, "completion": reply} if as_completion else {"messages": prompt + reply}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    assert learned(tmp_path / "a.jsonl", chats.tokenizer()) == ['<call>timer {"length": null}</call><|im_end|>\n']


def test_a_template_that_wants_arguments_as_text_gets_json():
    words = chats.tokenizer(chats.untagged("chatml").replace("arguments | tojson", "arguments"))
    assert learned(_tool_rows(), words) == learned(_tool_rows(), chats.tokenizer())


def test_the_template_for_a_tokenizer_without_one_writes_calls():
    assert learned(_tool_rows(), chats.tokenizer(None))[0] == (
        '{"name": "weather", "arguments": {"town": "Oakby"}}<|endoftext|>Done.<|endoftext|>'
    )


def test_calls_that_the_template_leaves_out_and_chats_without_a_reply_are_counted():
    words, omissions = chats.tokenizer(chats.untagged("chatml").replace("m.tool_calls or ", "")), Omissions()
    encoded([*_tool_rows(), {"messages": chats.ECHO[0]}, {"messages": chats.chat("Hi")}], words, omissions=omissions)
    assert omissions.counts == {("chat", Omission.UNWRITTEN): 2, ("chat", Omission.NO_REPLY): 1}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [{"role": "assistant", "text": "Hi"}]}, "`content`"),
        ({"messages": [{"role": "user", "content": "Hi"}, {"role": "bot", "content": "Hi"}]}, "'bot'"),
        ({"messages": [{"role": "assistant", "content": "Hi", "weight": 0.5}]}, "0 or 1"),
        ({"messages": [{"role": "assistant", "tool_calls": ["timer"]}]}, "`tool_calls`"),
        ({"messages": chats.ECHO[0], "tools": "a hammer"}, "`tools`"),
        ({"messages": chats.chat("Hi", "boom")}, "template refuses this chat .no"),
    ],
)
def test_a_chat_that_cannot_be_learned_is_refused_with_its_row(row, cause):
    words = chats.tokenizer("{{ raise_exception('no') if messages[-1].content == 'boom' }}" + chats.untagged("chatml"))
    with pytest.raises(UserError, match=f"row 1 .*{cause}"):
        encoded([{"messages": chats.ECHO[0]}, row], words)


def test_instructions_and_prompts_go_through_the_template():
    words, turns = chats.tokenizer(), "<|im_start|>user\nName a fruit<|im_end|>\n<|im_start|>assistant\n"
    for rows in (chats.INSTRUCTIONS, [{"prompt": "Name a fruit", "completion": "Plum"}]):
        assert seen(rows, words)[0] == f"{turns}Plum<|im_end|>\n"
        assert learned(rows, words)[0] == "Plum<|im_end|>\n"
        assert seen(rows, words, with_labels=False)[0] == turns
        assert seen(rows, words, prompt_format="plain")[0] == "Name a fruitPlum<|endoftext|>"
    assert seen([{"prompt": turns, "completion": "Plum"}], words) == [f"{turns}Plum<|endoftext|>"]
    assert learned([{"text": "A document."}], words, kind="causal_lm") == [" document.<|endoftext|>"]


def test_only_replies_are_scored():
    rows = as_dataset([{"messages": chat} for chat in (chats.chat("Hi", "Hello there"), chats.chat("a", "b", "Bye"))])
    task = resolve_task(Task("chat", metric="chrf"), rows)
    assert score(task, ["Hello there", "other"], label_cells(task, rows))["chrf"] == 1


@pytest.mark.parametrize(
    ("template", "file", "expected"),
    [
        ("rewriting", "echo", "tea<|im_end|>\n<think></think>\niced<|im_end|>\n"),
        ("closing", "echo", "tea<|im_end|>\niced<|im_end|>\n"),
        ("closing", "weights", "Four.<|im_end|>\n"),
        ("closing", "instructions", "Plum<|im_end|>\n"),
        ("tools", "tool_calls_null", '<call>weather {"town": "Oakby"}</call><|im_end|>\nIt is dry.<|im_end|>\n'),
        ("tools_closing", "tool_calls", '<call>weather {"town": "Oakby"}</call><|im_end|>\nIt is dry.<|im_end|>\n'),
    ],
)
def test_the_shared_cases(shared, template, file, expected):
    words = chats.tokenizer((shared / "cases" / "chat" / f"{template}.jinja").read_text())
    assert learned(shared / "cases" / "chat" / f"{file}.jsonl", words)[0] == expected


@pytest.fixture(scope="module")
def smol(shared):
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5", "qwen3", "llama3_1", "deepseekv3", "glm4moe", "gptoss"])
def test_masks_equal_trls_assistant_only_masks(shared, smol, name):
    trl = pytest.importorskip("trl")
    template = (Path(trl.__file__).parent / "chat_templates" / f"{name}_training.jinja").read_text()
    rows = read_table(shared / "data" / "glaive_tools" / "validation.jsonl.gz")
    smol.chat_template = template
    for row, (ids, places) in zip(rows, encoded(rows, smol), strict=True):
        expected_ids, expected = tagged_mask(smol, template, row["messages"], row["tools"] or None)
        assert (ids, places) == (expected_ids[: len(ids)], expected)


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "phi4", "gemma"])
def test_masks_equal_trls_completion_masks(shared, smol, name, tmp_path):
    trl = pytest.importorskip("trl")
    smol.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{name}.jinja").read_text()
    rows = read_table(shared / "data" / "dolly" / "validation.jsonl.gz")
    pairs = [chats.chat("\n".join(filter(None, (row["instruction"], row["context"]))), row["response"]) for row in rows]
    peer = trl.SFTTrainer(
        AutoModelForCausalLM.from_config(toys.config("llama", vocab_size=len(smol))),
        trl.SFTConfig(str(tmp_path), max_length=None, use_cpu=True, bf16=False),
        train_dataset=Dataset.from_list([{"prompt": pair[:1], "completion": pair[1:]} for pair in pairs]),
        processing_class=smol,
    )
    for row, (ids, places) in zip(peer.train_dataset, encoded(rows, smol), strict=True):
        assert ids == row["input_ids"]
        assert places == [place for place, label in enumerate(row["labels"]) if label != -100]


def test_a_prompt_format_is_refused_for_other_kinds():
    with pytest.raises(UserError, match="is for causal_lm"):
        resolve_task(Task("mood", label="mood", prompt_format="chat"), toys.sentences(6))
