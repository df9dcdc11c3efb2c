"""The one exception for mistakes that the user can put right."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches


def describe(error: Exception) -> str:
    """Another library's error, short enough to quote in a message."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0]:.200}"


class UserError(ValueError):
    """Bad input or an impossible combination. The message names the cause and the remedy."""


def unknown(what: str, given: object, known: Iterable[str]) -> UserError:
    """The error for a name that is not among `known`, with the nearest one or a list of them."""
    names = list(known)
    nearest = get_close_matches(str(given), names, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    listing = f" Choose from: {', '.join(names)}." if 0 < len(names) <= 25 else ""
    return UserError(f"Unknown {what} {given!r}.{hint}{listing}")


def raise_together(messages: Sequence[str]) -> None:
    """Raise one `UserError` that lists the messages, if there are any."""
    if len(messages) > 1:
        raise UserError("\n- ".join([f"There are {len(messages)} problems.", *messages]))
    if messages:
        raise UserError(messages[0])
