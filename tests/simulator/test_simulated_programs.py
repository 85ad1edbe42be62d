"""Kernels in the language: faults at their lines, sampling, and running the program as each pass left it."""

import dataclasses
import gc
import tracemalloc

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.costs import Calls
from tests.places import line_of
from tilelang_core import ir, simulator
from tilelang_core.errors import DataRace, Deadlock, OutOfBounds, TileError, UninitializedRead
from tilelang_core.kernels import CATALOGUE

nvidia = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
NO_BARRIERS = {"tl.disable_thread_storage_sync": True}


def matmul(M, N, K, clear=True, tile=128):
    @T.prim_func
    def main(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, tile), T.ceildiv(M, tile), threads=128) as (bx, by):
            As, Bs = T.alloc_shared((tile, 32), "float16"), T.alloc_shared((32, tile), "float16")
            acc = T.alloc_fragment((tile, tile), "float32")
            if clear:
                T.clear(acc)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=3):
                T.copy(A[by * tile, k * 32], As)
                T.copy(B[k * 32, bx * tile], Bs)
                T.gemm(As, Bs, acc)
            T.copy(acc, C[by * tile, bx * tile])

    return main


def operands(M, N, K):
    a, b = torch.randint(-3, 4, (M, K)).half(), torch.randint(-3, 4, (K, N)).half()
    return a, b, a.float() @ b.float()


def source_line(error):
    return str(error).split(f"line {error.lineno}\n")[-1].splitlines()[0].strip()


def handshake(first_full=0, first_empty=1, arrives=True, waits_for_readers=True):
    """Two warp groups pass four rows through one shared tile."""

    @T.prim_func
    def main(A: T.Tensor((4, 128), "float32"), B: T.Tensor((4, 128), "float32")):
        with T.Kernel(1, threads=256):
            tile, full, empty = T.alloc_shared((1, 128), "float32"), T.alloc_barrier(128), T.alloc_barrier(128)
            with T.ws(1):
                for k in range(4):
                    if waits_for_readers:
                        T.mbarrier_wait_parity(empty, (k + first_empty) % 2)
                    T.tma_copy(A[k : k + 1, :], tile, barrier=full)
                    if arrives:
                        T.mbarrier_arrive(full)
            with T.ws(0):
                for k in range(4):
                    T.mbarrier_wait_parity(full, (k + first_full) % 2)
                    for i in T.Parallel(128):
                        B[k, i] = tile[0, i]
                    T.mbarrier_arrive(empty)

    return tilelang.compile(main, out_idx=-1, target="sm_90a")


def test_a_handshake_runs_after_every_pass():
    kernel, a = handshake(), torch.randn(4, 128)
    for step in kernel.trace:
        assert torch.equal(kernel.simulate(a, after=step.name), a), step.name


def test_a_wrong_parity():
    with pytest.raises(Deadlock, match=r"empty\[0\] for phase 0 \(parity 0\)") as caught:
        handshake(first_empty=0).simulate(torch.randn(4, 128))
    assert "mbarrier_wait_parity" in source_line(caught.value)
    with pytest.raises(Deadlock, match="parity may be wrong") as caught:
        handshake(first_full=1).simulate(torch.randn(4, 128))
    assert "mbarrier_wait_parity(full" in source_line(caught.value)


def test_a_missing_arrival():
    with pytest.raises(Deadlock, match=r"full\[0\] for phase 0 \(parity 0\): 128 of 128 arrivals") as caught:
        handshake(arrives=False).simulate(torch.randn(4, 128))
    assert "mbarrier_wait_parity(full" in source_line(caught.value)
    assert len(caught.value.other_lines) == 1


def test_a_load_into_a_stage_that_is_still_read():
    with pytest.raises(DataRace, match="tile") as caught:
        handshake(waits_for_readers=False).simulate(torch.randn(4, 128))
    assert "T.tma_copy" in source_line(caught.value)


@nvidia
@pytest.mark.parametrize(("distance", "barrier"), [(64, "sync_threads"), (1, "sync_warp")])
def test_a_missing_barrier(target, distance, barrier):
    def build(present):
        @T.prim_func
        def main(A: T.Tensor((128,), "float32"), B: T.Tensor((128,), "float32")):
            with T.Kernel(1, threads=128):
                tile, t = T.alloc_shared((128,), "float32"), T.get_thread_binding()
                tile[t] = A[t]
                if present:
                    getattr(T, barrier)()
                B[t] = tile[t ^ distance]

        return tilelang.compile(main, out_idx=-1, target=target, pass_configs=NO_BARRIERS)

    a = torch.randn(128)
    assert torch.equal(build(True).simulate(a), a[torch.arange(128) ^ distance])
    with pytest.raises(DataRace, match=rf"tile\[{distance}\].*thread 0 .*thread {distance} ") as caught:
        build(False).simulate(a)
    assert (caught.value.lineno, caught.value.other_lines) == (line_of("B[t] ="), (line_of("tile[t] ="),))


