"""A loop's only store of a tensor overlaps itself, so a later iteration's threads must wait for the earlier one's."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers


def test_the_later_iteration_wins(where):
    @T.prim_func
    def kernel(Out: T.Tensor((256,), "int32")):
        with T.Kernel(1):
            for t in T.serial(3):
                first = t * 64
                for j in T.Parallel(128):
                    Out[first + j] = t

    assert_same(where.call(where.compile(kernel)), (torch.arange(256) // 64).clamp(max=2))


@pytest.mark.parametrize("form", ["table", "named", "carried", "square", "while"])
def test_it_wins_wherever_the_windows_start(where, form):
    starts = [0, 1, 4, 9]

    @T.prim_func
    def kernel(Starts: T.Tensor((4,), "int32"), Out: T.Tensor((137,), "int32")):
        with T.Kernel(1):
            at, turn = T.alloc_var("int32", init=0), T.alloc_var("int32", init=0)
            if form == "while":
                while turn < 4:
                    T.fill(Out[Starts[turn] : Starts[turn] + 128], turn)
                    turn += 1
            else:
                for t in T.serial(4):
                    first = {"named": Starts[t], "carried": at}.get(form, t * t)
                    for j in T.Parallel(128):
                        Out[(Starts[t] if form == "table" else first) + j] = t
                    at += 2 * t + 1

    expected = torch.bucketize(torch.arange(137), torch.tensor(starts), right=True) - 1
    assert_same(where.run(kernel, torch.tensor(starts).int()), expected)


WINDOWS = {
    "two axes": lambda start, t, u, i, j: start * 32 + i * 32 + j,
    "an inner loop": lambda start, t, u, i, j: t * 192 + u * 128 + i * 32 + j,
    "backwards": lambda start, t, u, i, j: start + 127 - i * 32 - j,
    "strided": lambda start, t, u, i, j: start * 2 + (i * 32 + j) * 2,
    "a ring": lambda start, t, u, i, j: (t * 33 + i * 32 + j) % 128,
}


@pytest.mark.parametrize("form", WINDOWS)
def test_it_wins_whatever_the_windows_shape(where, form):
    starts, place = [0, 1, 4, 9], WINDOWS[form]

    @T.prim_func
    def kernel(Starts: T.Tensor((4,), "int32"), Out: T.Tensor((1024,), "int32")):
        with T.Kernel(1):
            for t in T.serial(4):
                for u in T.serial(2):
                    for i, j in T.Parallel(4, 32):
                        Out[place(Starts[t], t, u, i, j)] = t + 1

    out, expected = torch.zeros(2, 1024, dtype=torch.int32)
    for t, u in torch.cartesian_prod(torch.arange(4), torch.arange(2)).tolist():
        expected[place(starts[t], t, u, torch.arange(4)[:, None], torch.arange(32))] = t + 1
    where.run(kernel, torch.tensor(starts).int(), out, outputs=0)
    assert_same(out, expected)


def test_the_later_product_wins(where):
    @T.prim_func
    def kernel(A: T.Tensor((2, 64, 64), "float16"), Out: T.Tensor((96, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            for t in T.serial(2):
                T.copy(A[t, :, :], a)
                T.gemm(a, a, c, clear_accum=True)
                T.copy(c, Out[t * 32, 0])

    a = integers(2, 64, 64, dtype="float16", limit=3)
    first, second = a.float() @ a.float()
    assert_same(where.call(where.compile(kernel), a), torch.cat([first[:32], second]))


BY_THREAD = {
    "a step": lambda start, t, tx: t * 40 + tx,
    "a table": lambda start, t, tx: start + tx,
    "backwards": lambda start, t, tx: start + 127 - tx,
    "runs": lambda start, t, tx: tx * 2 + t,
    "a ring": lambda start, t, tx: (t * 33 + tx) % 128,
}


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("form", BY_THREAD)
def test_it_wins_where_each_thread_stores_its_own_element(where, form, is_guarded):
    starts, place, count = [0, 1, 40, 90], BY_THREAD[form], 100 if is_guarded else 128

    @T.prim_func
    def kernel(Starts: T.Tensor((4,), "int32"), Out: T.Tensor((512,), "int32"), n: T.int32):
        with T.Kernel(1, threads=128):
            swapped = T.get_thread_binding() ^ 1
            for t in T.serial(4):
                if not is_guarded or swapped < n:
                    Out[place(Starts[t], t, swapped)] = t + 1

    out, expected = torch.zeros(2, 512, dtype=torch.int32)
    for t in range(4):
        expected[place(starts[t], t, torch.arange(count))] = t + 1
    where.run(kernel, torch.tensor(starts).int(), out, count, outputs=0)
    assert_same(out, expected)


@pytest.mark.parametrize("place", [lambda t, tx: t * 128 + tx, lambda t, tx: tx * 500 + t], ids=["rows", "columns"])
def test_stores_that_never_meet_need_no_barrier(place):
    @T.prim_func
    def kernel(Out: T.Tensor((500 * 128,), "int32")):
        with T.Kernel(1, threads=128):
            for t in T.serial(500):
                Out[place(t, T.get_thread_binding())] = t

    assert "__syncthreads" not in tilelang.compile(kernel, target="sm_80").get_kernel_source()
