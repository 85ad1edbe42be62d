"""What each pass of the fifth stage does: it allocates shared memory, and places the barriers that follow."""

import tilelang_core.language as T
from tests.passes.listings import Vector, assert_leaves_alone, assert_rewrites, gemm
from tilelang_core import ir


def test_plan_shared_reuses_the_memory_of_a_tile_that_is_finished():
    def two_tiles(together):
        @T.prim_func
        def two_tiles(A: T.Tensor((128, 128), "float32"), B: T.Tensor((256, 128), "float32")):
            with T.Kernel(1):
                first, second = T.alloc_shared((128, 128), "float32"), T.alloc_shared((128, 128), "float32")
                T.copy(A, first)
                if not together:
                    T.copy(first, B[0, 0])
                T.copy(A, second)
                if together:
                    T.copy(first, B[0, 0])
                T.copy(second, B[128, 0])

        return two_tiles

    diff = """
        + with kernel(...shared_bytes=65536...
        +     first = shared(...offset=0...)
        +     second = shared(...offset=0...)
    """
    assert_rewrites("sm_80", "plan_shared", two_tiles(together=False), diff)
    diff = """
        + with kernel(...shared_bytes=131072...
        +     first = shared(...offset=0...)
        +     second = shared(...offset=65536...)
    """
    assert_rewrites("sm_80", "plan_shared", two_tiles(together=True), diff)


def test_insert_barriers_parts_a_write_from_the_reads_of_other_threads():
    def exchange(mirrored):
        @T.prim_func
        def exchange(A: Vector, B: Vector):
            with T.Kernel(1):
                tile, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
                tile[tx] = A[tx]
                B[tx] = tile[127 - tx if mirrored else tx]

        return exchange

    diff = """
          tile[tx] = A[tx]
        + sync_threads()
          B[tx] = tile[127 - tx]
    """
    assert_rewrites("sm_80", "insert_barriers", exchange(mirrored=True), diff)
    assert_leaves_alone("sm_80", "insert_barriers", exchange(mirrored=False))


def test_insert_barriers_fences_the_writes_of_threads_before_a_bulk_copy_reads_them():
    diff = """
              C_staging[...] = acc[i, j]
        + fence(...)
          sync_threads()
          tma_copy(C_staging, ...)
    """
    assert_rewrites("sm_90a", "insert_barriers", gemm(), diff)


def test_insert_barriers_does_not_rely_on_a_barrier_that_declares_nothing(monkeypatch):
    def exchange(scale):
        @T.prim_func
        def exchange(A: Vector, B: Vector):
            with T.Kernel(1):
                tile, tx = T.alloc_shared((128,), "float32"), T.get_thread_binding()
                tile[tx] = scale * A[tx]
                T.sync_grid()
                B[tx] = tile[127 - tx]

        return exchange

    assert_leaves_alone("sm_80", "insert_barriers", exchange(2))
    monkeypatch.setitem(vars(ir.ops.SYNC_GRID), "effects", ~ir.Effect.NONE)
    diff = """
          sync_grid()
        + sync_threads()
          B[tx] = tile[127 - tx]
    """
    assert_rewrites("sm_80", "insert_barriers", exchange(3), diff)  # Another program, which no cache has.
