"""A device compiler's complaints, as errors at the user's line."""

from __future__ import annotations

import re
from collections.abc import Sequence

from ..errors import TileError
from .backends import Origin

_SHOWN_LINES = 20


def compile_error(compiler: str, log: str, position: str, origins: Sequence[Origin]) -> TileError:
    """`position` is a pattern whose group is a line number of the generated source.

    The error takes the first such line that came from the program, or else the first kernel's own.
    """
    log = re.sub(r"\x1b\[[\d;]*m", "", log)  # Colours.
    numbers = [int(number) for number in re.findall(position, log)]
    candidates = [*(origins[number - 1] for number in numbers if 0 < number <= len(origins)), *origins]
    filename, lineno = next((origin for origin in candidates if origin[1] is not None), (None, None))
    lines = log.strip().splitlines()
    first = next((row for row, line in enumerate(lines) if re.search(r"error|fatal", line, re.IGNORECASE)), 0)
    shown = "\n".join(f"    {line}".rstrip() for line in lines[first : first + _SHOWN_LINES])
    return TileError(f"{compiler} could not compile the generated source:\n{shown}", filename, lineno)
