"""Made-up chat templates and chats, and a tiny decoder whose tokenizer spells everything out in bytes.

The templates tag what is to be learned with `{% generation %}`, so transformers gives the right mask.
"""

import re

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests import toys

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|system|>"]
_CALLS = (
    "{% for call in m.tool_calls or [] %}"
    "{{ '<call>' + call.function.name + ' ' + call.function.arguments | tojson + '</call>' }}{% endfor %}"
)


def chatml(words="m.content", lead="''", closer="''", end=r"'<|im_end|>\n'", prefill="", first=""):
    return (
        r"{% if tools %}{{ '<|im_start|>system\nTools: ' + tools | tojson + '<|im_end|>\n' }}{% endif %}"
        + first
        + r"{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}"
        + f"{{% generation %}}{{{{ ({lead}) + ({words}) }}}}{_CALLS}{{{{ {end} }}}}{{% endgeneration %}}"
        + rf"{{% else %}}{{{{ ({words}) + '<|im_end|>\n' }}}}{{% endif %}}{{% endfor %}}"
        + rf"{{{{ '<|im_start|>assistant\n{prefill}' if add_generation_prompt else {closer} }}}}"
    )


TEMPLATES = {
    "chatml": chatml(),
    "rewriting": chatml(lead=r"'<think></think>\n' if loop.last else ''"),
    "dropping_thoughts": chatml("m.content if loop.last else m.content.split('</think>')[-1].lstrip()"),
    "closing": chatml(closer="'<|endoftext|>'"),
    "always_prompting": chatml(closer=r"'<|im_start|>assistant\n'"),
    "other_last_end": chatml(end="'<|endoftext|>' if loop.last else '<|im_end|>'"),
    "end_of_several_tokens": chatml(end="'</turn>'"),
    "default_system": chatml(first=r"{{ '<|im_start|>system\nBe brief.<|im_end|>\n' }}"),
    "trimming": chatml("m.content | trim"),
    "shouting": chatml("m.content | upper"),
    "capitalizing": chatml("m.content | capitalize"),
    "shortening": chatml("m.content[:12]"),
    "first_line": chatml(r"m.content.split('\n')[0]"),
    "quoting": chatml("m.content | tojson if m.role != 'assistant' else m.content"),
    "no_header": (  # and the system's words go into the last question
        "{% set last = (messages | selectattr('role', 'eq', 'user') | list | last) %}{% for m in messages %}"
        "{% if m.role == 'user' %}[INST] {% if m is sameas last and messages[0].role == 'system' %}"
        "{{ messages[0].content }} - {% endif %}{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.content }} of {{ m.tool_call_id }}[/RESULT]"
        "{% elif m.role == 'assistant' %}{% generation %}{{ ' ' + m.content }}"
        + _CALLS
        + "<|endoftext|>{% endgeneration %}{% endif %}{% endfor %}"
    ),
}


def untagged(name):
    return re.sub(r"\{% (end)?generation %\}", "", TEMPLATES[name])


def tokenizer(template="chatml"):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    made = Tokenizer(models.BPE({token: number for number, token in enumerate(SPECIAL + alphabet)}, []))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.add_special_tokens(SPECIAL)
    words = PreTrainedTokenizerFast(tokenizer_object=made, eos_token=SPECIAL[0], pad_token=SPECIAL[0])
    words.chat_template = untagged(template) if template in TEMPLATES else template
    return words


def decoder(folder, template="chatml", family="llama", **options):
    words = tokenizer(template)
    torch.manual_seed(0)
    ids = {"pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = toys.config(family, vocab_size=len(words), **{"initializer_range": 0.1, **ids, **options})
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


def chat(*texts):
    """The user and the assistant take turns."""
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]


def tool(name, key):
    parameters = {"type": "object", "properties": {key: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def calling(name, arguments, content=""):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "content": content, "tool_calls": [call]}


ECHO = [chat("Tea or coffee?", "tea", "Hot or iced?", "iced"), chat("Left or right?", "left", "Now?", "later")]
INSTRUCTIONS = [{"instruction": "Name a fruit", "response": "Plum"}, {"instruction": "Name a bird", "response": "Wren"}]
