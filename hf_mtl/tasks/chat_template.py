"""Write chats with a tokenizer's template, and find the replies in what it wrote.

A template may write a turn differently once others follow it, so the start of a chat says nothing about the whole.
Instead the whole chat is written a second time with markers around its messages, which shows where each one lies.
Made-up chats show what the template writes to open a reply and to end it.
"""

import json
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import batched, pairwise, takewhile
from typing import Any, NamedTuple

from .cells import as_nested
from .chats import Message, function_of, is_learned

# For a tokenizer without one. It is saved with the model.
PLAIN_CHAT_TEMPLATE = (
    "{{ bos_token or '' }}{{ 'tools:\n' ~ tools | tojson ~ '\n' if tools else '' }}"
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "{{ '\n' if message.content or not loop.first else '' }}{{ (call.function or call) | tojson }}{% endfor %}"
    "{{ eos_token if message.role == 'assistant' else '\n' }}{% endfor %}"
    "{{ 'assistant:\n' if add_generation_prompt else '' }}"
)

# Markers are characters that Unicode has not assigned: no text holds them, and no filter changes them.
_MARKER = re.compile("([\U00040000-\U000dffff])")
_START, _END, _CALL = range(3)
_TAG = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")
_PIECE = re.compile(rf"{_TAG.pattern}|\w+|.", re.DOTALL)


def _marker(turn: int, kind: int) -> str:
    return chr(0x40000 + 3 * turn + kind)


_QUESTION, _THOUGHT, _REPLY, _RESULT, _ARGUMENT = (_marker(turn, _START) for turn in range(5))
_USER = {"role": "user", "content": _QUESTION}
_ASSISTANT = {"role": "assistant", "content": _REPLY}
_CALL_ID = "123456789"  # Mistral's templates insist on nine characters
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "Key."}}, "required": ["key"]}
_TOOLS = [{"type": "function", "function": {"name": "tool", "description": "Tool.", "parameters": _PARAMETERS}}]

type Tools = list[dict[str, Any]] | None
type Span = tuple[int, int]


class ChatTemplateError(ValueError):
    """The template cannot write a chat, or its replies cannot be told from the rest."""


class RenderedChat(NamedTuple):
    text: str
    replies: list[Span]  # those to learn, each with its end-of-turn token
    is_whole: bool  # false if the template left out a message, a call or the tools


