"""The state of a run, of a cluster of blocks and of one block."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from ...errors import DataRace, Deadlock
from ...hardware.target import Target
from ...ir import ops
from ..memory.buffers import Storage
from ..memory.clocks import Clocks, Groups, Message
from ..memory.races import History
from ..memory.records import Actor, Logs
from ..memory.tensors import Tensors
from ..memory.traffic import Traffic
from ..models.barriers import BlockBarriers, ClusterBarrier, MBarrier
from .lanes import Lanes
from .sites import Site, Sites, name_threads
from .strands import Strand

if TYPE_CHECKING:
    from .launch import Launch

_WORK_PER_REPORT = 2_000
_STEPS_PER_CHECK = 3
_ELEMENTS_PER_STEP = 600


@dataclass(eq=False)
class Run:
    """One call of a program."""

    target: Target
    tensors: Tensors
    blocks: Any
    step_limit: int
    progress: Callable[[int, int], None] | None
    deadline: float | None
    check_races: bool
    work_limit: int | None = None
    sites: Sites = field(default_factory=Sites)
    launches: list[Any] = field(default_factory=list)
    #: The cells that atomics of this launch updated, which are not final if blocks are left out.
    accumulating: list[tuple[Storage, Any]] = field(default_factory=list)
    #: The storages that launches have written, and those that they wrote only in part, which no later one can read.
    stored: set[Storage] = field(default_factory=set)
    incomplete: set[Storage] = field(default_factory=set)
    #: Counts the changes to shared and global memory, so that a loop which polls can sleep until there is one.
    changes: int = 0
    steps: int = 0
    work: int = 0
    #: Whether the work limit has kept a block from starting or ending, and the first loop that it stopped.
    is_cut: bool = False
    stopped_at: Site | None = None

    def __post_init__(self) -> None:
        self.warp_size = self.target.warp_size if self.target.warp_size > 1 else 32
        self.traffic = Traffic(self.warp_size)


class Cluster:
    """Blocks that run together and share clocks. Without clusters, that is one block."""

    def __init__(self, launch: Launch, number: int) -> None:
        self.launch = launch
        self.number = number
        coordinates = launch.blocks_of(number)
        threads, survey = launch.threads * len(coordinates), launch.survey
        copies = bool(survey.used & {ops.CP_ASYNC, ops.CP_ASYNC_WAIT, ops.CP_ASYNC_ARRIVE})
        proxied = ["shared", "global"][: 1 + bool(launch.proxied)] if survey.is_proxied else []
        self.clocks = Clocks(number + 1, threads, copies, proxied)
        self.logs: dict[History, Logs] = defaultdict(dict)
        self.groups: dict[str, Groups] = defaultdict(lambda: Groups(threads))
        self.blocks = [Block(self, rank, each) for rank, each in enumerate(coordinates)]
        self.barrier = ClusterBarrier(self)
        self.strands: list[Strand] = []
        self.steps = 0
        #: The further steps that operations on whole tiles are worth, for judging what a launch costs.
        self.extra_cost = 0
        self.checks = 0  #: The accesses that were checked for races.
        self._next_report = _WORK_PER_REPORT

    @property
    def cost(self) -> int:
        return self.steps + self.extra_cost

    @property
    def work(self) -> int:
        """The cost in steps that take about equal time, whatever the statements are."""
        return self.steps + self.extra_cost + _STEPS_PER_CHECK * self.checks

    def charge(self, elements: int) -> None:
        """An operation moves or computes this many elements."""
        self.extra_cost += elements // _ELEMENTS_PER_STEP

    def count_steps(self, steps: int, site: Site, lanes: Lanes) -> None:
        self.steps += steps
        limit = self.launch.run.step_limit
        if self.steps > limit * len(self.blocks):
            who = lanes.block.name_threads(lanes.threads)
            message = f"this loop is still running in {who} at the step limit of {limit:,} statements a block"
            error = site.error(Deadlock, message, "if the loop does end, pass a larger step_limit")
            error.is_certain = False
            raise error
        if (work := self.work) > self._next_report:
            self._next_report = work + _WORK_PER_REPORT
            self.launch.report(site)

    def synchronize(self, agents: Any) -> None:
        """A barrier among these threads."""
        if not self.launch.run.check_races:
            return
        self.clocks.join(agents)
        if len(agents) == self.clocks.threads:
            for history, logs in self.logs.items():
                history.pass_barrier(logs, self.clocks)

    def release_memory(self) -> None:
        """Blocks and their cluster refer to each other, and must not have to wait for the garbage collector."""
        for part in (*self.blocks, self.clocks, self.barrier):
            part.__dict__.clear()
        number, self.__dict__ = self.number, {}
        self.number, self.strands = number, []

    def name_agent(self, agent: int, cluster: int | None = None) -> str:
        """Who an agent is; of another cluster, if its clocks' number is given."""
        launch, clocks = self.launch, self.clocks
        coordinates = launch.blocks_of(self.number if cluster is None else cluster - 1)
        if agent < clocks.generic:
            rank, thread = divmod(agent % clocks.threads, launch.threads)
            vague = " (or another of its group)" if launch.survey.has_tiles else ""
            return f"thread {thread}{vague} of {launch.name_block(coordinates[rank])}"
        if cluster is not None:
            return launch.name_block(coordinates[0]) + "'s cluster" * (len(coordinates) > 1)
        kind, owner = clocks.channel_key(agent)
        if kind == "wgmma":
            rank, first = divmod(owner, launch.threads)
            return self.blocks[rank].name_threads(np.arange(first, first + 128))
        return self.name_agent(owner.issuer if isinstance(owner, MBarrier) else owner)


