"""Every operation of the IR. Each text says what it does; `attributes` in it are the constant options.

A combiner is "sum", "max", "min", "bitand", "bitor" or "bitxor". An `order` is a C++ memory order such as
"acq_rel", relaxed when absent. An attribute that is absent is false.
"""

from . import build, nodes
from .registry import Kind, define

PURE, THREAD, SYNC, TILE, DECLARATION = Kind.PURE, Kind.THREAD, Kind.SYNC, Kind.TILE, Kind.DECLARATION

# Values

IF_THEN_ELSE = define("if_then_else", PURE, "condition a b", "Evaluates only the chosen arm.")


def if_then_else(condition: nodes.Expr, a: nodes.Expr, b: build.Value) -> nodes.Expr:
    """The operation, or one arm if the condition is constant."""
    dtype, known = nodes.dtype_of(a), nodes.as_int(condition)
    b = build.expr(b, dtype)
    if known is None:
        return IF_THEN_ELSE(condition, a, b, dtype=dtype)
    return a if known else b


REINTERPRET = define("reinterpret", PURE, "value", "The same bits as another dtype of that width.")
IEEE = define("ieee", PURE, "*values", "One `operation` with this `rounding`, never fused or approximated.")
WARP_SIZE = define("warp_size", PURE, "", "The lanes in a warp; a constant once the target is known.")
CLUSTER_RANK = define("cluster_rank", PURE, "", "This block's number within its cluster.")
CHECKED = define(
    "checked",
    PURE,
    "offset *indices",
    "`offset`, which came from these indices into the buffer `name` of this `shape`. The simulator checks them.",
)
ADDRESS_OF = define("address_of", PURE, "region:rw", "A handle to the region's first element, for external code.")

_ARITY = {
    **dict.fromkeys(("exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"), 1),
    **dict.fromkeys(("asinh", "acosh", "atanh", "floor", "ceil", "trunc", "rint", "round"), 1),
    **dict.fromkeys(("abs", "neg", "popcount", "clz", "isnan", "isinf", "isfinite"), 1),
    **dict.fromkeys(("pow", "atan2", "fmod", "copysign", "hypot", "max_nan", "min_nan", "divide"), 2),
    **dict.fromkeys(("fma", "dp4a"), 3),
}
#: Elementwise functions, as in C: `rint` rounds ties to even and `round` away from zero. `max_nan` and `min_nan`
#: pass a NaN on; `dp4a` adds the dot product of the int8 quarters of two int32 values to a third. The result has the
#: operands' dtype, or bool for the three tests. With `fast`, the device may approximate; with `unfused`, it may
#: not merge the function with its neighbours.
MATH = {name: define(name, PURE, " ".join("xyz"[:arity]), f"The function {name}.") for name, arity in _ARITY.items()}

# Declarations

VIEW = define(
    "view", DECLARATION, "view base", "Declares `view`: the storage of `base` from its start, in another shape."
)
FROM_ADDRESS = define("from_address", DECLARATION, "buffer address", "Declares a global buffer at an int64 address.")
ASSUME = define(
    "assume",
    DECLARATION,
    "condition",
    "A fact from here on. Outside kernels, the launch checks it. "
    "With a `hint`, it only marks the line that set that option of the kernel.",
)
ANNOTATE_LAYOUT = define("annotate_layout", DECLARATION, "buffer", "Asks for this `layout`, a `Layout` as text.")
REMARK = define("remark", DECLARATION, "", "Leaves a `message` for the user at this line.")

# Tile operations. Regions pair up by their axes of extent other than 1, in order, and paired extents are equal.

