"""mbarriers, after the PTX ISA: barriers in shared memory that count arrivals and bytes, phase after phase."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from ... import ir
from ...errors import DataRace, OutOfBounds, SimulationError, UninitializedRead
from ...ir import ops
from ..engine.compiler import Compiler, handles
from ..engine.declarations import allocates
from ..engine.lanes import Action, Lanes, uniform
from ..engine.machine import ThreadBlock
from ..engine.paths import Code, ExecutionPath, Wait
from ..memory.clocks import combine
from ..sites import SourceSite, indexed, name_threads

_MBARRIER_LIMIT = 2**20 - 1


class MBarrier:
    """A phase completes when no arrivals are pending and as many bytes have landed as were expected."""

    def __init__(self, name: str, block: ThreadBlock) -> None:
        self.name, self.block = name, block
        self.clocks = block.cluster.clocks
        self.count = 0
        #: The thread that started the last load that completes here.
        self.issuer = 0
        self._origin: tuple[int, int, SourceSite] | None = None
        self._waiting: list[ExecutionPath] = []

    def initialize(self, count: int, site: SourceSite, agent: int | None = None) -> None:
        if not 1 <= count <= _MBARRIER_LIMIT:
            raise site.error(SimulationError, f"{self.name} is set to expect {count} arrivals, outside 1 to 2**20 - 1")
        self.count = self._pending = count
        self.phase = self._expected = self._landed = 0
        self._origin = None if agent is None else (agent, self.clocks.tick(), site)
        self._arrivals: list[tuple[Any, SourceSite]] = []
        self._gathered: Any = None
        self._released: Any = None
        #: For this phase and the two before, the last arrival and the last load, each as an agent and a time.
        self._witnesses: list[dict[str, tuple[int, int]]] = [{}, {}, {}]

    def check_ready(self, lanes: Lanes, site: SourceSite, remote: bool = False) -> None:
        """A barrier must be initialised first, and fenced as well before TMA or another block uses it."""
        if not self.count:
            message = f"{self.name} of {self.block.name} is used by {lanes.names} before it"
            raise site.error(UninitializedRead, f"{message} is initialised", "put a barrier after the initialisation")
        if self._origin is None or not self.block.run.check_races:
            return
        agent, time, origin = self._origin
        unordered = self.clocks.known[lanes.agents, agent] < time
        if np.count_nonzero(unordered):
            problem, fix = "nothing orders", "put a barrier after the initialisation"
        elif remote and self.block.init_fences[agent - self.block.first] < time:
            problem, fix = "no fence lies between", "fence the initialisation before the barrier that follows it"
        else:
            return
        use = f"the {site.action} by {lanes.block.name_thread(lanes.threads[unordered.argmax()])} at line {site.lineno}"
        start = f"its initialisation by {self.block.cluster.name_agent(agent)} at {origin.seen_from(site)}"
        raise site.error(DataRace, f"data race on {self.name}: {problem} {use} and {start}", fix, [origin])

    def arrive(self, agents: Any, site: SourceSite, copies: bool = False, finished: int | None = None) -> None:
        """One arrival for each thread, which releases all it has done, or with `copies` only its cp.async copies.

        It may wait until the work of a channel has `finished`, and release that too.
        """
        clocks = self.clocks
        while len(agents):
            if not self._pending:
                message = f"{self.name} gets more than its {self.count} arrivals in phase {self.phase}"
                fix = "give the barrier a count that matches the threads which arrive"
                raise site.error(SimulationError, message, fix, [each for _, each in self._arrivals])
            batch, agents = agents[: self._pending], agents[self._pending :]
            columns, time = batch + clocks.threads if copies else batch, clocks.tick()
            released = None if copies else clocks.release(np.unique(batch))
            if released is not None and finished is not None:
                released[finished] = time
            self._gather(columns, time, released, "arrival")
            self._arrivals.append((batch, site))
            self._pending -= len(batch)
            self._complete_if_due()

    def await_copies(self, agents: Any) -> None:
        """The phase also waits for these threads' cp.async copies, but needs as many arrivals as before."""
        self._gather(agents + self.clocks.threads, self.clocks.tick(), None, "arrival")

    def expect(self, size: int, site: SourceSite) -> None:
        self._expected += size
        if self._expected - self._landed > _MBARRIER_LIMIT:
            raise site.error(SimulationError, f"{self.name} expects {self._expected} bytes, more than 2**20 - 1")
        self._complete_if_due()

    def channel(self, issuer: int) -> int:
        """The agent of the loads that complete on this barrier."""
        self.issuer = issuer
        return self.block.cluster.channel(("load", self), issuer)

    def land(self, size: int) -> None:
        """The bytes of the load that was just made arrive."""
        self._gather(np.array([self.channel(self.issuer)]), self.clocks.now, None, "load")
        self._landed += size
        self._complete_if_due()

    def wait(self, path: ExecutionPath, site: SourceSite, parity: int) -> None:
        if self.phase & 1 != parity & 1:
            self._pass(path.lanes.agents)
        else:
            self._waiting.append(path)
            agents = path.lanes.agents
            path.block(Wait(site, lambda: self._describe(agents), rank=lambda: self._rank(agents)))

    def _missed_a_phase(self, agents: Any) -> bool:
        """Whether these threads have not seen the last phase finish, as when they wait on the wrong parity."""
        return any(self.clocks.known[agents, column].max() < time for column, time in self._witnesses[1].values())

    def _rank(self, agents: Any) -> tuple[int, int]:
        return 0 if self._missed_a_phase(agents) else 1 if self._witnesses[0] else 2, self.phase

    def _gather(self, columns: Any, time: int, vector: Any, witness: str) -> None:
        if vector is None:
            vector = np.zeros(self.clocks.known.shape[1], np.int32)
            vector[columns] = time
        self._gathered = combine(self._gathered, vector)
        self._witnesses[0][witness] = int(columns[-1]), time

    def _complete_if_due(self) -> None:
        if self._pending or self._expected != self._landed:
            return
        self.phase += 1
        self._pending, self._expected, self._landed, self._arrivals = self.count, 0, 0, []
        self._released, self._gathered = self._gathered, None
        self._witnesses = [{}, *self._witnesses[:2]]
        for path in self._waiting:
            self._pass(path.lanes.agents)
            path.wait = None
        self._waiting = []

    def _pass(self, agents: Any) -> None:
        """A parity names every other phase. A thread that cannot tell that the phase before the last is over could have
        passed before that one ended, on another schedule, and so it learns nothing."""
        for column, time in self._witnesses[2].values():
            agents = agents[self.clocks.known[agents, column] >= time]
        if self._released is not None and len(agents):
            self.clocks.acquire(agents, self._released)

    def _describe(self, agents: Any) -> str:
        missing = []
        if self._pending:
            missing.append(f"{self._pending} of {self.count} arrivals {'is' if self._pending == 1 else 'are'} missing")
        if self._expected > self._landed:
            missing.append(f"{self._expected - self._landed} of {self._expected} expected bytes are missing")
        elif self._expected < self._landed:
            missing.append(f"{self._landed} bytes landed where {self._expected} were expected")
        if self._arrivals:
            arrived = np.concatenate([agents for agents, _ in self._arrivals]) % self.block.threads
            missing.append(f"{name_threads(arrived)} arrived at line {self._arrivals[-1][1].lineno}")
        if self._missed_a_phase(agents):
            missing.append(f"phase {self.phase - 1} finished unseen, so the parity may be wrong")
        return f"on {self.name} for phase {self.phase} (parity {self.phase & 1}): {'; '.join(missing)}"


