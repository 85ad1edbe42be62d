"""Names that few kernels use: sized accesses, forms from TVM's script, and other ways to declare sizes."""

import pytest
import torch
from tvm import tirx

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on, on_hopper

on_both = on("cpu", "sm_90a")


@on_both
@pytest.mark.parametrize(("bits", "dtype"), [(32, "float32"), (64, "int8"), (128, "bfloat16"), (256, "int64")])
def test_sized_accesses_move_bits_under_a_predicate(where, bits, dtype):
    count, load, store = bits // T.dtype(dtype).bits, getattr(T, f"ldg{bits}"), getattr(T, f"stg{bits}")

    @T.prim_func
    def kernel(A: T.Tensor((32, count), dtype), B: T.Tensor((32, count), dtype)):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            store(B[31 - tx, :], load(A[tx, 0], pred=tx < 20), pred=tx > 3)

    a, b = integers(32, count, dtype=dtype), integers(32, count, dtype=dtype)
    expected = torch.cat([torch.zeros_like(a[:12]), a[4:20].flip(0), b[28:]])
    where.run(kernel, a, b, outputs=0)
    assert_same(b, expected)


@on_hopper
def test_shared_words_and_bit_searches(where):
    @T.prim_func
    def kernel(A: T.Tensor((32,), "int32"), B: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx, tile = T.get_thread_binding(), T.alloc_shared((32,), "int32")
            T.sts32(tile[tx], T.__ldg(A[tx]))
            B[tx] = T.__ffs(T.lds32(tile[31 - tx]))

    a = integers(32, dtype="int32", limit=8) << 20
    assert_same(where.run(kernel, a), [(value & -value).bit_length() for value in a.flip(0).tolist()])


def test_a_stated_rounding_reaches_the_instruction():
    @T.prim_func
    def kernel(A: T.Tensor((3,), "float32"), D: T.Tensor((1,), "float64")):
        with T.Kernel(1, threads=1):
            A[0] = T.ieee_add(T.ieee_mul(A[0], A[1]), T.ieee_fsqrt(A[2], "ru"), "rz")
            D[0] = T.ieee_fmaf(D[0], D[0], 1.0, rounding_mode="rd")

    ptx = tilelang.compile(kernel, target="sm_90a").ptx
    assert all(name in ptx for name in ("mul.rn.f32", "sqrt.rp.f32", "add.rz.f32", "fma.rm.f64"))


@on_both
def test_handles_matched_with_tensors_of_unnamed_sizes(where):
    rows = tirx.Var("rows", "int32")

    @T.prim_func
    def kernel(Bias: T.Tensor((rows,), "float32"), a: T.handle, b: T.handle):
        n = T.int32()
        A, B = T.match_buffer(a, (n, 4)), T.match_buffer(b, (n, 4))
        with T.Kernel(n, threads=1, name="biased") as row:
            B[row, T.Ramp(0, 1, 4)] = A[row, T.Ramp(0, 1, 4)] + T.Broadcast(Bias[row % rows], 4)

    bias, a = integers(2), integers(6, 4)
    assert_same(where.run(kernel, bias, a), a + bias.repeat(3)[:, None])


@on_both
def test_scans_and_reductions_of_slices_whose_length_varies(where):
    @T.prim_func
    def kernel(A: T.Tensor((40, 8), "float32"), n: T.int32, B: T.Tensor((41, 8), "float32")):
        with T.Kernel(1, threads=64):
            tile, total = T.alloc_shared((40, 8), "float32"), T.alloc_fragment((8,), "float32")
            T.copy(A, tile)
            T.reduce_sum(tile[:n, :], total, dim=0)
            T.cumsum(tile[:n, :], dim=0, reverse=True)
            T.copy(tile, B[:40, :])
            T.copy(total, B[40, :])

    a = integers(40, 8)
    assert_same(where.run(kernel, a, 35), torch.cat([a[:35].flip(0).cumsum(0).flip(0), a[35:], a[:35].sum(0)[None]]))


@on_hopper
def test_the_place_of_a_cluster_in_the_grid(where):
    @T.prim_func
    def kernel(B: T.Tensor((6,), "int32")):
        with T.ClusterKernel(6, cluster_dims=2, threads=32) as block:
            B[block] = T.get_cluster_id() * 100 + T.get_cluster_extent() * 10 + T.get_cluster_size()

    assert_same(where.run(kernel), [32, 32, 132, 132, 232, 232])


def test_a_kernel_made_by_its_class_for_the_cpu():
    @T.prim_func
    def kernel(A: T.Tensor((4,), "int32"), B: T.Tensor((4,), "int32")):
        with T.Kernel(1, is_cpu=True):
            for i in T.serial(4):
                B[i] = sum(divmod(A[i], 3)) + T.get_thread_extent()

    made = tilelang.JITKernel(kernel, out_idx=[1], target=tilelang.backend.target.determine_target("cpu"))
    a = integers(4, dtype="int32", limit=20)
    assert_same(made.torch_function(a), a // 3 + a % 3 + 1)
