"""Tile operations. Regions pair up by their axes of extent other than 1, in order, and paired extents are equal."""

from typing import Any, Literal

from ..attributes import AnyLayout
from ..registry import Effect, Kind, define
from .threads import ORDER, Combiner


def _gemm_effects(gemm: Any) -> Effect:
    proxy = Effect.ASYNC_PROXY if gemm.background else Effect.NONE
    return proxy | Effect.STARTS_GEMM if gemm.asynchronous else proxy


COPY = define(
    "copy", Kind.TILE, "src:r dst:w",
    """Copies and casts. Outside its buffer the source reads zero and the destination is skipped. With a local operand
    each thread does all of it alone. With a `combiner` each element is an `atomic` of that `order`. With
    `asynchronous` it may finish as late as a `cp_async_wait`. Hints: `disable_tma`, `coalesced_width`, `layout`,
    and `multicast` (every block of the cluster does the same load).""",
    lambda copy: Effect.STARTS_COPY if copy.asynchronous else Effect.NONE, combiner=Combiner | None, order=ORDER,
    asynchronous=bool, multicast=bool, disable_tma=bool, coalesced_width=int | None, layout=(AnyLayout, None),
)  # fmt: skip
FILL = define(
    "fill", Kind.TILE, "dst:w value", "Sets every element; local operands and a `combiner` as in `copy`.",
    Effect.NONE, combiner=Combiner | None, order=ORDER,
)  # fmt: skip
GEMM = define(
    "gemm", Kind.TILE, "a:r b:r c:rw accumulate metadata?:r",
    """c = a @ b, plus c if `accumulate`, over the last two axes, after `transpose_a` and `transpose_b`. With
    `asynchronous` it may finish as late as a `wgmma_wait`. Hints: `policy` (0 square, 1 rows, 2 columns), `k_pack`.
    Instruction selection adds the `instruction`, the `warps` along m and n, and its `types` for a and b. That
    is in the `background` if an engine runs it, and reads shared memory, while the threads go on.
    With `metadata` (after `transpose_metadata`), `a` has only the half of its elements that `T.gemm_sp` keeps.""",
    _gemm_effects, transpose_a=bool, transpose_b=bool, asynchronous=bool, policy=(Literal[0, 1, 2], 0), k_pack=(int, 1),
    instruction=str | None, background=bool, warps=tuple[int, ...] | None, types=tuple[str, ...] | None,
    transpose_metadata=bool,
)  # fmt: skip
REDUCE = define(
    "reduce", Kind.TILE, "src:r dst:rw",
    """Folds axis `dim` of `src` with a `combiner`, of the magnitudes if `absolute`, and into the old `dst` unless
    `clear`. With `nan`, max and min pass a NaN on. Values are cast to the dtype of `dst`, or to float32 if that is a
    narrower float, and combined in it. With local operands each thread does all of it alone.""",
    Effect.NONE, dim=(int, 0), combiner=Combiner, absolute=bool, clear=bool, nan=bool,
)  # fmt: skip
SCAN = define(
    "scan", Kind.TILE, "src:r dst:w", "An inclusive scan along `dim` of `src` by a `combiner`, perhaps `reverse`.",
    Effect.NONE, dim=(int, 0), combiner=Combiner, reverse=bool, nan=bool,
)  # fmt: skip
REDUCE_UPDATE = define(
    "reduce_update", Kind.THREAD, "element:rw value",
    "Folds a value into a fragment's element by a `combiner` (and `nan`), once for each iteration of a parallel loop.",
    Effect.NONE, combiner=Combiner, nan=bool,
)  # fmt: skip
FINALIZE_REDUCER = define(
    "finalize_reducer", Kind.TILE, "reducer:rw scratch?:rw",
    """Makes the `reduce_update`s of this fragment readable. `scratch` is shared memory that it may use. `across` has a
    size and a stride for each digit of the thread index over which the partial results are spread.""",
    Effect.SIGNALS, combiner=Combiner, nan=bool, across=(tuple[int, ...], ()),
)  # fmt: skip
