"""The most that the attached card can do, from its own clocks, multiprocessors and memory bus."""

from __future__ import annotations

from typing import NamedTuple

import tilelang_core as tilelang

from ..run.timing import Timing
from ..schema import Bound

_USUAL_RIDGE = 16  # Operations for each byte above which a kernel counts as bound by arithmetic, with no roof known.


class Roof(NamedTuple):
    device: str
    flops: float  #: In a second.
    bytes: float


def roof(timing: Timing, target: str) -> Roof | None:
    """None on the CPU, and for a card whose figures we cannot learn."""
    if target == "cpu":
        return None
    device = timing.device or tilelang.device_info()
    try:  # The kernel may have been compiled for an earlier card than this one.
        card = tilelang.backend.target.determine_target(device.arch, return_object=True)
    except tilelang.TileError:
        return None
    if not (card.gemm_rate and device.clock_hz and device.memory_bytes_per_second):
        return None
    # Plain arithmetic is held to float64's rate only if all of it is in float64.
    is_double = "float64" in timing.operands or {each for each in timing.sums if "float" in each} == {"float64"}
    sums = "float64" if is_double else "float32" if "float32" in timing.sums else "float16"
    per_clock = min(card.peak_rate(operands, sums, device.name) for operands in timing.operands or [None])
    return Roof(device.name, per_clock * device.multiprocessors * device.clock_hz, device.memory_bytes_per_second)


def bound(timing: Timing, target: str) -> Bound:
    """Which roof is the lower one for this work. With no count of bytes, only one is known."""
    limits = roof(timing, target)
    ridge = limits.flops / limits.bytes if limits else _USUAL_RIDGE
    return "compute" if timing.flops and timing.flops > ridge * (timing.bytes or 0) else "memory"
