"""A loop that follows a fragment may use the thread's number. No pass may take such a value for the whole tile's."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, line_of, on_nvidia
from tilelang_core import TileError

BY_ROWS = T.GemmWarpPolicy.FullRow
Operand, Square = T.Tensor((64, 32), "float16"), T.Tensor((64, 64), "float32")
N = torch.arange(64)
BY_HALVES = T.Fragment((64, 32), forward_thread_fn=lambda i, j: j // 16 * 64 + i)
Tile = T.Tensor((64, 32), "float32")
THREADS = N[:32] // 16 * 64 + N[:, None]


def squared(a):
    return a.float() @ a.float().T


@on_nvidia
def test_a_sum_goes_where_each_thread_says(where):
    @T.prim_func
    def kernel(A: Operand, Sums: T.Tensor((2, 64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, p = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            half = T.get_thread_binding() // 64
            for _ in T.Pipelined(2, num_stages=2):
                T.copy(A, a)
                T.gemm(a, a, p, transpose_B=True, clear_accum=True, policy=BY_ROWS)
                for i, j in T.Parallel(64, 64):
                    T.atomic_add(Sums[half, i, j], p[i, j])

    where.run(kernel, a := integers(64, 32, dtype="float16"), sums := torch.zeros(2, 64, 64), outputs=0)
    assert_same(sums, torch.stack([2 * squared(a) * (half == N // 32)[:, None] for half in (0, 1)]))


@on_nvidia
def test_a_mask_by_thread_beside_a_conversion(where):
    @T.prim_func
    def kernel(A: Operand, C: Square):
        with T.Kernel(1, threads=128):
            a, tx = T.alloc_shared((64, 32), "float16"), T.get_thread_binding()
            p, g = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.gemm(a, a, g, transpose_B=True, clear_accum=True, policy=BY_ROWS)
            T.gemm(a, a, p, transpose_B=True, clear_accum=True, policy=BY_ROWS)
            for i, j in T.Parallel(64, 64):
                p[i, j] = T.if_then_else(tx < 64, g[63 - i, j], -7)
            T.copy(p, C)

    a = integers(64, 32, dtype="float16")
    assert_same(where.run(kernel, a), torch.where(N[:, None] < 32, squared(a).flip(0), -7))


@on_nvidia
def test_a_mask_by_warp_before_a_gemm(where):
    @T.prim_func
    def kernel(A: Operand, C: Square):
        with T.Kernel(1, threads=128):
            a, p = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            for i, j in T.Parallel(64, 64):
                p[i, j] = T.if_then_else(j <= T.get_warp_idx() * 16 + 15, 0, -7)
            T.gemm(a, a, p, transpose_B=True, policy=BY_ROWS)
            T.copy(p, C)

    a = integers(64, 32, dtype="float16")
    assert_same(where.run(kernel, a), squared(a) + torch.where(N[:, None] // 16 >= N // 16, 0, -7))


@on_nvidia
def test_each_thread_reads_its_own_scale_after_a_gemm(where):
    @T.prim_func
    def kernel(A: Operand, Scales: T.Tensor((64, 4), "float32"), C: Square):
        with T.Kernel(1, threads=128):
            a, p = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            tx = T.get_thread_binding()
            T.copy(A, a)
            T.gemm(a, a, p, transpose_B=True, clear_accum=True, policy=BY_ROWS)
            for i, j in T.Parallel(64, 64):
                p[i, j] *= Scales[i, tx % 4]
            T.copy(p, C)

    a, scales = integers(64, 32, dtype="float16"), integers(64, 4)
    assert_same(where.run(kernel, a, scales), squared(a) * scales[:, N // 2 % 4])


@on_nvidia
@pytest.mark.parametrize("stages", [0, 2])
def test_each_thread_loads_its_part_of_a_stage_from_its_own_place(where, stages):
    @T.prim_func
    def kernel(A: T.Tensor((2, 64, 96), "float16"), C: Square):
        with T.Kernel(1, threads=128):
            a, p = T.alloc_shared((64, 32), "float16"), T.alloc_fragment((64, 64), "float32")
            half = T.get_thread_binding() // 64
            T.clear(p)
            for k in T.Pipelined(3, num_stages=stages):
                for i, j in T.Parallel(64, 32, loop_layout=BY_HALVES):
                    a[i, j] = A[half, i, k * 32 + j]
                T.gemm(a, a, p, transpose_B=True)
            T.copy(p, C)

    a = integers(2, 64, 96, dtype="float16")
    assert_same(where.run(kernel, a), squared(torch.where(torch.arange(96) % 32 < 16, a[0], a[1])))


@on_nvidia
def test_a_slice_of_a_fragment_that_each_thread_names_is_its_own(where):
    @T.prim_func
    def kernel(A: T.Tensor((128, 4), "float32"), B: T.Tensor((128, 4), "float32")):
        with T.Kernel(1, threads=128):
            x, tx = T.alloc_fragment((128, 4), "float32"), T.get_thread_binding()
            x[tx, 0:4] = A[tx, 0:4]
            for i, j in T.Parallel(128, 4):
                x[i, j] += j
            B[tx, 0:4] = x[127 - tx, 0:4] * 2

    assert_same(where.run(kernel, a := integers(128, 4)), 2 * (a.flip(0) + N[:4]))


@on_nvidia
@pytest.mark.parametrize("by_thread", ["the table", "the gather", "a second tile"])
def test_a_pipelined_gather_keeps_the_threads_of_its_table(where, by_thread):
    @T.prim_func
    def kernel(A: T.Tensor((2, 64, 32), "float16"), Rows: T.Tensor((2, 64, 32), "int32"), C: Square):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 32), "float16")
            p, rows = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 32), "int32")
            half = T.get_thread_binding() // 64
            T.annotate_layout({rows: BY_HALVES})
            T.clear(p)
            for _ in T.Pipelined(3, num_stages=2):
                for i, j in T.Parallel(64, 32):
                    rows[i, j] = Rows[half if by_thread == "the table" else 0, i, j]
                for i, j in T.Parallel(64, 32):
                    a[i, j] = A[half if by_thread == "the gather" else 0, rows[i, j], j]
                    b[i, j] = A[half if by_thread == "a second tile" else 0, i, j]
                T.gemm(a, b, p, transpose_B=True)
            T.copy(p, C)

    a, rows = integers(2, 64, 32, dtype="float16"), torch.randint(64, (2, 64, 32), dtype=torch.int32)
    table, gather, second = (
        THREADS // 64 * (by_thread == each) for each in ("the table", "the gather", "a second tile")
    )
    left, right = a[gather, rows[table, N[:, None], N[:32]], N[:32]], a[second, N[:, None], N[:32]]
    assert_same(where.run(kernel, a, rows), 3 * left.float() @ right.float().T)


@on_nvidia
def test_a_sum_in_memory_counts_every_thread(where):
    @T.prim_func
    def kernel(A: Tile, Sums: T.Tensor((64,), "float32")):
        with T.Kernel(1, threads=128):
            x = T.alloc_fragment((64, 32), "float32")
            T.annotate_layout({x: BY_HALVES})
            T.copy(A, x)
            for i, j in T.Parallel(64, 32):
                Sums[i] += x[i, j] * T.get_thread_binding()

    where.run(kernel, a := integers(64, 32), sums := torch.zeros(64), outputs=0)
    assert_same(sums, (a * THREADS).sum(1))


@pytest.mark.parametrize("loop", ["ordered", "shifted", "one row"])
def test_a_loop_that_cannot_run_on_its_fragments_threads_is_refused(loop):
    @T.prim_func
    def kernel(A: Tile, B: Tile):
        with T.Kernel(1, threads=128):
            x, best = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64,), "float32")
            tx = T.get_thread_binding()
            T.annotate_layout({x: BY_HALVES})
            T.copy(A, x)
            T.clear(best)
            for i, j in T.Parallel(1 if loop == "one row" else 64, 16 if loop == "shifted" else 32):
                if loop == "ordered":
                    best[i] = best[i] * 2 + x[i, j] * tx
                else:
                    B[i, j] = x[i, j + 16 * (loop == "shifted")] + tx
            T.copy(best, B[:, 0])

    with pytest.raises(TileError, match="depends on which thread runs an iteration") as caught:
        tilelang.compile(kernel, target="sm_90a")
    assert caught.value.lineno == line_of("T.Parallel(1 if")
