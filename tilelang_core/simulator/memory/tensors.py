"""Global memory: the caller's tensors, used in place."""

from __future__ import annotations

import gc
from typing import Any

import torch

from . import tables
from .storage import CellStorage


class Tensors:
    """One storage for each allocation, so that arguments which overlap are seen to."""

    def __init__(self) -> None:
        self._storages: dict[int, CellStorage] = {}
        #: The widest cells that a storage found by address may have.
        self.pointed_cell_bits = 64

    def add(self, tensor: torch.Tensor, cell_bits: int) -> CellStorage:
        """The storage of a tensor. Its first mention must give the narrowest cell that any buffer needs."""
        held = tensor.untyped_storage()
        address = held.data_ptr()
        if address not in self._storages:
            source = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(held)
            storage = self.storage_of(source, min(cell_bits, self.pointed_cell_bits))
            storage.written = tables.zeros(storage.cells, bool)
            self._storages[address] = storage
        return self._storages[address]

    def accepts(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == "cpu"

    def storage_of(self, source: torch.Tensor, cell_bits: int) -> CellStorage:
        return CellStorage("global", source.numpy(), cell_bits, defined=True, address=source.data_ptr())

    def scratch(self, size: int, cell_bits: int) -> CellStorage:
        return CellStorage.undefined("global", size, cell_bits)

    def containing(self, address: int) -> CellStorage | None:
        """The storage at an address. A table of pointers names tensors that are no arguments, so those are sought among
        the living tensors: a wrong address must be an error, never a crash."""
        for storage in self._storages.values():
            if storage.address <= address < storage.address + len(storage.data):
                return storage
        for each in gc.get_objects():
            if type(each) in (torch.Tensor, torch.nn.Parameter) and self.accepts(each) and _holds(each, address):
                return self.add(each, self.pointed_cell_bits)
        return None

    def __iter__(self) -> Any:
        return iter(self._storages.values())


def _holds(tensor: torch.Tensor, address: int) -> bool:
    if tensor.layout is not torch.strided:
        return False
    held = tensor.untyped_storage()
    return bool(held.data_ptr() <= address < held.data_ptr() + held.nbytes())


def cells_of(tensor: torch.Tensor, storage: CellStorage, table: Any) -> torch.Tensor:
    """A table of the storage's cells in the shape of the tensor, with a last axis for the cells of an element."""
    ratio = 8 * tensor.element_size() // storage.cell_bits
    strides = [*(stride * ratio for stride in tensor.stride()), 1]
    return torch.from_numpy(table).as_strided([*tensor.shape, ratio], strides, tensor.storage_offset() * ratio)
