"""Tables with an entry for each cell of a memory, which cost only the pages that a run touches."""

from __future__ import annotations

import mmap
import sys
from typing import Any

import numpy as np

_LARGE = 1 << 22
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)


def zeros(size: int, dtype: Any) -> Any:
    """NumPy would reserve the whole of a large table, and touch it in huge pages."""
    length = size * np.dtype(dtype).itemsize
    if length < _LARGE or sys.platform != "linux":
        return np.zeros(size, dtype)
    return np.frombuffer(mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE), dtype)
