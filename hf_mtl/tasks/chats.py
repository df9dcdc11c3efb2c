"""Read a chat and its tools from a table's cells."""

import json
from typing import Any

import numpy as np

from .base import BadCell
from .cells import as_nested, is_blank

type Message = dict[str, Any]

CHAT_COLUMNS = ("messages", "conversation")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def is_chat(cell: Any) -> bool:
    written = isinstance(cell, str) and ('"role"' in cell or "'role'" in cell)
    return isinstance(as_nested(cell) if written else cell, list)


def messages(cell: Any, row: int) -> list[Message]:
    """A chat, also written as text. Empty for ordinary text."""
    chat = [_message(item, row) for item in _parsed(cell)] if is_chat(cell) else []
    roles = [message["role"] for message in chat]
    if "assistant" not in roles and (strange := [role for role in roles if role not in _ROLES]):
        raise BadCell(row, f"the chat has the role {strange[0]!r:.40}, and no `assistant`; give replies that role")
    return chat


def tool_schemas(cell: Any, row: int) -> list[dict[str, Any]] | None:
    schemas = [] if is_blank(cell) else _parsed(cell)
    if not isinstance(schemas, list) or not all(isinstance(as_nested(schema), dict) for schema in schemas):
        raise BadCell(row, "`tools` must be a list of JSON schemas; if it holds something else, rename the column")
    return list(map(as_nested, schemas)) or None


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) == 1


def function_of(call: dict[str, Any]) -> dict[str, Any]:
    """A tool call's name and arguments, which some data sets do not put under `function`."""
    return call.get("function", call)


def last_reply(chat: list[Message]) -> str | None:
    """What a generated reply is compared with, if the chat ends with one."""
    if not is_learned(chat[-1]):
        return None
    calls = (json.dumps(function_of(call), ensure_ascii=False) for call in chat[-1].get("tool_calls", ()))
    return "\n".join([chat[-1]["content"], *calls]).strip()


def _message(item: Any, row: int) -> Message:
    message = as_nested(item)
    message = {key: value for key, value in message.items() if value is not None} if isinstance(message, dict) else {}
    # Some templates take any message that has the key for a call.
    if calls := as_nested(message.pop("tool_calls", None)):
        if not isinstance(calls, list) or not all(map(_is_call, calls)):
            raise BadCell(row, "`tool_calls` must be a list of {function: {name, arguments}}")
        message = {"content": "", **message, "tool_calls": calls}
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise BadCell(row, "each message of a chat needs a `role`, and text as its `content`")
    if message.get("weight", 1) not in (0, 1):
        raise BadCell(row, f"a message has the `weight` {message['weight']!r:.40}; make it 0 or 1")
    return message


def _is_call(call: Any) -> bool:
    return (
        isinstance(call, dict) and isinstance(named := function_of(call), dict) and isinstance(named.get("name"), str)
    )


def _parsed(cell: Any) -> Any:
    """JSON text is exact. Anything else may have been through Arrow, which fills each mapping up with others' keys."""
    try:
        return json.loads(cell)
    except TypeError, ValueError, RecursionError:
        return _without_nulls(as_nested(cell))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list | tuple | np.ndarray) else value
