"""Copies of a call's tensors, in one block of memory that a worker process can map.

The block is an allocation of its own and not part of torch's pool, so a stray store in the worker can reach nothing
of the caller's. The copies overlap, and are aligned, as the originals are: they select the same variant.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from ...errors import TileError
from ..launch.tensors import memory_of, span_of

_ALIGNMENT = 1024
_HANDLE_BYTES = 64


class Extent(NamedTuple):
    """Where one tensor lies in the block."""

    start: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def within(self, block: torch.Tensor) -> torch.Tensor:
        return block[self.start : self.end].view(self.dtype).as_strided(self.shape, self.strides)


@dataclass(frozen=True)
class Arrangement:
    """The values of a bound call, with each tensor replaced by its place."""

    values: dict[str, Any]
    size: int

    @staticmethod
    def of(bound: Mapping[str, Any]) -> Arrangement:
        values, size = dict(bound), 0
        shift, run_end = 0, -1  # Tensors that overlap form a run, which moves as one.
        tensors = [(name, value) for name, value in bound.items() if isinstance(value, torch.Tensor)]
        for name, tensor in sorted(tensors, key=lambda item: item[1].data_ptr()):
            start, length = tensor.data_ptr(), span_of(tensor) * tensor.itemsize
            if start >= run_end:
                shift = size + -size % _ALIGNMENT + start % _ALIGNMENT - start
            run_end = max(run_end, start + length)
            size = run_end + shift
            start += shift
            values[name] = Extent(start, start + length, tensor.dtype, tuple(tensor.shape), tensor.stride())
        return Arrangement(values, size + _ALIGNMENT - size % _ALIGNMENT)

    def bound(self, block: torch.Tensor) -> dict[str, Any]:
        return {name: value.within(block) if type(value) is Extent else value for name, value in self.values.items()}

    def fill(self, block: torch.Tensor, bound: Mapping[str, Any]) -> None:
        for name, place in self.values.items():
            if type(place) is Extent and place.end > place.start:
                block[place.start : place.end] = memory_of(bound[name])


class SharedBlock(NamedTuple):
    """Memory that two processes can see."""

    data: torch.Tensor
    handle: bytes | None  #: CUDA's name for device memory,
    descriptor: int | None  #: or else a file that holds host memory.


def map_file(descriptor: int, size: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, size), dtype=torch.uint8)


@contextlib.contextmanager
def host_block(size: int) -> Iterator[SharedBlock]:
    """The file has no name, so it cannot outlive the processes, and it is not limited by the size of /dev/shm."""
    with (
        open(os.memfd_create("tile-trial"), "r+b") if hasattr(os, "memfd_create") else tempfile.TemporaryFile() as file
    ):
        file.truncate(size)
        yield SharedBlock(map_file(file.fileno(), size), None, file.fileno())


class CannotShare(TileError):
    """The driver will not share device memory between these processes."""


def _driver(name: str, *args: Any) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, name)(*args)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise CannotShare(f"{name} failed with {status.name}")
    return results[0] if results else None


@functools.cache
def is_exclusive(gpu: int) -> bool:
    """Whether an NVIDIA GPU's compute mode lets only one process use it. This makes no context."""
    from cuda.bindings import driver

    _driver("cuInit", 0)
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_MODE
    return bool(_driver("cuDeviceGetAttribute", attribute, _driver("cuDeviceGet", gpu)))


def _device_tensor(address: Any, size: int, device: torch.device) -> torch.Tensor:
    interface = {"shape": (size,), "typestr": "|u1", "data": (int(address), False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)


@contextlib.contextmanager
def _current(device: torch.device) -> Iterator[None]:
    with torch.cuda.device(device):
        torch.cuda.synchronize()  # This makes the device's context current in a thread that has not used it.
        yield


@contextlib.contextmanager
def device_block(size: int, device: torch.device) -> Iterator[SharedBlock]:
    from cuda.bindings import driver

    size += -size % 2**21  # Smaller allocations share a page, which would all be exported.
    with _current(device):
        if torch.cuda.mem_get_info()[0] < size:
            torch.cuda.empty_cache()
        address = _driver("cuMemAlloc", size)
        try:
            handle = _driver("cuIpcGetMemHandle", address)
            yield SharedBlock(
                _device_tensor(address, size, device), ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), None
            )
        finally:
            driver.cuCtxSynchronize()  # A copy of the results may still be reading it.
            driver.cuMemFree(address)


@contextlib.contextmanager
def open_device_block(handle: bytes, size: int, device: torch.device) -> Iterator[torch.Tensor]:
    from cuda.bindings import driver

    with _current(device):
        named = driver.CUipcMemHandle()
        ctypes.memmove(named.getPtr(), handle, _HANDLE_BYTES)
        address = _driver("cuIpcOpenMemHandle", named, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS.value)
        try:
            yield _device_tensor(address, size, device)
        finally:
            driver.cuIpcCloseMemHandle(address)


def copies_of(bound: Mapping[str, Any]) -> dict[str, Any]:
    """A bound call on copies of its tensors, in this process."""
    arrangement = Arrangement.of(bound)
    block = torch.empty(arrangement.size, dtype=torch.uint8, device=device_of(bound))
    arrangement.fill(block, bound)
    return arrangement.bound(block)


def device_of(bound: Mapping[str, Any]) -> torch.device:
    return next((value.device for value in bound.values() if isinstance(value, torch.Tensor)), torch.device("cpu"))
