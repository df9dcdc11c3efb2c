"""Continue a text, complete a prompt, or reply in a chat."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForCausalLM

from ..base import BadCell, Task
from ..chat_template import PLAIN_CHAT_TEMPLATE, ChatTemplate, ChatTemplateError, RenderedChat, Span
from ..chats import Message, is_chat, last_reply, messages, tool_schemas
from ..scan import LabelColumn
from .language import LanguageKind
from .sequence import Example, Omission, cut_if, text_of


class CausalLM(LanguageKind):
    """The loss is on the whole text if `label` is `text`, on the completion otherwise, and on a chat's replies."""

    name = "causal_lm"
    metric_names = ("perplexity", "chrf", "bleu")
    auto_model = AutoModelForCausalLM
    optional_columns = ("tools",)

    def unfit_for(self, config: Any) -> str | None:
        is_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
        return "it is no decoder" if is_encoder or config.is_encoder_decoder else super().unfit_for(config)

    def resolve(self, task: Task, column: LabelColumn) -> Task:
        has_chats = any(map(is_chat, column.sibling(str(task.text)).sample.values()))
        if task.label == task.text and not has_chats and self.generates(task):
            raise task.error("plain text has no answer to compare a generated one with. Leave `metric` out.")
        return replace(task, prompt_format=task.prompt_format or ("chat" if has_chats else None))

    def encode(
        self,
        task: Task,
        tokenizer: Any,
        inputs: list[list[Any]],
        cells: list[Any] | None,
        tools: list[Any] | None = None,
    ) -> list[Example]:
        assert task.max_length is not None
        template = cache(lambda with_tools: chat_template(tokenizer, with_tools=with_tools))
        chats: dict[int, RenderedChat] = {}
        texts: dict[int, str] = {}
        for row, parts in enumerate(zip(*inputs, strict=True)):
            try:
                if chat := _chat(task, tokenizer, template, parts, cells, row):
                    schemas = tool_schemas(tools and tools[row], row)
                    chats[row] = _written(template(bool(schemas)), chat, schemas, answering=cells is None)
                else:
                    texts[row] = _joined(parts)
            except ChatTemplateError as error:
                raise BadCell(row, str(error)) from None
        examples = _encode_texts(task, tokenizer, texts, cells) if texts else {}
        if chats:
            options = {"add_special_tokens": False, "return_offsets_mapping": True, "verbose": False}
            encoded = tokenizer([chat.text for chat in chats.values()], **options)
            for (row, written), ids, offsets in zip(
                chats.items(), encoded.input_ids, encoded.offset_mapping, strict=True
            ):
                omissions = [Omission.UNWRITTEN] * (not written.is_whole)
                omissions += [Omission.NO_REPLY] * (
                    cells is not None and cells[row] is not None and not written.replies
                )
                examples[row] = _fitted(ids, _overlap(offsets, written.replies), task.max_length, *omissions)
        return [examples[row] for row in sorted(examples)]

    def metric_inputs(
        self, task: Task, predictions: Sequence[Any], cells: Sequence[Any], feature: Any = None
    ) -> tuple[list[Any], list[Any]]:
        replies = [
            cell if cell is None else last_reply(chat) if (chat := messages(cell, row)) else str(cell).strip()
            for row, cell in enumerate(cells)
        ]
        return super().metric_inputs(task, predictions, replies)


def prompt_format(task: Task, tokenizer: Any) -> str:
    """The task's setting, or else "chat" for prompts if the model has a chat template."""
    return task.prompt_format or ("chat" if task.label != task.text and tokenizer.chat_template else "plain")


def chat_template(tokenizer: Any, *, with_tools: bool = False) -> ChatTemplate:
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT_TEMPLATE
    return ChatTemplate(tokenizer, with_tools=with_tools)


def _joined(parts: Sequence[Any]) -> str:
    return "\n".join(filter(None, map(text_of, parts)))


def _chat(
    task: Task,
    tokenizer: Any,
    template: Callable[[bool], ChatTemplate],
    parts: Sequence[Any],
    cells: list[Any] | None,
    row: int,
) -> list[Message]:
    """The row as a chat, or empty if it is read as plain text."""
    whole, chat = task.label == task.text, messages(parts[0], row)
    answer = None if whole or cells is None else cells[row]
    reply = messages(answer, row)
    if not chat:
        as_turn = prompt_format(task, tokenizer) == "chat" and not (whole and cells is not None)
        text = _joined(parts)
        if not reply and (not as_turn or template(False).has_written(text)):
            return []
        chat = [{"role": "user", "content": text}]
    return chat if answer is None else chat + (reply or [{"role": "assistant", "content": text_of(answer)}])


def _written(template: ChatTemplate, chat: list[Message], tools: Any, *, answering: bool) -> RenderedChat:
    if not answering:
        return template.find_replies(chat, tools)
    asked = chat[:-1] if chat[-1]["role"] == "assistant" else chat
    return RenderedChat(template.write(asked, tools, prompt=True) if asked else "", [], True)


def _overlap(tokens: list[Span], spans: list[Span]) -> list[bool]:
    """Which tokens reach into one of the spans. Both are in order."""
    starts, stops = [start for start, _ in spans] + [2**62], [stop for _, stop in spans]
    return [starts[bisect_right(stops, start)] < stop for start, stop in tokens]


def _encode_texts(task: Task, tokenizer: Any, texts: dict[int, str], cells: list[Any] | None) -> dict[int, Example]:
    assert task.max_length is not None
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    whole, prompts = task.label == task.text, tokenizer(list(texts.values()), verbose=False)["input_ids"]
    if cells is not None and not whole:
        answers = tokenizer([text_of(cells[row]) for row in texts], add_special_tokens=False, verbose=False)
    examples = {}
    for number, (row, ids) in enumerate(zip(texts, prompts, strict=True)):
        ids = ids[:-1] if ids[-1:] == end else ids
        if cells is None or cells[row] is None:
            context, answer = ids, []
        elif whole:
            context, answer = [], ids + end
        else:
            context, answer = ids or end, answers["input_ids"][number] + end
        examples[row] = _fitted(context + answer, [False] * len(context) + [True] * len(answer), task.max_length)
    return examples


def _fitted(ids: list[int], learned: list[bool], max_length: int, *omissions: Omission) -> Example:
    """Each token predicts the next. A long prompt loses its beginning, down to half the room; then the end goes."""
    omissions += cut_if(len(ids) > max_length)
    prompt = learned.index(True) if any(learned) else len(ids)
    start = max(min(len(ids) - max_length, prompt - max_length // 2), 0)
    ids, learned = ids[start : start + max_length], learned[start : start + max_length]
    units = [place for place, flag in enumerate(learned[1:]) if flag]
    fed = ids[: units[-1] + 1] if units else ids
    return Example(fed, [], [len(fed)], units, [ids[place + 1] for place in units], omissions)
