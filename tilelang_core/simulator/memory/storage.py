"""The bytes of a memory, and which of them are defined.

Memory is divided into *cells*, as wide as the narrowest element that any buffer keeps there. The state of a cell is 0
until it is written, then its buffer's negative tag, or a positive taint if it was given an undefined value. So a
buffer that reads what another left in the same shared bytes sees an undefined value.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from . import tables
from .races import AccessHistory


class CellStorage:
    """One memory: a tensor's, a block's shared arena, a fragment, or one local buffer of every thread."""

    def __init__(self, scope: str, data: Any, cell_bits: int, defined: bool = False, address: int = 0) -> None:
        self.scope = scope
        self.data = data
        self.cell_bits = cell_bits
        self.cells = 8 * len(data) // cell_bits
        self.address = address
        self.state: Any = None if defined else tables.zeros(self.cells, np.int64)
        self.history: AccessHistory | None = None
        #: In global memory, the cells that hold their final value.
        self.written: Any = None
        #: For registers that an asynchronous instruction takes, the model whose `access` sees every other use.
        self.watcher: Any = None
        #: If `data` is a copy that is made as it is touched, what fills it.
        self.pager: Any = None

    @staticmethod
    def undefined(scope: str, size: int, cell_bits: int) -> CellStorage:
        """All bits set, which is a NaN in most float types."""
        return CellStorage(scope, np.full(-(-size // 16) * 16, 0xFF, np.uint8), cell_bits)
