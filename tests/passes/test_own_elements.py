"""Code outside T.Parallel uses a fragment in place if each thread touches only what it holds."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, on

BY_ROWS = T.Fragment((64, 4), forward_thread_fn=lambda i, j: i)
IN_PAIRS = T.Fragment((32, 4), forward_thread_fn=lambda i, j, copy: i * 2 + copy, replicate=2)
VALUES = torch.arange(256, dtype=torch.int32).view(64, 4)
on_gpus = on("sm_80", "sm_90a", "gfx942")


def converts(kernel):
    return any("converted through shared memory" in remark.message for remark in kernel.remarks)


@on_gpus
@pytest.mark.parametrize("flip", [0, 1, 32])
@pytest.mark.parametrize("first", [0, 64])
def test_a_thread_changes_a_row_in_place_only_if_it_holds_it(where, flip, first):
    @T.prim_func
    def kernel(A: T.Tensor((64, 4), "int32"), B: T.Tensor((64, 4), "int32")):
        with T.Kernel(1, threads=first + 64):
            tx = T.get_thread_binding()
            if tx >= first:
                x, row = T.alloc_fragment((64, 4), "int32"), (tx - first) ^ flip
                T.annotate_layout({x: BY_ROWS})
                T.copy(A, x)
                for j in T.serial(1, 4):
                    if row % 3:
                        x[row, j] = x[row, j - 1] * 2 + x[row, j]
                T.copy(x, B)

    expected, changed = VALUES.clone(), torch.arange(64) % 3 != 0
    for j in range(1, 4):
        expected[changed, j] += expected[changed, j - 1] * 2
    compiled = where.compile(kernel)
    assert_same(where.call(compiled, VALUES), expected)
    assert converts(compiled) == bool(flip)


@on_gpus
@pytest.mark.parametrize("writes", [False, True])
def test_a_row_that_two_threads_hold_is_read_in_place_but_written_for_both(where, writes):
    @T.prim_func
    def kernel(A: T.Tensor((32, 4), "int32"), B: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            x, tx = T.alloc_fragment((32, 4), "int32"), T.get_thread_binding()
            T.annotate_layout({x: IN_PAIRS})
            T.copy(A, x)
            if writes and tx % 2 == 0:
                x[tx // 2, 3] = -tx
            B[tx] = x[tx // 2, 3]

    compiled = where.compile(kernel)
    expected = -2 * torch.arange(32, dtype=torch.int32) if writes else VALUES[:32, 3]
    assert_same(where.call(compiled, VALUES[:32]), expected.repeat_interleave(2))
    assert converts(compiled) == writes


@on_gpus
def test_an_index_from_data_goes_through_shared_memory(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 4), "int32"), Rows: T.Tensor((64,), "int32"), B: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=64):
            x, tx = T.alloc_fragment((64, 4), "int32"), T.get_thread_binding()
            T.annotate_layout({x: BY_ROWS})
            T.copy(A, x)
            B[tx] = x[tx, 0] + x[Rows[tx], 1]

    rows = torch.randperm(64, dtype=torch.int32)
    assert_same(where.run(kernel, VALUES, rows), VALUES[:, 0] + VALUES[rows, 1])
