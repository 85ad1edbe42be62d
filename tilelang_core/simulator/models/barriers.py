"""The barriers of the hardware, after the PTX ISA: block and named barriers, mbarriers and the cluster's barrier."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DataRace, SimulationError, UninitializedRead
from ..engine.lanes import Lanes
from ..engine.sites import Site, name_threads
from ..engine.strands import Strand, Wait
from ..memory.clocks import combine

if TYPE_CHECKING:
    from ..engine.machine import Block, Cluster

_REGISTER_FILE = 65536
_MBARRIER_LIMIT = 2**20 - 1


@dataclass
class _Meeting:
    """A barrier that a known set of threads must reach, unless they have ended."""

    members: Any
    arrived: Any
    waiting: list[Strand] = field(default_factory=list)


@dataclass
class _Named:
    """A barrier that counts whole warps, whichever they are."""

    count: int
    site: Site
    arrived: Any
    vector: Any = None
    waiting: list[Strand] = field(default_factory=list)


class BlockBarriers:
    """The barriers of one block that live outside its memory, and its pool of registers."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._meetings: dict[Any, _Meeting] = {}
        self._named: dict[int, _Named] = {}
        self._registers: Any = None
        self._spare = 0
        self._requests: list[tuple[Strand, int]] = []

    def meet(self, strand: Strand, site: Site, key: Any, members: Any) -> None:
        """Wait until all the `members` that are alive have come with the same key."""
        block, lanes = self._block, strand.lanes
        if lanes.count == len(members):
            block.cluster.synchronize(lanes.agents)
            return
        meeting = self._meetings.setdefault(key, _Meeting(members, np.zeros(block.threads, bool)))
        meeting.arrived[lanes.threads] = True
        meeting.waiting.append(strand)
        strand.block(Wait(site, lambda: f"at {site.action}, which {name_threads(self._absent(meeting))} never reach"))
        self.review()

    def arrive(self, strand: Strand, site: Site, number: int, count: int, wait: bool) -> None:
        """bar.sync or bar.arrive, for at most one barrier's worth of threads."""
        block, lanes = self._block, strand.lanes
        if not 0 <= number < 16 or count % block.run.warp_size or count <= 0:
            message = f"named barrier {number} is used with {count} threads"
            raise site.error(SimulationError, message, "use a number below 16, and a whole number of warps")
        if wait and lanes.count == count and number not in self._named:
            block.cluster.synchronize(lanes.agents)
            return
        barrier = self._named.setdefault(number, _Named(count, site, np.zeros(block.threads, np.int32)))
        if barrier.count != count:
            message = f"named barrier {number} is used for {count} threads here and {barrier.count} at the same time"
            raise site.error(SimulationError, f"{message} at {barrier.site.seen_from(site)}", others=[barrier.site])
        barrier.arrived[lanes.threads] += 1
        barrier.vector = combine(barrier.vector, block.cluster.clocks.release(lanes.agents))
        if wait:
            barrier.waiting.append(strand)
            strand.block(Wait(site, lambda: self._describe(number, barrier), rank=lambda: (1, 0)))
        self.review()

    def room(self, number: int, count: int) -> int:
        """How many more threads the current use of a named barrier takes."""
        return count - self._present(self._named[number]) if number in self._named else count

    def review(self) -> None:
        """Release the threads of each barrier that is complete."""
        cluster = self._block.cluster
        for key, meeting in list(self._meetings.items()):
            if not len(self._absent(meeting)):
                del self._meetings[key]
                cluster.synchronize(meeting.members + self._block.first)
                for strand in meeting.waiting:
                    strand.wait = None
        for number, barrier in list(self._named.items()):
            if self._present(barrier) >= barrier.count:
                del self._named[number]
                for strand in barrier.waiting:
                    cluster.clocks.acquire(strand.lanes.agents, barrier.vector)
                    strand.wait = None

    def set_registers(self, strand: Strand, site: Site, count: int, min_blocks: int) -> None:
        """setmaxnreg. A block owns only the registers that it was launched with, and an increase waits for them."""
        threads = self._block.threads
        if self._registers is None:
            rounded = -(-threads * min_blocks // 128) * 128  # Each of the four schedulers has a quarter of the file.
            self._registers = np.full(threads, min(_REGISTER_FILE // rounded // 8 * 8, 256))

        def describe() -> str:
            return f"for {count} registers each, while the block has only {self._spare} to spare in all"

        strand.block(Wait(site, describe, rank=lambda: (0, 0)))
        self._requests.append((strand, count))
        self._requests.sort(key=lambda request: request[1])
        for waiter, wanted in self._requests[:]:
            needed = int((wanted - self._registers[waiter.lanes.threads]).sum())
            if needed <= self._spare:
                self._spare -= needed
                self._registers[waiter.lanes.threads] = wanted
                self._requests.remove((waiter, wanted))
                waiter.wait = None

    def _absent(self, meeting: _Meeting) -> Any:
        return meeting.members[self._block.alive[meeting.members] & ~meeting.arrived[meeting.members]]

    def _present(self, barrier: _Named) -> int:
        """A warp counts in full once all its living lanes have arrived."""
        block, size = self._block, self._block.run.warp_size
        starts = np.arange(0, block.threads, size)
        most = np.maximum.reduceat(barrier.arrived, starts)
        least = np.minimum.reduceat(np.where(block.alive, barrier.arrived, most.max()), starts)
        return int(np.minimum(least, most).sum()) * size

    def _describe(self, number: int, barrier: _Named) -> str:
        arrived = name_threads(barrier.arrived.nonzero()[0])
        missing = barrier.count - self._present(barrier)
        return f"on named barrier {number}: {missing} of its {barrier.count} arrivals are missing ({arrived} arrived)"


class MBarrier:
    """A phase completes when no arrivals are pending and as many bytes have landed as were expected."""

    def __init__(self, name: str, block: Block) -> None:
        self.name, self.block = name, block
        self.clocks = block.cluster.clocks
        self.count = 0
        #: The thread that started the last load that completes here.
        self.issuer = 0
        self._origin: tuple[int, int, Site] | None = None
        self._waiting: list[Strand] = []

    def initialize(self, count: int, site: Site, agent: int | None = None) -> None:
        if not 1 <= count <= _MBARRIER_LIMIT:
            raise site.error(SimulationError, f"{self.name} is set to expect {count} arrivals, outside 1 to 2**20 - 1")
        self.count = self._pending = count
        self.phase = self._expected = self._landed = 0
        self._origin = None if agent is None else (agent, self.clocks.tick(), site)
        self._arrivals: list[tuple[Any, Site]] = []
        self._gathered: Any = None
        self._released: Any = None
        #: For this phase and the two before, the last arrival and the last load, each as an agent and a time.
        self._witnesses: list[dict[str, tuple[int, int]]] = [{}, {}, {}]

    def check_ready(self, lanes: Lanes, site: Site, remote: bool = False) -> None:
        """A barrier must be initialised first, and fenced as well before TMA or another block uses it."""
        if not self.count:
            message = f"{self.name} of {self.block.name} is used by {lanes.block.name_threads(lanes.threads)} before it"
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

    def arrive(self, agents: Any, site: Site, copies: bool = False) -> None:
        """One arrival for each thread, which releases all it has done, or with `copies` only its cp.async copies."""
        clocks = self.clocks
        while len(agents):
            if not self._pending:
                message = f"{self.name} gets more than its {self.count} arrivals in phase {self.phase}"
                fix = "give the barrier a count that matches the threads which arrive"
                raise site.error(SimulationError, message, fix, [each for _, each in self._arrivals])
            batch, agents = agents[: self._pending], agents[self._pending :]
            columns, time = batch + clocks.threads if copies else batch, clocks.tick()
            self._gather(columns, time, None if copies else clocks.release(np.unique(batch)), "arrival")
            self._arrivals.append((batch, site))
            self._pending -= len(batch)
            self._complete_if_due()

    def expect(self, size: int, site: Site) -> None:
        self._expected += size
        if self._expected - self._landed > _MBARRIER_LIMIT:
            raise site.error(SimulationError, f"{self.name} expects {self._expected} bytes, more than 2**20 - 1")
        self._complete_if_due()

    def channel(self, issuer: int) -> int:
        """The agent of the loads that complete on this barrier."""
        self.issuer = issuer
        return self.clocks.channel(("load", self))

    def land(self, size: int) -> None:
        """The bytes of the load that was just made arrive."""
        self._gather(np.array([self.channel(self.issuer)]), self.clocks.now, None, "load")
        self._landed += size
        self._complete_if_due()

    def wait(self, strand: Strand, site: Site, parity: int) -> None:
        if self.phase & 1 != parity & 1:
            self._pass(strand.lanes.agents)
        else:
            self._waiting.append(strand)
            agents = strand.lanes.agents
            strand.block(Wait(site, lambda: self._describe(agents), rank=lambda: self._rank(agents)))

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
        for strand in self._waiting:
            self._pass(strand.lanes.agents)
            strand.wait = None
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


class ClusterBarrier:
    """barrier.cluster: every living thread of the cluster arrives once in each phase, and waits later."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._arrivals = np.zeros(cluster.clocks.threads, np.int32)
        self._phase = 0
        self._gathered: Any = None
        self._released: Any = None
        self._waiting: list[Strand] = []

    def arrive(self, lanes: Lanes, site: Site) -> None:
        if np.any(self._arrivals[lanes.agents] > self._phase):
            message = f"{lanes.block.name_threads(lanes.threads)} arrive twice at the cluster's barrier without waiting"
            raise site.error(SimulationError, message)
        self._arrivals[lanes.agents] += 1
        self._gathered = combine(self._gathered, self._cluster.clocks.release(lanes.agents))
        self.review()

    def wait(self, strand: Strand, site: Site) -> None:
        if self._released is not None and self._arrivals[strand.lanes.agents].max() <= self._phase:
            self._cluster.clocks.acquire(strand.lanes.agents, self._released)
        else:
            self._waiting.append(strand)
            strand.block(Wait(site, self._describe))

    def review(self) -> None:
        if self._gathered is None or self._absent():
            return
        self._phase += 1
        self._released, self._gathered = self._gathered, None
        for strand in self._waiting:
            self._cluster.clocks.acquire(strand.lanes.agents, self._released)
            strand.wait = None
        self._waiting = []

    def _absent(self) -> list[tuple[Block, Any]]:
        late = (self._arrivals <= self._phase).reshape(len(self._cluster.blocks), -1)
        absent = [(block, (block.alive & late[block.rank]).nonzero()[0]) for block in self._cluster.blocks]
        return [(block, threads) for block, threads in absent if len(threads)]

    def _describe(self) -> str:
        absent = " and ".join(block.name_threads(threads) for block, threads in self._absent())
        return f"at the cluster's barrier, which {absent} never reach"
