"""`cp.async`: a thread's asynchronous copies from global to shared memory."""

from ..registry import Effect, Kind, define

CP_ASYNC = define(
    "cp_async", Kind.THREAD, "dst:w src:r valid", "Starts a copy of 4, 8 or 16 bytes; of zeros unless valid.",
    Effect.STARTS_COPY,
)  # fmt: skip
CP_ASYNC_COMMIT = define(
    "cp_async_commit", Kind.SYNC, "", "Closes this thread's group of `cp_async` copies.",
    Effect.COMMITS_COPIES, needs="cp_async", optional=True,
)  # fmt: skip
CP_ASYNC_WAIT = define(
    "cp_async_wait", Kind.SYNC, "", "Waits until at most `pending` of this thread's groups remain.",
    Effect.AWAITS_COPIES, needs="cp_async", optional=True, pending=(int, 0),
)  # fmt: skip
CP_ASYNC_ARRIVE = define(
    "cp_async_arrive", Kind.SYNC, "barrier",
    "One arrival (noinc), when this thread's copies land. It releases its other writes only `with_stores`.",
    Effect.SIGNALS | Effect.ARRIVES_AFTER_COPIES, with_stores=bool,
)  # fmt: skip
