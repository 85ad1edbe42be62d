"""A GEMM schedule that has something to work on and declines says why, at the user's line."""

import linecache

import pytest

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.passes.listings import gemm

BY_ROWS = T.GemmWarpPolicy.FullRow
NOT_HELD, NO_OVERLAP, EVERY_TILE, CLEARED = "reads it again", "do not overlap", "every tile", "is cleared here"


def remarks(func, about, target="sm_90a", **configs):
    """The remarks that contain `about`, each with the text of its line."""
    found = tilelang.compile(func, target=target, pass_configs=configs).remarks
    return [(each.message, linecache.getline(each.filename, each.lineno)) for each in found if about in each.message]


def assert_says(func, about, reason, line, target="sm_90a", **configs):
    ((message, text),) = remarks(func, about, target, **configs)
    assert reason in message and line in text


def attention(form="", threads=256, rows=128, columns=128, depth=64, width=128, steps=4, stages=2):
    @T.prim_func
    def attention(
        Q: T.Tensor((rows, depth), "float16"),
        K: T.Tensor((1024, depth), "float16"),
        V: T.Tensor((1024, width), "float16"),
        Count: T.Tensor((1,), "int32"),
        Out: T.Tensor((rows, width), "float32"),
    ):
        with T.Kernel(1, threads=threads):
            if form == "rationed":
                T.annotate_min_blocks_per_sm(2)
            q = T.alloc_shared((rows, depth * 2 if form == "slice" else depth), "float16")
            k, v = T.alloc_shared((columns, depth), "float16"), T.alloc_shared((columns, width), "float16")
            s, acc = T.alloc_fragment((rows, columns), "float32"), T.alloc_fragment((rows, width), "float32")
            p = T.alloc_fragment((rows, columns), "float16")
            T.copy(Q, q[:, :depth])
            T.fill(acc, 1)
            for step in T.Pipelined(Count[0] if form == "counted" else steps, num_stages=stages):
                if form == "jump" and step == Count[0]:
                    continue
                T.copy(K[step * columns, 0], k)
                T.gemm(q[:, :depth], k, s, transpose_B=True, policy=BY_ROWS, clear_accum=True)
                if form == "barrier":
                    T.sync_threads()
                for i, j in T.Parallel(rows, columns):
                    s[i, j] = T.exp(s[i, j])
                T.copy(s, p)
                T.copy(V[step * columns, 0], v)
                if form != "conditional" or step > 0:
                    T.gemm(p, v, acc, policy=BY_ROWS)
            T.copy(acc, Out)

    return attention


def test_schedules_that_apply_and_a_plain_gemm_leave_no_such_remark():
    for func, target in ((attention(), "sm_90a"), (gemm(), "sm_90a"), (attention(threads=128, rows=64), "sm_80")):
        said = [message for message, _ in remarks(func, "", target)]
        assert not [each for each in said for about in (NOT_HELD, NO_OVERLAP, CLEARED, "uses") if about in each]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"threads": 128, "rows": 64}, "this has 128"),
        ({"threads": 384, "rows": 192}, "this has 384"),
        ({"form": "rationed", "columns": 32, "width": 32}, "T.annotate_min_blocks_per_sm"),
        ({"columns": 32, "width": 32}, "two blocks share"),
        ({"form": "slice"}, "a slice"),
        ({"rows": 64, "columns": 256, "width": 64}, "both warp groups"),
        ({"form": "barrier"}, "a barrier"),
        ({"form": "counted"}, "extent reads memory"),
        ({"steps": 3}, "fewer than 4 iterations"),
        ({"columns": 64, "width": 256, "depth": 128}, "32 registers of each thread, and 24 are spare"),
    ],
)
def test_why_an_operand_is_not_held(options, reason):
    assert_says(attention(**options), NOT_HELD, reason, "T.gemm(q")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"stages": 1}, "only one stage"),
        ({"width": 256}, "try smaller tiles"),
        ({"form": "conditional"}, "under a condition"),
        ({"form": "jump"}, "a break, continue or return"),
        ({"form": "counted"}, "extent reads memory"),
    ],
)
def test_why_two_gemms_do_not_overlap(options, reason):
    assert_says(attention(**options), NO_OVERLAP, reason, "T.Pipelined")


