"""`tilelang.carver`'s templates. Each is a plainly written kernel, whose tiles the estimate ranks as for `auto`."""

# mypy: disable-error-code="valid-type"
import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from .. import language as T
from ..runtime.launch.blame import at_caller, entry_point
from ..runtime.tuning.autotune import AutoTuner
from .carver import auto_infer_current_arch


@dataclass(frozen=True)
class NoRasterization:
    """The blocks run in the grid's own order."""


@dataclass(frozen=True)
class Rasterization2DColumn:
    panel_width: int = 4


@dataclass(frozen=True)
class Rasterization2DRow:
    panel_width: int = 4


@dataclass
class Hint:
    """A tile. `block` is what a block computes, `warp` what each of its warps does, and `thread` counts its threads."""

    block: list[int] = field(default_factory=list)
    warp: list[int] = field(default_factory=list)
    thread: list[int] = field(default_factory=list)
    rstep: list[int] = field(default_factory=list)  #: The step along each axis that is reduced.
    reduce_thread: list[int] = field(default_factory=list)  #: The threads along those.
    pipeline_stage: int = 1
    rasterization_plan: Any = NoRasterization()
    use_tc: bool = False
    use_async: bool = False
    arch: Any = field(default=None, repr=False)
    seconds: float = 0  #: The estimate.

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arch"}


