"""Loops that wait less for memory: for tiles that a mask removes, behind tables, and in small grids."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on, on_gpus, on_hopper

STEPS, ROWS, DIM = 3, 32, 16
Queries, Keys = T.Tensor((64, DIM), "float16"), T.Tensor((STEPS * ROWS, DIM), "float16")
LENGTHS = [-(2**31), 0, 1, 32, 33, 2**31 - 1]


def padded(form=""):
    """Two products over all of a padded sequence. Past its length the weights are 2."""

    @T.prim_func
    def kernel(Q: Queries, K: Keys, V: Keys, Lengths: T.Tensor((6,), "int32"), Out: T.Tensor((6, 64, DIM), "float32")):
        with T.Kernel(6) as b:
            q, acc = T.alloc_shared((64, DIM), "float16"), T.alloc_fragment((64, DIM), "float32")
            k, v = T.alloc_shared((ROWS, DIM), "float16"), T.alloc_shared((ROWS, DIM), "float16")
            scores, weights = T.alloc_fragment((64, ROWS), "float32"), T.alloc_fragment((64, ROWS), "float16")
            T.copy(Q, q)
            T.clear(acc)
            for step in T.Pipelined(STEPS, num_stages=2):
                first = step * ROWS
                T.copy(K[first, 0], k)
                T.clear(scores)
                T.gemm(q, k, scores, transpose_B=True)
                if form == "read early":
                    T.copy(scores, weights)
                for i, j in T.Parallel(64, ROWS):
                    scores[i, j] = T.if_then_else(first + j < Lengths[b], scores[i, j], 2)
                if form != "read early":
                    T.copy(scores, weights)
                if form != "one tile":
                    T.copy(V[first, 0], v)
                T.gemm(weights, k if form == "one tile" else v, acc)
            T.copy(acc, Out[b, :, :])

    return kernel


def says(kernel, words):
    return any(words in remark.message for remark in kernel.remarks)


def check_padded(where, form, values):
    q, keys = integers(64, DIM, dtype="float16"), integers(STEPS * ROWS, DIM, dtype="float16")
    kernel, lengths = where.compile(padded(form)), torch.tensor(LENGTHS, dtype=torch.int32)
    kept = (torch.arange(STEPS * ROWS) < lengths[:, None, None]) | (form == "read early")
    expected = torch.where(kept, q.double() @ keys.double().T, 2) @ (keys if form == "one tile" else values).double()
    assert_same(where.call(kernel, q, keys, values, lengths), expected)
    return kernel


@on_gpus
def test_tiles_past_a_length_skip_their_first_product_and_still_show_a_nan_in_the_second(where):
    values = integers(STEPS * ROWS, DIM, dtype="float16")
    values[-1, 3] = torch.nan
    kernel = check_padded(where, "", values)
    assert says(kernel, "skip the GEMM into `scores`")
    assert [[each["name"] for each in loop["buffers"]] for loop in kernel.pipelines] == [["k", "v"], ["v"]]


@on("sm_90a")
@pytest.mark.parametrize(("form", "words"), [("read early", "multiplied all the same"), ("one tile", "skip the GEMM")])
def test_what_something_else_reads_of_a_removed_tile_is_still_computed(where, form, words):
    assert says(check_padded(where, form, integers(STEPS * ROWS, DIM, dtype="float16")), words)


def picked(allocate, changes=False, blocks=1, steps=4, stages=2):
    """The sum of the products with the tiles that a table picks. Its first entry says how many."""

    @T.prim_func
    def kernel(
        Q: Queries, K: Keys, Table: T.Tensor((steps + 1,), "int32"), Out: T.Tensor((blocks, 64, ROWS), "float32")
    ):
        with T.Kernel(blocks) as b:
            q, k = T.alloc_shared((64, DIM), "float16"), T.alloc_shared((ROWS, DIM), "float16")
            table, acc = allocate((steps + 1,), "int32"), T.alloc_fragment((64, ROWS), "float32")
            T.copy(Table, table)
            if changes:
                for i in T.Parallel(steps + 1):
                    table[i] -= 1
            T.copy(Q, q)
            T.clear(acc)
            for step in T.Pipelined(T.min(table[0], steps), num_stages=stages):
                if table[step + 1] >= 0:
                    T.copy(K[table[step + 1] * ROWS, 0], k)
                    T.gemm(q, k, acc, transpose_B=True)
            T.copy(acc, Out[b, :, :])

    return kernel


def check_picked(where, table, allocate=T.alloc_shared, changes=False, **sizes):
    q, keys = integers(64, DIM, dtype="float16"), integers(STEPS * ROWS, DIM, dtype="float16")
    kernel, (count, *tiles) = where.compile(picked(allocate, changes, **sizes)), [each - changes for each in table]
    total = keys.view(STEPS, ROWS, DIM)[[each for each in tiles[:count] if each >= 0]].double().sum(0)
    assert_same(where.call(kernel, q, keys, torch.tensor(table, dtype=torch.int32))[0], q.double() @ total.T)
    return kernel.pipelines[0]


@on_hopper
@pytest.mark.parametrize("allocate", [T.alloc_shared, T.alloc_fragment])
def test_a_producer_reads_a_table_from_its_tensor(where, allocate):
    assert check_picked(where, [3, 2, -1, 0, 1], allocate)["kind"] == "specialized"


@on_hopper
def test_a_table_that_the_block_changes_is_read_from_its_tile(where):
    assert check_picked(where, [4, 2, 0, 3, 1], changes=True)["kind"] != "specialized"


@on_hopper
@pytest.mark.parametrize(("steps", "stages", "given"), [(7, 1, 3), (20, 2, 8)])
def test_a_small_grid_gets_as_many_stages_as_go_round_twice(where, steps, stages, given):
    table = [steps, *(each % 4 - 1 for each in range(steps))]
    assert check_picked(where, table, steps=steps, stages=stages)["buffers"][0]["stages"] == given


def test_a_grid_whose_blocks_need_the_shared_memory_keeps_its_stages():
    kernel = tilelang.compile(picked(T.alloc_shared, blocks=132 * 24, steps=20), target="sm_90a")
    assert kernel.pipelines[0]["buffers"][0]["stages"] == 2


@pytest.mark.parametrize(("wait", "stages"), [("none", 8), ("while", 2), ("in C", 2)])
def test_blocks_that_wait_for_each_other_keep_their_stages(wait, stages):
    """More shared memory could leave some of them unstarted on a smaller card, and the others would wait for ever."""

    @T.prim_func
    def kernel(A: T.Tensor((64, 1024), "float16"), Done: T.Tensor((1,), "int32"), C: T.Tensor((128, 64, 64))):
        with T.Kernel(128) as b:
            a, acc = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.clear(acc)
            for step in T.Pipelined(16, num_stages=2):
                T.copy(A[0, step * 64], a)
                T.gemm(a, a, acc, transpose_B=True)
            T.copy(acc, C[b, :, :])
            if T.get_thread_binding() == 0:
                T.atomic_add(Done[0], 1)
                if wait == "while":
                    while T.atomic_load(Done[0], memory_order="acquire") < 128:
                        pass
                elif wait == "in C":
                    T.call_extern("handle", "wait_for_all", T.address_of(Done[0]))

    assert tilelang.compile(kernel, target="sm_90a").pipelines[0]["buffers"][0]["stages"] == stages
