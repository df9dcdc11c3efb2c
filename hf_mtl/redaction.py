"""Keep tokens and passwords out of what is written or shown."""

import copy
import re
from collections.abc import Mapping
from typing import Any

# By whole names, since `pad_token` and the like are no secrets.
_SECRET_KEY = re.compile(
    r"(?i)((hf|hub|push_to_hub|auth|use_auth|access|api|session)[_-])?token"
    r"|authorization|(\w+[_-])?(password|secret|api[_-]key)"
)
_IN_URL = re.compile(r"(?i)(?<=://)([^/\s@]+:[^/\s@]*|hf_\w+)@|(?<=[?&])[\w-]*(token|key|sig|signature)=[^&\s]+&?")
_HUB_TOKEN = re.compile(r"\bhf_(oauth_[\w.-]{20,}|[A-Za-z0-9]{20,})")


def without_secrets(value: Any) -> Any:
    """Settings, nested to any depth, without the keys that hold a secret and without the credentials in URLs."""
    if isinstance(value, Mapping):
        return {key: without_secrets(item) for key, item in value.items() if not is_secret(key, item)}
    if type(value) in (list, tuple):
        return type(value)(map(without_secrets, value))
    return _IN_URL.sub("", value) if type(value) is str else value


def is_secret(key: Any, value: Any) -> bool:
    return isinstance(value, str) and bool(_SECRET_KEY.fullmatch(str(key)) or _HUB_TOKEN.fullmatch(value))


def arguments_without_secrets[T](args: T) -> T:
    """A copy of an object whose attributes are settings."""
    cleaned = copy.copy(args)
    for name, value in vars(args).items():
        if is_secret(name, value):
            vars(cleaned)[name] = None
        elif type(value) in (dict, list, str):
            vars(cleaned)[name] = without_secrets(value)
    return cleaned


def masked(message: str) -> str:
    """A message that may quote the user's settings."""
    return _HUB_TOKEN.sub("<TOKEN>", _IN_URL.sub("", message))
