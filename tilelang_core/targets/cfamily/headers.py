"""Files of C helpers, split into their definitions."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from pathlib import Path

_COMMENT = re.compile(r"//.*")
_DEFINED = re.compile(r"(?:struct|using) (\w+)|^constexpr \w+ (\w+)|TL_DEVICE [^(]*?(\w+)\(", re.MULTILINE)


@functools.cache
def read_helpers(path: Path) -> Mapping[str, str]:
    """The definitions in a file, by name. Blank lines part them, and a paragraph of comments alone is skipped."""
    helpers = {}
    for paragraph in path.read_text().strip().split("\n\n"):
        if defined := _DEFINED.search(_COMMENT.sub("", paragraph)):
            helpers[defined[defined.lastindex or 0]] = paragraph
    return helpers