@allocates("barrier")
def _allocate(compiler: Compiler, stmt: ir.AllocBuffer) -> None:
    """A block's barriers are made on first use, which may be by another block of its cluster."""
    buffer, counts = stmt.buffer, ir.attrs(stmt).counts
    names = [indexed(buffer.name, index) for index in np.ndindex(*ir.static_shape(buffer))]
    site = compiler.site("initialisation", buffer.name)

    def make(block: ThreadBlock) -> list[MBarrier]:
        barriers = [MBarrier(name, block) for name in names]
        if counts is not None:
            for barrier, count in zip(barriers, np.broadcast_to(counts, len(names)), strict=True):
                barrier.initialize(int(count), site)
        return barriers

    compiler.barriers[buffer] = make


class BarrierOperand:
    """One element of a barrier buffer, which may differ from lane to lane."""

    def __init__(self, compiler: Compiler, node: Any, action: str) -> None:
        starts = ir.starts(node) if type(node) is ir.Region else node.indices
        self._barriers, self._shape = compiler.barriers[node.source], ir.static_shape(node.source)
        self._indices = [compiler.defined(start, "chooses a barrier") for start in starts]
        self.site = compiler.site(action, node.source.name)

    def position(self, lanes: Lanes) -> Any:
        indices = [uniform(index(lanes)) for index in self._indices]
        lanes.require_inside(self.site, indices, self._shape, "keep the index inside the buffer")
        flat: Any = np.intp(0)
        for index, size in zip(indices, self._shape, strict=True):
            flat = flat * size + index
        return flat

    def get(self, lanes: Lanes, position: int, block: ThreadBlock | None = None) -> MBarrier:
        """The barrier at a position, in the lanes' own block or another of the cluster."""
        return (block or lanes.block).state(self._barriers)[position]

    def each(self, lanes: Lanes) -> Iterator[tuple[MBarrier, Lanes]]:
        for position, some in lanes.split(self.position(lanes)):
            yield self.get(some, int(position)), some


