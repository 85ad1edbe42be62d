"""A fault that a pass brings in is the compiler's, and one in the program is never blamed on a pass."""

import ast
import re

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers
from tilelang_core import ir
from tilelang_core.errors import DataRace, Deadlock, SimulationError, UninitializedRead
from tilelang_core.passes.distribute import roles
from tilelang_core.passes.memory import hazards
from tilelang_core.passes.schedule import stage_outputs

Tile, Row = T.Tensor((64, 64), "float16"), T.Tensor((64,), "float32")


@pytest.fixture(autouse=True)
def _nothing_is_remembered():
    tilelang.disable_cache()
    yield
    tilelang.enable_cache()


def two_outputs(written_before):
    @T.prim_func
    def kernel(A: Tile, X: Tile, Y: Tile):
        with T.Kernel(1, threads=128):
            a, xs, ys = (T.alloc_shared((64, 64), "float16") for _ in range(3))
            x, y = (T.alloc_fragment((64, 64), "float32") for _ in range(2))
            T.copy(A, a)
            if written_before:
                T.clear(ys)
            T.gemm(a, a, x, clear_accum=True)
            T.gemm(a, a, y, transpose_B=True, clear_accum=True)
            T.copy(x, xs)
            T.copy(y, ys)
            T.copy(xs, X)
            T.copy(ys, Y)

    return kernel


@pytest.fixture
def tiles_are_confused(monkeypatch):
    monkeypatch.setattr(stage_outputs, "_relays", lambda first, _: stage_outputs._is_staging(first))


def compiled(func, **options):
    return tilelang.compile(func, out_idx=[-2, -1], target="sm_90a", **options)


def test_a_finding_names_the_pass_and_a_way_round_that_works(tiles_are_confused):
    a = integers(64, 64, dtype="float16")
    with pytest.raises(UninitializedRead, match="the compiler is at fault, in its pass forward_outputs") as caught:
        compiled(two_outputs(False)).simulate(a)
    assert caught.value.culprit == "forward_outputs"
    options = ast.literal_eval(re.search(r"pass_configs=(\{.*\})", caught.value.fix)[1])
    assert_same(compiled(two_outputs(False), pass_configs=options).simulate(a)[0], a.float() @ a.float())


def test_so_does_a_wrong_result(tiles_are_confused):
    change = compiled(two_outputs(True)).first_change(integers(64, 64, dtype="float16"))
    assert (change.name, change.error) == ("forward_outputs", None)
    assert "{'tile.disable_passes': ['forward_outputs']}" in change.advice


def roles_after(arrivals):
    @T.prim_func
    def kernel(A: Row, B: Row, C: Row):
        with T.Kernel(1, threads=64):
            row, ready = T.alloc_fragment((64,), "float32"), T.alloc_barrier(arrivals)
            T.copy(A, row)
            if T.get_thread_binding() < 32:
                T.barrier_wait(ready, 0)
                T.copy(A, B)
            else:
                first = row[0]
                T.fill(C, first)
                T.barrier_arrive(ready)

    return kernel


def test_a_hang_between_roles(monkeypatch):
    monkeypatch.setattr(roles, "enclosed", lambda body, _: ir.seq(body))
    with pytest.raises(Deadlock, match="the compiler is at fault") as caught:
        compiled(roles_after(32)).simulate(integers(64))
    assert caught.value.culprit == "insert_barriers"


