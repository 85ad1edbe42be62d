"""One warp role fills a tile and another uses it, behind barriers that the kernel places itself."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper


@on_hopper
def test_roles_meet_at_their_barriers_and_store_named_slices_from_their_registers(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            if T.get_thread_binding() < 128:
                T.copy(A, a)
                T.sync_threads()
            else:
                T.sync_threads()
                T.wgmma_gemm(a, a, c, clear_accum=True)
                T.warpgroup_wait(0)
                T.warpgroup_fence_operand(c)
                for chunk in T.unroll(2):
                    first = chunk * 32
                    T.copy(c[:, first : first + 32], C[:, first : first + 32])

    a, unaided = integers(64, 64, dtype="float16"), {"tl.disable_thread_storage_sync": True}
    compiled = where.compile(kernel, pass_configs=unaided)
    assert_same(where.call(compiled, a), a.float() @ a.float())
    assert not any("converted" in remark.message for remark in compiled.remarks)


@on_hopper
def test_roles_meet_at_their_barriers_in_a_kernel_with_no_single_instructions(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), B: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=256):
            tile = T.alloc_shared((64, 64), "float16")
            if T.get_thread_binding() < 128:
                T.copy(A, tile)
                T.sync_threads()
            else:
                T.sync_threads()
                T.copy(tile, B)

    a = integers(64, 64, dtype="float16")
    assert_same(where.run(kernel, a, pass_configs={"tl.disable_thread_storage_sync": True}), a)


@on_hopper
def test_a_role_stores_a_tile_that_it_has_just_written(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), C: T.Tensor((2, 64, 64), "float16")):
        with T.Kernel(1, threads=256):
            a, staged = T.alloc_shared((64, 64), "float16"), T.alloc_shared((2, 64, 64), "float16")
            T.copy(A, a)
            T.sync_threads()
            for role in [0, 1]:
                with T.ws(role):
                    c = T.alloc_fragment((64, 64), "float32")
                    T.gemm(a, a, c, clear_accum=True)
                    T.copy(c, staged[role, :, :])
                    T.copy(staged[role, :, :], C[role, :, :])

    a, unaided = integers(64, 64, dtype="float16", limit=3), {"tl.disable_thread_storage_sync": True}
    assert_same(where.run(kernel, a, pass_configs=unaided), (a.float() @ a.float()).expand(2, 64, 64))


@on_hopper
@pytest.mark.parametrize("waits", [True, False])
def test_copies_in_an_async_scope_are_asynchronous_if_the_kernel_waits_for_them(where, waits):
    @T.prim_func
    def kernel(A: T.Tensor((128, 64), "float16"), Rows: T.Tensor((128,), "int32"), C: T.Tensor((128, 128), "float32")):
        with T.Kernel(1, threads=256):
            a, c = T.alloc_shared((128, 64), "float16"), T.alloc_fragment((128, 128), "float32")
            full, tx = T.alloc_barrier(128), T.get_thread_binding()
            if tx < 128:
                with T.attr("default", "async_scope", 1):
                    for run in T.serial(8):
                        for e in T.vectorized(8):
                            a[tx, run * 8 + e] = A[Rows[tx], run * 8 + e]
                if waits:
                    T.cp_async_barrier_noinc(full)
                else:
                    T.barrier_arrive(full)
            else:
                T.barrier_wait(full, 0)
                T.gemm(a, a, c, transpose_B=True, clear_accum=True)
                T.copy(c, C)

    a, rows = integers(128, 64, dtype="float16"), torch.randperm(128, dtype=torch.int32)
    compiled = where.compile(kernel)
    assert_same(where.call(compiled, a, rows), a[rows].float() @ a[rows].float().T)
    assert ("cp_async16" in compiled.get_kernel_source()) == waits


@on_hopper
@pytest.mark.parametrize(("second", "copies"), [("apart", 2), ("converted", 1), ("unaligned", 1), ("overlapping", 0)])
def test_an_arrival_covers_every_copy_of_a_loop_in_an_async_scope(where, second, copies):
    dtype, shift, column = "float32" if second == "converted" else "float16", int(second == "unaligned"), 8
    column = 0 if second == "overlapping" else column

    @T.prim_func
    def kernel(A: T.Tensor((128, 8), "float16"), B: T.Tensor((128, 16), dtype), C: T.Tensor((128, 16), "float16")):
        with T.Kernel(1, threads=256):
            tile, full, tx = T.alloc_shared((128, 16), "float16"), T.alloc_barrier(128), T.get_thread_binding()
            T.clear(tile)
            if tx < 128:
                with T.attr("default", "async_scope", 1):
                    for e in T.vectorized(8):
                        tile[tx, e] = A[tx, e]
                        tile[tx, column + e] = B[tx, shift + e]
                T.cp_async_barrier_noinc(full)
            else:
                T.barrier_wait(full, 0)
                for e in T.serial(16):
                    C[tx - 128, e] = tile[255 - tx, e]

    a, b, expected = integers(128, 8, dtype="float16"), integers(128, 16, dtype=dtype), torch.zeros(128, 16).half()
    expected[:, :8] = a
    expected[:, column : column + 8] = b[:, shift : shift + 8]
    compiled = where.compile(kernel)
    assert_same(where.call(compiled, a, b), expected.flip(0))
    assert compiled.get_kernel_source().count("tl::cp_async16(") == copies


@on_hopper
@pytest.mark.parametrize("first", [16, 3])
def test_a_bulk_copy_from_a_column_that_only_the_run_knows(where, first):
    @T.prim_func
    def kernel(A: T.Tensor((64, 128), "float16"), At: T.Tensor((1,), "int32"), B: T.Tensor((64, 64), "float16")):
        with T.Kernel(1, threads=256):
            tile, full, column = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(128), T.alloc_local(1, "int32")
            column[0] = At[0]
            if T.get_thread_binding() < 128:
                T.tma_copy(A[:, column[0] : column[0] + 64], tile, barrier=full)
                T.barrier_arrive(full)
            else:
                T.barrier_wait(full, 0)
                T.copy(tile, B)

    a, compiled = integers(64, 128, dtype="float16"), where.compile(kernel)
    assert_same(where.call(compiled, a, torch.tensor([first], dtype=torch.int32)), a[:, first : first + 64])
    assert "tl::tma_load" in compiled.get_kernel_source()