class ChatTemplate:
    """A tokenizer may have another template for chats `with_tools`. Raises `ChatTemplateError`."""

    def __init__(self, tokenizer: Any, *, with_tools: bool = False) -> None:
        self._tokenizer, tools = tokenizer, _TOOLS if with_tools else None
        self._text_arguments = False
        prompt = self.write([_USER], tools, prompt=True)
        last = self.write([_USER, _ASSISTANT], tools)
        earlier = self.write([_USER, _ASSISTANT, _USER], tools, prompt=True)
        if _QUESTION not in prompt or _REPLY not in last or _REPLY not in earlier:
            raise ChatTemplateError(
                "the model's chat template does not write a message's text; give the tokenizer another"
            )
        thinking = self.write([_USER, _ASSISTANT | {"reasoning_content": _THOUGHT}], tools)
        self._writes_tools = not with_tools or prompt != self._attempt([_USER], None, prompt=True)

        self._opening = _after(prompt, _QUESTION)  # from the user's last word to where generation begins
        opened = _shared(self._opening, *(_after(text, _QUESTION) for text in (last, earlier, thinking)))
        header = opened.removeprefix(_shared(opened, _after(self._attempt([_USER], tools), _QUESTION)))
        openers = [opened, header if header.strip() else _last_piece(opened)]
        self._prefill = self._opening.removeprefix(opened)  # such as "<think>"
        self._lead = _after(last, _QUESTION).removeprefix(_shared(self._opening, _after(last, _QUESTION)))

        final, between = _after(last, _REPLY), _after(earlier, _REPLY)
        closing = _shared(final, between)
        if not header and closing != final:  # it opens a reply unasked, so both go on into the next turn's header
            rest = closing.removeprefix(_first_tag(closing))
            closing = closing.removesuffix(rest.lstrip())
        ends = [closing] if closing.strip() else [_first_tag(text) for text in (final, between) if text.strip()]
        self._ends = ends or [between or tokenizer.eos_token or "\n"]
        self._ends_last_turn = self._ends[0] in final  # GLM's turns end only with the next role's token
        self._within_reply = _after(thinking, _THOUGHT)
        after_result = self._learn_calls(tools)
        openers += [after_result] if openers[1] in after_result else [after_result, _last_piece(after_result)]
        self._opener, self._end = _any_of(filter(str.strip, openers)), _any_of(self._ends)

    def _learn_calls(self, tools: Tools) -> str:
        """Note how arguments are wanted and how a call ends, and return what opens the reply to its result."""
        function = {"name": "tool", "arguments": {"key": _ARGUMENT}}
        call = {"type": "function", "id": _CALL_ID, "function": function}
        chat: list[Message] = [_USER, {"role": "assistant", "content": "", "tool_calls": [call]}]
        chat.append({"role": "tool", "name": "tool", "tool_call_id": _CALL_ID, "content": _RESULT})
        written = self._attempt(chat[:2], tools)
        self._text_arguments = not written or str(function["arguments"]) in written
        whole = self._attempt([*chat, _ASSISTANT], tools)
        after_call = _after(whole, _ARGUMENT)
        if after_call and not any(end in after_call for end in self._ends):
            shared = _shared(after_call, _after(self._attempt(chat[:2], tools), _ARGUMENT))
            end = _last_piece(shared) if self._ends_last_turn else _first_tag(after_call.removeprefix(shared))
            self._ends += [end] if _TAG.fullmatch(end.strip()) else []
        return _shared(_after(self._attempt(chat, tools, prompt=True), _RESULT), _after(whole, _RESULT))

    def write(self, chat: list[Message], tools: Tools, *, prompt: bool = False) -> str:
        chat = [self._with_arguments(message) if "tool_calls" in message else message for message in chat]
        try:
            return self._tokenizer.apply_chat_template(chat, tools=tools, tokenize=False, add_generation_prompt=prompt)
        except Exception as error:  # a template is foreign code, and may raise anything
            raise ChatTemplateError(
                f"the model's chat template refuses this chat ({error}); change the chat, or the template"
            ) from None

    def has_written(self, text: str) -> bool:
        """Whether a prompt has been through the template already."""
        return bool(_TAG.search(self._opening)) and text.rstrip().endswith(self._opening.strip())

    def _attempt(self, chat: list[Message], tools: Tools, *, prompt: bool = False) -> str:
        with suppress(ChatTemplateError):
            return self.write(chat, tools, prompt=prompt)
        return ""

    def _with_arguments(self, message: Message) -> Message:
        """Data may hold a call's arguments as a mapping or as JSON text, and a template takes only one of the two."""
        calls = []
        for call in message["tool_calls"]:
            arguments = function_of(call).get("arguments") or {}
            if not self._text_arguments:
                arguments = as_nested(arguments)
            elif not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            calls.append(_changed(call, arguments=arguments))
        return message | {"tool_calls": calls}

    # Training

    def find_replies(self, chat: list[Message], tools: Tools) -> RenderedChat:
        text = self.write(chat, tools)
        for stand_ins in (False, True):
            marked = [_marked(message, turn, stand_ins=stand_ins) for turn, message in enumerate(chat)]
            places = _places(text, self._attempt(marked, tools), stand_ins=stand_ins)
            if places is not None and (words := _others_words(chat, places, stand_ins=stand_ins)) is not None:
                break
        else:
            raise ChatTemplateError(
                "the replies cannot be found in what the model's chat template makes of this chat; remove the row, "
                "or give the tokenizer another template"
            )
        if not self._ends_last_turn and chat[-1]["role"] == "assistant":
            text += self._ends[0].removeprefix(_shared(self._ends[0], text[len(text.rstrip()) :]))
        replies = self._replies(text, chat, words, {} if stand_ins else places)
        expected = _MARKER.findall(json.dumps(marked, ensure_ascii=False))
        is_whole = self._writes_tools and all(marker in places for marker in expected)
        return RenderedChat(text, [span for turn, span in replies.items() if is_learned(chat[turn])], is_whole)

    def _replies(
        self, text: str, chat: list[Message], words: dict[int, list[Span]], places: dict[str, list[Span]]
    ) -> dict[int, Span]:
        """Each reply lies between other roles' words, from what opens it to the first end after its last word."""
        spans = sorted(span for found in words.values() for span in found)
        starts, stops = [start for start, _ in spans] + [len(text)], [0] + [stop for _, stop in spans]
        last_words = {
            turn: max(found)
            for turn in range(len(chat))
            if turn not in words
            and (found := [places[key][0][0] for kind in (_END, _CALL) if (key := _marker(turn, kind)) in places])
        }
        reply_limits = [*sorted(last_words.values()), len(text) + 1]
        written = {turn: found[0] for turn, found in words.items() if found}
        for turn, following in pairwise(list(written)):
            if chat[turn]["role"] == "system" and written[turn] > written[following]:
                del written[turn]  # it was moved into a later turn
        replies, cursor = {}, 0
        for turn, message in enumerate(chat):
            if turn in words:
                cursor = max(cursor, written.get(turn, (0, 0))[1])
                continue
            last_word = last_words.get(turn)
            cursor = max(cursor, stops[bisect_right(stops, last_word or 0) - 1])
            others = starts[bisect_right(stops, cursor) - 1]
            limit = min(others, reply_limits[bisect_right(reply_limits, last_word or cursor)])
            if opener := self._opener.search(text, cursor, last_word or limit):
                start = opener.end()
                start += len(_shared(self._prefill, text[start : min(start + len(self._prefill), last_word or limit)]))
            else:  # at the very beginning, the template may have written a system turn of its own
                start = cursor or max((last_word or limit) - len(message["content"].strip()), 0)
            if end := self._end.search(text, last_word or start, limit):
                cursor = end.end()
            elif last_word is not None or message["content"].strip() or "tool_calls" in message:
                cursor = limit if limit == others else last_word or start
            else:
                continue
            replies[turn] = start, cursor
        return replies

    # Generating

    def stops(self) -> tuple[list[int], list[str]]:
        """The tokens that end a turn, and the texts that do where the tokenizer has no token for them."""
        added, ids, texts = self._tokenizer.get_added_vocab(), [], []
        for end in self._ends:
            found = sorted((end.index(token), -len(token), token) for token in added if token.strip() and token in end)
            ids += [added[token] for *_, token in found if token not in self._within_reply][:1]
            texts += [] if found else [end.rstrip() or end]
        return ids, texts

    def frame(self) -> tuple[str, list[str]]:
        """What a model writes before a reply and after it, as it reads once decoded."""
        encoded = self._tokenizer([self._lead, *self._ends], add_special_tokens=False)["input_ids"]
        lead, *ends = (self._tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in encoded)
        return lead, ends


