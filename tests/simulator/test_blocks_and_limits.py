"""Races between blocks that order only some of their accesses, and runs that must end early."""

import itertools

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import line_of
from tests.simulator.assembly import Program
from tilelang_core.errors import DataRace, Deadlock
from tilelang_core.ir import ops


def wait_for(p, flag):
    with p.repeat(p.value(ops.ATOMIC_LOAD, "int32", flag, order="acquire") == 0):
        pass


def access(p, kind, memory, own):
    if kind == "read":
        own[0] = memory[0]
    elif kind == "atomic":
        p.do(ops.ATOMIC, memory(0), 1, combiner="sum")
    else:
        own[0] = p.value(ops.ATOMIC_LOAD, "int32", memory(0))


def is_racy(p):
    try:
        p.run()
    except DataRace:
        return True
    return False


@pytest.mark.parametrize("kind", ["read", "atomic", "atomic load"])
@pytest.mark.parametrize("stay", [False, True], ids=["ended", "running"])
def test_a_write_must_follow_every_thread_of_every_block(kind, stay):
    """Two threads of four blocks access an element and raise a flag each. A fifth block overlooks one flag, or none."""
    for overlooked in (None, 0, 3, 4, 7):
        p = Program(2, blocks=5)
        memory, flags = p.tensor("memory", torch.zeros(1).int()), p.tensor("flags", torch.zeros(9).int())
        own = p.allocate("own", 1, "int32")
        with p.when(p.block < 4):
            access(p, kind, memory, own)
            p.do(ops.ATOMIC_STORE, flags(p.block * 2 + p.thread), 1, order="release")
            if stay:
                wait_for(p, flags(8))
        with p.when(p.block == 4), p.when(p.thread == 0):
            for flag in set(range(8)) - {overlooked}:
                wait_for(p, flags(flag))
            memory[0] = 70
            p.do(ops.ATOMIC_STORE, flags(8), 1, order="release")
        assert is_racy(p) == (overlooked is not None), overlooked


@pytest.mark.parametrize(("reader", "late"), list(itertools.product(range(3), (False, True))))
def test_a_release_covers_only_the_reads_before_it(reader, late):
    p = Program(32, blocks=4)
    memory, count = p.tensor("memory", torch.zeros(1).int()), p.tensor("count", torch.zeros(1).int())
    own = p.allocate("own", 1, "int32")
    with p.when(p.block < 3):
        own[0] = memory[0]
        p.do(ops.SYNC_THREADS)
        with p.when(p.thread == 0):
            p.do(ops.ATOMIC, count(0), 1, combiner="sum", order="release")
        with p.when(p.block * 32 + p.thread == (reader * 32 + 5 if late else -1)):
            own[0] = memory[0]
    with p.when(p.block == 3), p.when(p.thread == 0):
        with p.repeat(p.value(ops.ATOMIC_LOAD, "int32", count(0), order="acquire") < 3):
            pass
        memory[0] = 1
    assert is_racy(p) == late


def test_the_first_reader_writes_after_a_second_has_read():
    p = Program(1, blocks=2)
    memory, flag = p.tensor("memory", torch.zeros(1).int()), p.tensor("flag", torch.zeros(1).int())
    p.allocate("own", 1, "int32")[0] = memory[0]
    with p.when(p.block == 1):
        p.do(ops.ATOMIC_STORE, flag(0), 1, order="relaxed")
    with p.when(p.block == 0):
        with p.repeat(p.value(ops.ATOMIC_LOAD, "int32", flag(0), order="relaxed") == 0):
            pass
        memory[0] = 1
    assert is_racy(p)


@pytest.mark.parametrize("after", ["trace", None])
@pytest.mark.parametrize("how", ["element", "variable", "break"])
def test_a_loop_whose_test_never_changes_is_a_deadlock_at_once(how, after):
    @T.prim_func
    def kernel(X: T.Tensor((4,), "int32")):
        with T.Kernel(1, threads=1):
            i = T.alloc_var("int32", init=0)
            while X[0] < 9 if how == "element" else i < 9:
                if how == "break" and X[2] > 0:
                    break
                X[1] += 1

    x = torch.zeros(4, dtype=torch.int32)
    with pytest.raises(Deadlock, match="never ends") as caught:
        tilelang.compile(kernel, target="sm_80").simulate(x, after=after)
    assert (caught.value.lineno, x.tolist()) == (line_of("while X[0]"), [0, 1, 0, 0])


def test_a_loop_may_change_its_test_through_another_argument():
    @T.prim_func
    def kernel(X: T.Tensor((1,), "int32"), Y: T.Tensor((1,), "int32")):
        with T.Kernel(1, threads=1):
            while X[0] < 9:
                Y[0] += 1

    x = torch.zeros(1, dtype=torch.int32)
    tilelang.compile(kernel, target="sm_80").simulate(x, x)
    assert x.item() == 9


def test_the_work_limit_ends_a_run_in_the_middle_of_a_block():
    @T.prim_func
    def kernel(Counts: T.Tensor((3,), "int32"), Sums: T.Tensor((3,), "int32")):
        with T.Kernel(3, threads=1) as bx:
            Sums[bx] = 0
            for i in T.serial(Counts[bx]):
                Sums[bx] += i

    compiled = tilelang.compile(kernel, out_idx=-1, target="sm_80")
    sums = compiled.simulate(torch.tensor([5, 10**9, 5]).int(), work_limit=3000)
    run = compiled.last_simulation
    assert run.is_cut and run.stopped_at[1] == line_of("for i in") and run.work < 6000
    assert (run.blocks, run.written["Sums"].tolist(), sums[0]) == (((0, 0, 0),), [True, False, False], 10)
    compiled.simulate(torch.tensor([5, 5, 5]).int(), work_limit=3000)
    assert not compiled.last_simulation.is_cut and not compiled.last_simulation.sampled
