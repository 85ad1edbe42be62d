"""Vector loops give the serial result, and copies read before they write, where their operands share memory."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, on
from tilelang_core.errors import TileError

everywhere = on("cpu", "sm_90a")
#: What iteration `i` stores in B[i]. They take tensors of the kernel and Python's lists alike.
VALUES = {
    "copy": lambda A, i: A[i],
    "sum": lambda A, i: A[i] + 1,
    "one element": lambda A, i: A[5] + 1,
    "gather": lambda A, i: A[A[4] // 64 * 4 + i] + 64,
}


@everywhere
@pytest.mark.parametrize("value", VALUES)
@pytest.mark.parametrize("through", ["tensors", "addresses", "one tensor"])
def test_a_vector_loop_over_shared_memory(where, value, through):
    @T.prim_func
    def kernel(A: T.Tensor((24,), "int32"), B: T.Tensor((16,), "int32"), At: T.Tensor((2,), T.ptr)):
        with T.Kernel(1, threads=1):
            if through == "addresses":
                A, B = T.make_tensor(At[0], (24,), "int32"), T.make_tensor(At[1], (16,), "int32")
            for i in T.vectorized(16):
                stored = VALUES[value](A, i)
                if through == "one tensor":
                    A[i + 4] = stored
                else:
                    B[i] = stored

    expected, memory = list(range(24)), torch.arange(24, dtype=torch.int32, device=where.device)
    for i in range(16):
        expected[i + 4] = VALUES[value](expected, i)
    other = memory.clone() if through == "addresses" else memory
    addresses = torch.tensor([memory.data_ptr(), memory[4:].data_ptr()], device=where.device)
    compiled = where.compile(kernel, outputs=0)
    (compiled.simulate if where.simulated else compiled)(memory, other[4:20], addresses)
    assert memory.tolist() == expected


@everywhere
def test_a_slice_is_loaded_before_it_is_stored(where):
    @T.prim_func
    def kernel(A: T.Tensor((8,)), B: T.Tensor((8,))):
        with T.Kernel(1, threads=1):
            B[0:8] = A[0:8] + 1

    memory = torch.zeros(9, device=where.device)
    compiled = where.compile(kernel, outputs=0)
    (compiled.simulate if where.simulated else compiled)(memory[:8], memory[1:])
    assert memory.tolist() == [0] + [1] * 8


@everywhere
def test_a_copy_reads_before_it_writes(where):
    @T.prim_func
    def kernel(At: T.Tensor((2,), "int32"), A: T.Tensor((5, 300), "int32")):
        with T.Kernel(1, threads=32):
            first, second = T.alloc_shared((300,), "int32"), T.alloc_shared((300,), "int32")
            T.copy(A[0, 0:256], A[0, 3:259])
            T.copy(A[1, 0:256], A[1, At[0] : At[1]])
            T.copy(A[2, :], first)
            T.copy(first[0 : At[1]], first[At[0]])
            T.copy(first, A[2, :])
            T.copy(A[3, :], second)
            T.copy(T.reshape(second, (2, 150))[0, :], second[3:153])
            T.copy(second, A[3, :])
            T.copy(A[A[4, 0] - 1200, :], A[4, :])

    a = torch.arange(1500, dtype=torch.int32).view(5, 300)
    expected = a.clone()
    for row, count in enumerate([256, 97, 100, 150]):
        expected[row, 3 : 3 + count] = a[row, :count]
    expected[4] = expected[0]
    where.run(kernel, torch.tensor([3, 100]).int(), a, outputs=0)
    assert_same(a, expected)


@on("cpu", "sm_90a")
@pytest.mark.parametrize(("down", "across"), [(0, 2), (2, 0), (1, 0)])
def test_a_long_copy_reads_before_it_writes(where, down, across):
    @T.prim_func
    def kernel(y: T.int32, x: T.int32, A: T.Tensor((132, 132), "int32")):
        with T.Kernel(1):
            T.copy(A[1:131, 1:131], A[y : y + 130, x : x + 130])

    a = torch.arange(132 * 132).int().view(132, 132)
    expected = a.clone()
    expected[down : down + 130, across : across + 130] = a[1:131, 1:131]
    where.run(kernel, down, across, a, outputs=0)
    assert_same(a, expected)


@on("cpu", "sm_90a")
@pytest.mark.parametrize(("read", "written"), [(0, 4), (4, 0), (0, 1)])
def test_so_does_a_copy_between_tensors_that_overlap(where, read, written):
    @T.prim_func
    def kernel(A: T.Tensor((1024,), "int32"), B: T.Tensor((1024,), "int32")):
        with T.Kernel(1):
            T.copy(A, B)

    whole = torch.arange(1028).int().to(where.device)
    compiled = where.compile(kernel, outputs=0)
    (compiled.simulate if where.simulated else compiled)(whole[read:][:1024], whole[written:][:1024])
    assert_same(whole[written:][:1024].cpu(), torch.arange(1024).int() + read)


@on("cpu")
def test_a_long_copy_from_a_row_across_a_column_is_refused(where):
    @T.prim_func
    def kernel(A: T.Tensor((2**15, 2**15), "int8")):
        with T.Kernel(1):
            T.copy(A[1, :], A[:, 2])

    with pytest.raises(TileError, match="overwrites its own source"):
        where.compile(kernel, outputs=0)
