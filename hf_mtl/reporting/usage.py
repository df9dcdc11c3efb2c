"""The code that a model card offers for trying the model. It loads from `"."`."""

import json
from collections.abc import Sequence

lazy from ..tasks import KINDS, Task
lazy from ..tasks.chats import CHAT_COLUMNS
lazy from ..tasks.columns import column_key

_TEXT, _PAIR = '"An example sentence."', '"Another one."'
_CHOICES = f'["One choice.", {_PAIR}]'
_CHAT = '[{"role": "user", "content": "Hello!"}]'
_GENERATE = "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0], skip_special_tokens=True))"
_REPLY = _GENERATE.replace("=20", "=20, tokenizer=tokenizer")  # a turn may end with a text that is no token
_ANSWERS = {
    "multiple_choice": "print(model(**{name: ids[None] for name, ids in inputs.items()}).logits)",
    "question_answering": "output = model(**inputs)\n"
    "print(tokenizer.decode(inputs.input_ids[0, output.start_logits.argmax() : output.end_logits.argmax() + 1]))",
    "masked_lm": "hidden = inputs.input_ids == tokenizer.mask_token_id\n"
    "print(tokenizer.decode(model(**inputs).logits[hidden].argmax(1)))",
    "causal_lm": _GENERATE,
    "seq2seq": _GENERATE,
}


def multitask_snippet(tasks: Sequence[Task]) -> str:
    custom = dict.fromkeys(f"{type(task.spec).__name__}()" for task in tasks if task.spec.name not in KINDS)
    kinds = f", kinds=[{', '.join(custom)}]" if custom else ""
    lines = ["import hf_mtl", "", f'pipe = hf_mtl.pipeline("."{kinds})' + "  # import your kinds first" * bool(custom)]
    readers: dict[str, list[str]] = {}
    for task in (task for task in tasks if task.text != "input_ids"):
        readers.setdefault(_example(task), []).append(task.name)
    for example, names in readers.items():
        chosen = f", tasks={json.dumps(names, ensure_ascii=False)}" * (len(names) < len(tasks))
        lines.append(f"print(pipe({example}{chosen}))")
    return "\n".join(lines)


def _example(task: Task, mask: str = "pipe.model.tokenizer.mask_token") -> str:
    """An input as the pipeline takes it."""
    if task.spec.name == "multiple_choice":
        return f"({_TEXT}, {_CHOICES})"
    if task.spec.name == "question_answering":
        return '("Who wrote it?", "The letter was written by a sailor.")'
    if task.spec.masks_tokens:
        return f'f"An example {{{mask}}}."'
    if task.spec.name == "causal_lm":
        return _CHAT if task.prompt_format == "chat" or column_key(task.text or "") in CHAT_COLUMNS else _TEXT
    return f"({_TEXT}, {_PAIR})" if task.text_pair else _TEXT


def _tokenized(task: Task) -> str:
    """That input through the stock tokenizer."""
    texts = _example(task, "tokenizer.mask_token").removeprefix("(").removesuffix(")")
    if _CHAT in texts:
        return f'tokenizer.apply_chat_template({_CHAT}, add_generation_prompt=True, return_tensors="pt")'
    if task.spec.name == "multiple_choice":
        texts = f"[{_TEXT}] * 2, {_CHOICES}, padding=True"
    if task.prefix:  # with backticks escaped, so that it cannot end the card's code block
        texts = ascii(task.prefix).replace("`", r"\x60") + f" + {texts}"
    if task.spec.name in ("causal_lm", "seq2seq"):
        texts += ", return_token_type_ids=False"  # `generate` refuses them
    return f'tokenizer({texts}, return_tensors="pt")'


def stock_snippet(task: Task, *, adapter: bool, tokenizer: bool) -> str:
    auto = task.spec.auto_model.__name__
    if adapter:  # it is saved without a config, which would give the size of the head
        auto = auto.replace("AutoModel", "AutoPeftModel")
        size = f", num_labels={len(task.output_names) or 1}" * auto.endswith("Classification")
        lines = [f"from peft import {auto}", "", f'model = {auto}.from_pretrained("."{size})']
    else:
        lines = [f"from transformers import {auto}", "", f'model = {auto}.from_pretrained(".")']
    if tokenizer:
        lines.insert(1, "from transformers import AutoTokenizer")
        lines += [
            'tokenizer = AutoTokenizer.from_pretrained(".")',
            f"inputs = {_tokenized(task)}",
            _REPLY if task.prompt_format == "chat" else _ANSWERS.get(task.spec.name, "print(model(**inputs).logits)"),
        ]
    return "\n".join(lines)