class Block:
    def __init__(self, cluster: Cluster, rank: int, coordinates: tuple[int, int, int]) -> None:
        launch = cluster.launch
        self.cluster, self.run, self.rank, self.coordinates = cluster, launch.run, rank, coordinates
        self.threads = launch.threads
        self.first = rank * self.threads
        self.alive = np.ones(self.threads, bool)
        self.arena = Storage.undefined("shared", launch.survey.arena_bytes, launch.survey.cell_bits)
        if self.run.check_races:
            self.arena.history = History(self.arena.cells, "shared")
        #: The block's buffers, by slot.
        self.buffers: dict[Any, Any] = {}
        self.barriers = BlockBarriers(self)
        #: For each buffer, its last `checked` offset with the indices and shape behind it.
        self.checked: dict[str, tuple[Any, Any, Any]] = {}
        #: What must be seen to end before the block does: for each agent the time, site and nature of its last access.
        self.outstanding: dict[int, tuple[int, Site, str]] = {}
        #: When each thread last ran a `wgmma_fence`, and a fence that publishes the barriers it initialised.
        self.wgmma_fences = np.zeros(self.threads, np.int32)
        self.init_fences = np.zeros(self.threads, np.int32)
        #: For each thread, what its last device fence released, and what its relaxed atomics have seen since.
        self.fenced: dict[int, Message] = {}
        self.unacquired: list[tuple[Any, Message]] = []

    @property
    def name(self) -> str:
        return self.cluster.launch.name_block(self.coordinates)

    def name_threads(self, threads: Any) -> str:
        return f"{name_threads(threads)} of {self.name}" if self.cluster.launch.code else "the host code"

    def name_thread(self, thread: Any) -> str:
        return self.name_threads([thread])

    def name_lane(self, lanes: Lanes, lane: int) -> str:
        """The thread of a lane, unless the work is not yet divided among threads."""
        undivided = lanes.iterations and self.cluster.launch.survey.has_tiles
        return self.name if undivided else self.name_thread(lanes.threads[lane])

    def copier(self, lanes: Lanes) -> Actor | None:
        """Who answers for the `cp.async` copies of these lanes."""
        clocks = self.cluster.clocks
        return Actor(lanes.agents, lanes.agents + clocks.threads, lasting=True) if clocks.copies else None

    def retire(self, lanes: Lanes) -> None:
        """These threads end."""
        self.alive[lanes.threads] = False
        self.barriers.review()
        self.cluster.barrier.review()
        if self.outstanding and self.run.check_races and not self.alive.any():
            self._check_nothing_outstanding()

    def _check_nothing_outstanding(self) -> None:
        known = self.cluster.clocks.known[self.first : self.first + self.threads]
        for agent, (time, site, fix) in self.outstanding.items():
            if known[:, agent].max() < time:
                access = f"the {site.action} by {self.cluster.name_agent(agent)}"
                message = f"{self.name} may end, and lose its shared memory, while {access} still uses {site.buffer}"
                raise site.error(DataRace, message, fix)
