"""A kernel under construction: its buffers, its open loops, and random operands for the next statement."""

import contextlib
import math
import random
from dataclasses import dataclass, field, replace

from .model import Buffer, Illegal, Region, numpy_dtype, plus
from .program import Program
from .statements.tiles import Copy, Fill

DTYPES = ("float32",) * 6 + ("float16", "bfloat16", "int32") * 3 + ("int8", "int16", "int64", "float64")
_ROUND_SIZES = (8, 16, 16, 32, 32, 64, 64, 128)
_ODD_SIZES = (1, 2, 3, 4, 5, 7, 12, 13, 24, 33, 40, 48, 96, 100)
_SMALL_GRIDS = ((1,),) * 6 + ((2,),) * 5 + ((1, 1), (1, 2))
_GRIDS = ((1,), (1,), (2,), (2,), (2,), (3,), (1, 3), (2, 2), (2, 3))
_LARGE_GRIDS = ((5,), (6,), (2, 3), (3, 2), (4, 2))
_SHARED_BYTES = 40 << 10
_REGISTERS = 200


@dataclass
class Scope:
    header: object  #: The loop or branch, without its body. None for the kernel.
    names: dict  #: The scalars that it defines, and the largest value of each.
    body: list = field(default_factory=list)
    arm: str = "body"

    def closed(self, inner=()):
        body = (*self.body, *inner)
        return (replace(self.header, **{self.arm: body}),) if self.header else body