def exchange(how):
    @T.prim_func
    def kernel(A: Row, B: Row, C: Row):
        with T.Kernel(2 if how == "across blocks" else 1, threads=64) as bx:
            tile = T.alloc_shared((64,), "float32")
            if how == "not waited for":
                landed = T.alloc_barrier(64)
                T.tma_copy(A, tile, barrier=landed)
                T.barrier_arrive(landed)
            elif how != "unwritten":
                T.copy(A, tile)
            for i in T.Parallel(64):
                B[i // 2 if how == "in one loop" else i] = tile[63 - i] + bx
            T.clear(C)
            if how == "in a fragment":
                row = T.alloc_fragment((64,), "float32")
                T.copy(A, row)
                for i in T.Parallel(63):
                    row[i] = row[i + 1]

    return kernel


def test_a_missing_barrier(monkeypatch):
    monkeypatch.setattr(hazards.Hazards, "conflict", lambda *_: False)
    with pytest.raises(DataRace, match="the compiler is at fault") as caught:
        compiled(exchange("rightly")).simulate(torch.arange(64.0))
    assert caught.value.culprit == "insert_barriers"


@pytest.mark.parametrize(
    "fault", ["across blocks", "in one loop", "in a fragment", "not waited for", "unwritten", "arrivals"]
)
def test_the_programs_own_fault_stays_its_own(fault):
    kernel = compiled(roles_after(33) if fault == "arrivals" else exchange(fault))
    with pytest.raises(SimulationError) as caught:
        kernel.simulate(torch.arange(64.0))
    assert caught.value.culprit is None and "compiler" not in str(caught.value)
    assert kernel.first_change(torch.arange(64.0)).advice is None


def test_a_result_that_depends_on_layouts_or_on_settled_threads_is_no_fault():
    @T.prim_func
    def kernel(A: Row, B: T.Tensor((1024,), "int32"), C: Row):
        with T.Kernel(1, threads=64):
            tx = T.get_thread_binding()
            T.copy(A[tx : tx + 1], C[tx : tx + 1])
            for i in T.Parallel(1024):
                B[i] = tx

    change = compiled(kernel).first_change(integers(64))
    assert change.advice is None and change.message.startswith("B[")


def test_a_race_that_the_threads_own_programs_do_not_have_is_no_change():
    @T.prim_func
    def kernel(A: T.Tensor((256,), "float16"), B: T.Tensor((256,), "float16")):
        with T.Kernel(1, threads=32):
            tile, tx = T.alloc_shared((256,), "float16"), T.get_thread_binding()
            T.async_copy(A, tile)
            T.ptx_wait_group(0)
            for j in T.vectorized(8):
                B[tx * 8 + j] = tile[tx * 8 + j]

    unordered = {"tl.disable_thread_storage_sync": True}
    compiled = tilelang.compile(kernel, out_idx=-1, target="sm_90a", pass_configs=unordered)
    a = torch.arange(256).half()
    assert torch.equal(compiled.simulate(a), a) and compiled.first_change(a) is None


def test_a_race_within_a_statement_is_not_sent_to_a_barrier():
    @T.prim_func
    def kernel(A: T.Tensor((128,)), B: T.Tensor((1,))):
        with T.Kernel(1, threads=128):
            B[0] = A[T.get_thread_binding()]

    with pytest.raises(DataRace, match="give each element one writer") as caught:
        tilelang.compile(kernel, target="sm_80").simulate(torch.arange(128.0), torch.zeros(1))
    assert caught.value.culprit is None


@pytest.mark.parametrize("form", ["loaded", "named", "parallel", "variable"])
def test_indices_from_data_that_meet_are_the_programs_race(form):
    @T.prim_func
    def kernel(Places: T.Tensor((2, 128), "int32"), Out: T.Tensor((256,), "int32")):
        with T.Kernel(1, threads=128):
            tx = T.get_thread_binding()
            carried = T.alloc_var("int32", init=tx)
            for t in T.serial(2):
                named = Places[t, tx]
                if form == "parallel":
                    for j in T.Parallel(128):
                        Out[Places[t, j]] = t
                else:
                    Out[Places[t, tx] if form == "loaded" else named if form == "named" else carried] = t
                carried += 40

    places = (torch.arange(128) + torch.tensor([[0], [40]])).int()
    with pytest.raises(DataRace, match="in different turns of a serial loop") as caught:
        tilelang.compile(kernel, target="sm_80").simulate(places, torch.zeros(256).int())
    assert caught.value.culprit is None
