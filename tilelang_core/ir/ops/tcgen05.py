"""tcgen05: Blackwell's tensor memory, and the GEMMs that accumulate in it.

With `pair`, an operation works on both blocks of a pair in the cluster, at the same places in each.
"""

from typing import Literal

from ..registry import Effect, Kind, define
from .tiles import GEMM

MmaKind = Literal["f16", "tf32", "f8f6f4", "i8", "mxf8f6f4", "mxf4", "mxf4nvf4"]

TMEM_GEMM = define(
    "tmem_gemm", Kind.TILE, "a:r b:r c:rw accumulate *scales:r",
    """A `gemm` into tensor memory, where `a` may lie too. With `asynchronous` it may finish as late as the arrival of
    the group's next `tmem_commit`. In a `pair` each block has its own rows, and half of the columns of `b`. The
    `scales` are a tile for a, one for b, and the k at which this GEMM starts. Each scale covers its `granularity`.""",
    Effect.ASYNC_PROXY, needs="tcgen05", transpose_a=bool, transpose_b=bool, asynchronous=bool, pair=bool,
    granularity=(tuple[int, ...], ()),
)  # fmt: skip
TILE_GEMMS = (GEMM, TMEM_GEMM)  #: They start with the same four operands.
TMEM_COMMIT = define(
    "tmem_commit", Kind.TILE, "barrier",
    "One arrival, once the GEMMs and the copies of scales that the group has started are finished.",
    Effect.SIGNALS, needs="tcgen05", pair=bool,
)  # fmt: skip
TMEM_SCALES = define(
    "tmem_scales", Kind.TILE, "src:r dst:w",
    "Starts copying each 128 shared words, as 32 rows of 4, to four columns, and repeats them every 32 rows.",
    Effect.ASYNC_PROXY, needs="tcgen05", pair=bool,
)  # fmt: skip
TMEM_COPY = define(
    "tmem_copy", Kind.TILE, "src:r dst:w", "A `copy` between tensor memory and a whole fragment laid out to suit it.",
    Effect.NONE, needs="tcgen05",
)  # fmt: skip
TCGEN05_FENCE = define(
    "tcgen05_fence", Kind.SYNC, "", "Orders accesses of tensor memory `before` the next barrier, or after the last.",
    Effect.FENCES, needs="tcgen05", before=bool,
)  # fmt: skip
TCGEN05_ALLOC = define(
    "tcgen05_alloc", Kind.THREAD, "start:w", "A warp takes the block's `columns`, and writes their address.",
    Effect.NONE, needs="tcgen05", columns=int, pair=bool,
)  # fmt: skip
TCGEN05_FREE = define(
    "tcgen05_free", Kind.THREAD, "start", "A warp gives them back.",
    Effect.OBSERVABLE, needs="tcgen05", columns=int, pair=bool,
)  # fmt: skip
TCGEN05_ADDRESS = define(
    "tcgen05_address", Kind.PURE, "start offset",
    "`start + origin + offset`: a place in the `tile` at that `origin`. Its high 16 bits are a lane, its low a column.",
    needs="tcgen05", lowered=True, tile=str, origin=int,
)  # fmt: skip
TCGEN05_DESCRIPTOR = define(
    "tcgen05_descriptor", Kind.PURE, "start",
    "The uint64 descriptor of a shared matrix: this element's address, and the other `fields` in their bits.",
    Effect.BY_ADDRESS, needs="tcgen05", lowered=True, fields=int,
)  # fmt: skip
TCGEN05_MMA = define(
    "tcgen05_mma", Kind.THREAD, "c a b instruction accumulate *scales",
    """tcgen05.mma of this `form`. `b` is a descriptor, and `a` one or an address. `scales` are two addresses.""",
    Effect.STARTS_GEMM | Effect.ASYNC_PROXY, needs="tcgen05", lowered=True, form=MmaKind, pair=bool,
)  # fmt: skip
TCGEN05_CP = define(
    "tcgen05_cp", Kind.THREAD, "address descriptor", "tcgen05.cp of 32 rows of 16 bytes, to each quarter of the lanes.",
    Effect.ASYNC_PROXY, needs="tcgen05", lowered=True, pair=bool,
)  # fmt: skip
TCGEN05_COMMIT = define(
    "tcgen05_commit", Kind.SYNC, "barrier blocks?", "tcgen05.commit, to the barrier here or in this mask of blocks.",
    Effect.SIGNALS, needs="tcgen05", lowered=True, pair=bool,
)  # fmt: skip
TCGEN05_LD = define(
    "tcgen05_ld", Kind.THREAD, "registers:w address",
    """Each thread of a warp starts loading a run of its own lane. With a `split` there are 16 lanes, and the upper
    threads start that many columns on. If `packed`, a register takes the low halves of two columns.""",
    Effect.CROSS_LANE, needs="tcgen05", lowered=True, split=(int, 0), packed=bool,
)  # fmt: skip
TCGEN05_ST = define(
    "tcgen05_st", Kind.THREAD, "registers:r address", "Likewise, a store.",
    Effect.CROSS_LANE, needs="tcgen05", lowered=True, split=(int, 0), packed=bool,
)  # fmt: skip
TCGEN05_WAIT = define(
    "tcgen05_wait", Kind.SYNC, "loaded?:rw", "Waits for the warp's loads into these registers; with none, its stores.",
    Effect.CROSS_LANE, needs="tcgen05", lowered=True,
)  # fmt: skip
