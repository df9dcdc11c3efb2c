"""Continue a text, complete a prompt, or reply in a chat."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM

from .base import BadCell
from .cells import as_nested
from .language import LanguageKind
from .scan import LabelColumn
from .sequence_kind import Example, text_of
lazy from .task import Task

# For a tokenizer without one. It is saved with the model.
PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt else '' }}"
)


class CausalLM(LanguageKind):
    """The loss is on the whole text if `label` is `text`, on the completion otherwise, and on a chat's replies."""

    name = "causal_lm"
    metric_names = ("perplexity", "chrf", "bleu")
    auto_model = AutoModelForCausalLM

    def unfit_for(self, config: Any) -> str | None:
        is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        return "it is no decoder" if is_encoder or config.is_encoder_decoder else super().unfit_for(config)

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        plain = task.label == task.text and not any(is_chat(cell) for cell in column.sample.values())
        if plain and self.generates(task):
            raise task.error("plain text has no answer to compare a generated one with. Leave `metric` out.")
        return task

    def encode(self, task: Task, tokenizer: Any, inputs: list[list[Any]], cells: list[Any] | None) -> list[Example]:
        assert task.max_length is not None
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        chats = [messages(cell, row) for row, cell in enumerate(inputs[0])]
        rows = zip(chats, *inputs, strict=True)
        texts = ["" if chat else "\n".join(filter(None, map(text_of, parts))) for chat, *parts in rows]
        prompts = tokenizer(texts, verbose=False)["input_ids"]
        whole = task.label == task.text
        if cells is not None and not whole:
            answers = tokenizer(list(map(text_of, cells)), add_special_tokens=False, verbose=False)["input_ids"]
        examples = []
        for row, (chat, ids) in enumerate(zip(chats, prompts, strict=True)):
            ids = ids[:-1] if ids[-1:] == end else ids
            if chat:
                if cells is not None and not whole and cells[row] is not None:
                    chat = chat + (messages(cells[row], row) or [{"role": "assistant", "content": text_of(cells[row])}])
                ids, learned = _encode_chat(tokenizer, chat, row, answering=cells is None)
            elif cells is None or cells[row] is None:
                learned = [False] * len(ids)
            elif whole:
                ids, learned = ids + end, [True] * len(ids + end)
            else:
                ids, learned = (
                    (ids or end) + answers[row] + end,
                    [False] * len(ids or end) + [True] * len(answers[row] + end),
                )
            examples.append(_fitted(ids, learned, task.max_length))
        return examples

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        predicted, true = super().metric_inputs(task, predictions, cells)
        return predicted, [chat[-1]["content"] if (chat := messages(cell, 0)) else str(cell).strip() for cell in true]


def is_chat(cell: Any) -> bool:
    written = isinstance(cell, str) and ('"role"' in cell or "'role'" in cell)
    return isinstance(as_nested(cell) if written else cell, list)


def messages(cell: Any, row: int) -> list[dict[str, Any]]:
    """A chat, also written as text. Empty for ordinary text."""
    if not is_chat(cell):
        return []
    cell = as_nested(cell)
    if not all(isinstance(item, dict) and isinstance(item.get("content"), str) and "role" in item for item in cell):
        raise BadCell(row, "each message of a chat needs a `role`, and text as its `content`")
    return cell


def _encode_chat(
    tokenizer: Any, chat: list[dict[str, Any]], row: int, *, answering: bool
) -> tuple[list[int], list[bool]]:
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT_TEMPLATE

    def render(turns: list[dict[str, Any]], prompt: bool = False) -> str:
        try:
            return tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=prompt) if turns else ""
        except TemplateError as error:
            raise BadCell(row, f"the model's chat template refuses this chat ({error})") from None

    text = render(chat[:-1] if answering and chat[-1]["role"] == "assistant" else chat, answering)
    spans = [(0, 0)]
    for turn in (turn for turn, message in enumerate(chat) if message["role"] == "assistant" and not answering):
        before, through = render(chat[:turn], True), render(chat[: turn + 1])
        if text.startswith(through) and through.startswith(before):
            spans.append((len(before), len(through)))
        elif (start := text.find(reply := chat[turn]["content"].strip(), spans[-1][1])) >= 0:
            spans.append((start, start + len(reply) + 1))  # a template that rewrites earlier turns; with the end token
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    learned = [any(end > first and start < last for first, last in spans) for start, end in encoded["offset_mapping"]]
    return encoded["input_ids"], learned


def _fitted(ids: list[int], learned: list[bool], max_length: int) -> Example:
    """Each token predicts the next. A long prompt loses its beginning, down to half the room; then the end goes."""
    prompt = learned.index(True) if any(learned) else len(ids)
    start = max(min(len(ids) - max_length, prompt - max_length // 2), 0)
    ids, learned = ids[start : start + max_length], learned[start : start + max_length]
    units = [place for place, flag in enumerate(learned[1:]) if flag]
    fed = ids[: units[-1] + 1] if units else ids
    return Example(fed, [], [len(fed)], units, [ids[place + 1] for place in units])
