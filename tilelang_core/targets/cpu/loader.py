"""Runs a compiled module: a few threads take the blocks of a launch in order."""

from __future__ import annotations

import concurrent.futures
import ctypes
import enum
import json
import math
import os
import threading
from collections.abc import Sequence
from typing import Any

import torch

from ...errors import OutOfBounds, TileError
from ..backends import Origin
from ..waiting import result_of
from . import host

_TURNS_PER_THREAD = 16
_caller = threading.local()


class FrameSlot(enum.IntEnum):
    """The array of 64-bit words that the threads of one launch share."""

    NEXT_BLOCK = 0  #: The first block that no thread has taken. It has a cache line to itself.
    STOP = 16  #: Set after a fault or an interrupt.
    BLOCKS_PER_TURN = 17
    GRID = 18  #: Three sizes.
    FAULT_LINE = 21  #: The line of the LLVM text at which the first fault was found, or 0.
    FAULT_TEXT = 22  #: The address of its description, in JSON.
    FAULT_INDEX = 23
    ARGUMENTS = 24  #: The address of each buffer, and the bits of each scalar.


def _pool(size: int) -> concurrent.futures.Executor:
    """Each Python thread has its own, so that their launches do not wait for one another.

    A pool's threads end when it is dropped, and a forked process has none of them.
    """
    key = os.getpid(), size
    if getattr(_caller, "key", None) != key:
        _caller.pool, _caller.key = concurrent.futures.ThreadPoolExecutor(size, "tilelang-cpu"), key
    return _caller.pool


class HostModule:
    def __init__(self, data: bytes) -> None:
        self._code, self._functions = host.link(data)

    def launch(self, name: str, grid: Sequence[int], values: Sequence[int], origins: Sequence[Origin] = ()) -> None:
        """Run a kernel to its end. `values` has the address of each buffer, and the bits of each scalar."""
        if min(grid) <= 0:
            return
        blocks = math.prod(grid)
        if blocks >= 2**62:
            raise TileError(f"A grid of {' x '.join(map(str, grid))} blocks is too large.", fix="Launch fewer blocks.")
        most = torch.get_num_threads()
        pool, threads = _pool(most), min(blocks, most)
        frame: Any = (ctypes.c_int64 * (FrameSlot.ARGUMENTS + len(values)))()
        frame[FrameSlot.BLOCKS_PER_TURN] = max(1, blocks // (threads * _TURNS_PER_THREAD))
        frame[FrameSlot.GRID : FrameSlot.GRID + 3] = [*grid, 1, 1][:3]
        frame[FrameSlot.ARGUMENTS :] = values
        function = self._functions[name]
        running: list[concurrent.futures.Future[None]] = []
        try:
            # The caller only waits, so that an interrupt reaches it. Each task keeps the frame alive.
            for _ in range(threads):
                running.append(pool.submit(lambda: function(ctypes.addressof(frame))))
            for task in running:
                result_of(task)
        except BaseException:
            frame[FrameSlot.STOP] = 1
            concurrent.futures.wait(running)
            raise
        if line := frame[FrameSlot.FAULT_LINE]:
            fault = json.loads(ctypes.string_at(frame[FrameSlot.FAULT_TEXT]))
            raise _error(fault, frame[FrameSlot.FAULT_INDEX], origins[line] if line < len(origins) else (None, None))


def _error(fault: dict[str, object], index: int, origin: Origin) -> TileError:
    if "bytes" in fault:
        message = f"The tiles of one block take {fault['bytes']} bytes, which is more memory than is free."
        return TileError(message, *origin, fix="Use smaller tiles.")
    if "assertion" in fault:
        return TileError(f"An assertion failed in the kernel: {fault['assertion']}".rstrip(": "), *origin)
    message = f"Index {index} on axis {fault['axis']} is outside `{fault['name']}`, whose shape is {fault['shape']}."
    return OutOfBounds(message, *origin, fix="Only global tensors are guarded: test or clamp this index.")
