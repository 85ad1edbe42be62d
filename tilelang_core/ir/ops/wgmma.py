"""WGMMA: a warp group's asynchronous GEMM."""

from ..registry import Effect, Kind, define

MATRIX_DESCRIPTOR = define(
    "matrix_descriptor", Kind.PURE, "start",
    "The uint64 descriptor of a shared matrix at this element. `swizzle`, `leading` and `stride` are in bytes.",
    Effect.BY_ADDRESS, needs="wgmma", swizzle=(int, 0), leading=int, stride=int,
)  # fmt: skip
WGMMA = define(
    "wgmma", Kind.THREAD, "a:r b c:rw accumulate *tiles:r",
    """wgmma.mma_async of this `shape` (64, n, k) on `a_dtype` and `b_dtype`. `b` is a descriptor, `a` a descriptor or
    registers. An operand is K-major unless `a_mn_major` or `b_mn_major`. In a block's program, `tiles` are those that
    the descriptors may lead into.""",
    Effect.STARTS_GEMM | Effect.ASYNC_PROXY | Effect.BY_ADDRESS | Effect.VARIES, needs="wgmma", shape=tuple[int, ...],
    a_dtype=str, b_dtype=str, a_mn_major=bool, b_mn_major=bool, negate_a=bool, negate_b=bool,
)  # fmt: skip
PIN_REGISTERS = define(
    "pin_registers", Kind.SYNC, "registers", "The device compiler must not move accesses of these registers across it.",
    Effect.FENCES_GEMMS, needs="wgmma", optional=True,
)  # fmt: skip
WGMMA_FENCE = define(
    "wgmma_fence", Kind.SYNC, "*registers:rw", "Orders earlier register accesses before later `wgmma`s.",
    Effect.FENCES_GEMMS, needs="wgmma", optional=True,
)  # fmt: skip
WGMMA_COMMIT = define(
    "wgmma_commit", Kind.SYNC, "", "Closes the warp group's group of `wgmma`s.",
    Effect.COMMITS_GEMMS, needs="wgmma", optional=True,
)  # fmt: skip
WGMMA_WAIT = define(
    "wgmma_wait", Kind.SYNC, "*operands:r",
    """Waits until at most `pending` groups remain. The regions are what the finished products used: the device compiler
    must not move accesses of those registers across it. With `after_work`, it must stay below the arithmetic.""",
    Effect.AWAITS_GEMMS, needs="wgmma", optional=True, pending=(int, 0), after_work=bool,
)  # fmt: skip
