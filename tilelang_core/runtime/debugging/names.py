"""The user's names. The tracer keeps names apart with suffixes, so a second `acc` is `acc_1`; the source line tells."""

from __future__ import annotations

import linecache
import re
from collections.abc import Collection

from ... import ir

_LONGEST_HEADING = 30
_LOOP, _LAUNCH, _ASSIGNMENT = r"\s*for\b(.*?)\bin\b", r"\s*with\b.*\bas\b([^:]*):", r"([^=]*)="


def loop_names(span: ir.Span | None) -> list[str]:
    return _bound_at(span, _LOOP)


def block_names(span: ir.Span | None) -> list[str]:
    return _bound_at(span, _LAUNCH)


def assigned(buffer: ir.Buffer) -> str | None:
    """The name that the line which declares a buffer gives it."""
    return among(buffer.name, _bound_at(buffer.span, _ASSIGNMENT))


def among(name: str, written: Collection[str]) -> str | None:
    """The written name that became this one."""
    while name not in written and (shorter := re.fullmatch(r"(.+)_\d+", name)):
        name = shorter[1]
    return name if name in written else None


def _bound_at(span: ir.Span | None, pattern: str) -> list[str]:
    """The names in a part of the statement that starts at a line."""
    filename, lineno = ir.location(span)
    text = ""
    for line in linecache.getlines(filename)[lineno - 1 :][:_LONGEST_HEADING] if filename and lineno else ():
        text += line.partition("#")[0].rstrip("\\\n")
        if sum(map(text.count, "([{")) <= sum(map(text.count, ")]}")) and not line.endswith("\\\n"):
            break
    found = re.match(pattern, text)
    return re.findall(r"\w+", found[1]) if found else []