class Builder:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.seed = seed

    def start(self, theme, threads, small=True, plain=False, large=False):
        """Choose the launch."""
        #: Few blocks, short loops and tiles of a few elements for each thread, which are quick to simulate.
        self.small = small
        #: A product on aligned operands: one odd operand is enough to keep a kernel off the fastest paths.
        self.plain = plain
        #: One that also fills a multiprocessor, for which the compiler makes blocks persistent and pairs them up.
        self.large = large
        grid = self.pick(_LARGE_GRIDS if large else _SMALL_GRIDS if small else _GRIDS)
        configs = self.pick([()] * 6 + [("tl.disable_warp_specialized",), ("tl.disable_tma_lower",)])
        configs += ("tile.multicast",) if large else ()
        self.launch = Program(self.seed, grid, threads, self.random.randint(0, 5), configs, theme)
        self.blocks, self.threads = math.prod(grid), threads
        self.oddness = 0 if plain else self.pick([0, 0.2, 0.6])
        self.buffers = []
        self.scopes = [Scope(None, {"bx": self.blocks - 1})]
        if len(grid) == 2:
            self.scopes[0].names.update(x=grid[0] - 1, y=grid[1] - 1)
        self.unread = []  #: Tiles whose latest values reach no output yet.
        self.hidden = set()  #: Tiles that belong to other threads.
        self.constant = set()  #: Tiles that other threads are reading too.
        self.base = 0  #: The scope that is "outside": the kernel's, or a role's.
        self.everyone = True  #: Whether all the threads of the block come here.
        self.guests = {}  #: Further moves that a body may be filled with, and their weights.
        self.shared_bytes = 0
        self._serial = 0

    def chance(self, probability):
        return self.random.random() < probability

    def fresh(self, stem):
        self._serial += 1
        return f"{stem}{self._serial}"

    @property
    def names(self):
        return {name: largest for scope in self.scopes for name, largest in scope.names.items()}

    @property
    def tiles(self):
        return [buffer for buffer in self.buffers if buffer.scope != "global" and buffer.storage not in self.hidden]

    def program(self):
        body = ()
        for scope in reversed(self.scopes):
            body = scope.closed(body)
        return replace(self.launch, buffers=tuple(self.buffers), body=body)

    def emit(self, statement, outside=False):
        """Add a statement here, or before all the open loops and branches."""
        self.scopes[self.base if outside else -1].body.append(statement)

    @contextlib.contextmanager
    def inside(self, header, names, arm="body"):
        self.scopes.append(Scope(header, names, arm=arm))
        try:
            yield
        finally:
            scope = self.scopes.pop()
        if not scope.body:
            raise Illegal("an empty body")
        self.emit(*scope.closed())

    @contextlib.contextmanager
    def changed(self, **attributes):
        saved = {name: getattr(self, name) for name in attributes}
        vars(self).update(attributes)
        try:
            yield
        finally:
            vars(self).update(saved)

    def attempt(self, move, *arguments):
        """Make a move, and take it back unless the model accepts the program. Return whether it stands."""
        scopes = [(list(scope.body), dict(scope.names)) for scope in self.scopes]
        saved = list(self.buffers), list(self.unread), self.shared_bytes
        with contextlib.suppress(Illegal):
            move(self, *arguments)
            if self.program().is_legal():
                return True
        self.buffers, self.unread, self.shared_bytes = saved
        for scope, (body, names) in zip(self.scopes, scopes, strict=True):
            scope.body, scope.names = body, names
        return False

    def shape(self, rank=None):
        rank = rank or self.pick([1, 1, 2, 2, 2, 2, 2, 2, 3])
        while True:
            shape = tuple(self.pick(_ODD_SIZES if self.chance(self.oddness) else _ROUND_SIZES) for _ in range(rank))
            if rank == 3:
                shape = (self.pick([1, 2, 3, 4]), *shape[1:])
            if rank == 1 and self.chance(0.3):
                shape = (shape[0] * self.pick([4, 8]),)
            if math.prod(shape) <= (min(512, 8 * self.threads) if self.small else min(2048, 32 * self.threads)):
                return shape

    def tile(self, shape, dtype=None, scope=None):
        """A new tile that holds nothing yet."""
        scope, dtype = scope or self.pick(["shared", "fragment"]), dtype or self.pick(DTYPES)
        tile = Buffer(self.fresh(scope[0]), scope, shape, dtype)
        if self.everyone and self.chance(0.06):
            tile = replace(tile, layout=self._layout(tile))
        if scope == "shared":
            stages = math.prod(getattr(open_scope.header, "stages", 0) or 1 for open_scope in self.scopes)
            self.shared_bytes += math.prod(shape) * numpy_dtype(dtype).itemsize * stages
        self.buffers.append(tile)
        elements = sum(math.prod(other.shape) for other in self.tiles if other.scope == "fragment")
        if self.shared_bytes > _SHARED_BYTES or elements > _REGISTERS * self.threads:
            raise Illegal("too large")
        return tile

    def _layout(self, tile):
        if len(tile.shape) != 2:
            return ""
        rows, columns = tile.shape
        if tile.scope == "shared":
            maps = (f"i * {columns + 1} + j", f"i * {columns + 8} + j", f"j * {rows} + i")
            return self.pick(
                [f"T.Layout({tile.shape}, lambda i, j: {self.pick(maps)})", f"make_swizzled_layout({tile.name})"]
            )
        if rows * columns % self.threads or any(size & (size - 1) for size in (*tile.shape, self.threads)):
            return ""
        flat = self.pick([f"(i * {columns} + j)", f"(j * {rows} + i)"])
        return f"T.Fragment({tile.shape}, lambda i, j: ({flat} % {self.threads}, {flat} // {self.threads}))"

    def _start(self, extent, names):
        """The text of a tile's start in a global tensor, and its largest value."""
        text, largest = "0", 0
        for name, most in names.items():
            step = extent if self.chance(0.85) else self.pick([8] if self.plain else [1, 2, 8])
            text, largest = plus(text, name if step == 1 else f"{name} * {step}"), largest + most * step
        shift = self.pick([1, 3, 8]) if self.chance(self.oddness / 2) else 0
        if names and extent > shift and self.chance(0.3):
            shift = -shift
        return plus(text, shift), max(largest + shift, 0)

    def indices(self, values, dtype="int32"):
        """A new tensor of one axis that holds these numbers."""
        self.buffers.append(Buffer(self.fresh("Idx"), "global", (len(values),), dtype, values=tuple(values)))
        return self.buffers[-1]

    def _tensor(self, stem, starts, extents, sizes, dtype):
        buffer = Buffer(self.fresh(stem), "global", tuple(sizes), dtype)
        if self.chance(0.2):
            buffer = replace(buffer, dynamic=tuple(axis for axis in range(len(sizes)) if self.chance(0.6)))
        elif len(sizes) > 1 and self.chance(0.1):
            buffer = replace(buffer, padding=self.pick([16] if self.plain else [1, 8, 16]))
        if self.chance(self.oddness / 6):
            buffer = replace(buffer, offset=self.pick([1, 2, 4]))
        self.buffers.append(buffer)
        return Region(buffer, tuple(starts), tuple(extents))

    def input(self, shape, dtype):
        """The whole of a new input."""
        return self._tensor("In", ["0"] * len(shape), shape, shape, dtype)

    def output(self, shape, dtype):
        """The whole of a new output, which all blocks see."""
        return self._tensor("Out", ["0"] * len(shape), shape, shape, dtype)

    def _size(self, start, extent):
        """A size that the last tile fits, overhangs or falls short of."""
        if self.chance(0.6):
            return start + extent
        cut = self.pick([1, 3, 8, 8, 16, -8]) if self.oddness else self.pick([8, 16, -8])
        return max(start + extent - cut, start + 1, 1)

    def source(self, shape, dtype, outside=False):
        """A region of a new input, which moves with the block and the open loops."""
        names = self.scopes[0].names if outside else self.names
        axes = [{} for _ in shape]
        ignored = self.pick([("bx", "x"), ("bx", "y"), *[("x", "y")] * (not self.large)]) if "x" in names else ()
        for name, largest in names.items():
            if name not in ignored and self.chance(0.85):
                self.pick(axes)[name] = largest
        starts, largest = zip(*(self._start(*axis) for axis in zip(shape, axes, strict=True)), strict=True)
        starts, extents, sizes = list(starts), list(shape), list(map(self._size, largest, shape))
        if self.chance(0.25):
            axis, name = self.pick([0, 0, len(shape) - 1, 0 if self.plain else len(shape)]), self.pick(list(names))
            starts.insert(axis, name), extents.insert(axis, None), sizes.insert(axis, names[name] + 1)
        if math.prod(sizes) > 1 << 19:
            raise Illegal("too large")
        return self._tensor("In", starts, extents, sizes, dtype)

    def destination(self, shape, dtype, shared_by_blocks=False):
        """A region of a new output that no other block or iteration touches, unless it is for atomics."""
        loops = [scope.header.index for scope in self.scopes if getattr(scope.header, "index", "") in scope.names]
        owners = [name for name in ("bx", *loops) if not shared_by_blocks or self.chance(0.3)]
        starts, extents, sizes = ["0"] * len(shape), list(shape), [self._size(0, extent) for extent in shape]
        if owners and self.chance(0.7):
            axis, name = self.random.randrange(len(shape)), owners.pop(0)
            shift = self.pick([1, 8]) if self.chance(self.oddness / 3) else 0
            if name == "bx" and shape[axis] > 8 and self.chance(0.08):
                shift = -8
            starts[axis] = plus(f"{name} * {shape[axis]}", shift)
            sizes[axis] = self._size(self.names[name] * shape[axis] + shift, shape[axis])
        leading = [self.names[name] + 1 for name in owners]
        return self._tensor("Out", owners + starts, [None] * len(owners) + extents, leading + sizes, dtype)

    def cornered(self, region, other):
        """Perhaps the same region, written as a point."""
        trailing = None not in region.extents[-len(other.shape) :] and None not in other.extents
        return replace(region, as_corner=True) if trailing and self.chance(0.5) else region

    def part(self, tile, shape):
        """A random region of this shape in a tile that is large enough."""
        starts, extents = [], (None,) * (len(tile.shape) - len(shape)) + tuple(shape)
        for size, extent in zip(tile.shape, extents, strict=True):
            step = extent or 1
            room, name = size - step, self.pick(list(self.names))
            if room >= step and self.chance(0.35):
                starts.append(f"{name} % {size // step} * {step}".removesuffix(" * 1"))
            else:
                starts.append(str(self.random.randint(0, room) if self.chance(self.oddness) else self.pick([0, room])))
        return Region(tile, tuple(starts), extents)

    def existing(self, shape, dtype=None, scope=None, avoid=(), to_write=False):
        """A region of this shape in some tile, preferably a whole one whose values are still unread; or None."""
        fitting = [
            tile
            for tile in self.tiles
            if len(tile.shape) >= len(shape)
            and all(size >= extent for size, extent in zip(tile.shape[::-1], shape[::-1], strict=False))
            and not (to_write and tile.storage in self.constant)
            and tile.scope != "local"
            and dtype in (None, tile.dtype)
            and scope in (None, tile.scope)
            and tile.storage not in [other.buffer.storage for other in avoid]
        ]
        weights = [(5 if tile.shape == shape else 1) * (3 if tile.storage in self.unread else 1) for tile in fitting]
        return self.part(self.random.choices(fitting, weights)[0], shape) if fitting else None

    def loaded(self, shape, dtype=None, scope=None, outside=False):
        """A new tile, loaded from a new input."""
        dst = self.tile(shape, dtype, scope).whole()
        src = self.source(shape, dst.buffer.dtype if self.plain or self.chance(0.85) else self.pick(DTYPES), outside)
        hints = self.pick([""] * 12 + [", disable_tma=True", ", coalesced_width=1"])
        self.emit(Copy(self.cornered(src, dst), dst, hints), outside)
        return dst

    def readable(self, shape, dtype=None, scope=None, avoid=()):
        """A region that probably holds values."""
        region = self.existing(shape, dtype, scope, avoid) if self.chance(0.65) else None
        if region is None:
            larger = tuple(size * self.pick([1, 2]) for size in shape) if self.chance(0.15) else shape
            region = self.part(self.loaded(larger, dtype, scope, outside=self.chance(0.2)).buffer, shape)
        return self.read(region)

    def read(self, region):
        if region.shape == region.buffer.shape and region.buffer.storage in self.unread:
            self.unread.remove(region.buffer.storage)
        return region

    def written(self, region):
        if region.buffer.storage not in self.unread:
            self.unread.append(region.buffer.storage)
        return region

    def writable(self, shape, dtype=None, scope=None, avoid=()):
        """A region to overwrite."""
        region = self.existing(shape, dtype, scope, avoid, to_write=True) if self.chance(0.3) else None
        return self.written(region or self.tile(shape, dtype, scope).whole())

    def accumulator(self, shape, dtype=None, scope=None, avoid=()):
        """A region to update, which has its first values from before the open loops."""
        region = self.existing(shape, dtype, scope, avoid, to_write=True) if self.chance(0.3) else None
        if region is None and self.chance(0.25):
            region = self.loaded(shape, dtype, scope, outside=True)
        elif region is None:
            region = self.tile(shape, dtype, scope).whole()
            self.emit(Fill(region, self.pick(["0", "0", "0", "1", "-2"])), outside=True)
        return self.written(region)

    def next_shape(self, rank=None):
        """Usually the shape of a tile that is there, or of part of it, so that statements feed each other."""
        tiles = [tile for tile in self.unread * 2 + self.tiles if rank in (None, len(tile.shape))]
        if not tiles or self.chance(0.2):
            return self.shape(rank)
        shape = self.pick(tiles).shape
        if self.chance(0.2):
            cuts = [(size, -(-size // 2), self.random.randint(1, size) if self.oddness else size) for size in shape]
            return tuple(map(self.pick, cuts))
        return shape
