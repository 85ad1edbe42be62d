"""What a launch or a device compiler could not do is refused at the user's line, with no GPU."""

import signal
import threading

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError
from tilelang_core.runtime.compiling import code_size
from tilelang_core.targets.backends import backend_for


def gridded(grid, size=4, threads=32, together=False, **options):
    @T.prim_func
    def main(A: T.Tensor((size,), "int8")):
        with T.Kernel(*grid, threads=threads, **options):
            if together:
                T.sync_grid()
            if T.get_thread_binding() == 0:
                T.evaluate(A[0])

    return main


@pytest.mark.parametrize(
    ("target", "grid"), [("sm_80", (1, 65536)), ("sm_90a", (2, 2, 70000)), ("gfx942", (2**26,)), ("gfx942", (1, 10**5))]
)
def test_a_constant_grid_is_refused_by_the_compile(target, grid):
    with pytest.raises(TileError, match=r"(?s)larger than the device's limit.*with T.Kernel"):
        tilelang.compile(gridded(grid, threads=64), target=target)


def test_the_cpu_has_no_such_limits():
    b = torch.zeros(10**6)
    tilelang.compile(large("fragment"), target="cpu").simulate(b, b, after="bind_target")
    assert b.nonzero().flatten().tolist() == list(range(1000))
    tilelang.compile(gridded((1, 65536)), target="cpu").simulate(torch.zeros(4, dtype=torch.int8), blocks=1)


N = T.dynamic("n")
FAST = {"tl.enable_fast_math": True}


@pytest.mark.parametrize(
    ("grid", "options", "good", "bad", "words"),
    [
        ((1, N), {}, 65535, 65536, "larger than the device's limit"),
        ((N,), {"cluster_dims": 2}, 4, 3, "does not divide into clusters"),
        ((N,), {"together": True, "threads": 1024}, 2, 265, "all 265 blocks resident.*at most 264"),
    ],
)
def test_a_run_time_grid_is_refused_by_the_simulator(grid, options, good, bad, words):
    kernel = tilelang.compile(gridded(grid, N, **options), target="sm_90a")
    kernel.simulate(torch.zeros(good, dtype=torch.int8), blocks=2)
    if kernel.runnable and tilelang.device_info().multiprocessors != 132:
        pytest.skip("the limit is that of the attached GPU")
    with pytest.raises(TileError, match=f"(?s){words}.*with T.Kernel"):
        kernel.simulate(torch.zeros(bad, dtype=torch.int8))


def large(kind):
    @T.prim_func
    def main(A: T.Tensor((10**6,)), B: T.Tensor((10**6,))):
        with T.Kernel(1, threads=128):
            if kind == "fragment":
                tile = T.alloc_fragment((1000, 1000), "float32")
                T.fill(tile, 1)
                T.copy(tile[0, :], B[:1000])
            elif kind == "local":
                array = T.alloc_local((10**6,), "float32")
                T.copy(A, array)
                T.copy(array, B)
            elif kind == "unroll":
                for i in T.unroll(1000):
                    for j in T.unroll(1000):
                        B[i * 1000 + j] = i
            elif kind == "factor":
                for k in T.unroll(10**6, unroll_factor=10**5):
                    B[k] = A[k * 7 % 10**6]
            else:
                for start in (0, 1, 2, 3, 4):
                    part = T.alloc_fragment((400000,), "float32")
                    T.copy(A[start * 4], part)
                    T.copy(part, B[start * 4])

    return main


@pytest.mark.parametrize("target", ["sm_90a", "gfx942"])
@pytest.mark.parametrize(
    ("kind", "line"),
    [("fragment", "7813 for each.*tile = "), ("local", "4000000 bytes.*array = "), ("many", "minutes.*T.copy")],
)
def test_a_kernel_that_would_take_minutes_to_build_is_refused(target, kind, line):
    with pytest.raises(TileError, match=f"(?s){line}"):
        tilelang.compile(large(kind), target=target)


def waves(rows, loop=None):
    @T.prim_func
    def main(A: T.Tensor((rows, 128))):
        with T.Kernel(1, threads=128):
            if loop:
                for i in loop(rows):
                    A[i, T.get_thread_binding()] = T.sin(T.float32(i))
            else:
                tile = T.alloc_fragment((rows, 128), "float32")
                for i, j in T.Parallel(rows, 128):
                    tile[i, j] = T.sin(A[i, j])
                T.copy(tile, A)

    return main


def test_exact_functions_count_as_the_code_that_they_become():
    with pytest.raises(TileError, match=r"(?s)would take minutes.*T.Parallel"):
        tilelang.compile(waves(1024), target="sm_90a")
    assert "__sinf" in tilelang.compile(waves(1024), target="sm_90a", pass_configs=FAST).kernel_source
    for configs, is_rolled in ((None, True), (FAST, False)):
        kernel = tilelang.compile(waves(1024, T.unroll), target="sm_90a", pass_configs=configs)
        assert any("not unrolled" in remark.message for remark in kernel.remarks) == is_rolled


def test_too_many_statements_for_the_cpu_are_refused(monkeypatch):
    @T.prim_func
    def main(A: T.Tensor((100,))):
        with T.Kernel(1, threads=1):
            for i in list(range(99)):
                A[i] = A[i + 1]

    monkeypatch.setattr(code_size, "_HEAVIEST_ON_CPU", 500)
    with pytest.raises(TileError, match=r"(?s)LLVM would take minutes.*A\[i\] ="):
        tilelang.compile(main, target="cpu")


@pytest.mark.parametrize(("kind", "kept"), [("unroll", 1), ("factor", 0)])
def test_a_loop_that_is_too_long_to_unroll_stays_a_loop(kind, kept):
    kernel = tilelang.compile(large(kind), target="sm_90a")
    assert sum("not unrolled" in remark.message for remark in kernel.remarks) == 1
    assert kernel.trace[0].ir.count("unroll(") == kept and "#pragma unroll 1\n" in kernel.kernel_source


@pytest.mark.parametrize("target", ["cpu", "sm_80", "gfx942"])
def test_an_interrupt_does_not_wait_for_the_device_compiler(target, empty_cache, monkeypatch):
    kernel, release, ended = tilelang.compile(gridded((1,)), target=target), threading.Event(), threading.Event()

    def build(*args):
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        assert threading.current_thread() is not threading.main_thread()
        release.wait(120)
        ended.set()

    monkeypatch.setattr(backend_for(kernel.target), "build", build)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            kernel.binary  # noqa: B018
        assert not ended.is_set()
    finally:
        release.set()
        signal.signal(signal.SIGINT, previous)
