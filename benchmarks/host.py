"""The figures that need no GPU: the cpu target, the simulator, and how compiling grows."""

from __future__ import annotations

import subprocess
import sys
import time
import timeit
import tracemalloc
from collections.abc import Iterator

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.kernels import CATALOGUE

_ATTENTION_MEMORY = r"""
import re, tilelang_core.language
from tilelang_core.kernels import CATALOGUE
megabytes = lambda field: int(re.search(field + r":\s+(\d+)", open("/proc/self/status").read())[1]) // 1024
entry = CATALOGUE["attention"]
entry.factory.get_tir(**entry.small)
before = megabytes("VmRSS")
entry.compile(entry.large, "sm_90a").binary
print(megabytes("VmHWM") - before)
"""


def _chain(steps: int) -> T.PrimFunc:
    """A kernel of `steps` normalisations in a row, each a reduction and a parallel loop."""

    @T.macro
    def normalize(x: T.Buffer, total: T.Buffer, count: int) -> None:
        if count > 1:
            normalize(x, total, count // 2)
            normalize(x, total, count - count // 2)
        else:
            T.reduce_absmax(x, total, dim=1)
            for i, j in T.Parallel(16, 256):
                x[i, j] = x[i, j] / total[i] + 0.5

    @T.prim_func
    def chain(A: T.Tensor((4096, 256), "float32")) -> None:
        with T.Kernel(256) as block:
            x = T.alloc_fragment((16, 256), "float32")
            total = T.alloc_fragment((16,), "float32")
            T.copy(A[block * 16, 0], x)
            normalize(x, total, steps)
            T.copy(x, A[block * 16, 0])

    return chain


def _compile_cost(steps: int) -> tuple[float, float]:
    """Seconds to source, and the megabytes that Python held on the way."""
    start = time.process_time()
    tilelang.compile(_chain(steps), target="sm_90a").get_kernel_source()
    seconds = time.process_time() - start
    tracemalloc.start()
    tilelang.compile(_chain(steps), target="sm_90a").get_kernel_source()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak / 2**20


def measure() -> Iterator[str]:
    tilelang.disable_cache()
    entry = CATALOGUE["gemm"]
    options = {"M": 1024, "N": 1024, "K": 1024, "dtype": "float32", "out_dtype": "float32", "transpose_B": False}
    kernel, (a, b) = entry.compile(options, "cpu"), entry.inputs(options)
    entry.check(options, (a, b), kernel(a, b))
    ours, theirs = (min(timeit.repeat(work, number=1, repeat=10)) for work in (lambda: kernel(a, b), lambda: a @ b))
    yield f"float32 GEMM 1024x1024x1024 on cpu: {ours * 1e3:.1f} ms, {ours / theirs:.1f}x the time of torch.matmul"

    options = {"M": 256, "N": 256, "K": 256}
    kernel, inputs = entry.compile(options, "sm_90a"), entry.inputs(options)
    start = time.process_time()
    entry.check(options, inputs, kernel.simulate(*inputs))
    yield f"GEMM 256x256x256 simulated for sm_90a: {time.process_time() - start:.2f} s"

    (short, small), (long, large) = _compile_cost(10), _compile_cost(100)
    yield f"10 and 100 steps of one kernel to source: {short:.2f} s and {long:.2f} s; {small:.1f} MB and {large:.1f} MB"
    added = subprocess.run([sys.executable, "-c", _ATTENTION_MEMORY], capture_output=True, text=True, check=True)
    yield f"compiling attention to a cubin adds {added.stdout.strip()} MB to the process's peak"
