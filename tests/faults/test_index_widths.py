"""An index from data keeps its value, whatever its type, all the way to the address."""

import re

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on
from tilelang_core.errors import OutOfBounds

ROWS = 260
#: For each type, rows inside the tensor, and rows outside it whose low bits or whose signed reading lie inside.
INDICES = {
    "int8": [127, 3, -128, -1],
    "uint8": [255, 128, 3, 252],
    "int16": [257, 3, -(2**15), 2**15 - 8],
    "uint32": [3, 2**31 + 3, 2**32 - 8, 259],
    "int64": [3, 2**32 + 3, 3 - 2**32, 2**63 - 9],
    "uint64": [3, 2**32 + 3, 2**63 + 3, 259],
}


@pytest.mark.parametrize("dtype", INDICES)
def test_rows_chosen_by_data(where, dtype):
    @T.prim_func
    def kernel(
        At: T.Tensor((4,), dtype), A: T.Tensor((ROWS, 32)), Got: T.Tensor((3, 4, 4, 32)), Put: T.Tensor((4, ROWS, 32))
    ):
        with T.Kernel(1, threads=32):
            tile = T.alloc_shared((4, 32), "float32")
            for k in T.Pipelined(4, num_stages=2):
                T.copy(A[At[k], 0], tile)
                T.copy(tile, Got[0, k, 0, 0])
            for k in T.serial(4):
                at = At[k]
                for j in T.Parallel(32):
                    Got[1, k, 0, j] = A[at, j]
                    Put[0, at, j] = 1
                    T.atomic_add(Put[1, at, j], 1)
                for j in T.Parallel(8):
                    Got[2, k, 0, j * 4 : j * 4 + 4] = A[at, j * 4 : j * 4 + 4]
                T.fill(Put[2, at, :], 1)
                T.atomic_add(Put[3, at, 0:32], A[0, :])

    a, got, put = integers(ROWS, 32) + 4, torch.zeros(3, 4, 4, 32), torch.zeros(4, ROWS, 32)
    a[0] = 1
    gets, puts = got.clone(), put.clone()
    for k, at in enumerate(INDICES[dtype]):
        for row in (row for row in range(4) if 0 <= at + row < ROWS):
            gets[0, k, row] = a[at + row]
        if 0 <= at < ROWS:
            gets[1:, k, 0], puts[:, at] = a[at], 1
    where.run(kernel, torch.tensor(INDICES[dtype], dtype=getattr(torch, dtype)), a, got, put, outputs=0)
    assert_same(got, gets)
    assert_same(put, puts)


@on("cpu", "sm_80")
@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [
        ("uint8", (250, 255, 2)),
        ("int8", (-100, 100, 70)),
        ("int32", (0, 2**31 - 1, 2**29)),
        ("uint32", (2**31 - 2, 2**32 - 1, 2**30)),
        ("int64", (2**32, -(2**32), -(2**31))),
    ],
)
def test_loop_bounds(where, dtype, bounds):
    @T.prim_func
    def kernel(B: T.Tensor((3,), dtype), Out: T.Tensor((3, 8), "int64")):
        with T.Kernel(1, threads=1):
            for row, loop in enumerate([T.serial(B[0], B[1], B[2]), T.serial(*bounds), T.serial(0, 2**33, 2**30)]):
                count = T.alloc_var("int32")
                for at in loop:
                    Out[row, count] = at
                    count += 1

    out = torch.zeros(3, 8, dtype=torch.int64)
    where.run(kernel, torch.tensor(bounds, dtype=getattr(torch, dtype)), out, outputs=0)
    assert out.tolist() == [[*range(*bounds), *[0] * 8][:8]] * 2 + [[*range(0, 2**33, 2**30)]]


@on("cpu", "sm_90a")
def test_a_slice_may_stop_at_the_greatest_uint32(where):
    @T.prim_func
    def kernel(Stop: T.Tensor((1,), "uint32"), A: T.Tensor((8,)), B: T.Tensor((8,))):
        with T.Kernel(1):
            T.copy(A, B[0 : Stop[0]])

    a = integers(8)
    assert_same(where.run(kernel, torch.tensor([2**32 - 1], dtype=torch.uint32), a), a)


@pytest.mark.parametrize(
    "offset",
    [
        lambda start, bx: start + bx * 4096,
        lambda start, bx: bx << 12,
        lambda start, bx: T.if_then_else(start > 0, bx * 4096, 0),
    ],
)
def test_offsets_into_a_huge_tensor_do_not_wrap(offset):
    @T.prim_func
    def kernel(start: T.int64, A: T.Tensor((2**32,), "uint8")):
        with T.Kernel(2**20, threads=1) as bx:
            at = offset(start, bx)
            A[at] = 1

    source = tilelang.compile(kernel, target="sm_80").get_kernel_source()
    assert re.search(r"int64_t\(bx\) (\* 4096|<< 12)", source) and not re.search(r"bx (\* 4096|<< 12)", source)


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_a_wide_index_outside_a_tile_is_found(target):
    @T.prim_func
    def kernel(At: T.Tensor((1,), "int64"), A: T.Tensor((8,))):
        with T.Kernel(1, threads=1):
            tile = T.alloc_shared((8,), "float32")
            T.copy(A, tile)
            A[0] = tile[At[0]]

    compiled = tilelang.compile(kernel, target=target)
    with pytest.raises(OutOfBounds, match=str(2**32 + 3)):
        (compiled if target == "cpu" else compiled.simulate)(torch.tensor([2**32 + 3]), torch.zeros(8))


def test_an_index_that_overflows_is_the_one_that_was_checked():
    @T.prim_func
    def kernel(Page: T.Tensor((1,), "int32"), A: T.Tensor((256,)), B: T.Tensor((64,))):
        with T.Kernel(1, threads=64):
            page = Page[0]
            for i in T.Parallel(64):
                B[i] = A[page * 64 + i]

    source = tilelang.compile(kernel, target="sm_80").get_kernel_source()
    assert "A[int(page * 64u) + tx]" in source


def test_data_wraps_alike_beside_a_huge_tensor():
    @T.prim_func
    def kernel(address: T.int64, X: T.Tensor((4,), "int32"), Out: T.Tensor((3, 4), "int32")):
        with T.Kernel(1):
            huge = T.make_tensor(address, (2**31,), "int32")
            for i in T.Parallel(4):
                product = huge[i] * 65539
                remainder = product % 7
                high = X[i] << 16
                low = high >> 16
                Out[0, i], Out[1, i], Out[2, i] = remainder, low, product < 0

    x = torch.tensor([3, 40000, 2**20 + 1, -(2**30) - 5]).int()
    compiled = tilelang.compile(kernel, out_idx=-1, target="cpu")
    assert any("64 bits" in str(remark) for remark in compiled.remarks)
    assert_same(compiled(x.data_ptr(), x), torch.stack([x * 65539 % 7, x << 16 >> 16, x * 65539 < 0]))
