"""Moves that add a tile operation or an elementwise loop."""

import math
from dataclasses import replace

from ..builder import DTYPES
from ..model import FLOAT_OPERATIONS, INTEGER_OPERATIONS, OPERATIONS, Buffer, Illegal, Number, Operation
from ..statements.control import Loop
from ..statements.tiles import (
    INDICES,
    Assign,
    AtomicTile,
    Copy,
    Elementwise,
    Fill,
    Gemm,
    Reduce,
    Reducer,
    Scan,
    ThroughGlobal,
)

_PRODUCTS = (
    *[("float16", "float32"), ("bfloat16", "float32")] * 4,
    ("float16", "float16"),
    ("float32", "float32"),
    ("float64", "float64"),
    ("int8", "int32"),
    ("float8_e4m3fn", "float32"),
)


def load(b):
    shape = b.next_shape()
    dst = b.writable(shape, scope=b.pick(["shared", "shared", "fragment"]))
    b.emit(Copy(b.cornered(b.source(shape, dst.buffer.dtype), dst), dst))


def store(b, src=None):
    src = b.read(src) if src else b.readable(b.next_shape())
    dst = b.destination(src.shape, src.buffer.dtype if b.chance(0.8) else b.pick(["float32", "float16", "bfloat16"]))
    b.emit(Copy(src, b.cornered(dst, src)))


def copy(b):
    src = b.readable(b.next_shape())
    b.emit(Copy(src, b.writable(src.shape, src.buffer.dtype if b.chance(0.5) else None, avoid=[src])))


def through_global(b):
    src = b.readable(b.next_shape())
    scratch = b.destination(src.shape, src.buffer.dtype)
    b.emit(ThroughGlobal(src, scratch, b.writable(src.shape, src.buffer.dtype)))


def fill(b):
    b.emit(Fill(b.accumulator(b.next_shape()), b.pick(["0", "2", "-1", b.pick(list(b.names))])))