def test_only_a_producer_lets_a_gemm_run_late():
    assert_says(attention(), NO_OVERLAP, "a producer warp", "T.Pipelined", **{"tl.disable_warp_specialized": True})


def test_a_schedule_that_is_switched_off_says_nothing():
    off = {"tile.disable_hold": True, "tile.disable_overlap": True}
    said = [message for message, _ in remarks(attention(threads=384, rows=192), "", **off)]
    assert not [each for each in said if NOT_HELD in each or NO_OVERLAP in each]


def small(form, dtype="float16", threads=128):
    @T.prim_func
    def small(
        A: T.Tensor((64, 64), dtype), Limits: T.Tensor((64,), "int32"), C: T.Tensor((64, 64), "float32"), n: T.int32
    ):
        with T.Kernel(2, threads=threads) as block:
            a, acc = T.alloc_shared((64, 64), dtype), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            if form != "advised":
                T.clear(acc)
            for k in T.serial(n if form in ("counted", "advised") else 2):
                if form == "jump" and k == n:
                    break
                if form != "conditional" or k == n:
                    T.gemm(a, a, acc, transpose_B=True, clear_accum=k == 0 if form == "advised" else False)
            limit = Limits[block]
            counter = T.alloc_var("int32", init=limit)
            for i, j in T.Parallel(64, T.min(n, 64) if form == "ragged" else 64):
                if form == "memory":
                    acc[i, j] = T.if_then_else(j < counter, acc[i, j], -1e9)
                elif form == "stripes":
                    acc[i, j] = T.if_then_else((j + block) % 3 == 0, acc[i, j], -1e9)
                elif form == "relu":
                    acc[i, j] = T.if_then_else(acc[i, j] > 0, acc[i, j], 0)
                else:
                    acc[i, j] = T.if_then_else(j < limit, acc[i, j], -1e9)
            T.copy(acc, C)

    return small


@pytest.mark.parametrize(
    ("form", "reason"), [("counted", "may not run"), ("conditional", "under a condition"), ("jump", "a break")]
)
def test_why_a_clear_is_not_folded(form, reason):
    assert_says(small(form), CLEARED, reason, "T.clear")


@pytest.mark.parametrize(("form", "reason"), [("memory", "reads `counter`"), ("stripes", "<="), ("ragged", "extents")])
def test_why_a_mask_is_not_skipped(form, reason):
    assert_says(small(form), EVERY_TILE, reason, "T.Parallel", "sm_80")


def test_following_the_advice_ends_the_remark_and_an_activation_is_no_mask():
    assert not remarks(small("advised"), CLEARED)
    assert not remarks(small("variable"), EVERY_TILE, "sm_80")
    assert not remarks(small("relu"), EVERY_TILE, "sm_80")


@pytest.mark.parametrize(
    ("options", "target", "configs", "reason"),
    [
        ({}, "sm_100", {}, "not tcgen05"),
        ({}, "sm_90a", {"tl.disable_wgmma": True}, "not WGMMA: it is turned off"),
        ({"threads": 64}, "sm_90a", {}, "not WGMMA: it needs whole groups of 128 threads"),
    ],
)
def test_why_a_gemm_takes_the_slower_family(options, target, configs, reason):
    assert_says(small("", **options), "uses mma.sync", reason, "T.gemm", target, **configs)


def test_a_wait_holds_the_programs_own_fragment_whatever_its_name():
    @T.prim_func
    def named(A: T.Tensor((64, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=128):
            a, next_operand = T.alloc_shared((64, 64), "float16"), T.alloc_fragment((64, 64), "float32")
            T.copy(A, a)
            T.wgmma_gemm(a, a, next_operand, clear_accum=True)
            T.wait_wgmma(0)
            T.copy(next_operand, C)

    source = tilelang.compile(named, target="sm_90a").get_kernel_source()
    assert source.rpartition("tl::wgmma_wait<0>()")[2].count("pin_floats<32>(next_operand)") == 1
