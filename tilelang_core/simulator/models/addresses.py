"""Addresses in a shared tile that is still indexed as the program wrote it, and so lies row-major here.

An instruction that goes by addresses must find each element where the tile's annotated layout will put it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ... import ir
from ...ir import dtypes, ops
from ..engine.survey import Survey


class TileAddresses:
    """Translates between the bytes of a tile as it lies here and as it will lie. Both count from its start."""

    def __init__(self, program: Survey, tile: ir.Buffer) -> None:
        asked = [ir.attrs(call).layout for call in program.calls[ops.ANNOTATE_LAYOUT] if call.args[0].same_as(tile)]
        layout = asked[-1] if asked else program.layouts.get(tile)
        self._width = dtypes.bits(ir.dtype_of(tile)) // 8
        self._there = self._here = None
        if layout is not None and layout.digits:
            self._there = layout.position("offset", np.indices(layout.shape)).reshape(-1)
            self._here = np.full(self._there.max() + 1, self._there.size)  # Padding lies past the end.
            self._here[self._there] = np.arange(self._there.size)

    def _through(self, table: Any, offsets: Any) -> Any:
        if table is None:
            return offsets
        element, byte = np.divmod(offsets, self._width)
        inside = (element >= 0) & (element < len(table))
        return np.where(inside, table.take(element, mode="clip") * self._width + byte, offsets)

    def on_device(self, offsets: Any) -> Any:
        return self._through(self._there, offsets)

    def simulated(self, offsets: Any) -> Any:
        return self._through(self._here, offsets)
