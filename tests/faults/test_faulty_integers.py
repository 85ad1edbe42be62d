"""Sizes, strides and integer arithmetic at their edges."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import PLACES, assert_same, integers, line_of
from tilelang_core.errors import TileError

SIZES = {"static": 2**32, "int64": T.dynamic("n", "int64"), "plain": T.dynamic("n")}


def filling(size, by_fill):
    @T.prim_func
    def kernel(A: T.Tensor((size,), "bfloat16")):
        with T.Kernel(T.ceildiv(size, 8192)) as bx:
            if by_fill:
                T.fill(A[bx * 8192 : (bx + 1) * 8192], 3)
            else:
                for i in T.Parallel(8192):
                    A[bx * 8192 + i] = 3

    return kernel


each_fill = pytest.mark.parametrize("by_fill", [False, True], ids=["Parallel", "fill"])


@each_fill
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "place", [pytest.param(f"gpu_{arch}", marks=pytest.mark.gpu(arch)) for arch in ("sm_80", "sm_90a", "gfx942")]
)
def test_filling_four_billion_elements(place, size, by_fill):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 9 << 30:
        pytest.skip("needs 9 GiB of free GPU memory")
    a = torch.zeros(2**32, dtype=torch.bfloat16, device="cuda")
    PLACES[place].compile(filling(SIZES[size], by_fill), outputs=0)(a)
    assert all(bool((part == 3).all()) for part in a.split(2**28))


@each_fill
@pytest.mark.parametrize("size", [9000, *list(SIZES.values())[1:]], ids=list(SIZES))
def test_filling_a_small_tensor(where, size, by_fill):
    a, kernel = torch.zeros(9008, dtype=torch.bfloat16), where.compile(filling(size, by_fill), outputs=0)
    where.call(kernel, a[:9000])
    assert_same(a, torch.tensor([3] * 9000 + [0] * 8))
    if where.target != "cpu" and size is not SIZES["int64"]:
        assert "int64" not in kernel.trace[-1].ir


@pytest.mark.parametrize(
    ("rows", "pitch"),
    [
        (T.dynamic("rows", "int32"), T.dynamic("pitch", "int64")),
        (T.dynamic("rows", "int64"), T.dynamic("pitch", "int32")),
        (6, T.dynamic("pitch", "int64")),
        (6, T.dynamic("pitch")),
    ],
    ids=["wide stride", "wide size", "only a wide stride", "only a stride"],
)
def test_dynamic_strides(where, rows, pitch):
    @T.prim_func
    def kernel(A: T.StridedTensor((rows, 40), (pitch, 1), "float32"), B: T.Tensor((rows, 40), "float32")):
        with T.Kernel(rows) as bx:
            for j in T.Parallel(40):
                B[bx, j] = A[bx, j]

    compiled = where.compile(kernel)
    for width in (48, 43):
        a = torch.randn(6, width)[:, :40]
        assert_same(where.call(compiled, a), a)


def test_a_shared_size_comes_from_a_tensor_that_is_there(where):
    n = T.dynamic("n")

    @T.prim_func
    def kernel(Unused: T.Tensor((n,), "float32"), A: T.Tensor((n,), "float32"), B: T.Tensor((n,), "float32")):
        with T.Kernel(T.ceildiv(n, 128)) as bx:
            T.copy(A[bx * 128 : bx * 128 + 128], B[bx * 128 : bx * 128 + 128])

    a = torch.randn(200)
    assert_same(where.run(kernel, None, a), a)


def with_absent_tensor(needed_by):
    m, pitch = T.dynamic("m"), T.dynamic("pitch")

    @T.prim_func
    def kernel(
        Unused: T.StridedTensor((m, 4), (pitch, 1), "float32"),
        A: T.Tensor((8,), "float32"),
        B: T.Tensor((m if needed_by == "output" else 8,), "float32"),
    ):
        with T.Kernel(m if needed_by == "grid" else 1):
            for i in T.Parallel(8):
                B[i] = A[i]

    return kernel


def test_sizes_that_only_an_absent_tensor_has(where):
    a = torch.randn(8)
    assert_same(where.run(with_absent_tensor(None), None, a), a)
    for needed_by in ("grid", "output"):
        with pytest.raises(TileError, match=r"\bm\b"):
            where.run(with_absent_tensor(needed_by), None, a)


def test_narrow_shifts(where):
    @T.prim_func
    def kernel(
        X: T.Tensor((256,), "uint16"),
        Y: T.Tensor((256,), "int8"),
        Left: T.Tensor((256,), "uint32"),
        Right: T.Tensor((256,), "uint16"),
    ):
        with T.Kernel(1):
            for i in T.Parallel(256):
                Left[i] = T.cast(X[i] << 20, T.uint32)
                Right[i] = T.cast(Y[i] >> 1, T.uint16)

    x, y = torch.randint(0, 2**16, (256,)), torch.arange(-128, 128)
    left, right = where.run(kernel, x.to(torch.uint16), y.to(torch.int8), outputs=2)
    assert_same(left, (x << 20) % 2**32)
    assert_same(right, (y >> 1) % 2**16)


def test_division_of_negative_numbers(where):
    @T.prim_func
    def kernel(A: T.Tensor((64,), "int32"), B: T.Tensor((64,), "int32"), C: T.Tensor((6, 64), "int32")):
        with T.Kernel(1):
            for i in T.Parallel(64):
                C[0, i] = T.ceildiv(7, -3)
                C[1, i] = T.ceildiv(A[i], B[i])
                C[2, i] = A[i] // B[i]
                C[3, i] = A[i] % B[i]
                C[4, i] = T.truncdiv(A[i], B[i])
                C[5, i] = (i - 40) // 8 * 100 + (i - 40) % 8

    a, b = integers(64, dtype="int32", limit=50), integers(64, dtype="int32", limit=4) * 2 + 1
    a[0], b[0], i = 7, -3, torch.arange(64) - 40
    rows = [torch.full((64,), -2), (a / b).ceil(), a // b, a % b, (a / b).trunc(), i // 8 * 100 + i % 8]
    assert_same(where.run(kernel, a, b), torch.stack(rows))


@pytest.mark.parametrize("operator", [lambda a, b: a % b, lambda a, b: a // b], ids=["%", "//"])
def test_floor_division_of_floats_is_refused_with_what_to_write_instead(operator):
    with pytest.raises(TileError, match=r"(?s)needs integers.*float32.*T.floor\(a / b\) or T.fmod") as caught:

        @T.prim_func
        def kernel(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")):
            with T.Kernel(1):
                for i in T.Parallel(32):
                    B[i] = operator(A[i], 1.5)

    assert caught.value.lineno == line_of("B[i] =")
