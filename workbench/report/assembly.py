"""Links PTX and SASS to source lines.

A kernel is built with no line information, since that would slow every compile. So a twin is built with it. The
twin's listing is the kernel's own with markers between the lines, each of which names a line of the CUDA source.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

import tilelang_core as tilelang
from tilelang_core import JITKernel

from .sources import Origin

#: The last line that a marker names is the outermost: the call of a helper that was inlined.
_MARKER = re.compile(r"\s*(?:\.loc\s(?:.*inlined_at\s)?1 (\d+)|//## File .*line (\d+))")
_INSTRUCTION = re.compile(r"\s+(?!\.|//).*;")
_NOWHERE: Origin = (None, None)


def origins(kernel: JITKernel, language: str, text: str) -> list[Origin]:
    """For each line of a kernel's "ptx" or "sass", the line that it came from. Empty if that cannot be learnt."""
    if kernel.target.kind != "cuda":
        return []
    options = {"target": kernel.target, "pass_configs": kernel.pass_configs, "compile_flags": ["-lineinfo"]}
    twin = tilelang.compile(kernel.prim_func, **options)
    if twin.kernel_source != kernel.kernel_source:
        return []
    return follow_markers(text, getattr(twin, language) or "", kernel.source_origins)


def follow_markers(text: str, marked: str, source_origins: Sequence[Origin]) -> list[Origin]:
    """Empty unless the two listings agree but for the markers, as they may not under flags of the user's own."""
    lines, found, current = text.split("\n"), list[Origin](), _NOWHERE
    for line in marked.split("\n"):
        if marker := _MARKER.match(line):
            number = int(marker[1] or marker[2])
            origin = source_origins[number - 1] if 0 < number <= len(source_origins) else _NOWHERE
            current = origin if origin[1] else current  # A helper's own lines belong to its caller.
        elif len(found) < len(lines):
            is_instruction = _INSTRUCTION.match(lines[len(found)])
            if is_instruction and line != lines[len(found)]:
                return []
            found.append(current if is_instruction else _NOWHERE)
    return found
