"""Loops of two products, in the forms that `hold_operands`, `overlap_products` and `stage_outputs` must get right."""

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on_hopper

ROWS, TILES, STEPS = 128, 6, 5
BY_ROWS = T.GemmWarpPolicy.FullRow


def chain(form, stages):
    """acc = acc * gain + sign(Q @ K.T) @ V for each step, with a gain of 1 or -1 that follows from the scores."""

    @T.prim_func
    def chain(
        Q: T.Tensor((TILES * ROWS, 64), "float16"),
        K: T.Tensor((STEPS * 128, 64), "float16"),
        V: T.Tensor((STEPS * 128, 128), "float16"),
        Counts: T.Tensor((TILES,), "int32"),
        Out: T.Tensor((TILES * ROWS, 128), "float32"),
    ):
        with T.Kernel(TILES, threads=256) as tile:
            q, k = T.alloc_shared((ROWS, 64), "float16"), T.alloc_shared((128, 64), "float16")
            v = T.alloc_shared((128, 128), "float16")
            scores, acc = T.alloc_fragment((ROWS, 128), "float32"), T.alloc_fragment((ROWS, 128), "float32")
            signs, peak = T.alloc_fragment((ROWS, 128), "float16"), T.alloc_fragment((ROWS,), "float32")
            count = Counts[tile] if form == "counted" else STEPS
            if count > 0:
                T.copy(Q[tile * ROWS, 0], q)
            T.fill(acc, 1)
            for step in T.Pipelined(count, num_stages=stages):
                if form == "values first":
                    T.copy(V[step * 128, 0], v)
                T.copy(K[step * 128, 0], k)
                T.gemm(q, k, scores, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                T.reduce_max(scores, peak, dim=1)
                if form == "barrier":
                    T.sync_threads()
                shift = step * 7
                for i, j in T.Parallel(ROWS, 128):
                    acc[i, j] *= T.if_then_else((T.int32(peak[i]) + shift) % 2 == 0, 1.0, -1.0)
                if form == "peak reused":
                    T.clear(peak)
                for i, j in T.Parallel(ROWS, 128):
                    signs[i, j] = T.clamp(scores[i, j], -1, 1)
                if form != "values first":
                    T.copy(V[step * 128, 0], v)
                T.gemm(signs, v, acc, policy=BY_ROWS)
            T.copy(acc, Out[tile * ROWS, 0])

    return chain


@on_hopper
@pytest.mark.parametrize(
    ("form", "stages"),
    [("plain", 2), ("plain", 3), ("counted", 2), ("values first", 2), ("barrier", 2), ("peak reused", 2)],
)
def test_a_chain_of_two_products_is_right(where, form, stages):
    q, k, v = (
        integers(*shape, dtype="float16") for shape in [(TILES * ROWS, 64), (STEPS * 128, 64), (STEPS * 128, 128)]
    )
    counts = torch.tensor([0, 1, 2, 5, -1, 3] if form == "counted" else [STEPS] * TILES, dtype=torch.int32)
    expected = torch.ones(TILES, ROWS, 128)
    for tile, count in enumerate(counts.tolist()):
        for step in range(count):
            scores = q.view(TILES, ROWS, 64)[tile].float() @ k.view(STEPS, 128, 64)[step].float().T
            gain = 1 - 2 * ((scores.amax(1, keepdim=True) + step * 7) % 2)
            expected[tile] = expected[tile] * gain + scores.clamp(-1, 1) @ v.view(STEPS, 128, 128)[step].float()
    kernel = where.compile(chain(form, stages))
    assert_same(where.call(kernel, q, k, v, counts), expected.view(-1, 128))
    remarks = " ".join(remark.message for remark in kernel.remarks)
    assert "issued in the next iteration" in remarks
    assert ("kept in registers" in remarks) == (form != "barrier")
