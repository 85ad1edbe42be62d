"""TMA: bulk copies by the copy engine."""

from ..registry import Effect, Kind, define
from .threads import Combiner

_STARTS = Effect.STARTS_BULK_COPY | Effect.ASYNC_PROXY

BULK_COPY = define(
    "tma_copy", Kind.TILE, "src:r dst:w barrier? *tap",
    """A `copy` between global and shared memory that the group's first thread starts and nobody waits for. A load adds
    its bytes to what the barrier expects (unless `expected` already) and does not arrive. A store, perhaps with a
    `combiner`, commits a bulk group. With `multicast`, every block of the cluster does the same load and they share
    the work. With `cluster_mask`, the load lands in each of those blocks. If `fenced`, a proxy fence for
    global memory comes first. It is `automatic` if a schedule made it, and orders it. With `pair`, both blocks of a
    pair do such a load, and the barrier of the first expects and gets the bytes of both. With a `window`, as in
    `tensor_map`, the rows of `dst` are the pixels that follow the start of `src`, each moved by `tap` (x, then y).""",
    _STARTS, combiner=Combiner | None, expected=bool, multicast=bool, cluster_mask=(int, 0), fenced=bool,
    automatic=bool, pair=bool, window=(tuple[int, ...], ()),
)  # fmt: skip
TENSOR_MAP = define(
    "tensor_map", Kind.PURE, "buffer *sizes_then_strides",
    """Bound to a handle outside the kernels: a tiled tensor map of a global buffer, with zero fill. It takes a size for
    each axis, innermost first, then the element stride of each axis after the first. `box` is the tile, innermost
    first, and `swizzle` is 0, 32, 64 or 128 bytes. With a `window` (lower corner, upper corner and stride, the same
    along width and height) it is an im2col map of an NHWC image, and `box` starts with channels and pixels.""",
    box=tuple[int, ...], swizzle=(int, 0), window=(tuple[int, ...], ()),
)  # fmt: skip
BOX_LOAD = define(
    "box_load", Kind.THREAD, "tensor:r tile:w barrier map start *coordinates",
    """The program's own `tma_load`, to the element `start`. The first two operands are the whole buffers that it may
    touch. `fenced` is as in `tma_copy`.""",
    _STARTS | Effect.BY_ADDRESS, needs="tma", fenced=bool,
)  # fmt: skip
BOX_STORE = define(
    "box_store", Kind.THREAD, "tile:r tensor:w map start *coordinates", "Likewise, the program's own `tma_store`.",
    _STARTS | Effect.BY_ADDRESS, needs="tma", combiner=Combiner | None, fenced=bool,
)  # fmt: skip
PREFETCH_TENSOR_MAP = define(
    "prefetch_tensor_map", Kind.THREAD, "map", "Starts fetching the map's descriptor.",
    Effect.NONE, needs="tma", lowered=True,
)  # fmt: skip
TMA_LOAD = define(
    "tma_load", Kind.THREAD, "dst:w map barrier blocks *coordinates",
    """Loads one box, coordinates innermost first. `blocks` is the multicast mask, or the constant 0 for this block.
    With `pair` it completes on the barrier of the first block of a pair. With `im2col` the last two are the tap.""",
    _STARTS, needs="tma", lowered=True, pair=bool, im2col=bool,
)  # fmt: skip
TMA_STORE = define(
    "tma_store", Kind.THREAD, "src:r map *coordinates", 'Stores one box, or adds it if `combiner` is "sum".',
    _STARTS, needs="tma", lowered=True, combiner=Combiner | None,
)  # fmt: skip
BULK_LOAD = define(
    "bulk_load", Kind.THREAD, "dst:w src:r barrier", "cp.async.bulk of one run, global to shared.",
    _STARTS, needs="tma", lowered=True,
)  # fmt: skip
BULK_STORE = define(
    "bulk_store", Kind.THREAD, "dst:w src:r", "cp.async.bulk of one run, shared to global.",
    _STARTS, needs="tma", lowered=True, combiner=Combiner | None,
)  # fmt: skip
BULK_COMMIT = define(
    "bulk_commit", Kind.SYNC, "", "Closes this thread's group of bulk stores.",
    Effect.COMMITS_BULK_COPIES, needs="tma", optional=True,
)  # fmt: skip
BULK_WAIT = define(
    "bulk_wait", Kind.SYNC, "", "Waits until at most `pending` groups remain, or remain to be `read`.",
    Effect.AWAITS_BULK_COPIES, needs="tma", optional=True, pending=(int, 0), read=bool,
)  # fmt: skip
