"""What the cpu target refuses, reports, or leaves to the simulator."""

import concurrent.futures
import linecache
import signal
import threading
import time

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import OutOfBounds, TileError


def line_of(found):
    return linecache.getline(found.filename, found.lineno).strip()


@pytest.mark.parametrize("index", [8, -1, 2**31 - 1, -(2**31)])
@pytest.mark.parametrize("rows", [1, 64])  # On the stack, and on the heap.
def test_an_index_past_a_tile_is_an_error_at_its_line(index, rows):
    @T.prim_func
    def scatter(Where: T.Tensor((50,), "int32"), Y: T.Tensor((50,))):
        with T.Kernel(50) as bx:
            tile = T.alloc_shared((rows, 8), "float32")
            T.clear(tile)
            tile[0, Where[bx]] = 1
            Y[bx] = tile[0, 3]

    kernel = tilelang.compile(scatter, out_idx=1, target="cpu")
    where = torch.full((50,), 3, dtype=torch.int32)
    with pytest.raises(OutOfBounds, match=rf"{index} on axis 1 .*`tile`.*\({rows}, 8\)") as caught:
        kernel(where.index_fill(0, torch.tensor(31), index))
    assert line_of(caught.value) == "tile[0, Where[bx]] = 1"
    assert kernel(where).tolist() == [1] * 50


def test_a_gemm_slice_past_its_tile_is_an_error():
    @T.prim_func
    def product(first: T.int32, C: T.Tensor((16, 16))):
        with T.Kernel(1):
            a = T.alloc_shared((32, 16), "float32")
            c = T.alloc_fragment((16, 16), "float32")
            T.fill(a, 1)
            T.gemm(a[first : first + 16, :], a[0:16, :], c, clear_accum=True)
            T.copy(c, C)

    kernel = tilelang.compile(product, out_idx=1, target="cpu")
    assert kernel(16).eq(16).all()
    with pytest.raises(OutOfBounds, match="32 on axis 0"):
        kernel(17)


def test_a_failed_assertion_names_its_line():
    @T.prim_func
    def positive(X: T.Tensor((64,))):
        with T.Kernel(1):
            for i in T.Parallel(64):
                T.device_assert(X[i] > 0, "X must be positive")

    kernel = tilelang.compile(positive, target="cpu")
    kernel(torch.ones(64))
    with pytest.raises(TileError, match="X must be positive") as caught:
        kernel(torch.arange(64.0))
    assert line_of(caught.value).startswith("T.device_assert")


def test_external_code_is_refused():
    @T.prim_func
    def external(X: T.Tensor((1,))):
        with T.Kernel(1):
            X[0] = T.call_extern("float32", "mine", X[0])

    with pytest.raises(TileError, match="mine") as caught:
        tilelang.compile(external, target="cpu")(torch.zeros(1))
    assert "call_extern" in line_of(caught.value)


def by_thread():
    @T.prim_func
    def kernel(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            Y[tx] = tx

    return kernel, "Y[tx] = tx", list(range(32))


def by_every_thread():
    @T.prim_func
    def kernel(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            T.atomic_add(Y[0], 1)

    return kernel, "T.atomic_add(Y[0], 1)", [32] + [0] * 31


def by_private_state():
    @T.prim_func
    def kernel(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            seen = T.alloc_var("int32")
            for i in T.Parallel(32):
                seen += 1
                Y[i] = seen

    return kernel, "seen += 1", [1] * 32


@pytest.mark.parametrize("case", [by_thread, by_every_thread, by_private_state])
def test_a_kernel_that_tells_threads_apart_is_simulated(case):
    func, line, expected = case()
    kernel, y = tilelang.compile(func, target="cpu"), torch.zeros(32, dtype=torch.int32)
    kernel(y)
    assert y.tolist() == expected
    assert [line_of(remark) for remark in kernel.remarks if "simulator" in remark.message] == [line]


def test_an_unused_thread_index_changes_nothing():
    @T.prim_func
    def count(Y: T.Tensor((32,), "int32")):
        with T.Kernel(1):
            lane = T.get_thread_binding() % 32  # noqa: F841
            for i in T.Parallel(32):
                Y[i] = i

    kernel = tilelang.compile(count, out_idx=0, target="cpu")
    assert kernel().tolist() == list(range(32))
    assert not kernel.remarks


@pytest.mark.parametrize("receiver", [threading.main_thread, threading.current_thread])
def test_an_endless_kernel_can_be_interrupted(receiver):
    """The system may give a process's signal to any of its threads."""

    @T.prim_func
    def spin(Flag: T.Tensor((3,), "int32")):
        with T.Kernel(4):
            Flag[2] = 1
            while Flag[0] == 0:
                T.evaluate(0)
            Flag[1] = 7

    def interrupt():
        while not flag[2]:
            time.sleep(0.01)
        time.sleep(0.1)
        signal.pthread_kill(receiver().ident, signal.SIGINT)
        if not over.wait(120):
            flag[0] = 1

    kernel, over = tilelang.compile(spin, target="cpu"), threading.Event()
    flag = torch.tensor([1, 0, 0], dtype=torch.int32)
    kernel(flag)
    assert flag[1] == 7
    flag.zero_()
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        kernel(flag)
    over.set()
    assert flag[:2].tolist() == [0, 0]


def test_launches_leave_no_more_threads_than_one_needs():
    @T.prim_func
    def count(Y: T.Tensor((64,), "int32")):
        with T.Kernel(64) as bx:
            Y[bx] += 1

    kernel, y = tilelang.compile(count, target="cpu"), torch.zeros(64, dtype=torch.int32)
    before = threading.active_count()
    for _ in range(5000):
        kernel(y)
    assert y.tolist() == [5000] * 64
    assert threading.active_count() <= before + torch.get_num_threads()


def test_several_threads_compile_and_launch_at_once():
    def run(step):
        @T.prim_func
        def count(Y: T.Tensor((64, 64), "int32")):
            with T.Kernel(64) as bx:
                for i in T.Parallel(64):
                    Y[bx, i] = (bx * 64 + i) * step

        kernel = tilelang.compile(count, out_idx=0, target="cpu")
        return all(torch.equal(kernel().flatten(), torch.arange(4096, dtype=torch.int32) * step) for _ in range(20))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(1, 9)))


def test_the_source_is_linked_to_lines():
    @T.prim_func
    def halve(X: T.Tensor((64,))):
        with T.Kernel(1):
            for i in T.Parallel(64):
                X[i] = X[i] * 0.5

    kernel = tilelang.compile(halve, target="cpu")
    lines = zip(kernel.get_kernel_source().splitlines(), kernel.source_origins, strict=True)
    assert [linecache.getline(*origin).strip() for text, origin in lines if "fmul" in text] == ["X[i] = X[i] * 0.5"]
