"""Barriers and fences. A barrier operand is one element of a barrier buffer."""

from typing import Literal

from ..registry import Effect, Kind, define

SYNC_THREADS = define(
    "sync_threads", Kind.SYNC, "", "Waits for the enclosing group of threads, by default the block.",
    Effect.BLOCK_BARRIER,
)  # fmt: skip
SYNC_COUNT = define(
    "sync_count", Kind.SYNC, "predicate", 'A block barrier that gives the "count", "and" or "or" (`mode`).',
    Effect.BLOCK_BARRIER | Effect.COUNTS_THREADS, mode=Literal["count", "and", "or"],
)  # fmt: skip
NAMED_BARRIER = define(
    "named_barrier", Kind.SYNC, "id count", "Arrives at a barrier of `count` threads, and may `wait`.",
    Effect.GROUP_BARRIER | Effect.WAITS_FOR_GROUP | Effect.COUNTS_THREADS, wait=bool,
)  # fmt: skip
SYNC_WARP = define(
    "sync_warp", Kind.SYNC, "mask", "Waits for these lanes and orders their memory accesses.", Effect.WARP_BARRIER
)
SYNC_CLUSTER = define(
    "sync_cluster", Kind.SYNC, "",
    'Waits for the cluster; `only` "arrive" or "wait" does one half; `relaxed` has no fence.',
    Effect.CLUSTER_BARRIER | Effect.COUNTS_THREADS, needs="clusters", only=Literal["arrive", "wait"] | None,
    relaxed=bool,
)  # fmt: skip
SYNC_GRID = define(
    "sync_grid", Kind.SYNC, "", "Waits for the whole grid, which is launched cooperatively.",
    Effect.BLOCK_BARRIER | Effect.WAITS_FOR_BLOCKS | Effect.PUBLISHES | Effect.COUNTS_THREADS,
)  # fmt: skip
FENCE = define(
    "fence", Kind.SYNC, "", 'A fence of this `kind`; "proxy_async" is both "proxy_shared" and "proxy_global".',
    Effect.FENCES, kind=Literal["proxy_shared", "proxy_global", "proxy_async", "barrier_init", "device"],
)  # fmt: skip
MBARRIER_INIT = define(
    "mbarrier_init", Kind.SYNC, "barrier count", "Sets the arrivals of each phase.", Effect.NONE, lowered=True
)
MBARRIER_ARRIVE = define(
    "mbarrier_arrive", Kind.SYNC, "barrier block?",
    "Arrives, here or in that block of the cluster. That `frees` a stage of these buffers, of a pipeline of `depth`.",
    Effect.SIGNALS, needs="mbarrier", frees=(tuple[str, ...], ()), depth=(int, 0),
)  # fmt: skip
MBARRIER_EXPECT = define(
    "mbarrier_expect", Kind.SYNC, "barrier bytes", "Expects more bytes, and then may `arrive`.",
    Effect.SIGNALS, needs="mbarrier", arrive=bool,
)  # fmt: skip
MBARRIER_WAIT = define(
    "mbarrier_wait", Kind.SYNC, "barrier parity", "Waits until the phase of this parity has finished.",
    Effect.WAITS_FOR_GROUP, needs="mbarrier",
)  # fmt: skip
SET_MAX_REGISTERS = define(
    "set_max_registers", Kind.SYNC, "", "setmaxnreg: to this `count`, an `increase` or a decrease.",
    Effect.COUNTS_THREADS, needs="setmaxnreg", optional=True, count=int, increase=bool,
)  # fmt: skip
DEPENDENT_LAUNCH = define(
    "dependent_launch", Kind.SYNC, "", 'griddepcontrol, in `mode` "trigger" or "wait".',
    Effect.ORDERS_LAUNCHES | Effect.PUBLISHES | Effect.COUNTS_THREADS, mode=Literal["trigger", "wait"],
)  # fmt: skip
