"""A schedule for loads, stores or blocks that has something to work on and declines says why, at the user's line."""

import linecache

import pytest

import tilelang_core.language as T
from tilelang_core import ir
from tilelang_core.families.gpus import GPUS
from tilelang_core.ir import registry
from tilelang_core.language.program.builder import current
from tilelang_core.passes import order
from tilelang_core.passes.driver import Compilation, run_passes
from tilelang_core.passes.traits import Traits

NO_PRODUCER, LATE, SERIAL = "no producer warp", "is not loaded ahead", "runs serially"
NOT_PERSISTENT, NO_CLUSTERS, BY_THREADS = "not made persistent", "no multicast", "threads store"
LOOP, LOAD, LAUNCH, STORE = "T.Pipelined", "# The load.", "T.Kernel", "# The store."
LARGE = {"rows": 128, "columns": 256, "threads": 256}  # One such block fills a multiprocessor.


def remarks(func, target="sm_90a", aliased=False, configs=None):
    """Those of the passes up to the last of these schedules."""
    passes = order.GPU[: [each.name for each in order.GPU].index("stage_outputs") + 1]
    return run_passes(func.func, passes, Compilation(GPUS[target], configs or {}, Traits(aliased=aliased))).remarks


def assert_says(func, about, reason, line, **options):
    found = remarks(func, **options)
    said = [each for each in found if about in each.message]
    assert len(said) == 1, found
    assert reason in said[0].message and line in linecache.getline(said[0].filename, said[0].lineno), said


def summed(form="", threads=128, rows=64, width=64, stages=2):
    @T.prim_func
    def summed(A: T.Tensor((8 * rows, width), "float32"), Flags: T.Tensor((8,), "int32")):
        with T.Kernel(1, threads=threads):
            tile, small = T.alloc_shared((rows, width), "float32"), T.alloc_shared((3,), "int32")
            total = T.alloc_fragment((rows, width), "float32")
            if form == "resident":
                T.annotate_min_blocks_per_sm(16)
            if form == "barrier":
                own = T.alloc_barrier(threads)
                T.barrier_arrive(own)
            for step in T.Pipelined(4, num_stages=stages):
                if form == "break" and Flags[step] == 0:
                    break
                if form == "carried":
                    T.copy(tile, total)
                if form == "inner loop":
                    for part in T.serial(Flags[step]):
                        T.copy(A[part * rows, 0], tile)  # The load.
                        T.copy(tile, total)
                elif form == "computed":
                    T.copy(A[small[0] * rows, 0], tile)  # The load.
                    T.copy(tile, total)
                    small[0] = step
                elif form == "halves":
                    T.copy(A[step * 8 : step * 8 + 8, :], tile[:8, :])  # The load.
                    T.copy(tile, total)
                    T.copy(A[step * 8 : step * 8 + 8, :], tile[8:16, :])
                    T.copy(tile, total)
                else:
                    T.copy(A[step * rows, 0], tile)  # The load.
                    if form == "skips" and Flags[step] == 0:
                        continue
                    if form != "unread":
                        T.copy(T.reshape(tile, (rows, width)) if form == "view" else tile, total)
                if form == "twice":
                    T.copy(A[step * rows + rows, 0], tile)
                    T.copy(tile, total)
                if form == "small":
                    T.copy(Flags[step : step + 3], small)  # The load.
                    T.fill(total, small[1])
                if form == "grid":
                    T.sync_grid()
                if form == "nested":
                    for _ in T.Pipelined(2, num_stages=2):
                        T.clear(total)
            if form == "epilogue":
                T.copy(A[rows, 0], tile)
                T.copy(tile, total)

    return summed