COPY = define(
    "copy",
    TILE,
    "src:r dst:w",
    """Copies and casts. Outside its buffer the source reads zero and the destination is skipped. With a local operand
    each thread does all of it alone. With a `combiner` each element is an `atomic` of that `order`. With
    `asynchronous` it may finish as late as a `cp_async_wait`. Hints: `disable_tma`, `coalesced_width`, `layout`.""",
)
FILL = define("fill", TILE, "dst:w value", "Sets every element; local operands and a `combiner` as in `copy`.")
GEMM = define(
    "gemm",
    TILE,
    "a:r b:r c:rw accumulate",
    """c = a @ b, plus c if `accumulate`, over the last two axes, after `transpose_a` and `transpose_b`. With
    `asynchronous` it may finish as late as a `wgmma_wait`. Hints: `policy` (0 square, 1 rows, 2 columns), `k_pack`,
    and the `instruction` that was chosen.""",
)
REDUCE = define(
    "reduce",
    TILE,
    "src:r dst:rw",
    """Folds axis `dim` of `src` with a `combiner`, of the magnitudes if `absolute`, and into the old `dst` unless
    `clear`. With `nan`, max and min pass a NaN on. Values are cast to the dtype of `dst`, or to float32 if that is a
    narrower float, and combined in it. With local operands each thread does all of it alone.""",
)
SCAN = define("scan", TILE, "src:r dst:w", "An inclusive scan along `dim` of `src` by a `combiner`, perhaps `reverse`.")
REDUCE_UPDATE = define(
    "reduce_update",
    THREAD,
    "element:rw value",
    "Folds a value into a fragment's element by a `combiner` (and `nan`), once for each iteration of a parallel loop.",
)
FINALIZE_REDUCER = define(
    "finalize_reducer",
    TILE,
    "reducer:rw scratch?:rw",
    "Makes the `reduce_update`s of this fragment readable. `scratch` is shared memory that it may use.",
)
TMA_COPY = define(
    "tma_copy",
    TILE,
    "src:r dst:w barrier?",
    """A `copy` between global and shared memory that the group's first thread starts and nobody waits for. A load adds
    its bytes to what the barrier expects (unless `expected` already) and does not arrive. A store, perhaps with a
    `combiner`, commits a bulk group. With `multicast`, every block of the cluster does the same load and they share
    the work. With `cluster_mask`, the load lands in each of those blocks. If `fenced`, a proxy fence for
    global memory comes first.""",
)

# Threads and warps. A mask is an integer with a bit for each lane that takes part; -1 is the whole warp.

SHUFFLE = define(
    "shuffle", THREAD, "value lane width mask", 'Another lane\'s value. `mode`: "idx", "xor", "up", "down".'
)
VOTE = define("vote", THREAD, "predicate mask", '`mode` "any" or "all" gives a bool, "ballot" a uint64.')
MATCH = define("match", THREAD, "value mask", '`mode` "any": the lanes with this value; "all": the mask if all agree.')
ACTIVE_MASK = define("active_mask", THREAD, "", "The lanes that are running this statement, as a uint64.")
WARP_REDUCE = define("warp_reduce", THREAD, "value", "The `combiner` over each run of 32 lanes, in all of them.")
ATOMIC = define(
    "atomic", THREAD, "element:rw value", 'Applies a `combiner` or "exchange" in `order`; gives the old value.'
)
ATOMIC_LOAD = define("atomic_load", THREAD, "element:r", "Loads in this `order`.")
ATOMIC_STORE = define("atomic_store", THREAD, "element:w value", "Stores in this `order`.")
THREAD_RETURN = define("thread_return", THREAD, "", "Ends the thread. Block barriers no longer wait for it.")
PRINT = define("print", THREAD, "*values", "Prints one line: the `pieces` of text, with a value between each two.")
DEVICE_ASSERT = define("device_assert", THREAD, "condition", "Aborts the launch with a `message` if this is false.")
CALL_EXTERN = define("call_extern", THREAD, "*values", "Calls the C `function` that the kernel's prelude defines.")

# Synchronisation. A barrier operand is one element of a barrier buffer.

