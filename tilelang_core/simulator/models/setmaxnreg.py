"""`setmaxnreg`: warp groups hand each other the registers of their block."""

from __future__ import annotations

import numpy as np

from ... import ir
from ...errors import SimulationError
from ...ir import ops
from ..engine.compiler import Compiler, handles
from ..engine.machine import ThreadBlock
from ..engine.paths import Code, ExecutionPath, Wait
from ..sites import SourceSite
from .warps import WARP_GROUP, require_whole

_REGISTER_FILE = 65536


class _RegisterPool:
    """A block owns only the registers that it was launched with, and an increase waits for them."""

    def __init__(self, block: ThreadBlock) -> None:
        threads = block.threads * (block.cluster.launch.options.min_blocks or 1)
        rounded = -(-threads // 128) * 128  # Each of the four schedulers has a quarter of the file.
        self._registers = np.full(block.threads, min(_REGISTER_FILE // rounded // 8 * 8, 256))
        self._spare = 0
        self._requests: list[tuple[ExecutionPath, int]] = []

    def request(self, path: ExecutionPath, site: SourceSite, count: int) -> None:
        def describe() -> str:
            return f"for {count} registers each, while the block has only {self._spare} to spare in all"

        path.block(Wait(site, describe, rank=lambda: (0, 0)))
        self._requests.append((path, count))
        self._requests.sort(key=lambda request: request[1])
        for waiter, wanted in self._requests[:]:
            needed = int((wanted - self._registers[waiter.lanes.threads]).sum())
            if needed <= self._spare:
                self._spare -= needed
                self._registers[waiter.lanes.threads] = wanted
                self._requests.remove((waiter, wanted))
                waiter.wait = None


@handles(ops.SET_MAX_REGISTERS)
def _set_max_registers(compiler: Compiler, call: ir.Call) -> Code:
    count, site = ir.attrs(call).count, compiler.site("setmaxnreg")

    def step(path: ExecutionPath) -> None:
        if count % 8 or not 24 <= count <= 256:
            raise site.error(SimulationError, f"a thread cannot have {count} registers", "use 24, 32, ... or 256")
        require_whole(path.lanes, WARP_GROUP, site)
        path.lanes.block.state(_RegisterPool).request(path, site, count)

    return [step]
