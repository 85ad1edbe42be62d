"""A whole generated kernel: its source text, its inputs, and what the model says that it leaves in them."""

import functools
import math
import re
import zlib
from dataclasses import dataclass, replace

import numpy as np

from tilelang_core.runtime.compiling.targets import resolve

from .model import Buffer, Illegal, State
from .statements.base import REFUSED, indented, lines_of, run_all, simpler_bodies
from .statements.roles import Roles

#: Numbers from 0 to 3 that a kernel reads for offsets, conditions and loop lengths.
TABLE = Buffer("Table", "global", (16,), "int32")


@functools.lru_cache(maxsize=256)
def _initial(seed, buffer):
    if buffer.values:
        return np.reshape(buffer.values, buffer.shape)
    random = np.random.default_rng([seed, zlib.crc32(buffer.name.encode())])
    if buffer.name == TABLE.name:
        return random.integers(0, 4, buffer.shape)
    if buffer.name.startswith("Out"):
        # Unlike most results, so that a store that is missing, or one too many, shows.
        return random.choice([-112, -96, 96, 112], buffer.shape)
    return random.integers(-3, 4, buffer.shape)


def strides_of(buffer):
    padded = (*buffer.shape[:-1], buffer.shape[-1] + buffer.padding)
    return tuple(math.prod(padded[axis + 1 :]) for axis in range(len(padded)))


def _parameter(buffer):
    sizes = [f"{buffer.name}_{axis}" if axis in buffer.dynamic else size for axis, size in enumerate(buffer.shape)]
    shape = str(tuple(sizes)).replace("'", "")
    if buffer.padding:
        return f'{buffer.name}: T.StridedTensor({shape}, {strides_of(buffer)}, "{buffer.dtype}"),'
    return f'{buffer.name}: T.Tensor({shape}, "{buffer.dtype}"),'


def _allocation(buffer):
    if buffer.base:
        return f"{buffer.name} = T.reshape({buffer.base.name}, {buffer.shape})"
    return f'{buffer.name} = T.alloc_{buffer.scope}({buffer.shape}, "{buffer.dtype}")'


@dataclass(frozen=True)
class Program:
    seed: int
    grid: tuple
    threads: int
    count: int  #: The value of the kernel's one scalar parameter.
    pass_configs: tuple  #: The keys that are switched on.
    theme: str  #: The move that it was built around.
    buffers: tuple = ()
    body: tuple = ()
    spare: int = 0  #: If it is set, one more tile takes all of the target's shared memory but so many bytes.
    ballast: int = 0  #: That tile's words, once the target is known.

    @functools.cached_property
    def _used(self):
        words = set(re.findall(r"\w+", "\n".join(lines_of(self.body))))
        words |= {buffer.storage.name for buffer in self.buffers if buffer.name in words}
        return [buffer for buffer in (TABLE, *self.buffers) if buffer.name in words]

    @property
    def tensors(self):
        return [buffer for buffer in self._used if buffer.scope == "global"]

    def on(self, target):
        """The same program, in the form that this target can run."""
        body = tuple(each.on(target) if isinstance(each, Roles) else each for each in self.body)
        is_crowded = self.spare and target != "cpu"
        return replace(self, body=body, ballast=(resolve(target).shared_bytes - self.spare) // 4 if is_crowded else 0)

    def refused_lines(self):
        """The numbers of the lines at one of which the compiler must refuse the kernel. Most kernels have none."""
        return [number for number, line in enumerate(self.source().splitlines(), 1) if line.endswith(REFUSED)]

    def source(self):
        """A module that defines `kernel` and `pass_configs`."""
        sizes = [f"{buffer.name}_{axis}" for buffer in self.tensors for axis in buffer.dynamic]
        tiles = [buffer for buffer in self._used if buffer.scope != "global"]
        body = [
            *(["T.use_swizzle(2)", f"bx = x + {self.grid[0]} * y"] if len(self.grid) == 2 else []),
            "tx = T.get_thread_binding()",
            *map(_allocation, tiles),
            *(f"T.annotate_layout({{{tile.name}: {tile.layout}}})" for tile in tiles if tile.layout),
            *[f'ballast = T.alloc_shared(({self.ballast},), "int32")', "ballast[tx] = tx"] * bool(self.ballast),
            *lines_of(self.body),
            *["T.device_assert(ballast[tx] == tx)"] * bool(self.ballast),
        ]
        swizzles = any("make_swizzled" in tile.layout for tile in tiles)
        blocks = "(x, y)" if len(self.grid) == 2 else "bx"
        launch = f"with T.Kernel({', '.join(map(str, self.grid))}, threads={self.threads}) as {blocks}:"
        lines = [
            "import tilelang_core.language as T",
            *["from tilelang_core.layout import make_swizzled_layout"] * swizzles,
            "",
            f"pass_configs = {dict.fromkeys(self.pass_configs, True)}",
            *(f'{size} = T.dynamic("{size}")' for size in sizes),
            "",
            "@T.prim_func",
            "def kernel(",
            *indented([*map(_parameter, self.tensors), "count: T.int32,"]),
            "):",
            *indented([launch, *indented(body)]),
        ]
        return "\n".join(lines) + "\n"

    def initial(self):
        return {buffer.name: _initial(self.seed, buffer).astype(np.float64) for buffer in self.tensors}

    @functools.cached_property
    def expected(self):
        """Each tensor after the kernel. Raises `Illegal` if the program has no single right answer."""
        tensors, mass = self.initial(), {}
        threads = np.arange(self.threads).reshape(-1, 1, 1, 1)
        for block in range(math.prod(self.grid)):
            tiles = {tile.name: np.full(tile.shape, np.nan) for tile in self._used if tile.scope != "global"}
            scalars = {"bx": block, "count": self.count, "tx": threads}
            scalars["y"], scalars["x"] = divmod(block, self.grid[0])
            run_all(self.body, State({**tensors, **tiles}, scalars, threads >= 0, mass))
        return tensors

    def is_legal(self):
        try:
            return self.expected is not None
        except Illegal:
            return False

    def simpler(self):
        """Programs with one thing less. Some are illegal."""
        yield from (replace(self, body=body) for body in simpler_bodies(self.body))
        if self.pass_configs:
            yield replace(self, pass_configs=())
        for tile in self._used:
            if tile.layout:
                plain = tuple(replace(other, layout="") if other == tile else other for other in self.buffers)
                yield replace(self, buffers=plain)