@nvidia
@pytest.mark.parametrize("after", ["trace", None])
def test_an_index_past_a_row_of_a_shared_tile(target, after):
    @T.prim_func
    def main(A: T.Tensor((8, 16), "float32"), B: T.Tensor((4, 16), "float32")):
        with T.Kernel(1, threads=64):
            tile = T.alloc_shared((8, 16), "float32")
            T.copy(A, tile)
            for i, j in T.Parallel(4, 16):
                B[i, j] = tile[i, j + 1]

    with pytest.raises(OutOfBounds, match=r"tile\[0, 16\] is outside the shape \(8, 16\)") as caught:
        tilelang.compile(main, out_idx=-1, target=target).simulate(torch.randn(8, 16), after=after)
    assert caught.value.lineno == line_of("B[i, j] =")


@nvidia
@pytest.mark.parametrize("after", ["trace", None])
def test_an_unset_accumulator(target, after):
    kernel = tilelang.compile(matmul(128, 128, 64, clear=False), out_idx=-1, target=target)
    with pytest.raises(UninitializedRead, match=r"acc\[") as caught:
        kernel.simulate(*operands(128, 128, 64)[:2], after=after)
    assert source_line(caught.value) == "T.gemm(As, Bs, acc)"


@pytest.mark.parametrize("target", ["sm_80", "sm_90a", "gfx942"])
def test_no_pass_changes_a_product(target):
    kernel = tilelang.compile(matmul(56, 40, 136, tile=64), out_idx=-1, target=target)
    assert kernel.first_change(*operands(56, 40, 136)[:2], rtol=0) is None


def test_no_pass_changes_attention():
    entry, options = CATALOGUE["attention"], {"batch": 1, "heads": 1, "length": 128, "dim": 64, "block_N": 32}
    assert entry.compile(options, "sm_90a").first_change(*entry.inputs(options)) is None


def test_the_first_pass_that_changes_the_result_is_found():
    kernel = tilelang.compile(matmul(32, 32, 32, tile=32), out_idx=-1, target="sm_80")
    steps, broken = list(kernel.trace), len(kernel.trace) // 2
    for position in range(broken, len(steps)):
        func = steps[position].func
        body = ir.replace(func.body, ir.FloatImm, lambda node: ir.const(1, ir.dtype_of(node)))
        steps[position] = dataclasses.replace(steps[position], func=ir.with_body(func, body))
    bound = kernel.bind(*operands(32, 32, 32)[:2])
    change = simulator.first_change(steps, kernel.target, bound, rtol=1e-3)
    assert change.name == steps[broken].name
    assert "C[0, 0]" in change.message


@nvidia
def test_a_product_of_256_cubed_takes_a_few_seconds_at_most(target):
    kernel, (a, b, expected) = tilelang.compile(matmul(256, 256, 256), -1, target=target), operands(256, 256, 256)
    assert kernel.trace
    with Calls() as calls:
        actual = kernel.simulate(a, b)
    assert calls.count < 900_000  # The simulator makes about 350,000 a second on a core.
    assert torch.equal(actual, expected)


@nvidia
def test_ten_times_the_blocks_take_ten_times_the_steps_in_the_same_memory(target):
    kernel, (a, b, _) = tilelang.compile(matmul(2560, 64, 32, tile=64), -1, target=target), operands(2560, 64, 32)
    trace, bound = kernel.trace, {**kernel.bind(a, b), ir.MULTIPROCESSORS: 132}

    def cost(blocks):
        gc.collect()  # So that the next collections come at the same points, whatever ran before.
        tracemalloc.start()
        with Calls() as calls:
            steps = simulator.run(trace[-1].func, kernel.target, bound, blocks=blocks).steps
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return steps, calls.count, peak

    cost(1)  # It fills the caches.
    (steps, calls, peak), (more_steps, more_calls, higher_peak) = cost(2), cost(20)
    assert more_steps == 10 * steps
    assert more_calls <= 10 * calls
    assert higher_peak < 1.2 * peak


