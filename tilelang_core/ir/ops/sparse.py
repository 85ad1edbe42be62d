"""The matrix instructions whose left operand keeps half of its elements.

`metadata` is 32 bits of each thread. `selector` says which pair of every four threads gives it, where a pair is enough.
"""

from ..registry import Effect, Kind, define

MMA_SP = define(
    "mma_sp", Kind.THREAD, "a:r b:r c:rw metadata:r selector", "mma.sp: an `mma` whose `shape` has the k of `b`.",
    Effect.VARIES, needs="mma_sp", lowered=True, shape=tuple[int, ...],
)  # fmt: skip
WGMMA_SP = define(
    "wgmma_sp", Kind.THREAD, "a:r b c:rw accumulate metadata:r selector",
    "wgmma.mma_async.sp: a `wgmma` whose `shape` has the k of `b`.",
    Effect.STARTS_GEMM | Effect.ASYNC_PROXY | Effect.BY_ADDRESS | Effect.VARIES, needs="wgmma_sp", lowered=True,
    shape=tuple[int, ...], a_dtype=str, b_dtype=str, a_mn_major=bool, b_mn_major=bool, negate_a=bool, negate_b=bool,
)  # fmt: skip
