"""A warp's matrix instructions: `mma.sync`, MFMA, `ldmatrix` and `stmatrix`."""

from ..registry import Effect, Kind, define

MMA = define(
    "mma", Kind.THREAD, "a:r b:r c:rw", "mma.sync.row.col of this `shape` (m, n, k). float32 operands are TF32.",
    Effect.VARIES, needs="mma", shape=tuple[int, ...],
)  # fmt: skip
WARP_FMA = define(
    "warp_fma", Kind.THREAD, "a:r b:r c:rw",
    "A warp's product of this `shape` by float32 multiply-adds, in tiles that lie as for mma.sync's m16n8k8. Those of "
    "`a` and `b` start `pitches` elements apart, and those of `c` follow each other, row by row.",
    Effect.VARIES, needs="fma", lowered=True, shape=tuple[int, ...], pitches=tuple[int, ...],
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
