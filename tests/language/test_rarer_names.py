"""Names that few kernels use: sized accesses, forms from TVM's script, and other ways to declare sizes."""

import pytest
import torch
from tvm import tirx

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, line_of, on, on_hopper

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


def test_rounding_to_nearest_runs_everywhere(where):
    @T.prim_func
    def kernel(A: T.Tensor((64,), "float32"), B: T.Tensor((64,), "float32"), C: T.Tensor((6, 64), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                a, b = A[i], B[i]
                C[0, i], C[1, i] = T.ieee_add(T.ieee_mul(a, b), b), T.ieee_sub(a, b)
                C[2, i], C[3, i] = T.ieee_fdiv(a, b), T.ieee_frcp(b)
                C[4, i], C[5, i] = T.ieee_fsqrt(b), T.ieee_frsqrt(b)

    a, b = torch.randn(64), torch.rand(64) + 0.5
    root = b.double().sqrt()
    expected = torch.stack([a * b + b, a - b, a / b, 1 / b, root.float(), (1 / root).float()])
    assert_same(where.run(kernel, a, b, pass_configs={"tl.enable_fast_math": True}), expected)


@on("cpu", "gfx942", "sm_80")
def test_a_directed_rounding_needs_an_nvidia_gpu(where):
    @T.prim_func
    def kernel(A: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            A[0] = T.ieee_fdiv(A[0], 3.0, "rz")

    a = torch.ones(1)
    if where.name == "gpu_sm_80":
        where.run(kernel, a, outputs=0)
        assert_same(a, torch.tensor([1 / 3]).nextafter(torch.zeros(1)))
        return
    with pytest.raises(tilelang.TileError, match="no rounding 'rz'") as caught:
        where.run(kernel, a, outputs=0)
    assert caught.value.lineno == line_of("T.ieee_fdiv")


@on_both
def test_an_operand_with_an_effect_is_evaluated_once(where):
    @T.prim_func
    def kernel(Count: T.Tensor((1,), "int32"), Out: T.Tensor((5,), "int32")):
        def ticket():
            return T.atomic_add(Count[0], 1, return_prev=True)

        with T.Kernel(1, threads=1):
            octets = T.reinterpret(ticket(), "uint8x4")
            Out[0] = octets[0] + octets[1]
            Out[1] = sum(divmod(ticket(), 10))
            Out[2] = ticket() in (1, 2, 261)
            Out[3] = sum(T.index_to_coordinates(ticket(), (100, 10)))
            Out[4] = T.align_up(300, ticket())

    count = torch.tensor([259], dtype=torch.int32)
    assert_same(where.run(kernel, count), [3 + 1, 26 + 0, 1, 26 + 2, 526])
    assert count.item() == 264


def test_a_factory_may_annotate_its_sizes_with_dtypes():
    def ones(count):
        @T.prim_func
        def kernel(A: T.Tensor((count,), "float32")):
            with T.Kernel(1):
                T.fill(A, 1)

        return kernel

    @tilelang.jit(out_idx=0, target="cpu")
    def make(count: T.int32):
        return ones(count)

    assert_same(make(5)(), torch.ones(5))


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
