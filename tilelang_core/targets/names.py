"""The user's names, made legal and unique in the language that we write."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable


def _spell(character: str) -> str:
    if character.isascii():
        return character
    if unicodedata.combining(character):
        return ""
    letter = re.fullmatch(r"GREEK (SMALL|CAPITAL) LETTER (\w+)", unicodedata.name(character, ""))
    if letter is None:
        return f"u{ord(character):04x}"
    return letter[2].lower() if letter[1] == "SMALL" else letter[2].capitalize()


def identifier(name: str) -> str:
    """An ASCII identifier, without the underscores that C keeps for its implementation."""
    text = "".join(map(_spell, unicodedata.normalize("NFKD", name)))
    text = re.sub(r"[\W_]+", "_", text).strip("_")
    return text if text[:1].isalpha() else f"v{text}"


class Identifiers:
    """The names in scope. None hides another, and each is free again once its block ends."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self._reserved = frozenset(reserved)
        self._taken: set[str] = set()

    def take(self, wish: str) -> str:
        stem = identifier(wish)
        name, count = f"{stem}_" if stem in self._reserved else stem, 1
        while name in self._taken or name in self._reserved:
            count += 1
            name = f"{stem}_{count}"
        self._taken.add(name)
        return name

    def release(self, name: str) -> None:
        self._taken.discard(name)
