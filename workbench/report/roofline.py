"""The most that the attached card can do, from its own clocks, multiprocessors and memory bus."""

from __future__ import annotations

import re
from typing import NamedTuple

import tilelang_core as tilelang

from ..run.timing import Timing

#: Operations in a clock of one multiprocessor: dense 16-bit matrix products, and float32 arithmetic.
_RATES = {
    "sm_80": (2048, 128), "sm_86": (1024, 256), "sm_87": (2048, 256), "sm_89": (1024, 256), "sm_90": (4096, 256),
    "sm_100": (8192, 256), "sm_103": (8192, 256), "sm_120": (1024, 256), "sm_121": (1024, 256),
    "gfx90a": (1024, 128), "gfx942": (2048, 256), "gfx950": (4096, 256),
}  # fmt: skip
_USUAL_RIDGE = 16  # Operations for each byte above which a kernel counts as bound by arithmetic, with no roof known.


class Roof(NamedTuple):
    device: str
    flops: float  #: In a second.
    bytes: float


def roof(timing: Timing, target: str) -> Roof | None:
    """None on the CPU, and for a card whose figures we cannot learn."""
    if target == "cpu":
        return None
    device = tilelang.device_info()
    rates = _RATES.get(device.arch) or _RATES.get(device.arch.rstrip("a"))
    if not (rates and device.clock_hz and device.memory_bytes_per_second):
        return None
    bits = max((int(re.findall(r"\d+", dtype)[0]) for dtype in timing.operands), default=None)
    per_clock = rates[1] if bits in (None, 64) else rates[0] * 16 / max(bits, 8)
    return Roof(device.name, per_clock * device.multiprocessors * device.clock_hz, device.memory_bytes_per_second)


def bound(timing: Timing, target: str) -> str:
    """Which roof is the lower one for this work: "compute" or "memory". With no count of bytes, only one is known."""
    limits = roof(timing, target)
    ridge = limits.flops / limits.bytes if limits else _USUAL_RIDGE
    return "compute" if timing.flops and timing.flops > ridge * (timing.bytes or 0) else "memory"
