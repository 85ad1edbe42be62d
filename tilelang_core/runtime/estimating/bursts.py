"""Turns what a segment costs into the clocks that it takes of each unit of a multiprocessor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .cards import Card
from .replay import ATOMICS, CACHE, ISSUE, MEMORY, PORT, SHARED, SPECIAL, TENSOR, Burst
from .steps import Backlog, Cost, Segment, Vector


@dataclass(frozen=True)
class Rates:
    """`crowd` is the work of the whole device over that of the multiprocessor that is played."""

    card: Card
    crowd: float = 1
    is_prefetched: bool = False  #: No loop waits for its loads.

    def bursts(self, segment: Segment, costs: Vector, warps: Vector) -> list[Burst]:
        """`costs` has a row for each part, and `warps` says for each how many of the role's run it."""
        constants, parts = self.card.constants, segment.parts
        total, own = (warps @ costs).tolist(), (np.minimum(warps, 1) @ costs).tolist()
        found: list[Burst] = []

        def add(column: Cost, units: dict[int, float], **fields: Any) -> None:
            if total[column]:
                origin = parts[int((costs[:, column] * warps).argmax())].origin
                needed = [each for each in units.items() if each[1]]
                found.append(Burst(segment, 0 if found else weigh(total), needed, origin=origin, **fields))

        read = total[Cost.LOADED] + total[Cost.COPIED]
        missed = total[Cost.FETCHED] / read if read else 0
        latency = constants.cache_latency + min(1, missed) * constants.memory_latency
        latency *= not (self.is_prefetched and parts[0].is_repeated)
        loading = self._path(total[Cost.LOADED], constants.port, missed)
        padded = total[Cost.COPIED] + total[Cost.NARROW] * constants.narrow
        copying = self._path(padded, constants.port, missed * total[Cost.COPIED] / (padded or 1))
        copying[PORT] += total[Cost.FILLED] / constants.fill
        storing = self._path(total[Cost.STORED], constants.store_port, total[Cost.EVICTED] / (total[Cost.STORED] or 1))
        storing[ATOMICS] = total[Cost.UPDATES] * constants.update * self.crowd
        multiplying = {TENSOR: total[Cost.BACKGROUND] / self.card.target.gemm_rate * constants.background}
        multiplying[ISSUE] = multiplying[TENSOR] * constants.background_issue
        reader = multiplying if total[Cost.BACKGROUND] else copying if total[Cost.COPIED] else storing
        reader[SHARED] = total[Cost.OPERANDS] * constants.operand_pass

        ahead = Backlog.REGISTERS if segment.loads_ahead else None
        add(Cost.LOADED, loading, latency=latency * min(1, own[Cost.LOADS]), loads=own[Cost.LOADS], queue=ahead)
        add(Cost.ISSUED, self._working(total), alone=self._alone(own), latency=own[Cost.CHAINED] * constants.chained)
        add(Cost.COPIED, copying, latency=latency, queue=Backlog.LOADS)
        add(Cost.BACKGROUND, multiplying, latency=constants.background_latency, queue=Backlog.GEMMS)
        add(Cost.STORED, storing, latency=constants.store_latency, queue=Backlog.STORES)
        return found

    @property
    def _slots(self) -> float:
        """The clocks for which an instruction holds its scheduler's arithmetic units."""
        target = self.card.target
        return max(1, 2 * target.warp_group / target.float_rate)

    def _working(self, total: Sequence[float]) -> dict[int, float]:
        constants, target = self.card.constants, self.card.target
        issued = total[Cost.ISSUED] * constants.issue + total[Cost.SLOW] * constants.slow
        issued += total[Cost.SPECIAL] * constants.special_issue
        return {
            ISSUE: issued * self._slots / target.schedulers,
            SPECIAL: total[Cost.SPECIAL] * constants.special * target.warp_size / 32 / target.schedulers,
            SHARED: total[Cost.PASSES] * constants.bank_pass,
            TENSOR: total[Cost.PRODUCTS] / self.card.warp_gemm_rate,
        }

    def _alone(self, own: Sequence[float]) -> float:
        constants, target = self.card.constants, self.card.target
        issued = own[Cost.ISSUED] * max(constants.issue_alone, self._slots)
        return own[Cost.BOXES] * constants.box + max(
            issued + own[Cost.SLOW] * constants.slow + own[Cost.SPECIAL] * constants.special_alone,
            own[Cost.SPECIAL] * constants.special * target.warp_size / 32,
            own[Cost.PRODUCTS] / self.card.warp_gemm_rate * target.schedulers * constants.product_alone,
        )

    def _path(self, moved: float, port: float, missed: float) -> dict[int, float]:
        card = self.card
        memory = card.figures.bytes_per_second / card.figures.clock_hz * card.constants.memory
        cache = max(card.constants.cache * card.multiprocessors, 1.2 * memory)
        everyone = moved * self.crowd
        return {PORT: moved / port, CACHE: everyone / cache, MEMORY: everyone * missed / memory}


def weigh(cost: Sequence[float] | Vector) -> float:
    """Roughly its clocks, if no two units worked at once."""
    moved = cost[Cost.LOADED] + cost[Cost.COPIED] + cost[Cost.STORED]
    products = cost[Cost.PRODUCTS] + cost[Cost.BACKGROUND]
    return float(cost[Cost.ISSUED] / 4 + 2 * cost[Cost.SPECIAL] + cost[Cost.PASSES] + products / 4096 + moved / 64)