def peer(lanes: Lanes, rank: int, site: SourceSite) -> ThreadBlock:
    """A block of the cluster that is about to be accessed."""
    blocks = lanes.block.cluster.blocks
    if not 0 <= rank < len(blocks):
        raise site.error(OutOfBounds, f"the {site.action} is for block {rank} of a cluster of {len(blocks)}")
    if lanes.block.run.check_races and not blocks[rank].alive.any():
        message = f"the {site.action} by {lanes.names} reaches {blocks[rank].name} after it"
        raise site.error(SimulationError, f"{message} has ended", "call T.cluster_sync() before a block ends")
    return blocks[rank]


@handles(ops.MBARRIER_INIT)
def _mbarrier_init(compiler: Compiler, call: ir.Call) -> Action:
    operand, count = BarrierOperand(compiler, call.args[0], "initialisation"), compiler.integer(call.args[1])

    def initialize(lanes: Lanes) -> None:
        for barrier, some in operand.each(lanes):
            barrier.initialize(count(some), operand.site, int(some.agents[0]))

    return initialize


@handles(ops.MBARRIER_ARRIVE)
def _mbarrier_arrive(compiler: Compiler, call: ir.Call) -> Action:
    operand = BarrierOperand(compiler, call.args[0], "arrival")
    rank = compiler.defined(call.args[1], "chooses a block") if len(call.args) > 1 else None
    site = operand.site

    def arrive(lanes: Lanes, block: ThreadBlock) -> None:
        for position, some in lanes.split(operand.position(lanes)):
            barrier = operand.get(some, int(position), block)
            barrier.check_ready(some, site, remote=block is not lanes.block)
            barrier.arrive(some.agents, site)
            if block is not lanes.block:
                pending = block.cluster.clocks.now, site, "call T.cluster_sync() before a block ends"
                block.outstanding.update(dict.fromkeys(some.agents.tolist(), pending))

    def arrive_at(lanes: Lanes) -> None:
        assert rank is not None
        for each, some in lanes.split(rank(lanes)):
            arrive(some, peer(some, int(each), site))

    return arrive_at if rank else lambda lanes: arrive(lanes, lanes.block)


@handles(ops.MBARRIER_EXPECT)
def _mbarrier_expect(compiler: Compiler, call: ir.Call) -> Action:
    arrives = ir.attrs(call).arrive
    operand = BarrierOperand(compiler, call.args[0], "arrival" if arrives else "expectation")
    size = compiler.defined(call.args[1], "is used as a count of bytes")

    def expect(lanes: Lanes) -> None:
        for barrier, some in operand.each(lanes):
            barrier.check_ready(some, operand.site)
            barrier.expect(int(some.spread(size(some)).sum()), operand.site)
            if arrives:
                barrier.arrive(some.agents, operand.site)

    return expect


@handles(ops.MBARRIER_WAIT)
def _mbarrier_wait(compiler: Compiler, call: ir.Call) -> Code:
    operand, parity = BarrierOperand(compiler, call.args[0], "wait"), compiler.defined(call.args[1], "is a parity")

    def step(path: ExecutionPath) -> None:
        for choice, part in path.split(operand.position(path.lanes) * 2 + uniform(parity(path.lanes) & 1)):
            barrier = operand.get(part.lanes, choice >> 1)
            barrier.check_ready(part.lanes, operand.site)
            barrier.wait(part, operand.site, choice & 1)

    return [step]