def _marked(message: Message, turn: int, *, stand_ins: bool) -> Message:
    """Markers go inside the white space, which a template may trim. A stand-in takes the place of the words."""
    content, role = message["content"], message["role"]
    core = content.strip()
    if stand_ins:
        return message | {"content": _marker(turn, _START)} if core and role != "assistant" else message
    if core or role in ("user", "tool"):
        before, after = content[: len(content) - len(content.lstrip())], content[len(content.rstrip()) :] * bool(core)
        start = "" if role == "assistant" else _marker(turn, _START)  # a template may cut off a reply's reasoning
        message = message | {"content": f"{before}{start}{core}{_marker(turn, _END)}{after}"}
    if role == "assistant" and "tool_calls" in message:
        *calls, last = message["tool_calls"]
        last = _changed(last, name=function_of(last)["name"] + _marker(turn, _CALL))
        message = message | {"tool_calls": [*calls, last]}
    return message


def _changed(call: dict[str, Any], **fields: Any) -> dict[str, Any]:
    return call | ({"function": call["function"] | fields} if "function" in call else fields)


def _places(text: str, marked: str, *, stand_ins: bool) -> dict[str, list[Span]] | None:
    """What of `text` each marker stands for, or None if the template wrote anything else differently."""
    first, *rest = _MARKER.split(marked)
    if not marked or not text.startswith(first):
        return None
    places, cursor = defaultdict(list), len(first)
    for number, (marker, piece) in enumerate(batched(rest, 2, strict=True), 1):
        found = cursor
        if stand_ins:
            found = len(text) - len(piece) if 2 * number == len(rest) else text.find(piece, cursor)
        if found < cursor or not text.startswith(piece, found):
            return None
        places[marker].append((cursor, found))
        cursor = found + len(piece)
    return dict(places) if cursor == len(text) else None


def _others_words(
    chat: list[Message], places: dict[str, list[Span]], *, stand_ins: bool
) -> dict[int, list[Span]] | None:
    """Where each message that is no reply was written, or None if the template kept only one of its two markers."""
    words = {}
    for turn in (turn for turn, message in enumerate(chat) if message["role"] != "assistant"):
        starts, ends = (places.get(_marker(turn, kind), []) for kind in (_START, _START if stand_ins else _END))
        if len(starts) != len(ends):
            return None
        words[turn] = [(min(start + end), max(start + end)) for start, end in zip(starts, ends, strict=True)]
    return words


def _after(text: str, marker: str) -> str:
    """From the marker to the next one."""
    return _MARKER.split(text.partition(marker)[2])[0]


def _shared(*texts: str) -> str:
    """The beginning that they have in common, in whole tags and words."""
    columns = takewhile(lambda pieces: len(set(pieces)) == 1, zip(*map(_PIECE.findall, texts), strict=False))
    return "".join(pieces[0] for pieces in columns)


def _first_tag(text: str) -> str:
    """Up to the end of the tag that it begins with, or else all of it."""
    tag = _TAG.match(text, len(text) - len(text.lstrip()))
    return text[: tag.end()] if tag else text.rstrip()


def _last_piece(text: str) -> str:
    pieces = _PIECE.findall(text.rstrip())
    return text[len(text.rstrip()) - len(pieces[-1]) :] if pieces else ""


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")
