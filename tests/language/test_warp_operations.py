"""Each operation of a warp or a block, against its definition in Python."""

import pytest
import torch
from kernel_text import cell

import tilelang_core as tilelang

THREADS = 64
KERNEL = """
@T.prim_func
def main(X: T.Tensor((64,), "int32"), Out: T.Tensor((64,), "int64")):
    with T.Kernel(1, threads=64):
        tx = T.get_thread_binding()
        x = X[tx]
        Out[tx] = {}
"""


def mask(flags):
    return sum(1 << lane for lane, flag in enumerate(flags) if flag)


#: Each takes the values of the block, those of the warp, the lane and the thread.
CASES = {
    "T.shfl_sync(x, 3, width=8)": lambda block, warp, lane, tx: warp[lane // 8 * 8 + 3],
    "T.shfl_xor(x, 5)": lambda block, warp, lane, tx: warp[lane ^ 5],
    "T.shfl_up(x, 2)": lambda block, warp, lane, tx: warp[lane - 2 if lane >= 2 else lane],
    "T.shfl_down(x, 2)": lambda block, warp, lane, tx: warp[lane + 2 if lane < 30 else lane],
    "T.tvm_warp_shuffle(0xFFFFFFFF, x, 7, 32, 32)": lambda block, warp, lane, tx: warp[7],
    "T.warp_reduce_sum(x) - T.warp_reduce_max(x)": lambda block, warp, lane, tx: sum(warp) - max(warp),
    "T.any_sync(x > 12) * 2 + T.all_sync(x > 0)": lambda block, warp, lane, tx: (max(warp) > 12) * 2 + all(warp),
    "T.ballot(x % 2)": lambda block, warp, lane, tx: mask(x % 2 for x in warp),
    "T.popcount(T.activemask())": lambda block, warp, lane, tx: 32,
    "T.match_any_sync(x)": lambda block, warp, lane, tx: mask(x == warp[lane] for x in warp),
    "T.match_all_sync(T.min(x, 1))": lambda block, warp, lane, tx: (2**32 - 1) * all(warp),
    "T.syncthreads_count(x > 4)": lambda block, warp, lane, tx: sum(x > 4 for x in block),
    "T.syncthreads_or(x == 0) * 2 + T.syncthreads_and(x)": lambda block, warp, lane, tx: 2,
    "T.get_warp_idx() * 100 + T.get_lane_idx()": lambda block, warp, lane, tx: tx // 32 * 100 + lane,
    "T.shuffle_elect(32) * 2 + T.shuffle_elect(0)": lambda block, warp, lane, tx: (lane == 0) * 2 + (tx == 0),
    "T.clz(T.uint8(x)) * 10 + T.popcount(T.int8(-x))": lambda block, warp, lane, tx: (
        (8 - warp[lane].bit_length()) * 10 + (-warp[lane] % 256).bit_count()
    ),
}


@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("expression", CASES)
def test_warp_operation(expression, target):
    x = torch.randint(1, 10, (THREADS,), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    x[3], x[40] = 0, 15
    block, out = x.tolist(), torch.full((THREADS,), -77, device=target)
    tilelang.compile(cell(KERNEL.format(expression))["main"], target=target)(x.to(target), out)
    assert out.tolist() == [CASES[expression](block, block[tx // 32 * 32 :][:32], tx % 32, tx) for tx in range(THREADS)]
