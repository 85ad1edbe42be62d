"""How many blocks fit on a multiprocessor, from the vendors' tables, so that it can be told with no GPU."""

from __future__ import annotations

from typing import NamedTuple

from .target import Target


class Occupancy(NamedTuple):
    blocks: int  #: Resident on one multiprocessor.
    warps: int
    most_warps: int
    limited_by: str  #: "threads", "blocks", "registers" or "shared memory"


def occupancy(target: Target, threads: int, registers: int = 0, shared_bytes: int = 0) -> Occupancy:
    warps, reserved = -(-threads // target.warp_size), target.reserved_bytes
    fitting = {"threads": target.resident_warps // warps, "blocks": target.resident_blocks}
    if registers:
        taken = registers + -registers % target.register_unit
        fitting["registers"] = target.registers_per_lane // taken * target.schedulers // warps
    if shared_bytes:
        taken = shared_bytes + -shared_bytes % target.shared_unit + reserved
        fitting["shared memory"] = (target.shared_bytes + reserved) // taken
    limit = min(fitting, key=fitting.__getitem__)
    return Occupancy(fitting[limit], fitting[limit] * warps, target.resident_warps, limit)
