"""Other ways to reach a buffer, and tensors that a kernel mentions without reaching them."""

import math

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on

on_both = on("cpu", "sm_90a")


@on_both
def test_none_stands_for_a_tensor_that_only_assumptions_and_unused_names_mention(where):
    n, slots = T.dynamic("n, slots")

    @T.prim_func
    def kernel(A: T.Tensor((n,), "int32"), Slots: T.Tensor((slots,), "int32"), B: T.Tensor((n,), "int32")):
        with T.Kernel(n, threads=1) as row:
            T.assume(slots > 0)
            T.assume(n % 5 == 0)
            slot = Slots[row]
            following = slot + 1
            T.assume(following < n)
            B[row] = A[row] * 2

    a, compiled = integers(5, dtype="int32"), where.compile(kernel)
    assert_same(where.call(compiled, a, None), a * 2)
    with pytest.raises(tilelang.TileError, match="n % 5 == 0"):
        where.call(compiled, a[:4], None)


def test_tensors_laid_over_part_of_a_buffer(where):
    @T.prim_func
    def kernel(A: T.Tensor((16, 64), "float32"), pitch: T.int32, B: T.Tensor((3, 8, 32), "float32")):
        with T.Kernel(1):
            even = T.StridedTensor((8, 32), (128, 1), "float32", data=A.data)
            skewed = T.make_tensor(A.data, (8, 32), "float32", strides=(pitch, 1))
            stage, whole = T.alloc_shared((4, 32), "float32"), T.alloc_shared((16, 64), "float32")
            for k in T.Pipelined(2, num_stages=2):
                T.copy(even[k * 4, 0], stage)
                T.copy(stage, B[0, k * 4, 0])
            T.copy(skewed, B[1, :, :])
            T.copy(A, whole)
            T.copy(T.Tensor((8, 32), "float32", whole.data), B[2, :, :])

    a = integers(16, 64, limit=99)
    expected = torch.stack([a[::2, :32], a.as_strided((8, 32), (33, 1)), a[:4].view(8, 32)])
    assert_same(where.run(kernel, a, 33), expected)


@on_both
def test_a_strided_tensor_with_no_gaps_is_reshaped(where):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.StridedTensor((n, 4, 8), (32, 8, 1), "float32"), B: T.Tensor((n, 32), "float32")):
        with T.Kernel(n) as row:
            T.copy(T.reshape(A, (n, 32))[row, :], B[row, :])

    a = integers(3, 4, 8, limit=99)
    assert_same(where.run(kernel, a), a.view(3, 32))


def test_a_tensor_cannot_be_laid_over_a_smaller_buffer():
    with pytest.raises(tilelang.TileError, match="holds 256 bits"):

        @T.prim_func
        def kernel(A: T.Tensor((8,), "float32")):
            with T.Kernel(1):
                T.clear(T.make_tensor(A.data, (9,), "float32"))


@on_both
def test_a_slice_is_sliced_again(where):
    @T.macro
    def swap_halves(src, dst, half: T.Var | int, unused: T.int32 | None = None):
        T.copy(src[half:], dst[:half])
        T.copy(src[:half], dst[-half:])

    @T.prim_func
    def kernel(A: T.Tensor((4, 64), "float32"), B: T.Tensor((4, 32), "float32")):
        with T.Kernel(4) as row:
            assert isinstance(row, T.Var)
            swap_halves(A[row, 8:40], B[row, :], 16)

    a = integers(4, 64, limit=99)
    assert_same(where.run(kernel, a), a[:, 8:40].roll(16, 1))


@on_both
def test_pythons_roundings_and_quantifiers(where):
    @T.prim_func
    def kernel(A: T.Tensor((32, 2), "float32"), B: T.Tensor((32, 5), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(32):
                B[i, 0], B[i, 1], B[i, 2] = round(A[i, 0]), math.floor(A[i, 0]), math.ceil(A[i, 0])
                B[i, 3], B[i, 4] = any(A[i, k] > 0 for k in (0, 1)), all([True, A[i, 0] > 0, A[i, 1] > 0])

    a = integers(32, 2, limit=9) / 4
    rows = [[round(x), math.floor(x), math.ceil(x), x > 0 or y > 0, x > 0 and y > 0] for x, y in a.tolist()]
    assert_same(where.run(kernel, a), rows)


def test_a_buffer_gives_its_own_address():
    @T.prim_func
    def kernel(A: T.Tensor((8,), "float32")):
        with T.Kernel(1, prelude="__device__ void touch(float* at) { *at = 1; }"):
            T.call_extern("handle", "touch", A.access_ptr("w", offset=3))

    compiled = tilelang.compile(kernel, target="sm_80")
    assert "touch(&A[3])" in compiled.get_kernel_source()
    assert compiled.binary
