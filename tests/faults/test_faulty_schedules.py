"""Programs for which one of the compiler's own optimisations must hold back, or take special care."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on, on_gpus, on_hopper


@on_hopper
@pytest.mark.parametrize("computed", ["keys", "values"])
def test_attention_on_operands_that_the_threads_compute(where, computed):
    """A product that is issued late still gets the barrier that its operand needs."""

    @T.prim_func
    def kernel(Q: T.Tensor((128, 32), "float16"), K: T.Tensor((96, 32), "float16"), C: T.Tensor((128, 32), "float32")):
        with T.Kernel(1, threads=256):
            q, loaded, negated = (T.alloc_shared((rows, 32), "float16") for rows in (128, 32, 32))
            scores, c = T.alloc_fragment((128, 32), "float32"), T.alloc_fragment((128, 32), "float32")
            weights = T.alloc_fragment((128, 32), "float16")
            T.copy(Q, q)
            T.clear(c)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(K[k * 32, 0], loaded)
                if computed == "keys":
                    for i, j in T.Parallel(32, 32):
                        negated[i, j] = -loaded[i, j]
                T.gemm(q, negated if computed == "keys" else loaded, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                if computed == "values":
                    for i, j in T.Parallel(32, 32):
                        negated[i, j] = -loaded[i, j]
                T.gemm(weights, negated if computed == "values" else loaded, c)
            T.copy(c, C)

    q, k = integers(128, 32, dtype="float16"), integers(96, 32, dtype="float16")
    assert_same(where.run(kernel, q, k), -q.double() @ k.double().T @ k.double())


@on_hopper
def test_a_conversion_inside_a_loop_whose_first_iteration_is_peeled(where):
    @T.prim_func
    def kernel(Q: T.Tensor((64, 32), "float16"), K: T.Tensor((32, 32), "float16"), C: T.Tensor((64, 32), "float32")):
        with T.Kernel(1):
            q, keys = T.alloc_shared((64, 32), "float16"), T.alloc_shared((16, 32), "float16")
            scores, c = T.alloc_fragment((64, 16), "float32"), T.alloc_fragment((64, 32), "float32")
            weights = T.alloc_fragment((64, 16), "float16")
            T.annotate_layout({scores: T.Fragment((64, 16), lambda i, j: (j % 2 * 64 + i, j // 2))})
            T.copy(Q, q)
            T.clear(c)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(K[k * 16, 0], keys)
                T.gemm(q, keys, scores, transpose_B=True, clear_accum=True)
                T.copy(scores, weights)
                T.gemm(weights, keys, c)
            T.copy(c, C)

    q, k = integers(64, 32, dtype="float16"), integers(32, 32, dtype="float16")
    assert_same(where.run(kernel, q, k), q.double() @ k.double().T @ k.double())


@on_hopper
def test_a_result_that_starts_before_its_tensor(where):
    """TMA may load from negative coordinates, but faults on a store to them."""

    @T.prim_func
    def kernel(A: T.Tensor((128, 16), "float16"), C: T.Tensor((120, 64), "float16")):
        with T.Kernel(2) as bx:
            a, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A[bx * 64, 0], a)
            T.gemm(a, a, c, transpose_B=True, clear_accum=True)
            T.copy(c, C[bx * 64 - 8, 0])

    compiled, a = where.compile(kernel), integers(2, 64, 16, dtype="float16")
    assert "tma_store" not in compiled.trace[-1].ir
    assert_same(where.call(compiled, a.view(128, 16)), (a.double() @ a.double().mT).view(128, 64)[8:])


@on_hopper
@pytest.mark.parametrize("stages", [1, 2, 3, 4])
def test_one_tile_loaded_twice_in_an_iteration(where, stages):
    """Products that stay in flight hold their stages, and must leave one for the next load."""

    @T.prim_func
    def kernel(A: T.Tensor((64, 96), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1):
            a, c = T.alloc_shared((64, 16), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(c)
            for k in T.Pipelined(3, num_stages=stages):
                T.copy(A[0, k * 32], a)
                T.gemm(a, a, c, transpose_B=True)
                T.copy(A[0, k * 32 + 16], a)
                T.gemm(a, a, c, transpose_B=True)
            T.copy(c, C)

    a = integers(64, 96, dtype="float16")
    assert_same(where.run(kernel, a), a.double() @ a.double().T)


def test_a_scan_of_a_pipelined_tile(where):
    @T.prim_func
    def kernel(A: T.Tensor((24, 32), "float32"), B: T.Tensor((24, 32), "float32")):
        with T.Kernel(1):
            tile, sums = T.alloc_shared((8, 32), "float32"), T.alloc_shared((8, 32), "float32")
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[k * 8, 0], tile)
                T.cumsum(tile, sums, dim=0)
                T.copy(sums, B[k * 8, 0])

    a = integers(3, 8, 32)
    assert_same(where.run(kernel, a.view(24, 32)), a.cumsum(1).view(24, 32))


def test_an_atomic_in_a_guarded_index_runs_once(where):
    @T.prim_func
    def kernel(A: T.Tensor((200,), "int32"), Count: T.Tensor((1,), "int32"), Kept: T.Tensor((200,), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(200):
                if A[i] > 0:
                    Kept[T.atomic_add(Count[0], 1, return_prev=True)] = A[i]

    a, count = integers(200, dtype="int32", limit=99), torch.zeros(1, dtype=torch.int32)
    kept = where.run(kernel, a, count)
    assert count.item() == (a > 0).sum()
    assert_same(kept[: count.item()].sort().values, a[a > 0].sort().values)


def test_an_atomic_runs_only_where_its_expression_is_reached(where):
    @T.prim_func
    def kernel(A: T.Tensor((64,), "int32"), Counts: T.Tensor((2,), "int32"), B: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            for i in T.Parallel(64):
                if A[i] > 0 and T.atomic_add(Counts[0], 1, return_prev=True) >= 0:
                    B[T.atomic_add(Counts[1], 1, return_prev=True)] += 5

    a, counts, b = integers(64, dtype="int32"), torch.zeros(2, dtype=torch.int32), torch.ones(64, dtype=torch.int32)
    where.run(kernel, a, counts, b, outputs=0)
    positive = int((a > 0).sum())
    assert counts.tolist() == [positive, positive]
    assert b.tolist() == [6] * positive + [1] * (64 - positive)


def test_a_pipeline_reads_what_its_last_iteration_stored(where):
    @T.prim_func
    def kernel(A: T.Tensor((5, 32, 32), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((32, 32), "float32")
            for k in T.Pipelined(4, num_stages=3):
                T.copy(A[k, 0, 0], tile)
                for i, j in T.Parallel(32, 32):
                    A[k + 1, i, j] += tile[j, i]

    a = integers(5, 32, 32)
    expected = a.clone()
    for k in range(4):
        expected[k + 1] += expected[k].T
    where.run(kernel, a, outputs=0)
    assert_same(a, expected)


def test_a_gather_through_indices_that_the_pipeline_loads(where):
    @T.prim_func
    def kernel(A: T.Tensor((40, 32), "float16"), Rows: T.Tensor((64,), "int32"), C: T.Tensor((32, 32), "float32")):
        with T.Kernel(1):
            rows, tile = T.alloc_shared((16,), "int32"), T.alloc_shared((16, 32), "float16")
            c = T.alloc_fragment((32, 32), "float32")
            T.clear(c)
            for k in T.Pipelined(4, num_stages=2):
                T.copy(Rows[k * 16], rows)
                for i, j in T.Parallel(16, 32):
                    tile[i, j] = A[rows[i], j]
                T.gemm(tile, tile, c, transpose_A=True)
            T.copy(c, C)

    a, rows = integers(40, 32, dtype="float16"), torch.randint(-2, 44, (64,), dtype=torch.int32)
    gathered = a[rows[(rows >= 0) & (rows < 40)]].double()
    assert_same(where.run(kernel, a, rows), gathered.T @ gathered)


def test_a_loaded_tile_outlives_its_pipeline(where):
    @T.prim_func
    def kernel(A: T.Tensor((3, 16, 32), "float32"), B: T.Tensor((2, 16, 32), "float32")):
        with T.Kernel(1):
            tile, total = T.alloc_shared((16, 32), "float32"), T.alloc_fragment((16, 32), "float32")
            T.clear(total)
            for k in T.Pipelined(3, num_stages=2):
                T.copy(A[k, 0, 0], tile)
                for i, j in T.Parallel(16, 32):
                    total[i, j] += tile[i, j]
            T.copy(total, B[0, 0, 0])
            T.copy(tile, B[1, 0, 0])

    a = integers(3, 16, 32)
    assert_same(where.run(kernel, a), torch.stack([a.sum(0), a[2]]))


@on_gpus
def test_conversions_of_more_than_shared_memory_holds(where):
    size = 96 if where.target == "gfx942" else 176

    @T.prim_func
    def kernel(A: T.Tensor((size, size), "int64"), B: T.Tensor((size, size), "int64")):
        with T.Kernel(1, threads=1024):
            tile, mixed = T.alloc_fragment((size, size), "int64"), T.alloc_fragment((size, size), "int64")
            T.copy(A, tile)
            for i, j in T.Parallel(size, size):
                mixed[i, j] = tile[i, j] - 2 * tile[j, i]
            for i, j in T.Parallel(size, size):
                tile[j, i] += mixed[i, j]
            T.copy(tile, B)

    a = integers(size, size, dtype="int64")
    assert_same(where.run(kernel, a), a + (a - 2 * a.T).T)


def test_a_view_made_outside_the_kernel_shares_memory_inside_it(where):
    @T.prim_func
    def main(X: T.Tensor((32, 32), "float32"), Scratch: T.Tensor((32, 32), "float32"), Y: T.Tensor((1024,), "float32")):
        flat = T.reshape(Scratch, (1024,))
        with T.Kernel(1):
            T.copy(X, Scratch)
            for i in T.Parallel(1024):
                Y[i] = flat[1023 - i]

    x = torch.randn(32, 32)
    assert_same(where.run(main, x, outputs=2)[1], x.flatten().flip(0))


@on("gfx942")
def test_a_large_conversion_whose_iterations_each_read_a_column(where):
    @T.prim_func
    def kernel(A: T.Tensor((96, 96), "int64"), B: T.Tensor((40,), "int64")):
        with T.Kernel(1, threads=1024):
            tile = T.alloc_fragment((96, 96), "int64")
            T.copy(A, tile)
            for j in T.Parallel(40):
                for i in T.serial(8):
                    B[j] += tile[i * 11, j + 50]

    a, b = integers(96, 96, dtype="int64"), torch.zeros(40, dtype=torch.int64)
    where.run(kernel, a, b, outputs=0)
    assert_same(b, a[:88:11, 50:90].sum(0))


@on_hopper
@pytest.mark.parametrize("stores", ["in order", "reversed", "one tile twice"])
def test_results_staged_in_tiles_of_one_shape_are_kept_apart(where, stores):
    Tile = T.Tensor((64, 64), "float16")

    @T.prim_func
    def kernel(A: Tile, B: Tile, X: Tile, Y: Tile):
        with T.Kernel(1, threads=128):
            a, b, xs, ys = (T.alloc_shared((64, 64), "float16") for _ in range(4))
            x, y = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, x, clear_accum=True)
            T.gemm(a, b, y, transpose_B=True, clear_accum=True)
            T.copy(x, xs)
            T.copy(y, ys)
            if stores == "reversed":
                T.copy(ys, Y)
            T.copy(xs, X)
            if stores != "reversed":
                T.copy(ys if stores == "in order" else xs, Y)

    a, b = integers(64, 64, dtype="float16"), integers(64, 64, dtype="float16")
    x, y = where.run(kernel, a, b, outputs=2)
    assert_same(x, a.float() @ b.float())
    assert_same(y, a.float() @ (b if stores == "one tile twice" else b.T).float())


@on_gpus
def test_a_pipeline_of_one_iteration_whose_next_tile_would_be_misaligned(where):
    @T.prim_func
    def kernel(A: T.Tensor((16, 24), "float16"), B: T.Tensor((16, 16), "float32")):
        with T.Kernel(1, threads=32) as bx:
            tile, total = T.alloc_shared((16, 16), "float16"), T.alloc_fragment((16, 16), "float32")
            T.clear(total)
            for k in T.Pipelined(bx + 1, num_stages=2):
                T.copy(A[0, k * 2], tile)
                T.gemm(tile, tile, total)
            T.copy(total, B)

    a = integers(16, 24, dtype="float16")
    b = where.run(kernel, a, pass_configs={"tl.disable_warp_specialized": True})
    assert_same(b, a[:, :16].float() @ a[:, :16].float())
