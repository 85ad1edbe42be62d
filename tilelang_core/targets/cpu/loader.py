"""Runs a compiled module: a few threads take the blocks of a launch in order."""

from __future__ import annotations

import concurrent.futures
import ctypes
import functools
import json
import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from ...errors import OutOfBounds, TileError
from ..backends import Origin
from . import host
from .frame import Slot

_TURNS_PER_THREAD = 16
_MOST_THREADS = 1024


@functools.cache
def _pool() -> concurrent.futures.ThreadPoolExecutor:
    """Threads start on demand, so launches from several Python threads do not wait for one another."""
    return concurrent.futures.ThreadPoolExecutor(_MOST_THREADS, "tilelang-cpu")


os.register_at_fork(after_in_child=_pool.cache_clear)


class Module:
    def __init__(self, data: bytes) -> None:
        self._code, self._functions = host.link(data)

    def launch(self, name: str, grid: Sequence[int], values: Sequence[int], origins: Sequence[Origin] = ()) -> None:
        """Run a kernel to its end. `values` has the address of each buffer, and the bits of each scalar."""
        if min(grid) <= 0:
            return
        blocks = math.prod(grid)
        if blocks >= 2**62:
            raise TileError(f"A grid of {' x '.join(map(str, grid))} blocks is too large.", fix="Launch fewer blocks.")
        threads = min(blocks, torch.get_num_threads())
        frame: Any = (ctypes.c_int64 * (Slot.ARGUMENTS + len(values)))()
        frame[Slot.BLOCKS_PER_TURN] = max(1, blocks // (threads * _TURNS_PER_THREAD))
        frame[Slot.GRID : Slot.GRID + 3] = [*grid, 1, 1][:3]
        frame[Slot.ARGUMENTS :] = values
        function = self._functions[name]
        running: list[concurrent.futures.Future[None]] = []
        try:
            # The caller only waits, so that an interrupt reaches it. Each task keeps the frame alive.
            for _ in range(threads):
                running.append(_pool().submit(lambda: function(ctypes.addressof(frame))))
            for task in running:
                task.result()
        except BaseException:
            frame[Slot.STOP] = 1
            concurrent.futures.wait(running)
            raise
        if line := frame[Slot.FAULT_LINE]:
            fault = json.loads(ctypes.string_at(frame[Slot.FAULT_TEXT]))
            raise _error(fault, frame[Slot.FAULT_INDEX], origins[line] if line < len(origins) else (None, None))


def _error(fault: dict[str, object], index: int, origin: Origin) -> TileError:
    if "bytes" in fault:
        message = f"The tiles of one block take {fault['bytes']} bytes, which is more memory than is free."
        return TileError(message, *origin, fix="Use smaller tiles.")
    if "assertion" in fault:
        return TileError(f"An assertion failed in the kernel: {fault['assertion']}".rstrip(": "), *origin)
    message = f"Index {index} on axis {fault['axis']} is outside `{fault['name']}`, whose shape is {fault['shape']}."
    return OutOfBounds(message, *origin, fix="Only global tensors are guarded: test or clamp this index.")
