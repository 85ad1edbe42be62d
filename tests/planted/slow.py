"""Eight kernels, each slow for one planted reason, on which the profiler and the estimate are judged.

Each factory gives the slow kernel, and with `cured=True` the same work without that fault. The sizes suit an H100 or
H200. Do not change a kernel to improve a score.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

import tilelang_core as tilelang
import tilelang_core.language as T


def product(cured=False, size=4096):
    stages = 4 if cured else 1

    @T.prim_func
    def product(
        A: T.Tensor((size, size), "float16"), B: T.Tensor((size, size), "float16"), C: T.Tensor((size, size), "float16")
    ):
        with T.Kernel(size // 256, size // 128, threads=256) as (bx, by):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((256, 64), "float16")
            acc = T.alloc_fragment((128, 256), "float32")
            T.clear(acc)
            for k in T.Pipelined(size // 64, num_stages=stages):
                T.copy(A[by * 128, k * 64], a)
                T.copy(B[bx * 256, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            T.copy(acc, C[by * 128, bx * 256])

    return product


def distances(cured=False, size=4096):
    pitch = 33 if cured else 32

    @T.prim_func
    def distances(
        X: T.Tensor((size, 32), "float32"), Y: T.Tensor((size, 32), "float32"), D: T.Tensor((size, size), "float32")
    ):
        with T.Kernel(size // 128, size // 8, threads=128) as (bx, by):
            x = T.alloc_shared((8, 32), "float32")
            y = T.alloc_shared((128 * pitch,), "float32")
            total = T.alloc_local((1,), "float32")
            j = T.get_thread_binding()
            T.copy(X[by * 8, 0], x)
            for row, column in T.Parallel(128, 32):
                y[row * pitch + column] = Y[bx * 128 + row, column]
            for i in T.serial(8):
                total[0] = 0.0
                for k in T.serial(32):
                    total[0] += T.abs(x[i, (k + i) % 32] - y[j * pitch + (k + i) % 32])
                D[by * 8 + i, bx * 128 + j] = total[0]

    return distances


def channel(cured=False, size=1 << 24):
    shape = (16, size) if cured else (size, 16)

    @T.prim_func
    def channel(X: T.Tensor(shape, "float32"), Y: T.Tensor((size,), "float32")):
        with T.Kernel(size // 2048, threads=256) as bx:
            values = T.alloc_fragment((2048,), "float32")
            for i in T.Parallel(2048):
                values[i] = X[3, bx * 2048 + i] if cured else X[bx * 2048 + i, 3]
            for i in T.Parallel(2048):
                values[i] = values[i] * 2 + 1
            T.copy(values, Y[bx * 2048])

    return channel


def smoothing(cured=False, size=2112):
    threads = 512 if cured else 64

    @T.prim_func
    def smoothing(X: T.Tensor((size, 24576), "float32"), Y: T.Tensor((size, 24576), "float32")):
        with T.Kernel(size, threads=threads) as bx:
            row = T.alloc_fragment((24576,), "float32")
            total = T.alloc_fragment((1,), "float32")
            T.copy(X[bx, :], row)
            for _ in T.serial(8):
                T.reduce_sum(row, total, dim=0)
                for j in T.Parallel(24576):
                    row[j] = row[j] * 0.5 + total[0] * (0.5 / 24576)
            T.copy(row, Y[bx, :])

    return smoothing


def decayed(cured=False, size=8192):
    rows, columns, threads = (192, 192, 384) if cured else (128, 256, 256)

    @T.prim_func
    def decayed(
        A: T.Tensor((1536, size), "float16"), B: T.Tensor((3072, size), "float16"), C: T.Tensor((1536, 3072), "float16")
    ):
        with T.Kernel(3072 // columns, 1536 // rows, threads=threads) as (bx, by):
            a = T.alloc_shared((rows, 128), "float16")
            b = T.alloc_shared((columns, 128), "float16")
            acc = T.alloc_fragment((rows, columns), "float32")
            T.clear(acc)
            for k in T.Pipelined(size // 128, num_stages=2):
                T.copy(A[by * rows, k * 128], a)
                T.copy(B[bx * columns, k * 128], b)
                for i, j in T.Parallel(rows, columns):
                    acc[i, j] *= 0.875
                T.gemm(a, b, acc, transpose_B=True, policy=T.GemmWarpPolicy.FullRow)
            T.copy(acc, C[by * rows, bx * columns])

    return decayed


def activated(cured=False, size=8192):
    @T.prim_func
    def activated(
        A: T.Tensor((size, 512), "float16"), B: T.Tensor((size, 512), "float16"), C: T.Tensor((size, size), "float16")
    ):
        with T.Kernel(size // 128, size // 128, threads=256) as (bx, by):
            a = T.alloc_shared((128, 64), "float16")
            b = T.alloc_shared((128, 64), "float16")
            acc = T.alloc_fragment((128, 128), "float32")
            T.clear(acc)
            for k in T.Pipelined(512 // 64, num_stages=4):
                T.copy(A[by * 128, k * 64], a)
                T.copy(B[bx * 128, k * 64], b)
                T.gemm(a, b, acc, transpose_B=True)
            for i, j in T.Parallel(128, 128):
                square = acc[i, j] * acc[i, j] + 1
                acc[i, j] *= T.rsqrt(square) if cured else 1 / T.exp(T.log(square) / 2)
            T.copy(acc, C[by * 128, bx * 128])

    return activated


def segments(cured=False, size=264):
    """It is cured by its inputs: the same rows, in segments of one length."""
    rows = size * 256

    @T.prim_func
    def segments(
        X: T.Tensor((rows, 1024), "float32"), Ends: T.Tensor((size + 1,), "int32"), Y: T.Tensor((size, 1024), "float32")
    ):
        with T.Kernel(size, threads=256) as bx:
            total = T.alloc_fragment((1024,), "float32")
            T.clear(total)
            for row in T.serial(Ends[bx], Ends[bx + 1]):
                for j in T.Parallel(1024):
                    total[j] += X[row, j]
            T.copy(total, Y[bx, :])

    return segments


def histogram(cured=False, size=1 << 22):
    @T.prim_func
    def histogram(X: T.Tensor((size,), "int32"), Counts: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=32):
            for i in T.Parallel(8):
                Counts[i] = 0
        with T.Kernel(size // 4096, threads=256) as bx:
            values = T.alloc_fragment((4096,), "int32")
            T.copy(X[bx * 4096], values)
            if cured:
                hits = T.alloc_fragment((4096,), "int32")
                count = T.alloc_fragment((1,), "int32")
                for bucket in T.serial(8):
                    for i in T.Parallel(4096):
                        hits[i] = T.if_then_else(values[i] & 7 == bucket, 1, 0)
                    T.reduce_sum(hits, count, dim=0)
                    for i in T.Parallel(1):
                        T.atomic_add(Counts[bucket], count[i])
            else:
                for i in T.Parallel(4096):
                    T.atomic_add(Counts[values[i] & 7], 1)

    return histogram


def _ends(count, cured, device):
    """Every segment has 256 rows, or else four have most of them."""
    lengths = torch.full((count,), 256 if cured else 128, device=device)
    if not cured:
        lengths[count // 8 :: count // 4][:4] += 32 * count
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()


def _smoothed(X):
    for _ in range(8):
        X = (X + X.mean(1, keepdim=True)) / 2
    return X


def _decayed(A, B):
    steps = A.shape[1] // 128
    weights = 0.875 ** torch.arange(steps - 1, -1, -1, device=A.device).repeat_interleave(128)
    return (A.float() * weights) @ B.float().T


def _activated(A, B):
    products = A.float() @ B.float().T
    return products * (products * products + 1).rsqrt()


def _segment_sums(X, Ends):
    sums = torch.nn.functional.pad(X.double().cumsum(0), (0, 0, 1, 0))[Ends.long()]
    return sums[1:] - sums[:-1]


class Slow(NamedTuple):
    cause: str
    factory: Callable[..., Any]
    reference: Callable[..., Any]
    marks: tuple[str, ...]  #: Text of each line that counts as the place of the cause.

    def compile(self, target=None, **options):
        return tilelang.compile(self.factory(**options), out_idx=-1, target=target)

    def inputs(self, kernel, device, cured=False):
        def make(param):
            shape = [int(size) for size in param.shape]
            if param.name == "Ends":
                return _ends(shape[0] - 1, cured, device)
            dtype = getattr(torch, str(param.dtype).removeprefix("torch."))
            return (torch.randn(shape, device=device) * (1 if dtype.is_floating_point else 1000)).to(dtype)

        return [make(param) for param in kernel.params[:-1]]

    def is_named_by(self, found):
        """Whether a profile or an estimate gives the cause and one of its lines."""
        words = {"one stage": "stages", "strided loads": "strided", "slow epilogue": "epilogue"}
        word = words.get(self.cause, self.cause.removeprefix("contended "))
        return found.cause == word and found.lineno in self.lines

    @property
    def lines(self):
        """The numbers, in this file, of the lines that count."""
        source, first = inspect.getsourcelines(self.factory)
        found = {first + at for at, line in enumerate(source) if any(mark in line for mark in self.marks)}
        assert len(found) == len(self.marks), self.cause
        return found


SLOW = [
    Slow("one stage", product, lambda A, B: A.float() @ B.float().T, ("T.Pipelined", "T.copy(A", "T.copy(B")),
    Slow("bank conflicts", distances, lambda X, Y: torch.cdist(X, Y, p=1), ("total[0] +=",)),
    Slow("strided loads", channel, lambda X: (X[3] if len(X) == 16 else X[:, 3]) * 2 + 1, ("values[i] = X",)),
    Slow("spills", smoothing, _smoothed, ("row = T.alloc", "T.reduce_sum", "row[j] = ")),
    Slow("partial wave", decayed, _decayed, ("T.Kernel",)),
    Slow("slow epilogue", activated, _activated, ("T.Parallel", "T.log")),
    Slow("uneven blocks", segments, _segment_sums, ("T.serial",)),
    Slow("contended atomics", histogram, lambda X: torch.bincount(X & 7, minlength=8), ("Counts[values[i]",)),
]
