"""Updates that depend on which threads come to them, and layouts that a kernel could miss."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, line_of, on
from tilelang_core import TileError

Numbers, Bins, One = (T.Tensor((size,), "int32") for size in (128, 8, 1))
VALUES, KEYS = (torch.arange(128) * 7 % 23).int(), (torch.arange(128) * 5 % 8).int()
IRREGULAR = T.Fragment((128,), lambda i: ((i * 5 + 3) % 128, 0))


def refusal(build):
    with pytest.raises(TileError) as caught:
        tilelang.compile(build(), target="sm_90a")
    return caught.value


@on("cpu", "sm_90a")
@pytest.mark.parametrize("who", ["the rest", "the last", "one by data", "odd", "a reused variable", "a warp", "a vote"])
def test_an_update_of_memory_counts_once_whichever_threads_make_it(where, who):
    @T.prim_func
    def kernel(A: Numbers, Total: One):
        with T.Kernel(1, threads=128):
            tx, step = T.get_thread_binding(), T.alloc_var("int32", A[2])
            if (who == "the rest" and tx < 5) or (who == "the last" and tx != 127):
                return
            if who == "one by data" and tx != A[1]:
                return
            if who == "a reused variable":
                step = tx
                A[step] = 14
                step = 14
            if who == "a warp":
                if tx >= 96:
                    Total[0] += T.shfl_sync(tx - 82, 0)
            elif who == "a vote":
                Total[0] += T.syncthreads_count(tx < 14)
            elif who != "odd" or tx % 2 == 1:
                Total[0] += step

    where.run(kernel, VALUES.clone(), total := torch.ones(1, dtype=torch.int32), outputs=0)
    assert_same(total, [15])


@on("cpu", "sm_90a")
def test_a_maximum_written_as_a_test_sees_every_iteration(where):
    @T.prim_func
    def kernel(A: Numbers, Keys: Numbers, Best: Bins):
        with T.Kernel(1, threads=64):
            best = T.alloc_fragment((8,), "int32")
            T.clear(best)
            for i in T.Parallel(128):
                if A[i] > best[Keys[i]]:
                    best[Keys[i]] = A[i]
            T.copy(best, Best)

    assert_same(where.run(kernel, VALUES, KEYS), torch.stack([VALUES[key == KEYS].max() for key in range(8)]))


def test_threads_cannot_test_and_set_an_element_that_their_data_picks():
    def build():
        @T.prim_func
        def kernel(A: Numbers, Keys: Numbers, Best: Bins):
            with T.Kernel(1, threads=128):
                tx, best = T.get_thread_binding(), T.alloc_fragment((8,), "int32")
                T.clear(best)
                if A[tx] > best[Keys[tx]]:
                    best[Keys[tx]] = A[tx]
                T.copy(best, Best)

        return kernel

    error = refusal(build)
    assert "lose each other's updates" in error.message
    assert error.lineno == line_of("best[Keys[tx]] = ")


@pytest.mark.parametrize("is_flag", [False, True])
def test_one_threads_share_is_not_the_result(is_flag):
    def build():
        @T.prim_func
        def kernel(A: Numbers, Result: One):
            with T.Kernel(1, threads=64):
                share, held = T.alloc_var("int32"), T.alloc_fragment((1,), "int32")
                for i in T.Parallel(128):
                    if not is_flag:
                        share += A[i]
                    elif A[i] < 0:
                        share = 1
                held[0] = share
                T.copy(held, Result)

        return kernel

    error = refusal(build)
    assert "each thread has its own `share`" in error.message
    assert error.lineno == line_of("T.copy(held")


def searching(reports_absence):
    @T.prim_func
    def kernel(A: Numbers, Result: One):
        with T.Kernel(1, threads=64):
            found = T.alloc_var("int32")
            for i in T.Parallel(128):
                if A[i] == 77:
                    found = 1
            if found == (0 if reports_absence else 1):
                Result[0] = 5

    return kernel


def test_one_threads_flag_does_not_tell_that_no_iteration_set_it():
    error = refusal(lambda: searching(reports_absence=True))
    assert "each thread has its own `found`" in error.message and "T.syncthreads_or" in error.fix


def test_it_does_tell_that_one_did(where):
    assert_same(where.run(searching(reports_absence=False), torch.arange(128).int()), torch.tensor([5]))


@on("cpu", "sm_90a")
def test_an_inverted_index_counts_from_the_end(where):
    @T.prim_func
    def kernel(A: Numbers, B: Numbers):
        with T.Kernel(1):
            for i in T.Parallel(128):
                B[i] = A[~i]

    assert_same(where.run(kernel, VALUES), VALUES.flip(0))


def irregular(owner, seen):
    @T.prim_func
    def kernel(A: Numbers, B: Numbers):
        with T.Kernel(1, threads=96 if owner == "fewer threads" else 128):
            tile, kept = T.alloc_fragment((128,), "int32"), T.alloc_var("int32", T.get_thread_binding())
            if owner == "fragment":
                T.annotate_layout({tile: IRREGULAR})
            elif owner == "fewer threads":
                T.annotate_layout({tile: T.Fragment((128,), lambda i: (i // 2, i % 2))})
            for i in T.Parallel(128, loop_layout=IRREGULAR if owner == "loop" else None):
                tile[i] = [A[i], T.get_thread_binding(), kept][seen] if seen < 3 else T.shfl_xor(A[i], 1)
            T.copy(tile, B)

    return kernel


@on("cpu", "sm_90a")
@pytest.mark.parametrize("owner", ["loop", "fragment"])
@pytest.mark.parametrize("seen", [1, 2, 3])
def test_an_irregular_layout_that_the_loop_can_see_is_kept(where, owner, seen):
    (threads,) = IRREGULAR.map_forward_thread([torch.arange(128)])
    assert_same(
        where.run(irregular(owner, seen), VALUES), VALUES[threads.argsort()[threads ^ 1]] if seen == 3 else threads
    )


@on("sm_90a")
def test_it_may_give_threads_different_numbers_of_iterations(where):
    layout = T.Fragment((20, 24), lambda i, j: ((i * i + j) % 50, i))

    @T.prim_func
    def kernel(B: T.Tensor((20, 24), "int32")):
        with T.Kernel(1, threads=64):
            for i, j in T.Parallel(20, 24, loop_layout=layout):
                B[i, j] = T.get_thread_binding()

    assert_same(where.run(kernel), (torch.arange(20)[:, None] ** 2 + torch.arange(24)) % 50)


@pytest.mark.parametrize("seen", [1, 2, 3])
def test_a_layout_that_the_loop_would_miss_is_not_dropped(seen):
    error = refusal(lambda: irregular("fewer threads", seen))
    assert "depends on which thread runs an iteration" in error.message


@on("sm_90a")
@pytest.mark.parametrize("owner", ["loop", "fragment", "fewer threads"])
def test_one_that_it_cannot_tell_from_another_is(where, owner):
    assert_same(where.run(irregular(owner, 0), VALUES), VALUES)


@pytest.mark.parametrize("is_viewed", [False, True])
def test_nor_is_one_that_external_code_would_miss(is_viewed):
    def build():
        @T.prim_func
        def kernel(A: Numbers):
            with T.Kernel(1):
                tile = T.alloc_shared((8, 16), "int32")
                T.annotate_layout({tile: lambda i, j: (j, i) if is_viewed else (i, (j * 5 + i) % 16)})
                if is_viewed:
                    T.copy(A, T.reshape(tile, (128,)))
                T.call_extern("handle", "consume", T.access_ptr(tile, "r"))

        return kernel

    error = refusal(build)
    assert "gives C code an address in `tile`" in error.message
    assert error.lineno == line_of("T.call_extern")


def placed(how):
    layout = T.Fragment((64,), lambda i: (i + 64, 0) if "offset" in how else (i % 8 * 8 + i // 8, 0))

    @T.macro
    def number(B, tile):
        for i in T.Parallel(64, loop_layout=layout if "loop" in how else None):
            for j in T.Parallel(2):
                B[i * 2 + j] = T.get_thread_binding()
            if how == "loop in order":
                tile[0] *= 3
            elif "fragment" in how:
                tile[i] = 0

    @T.prim_func
    def kernel(B: Numbers):
        with T.Kernel(1, threads=128 if "offset" in how else 64):
            tile = T.alloc_fragment((64,), "int32")
            if "fragment" in how:
                T.annotate_layout({tile: layout})
            if "group" not in how:
                T.clear(tile)
                number(B, tile)
            elif T.get_thread_binding() >= 64:
                number(B, tile)
            if how == "fragment in shared memory" and T.get_thread_binding() < 32:
                T.copy(tile, B[:64])

    return kernel


@on("cpu", "sm_90a")
@pytest.mark.parametrize("how", ["loop", "fragment", "offset loop in a group", "offset fragment in a group"])
def test_a_layout_that_the_loop_can_see_is_kept(where, how):
    i = torch.arange(64).repeat_interleave(2)
    assert_same(where.run(placed(how)), i + 64 if "offset" in how else i % 8 * 8 + i // 8)


@pytest.mark.parametrize("how", ["offset loop", "offset fragment", "loop in order", "fragment in shared memory"])
def test_or_is_refused(how):
    assert "depends on which thread runs an iteration" in refusal(lambda: placed(how)).message


def test_threads_that_returned_cannot_supply_a_fragment():
    def build():
        @T.prim_func
        def kernel(A: Numbers, B: Numbers):
            with T.Kernel(1, threads=128):
                tx, tile = T.get_thread_binding(), T.alloc_fragment((128,), "int32")
                T.copy(A, tile)
                if tx < 32:
                    return
                T.sync_threads()
                B[tx] = tile[tx - 1]

        return kernel

    error = refusal(build)
    assert "may have returned" in error.message
    assert error.lineno == line_of("B[tx] = ")


@on("cpu", "sm_90a")
@pytest.mark.parametrize("by_hand", [False, True])
def test_a_generators_state_is_no_share_of_a_result(where, by_hand):
    @T.prim_func
    def kernel(B: T.Tensor((256,), "int64")):
        with T.Kernel(1, threads=64):
            T.rng_init(7, seq=0)
            state = T.alloc_var("uint32", 1)
            for half in [0, 128]:
                for i in T.Parallel(128):
                    if by_hand:
                        state = state * 1664525 + 1013904223
                    B[half + i] = state if by_hand else T.rng_rand()

    values, counts = where.run(kernel).unique(return_counts=True)
    assert counts.tolist() == [64] * 4  # Each thread has the same stream, and takes four numbers from it.
    if by_hand:
        assert values.tolist() == sorted([1015568748, 1586005467, 2165703038, 3027450565])


@on("cpu", "sm_90a")
def test_iterations_that_surely_meet_in_memory_all_count(where):
    @T.prim_func
    def kernel(A: Numbers, Rows: Bins, Total: One):
        with T.Kernel(1, threads=64):
            rows = T.alloc_shared((8,), "int32")
            T.clear(rows)
            T.clear(Total)
            for i, j in T.Parallel(8, 16):
                rows[i] += A[i * 16 + j]
            for i in T.Parallel(8):
                Total[0] += rows[i]
            T.copy(rows, Rows)

    rows, total = where.run(kernel, VALUES, outputs=2)
    assert_same(rows, VALUES.view(8, 16).sum(1))
    assert_same(total, [VALUES.sum()])


def test_the_compiler_is_not_blamed_for_a_false_assumption():
    @T.prim_func
    def kernel(A: Numbers, B: One):
        with T.Kernel(1, threads=1):
            at = A[0]
            T.assume(0 <= at < 128)
            B[0] = A[at]

    with pytest.raises(TileError) as caught:
        tilelang.compile(kernel, out_idx=-1, target="sm_90a").simulate(VALUES + 500)
    assert "compiler is at fault" not in caught.value.message


@on("sm_80")
@pytest.mark.parametrize("thread", [lambda j: j % 128 // 2 * 2 + j // 128 % 2, lambda j: j // 4], ids=["near", "far"])
@pytest.mark.parametrize("form", ["for", "while"])
def test_a_converted_fragment_keeps_its_values_if_an_inner_loop_never_stores(where, thread, form):
    @T.prim_func
    def kernel(A: T.Tensor((512,), "int32"), count: T.int32, B: T.Tensor((512,), "int32")):
        with T.Kernel(1):
            tile = T.alloc_fragment((512,), "int32")
            T.annotate_layout({tile: T.Fragment((512,), lambda j: (j % 128, j // 128))})
            T.copy(A, tile)
            for j in T.Parallel(512, loop_layout=T.Fragment((512,), forward_thread_fn=thread)):
                if form == "for":
                    for step in T.serial(count):
                        tile[j] = step
                else:
                    done = T.alloc_var("int32", init=0)
                    while done < count:
                        tile[j] = done
                        done += 1
            T.copy(tile, B)

    compiled, a = where.compile(kernel), torch.arange(512).int()
    assert_same(where.call(compiled, a, 0), a)
    assert_same(where.call(compiled, a, 3), torch.full((512,), 2))