def test_sampling_says_what_ran_and_what_it_wrote():
    kernel, (a, b, expected) = (
        tilelang.compile(matmul(600, 600, 32), out_idx=-1, target="sm_80"),
        operands(600, 600, 32),
    )
    reports = []
    for blocks, ran in (("sample", ((0, 0, 0), (4, 2, 0), (4, 4, 0))), ([7, (0, 3)], ((2, 1, 0), (0, 3, 0)))):
        actual = kernel.simulate(a, b, blocks=blocks, progress=lambda *counts: reports.append(counts))
        simulation, mask = kernel.last_simulation, torch.zeros(600, 600, dtype=torch.bool)
        for x, y, _ in ran:
            mask[y * 128 : y * 128 + 128, x * 128 : x * 128 + 128] = True
        assert simulation.sampled and simulation.blocks == ran and reports[-1] == (len(ran), len(ran))
        assert torch.equal(simulation.written["C"], mask)
        assert torch.equal(actual[mask], expected[mask]) and actual[~mask].isnan().all()
    with pytest.raises(TileError, match="not in the grid"):
        kernel.simulate(a, b, blocks=[25])


def test_a_long_run_can_be_interrupted_or_given_a_deadline():
    def interrupt(done, total):
        raise KeyboardInterrupt

    kernel, (a, b, _) = tilelang.compile(matmul(600, 600, 32), out_idx=-1, target="sm_80"), operands(600, 600, 32)
    with pytest.raises(KeyboardInterrupt):
        kernel.simulate(a, b, progress=interrupt)
    kernel.simulate(a, b, seconds=0)
    assert kernel.last_simulation.blocks == ((0, 0, 0),)


def test_a_sample_claims_only_final_values():
    @T.prim_func
    def main(A: T.Tensor((8, 32), "int32"), Sums: T.Tensor((32,), "int32"), B: T.Tensor((8, 32), "int32")):
        scratch = T.alloc_global((8, 32), "int32")
        with T.Kernel(8, threads=32) as row:
            for i in T.Parallel(32):
                scratch[7 - row, i] = A[row, i]
                B[row, i] = 0
                Sums[i] = 0
        with T.Kernel(8, threads=32) as row:
            for i in T.Parallel(32):
                B[row, i] = scratch[row, i]
                T.atomic_add(Sums[i], scratch[row, i])

    kernel, a = tilelang.compile(main, out_idx=[1, 2], target="sm_80"), torch.randint(1, 99, (8, 32), dtype=torch.int32)
    _, b = kernel.simulate(a, blocks=[2])
    simulation = kernel.last_simulation
    assert [len(launch.blocks) for launch in simulation.launches] == [8, 1]
    assert not simulation.written["Sums"].any()
    assert simulation.written["B"].all(1).tolist() == [row == 2 for row in range(8)] and torch.equal(b[2], a[5])
    sums, _ = kernel.simulate(a, blocks="auto")
    assert kernel.last_simulation.written["Sums"].all() and torch.equal(sums, a.sum(0).int())


def test_a_table_of_pointers_is_followed_safely():
    @T.prim_func
    def main(Table: T.Tensor((2,), T.ptr), B: T.Tensor((2, 32), "float32")):
        with T.Kernel(2, threads=32) as row:
            source = T.make_tensor(Table[row], (32,), "float32")
            for i in T.Parallel(32):
                B[row, i] = source[i]

    kernel, rows, short = (
        tilelang.compile(main, out_idx=-1, target="sm_80"),
        [torch.randn(32), torch.randn(32)],
        torch.ones(8),
    )
    assert torch.equal(kernel.simulate(torch.tensor([row.data_ptr() for row in rows])), torch.stack(rows))
    for address, words in ((4096, "no CPU tensor"), (short.data_ptr(), "past the end")):
        with pytest.raises(TileError, match=words):
            kernel.simulate(torch.tensor([address] * 2))


def test_an_ieee_sum_of_float64_is_rounded_once():
    @tilelang.jit(target="sm_80")
    def add(A, B):
        A: T.Tensor((2,), T.float64)
        B: T.Tensor((2,), T.float64)
        C = T.empty((2,), T.float64)
        with T.Kernel(1, threads=32):
            for i in T.Parallel(2):
                C[i] = T.ieee_add(A[i], B[i])
        return C

    a, b = (torch.tensor(each, dtype=torch.float64) for each in ([1.0, 0.1], [2.0**-53 + 2.0**-70, 0.2]))
    assert add.compile(a, b).simulate(a, b).tolist() == [1 + 2.0**-52, 0.1 + 0.2]
