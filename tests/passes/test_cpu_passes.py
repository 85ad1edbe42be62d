"""What each pass that only the cpu target has does. Those that it shares with GPUs are tested with their stage."""

import tilelang_core.language as T
from tests.faults.test_sparse_products import sparse_product
from tests.passes.listings import Vector, assert_rewrites, gemm, row_sums


def test_use_one_thread_drops_the_barriers():
    @T.prim_func
    def relay(A: Vector, B: Vector):
        with T.Kernel(1):
            tile = T.alloc_shared((128,), "float32")
            T.copy(A, tile)
            T.sync_threads()
            T.copy(tile, B)

    diff = """
          copy(A, tile)
        - sync_threads()
          copy(tile, B)
    """
    assert_rewrites("cpu", "use_one_thread", relay, diff)


def test_expand_reductions_keeps_a_partial_result_for_each_lane_of_a_vector():
    diff = """
        - reduce(tile, sums, ...)
        + for i0 in range(64):
        +     for k in range(4):
        +         for lane in range(16):
        +             partial[lane] = partial[lane] + tile[i0, k * 16 + lane]
        +     for lane in range(15):
        +         partial[0] = partial[0] + partial[lane + 1]
        +     sums[i0] = partial[0]
    """
    assert_rewrites("cpu", "expand_reductions", row_sums, diff)


def test_expand_sparse_operands_leaves_a_dense_gemm():
    diff = """
        - gemm(a, b, c, True, e, ...)
        + for i, j in parallel(64, 16):
        +     a_dense[i, j * 4] = ...
        + gemm(a_dense, b, c, True, ...)
    """
    assert_rewrites("cpu", "expand_sparse_operands", sparse_product()[0], diff)


def test_pack_gemm_operands_converts_halves_once_before_the_gemm():
    diff = """
        +     a_packed[i, j] = float32(a[i, j])
        +     b_packed[i, j] = float32(b[i, j])
        - gemm(a, b, acc, ...)
        + gemm(a_packed, b_packed, acc, ...)
    """
    assert_rewrites("cpu", "pack_gemm_operands", gemm(), diff)
