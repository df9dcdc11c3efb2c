"""The code that a model card offers for trying the model. It loads from `"."`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..tasks import Task

_TEXT, _PAIR = '"An example sentence."', '"Another one."'
_GENERATE = "print(tokenizer.decode(model.generate(**inputs, max_new_tokens=20)[0], skip_special_tokens=True))"
_ANSWERS = {
    "multiple_choice": "print(model(**{name: ids[None] for name, ids in inputs.items()}).logits)",
    "question_answering": "print(model(**inputs).start_logits)",
    "causal_lm": _GENERATE,
    "seq2seq": _GENERATE,
}


def whole_snippet(tasks: Sequence["Task"]) -> str:
    from ..tasks import KINDS

    custom = dict.fromkeys(f"{type(task.spec).__name__}()" for task in tasks if task.spec.name not in KINDS)
    kinds = f", kinds=[{', '.join(custom)}]" if custom else ""
    lines = ["import hf_mtl", "", f'pipe = hf_mtl.pipeline("."{kinds})' + "  # import your kinds first" * bool(custom)]
    # A task whose input is token ids or a list of choices cannot read a bare text.
    readers = [task for task in tasks if task.text != "input_ids" and task.spec.name != "multiple_choice"]
    if readers:
        names = ", ".join(f'"{task.name}"' for task in readers)
        example = f"({_TEXT}, {_PAIR})" if any(task.text_pair for task in readers) else _TEXT
        lines.append(f"print(pipe({example}{f', tasks=[{names}]' * (len(readers) < len(tasks))}))")
    return "\n".join(lines)


def stock_snippet(task: "Task", *, adapter: bool, tokenizer: bool) -> str:
    auto = task.spec.auto_model.__name__
    if adapter:  # it is saved without a config, which would give the size of the head
        auto = auto.replace("AutoModel", "AutoPeftModel")
        size = f", num_labels={len(task.labels or [0])}" * auto.endswith("Classification")
        lines = [f"from peft import {auto}", "", f'model = {auto}.from_pretrained("."{size})']
    else:
        lines = [f"from transformers import {auto}", "", f'model = {auto}.from_pretrained(".")']
    if tokenizer:
        texts = f"{_TEXT}, {_PAIR}" if task.text_pair else _TEXT
        if task.spec.name == "multiple_choice":
            texts = f'[{_TEXT}] * 2, ["One choice.", {_PAIR}], padding=True'
        lines.insert(1, "from transformers import AutoTokenizer")
        lines += [
            'tokenizer = AutoTokenizer.from_pretrained(".")',
            f'inputs = tokenizer({texts}, return_tensors="pt")',
            _ANSWERS.get(task.spec.name, "print(model(**inputs).logits)"),
        ]
    return "\n".join(lines)
