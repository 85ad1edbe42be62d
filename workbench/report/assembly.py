"""Links PTX and SASS to source lines.

A kernel is built with no line information, since that would slow every compile. So when a listing is asked for, a
twin is built with it, which never runs. The twin's listing is the kernel's own with markers between the lines, each of
which names a line of the CUDA source.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from tilelang_core import JITKernel

from .sources import Origin

#: The last line that a marker names is the outermost: the call of a helper that was inlined.
_MARKER = re.compile(r"\s*(?:\.loc\s(?:.*inlined_at\s)?1 (\d+)|//## File .*line (\d+))")
_INSTRUCTION = re.compile(r"\s+(?![\s.]|//).*;")
_NOWHERE: Origin = (None, None)
_COUNTERPARTS = {
    r" [HIQ]GMMA\.": r"\bwgmma\.mma_async",
    r" [HIQ]MMA\.": r"\bmma\.sync",
    r" UTMALDG": r"\bcp\.async\.bulk\.tensor\.\dd\.shared",
    r" UTMA(STG|REDG)": r"\.bulk\.tensor\.\dd\.global",
}


def origins(kernel: JITKernel, language: str, text: str) -> list[Origin]:
    """For each line of a kernel's "ptx" or "sass", the line that it came from. Empty if that cannot be learnt."""
    if kernel.target.kind != "cuda":
        return []
    found = follow_markers(text, kernel.marked_listing(language), kernel.source_origins)
    if language == "sass" and found:
        ptx = kernel.ptx or ""
        _correct(text.split("\n"), found, list(zip(ptx.split("\n"), origins(kernel, "ptx", ptx), strict=False)))
    return found


def _correct(lines: list[str], found: list[Origin], ptx: list[tuple[str, Origin]]) -> None:
    """ptxas often leaves a matrix instruction or a bulk copy under the marker of a neighbour, where PTX is exact.

    If the two listings have as many of a kind, but not from the same lines, they are paired in order. Otherwise one
    whose line has no such instruction in PTX takes the nearest line that has.
    """
    for in_sass, in_ptx in _COUNTERPARTS.items():
        own = [at for at, line in enumerate(lines) if re.search(in_sass, line)]
        theirs = [origin for line, origin in ptx if re.search(in_ptx, line)]
        possible = Counter(theirs)
        if len(own) == len(theirs) and Counter(found[at] for at in own) != possible:
            for at, origin in zip(own, theirs, strict=True):
                found[at] = origin
        near = [(at, origin) for at, origin in enumerate(found) if origin in possible]
        for at in own:
            if found[at] not in possible:
                found[at] = min(((abs(other - at), other, line) for other, line in near), default=(_NOWHERE,))[-1]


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