def gemm(form="", rows=64, columns=64, threads=128, grid=(1, 1), stages=3, depth=256, padding=0, extra=None):
    @T.prim_func
    def gemm(
        A: T.Tensor((rows * grid[1], depth), "float16"),
        B: T.Tensor((columns * grid[0], depth), "float16"),
        Counts: T.Tensor((256,), "int32"),
        C: T.Tensor((rows * grid[1], columns * grid[0] + padding), "float16"),
    ):
        with T.Kernel(*grid, threads=threads, cluster_dims=2 if form == "cluster" else None) as (bx, by):
            a, b = T.alloc_shared((rows, 64), "float16"), T.alloc_shared((columns, 64), "float16")
            acc, relay = T.alloc_fragment((rows, columns), "float32"), T.alloc_shared((rows, columns), "float16")
            if form == "swizzled":
                T.use_swizzle(4)
                Counts[0] = T.atomic_load(Counts[1], "acquire")
            if form == "rationed":
                T.annotate_min_blocks_per_sm(4)
            if form == "barrier":
                T.barrier_arrive(T.alloc_barrier(threads))
            while form == "while" and Counts[0] == 0:
                T.clear(acc)
            T.clear(acc)
            steps = {"counted": Counts[bx], "sloped": bx + 1}.get(form, depth // 64)
            for k in T.Pipelined(steps, num_stages=stages):
                T.copy(A[by * rows + (bx if form == "apart" else 0), k * 64], a)
                T.copy(B[bx * columns + (by if form == "apart" else 0), k * 64], b)
                policy = T.GemmWarpPolicy.FullCol if form == "by columns" else T.GemmWarpPolicy.FullRow
                T.gemm(a, b, acc, transpose_B=True, policy=policy)
                if form == "by columns":
                    T.gemm(a, b, acc, transpose_B=True, policy=policy)
                if extra:
                    current().emit(extra.stmt())
            if form == "repeated":
                for _ in T.serial(2):
                    T.copy(acc, C[by * rows, bx * columns])  # The store.
            elif form == "slice":
                T.copy(acc[:, :32], C[:, :32])  # The store.
            elif form == "relayed":
                T.copy(acc, relay)
                T.copy(relay, C[by * rows, bx * columns])  # The store.
                Counts[0] = T.cast(relay[0, 0], "int32")
            elif form == "loop":
                for i, j in T.Parallel(rows, columns):  # The store.
                    C[by * rows + i, bx * columns + j] = acc[i, j] * 2
            else:
                T.copy(acc, C[by * rows, bx * columns])  # The store.
            if form == "read back":
                Counts[0] = T.cast(C[0, 0], "int32")
            if form == "published":
                T.atomic_add(Counts[0], 1, memory_order="release")

    return gemm


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"threads": 1024}, "at most 896 threads, and this has 1024"),
        ({"threads": 48}, "whole warps"),
        ({"form": "grid"}, "with `sync_grid` at line"),
        ({"form": "barrier"}, "with the barrier `own`"),
        ({"width": 65}, "`tile` by TMA, since the rows of `A` are not a multiple of 16 bytes"),
        ({"width": 3}, "`tile` by TMA, since the rows of `A` are not a multiple of 16 bytes"),
        ({"form": "computed"}, "it depends on `small`"),
        ({"form": "skips"}, "a break, continue or return lies between its load and its last reader"),
        ({"stages": 15}, "245760 bytes of shared memory, and a block has 232448"),
        ({"form": "resident"}, "the 16 blocks of T.annotate_min_blocks_per_sm"),
    ],
)
def test_no_producer(options, reason):
    assert_says(summed(**options), NO_PRODUCER, reason, LOOP)


def test_no_producer_where_tensors_overlap():
    assert_says(summed(), NO_PRODUCER, "overlaps another", LOOP, aliased=True)


def test_no_producer_that_would_make_an_accumulator_spill():
    assert_says(gemm(rows=256, columns=192, threads=512, stages=2), NO_PRODUCER, "spill", LOOP)


def test_a_small_tile_that_the_producer_copies_with_its_own_threads():
    assert_says(summed("small"), "the producer's threads load `small`", "16 bytes", LOAD)


def test_threads_load_what_the_engine_cannot():
    assert_says(summed(width=65), "threads load `tile`, not TMA", "16 bytes", LOAD)


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90a"])
def test_a_load_from_rows_that_start_anywhere_says_what_it_costs_and_what_to_write(target):
    advice = "only 4 of a possible 16 bytes at a time; pad them to a multiple of 4 elements"
    assert_says(summed(width=65), "the rows of `A` are 260 bytes apart", advice, LOAD, target=target)
    assert not [each for each in remarks(summed(), target) if each.is_warning]


def test_registers_hold_only_one_tile():
    assert_says(summed(stages=3), "into registers", "gfx942 has no asynchronous copies", LOOP, target="gfx942")


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ("carried", "reads what an earlier iteration"),
        ("view", "a view shares its memory"),
        ("unread", "nothing reads"),
        ("halves", "not whole in each"),
        ("twice", "loaded twice in one iteration"),
        ("epilogue", "is also loaded at line"),
        ("inner loop", "inside another loop"),
        ("computed", "it depends on `small`"),
    ],
)
def test_a_tile_that_is_not_loaded_ahead(form, reason):
    first = next(each for each in remarks(summed(form), "sm_80") if f"`tile` {LATE}" in each.message)
    assert reason in first.message and LOAD in linecache.getline(first.filename, first.lineno)


