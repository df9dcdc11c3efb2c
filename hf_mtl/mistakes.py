"""Report several mistakes in one go."""

from collections.abc import Sequence

from .errors import UserError


def raise_together(messages: Sequence[str]) -> None:
    """Raise one `UserError` that lists the messages, if there are any."""
    if len(messages) > 1:
        raise UserError("\n- ".join([f"There are {len(messages)} problems.", *messages]))
    if messages:
        raise UserError(messages[0])