SYNC_THREADS = define("sync_threads", SYNC, "", "Waits for the enclosing group of threads, by default the block.")
SYNC_COUNT = define("sync_count", SYNC, "predicate", 'A block barrier that gives the "count", "and" or "or" (`mode`).')
NAMED_BARRIER = define("named_barrier", SYNC, "id count", "Arrives at a barrier of `count` threads, and may `wait`.")
SYNC_WARP = define("sync_warp", SYNC, "mask", "Waits for these lanes and orders their memory accesses.")
SYNC_CLUSTER = define(
    "sync_cluster", SYNC, "", 'Waits for the cluster; `only` "arrive" or "wait" does one half; `relaxed` has no fence.'
)
SYNC_GRID = define("sync_grid", SYNC, "", "Waits for the whole grid, which is launched cooperatively.")
FENCE = define(
    "fence",
    SYNC,
    "",
    'A fence of this `kind`: "proxy_shared", "proxy_global", "proxy_async" (both), "barrier_init" or "device".',
)
MBARRIER_INIT = define("mbarrier_init", SYNC, "barrier count", "Sets the arrivals of each phase.")
MBARRIER_ARRIVE = define("mbarrier_arrive", SYNC, "barrier block?", "Arrives, here or in that block of the cluster.")
MBARRIER_EXPECT = define("mbarrier_expect", SYNC, "barrier bytes", "Expects more bytes, and then may `arrive`.")
MBARRIER_WAIT = define("mbarrier_wait", SYNC, "barrier parity", "Waits until the phase of this parity has finished.")
CP_ASYNC_COMMIT = define("cp_async_commit", SYNC, "", "Closes this thread's group of `cp_async` copies.")
CP_ASYNC_WAIT = define("cp_async_wait", SYNC, "", "Waits until at most `pending` of this thread's groups remain.")
CP_ASYNC_ARRIVE = define("cp_async_arrive", SYNC, "barrier", "One arrival (noinc), when this thread's copies land.")
BULK_COMMIT = define("bulk_commit", SYNC, "", "Closes this thread's group of bulk stores.")
BULK_WAIT = define("bulk_wait", SYNC, "", "Waits until at most `pending` groups remain, or remain to be `read`.")
WGMMA_FENCE = define("wgmma_fence", SYNC, "*registers:rw", "Orders earlier register accesses before later `wgmma`s.")
WGMMA_COMMIT = define("wgmma_commit", SYNC, "", "Closes the warp group's group of `wgmma`s.")
WGMMA_WAIT = define(
    "wgmma_wait",
    SYNC,
    "*operands:r",
    """Waits until at most `pending` groups remain. The regions are what the finished products used: the device compiler
    must not move accesses of those registers across it.""",
)
SET_MAX_REGISTERS = define("set_max_registers", SYNC, "", "setmaxnreg: to this `count`, an `increase` or a decrease.")
DEPENDENT_LAUNCH = define("dependent_launch", SYNC, "", 'griddepcontrol, in `mode` "trigger" or "wait".')

# Instructions. A region here is one thread's run of adjacent elements along the last axis.

MOVE = define("move", THREAD, "dst:w src:r", "Copies 1 to 16 bytes of one dtype, aligned to their size, in one access.")
CONVERT_PAIR = define("convert_pair", THREAD, "dst:w a b", "Casts two float32 values into an aligned local pair.")
ATOMIC_VECTOR = define("atomic_vector", THREAD, "dst:rw src:r", "Adds an aligned run of 2, 4 or 8 registers, relaxed.")
CP_ASYNC = define("cp_async", THREAD, "dst:w src:r valid", "Starts a copy of 4, 8 or 16 bytes; of zeros unless valid.")
LDMATRIX = define(
    "ldmatrix", THREAD, "dst:w row:r", "ldmatrix of as many 8x8 matrices as `dst` has words; `transpose`."
)
STMATRIX = define(
    "stmatrix", THREAD, "row:w src:r", "stmatrix of as many 8x8 matrices as `src` has words; `transpose`."
)
MMA = define("mma", THREAD, "a:r b:r c:rw", "mma.sync.row.col of this `shape` (m, n, k). float32 operands are TF32.")
MFMA = define("mfma", THREAD, "a:r b:r c:rw", "AMD's single-block v_mfma of this `shape` (m, n, k).")
MATRIX_DESCRIPTOR = define(
    "matrix_descriptor",
    PURE,
    "start",
    "The uint64 descriptor of a shared matrix at this element. `swizzle`, `leading` and `stride` are in bytes.",
)
WGMMA = define(
    "wgmma",
    THREAD,
    "a:r b c:rw accumulate",
    """wgmma.mma_async of this `shape` (64, n, k) on `a_dtype` and `b_dtype`. `b` is a descriptor, `a` a descriptor or
    registers. An operand is K-major unless `a_mn_major` or `b_mn_major`.""",
)
TENSOR_MAP = define(
    "tensor_map",
    PURE,
    "buffer *sizes_then_strides",
    """Bound to a handle outside the kernels: a tiled tensor map of a global buffer, with zero fill. It takes a size for
    each axis, innermost first, then the element stride of each axis after the first. `box` is the tile, innermost
    first, and `swizzle` is 0, 32, 64 or 128 bytes.""",
)
PREFETCH_TENSOR_MAP = define("prefetch_tensor_map", THREAD, "map", "Starts fetching the map's descriptor.")
TMA_LOAD = define(
    "tma_load",
    THREAD,
    "dst:w map barrier blocks *coordinates",
    "Loads one box, coordinates innermost first. `blocks` is the multicast mask, or the constant 0 for this block.",
)
TMA_STORE = define("tma_store", THREAD, "src:r map *coordinates", 'Stores one box, or adds it if `combiner` is "sum".')
BULK_LOAD = define("bulk_load", THREAD, "dst:w src:r barrier", "cp.async.bulk of one run, global to shared.")
BULK_STORE = define("bulk_store", THREAD, "dst:w src:r", "cp.async.bulk of one run, shared to global.")
