"""How many blocks fit on a multiprocessor, from the vendors' tables, so that it can be told with no GPU."""

from __future__ import annotations

from typing import NamedTuple

from ..passes.machine import Target

#: The warps and blocks that a multiprocessor can hold, and the multiprocessors of the best-known card.
_LIMITS = {
    "sm_80": (64, 32, 108), "sm_86": (48, 16, 84), "sm_87": (48, 16, 16), "sm_89": (48, 24, 128),
    "sm_90": (64, 32, 132), "sm_100": (64, 32, 148), "sm_103": (64, 32, 148), "sm_120": (48, 24, 170),
    "sm_121": (48, 24, 48), "gfx90a": (32, 32, 104), "gfx942": (32, 32, 304), "gfx950": (32, 32, 256),
}  # fmt: skip
_SCHEDULERS = 4
_REGISTERS_PER_LANE = 512  #: Of one scheduler, on both vendors' GPUs. They are handed out in eights.
_RESERVED_BYTES = 1024  #: Of shared memory, for each block on an NVIDIA GPU.


class Occupancy(NamedTuple):
    blocks: int  #: Resident on one multiprocessor.
    warps: int
    most_warps: int
    limited_by: str  #: "threads", "blocks", "registers" or "shared memory"


def _limits(target: Target) -> tuple[int, int, int]:
    return _LIMITS.get(target.arch) or _LIMITS.get(target.arch.rstrip("a"), (48, 16, 1))


def usual_multiprocessors(target: Target) -> int:
    return _limits(target)[2]


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    most_warps, most_blocks, _ = _limits(target)
    warps = -(-threads // target.warp_size)
    reserved = 0 if target.kind == "hip" else _RESERVED_BYTES
    fitting = {"threads": most_warps // warps, "blocks": most_blocks}
    if registers:
        fitting["registers"] = _REGISTERS_PER_LANE // (-(-registers // 8) * 8) * _SCHEDULERS // warps
    if shared_bytes:
        fitting["shared memory"] = (target.shared_bytes + reserved) // (-(-shared_bytes // 128) * 128 + reserved)
    limit = min(fitting, key=fitting.__getitem__)
    return Occupancy(fitting[limit], fitting[limit] * warps, most_warps, limit)
