"""What each pass of the second stage does: it selects instructions, and the layouts that they need."""

import tilelang_core.language as T
from tests.passes.listings import Matrix, assert_leaves_alone, assert_rewrites, gemm
from tests.passes.test_role_stores import storing


def test_choose_instructions_picks_the_target_s_own_and_pins_its_layouts():
    diff = """
        - a = shared(float16[64, 64])
        - acc = fragment(float32[64, 64])
        + a = shared(float16[64, 64], layout='64x64: 64o64, 64o1; xor 8 8 8')
        + acc = fragment(float32[64, 64], layout='64x64: {layout}')
        -     gemm(a, b, acc, True, policy=0)
        +     gemm(a, b, acc, True, ...instruction='{name}'...)
    """
    mma = diff.format(name="mma", layout="2r16 2t32 2r2 8t4, 2t64 4r4 4t1 2r1")
    assert_rewrites("sm_80", "choose_instructions", gemm(), mma)
    wgmma = diff.format(name="wgmma", layout="4t32 2r2 8t4, 8r4 4t1 2r1")
    assert_rewrites("sm_90a", "choose_instructions", gemm(), wgmma)
    mfma = diff.format(name="mfma", layout="2r16 2t64 16t1, 4r4 4t16 4r1")
    assert_rewrites("gfx942", "choose_instructions", gemm(), mfma)


def test_send_role_stores_gives_a_lone_warps_store_to_the_copy_engine():
    diff = """
        + tma_copy(tile, Out[...])
        + bulk_wait(...read=True)
    """
    assert_rewrites("sm_90a", "send_role_stores", storing(), diff)


def test_lay_out_shared_swizzles_only_a_tile_that_is_read_down_its_columns():
    def through_shared(transposed):
        @T.prim_func
        def through_shared(A: Matrix, B: Matrix):
            with T.Kernel(1):
                tile = T.alloc_shared((64, 64), "float32")
                T.copy(A, tile)
                for i, j in T.Parallel(64, 64):
                    B[i, j] = tile[j, i] if transposed else tile[i, j]

        return through_shared

    diff = """
        - tile = shared(float32[64, 64])
        + tile = shared(float32[64, 64], layout='64x64: ...; xor 4 8 8')
    """
    assert_rewrites("sm_80", "lay_out_shared", through_shared(transposed=True), diff)
    diff = """
        - tile = shared(float32[64, 64])
        + tile = shared(float32[64, 64], layout='64x64: 64o64, 64o1')
    """
    assert_rewrites("sm_80", "lay_out_shared", through_shared(transposed=False), diff)


def test_settle_bulk_copies_gives_the_threads_a_copy_whose_rows_are_not_aligned():
    def load(row_length):
        @T.prim_func
        def load(A: T.Tensor((64, row_length), "float32"), B: Matrix):
            with T.Kernel(1):
                tile, landed = T.alloc_shared((64, 64), "float32"), T.alloc_barrier(128)
                T.tma_copy(A[0:64, 0:64], tile, barrier=landed)
                T.barrier_arrive(landed)
                T.barrier_wait(landed, 0)
                T.copy(tile, B)

        return load

    diff = """
        - tma_copy(A[:, 0 :+ 64], tile, landed)
        + copy(A[:, 0 :+ 64], tile)
        + sync_threads()
          mbarrier_arrive(landed)
    """
    assert_rewrites("sm_90a", "settle_bulk_copies", load(row_length=65), diff)
    assert_leaves_alone("sm_90a", "settle_bulk_copies", load(row_length=68))
