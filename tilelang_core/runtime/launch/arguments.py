"""The arguments of a device function, in the form that CUDA's and HIP's launches take."""

from __future__ import annotations

import ctypes
import struct
import threading

from ... import scalars
from .plan import Launch

_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


class ArgumentBlock(threading.local):
    """Memory for the values, and the array of pointers to them that a launch is given.

    Each thread has its own, since the driver reads it while other Python threads run. `state` is `(memory, offset,
    pointers)`: fill it by `pack_into(memory, offset, *values)`, then pass the address `pointers`.
    """

    def __init__(self, launch: Launch) -> None:
        layout, offsets = "<", []
        for _, kind, dtype in launch.arguments:
            layout += f"{-struct.calcsize(layout) % (_MAP_ALIGNMENT if kind == 'tensor_map' else 8)}x"
            offsets.append(struct.calcsize(layout))
            layout += {"buffer": "Q", "tensor_map": f"{_MAP_BYTES}s"}.get(kind) or scalars.struct_format(dtype)
        self.pack_into = struct.Struct(layout).pack_into
        memory = ctypes.create_string_buffer(struct.calcsize(layout) + _MAP_ALIGNMENT)
        start = -ctypes.addressof(memory) % _MAP_ALIGNMENT
        addresses = [ctypes.addressof(memory) + start + offset for offset in offsets]
        self._pointers = (ctypes.c_void_p * (len(addresses) + 1))(*addresses)
        self.state = memoryview(memory).cast("B"), start, ctypes.addressof(self._pointers)
