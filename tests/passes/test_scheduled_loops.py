"""Loops of any number of GEMMs: their order, their atomic sums, their early reads, and the group that runs them."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.generated import checking
from tests.generated.moves import generate
from tests.passes.listings import assert_leaves_alone, assert_rewrites, gemm
from tests.places import assert_same, integers, on_hopper

Tile, Tiles = T.Tensor((64, 64), "float16"), T.Tensor((256, 64), "float16")


def said(kernel):
    return " ".join(remark.message for remark in kernel.remarks)


def summed(form="tile", stages=2):
    """Each of two blocks adds A @ B[step].T, scaled by rows, to its step's rows of Sum."""

    @T.prim_func
    def summed(A: Tile, B: Tiles, Scales: T.Tensor((64, 4), "float32"), Sum: T.Tensor((250, 64), "float32")):
        with T.Kernel(2):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            part, own = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            T.copy(A, a)
            for step in T.Pipelined(4, num_stages=stages):
                T.copy(B[step * 64, 0], b)
                T.gemm(a, b, part, transpose_B=True, clear_accum=True)
                for i, j in T.Parallel(64, 64):
                    part[i, j] *= Scales[i, step]
                if form == "loop":
                    for i, j in T.Parallel(64, 64):
                        T.atomic_add(Sum[step * 64 + j, i], part[i, j])
                elif form == "shared":
                    T.copy(part, own)
                    T.atomic_add(Sum[step * 64, 0], own)
                else:
                    T.atomic_add(Sum[step * 64, 0], part, memory_order="release" if form == "ordered" else None)
            if form == "read":
                Scales[0, 0] = Sum[0, 0]

    return summed


def test_stage_sums_puts_the_tile_in_shared_memory():
    diff = """
        - copy(part, Sum[step * 64 :+ 64, :], combiner='sum'...)
        + copy(part, Sum_staging)
        + copy(Sum_staging, Sum[step * 64 :+ 64, :], combiner='sum'...)
    """
    assert_rewrites("sm_90a", "stage_sums", summed(), diff)
    assert_leaves_alone("sm_80", "stage_sums", summed())
    assert_leaves_alone("sm_90a", "stage_sums", summed("ordered"))


def test_send_sums_waits_only_before_the_next_write():
    diff = """
        +     bulk_wait(pending=0, read=True)
              copy(part, Sum_staging)
        -     copy(Sum_staging, Sum[...], combiner='sum'...)
        +     tma_copy(Sum_staging, Sum[...], automatic=True, combiner='sum')
    """
    assert_rewrites("sm_90a", "send_sums", summed(), diff, pass_configs={"tile.disable_overlap": True})


def test_a_sum_that_the_kernel_reads_stays_with_the_threads():
    kernel = tilelang.compile(summed("read"), target="sm_90a")
    assert "threads add to `Sum`, not TMA: another statement reads or writes that tensor" in said(kernel)


def test_read_early_takes_the_scales_of_rows_before_the_gemm():
    diff = """
        +     Scales_rows[i] = Scales[i, step]
          gemm(a[...], b[...], part, ...)
        -     part[i, j] = part[i, j] * Scales[i, step]
        +     part[i, j] = part[i, j] * Scales_rows[i]
    """
    assert_rewrites("sm_90a", "read_early", summed(), diff)
    assert_leaves_alone("sm_90a", "read_early", summed("read"))


@on_hopper
@pytest.mark.parametrize(("form", "stages"), [("tile", 2), ("loop", 1), ("shared", 0)])
def test_bulk_sums_add_every_tile_once_and_stop_at_the_edge(where, form, stages):
    a, b, scales = integers(64, 64, dtype="float16"), integers(256, 64, dtype="float16"), integers(64, 4)
    parts = (a.float() @ b.float().view(4, 64, 64).mT) * scales.T[..., None]
    expected = 1 + 2 * (parts.mT if form == "loop" else parts).reshape(256, 64)[:250]
    kernel, total = where.compile(summed(form, stages), outputs=0), torch.ones(250, 64)
    where.call(kernel, a, b, scales, total)
    assert_same(total, expected)
    assert "tma_add" in kernel.get_kernel_source()


@T.prim_func
def independent(A: Tile, B: Tiles, C: T.Tensor((64, 64), "float32"), D: T.Tensor((64, 64), "float32")):
    with T.Kernel(1):
        a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
        c, d = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64, 64), "float32")
        T.copy(A, a)
        T.copy(B[0, 0], b)
        T.fill(c, 1)
        T.fill(d, 1)
        for _ in T.serial(4):
            for i, j in T.Parallel(64, 64):
                d[i, j] = T.exp(-d[i, j])
            T.gemm(a, b, c)
        T.copy(c, C)
        T.copy(d, D)


def test_overlap_products_starts_a_gemm_before_work_that_it_does_not_need():
    diff = """
        + gemm(a, b, c, ...)
              d[...] = exp(...)
        - gemm(a, b, c, ...)
    """
    assert_rewrites("sm_90a", "overlap_products", independent, diff)


def latent(columns=32):
    @T.prim_func
    def latent(Q: Tile, Cache: T.Tensor((512, 256), "float16"), Out: T.Tensor((64, 256), "float32")):
        with T.Kernel(1, threads=256):
            q, cache = T.alloc_shared((64, 64), "float16"), T.alloc_shared((columns, 256), "float16")
            scores, peak = T.alloc_fragment((64, columns), "float32"), T.alloc_fragment((64,), "float32")
            weights, acc = T.alloc_shared((64, columns), "float16"), T.alloc_fragment((64, 256), "float32")
            T.copy(Q, q)
            T.fill(acc, 1)
            for step in T.Pipelined(4, num_stages=2):
                T.copy(Cache[step * columns, 0], cache)
                T.gemm(q, cache[:, :64], scores, transpose_B=True, clear_accum=True)
                T.reduce_max(scores, peak, dim=1)
                for i, j in T.Parallel(64, 256):
                    acc[i, j] -= peak[i]
                T.copy(scores, weights)
                T.gemm(weights, cache, acc)
            T.copy(acc, Out)

    return latent


def test_narrow_products_gives_the_scores_to_one_warp_group():
    diff = """
        + with threads(0 :+ 128):
        +     gemm(q, cache[:, 0 :+ 64], scores, ...)
        + with threads(0 :+ 128):
        +     reduce(scores, peak, ...)
        +     copy(peak, peak_shared)
          for i, j in parallel(64, 256):
        -     acc[i, j] = acc[i, j] - peak[i]
        +     acc[i, j] = acc[i, j] - peak_shared[i]
        + with threads(0 :+ 128):
        +     copy(scores, weights)
    """
    assert_rewrites("sm_90a", "narrow_products", latent(), diff)
    assert_leaves_alone("sm_90a", "narrow_products", latent(128))
    assert_leaves_alone("sm_90a", "narrow_products", gemm())


@on_hopper
@pytest.mark.parametrize(
    ("seed", "remark"),
    [(1195, "issued in the next"), (1545, "issued in the next"), (1095, "reordered"), (1046, "too narrow")],
)
def test_generated_loops_are_scheduled_and_right(where, seed, remark):
    checking.check(program := generate(seed), where)
    assert remark in said(checking.compiled(program, where))
