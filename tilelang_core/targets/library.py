"""The helpers that generated source may call. A kernel's text gets only those that it uses."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

#: Strings. The group holds one of Python's formatted strings, in which helpers may be called.
_STRING = r'(\bf"[^"]*")|"(?:\\.|[^"\\\n])*"'
_COMMENT = re.compile(r"//.*")
_DEFINED = re.compile(r"(?:struct|using) (\w+)|^constexpr \w+ (\w+)|TL_DEVICE [^(]*?(\w+)\(", re.MULTILINE)


@functools.cache
def read_helpers(path: Path) -> Mapping[str, str]:
    """The definitions in a file of C, by name. Blank lines part them, and a paragraph of comments alone is skipped."""
    helpers = {}
    for paragraph in path.read_text().strip().split("\n\n"):
        if defined := _DEFINED.search(_COMMENT.sub("", paragraph)):
            helpers[defined[defined.lastindex or 0]] = paragraph
    return helpers


@functools.lru_cache(maxsize=1024)
def words(text: str, comment: str = "//") -> tuple[str, ...]:
    """The identifiers in a piece of code, whose comments start with `comment`."""
    code = re.sub(f"{_STRING}|{comment}.*", r"\1", text)
    return tuple(dict.fromkeys(re.findall(r"\b[A-Za-z_]\w*", code)))


def select(helpers: Mapping[str, str], wanted: Iterable[str], comment: str = "//") -> dict[str, str]:
    """The wanted helpers and all that they call, each after those that it needs."""
    seen: set[str] = set()
    chosen: dict[str, str] = {}

    def visit(name: str) -> None:
        if name in helpers and name not in seen:
            seen.add(name)
            for word in words(helpers[name], comment):
                visit(word)
            chosen[name] = helpers[name]

    for name in wanted:
        visit(name)
    return chosen
