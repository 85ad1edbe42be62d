"""How many blocks fit on a multiprocessor, from the vendors' tables, so that it can be told with no GPU."""

from __future__ import annotations

from typing import NamedTuple

from .target import REGISTERS_PER_LANE, SCHEDULERS, Target


class Occupancy(NamedTuple):
    blocks: int  #: Resident on one multiprocessor.
    warps: int
    most_warps: int
    limited_by: str  #: "threads", "blocks", "registers" or "shared memory"


def usual_multiprocessors(target: Target) -> int:
    return target.capacity.multiprocessors


def occupancy(target: Target, threads: int, registers: int, shared_bytes: int) -> Occupancy:
    most_warps, most_blocks, _ = target.capacity
    warps = -(-threads // target.warp_size)
    reserved = target.reserved_bytes
    fitting = {"threads": most_warps // warps, "blocks": most_blocks}
    if registers:
        fitting["registers"] = REGISTERS_PER_LANE // (-(-registers // 8) * 8) * SCHEDULERS // warps
    if shared_bytes:
        fitting["shared memory"] = (target.shared_bytes + reserved) // (-(-shared_bytes // 128) * 128 + reserved)
    limit = min(fitting, key=fitting.__getitem__)
    return Occupancy(fitting[limit], fitting[limit] * warps, most_warps, limit)
