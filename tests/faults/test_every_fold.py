"""Reductions, reducers and atomics."""

import functools
import math
import operator

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers

FOLDS = {
    "sum": operator.add,
    "max": torch.maximum,
    "min": torch.minimum,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
}
ALLOCATORS = {"s": T.alloc_shared, "f": T.alloc_fragment}


@pytest.mark.parametrize(
    ("kind", "dtype", "shape", "dim", "scopes", "clear"),
    [
        ("sum", "float32", (33, 7), 0, "ff", False),
        ("sum", "bfloat16", (4, 64), 1, "sf", False),
        ("max", "float16", (3, 5, 40), 1, "fs", True),
        ("max", "int8", (300,), 0, "ss", False),
        ("min", "int64", (64, 6), 0, "ff", True),
        ("absmax", "float64", (2, 256), -1, "ff", False),
        ("abssum", "int32", (130, 3), 1, "sf", True),
        ("bitand", "int32", (16, 3), 1, "ff", True),
        ("bitor", "uint8", (3, 48), 0, "ff", False),
        ("bitxor", "int16", (2, 100), 1, "fs", False),
    ],
    ids=str,
)
def test_reductions(where, kind, dtype, shape, dim, scopes, clear):
    a = integers(*shape, dtype=dtype, limit=3 if "sum" in kind else 100)
    old = integers(*a.sum(dim, keepdim=True).shape, dtype=dtype, limit=40)
    kept, options = tuple(old.shape), {} if clear else {"clear": False}

    @T.prim_func
    def kernel(A: T.Tensor(shape, dtype), Old: T.Tensor(kept, dtype), B: T.Tensor(kept, dtype)):
        with T.Kernel(1):
            tile, result = ALLOCATORS[scopes[0]](shape, dtype), ALLOCATORS[scopes[1]](kept, dtype)
            T.copy(A, tile)
            T.copy(Old, result)
            getattr(T, f"reduce_{kind}")(tile, result, dim=dim, **options)
            T.copy(result, B)

    terms = [*(a.abs() if "abs" in kind else a).split(1, dim), *([] if clear else [old])]
    assert_same(where.run(kernel, a, old), functools.reduce(FOLDS[kind.removeprefix("abs")], terms))


def test_max_ignores_nan_unless_asked(where):
    @T.prim_func
    def kernel(A: T.Tensor((4, 64), "float16"), B: T.Tensor((2, 4), "float16")):
        with T.Kernel(1):
            tile = T.alloc_fragment((4, 64), "float16")
            quiet, loud = T.alloc_fragment((4,), "float16"), T.alloc_fragment((4,), "float16")
            T.copy(A, tile)
            T.reduce_max(tile, quiet)
            T.reduce_max(tile, loud, nan_propagate=True)
            T.copy(quiet, B[0, :])
            T.copy(loud, B[1, :])

    a = torch.randn(4, 64).half()
    a[0, 0] = a[1, 37] = a[2, 63] = math.nan
    assert_same(where.run(kernel, a), torch.stack([a.nan_to_num(-math.inf).amax(1), a.amax(1)]))


def test_a_reduction_of_local_arrays(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 6), "float32"), B: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            row, total = T.alloc_local((6,), "float32"), T.alloc_local((1,), "float32")
            T.copy(A[tx, :], row)
            T.reduce_sum(row, total)
            B[tx] = total[0]

    a = integers(64, 6)
    assert_same(where.run(kernel, a), a.sum(1))


