"""Single instructions, written by hand: each against torch, as it was traced too, and through the device compiler."""

from types import SimpleNamespace

import pytest
import torch
from tilelang_core.cuda.intrinsics.macro.wgmma_macro_generator import TensorCoreIntrinEmitter as WgmmaEmitter

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import PLACES, assert_same, integers, line_of, on_hopper, on_nvidia
from tilelang_core.errors import DataRace, SimulationError, TileError
from tilelang_core.layout import make_swizzled_layout

HOPPER = PLACES["sm_90a"]
UINT8, FLOAT16, FLOAT32 = 0, 6, 7


def checked(where, func, *inputs, every_pass=True):
    """The result of a kernel that builds, and that no pass changes."""
    kernel = where.compile(func)
    assert kernel.binary
    if where.simulated and every_pass:
        assert kernel.first_change(*inputs) is None
    return where.call(kernel, *inputs)


def matrix_map(tensor, box, swizzle=3, kind=FLOAT16, width=2):
    rows, row_bytes = tensor.shape[0], tensor.shape[1] * tensor.dtype.bits // 8
    return T.create_tma_descriptor(
        kind, 2, tensor.data, row_bytes // width, rows, width, row_bytes, *box, 1, 1, 0, swizzle, 2, 0
    )


@T.macro
def store_result(sums, C, columns):
    tx = T.get_thread_binding()
    for i in T.unroll(columns // 2):
        C[tx // 32 * 16 + tx % 32 // 4 + i // 2 % 2 * 8, i // 4 * 8 + tx % 4 * 2 + i % 2] = sums[i]


@on_hopper
def test_fences_around_an_asynchronous_gemm(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 32), "float16"), B: T.Tensor((32, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.copy(B, b)
            T.warpgroup_fence_operand(c, num_regs=32)
            T.warpgroup_arrive()
            T.wgmma_gemm(a, b, c, clear_accum=True)
            T.warpgroup_commit_batch()
            T.warpgroup_wait(num_mma=1)
            T.warpgroup_fence_operand(c, num_regs=32)
            T.copy(c, C)

    a, b = integers(64, 32, dtype="float16"), integers(32, 64, dtype="float16")
    assert_same(checked(where, kernel, a, b), a.float() @ b.float())
    assert "pin_floats<32>(c)" in where.compile(kernel).get_kernel_source().partition("wgmma_wait<1>();")[2]
    assert_same(PLACES["sm_80"].run(kernel, a, b), a.float() @ b.float())


@on_hopper
def test_a_tile_that_was_copied_out_can_be_loaded_again_with_no_automatic_barriers(where):
    @T.prim_func
    def kernel(A: T.Tensor((128, 64), "float16"), B: T.Tensor((128, 64), "float16")):
        with T.Kernel(1, threads=128):
            tile, full = T.alloc_shared((64, 64), "float16"), T.alloc_barrier(1)
            for k in range(2):
                if T.shuffle_elect(0):
                    T.mbarrier_arrive_expect_tx(full, 64 * 64 * 2)
                    T.tma_load(matrix_map(A, (64, 64), swizzle=0), full, tile, 0, k * 64)
                T.mbarrier_wait_parity(full, k)
                T.copy(tile, B[k * 64, 0])

    a = integers(128, 64, dtype="float16")
    assert_same(where.run(kernel, a, pass_configs={"tl.disable_thread_storage_sync": True}), a)


@on_hopper
def test_the_warp_group_emitter_multiplies_into_its_own_layout(where):
    emitter = WgmmaEmitter("float16", "float16", "float32", False, True, 4, 1, 16, 64, 64)

    @T.prim_func
    def kernel(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, c = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.annotate_layout({c: emitter.make_mma_store_layout(c)})
            T.copy(A, a)
            emitter.wgmma(a, a, c, clear_accum=True, wg_wait=-1)
            emitter.wgmma_wait()
            T.copy(c, C)

    a = integers(64, 64, dtype="float16")
    assert_same(checked(where, kernel, a, every_pass=False), a.float() @ a.float().T)


@on_hopper
def test_a_sparse_gemm_counts_as_a_group(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 32), "float16"), C: T.Tensor((128, 32), "float32")):
        with T.Kernel(1, threads=128):
            a, kept = T.alloc_shared((64, 32), "float16"), T.alloc_shared((64, 4), "int16")
            dense, sparse = T.alloc_fragment((64, 32), "float32"), T.alloc_fragment((64, 32), "float32")
            T.copy(A, a)
            T.fill(kept, 0x4444)  # The first two of every four.
            T.wgmma_mma(a, a[:32, :], dense, clear_accum=True)
            T.wgmma_gemm_sp(a, kept, a, sparse, clear_accum=True)
            T.warpgroup_wait(1)
            T.copy(dense, C[0, 0])
            T.warpgroup_wait(0)
            T.copy(sparse, C[64, 0])

    a = integers(64, 32, dtype="float16")
    rows = torch.cat([a[:32], a[torch.arange(64) % 4 < 2]]).view(2, 32, 32)
    assert_same(checked(where, kernel, a, every_pass=False), (a.float() @ rows.float()).view(128, 32))


def box_gemm(expected=2 * 64 * 64 * 2, waits=True):
    rows = T.dynamic("rows")

    @T.prim_func
    def kernel(
        A: T.Tensor((rows, 128), "float16"), B: T.Tensor((64, 128), "float16"), C: T.Tensor((rows, 64), "float32")
    ):
        with T.Kernel(T.ceildiv(rows, 64), threads=128) as bx:
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            c, out = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            full = T.alloc_barrier(1)
            T.ptx_fence_barrier_init()
            T.clear(c)
            for k in range(2):
                if T.shuffle_elect(0):
                    T.mbarrier_arrive_expect_tx(full, expected)
                    T.tma_load(matrix_map(A, (64, 64)), full[0], T.address_of(a[0, 0]), k * 64, bx * 64, 0)
                    T.tma_load(matrix_map(B, (128, 64), kind=UINT8, width=1), full, T.access_ptr(b, "w"), k * 128, 0)
                if waits:
                    T.mbarrier_wait_parity(full, k % 2)
                T.gemm(a, b, c, transpose_B=True)
            T.copy(c, out)
            if T.shuffle_elect(0):
                T.tma_store(matrix_map(C, (64, 64), 0, FLOAT32, 4), T.access_ptr(out), 0, bx * 64, 0, 0)
                T.tma_store_arrive()
                T.tma_store_wait()

    return kernel


@on_hopper
def test_boxes_feed_a_gemm_and_leave_at_a_ragged_edge(where):
    a, b = integers(100, 128, dtype="float16"), integers(64, 128, dtype="float16")
    assert_same(checked(where, box_gemm(), a, b), a.float() @ b.float().T)


@pytest.mark.parametrize("fault", [{"expected": 3 * 64 * 64 * 2}, {"waits": False}])
def test_a_wrong_count_or_a_missing_wait_for_a_box_is_found(fault):
    with pytest.raises(SimulationError) as caught:
        HOPPER.run(box_gemm(**fault), integers(64, 128, dtype="float16"), integers(64, 128, dtype="float16"))
    assert caught.value.filename == __file__


@on_hopper
@pytest.mark.parametrize("held", ["uint8", "float32", "int64"])
def test_a_box_passes_through_a_tile_of_any_dtype_and_adds(where, held):
    @T.prim_func
    def kernel(A: T.Tensor((2, 6, 8), "float32"), B: T.Tensor((2, 6, 8), "float32")):
        source, target = (
            T.create_tma_descriptor(FLOAT32, 3, each, 7, 6, 2, 4, 32, 192, 8, 8, 2, 1, 1, 1, 0, 1, 0, 0)
            for each in (A.data, B.data)
        )
        with T.Kernel(1, threads=32):
            tile, full = T.alloc_shared((2, 4096 // T.dtype(held).bits), held), T.alloc_barrier(1)
            for i, j, k in T.Parallel(2, 6, 8):
                B[i, j, k] = 1
            if T.get_thread_binding() == 0:
                T.mbarrier_arrive_expect_tx(full, 512)
                T.tma_load(source, full, T.address_of(tile[1, 0]), 0, 0, 0)
                T.mbarrier_wait_parity(full, 0)
                T.tma_store(target, T.address_of(tile[1, 0]), 0, 0, 0, 1, 0)
                T.tma_store_arrive()
                T.tma_store_wait()

    a = integers(2, 6, 8)
    assert_same(checked(where, kernel, a), 1 + a * (torch.arange(8) < 7))


def hand_wgmma(in_registers=False, b_k_major=True, scale=1, fences=True, waits=True, stride=64):
    @T.prim_func
    def kernel(A: T.Tensor((64, 128), "float16"), B: T.Tensor((128, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((2, 64, 64), "float16")
            T.annotate_layout({a: make_swizzled_layout(a), b: make_swizzled_layout(b)})
            held, sums = T.alloc_local(16, "uint32"), T.alloc_local(32, "float32")
            left, right = T.alloc_wgmma_desc(), T.alloc_descriptor()
            T.initialize_wgmma_descriptor(left, T.access_ptr(a), 1, 1, stride)
            T.initialize_wgmma_descriptor(right, T.access_ptr(b), 1, 1, 64)
            for k in T.Pipelined(2, num_stages=2):
                T.copy(A[0, k * 64], a)
                for i, j in T.Parallel(64, 64):
                    b[k, i, j] = B[k * 64 + j, i] if b_k_major else B[k * 64 + i, j]
                if in_registers:
                    for step in T.unroll(4):
                        T.ptx_ldmatrix(
                            False,
                            4,
                            T.address_of(a[tx // 32 * 16 + tx % 16, step * 16 + tx % 32 // 16 * 8]),
                            T.address_of(held[step * 4]),
                        )
                if fences:
                    T.warpgroup_arrive()
                for step in T.unroll(4):
                    form, types = ("float32", "m64n64k16"), ("fp16", "fp16", "fp32")
                    rest = right.data, step * (2 if b_k_major else 128), sums.data, 0, k + step > 0, scale, 1
                    if in_registers:
                        T.ptx_wgmma_rs(*form, b_k_major, *types, held.data, step * 4, *rest)
                    else:
                        T.ptx_wgmma_ss(*form, True, b_k_major, *types, left.data, step * 2, *rest)
                T.warpgroup_commit_batch()
                if waits:
                    T.warpgroup_wait(0)
                T.warpgroup_fence_operand(sums)
                T.increase_descriptor_offset(right, 64 * 64 * 2)
            store_result(sums, C, 64)

    return kernel


@on_hopper
@pytest.mark.parametrize(("in_registers", "b_k_major", "scale"), [(False, True, 1), (True, False, False)])
def test_wgmma_through_descriptors(where, in_registers, b_k_major, scale):
    a, b = integers(64, 128, dtype="float16"), integers(128, 64, dtype="float16")
    result = checked(where, hand_wgmma(in_registers, b_k_major, scale), a, b)
    assert_same(result, a.float() @ b.float() * (1 if scale else -1))


@pytest.mark.parametrize(
    ("fault", "kind", "words"),
    [
        ({"fences": False}, DataRace, "fence"),
        ({"waits": False}, DataRace, "WGMMA"),
        ({"stride": 4096}, SimulationError, "descriptor reaches outside"),
    ],
)
def test_faults_of_wgmma_are_found_in_the_users_file(fault, kind, words):
    with pytest.raises(kind, match=words) as caught:
        HOPPER.run(hand_wgmma(**fault), integers(64, 128, dtype="float16"), integers(128, 64, dtype="float16"))
    assert caught.value.filename == __file__


@on_nvidia
@pytest.mark.parametrize(
    ("shape", "dtype", "total"),
    [((16, 8, 8), "float16", "float16"), ((16, 8, 4), "float32", "float32"), ((8, 8, 16), "int8", "int32")],
)
def test_the_shallow_shapes_of_mma(where, shape, dtype, total):
    (m, n, k), run = shape, 32 // T.dtype(dtype).bits

    @T.prim_func
    def kernel(A: T.Tensor((m, k), dtype), B: T.Tensor((n, k), dtype), C: T.Tensor((m, n), total)):
        with T.Kernel(1, threads=32):
            group, place = divmod(T.get_thread_binding(), 4)
            a, b, c = T.alloc_local((m // 8, run), dtype), T.alloc_local(run, dtype), T.alloc_local(m // 4, total)
            for i, j in T.grid(m // 8, run):
                a[i, j], b[j] = A[group + i * 8, place * run + j], B[group, place * run + j]
            T.fill(c, 1)
            T.ptx_mma(total, f"m{m}n{n}k{k}", "row", "col", dtype, dtype, total, a.data, 0, b.data, 0, c.data, 0, False)
            for i in range(m // 4):
                C[group + i // 2 * 8, place * 2 + i % 2] = c[i]

    a, b = integers(m, k, dtype=dtype), integers(n, k, dtype=dtype)
    assert_same(checked(where, kernel, a, b), 1 + a.float() @ b.float().T)


@on_hopper
@pytest.mark.parametrize("count", [1, 4])
def test_matrices_come_by_cp_async_and_are_transposed(where, count):
    @T.prim_func
    def kernel(A: T.Tensor((count * 8, 8), "float16"), B: T.Tensor((count * 8, 8), "float16")):
        with T.Kernel(1, threads=32):
            row, words = T.get_thread_binding(), T.alloc_local(count, "uint32")
            a, b = T.alloc_shared((32, 8), "float16"), T.alloc_shared((32, 8), "float16")
            T.ptx_cp_async(T.access_ptr(a, "w", offset=row * 8), T.address_of(A[row, 0]), 8, row < count * 8)
            T.ptx_commit_group()
            T.ptx_wait_group(0)
            T.ptx_ldmatrix(True, count, T.access_ptr(a[row, 0]), T.access_ptr(words, "w"))
            T.ptx_stmatrix(0, count, T.access_ptr(b[row, 0], "w"), *[words[i] for i in range(count)], "m8n8")
            T.copy(b[: count * 8, :], B)

    a = torch.arange(count * 64).half().view(count, 8, 8)
    assert_same(checked(where, kernel, a.view(-1, 8)), a.mT.reshape(-1, 8))


def emitted_gemm(dtype, total, transpose_a, transpose_b, columns, m_first):
    depth = 2 * 256 // T.dtype(dtype).bits
    emitter = T.TensorCoreIntrinEmitter(
        dtype, dtype, total, transpose_a, transpose_b, 2, 2, 32, columns, depth, is_m_first=m_first
    )
    m, n = 64, 2 * columns

    @T.prim_func
    def kernel(A: T.Tensor((m, 2 * depth), dtype), B: T.Tensor((2 * depth, n), dtype), C: T.Tensor((m, n), total)):
        with T.Kernel(1, threads=emitter.threads):
            a = T.alloc_shared((depth, m) if transpose_a else (m, depth), dtype)
            b = T.alloc_shared((n, depth) if transpose_b else (depth, n), dtype)
            left = T.alloc_local(emitter.warp_rows * emitter.local_size_a, dtype)
            right = T.alloc_local(emitter.warp_cols * emitter.local_size_b, dtype)
            sums = T.alloc_local(emitter.warp_rows * emitter.warp_cols * emitter.local_size_out, total)
            T.annotate_layout({a: T.make_mma_swizzle_layout(a)})
            T.clear(sums)
            for chunk in T.Pipelined(2, num_stages=2):
                for i, k in T.Parallel(m, depth):
                    a[(k, i) if transpose_a else (i, k)] = A[i, chunk * depth + k]
                for k, j in T.Parallel(depth, n):
                    b[(j, k) if transpose_b else (k, j)] = B[chunk * depth + k, j]
                for step in range(2):
                    emitter.ldmatrix_a(left, a, step)
                    emitter.ldmatrix_b(right, b, step)
                    emitter.mma(left, right, sums)
            emitter.stmatrix(sums, C, pid_m=0, pid_n=0)

    return kernel, integers(m, 2 * depth, dtype=dtype), integers(2 * depth, n, dtype=dtype)


@on_hopper
@pytest.mark.parametrize(
    "form",
    [
        ("float16", "float32", False, True, 32, False),
        ("bfloat16", "float32", True, False, 24, True),
        ("int8", "int32", True, True, 8, False),
        ("float32", "float32", False, False, 16, True),
        ("float64", "float64", False, True, 16, False),
    ],
    ids=str,
)
def test_the_emitter_writes_a_gemm(where, form):
    kernel, a, b = emitted_gemm(*form)
    assert_same(checked(where, kernel, a, b, every_pass=False), a.double() @ b.double())


def test_the_emitters_layouts_are_those_of_the_instructions():
    def places(layout, *index):
        return (*layout.map_forward_thread(index), *layout.map_forward_index(index))

    options = {"accum_dtype": "float32", "warp_row_tiles": 32, "warp_col_tiles": 48, "chunk": 32}
    warps, groups = T.TensorCoreIntrinEmitter(block_col_warps=4, **options), WgmmaEmitter(block_row_warps=8, **options)
    # Row 57 is row 9 of the second tile of the second warp down; column 107 is column 11 of the third warp across.
    assert places(warps.make_mma_store_layout(torch.empty(64, 192)), 57, 107) == (5 * 32 + 5, 24 + 7)
    assert places(warps.make_mma_load_layout(torch.empty(64, 32), "A"), 57, 27) == (32 + 5, 16 + 8 + 7)
    assert places(warps.make_mma_load_layout(torch.empty(32, 192), "B"), 27, 107) == (4 * 32 + 13, 24 + 7)
    assert places(groups.make_mma_store_layout(torch.empty(256, 96)), 217, 59) == (13 * 32 + 5, 24 + 7)
    assert (T.get_ldmatrix_offset("A", 21, 3, 64), T.get_ldmatrix_offset("B", 21, 3, 64, "int8", True)) == (
        (5, 11),
        (13, 3),
    )
    assert T.get_swizzle_layout(13, 75, 128, "float16") == (1, 13, (1 ^ 5) * 8 + 3)
    assert T.get_swizzle_layout(13, 27, 32, T.float16) == (0, 13, (3 ^ 2) * 8 + 3)


@on_hopper
@pytest.mark.parametrize(("mask", "sources"), [(0b1111, [0, 0, 0, 0]), (0b0110, [0, 1, 1, 3]), (None, [0, 1, 2, 3])])
def test_the_blocks_of_a_mask_get_the_tile_of_the_first(where, mask, sources):
    @T.prim_func
    def kernel(A: T.Tensor((8, 64), "float32"), B: T.Tensor((8, 64), "float32")):
        with T.ClusterKernel(8, cluster_dims=4, threads=32) as bx:
            tile = T.alloc_shared(64, "float32")
            T.copy_cluster(A[bx, :], tile, cluster_mask=mask)
            T.copy(tile, B[bx, :])

    a = integers(8, 64)
    assert_same(checked(where, kernel, a, every_pass=False), a.view(2, 4, 64)[:, sources].reshape(8, 64))


@pytest.mark.parametrize(
    ("target", "func", "words"),
    [
        ("sm_80", hand_wgmma, "sm_80 has no wgmma"),
        ("sm_80", box_gemm, "sm_80 has no tma"),
        ("gfx942", lambda: emitted_gemm("float16", "float32", False, True, 32, False)[0], "has no ldmatrix"),
        ("sm_80", lambda: emitted_gemm("float8_e5m2", "float32", False, True, 32, False)[0], "has no mma.sync that"),
    ],
)
def test_a_target_without_the_hardware_is_refused(target, func, words):
    with pytest.raises(TileError, match=words) as caught:
        tilelang.compile(func(), target=target)
    assert caught.value.filename == __file__


def mma(a, b, c, shape="m16n8k16", offset=0):
    T.ptx_mma("float32", shape, "row", "col", "fp16", "fp16", "fp32", a, offset, b, 0, c, 0, False)


def wgmma(descriptor, sums, shape="m64n8k16", types=("fp16", "fp16", "fp32"), k_major=True):
    T.ptx_wgmma_ss("float32", shape, k_major, True, *types, descriptor, 0, descriptor, 0, sums, 0, 1, 1, 1)


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda x: mma(x.half, x.half, x.sums, "m16n16k16"), "no shape m16n16k16"),
        (lambda x: mma(x.half, x.half, x.fragment), "must be in local memory"),
        (lambda x: mma(x.half, x.half, x.sums, offset=4), "takes 8 elements of float16 from element 4"),
        (lambda x: wgmma(x.sums, x.sums), "needs a descriptor"),
        (lambda x: wgmma(x.descriptor, x.sums, "m64n12k16"), "no shape m64n12k16"),
        (lambda x: wgmma(x.descriptor, x.sums, types=("bf16", "fp16", "fp32")), "no form that adds bfloat16"),
        (lambda x: wgmma(x.descriptor, x.sums, "m64n8k32", ("e4m3", "e4m3", "fp32"), False), "only K-major"),
        (lambda x: T.increase_descriptor_offset(x.descriptor, 8), "multiples of 16 bytes"),
        (lambda x: T.ptx_ldmatrix(False, 3, x.tile, x.half), "1, 2 or 4 matrices"),
        (lambda x: T.warpgroup_fence_operand(x.tile), "takes a fragment or a local array"),
        (lambda x: matrix_map(x.A, (32, 8)), "needs a box with rows of as many"),
        (lambda x: matrix_map(x.A, (64, 8), kind=11), "does not support the data type 11"),
        (lambda x: T.create_tma_descriptor(6, 1, x.A, T.get_thread_binding(), 2, 8, 1, 0, 0, 0, 0), "not known before"),
        (lambda x: T.tma_store(matrix_map(x.A, (64, 64)), x.tile, 0, 0), "does not fit"),
        (lambda x: T.tma_store(matrix_map(x.A, (64, 8)), x.tile, 0), "takes 2 coordinates"),
        (lambda x: T.copy_cluster(x.tile, x.tile, dst_block=1), "another block's shared memory"),
    ],
)
def test_a_form_that_cannot_be_honoured_names_its_cause(use, words):
    with pytest.raises(TileError, match=words) as caught:

        @T.prim_func
        def kernel(A: T.Tensor((64, 64), "float16")):
            with T.Kernel(1, threads=128):
                arrays = {"half": T.alloc_local(8, "float16"), "sums": T.alloc_local(4, "float32")}
                tiles = {"tile": T.alloc_shared((8, 64), "float16"), "fragment": T.alloc_fragment(512, "float32")}
                use(SimpleNamespace(A=A, descriptor=T.alloc_wgmma_desc(), **arrays, **tiles))

    assert caught.value.filename == __file__


def test_a_tile_that_cannot_keep_its_layout_is_refused_where_it_is_addressed():
    with pytest.raises(TileError, match="goes by addresses in `tile`, but it cannot have its layout") as caught:

        @T.prim_func
        def kernel(A: T.Tensor((64, 64), "float16")):
            with T.Kernel(1, threads=128):
                tile = T.alloc_shared((64, 64), "float16")
                T.annotate_layout({tile: make_swizzled_layout(tile)})
                T.clear(T.reshape(tile, 4096))
                T.tma_store(matrix_map(A, (64, 64)), tile, 0, 0)

    assert caught.value.lineno == line_of("T.tma_store")
