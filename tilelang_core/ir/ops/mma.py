"""A warp's matrix instructions: `mma.sync`, MFMA, `ldmatrix` and `stmatrix`."""

from ..registry import Effect, Kind, define

MMA = define(
    "mma", Kind.THREAD, "a:r b:r c:rw", "mma.sync.row.col of this `shape` (m, n, k). float32 operands are TF32.",
    Effect.VARIES, needs="mma", shape=tuple[int, ...],
)  # fmt: skip
MFMA = define(
    "mfma", Kind.THREAD, "a:r b:r c:rw", "AMD's single-block v_mfma of this `shape` (m, n, k).",
    Effect.NONE, lowered=True, shape=tuple[int, ...],
)  # fmt: skip
LDMATRIX = define(
    "ldmatrix", Kind.THREAD, "dst:w row:r", "ldmatrix of as many 8x8 matrices as `dst` has words; `transpose`.",
    Effect.VARIES, needs="ldmatrix", transpose=bool,
)  # fmt: skip
STMATRIX = define(
    "stmatrix", Kind.THREAD, "row:w src:r", "stmatrix of as many 8x8 matrices as `src` has words; `transpose`.",
    Effect.NONE, needs="stmatrix", transpose=bool,
)  # fmt: skip
