"""The state of a run, a launch, a cluster of blocks and one block."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ... import ir
from ...errors import DataRace
from ...hardware.target import Target
from ..memory.clocks import Clocks, Groups, Message
from ..memory.races import AccessHistory
from ..memory.records import Logs
from ..memory.storage import CellStorage
from ..memory.tensors import Tensors
from ..memory.traffic import Traffic
from ..sites import SourceSite, SourceSites, name_threads
from .survey import KernelSurvey

S = TypeVar("S")
WORK_PER_REPORT = 2_000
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
    watcher: Any = None  #: A `Watcher`, which then chooses the blocks.
    sites: SourceSites = field(default_factory=SourceSites)
    launches: list[Any] = field(default_factory=list)
    #: The cells that atomics of this launch updated, which are not final if blocks are left out.
    accumulating: list[tuple[CellStorage, Any]] = field(default_factory=list)
    #: The storages that launches have written, and those that they wrote only in part, which no later one can read.
    stored: set[CellStorage] = field(default_factory=set)
    incomplete: set[CellStorage] = field(default_factory=set)
    #: Counts the changes to shared and global memory, so that a loop which polls can sleep until there is one.
    changes: int = 0
    steps: int = 0
    work: int = 0
    #: Whether the work limit has kept a block from starting or ending, and the first loop that it stopped.
    is_cut: bool = False
    stopped_at: SourceSite | None = None

    def __post_init__(self) -> None:
        self.warp_size = self.target.warp_size if self.target.warp_size > 1 else 32
        self.traffic = Traffic(self.warp_size)


class LaunchState:
    """A launch as its threads see it. With no scheduler, it is that of the host's one thread."""

    is_host = True

    def __init__(
        self, run: Run, kernel: ir.Kernel, survey: KernelSurvey, grid: list[int], proxied: Collection[CellStorage] = ()
    ) -> None:
        """`proxied` are the storages that both threads and the copy engine access."""
        self.proxied = proxied if survey.is_proxied else ()
        self.run, self.survey, self.options, self.threads = run, survey, kernel.options, kernel.threads
        self.grid = tuple(max(size, 0) for size in [*grid, 1, 1][:3])
        self.cluster_shape = kernel.options.cluster or (1, 1, 1)
        self._clusters = tuple(size // each for size, each in zip(self.grid, self.cluster_shape, strict=True))
        self._total = math.prod(self._clusters)
        #: With a work limit, the cells written since a block last started with no other running.
        self._unfinished: list[tuple[CellStorage, Any]] = []
        #: Whether some blocks may be left out, so that what atomics add up is not final.
        self.partial = False

    def blocks_of(self, number: int) -> list[tuple[int, int, int]]:
        """The blocks of a cluster, in order of rank."""
        (columns, rows, _), (width, height, depth) = self._clusters, self.cluster_shape
        x, y, z = number % columns * width, number // columns % rows * height, number // (columns * rows) * depth
        return [(x + i, y + j, z + k) for k in range(depth) for j in range(height) for i in range(width)]

    def name_block(self, coordinates: tuple[int, ...]) -> str:
        rank = max((axis + 1 for axis, size in enumerate(self.grid) if size > 1), default=1)
        return f"block {coordinates[0] if rank == 1 else coordinates[:rank]}"

    def mark_written(self, storage: CellStorage, cells: Any) -> None:
        storage.written[cells] = True
        if self.run.work_limit is not None:
            self._unfinished.append((storage, cells))
        if self.run.watcher is not None:
            self.run.watcher.note_stores(storage, cells)

    def new_history(self, storage: CellStorage) -> AccessHistory:
        return AccessHistory(storage.cells, "global", self._total > 1, self.survey.acquires)

    def report(self, loop: SourceSite | None = None) -> None:
        """Called now and then from a `loop`, and as each cluster ends."""


class _Stateful:
    """A part of the machine in which the models keep their hardware's state."""

    def __init__(self) -> None:
        self._states: dict[Any, Any] = {}
        #: Called when some of its threads have ended, for the barriers that they no longer count towards.
        self.on_exit: list[Callable[[], None]] = []

    def state(self, kind: Callable[[Any], S]) -> S:
        """This part's own `kind(self)`, which is made on first use."""
        if kind not in self._states:
            self._states[kind] = kind(self)
        return self._states[kind]


class Cluster(_Stateful):
    """Blocks that run together and share clocks. Without clusters, that is one block."""

    def __init__(self, launch: LaunchState, number: int) -> None:
        super().__init__()
        self.launch = launch
        self.number = number
        coordinates = launch.blocks_of(number)
        threads, survey = launch.threads * len(coordinates), launch.survey
        proxied = ["shared", "global"][: 1 + bool(launch.proxied)] if survey.is_proxied else []
        self.clocks = Clocks(number + 1, threads, survey.threads_copy, proxied)
        self.logs: dict[AccessHistory, Logs] = defaultdict(dict)
        self.groups: dict[str, Groups] = defaultdict(lambda: Groups(threads))
        self.blocks = [ThreadBlock(self, rank, each) for rank, each in enumerate(coordinates)]
        #: For each channel, the first of the threads that last issued its work, and how many issue it together.
        self._issuers: dict[int, tuple[int, int]] = {}
        self.steps = 0
        #: The further steps that operations on whole tiles are worth, for judging what a launch costs.
        self.extra_cost = 0
        self.checks = 0  #: The accesses that were checked for races.
        self.next_report = WORK_PER_REPORT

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

    def channel(self, key: Hashable, first: int, count: int = 1) -> int:
        """The agent of a channel of asynchronous work, which `count` threads are about to use."""
        agent = self.clocks.channel(key)
        self._issuers[agent] = first, count
        return agent

    def commit(self, kind: str, agents: Any) -> None:
        """These threads close a commit group."""
        self.groups[kind].commit(agents, self.clocks.now)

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
        for part in (*self.blocks, self.clocks, self):
            part.__dict__.clear()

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
        first, count = self._issuers[agent]
        rank, thread = divmod(first, launch.threads)
        return (
            self.blocks[rank].name_threads(np.arange(thread, thread + count)) if count > 1 else self.name_agent(first)
        )


class ThreadBlock(_Stateful):
    def __init__(self, cluster: Cluster, rank: int, coordinates: tuple[int, int, int]) -> None:
        super().__init__()
        launch = cluster.launch
        self.cluster, self.run, self.rank, self.coordinates = cluster, launch.run, rank, coordinates
        self.threads = launch.threads
        self.first = rank * self.threads
        self.alive = np.ones(self.threads, bool)
        self.arena = CellStorage.undefined("shared", launch.survey.arena_bytes, launch.survey.cell_bits)
        if self.run.check_races:
            self.arena.history = AccessHistory(self.arena.cells, "shared")
        #: The block's buffers, by slot.
        self.buffers: dict[Any, Any] = {}
        #: For each buffer, its last `checked` offset with the indices and shape behind it.
        self.checked: dict[str, tuple[Any, Any, Any]] = {}
        #: What must be seen to end before the block does: for each agent the time, site and nature of its last access.
        self.outstanding: dict[int, tuple[int, SourceSite, str]] = {}
        #: When each thread last ran a fence that publishes the barriers it initialised.
        self.init_fences = np.zeros(self.threads, np.int32)
        #: For each thread, what its last device fence released, and what its relaxed atomics have seen since.
        self.fenced: dict[int, Message] = {}
        self.unacquired: list[tuple[Any, Message]] = []

    @property
    def name(self) -> str:
        return self.cluster.launch.name_block(self.coordinates)

    def name_threads(self, threads: Any) -> str:
        return "the host code" if self.cluster.launch.is_host else f"{name_threads(threads)} of {self.name}"

    def name_thread(self, thread: Any) -> str:
        return self.name_threads([thread])

    def retire(self, threads: Any) -> None:
        """These threads end."""
        self.alive[threads] = False
        for review in (*self.on_exit, *self.cluster.on_exit):
            review()
        if self.outstanding and self.run.check_races and not self.alive.any():
            self._check_nothing_outstanding()

    def _check_nothing_outstanding(self) -> None:
        known = self.cluster.clocks.known[self.first : self.first + self.threads]
        for agent, (time, site, fix) in self.outstanding.items():
            if known[:, agent].max() < time:
                access = f"the {site.action} by {self.cluster.name_agent(agent)}"
                message = f"{self.name} may end, and lose its shared memory, while {access} still uses {site.buffer}"
                raise site.error(DataRace, message, fix)
