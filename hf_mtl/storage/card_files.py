"""A model card's files, and the footer whose checksum tells a generated card from an edited one."""

import hashlib

CARD = "README.md"
RECORD = "hf_mtl_card.json"

_FOOTER = "\n<!-- Written by hf_mtl, which never replaces it once it is edited. {} -->\n"


def signed(body: bytes) -> bytes:
    return body + _FOOTER.format(hashlib.sha256(body).hexdigest()[:16]).encode()


def unsigned(card: bytes) -> bytes:
    return card[: -len(signed(b""))]


def is_generated(card: bytes) -> bool:
    """Whether this is a card just as it was written here."""
    return card == signed(unsigned(card))