@dataclass
class BaseTemplate:
    _tiles: ClassVar[tuple[str, ...]]  # The parameters of `_kernel` that are left to `auto`.

    def __post_init__(self) -> None:
        self.arch: Any = None
        for name, value in self.params_as_dict().items():
            sizes = value if name == "shape" and value else [value]
            if value is None or not all(size > 0 for size in sizes if type(size) is int):
                raise at_caller(f"{type(self).__name__} needs a positive {name}, but it is {value}")

    def with_arch(self, arch: Any) -> Self:
        self.arch = arch
        return self

    def has_arch(self) -> bool:
        return self.arch is not None

    def params_as_dict(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}

    def equivalent_function(self) -> Any:
        """The `T.prim_func`, with middling tiles."""
        return self._kernel()

    @entry_point
    def get_hardware_aware_configs(self, arch: Any = None, topk: int = 10) -> list[Hint]:
        """At most `topk` tiles, the fastest by the estimate first."""
        arch = arch or self.arch or auto_infer_current_arch()
        if not hasattr(arch, "target"):
            raise at_caller(f"{arch!r} is not one of carver's architectures", fix='write with_arch(CUDA("sm_90a"))')
        tuner = AutoTuner(self._kernel, dict.fromkeys(self._tiles, "auto")).set_compile_args(target=arch.target)
        hints = []
        for tile, forecast in tuner.rank(topk):
            hint = self._hint(tile["threads"] // arch.warp_size, **tile)
            hints.append(dataclasses.replace(hint, arch=arch, seconds=forecast.seconds))
        return hints

    @entry_point
    def recommend_hints(self, topk: int = 10) -> list[Hint]:
        return self.get_hardware_aware_configs(self.arch, topk)

    _kernel: ClassVar[Any]
    _hint: ClassVar[Any]


def _of_gemm(warps: int, rows: int, columns: int, depth: int, stages: int) -> Hint:
    down = math.gcd(warps, rows // 16)
    warp, order = [rows // down, max(1, columns * down // warps)], Rasterization2DColumn(8)
    return Hint([rows, columns], warp, [], [depth], [], stages, order, use_tc=True, use_async=stages > 1)


@dataclass
class MatmulTemplate(BaseTemplate):
    M: Any = None
    N: Any = None
    K: Any = None
    trans_A: bool = False
    trans_B: bool = True
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    with_bias: bool = False  #: It changes no tile.

    _tiles = ("rows", "columns", "depth", "stages", "threads")

    def _kernel(self, rows: int = 128, columns: int = 128, depth: int = 64, stages: int = 2, threads: int = 256) -> Any:
        M, N, K, trans_A, trans_B, dtype = self.M, self.N, self.K, self.trans_A, self.trans_B, self.in_dtype
        out_dtype, accum_dtype = self.out_dtype, self.accum_dtype
        left, right = slice(None, None, -1 if trans_A else 1), slice(None, None, -1 if trans_B else 1)

        @T.prim_func
        def matmul(
            A: T.Tensor((M, K)[left], dtype), B: T.Tensor((K, N)[right], dtype), C: T.Tensor((M, N), out_dtype)
        ) -> None:
            with T.Kernel(T.ceildiv(N, columns), T.ceildiv(M, rows), threads=threads) as (bx, by):
                a, b = T.alloc_shared((rows, depth)[left], dtype), T.alloc_shared((depth, columns)[right], dtype)
                c = T.alloc_fragment((rows, columns), accum_dtype)
                T.use_swizzle(8)
                T.clear(c)
                for k in T.Pipelined(T.ceildiv(K, depth), num_stages=stages):
                    T.copy(A[(by * rows, k * depth)[left]], a)
                    T.copy(B[(k * depth, bx * columns)[right]], b)
                    T.gemm(a, b, c, transpose_A=trans_A, transpose_B=trans_B)
                T.copy(c, C[by * rows, bx * columns])

        return matmul

    def _hint(self, warps: int, rows: int, columns: int, depth: int, stages: int, threads: int) -> Hint:
        return _of_gemm(warps, rows, columns, depth, stages)


@dataclass
class FlashAttentionTemplate(BaseTemplate):
    """A hint's `block` has the queries and the keys of a tile of scores."""

    batch_size: int = 1
    num_heads: int = 1
    head_dim: int = 1
    seq_length: int = 1
    seq_kv_length: int = 1
    is_causal: bool = False
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"

    _tiles = ("rows", "columns", "stages", "threads")

    def _kernel(self, rows: int = 64, columns: int = 64, stages: int = 2, threads: int = 128) -> Any:
        heads, length, keys, dtype = (
            self.batch_size * self.num_heads,
            self.seq_length,
            self.seq_kv_length,
            self.in_dtype,
        )
        dim, is_causal, by_rows = -(-self.head_dim // 16) * 16, self.is_causal, T.GemmWarpPolicy.FullRow
        queries, cache, scale = (heads, length, dim), (heads, keys, dim), math.log2(math.e) / math.sqrt(self.head_dim)

        @T.prim_func
        def attention(
            Q: T.Tensor(queries, dtype),
            K: T.Tensor(cache, dtype),
            V: T.Tensor(cache, dtype),
            Out: T.Tensor(queries, dtype),
        ) -> None:
            T.annotate_pass_configs({"tl.enable_fast_math": True})
            with T.Kernel(T.ceildiv(length, rows), heads, threads=threads) as (bx, h):
                q = T.alloc_shared((rows, dim), dtype)
                k, v = T.alloc_shared((columns, dim), dtype), T.alloc_shared((columns, dim), dtype)
                scores, weights = T.alloc_fragment((rows, columns), "float32"), T.alloc_fragment((rows, columns), dtype)
                out = T.alloc_fragment((rows, dim), "float32")
                peak, shrink, total, more = [T.alloc_fragment((rows,), "float32") for _ in range(4)]
                T.copy(Q[h, bx * rows, 0], q)
                T.clear(out)
                T.clear(total)
                T.fill(peak, -T.infinity("float32"))
                seen = T.min(keys, (bx + 1) * rows + keys - length) if is_causal else keys
                for step in T.Pipelined(T.ceildiv(seen, columns), num_stages=stages):
                    T.copy(K[h, step * columns, 0], k)
                    T.gemm(q, k, scores, transpose_B=True, policy=by_rows, clear_accum=True)
                    if is_causal or keys % columns:
                        for i, j in T.Parallel(rows, columns):
                            last = bx * rows + i + keys - length if is_causal else keys - 1
                            scores[i, j] = T.if_then_else(
                                step * columns + j <= last, scores[i, j], -T.infinity("float32")
                            )
                    T.copy(peak, shrink)
                    T.reduce_max(scores, peak, dim=1, clear=False)
                    for i in T.Parallel(rows):
                        shrink[i] = T.exp2((shrink[i] - peak[i]) * scale)
                    for i, j in T.Parallel(rows, columns):
                        scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                    T.reduce_sum(scores, more, dim=1)
                    for i in T.Parallel(rows):
                        total[i] = total[i] * shrink[i] + more[i]
                    for i, j in T.Parallel(rows, dim):
                        out[i, j] *= shrink[i]
                    T.copy(scores, weights)
                    T.copy(V[h, step * columns, 0], v)
                    T.gemm(weights, v, out, policy=by_rows)
                for i, j in T.Parallel(rows, dim):
                    out[i, j] /= total[i]
                T.copy(out, Out[h, bx * rows, 0])

        return attention

    def _hint(self, warps: int, rows: int, columns: int, stages: int, threads: int) -> Hint:
        return _of_gemm(warps, rows, columns, self.head_dim, stages)


def _spread(tile: int, sizes: Sequence[int]) -> list[int]:
    """A run of so many elements as a tile of these axes, the last first."""
    sides = []
    for size in reversed(sizes):
        sides.append(min(tile, size))
        tile = max(1, tile // size)
    return sides[::-1]


def _row_sums(count: int, length: int, dtype: Any, is_weighted: bool, rows: int, step: int, threads: int) -> Any:
    @T.prim_func
    def row_sums(
        X: T.Tensor((count, length), dtype), Weights: T.Tensor((length,), dtype), Y: T.Tensor((count,), dtype)
    ) -> None:
        with T.Kernel(T.ceildiv(count, rows), threads=threads) as bx:
            sums, total = T.alloc_fragment((rows, step), "float32"), T.alloc_fragment((rows,), "float32")
            T.clear(sums)
            for k in T.serial(T.ceildiv(length, step)):
                for i, j in T.Parallel(rows, step):
                    value = T.cast(X[bx * rows + i, k * step + j], "float32")
                    sums[i, j] += value * Weights[k * step + j] if is_weighted else value
            T.reduce_sum(sums, total, dim=1)
            T.copy(total, Y[bx * rows])

    return row_sums


def _of_sums(kept: Sequence[int], reduced: Sequence[int], rows: int, step: int, threads: int) -> Hint:
    down = math.gcd(rows, max(1, threads * 8 // step), threads)  # A thread takes up to 8 neighbours.
    along = _spread(threads // down, reduced)
    return Hint(_spread(rows, kept), [], _spread(down, kept), _spread(step, reduced), along)


@dataclass
class GEMVTemplate(BaseTemplate):
    N: Any = None
    K: Any = None
    trans_B: bool = True
    in_dtype: Any = "float16"
    out_dtype: Any = "float16"
    accum_dtype: Any = "float16"
    with_bias: bool = False

    _tiles = ("rows", "step", "threads")

    def _kernel(self, rows: int = 4, step: int = 512, threads: int = 128) -> Any:
        return _row_sums(self.N, self.K, self.in_dtype, True, rows, step, threads)

    def _hint(self, warps: int, **tile: int) -> Hint:
        return _of_sums([1, self.N], [self.K], **tile)


@dataclass
class GeneralReductionTemplate(BaseTemplate):
    """`structure` has an S for each axis that stays, and an R for each that is reduced."""

    structure: Any = None
    shape: Any = None
    dtype: Any = "float16"

    _tiles = ("rows", "step", "threads")

    def _axes(self, letter: str) -> list[int]:
        letters = "".join(self.structure).upper()
        if len(letters) != len(self.shape) or set(letters) - {"S", "R"}:
            raise at_caller(f"the structure {self.structure!r} needs an S or an R for each axis of {self.shape}")
        return [size for each, size in zip(letters, self.shape, strict=True) if each == letter]

    def _kernel(self, rows: int = 4, step: int = 512, threads: int = 128) -> Any:
        return _row_sums(math.prod(self._axes("S")), math.prod(self._axes("R")), self.dtype, False, rows, step, threads)

    def _hint(self, warps: int, **tile: int) -> Hint:
        return _of_sums(self._axes("S"), self._axes("R"), **tile)


@dataclass
class ElementwiseTemplate(BaseTemplate):
    shape: Any = None
    dtype: Any = "float16"

    _tiles = ("run", "threads")

    def _kernel(self, run: int = 1024, threads: int = 128) -> Any:
        size, dtype = math.prod(self.shape), self.dtype

        @T.prim_func
        def elementwise(X: T.Tensor((size,), dtype), Y: T.Tensor((size,), dtype)) -> None:
            with T.Kernel(T.ceildiv(size, run), threads=threads) as bx:
                for i in T.Parallel(run):
                    Y[bx * run + i] = X[bx * run + i] + 1

        return elementwise

    def _hint(self, warps: int, run: int, threads: int) -> Hint:
        block = _spread(run, self.shape)
        return Hint(block, [], _spread(threads, [*block[:-1], max(1, block[-1] // min(8, max(1, run // threads)))]))
