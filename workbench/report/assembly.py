"""Links PTX and SASS to source lines.

A kernel is built with no line information, since that would slow every compile. So when a listing is asked for, a
twin is built with it, which never runs. The twin's listing is the kernel's own with markers between the lines, each of
which names a line of the CUDA source.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from tilelang_core import JITKernel

from .sources import Origin

#: The last line that a marker names is the outermost: the call of a helper that was inlined.
_MARKER = re.compile(r"\s*(?:\.loc\s(?:.*inlined_at\s)?1 (\d+)|//## File .*line (\d+))")
_INSTRUCTION = re.compile(r"\s+(?![\s.]|//).*;")
_NOWHERE: Origin = (None, None)


def origins(kernel: JITKernel, language: str, text: str) -> list[Origin]:
    """For each line of a kernel's "ptx" or "sass", the line that it came from. Empty if that cannot be learnt."""
    if kernel.target.kind != "cuda":
        return []
    return follow_markers(text, kernel.marked_listing(language), kernel.source_origins)


def follow_markers(text: str, marked: str, source_origins: Sequence[Origin]) -> list[Origin]:
    """Empty unless the two listings have the same instructions in the same order."""
    theirs, current = list[tuple[str, Origin]](), _NOWHERE
    for line in marked.split("\n"):
        if marker := _MARKER.match(line):
            number = int(marker[1] or marker[2])
            origin = source_origins[number - 1] if 0 < number <= len(source_origins) else _NOWHERE
            current = origin if origin[1] else current  # A helper's own lines belong to its caller.
        elif _INSTRUCTION.match(line):
            theirs.append((line, current))
    lines = text.split("\n")
    if [*filter(_INSTRUCTION.match, lines)] != [line for line, _ in theirs]:
        return []
    found = (origin for _, origin in theirs)
    return [next(found) if _INSTRUCTION.match(line) else _NOWHERE for line in lines]
