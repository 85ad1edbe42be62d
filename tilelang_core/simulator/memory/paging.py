"""Global memory that is the run's own. A tensor on any device is copied a page at a time, as the run touches it."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from . import tables
from .storage import CellStorage
from .tensors import Tensors

_PAGE_BYTES = 4096


class Pager:
    """Fills `data` from a tensor's storage."""

    def __init__(self, source: torch.Tensor) -> None:
        whole, pages = len(source) // _PAGE_BYTES, -(-len(source) // _PAGE_BYTES)
        self.data = tables.zeros(len(source), np.uint8)
        self._is_loaded = tables.zeros(pages, bool)
        end = whole * _PAGE_BYTES
        self._source, self._pages = source[:end].view(whole, _PAGE_BYTES), self.data[:end].reshape(whole, _PAGE_BYTES)
        self.data[end:], self._is_loaded[whole:] = source[end:].cpu().numpy(), True

    def load(self, offsets: Any) -> None:
        """Fetch the pages that hold these bytes."""
        pages = np.atleast_1d(offsets // _PAGE_BYTES)
        if len(missing := np.unique(pages[~self._is_loaded[pages]])):
            self._pages[missing] = self._source[torch.from_numpy(missing)].cpu().numpy()
            self._is_loaded[missing] = True


class PagedElements:
    """The elements of a buffer, indexed like an array."""

    def __init__(self, elements: Any, pager: Pager, offset: int, bits: int) -> None:
        self._elements, self._pager, self._offset, self._bits = elements, pager, offset, bits

    def __getitem__(self, index: Any) -> Any:
        self._pager.load((index * self._bits >> 3) + self._offset)
        return self._elements[index]

    def __setitem__(self, index: Any, values: Any) -> None:
        self._pager.load((index * self._bits >> 3) + self._offset)
        self._elements[index] = values


class PagedTensors(Tensors):
    """The caller's tensors stay as they are."""

    def accepts(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta

    def storage_of(self, source: torch.Tensor, cell_bits: int) -> CellStorage:
        pager = Pager(source)
        storage = CellStorage("global", pager.data, cell_bits, defined=True, address=source.data_ptr())
        storage.pager = pager
        return storage

    def scratch(self, size: int, cell_bits: int) -> CellStorage:
        storage = CellStorage("global", tables.zeros(-(-size // 16) * 16, np.uint8), cell_bits)
        storage.written = tables.zeros(storage.cells, bool)
        return storage
