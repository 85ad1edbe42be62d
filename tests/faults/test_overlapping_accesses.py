"""Vector loops give the serial result, and copies read before they write, where their operands share memory."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import on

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