def view(b):
    base = b.readable(b.next_shape()).buffer.storage
    count = math.prod(base.shape)
    rows = b.pick([size for size in range(1, 65) if count % size == 0])
    shape = b.pick([(count,), (rows, count // rows), (rows, count // rows)])
    b.buffers.append(Buffer(b.fresh("v"), base.scope, shape, base.dtype, base))
    region = b.buffers[-1].whole()
    store(b, region) if b.chance(0.5) else elementwise(b, shape)


def _operand(b, shape, avoid, scope):
    """An element that each iteration of a loop of this shape reads: its own, or one in some other pattern."""
    axes = list(zip(INDICES, shape, strict=False))
    pattern = b.pick(["same"] * 7 + ["broadcast"] * 3 + ["transposed", "shuffled", "number"])
    if pattern == "number":
        return Number(b.pick(["2", "-1", f"{b.pick(axes)[0]} % 5", b.pick(list(b.names))]))
    if pattern == "broadcast":
        axes.pop(b.random.randrange(len(axes)))
        axes = axes or [(b.pick(["0", f"{b.pick(list(b.names))} % 4"]), 4)]
    elif pattern == "transposed":
        axes.reverse()
    elif pattern == "shuffled":
        axis = b.random.randrange(len(axes))
        name, size = axes[axis]
        axes[axis] = b.pick(
            [
                (f"({size - 1} - {name})", size),
                (f"({name} + 1) % {size}", size),
                (f"{name} // 2", -(-size // 2)),
                (f"{name} % 4", 4),
                (f"{name} * 2", size * 2),
                (f"Table[{name} % 16]", 4),
            ]
        )
    indices, extents = zip(*axes, strict=True)
    if b.chance(0.2):
        return b.source(extents, b.pick(DTYPES)).element(indices)
    return b.readable(extents, scope=scope, avoid=avoid).element(indices)


def expression(b, shape, dtype, avoid=(), scope=None, depth=2):
    if depth == 0 or b.chance(0.3):
        return _operand(b, shape, avoid, scope)
    template = b.pick([*OPERATIONS, *OPERATIONS, *(INTEGER_OPERATIONS if "int" in dtype else FLOAT_OPERATIONS)])
    operands = (
        expression(b, shape, dtype, avoid, scope, b.random.randrange(depth)) for _ in range(template.count("{}"))
    )
    return Operation(template, tuple(operands))


def _arithmetic_dtype(b, dtype):
    return dtype if "float8" not in dtype and b.chance(0.7) else b.pick(["float32", "int32"])


def guard(b, shape):
    """A condition on the indices of an elementwise loop, or more often none."""
    index, size = b.pick(list(zip(INDICES, shape, strict=False)))
    conditions = [f"{index} < {b.random.randint(1, size)}", f"{index} % 2 == 0", f"i >= {index} + count - 2"]
    return b.pick(conditions) if b.chance(0.15) else ""


def elementwise(b, shape=None):
    shape = shape or b.next_shape()
    by_hand = b.everyone and b.chance(0.1)
    scope = "shared" if by_hand else None
    plans = []
    for _ in range(b.pick([1, 1, 1, 2])):
        order = slice(None, None, -1 if b.chance(0.08) else 1)
        condition, updates, taken = guard(b, shape), b.chance(0.35), [plan[0] for plan in plans]
        if b.chance(0.15):
            dst = b.destination(shape[order], b.pick(DTYPES))
        else:
            dst = (b.accumulator if updates or condition else b.writable)(shape[order], scope=scope, avoid=taken)
        plans.append((dst, dst.element(INDICES[: len(shape)][order]), condition, updates))
    body = []
    for dst, element, condition, updates in plans:
        dtype = _arithmetic_dtype(b, dst.buffer.dtype)
        value = expression(b, shape, dtype, [plan[0] for plan in plans], scope)
        if body and b.chance(0.5):
            value = Operation("({} - {})", (value, body[-1].dst))
        if updates:
            value = Operation(b.pick(["({} + {})", "({} + {})", "T.max({}, {})"]), (element, value))
        body.append(Assign(element, value, dtype, condition))
    b.emit(Elementwise(shape, tuple(body), b.threads if by_hand else 0))


def serial_sum(b):
    """Sums rows an element at a time, with the serial loop inside the parallel one or around it."""
    src = b.readable(b.next_shape(2))
    axis, index = b.pick([0, 1]), b.fresh("r")
    if src.shape[axis] > 40:
        raise Illegal("too slow")
    shape = (src.shape[1 - axis],)
    dst = b.accumulator(shape, "float32", avoid=[src]).element(["i"])
    term = src.element([index, "i"] if axis == 0 else ["i", index])
    update = Assign(dst, Operation("({} + {})", (dst, term)), "float32")
    loop = Loop(b.pick(["serial", "unroll"]), index, 0, str(src.shape[axis]))
    inner = Elementwise(shape, (replace(loop, body=(update,)),))
    b.emit(inner if b.chance(0.6) else replace(loop, body=(Elementwise(shape, (update,)),)))


def _summing_dtype(b, dtype):
    narrow = dtype in ("int8", "int16", "float8_e4m3fn")
    return dtype if not narrow and b.chance(0.7) else "int32" if "int" in dtype else "float32"


def reduce(b):
    src = b.readable(b.next_shape())
    if None in src.extents:
        src = src.buffer.whole()
    dim, dtype = b.random.randrange(len(src.shape)), _summing_dtype(b, src.buffer.dtype)
    bitwise = ["bitand", "bitor", "bitxor"] if "int" in dtype else []
    kind = b.pick(["sum", "sum", "sum", "max", "max", "min", "absmax", "abssum", *bitwise])
    kept = (1,) if len(src.shape) == 1 or b.chance(0.15) else ()
    shape, clear = (*src.shape[:dim], *kept, *src.shape[dim + 1 :]), kind == "abssum" or b.chance(0.6)
    dst = (b.writable if clear else b.accumulator)(shape, dtype, avoid=[src])
    b.emit(Reduce(kind, src, dst, dim, clear))


def reducer(b):
    shape, dtype = b.next_shape(), b.pick(["float32", "float32", "int32"])
    index, size = b.pick([*zip(INDICES, shape, strict=False), ("0", 1)])
    value = expression(b, shape, dtype, depth=1)
    dst = b.written(b.tile((size,), dtype, "fragment").whole()).buffer
    b.emit(Reducer(b.fresh("r"), b.pick(["sum", "sum", "max", "min"]), shape, index, value, dst, b.chance(0.5)))


def scan(b):
    src = b.readable(b.next_shape(b.pick([1, 2, 2])), b.pick(["float32", "float32", "int32", "float16"]))
    in_place = src.buffer.storage not in b.constant and b.chance(0.5)
    dst = b.written(src) if in_place else b.writable(src.shape, src.buffer.dtype, avoid=[src])
    if None in src.extents + dst.extents:
        raise Illegal("`dim` would be ambiguous")
    b.emit(Scan(b.pick(["sum", "sum", "max"]), src, dst, b.random.randrange(len(src.shape)), b.chance(0.3)))


def gemm(b):
    dtype, accumulator = b.pick(_PRODUCTS)
    odd = b.chance(b.oddness / 2)
    m = b.pick([5, 8, 24, 40, 48] if odd else [16, 32, 64, 64, 64, 128] if b.threads >= 128 else [16, 32, 64])
    n = b.pick([7, 8, 12, 24, 40] if odd else [16, 16, 32, 32, 48, 64])
    k = b.pick([3, 8, 16, 24] if odd else [32, 64] if dtype in ("int8", "float8_e4m3fn") else [16, 32, 32, 64])
    if b.small:
        m, n, k = min(m, 64), min(n, 32), min(k, 32)
    transpose_a, transpose_b = b.chance(0.2), b.chance(0.5)
    earlier = [tile for tile in b.unread if len(tile.shape) == 2 and max(tile.shape) <= 128]
    if earlier and b.chance(0.5):
        result = b.read(b.pick(earlier).whole())
        a = b.tile(result.shape, dtype, b.pick(["fragment", "fragment", "shared"])).whole()
        b.emit(Copy(result, a))
        m, k = a.shape[::-1] if transpose_a else a.shape
    else:
        a = b.readable((k, m) if transpose_a else (m, k), dtype, "shared" if b.chance(0.8) else "fragment")
    right = b.readable((n, k) if transpose_b else (k, n), dtype, "shared" if b.chance(0.88) else "fragment")
    clear = b.pick(["", "", "", "True", f"{b.pick(list(b.names))} == 0"])
    c = (b.writable if clear == "True" else b.accumulator)((m, n), accumulator, "fragment", avoid=[a, right])
    b.emit(Gemm(a, right, c, transpose_a, transpose_b, b.pick(["", "", "FullRow", "FullRow", "FullCol"]), clear))


def atomic(b):
    shape, dtype = b.next_shape(), b.pick(["float32", "float32", "int32", "float16", "bfloat16"])
    combiner = b.pick(["add", "add", "add", "max", "min"]) if dtype in ("float32", "int32") else "add"
    if b.chance(0.5):
        src = b.readable(shape, dtype)
        b.emit(AtomicTile(combiner, src, b.destination(shape, dtype, shared_by_blocks=True)))
        return
    bins = b.accumulator((7,), dtype, "shared") if b.chance(0.5) else b.destination((7,), dtype, shared_by_blocks=True)
    dst = bins.element([f"{b.pick(INDICES[: len(shape)])} % 7"])
    value = expression(b, shape, dtype, [bins], depth=1)
    b.emit(Elementwise(shape, (Assign(dst, value, dtype, guard(b, shape), combiner),)))


def interleave(b, chains):
    """Add the statements of several lists, each list in its order, and otherwise in any."""
    chains = [list(chain) for chain in chains]
    while chains := [chain for chain in chains if chain]:
        b.emit(b.pick(chains).pop(0))


def staged_stores(b, tiles, dtype):
    """Tiles of one shape leave in any order: directly, through shared tiles of their own, or through the same one."""
    chains, stages = [], []
    for tile in tiles:
        out, way = b.destination(tile.shape, dtype), b.pick(["own"] * 6 + ["computed", "reused", "direct"])
        if way == "direct":
            chains.append([Copy(b.read(tile), b.cornered(out, tile))])
            continue
        reused = way == "reused" and bool(stages)
        stage = stages[-1] if reused else b.tile(tile.shape, dtype, "shared").whole()
        stages.append(stage)
        first = Copy(b.read(tile), stage)
        if way == "computed":
            own = INDICES[: len(tile.shape)]
            doubled = Operation("({} * {})", (tile.element(own), Number("2")))
            first = Elementwise(tile.shape, (Assign(stage.element(own), doubled, "float32"),))
        chain = [first, Copy(stage, b.cornered(out, stage))]
        if reused:
            next(each for each in chains if each[-1].src == stage).extend(chain)
        else:
            chains.append(chain)
    interleave(b, chains)


def twins(b):
    """Tiles that differ only in their names, set and stored in any order."""
    shape, dtype, scope = b.shape(), b.pick(DTYPES), b.pick(["fragment", "fragment", "shared"])
    tiles = [b.tile(shape, dtype, scope).whole() for _ in range(2)]
    chains = [
        [Copy(b.source(shape, dtype), tile) if b.chance(0.7) else Fill(tile, b.pick(["0", "bx + 1"]))] for tile in tiles
    ]
    interleave(b, chains)
    if b.chance(0.4):
        own, (first, second) = INDICES[: len(shape)], b.random.sample(tiles, 2)
        value = Operation("({} - {})", (second.element(own), first.element(own)))
        b.emit(Elementwise(shape, (Assign(first.element(own), value, "float32"),)))
    staged_stores(b, tiles, dtype)


def crowded(b):
    """Fragments that one loop reads in several patterns, in a kernel that leaves too little room to convert them."""
    size = b.pick([32, 32, 48])
    shape, patterns = (size, size), [("j", "i"), ("j", "i"), (f"({size - 1} - i)", "j"), ("i", f"(j + 1) % {size}")]
    value = Number("1")
    for _ in range(b.pick([1, 2, 2])):
        tile = b.loaded(shape, b.pick(["float32", "int32", "bfloat16"]), "fragment")
        term = Operation("({} - {})", (tile.element(("i", "j")), tile.element(b.pick(patterns))))
        value = Operation("({} + {})", (value, term))
    dst = b.written(b.tile(shape, "float32", "fragment").whole())
    b.emit(Elementwise(shape, (Assign(dst.element(b.pick([("i", "j"), ("j", "i")])), value, "float32"),)))
    b.launch = replace(b.launch, spare=b.pick([1024, 1536, 3072]))