@pytest.mark.parametrize("width", [4, 50])
def test_reducers_count_each_iteration_once(where, width):
    """A loop with fewer iterations than threads may be replicated, which must not multiply a sum."""

    @T.prim_func
    def kernel(A: T.Tensor((6, 3 * width), "int32"), B: T.Tensor((3, 6), "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((6, width), "int32")
            old = T.alloc_reducer((6,), "int32", replication="all")
            new, parity = T.alloc_reducer((6,), "int32"), T.alloc_reducer((6,), "int32", op="bitxor")
            sums, parities = T.alloc_fragment((6,), "int32"), T.alloc_fragment((6,), "int32")
            T.clear(old)
            T.reducer_init(new, 1000)
            T.reducer_init(parity)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[0, k * width], tile)
                for i, j in T.Parallel(6, width):
                    old[i] += tile[i, j]
                    T.reducer_update(new[i], tile[i, j] * 2)
                    T.reducer_update(parity[i], tile[i, j])
            T.finalize_reducer(old)
            T.finalize_reducer(new, sums)
            T.finalize_reducer(parity, parities)
            for i in T.Parallel(6):
                B[0, i], B[1, i], B[2, i] = old[i], sums[i], parities[i]

    a = integers(6, 3 * width, dtype="int32", limit=99)
    expected = [a.sum(1), 2 * a.sum(1) + 1000, functools.reduce(operator.xor, a.unbind(1))]
    assert_same(where.run(kernel, a), torch.stack(expected))


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float64", "int32", "int64"])
def test_atomics_on_tiles_and_elements(where, dtype):
    @T.prim_func
    def kernel(A: T.Tensor((3, 8, 32), dtype), B: T.Tensor((4, 7, 24), dtype)):
        with T.Kernel(3) as bx:
            held, staged = T.alloc_fragment((8, 32), dtype), T.alloc_shared((8, 32), dtype)
            T.copy(A[bx, 0, 0], held)
            T.copy(A[bx, 0, 0], staged)
            T.atomic_add(B[0, 0, 0], held)
            T.atomic_add(B[1, 0, 0], staged, use_tma=where.target == "sm_90a" and dtype == "float32")
            for i, j in T.Parallel(8, 32):
                T.atomic_max(B[2, i, j], held[i, j])
                T.atomic_min(B[3, i, j], held[i, j])

    a, b = integers(3, 8, 32, dtype=dtype, limit=30), integers(4, 7, 24, dtype=dtype, limit=30)
    inside = a[:, :7, :24]
    expected = [b[0] + inside.sum(0), b[1] + inside.sum(0), b[2].maximum(inside.amax(0)), b[3].minimum(inside.amin(0))]
    where.run(kernel, a, b, outputs=0)
    assert_same(b, torch.stack(expected))


@pytest.mark.parametrize("order", [None, "acquire", "release", "acq_rel", "seq_cst"])
def test_tickets_are_unique(where, order):
    @T.prim_func
    def kernel(Counter: T.Tensor((1,), "int32"), Tickets: T.Tensor((2, 64), "int32")):
        with T.Kernel(2, threads=64) as bx:
            Tickets[bx, T.get_thread_binding()] = T.atomic_add(Counter[0], 1, memory_order=order, return_prev=True)

    counter = torch.tensor([10], dtype=torch.int32)
    assert_same(where.run(kernel, counter).flatten().sort().values, torch.arange(10, 138))
    assert counter.item() == 138


def test_the_last_block_to_arrive_sees_what_the_others_stored(where):
    @T.prim_func
    def kernel(Arrived: T.Tensor((1,), "int32"), Parts: T.Tensor((4,), "int32"), Total: T.Tensor((1,), "int32")):
        with T.Kernel(4, threads=32) as bx:
            if T.get_thread_binding() == 0:
                Parts[bx] = (bx + 1) * 10
                earlier = T.atomic_add(Arrived[0], 1, memory_order="acq_rel", return_prev=True)
                if earlier == 3:
                    Total[0] = Parts[0] + Parts[1] + Parts[2] + Parts[3]

    assert where.run(kernel, torch.zeros(1, dtype=torch.int32), outputs=2)[1].item() == 100


def test_a_histogram_in_shared_memory(where):
    @T.prim_func
    def kernel(A: T.Tensor((300,), "int32"), B: T.Tensor((2, 10), "int32")):
        with T.Kernel(1):
            counts, bits = T.alloc_shared((10,), "int32"), T.alloc_shared((10,), "int32")
            T.clear(counts)
            T.clear(bits)
            for i in T.Parallel(300):
                T.atomic_add(counts[A[i]], 1)
                T.atomic_or(bits[A[i]], 1 << (i // 10))
            T.copy(counts, B[0, :])
            T.copy(bits, B[1, :])

    a = torch.randint(0, 10, (300,), dtype=torch.int32)
    bits = [sum({1 << (i // 10) for i in range(300) if a[i] == value}) for value in range(10)]
    assert_same(where.run(kernel, a), [a.bincount(minlength=10).tolist(), bits])


@pytest.mark.parametrize(("dtype", "width"), [("float16", 2), ("bfloat16", 2), ("float32", 2), ("float32", 4)])
def test_vector_atomics(where, dtype, width):
    @T.prim_func
    def kernel(A: T.Tensor((3, 64), dtype), B: T.Tensor((64,), dtype)):
        with T.Kernel(3, threads=32) as bx:
            for i in T.Parallel(64 // width):
                getattr(T, f"atomic_addx{width}")(B[i * width], A[bx, i * width])

    a, b = integers(3, 64, dtype=dtype), torch.ones(64, dtype=getattr(torch, dtype))
    where.run(kernel, a, b, outputs=0)
    assert_same(b, a.sum(0) + 1)