@pytest.mark.parametrize(
    ("form", "reason"),
    [("break", "not known ahead"), ("grid", "ahead of `sync_grid` at line"), ("nested", "only the innermost")],
)
def test_a_loop_that_runs_serially_says_so_once(form, reason):
    found = remarks(summed(form), "sm_80")
    (said,) = [each for each in found if "for step in" in linecache.getline(each.filename, each.lineno)]
    assert SERIAL in said.message and reason in said.message
    assert not [each for each in found if LATE in each.message]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"form": "while"}, "in the while loop at line"),
        ({"form": "cluster"}, "clusters of its own"),
        ({"form": "swizzled"}, "`atomic_load` at line"),
        ({"grid": (2**15, 2**15)}, "too many to number"),
        ({"form": "by columns"}, "T.GemmWarpPolicy.FullRow"),
        ({"stages": 5, "rows": 128, "columns": 192}, "6144 more bytes of shared memory"),
        ({"form": "counted"}, "by arithmetic alone"),
        ({"form": "sloped", "grid": (15, 16)}, "an even, constant size"),
        ({"form": "sloped", "grid": (16, 18)}, "the last wave empty"),
    ],
)
def test_not_persistent(options, reason):
    assert_says(gemm(**{**LARGE, "grid": (16, 16), **options}), NOT_PERSISTENT, reason, LAUNCH)


def test_not_persistent_with_folding_turned_off():
    assert_says(gemm("sloped", grid=(16, 16), **LARGE), NOT_PERSISTENT, "is off", LAUNCH, configs={"tile.fold": False})


def test_an_order_that_cannot_be_had():
    assert_says(gemm("swizzled", grid=(4, 4)), "T.use_swizzle is ignored", "blocks may wait for one another", LAUNCH)


@pytest.mark.parametrize(
    ("options", "configs", "reason"),
    [
        ({"grid": (16, 16)}, {}, "only where rows straddle cache lines"),
        ({"grid": (15, 15)}, {}, "an even, constant size"),
        ({"grid": (2, 2), "form": "apart"}, {"tile.multicast": True}, "no tile that two neighbours both load"),
    ],
)
def test_no_multicast(options, configs, reason):
    assert_says(gemm(**options, **LARGE), NO_CLUSTERS, reason, LAUNCH, configs=configs)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"form": "published"}, "`atomic` at line"),
        ({"form": "barrier"}, "barriers of its own"),
        ({"form": "read back"}, "another statement or iteration reads or writes"),
        ({"form": "repeated"}, "inside a loop"),
        ({"form": "slice"}, "not a whole fragment"),
        ({"columns": 24}, "no swizzle fits a tile of 64 x 24 float16"),
        ({"padding": 1}, "the rows of `C` are not a multiple of 16 bytes"),
        ({"padding": 1, "form": "loop"}, "the rows of `C` are not a multiple of 16 bytes"),
        ({"form": "rationed", "rows": 128, "columns": 128, "stages": 0}, "takes 32768 bytes of shared memory"),
    ],
)
def test_threads_store(options, reason):
    assert_says(gemm(**options), BY_THREADS, reason, STORE)


def test_threads_store_where_tensors_overlap():
    assert_says(gemm(), BY_THREADS, "overlaps another", STORE, aliased=True)


def test_a_relay_that_is_read_again_is_not_forwarded():
    assert_says(gemm("relayed"), "stays staged in `relay`", "read again", STORE)


def test_an_operation_that_declares_nothing_stops_every_schedule():
    op = registry.define("undeclared_in_a_schedule", ir.Kind.SYNC, "", "It says nothing of its effects.")
    try:
        found = [each.message for each in remarks(gemm(extra=op)) if op.name in each.message]
    finally:
        del registry.REGISTRY[f"tl.{op.name}"]
    assert [about for about in (NO_PRODUCER, SERIAL, BY_THREADS) if not any(about in each for each in found)] == []


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_simple_kernels_hear_of_nothing_declined(target):
    declines = (NO_PRODUCER, LATE, SERIAL, NOT_PERSISTENT, NO_CLUSTERS, BY_THREADS, "into registers")
    for func in (summed(), gemm(stages=2, grid=(16, 16)), gemm(stages=0), gemm("counted", stages=2, **LARGE)):
        assert not [each for each in remarks(func, target) if any(about in each.message for about in declines)]


def test_a_schedule_that_is_turned_off_says_nothing():
    func, off = (
        gemm("counted", grid=(16, 16), padding=1, **LARGE),
        ("tl.disable_warp_specialized", "tl.disable_tma_lower"),
    )
    for switch in (*off, "tile.disable_persistent"):
        messages = " ".join(each.message for each in remarks(func, configs={switch: True}))
        assert NO_PRODUCER not in messages and NOT_PERSISTENT not in messages
        assert (BY_THREADS in messages) == (switch != "tl.disable_tma_lower")
