"""Control flow, barriers, warps, atomics and clusters in hand-written lowered programs."""

import pytest
import torch

from tests.simulator.assembly import Program, poisoned
from tilelang_core import ir
from tilelang_core.errors import DataRace, Deadlock, OutOfBounds, SimulationError, TileError, UninitializedRead
from tilelang_core.ir import ops


def integers(p, name, size, fill=-77):
    tensor = torch.full((size,), fill, dtype=torch.int32)
    return p.tensor(name, tensor), tensor


def test_lanes_leave_loops_at_different_times_and_meet_again():
    p = Program(96)
    (Out, out), t = integers(p, "Out", 96), p.thread
    total, count = p.allocate("total", 1, "int32", "var"), p.allocate("count", 1, "int32", "var")
    total[0] = count[0] = 0
    with p.repeat(count[0] < 20):
        count[0] = count[0] + 1
        with p.when((count[0] + t) % 3 == 0):
            p.emit(ir.Continue)
        with p.when(count[0] >= t % 23):
            p.emit(ir.Break)
        with p.loop(t % 4) as i:
            total[0] = total[0] + count[0] * i
    Out[t] = p.value(ops.SHUFFLE, "int32", total[0], 1, 32, -1, mode="xor")
    p.run()

    def model(t):
        counts = [count for count in range(1, 21) if (count + t) % 3 and count < t % 23]
        return sum(counts) * sum(range(t % 4))

    assert out.tolist() == [model(t ^ 1) for t in range(96)]


@pytest.mark.parametrize(("arch", "size"), [("sm_80", 32), ("gfx942", 64)])
def test_shuffles_votes_and_matches(arch, size):
    p = Program(2 * size, arch=arch)
    t = p.thread
    cases = [
        (ops.SHUFFLE, "int32", (t, 11, 8), "idx", lambda t: t // 8 * 8 + 3),
        (ops.SHUFFLE, "int32", (t, 3, 16), "up", lambda t: t - 3 if t % 16 >= 3 else t),
        (ops.SHUFFLE, "int32", (t, 3, size), "down", lambda t: t + 3 if t % size < size - 3 else t),
        (ops.SHUFFLE, "int32", (t, 16, 16), "xor", lambda t: t & ~16),  # Only earlier segments can be read.
        (ops.VOTE, "bool", (t == 5,), "any", lambda t: t < size),
        (ops.VOTE, "bool", (t != 5,), "all", lambda t: t >= size),
        (ops.VOTE, "uint64", (t % size == size - 2,), "ballot", lambda t: 1 << size - 2),
        (ops.MATCH, "uint64", (t % size // 3,), "any", lambda t: 7 << t % size // 3 * 3 & 2**size - 1),
        (ops.MATCH, "uint64", (t // (size + 1),), "all", lambda t: 2**size - 1 if t < size else 0),
    ]
    out = torch.zeros(len(cases), 2 * size, dtype=torch.uint64)
    Out = p.tensor("Out", out)
    for row, (op, dtype, operands, mode, _) in enumerate(cases):
        Out[row * 2 * size + t] = p.value(op, dtype, *operands, -1, mode=mode)
    p.run()
    assert out.tolist() == [[case[-1](t) for t in range(2 * size)] for case in cases]


def test_a_shuffle_from_an_absent_lane_is_undefined():
    p = Program(32)
    Out, _ = integers(p, "Out", 32)
    with p.when(p.thread < 16):
        Out[p.thread] = p.value(ops.SHUFFLE, "int32", p.thread, 1, 32, 0xFFFF, mode="down")
    with pytest.raises(UninitializedRead, match=r"lane\[16\]"):
        p.run()


def exchange(barrier, distance):
    p = Program(64)
    (Out, out), tile, t = integers(p, "Out", 64), p.shared("tile", 64, "int32"), p.thread
    tile[t] = t
    p.mark("write")
    barrier(p)
    Out[t] = tile[t ^ distance]
    p.mark("read")
    return p, out


def counted(p):
    p.let(p.value(ops.SYNC_COUNT, "int32", True, mode="count"))


def half_warps(p):
    with p.when(p.thread % 32 < 16):
        p.do(ops.SYNC_WARP, 0xFFFF)
    with p.when(p.thread % 32 >= 16):
        p.do(ops.SYNC_WARP, 0xFFFF0000)


@pytest.mark.parametrize(
    ("barrier", "reach"),
    [
        (lambda p: None, 0),
        (half_warps, 8),
        (lambda p: p.do(ops.SYNC_WARP, -1), 16),
        (lambda p: p.do(ops.NAMED_BARRIER, 1 + p.thread // 32, 32, wait=True), 16),
        (lambda p: p.do(ops.SYNC_THREADS), 32),
        (counted, 32),
    ],
)
@pytest.mark.parametrize("distance", [1, 16, 32])
def test_a_barrier_orders_exactly_the_threads_in_it(barrier, reach, distance):
    p, out = exchange(barrier, distance)
    if distance <= reach:
        p.run()
        assert out.tolist() == [t ^ distance for t in range(64)]
        return
    with pytest.raises(
        DataRace, match=rf"tile\[({distance}\].*thread 0 .* thread {distance}|0\].*thread 32 .* thread 0) "
    ) as caught:
        p.run()
    assert (caught.value.lineno, caught.value.other_lines) == (p.lines["read"], (p.lines["write"],))


def test_a_write_must_follow_every_reader():
    p = Program(64)
    (Out, _), tile, t = integers(p, "Out", 64), p.shared("tile", 1, "int32"), p.thread
    tile[0] = 1
    p.do(ops.SYNC_THREADS)
    with p.when(t == 40):
        Out[t] = tile[0]
    with p.when(t < 32):
        Out[t] = tile[0]
        p.do(ops.SYNC_WARP, -1)
    with p.when(t == 0):
        tile[0] = 2
    with pytest.raises(DataRace, match="read by thread 40"):
        p.run()


@pytest.mark.parametrize("equal", [True, False])
def test_replicas_may_store_equal_bits_and_read_them_back(equal):
    p = Program(64, blocks=2)
    (Out, out), tile, t = integers(p, "Out", 8), p.shared("tile", 8, "int32"), p.thread
    for half in range(2):
        with p.when(t // 32 == half):
            tile[t % 8] = t % 8 + (0 if equal else half)
    Out[t % 8] = tile[t % 8]
    if equal:
        p.run()
        assert out.tolist() == list(range(8))
    else:
        with pytest.raises(DataRace, match="thread 32"):
            p.run()


def test_ended_threads_are_not_waited_for():
    p = Program(96)
    (Out, out), t = integers(p, "Out", 96), p.thread
    with p.when(t >= 40):
        p.do(ops.THREAD_RETURN)
    Out[t] = p.value(ops.SYNC_COUNT, "int32", t % 2 == 0, mode="count")
    p.run()
    assert out.tolist() == [20] * 40 + [-77] * 56


def test_a_deadlock_lists_everyone_who_waits():
    p = Program(128)
    with p.when(p.thread < 64):
        p.do(ops.NAMED_BARRIER, 3, 96, wait=True, label="named")
    p.do(ops.SYNC_THREADS, label="block")
    with pytest.raises(Deadlock) as caught:
        p.run()
    assert "named barrier 3: 32 of its 96 arrivals are missing" in caught.value.message
    assert "threads 64-127 of block 0 wait" in caught.value.message
    assert {caught.value.lineno, *caught.value.other_lines} == {p.lines["named"], p.lines["block"]}


def test_a_wait_that_could_pass_two_phases_early_orders_nothing():
    p = Program(64)
    (Out, _), tile, bar = integers(p, "Out", 1), p.shared("tile", 1, "int32"), p.barriers("bar", 1)
    with p.when(p.thread == 0):
        p.do(ops.MBARRIER_ARRIVE, bar())
        tile[0] = 1
        p.do(ops.MBARRIER_ARRIVE, bar())
    with p.when(p.thread == 32):
        p.do(ops.MBARRIER_WAIT, bar(), 1)
        Out[0] = tile[0]
    with pytest.raises(DataRace):
        p.run()


def test_cp_async_arrives_on_a_barrier_and_fills_with_zeros():
    p, x, y = Program(64), torch.randn(80), poisoned(128)
    X, Y, tile, bar = p.tensor("X", x), p.tensor("Y", y), p.shared("tile", 128, "float32"), p.barriers("bar", 32)
    with p.group(0, 32):
        p.do(ops.MBARRIER_WAIT, bar(), 0)
        p.do(ops.MOVE, Y(p.thread * 4, 4), tile(p.thread * 4, 4))
    with p.group(32, 32):
        p.do(ops.CP_ASYNC, tile(p.thread % 32 * 4, 4), X(p.thread % 32 * 4, 4), p.thread < 52)
        p.do(ops.CP_ASYNC_ARRIVE, bar())
    p.run()
    assert torch.equal(y, torch.cat([x, torch.zeros(48)]))


@pytest.mark.parametrize(("consumer", "fits"), [(232, True), (240, False)])
def test_registers_come_from_the_block_s_own(consumer, fits):
    p = Program(384)
    with p.group(0, 256):
        p.do(ops.SET_MAX_REGISTERS, count=consumer, increase=True)
    with p.group(256, 128):
        p.do(ops.SET_MAX_REGISTERS, count=40)
    if fits:
        assert p.run().blocks_run == 1
    else:
        with pytest.raises(Deadlock, match="240 registers"):
            p.run()


def test_atomics_give_each_thread_a_turn():
    p = Program(128, blocks=3)
    (Counts, counts), (Out, out) = integers(p, "Counts", 5, 0), integers(p, "Out", 384)
    Out[p.block * 128 + p.thread] = p.value(ops.ATOMIC, "int32", Counts(p.thread % 4), 1, combiner="sum")
    p.do(ops.ATOMIC, Counts(4), p.thread + p.block, combiner="max")
    p.run()
    assert counts.tolist() == [96] * 4 + [129]
    assert torch.equal(out.reshape(96, 4).sort(0).values, torch.arange(96, dtype=torch.int32)[:, None].expand(96, 4))


@pytest.mark.parametrize(
    ("release", "acquire", "fences", "ordered"),
    [("release", "acquire", 0, True), (None, None, 2, True), (None, "acquire", 0, False), (None, None, 1, False)],
)
def test_a_block_waits_for_a_later_one(release, acquire, fences, ordered):
    p = Program(64, blocks=3, skip=["release", "acquire"][fences:])
    (Flags, _), (Data, data), t = integers(p, "Flags", 4, 0), integers(p, "Data", 256, 0), p.thread
    with p.when(p.block < 2), p.when(t == 0):
        with p.repeat(p.value(ops.ATOMIC_LOAD, "int32", Flags(p.block + 1), order=acquire) == 0):
            pass
        p.do(ops.FENCE, kind="device", label="acquire")
    p.do(ops.SYNC_THREADS)
    Data[p.block * 64 + t] = Data[p.block * 64 + 127 - t] + t + 1
    p.do(ops.SYNC_THREADS)
    with p.when(t == 0):
        p.do(ops.FENCE, kind="device", label="release")
        p.do(ops.ATOMIC_STORE, Flags(p.block), 1, order=release)
    if ordered:
        assert not p.run(blocks=[0]).sampled
        assert data[:64].tolist() == [t + 66 for t in range(64)]
    else:
        with pytest.raises(DataRace, match="of block 1 .* of block 2 "):
            p.run()


def test_a_flag_that_nobody_sets_is_a_deadlock():
    p = Program(32, blocks=2)
    Flag, _ = integers(p, "Flag", 1, 0)
    with p.repeat(p.value(ops.ATOMIC_LOAD, "int32", Flag(), order="acquire") == 0):
        pass
    with pytest.raises(Deadlock, match="memory that nothing changes"):
        p.run()


def test_an_endless_loop_ends_at_the_step_limit():
    p = Program(32)
    count = p.allocate("count", 1, "int32")
    count[0] = 0
    with p.repeat(p.thread + count[0] * 64 >= 31):
        count[0] = count[0] + p.thread // 31
    p.mark("loop")
    with pytest.raises(Deadlock, match="thread 31 .* step limit of 500") as caught:
        p.run(step_limit=500)
    assert caught.value.lineno == p.lines["loop"]


@pytest.mark.parametrize("skip", [(), ("grid",)])
def test_the_grid_s_barrier(skip):
    p = Program(32, blocks=4, skip=skip)
    (Data, _), (Out, out), me = integers(p, "Data", 128), integers(p, "Out", 128), p.block * 32 + p.thread
    Data[me] = me
    p.do(ops.SYNC_GRID, label="grid")
    Out[me] = Data[127 - me]
    if skip:
        with pytest.raises(DataRace, match="write by .* of block 2 .* read by .* of block 1 "):
            p.run()
    else:
        p.run()
        assert out.tolist() == list(range(127, -1, -1))


def multicast(skip=()):
    """Each block of a pair loads half of a tile into both, twice, and adds the whole tile to its own rows."""
    x, y = torch.randn(30, 12), torch.ones(4 * 16, 12)
    p = Program(32, blocks=4, cluster=(2, 1, 1), skip=skip)
    load, store = p.tensor_map(p.tensor("X", x), (8, 16)), p.tensor_map(p.tensor("Y", y), (16, 16))
    tile, bars, rank = p.shared("tile", 256, "float32"), p.barriers("bars", 1, 2), p.value(ops.CLUSTER_RANK, "int32")
    p.do(ops.SYNC_CLUSTER)
    with p.when(p.thread == 0), p.loop(2) as step:
        p.do(ops.MBARRIER_WAIT, bars(1), 1 - step, label="empty")
        p.do(ops.MBARRIER_EXPECT, bars(0), 1024, arrive=True)
        p.do(ops.TMA_LOAD, tile(rank * 128, 128), load, bars(0), 3, 0, step * 16 + rank * 8)
        p.do(ops.MBARRIER_WAIT, bars(0), step)
        p.do(ops.TMA_STORE, tile(0, 256), store, 0, p.block * 16, combiner="sum")
        p.do(ops.BULK_COMMIT)
        p.do(ops.BULK_WAIT, pending=0, read=True)
        with p.loop(2) as block:
            p.do(ops.MBARRIER_ARRIVE, bars(1), block)
    p.do(ops.SYNC_CLUSTER, label="last")
    return p, y, (1 + x[:16] + torch.cat([x[16:], torch.zeros(2, 12)])).repeat(4, 1)


def test_multicast_zero_fill_clipping_and_reduction():
    p, actual, expected = multicast()
    p.run()
    assert torch.equal(actual, expected)


@pytest.mark.parametrize(("label", "words"), [("empty", "TMA load"), ("last", "end")])
def test_blocks_of_a_cluster_must_wait_for_each_other(label, words):
    with pytest.raises(SimulationError, match=words):
        multicast([label])[0].run()


def test_bulk_copies():
    p, x, y = Program(32), torch.randn(64), poisoned(64)
    X, Y, tile, bar = p.tensor("X", x), p.tensor("Y", y), p.shared("tile", 64, "float32"), p.barriers("bar", 1)
    with p.when(p.thread == 0):
        p.do(ops.MBARRIER_EXPECT, bar(), 256, arrive=True)
        p.do(ops.BULK_LOAD, tile(0, 64), X(0, 64), bar())
        p.do(ops.MBARRIER_WAIT, bar(), 0)
        p.do(ops.BULK_STORE, Y(0, 64), tile(0, 64))
        p.do(ops.BULK_COMMIT)
        p.do(ops.BULK_WAIT, pending=0, read=True)
    p.run()
    assert torch.equal(x, y)
    with p.when(p.thread == 0):
        p.let(Y[0])  # The store has been read, which is not yet written.
    with pytest.raises(DataRace, match="bulk store"):
        p.run()


@pytest.mark.parametrize(
    ("start", "size", "kind", "words"),
    [(2, 256, SimulationError, "8 bytes past"), (4, 128, OutOfBounds, r"X\[128\].*thread 31")],
)
def test_addresses_must_be_aligned_and_inside(start, size, kind, words):
    p = Program(32)
    p.do(ops.MOVE, p.allocate("own", 4, "float32")(0, 4), p.tensor("X", torch.zeros(size))(p.thread * 4 + start, 4))
    with pytest.raises(kind, match=words):
        p.run()


def test_a_tensor_map_obeys_the_driver_s_rules():
    p = Program(32)
    p.tensor_map(p.tensor("X", torch.zeros(8, 6)), (8, 4))
    with pytest.raises(SimulationError, match="strides"):
        p.run()


def test_undefined_values_may_move_but_not_escape():
    def build(kept):
        p = Program(32)
        (Out, out), t = integers(p, "Out", 32), p.thread
        first, second = p.shared("first", 32, "int32"), p.shared("second", 32, "int32")
        with p.when(t < 20):
            first[t] = t
        second[t] = first[t] + 1
        p.mark("origin")
        with p.when(t < kept):
            Out[t] = second[t]
        return p, out

    p, out = build(20)
    p.run()
    assert out[:20].tolist() == list(range(1, 21))
    p, _ = build(21)
    with pytest.raises(UninitializedRead, match=r"first\[20\].*stored to Out") as caught:
        p.run()
    assert caught.value.lineno == p.lines["origin"]


def test_a_buffer_whose_bytes_were_reused_is_undefined():
    p = Program(32)
    (Out, _), t = integers(p, "Out", 32), p.thread
    first, second = p.shared("first", 32, "int32", offset=0), p.shared("second", 32, "int32", offset=0)
    first[t] = t
    second[t] = t
    Out[t] = first[t]
    with pytest.raises(UninitializedRead, match=r"first\[0\]"):
        p.run()


@pytest.mark.parametrize(("stride", "ways", "sectors"), [(0, 1, 1), (1, 1, 4), (2, 2, 8), (32, 32, 32), (33, 1, 32)])
def test_bank_conflicts_and_sectors(stride, ways, sectors):
    p = Program(64)
    X, tile = p.tensor("X", torch.zeros(64 * 33)), p.shared("tile", 64 * 33, "float32")
    tile[p.thread * stride] = X[p.thread * stride]
    read, written = p.run().lines
    assert (written.scope, written.requests, written.ways, written.conflicts) == ("shared", 2, ways, 2 * (ways - 1))
    assert (read.scope, read.transactions, read.efficiency) == ("global", 2 * sectors, min(4 / sectors, 1))


def test_printing_assertions_and_external_code(capsys):
    p = Program(32)
    with p.when(p.thread < 2):
        p.do(ops.PRINT, p.thread, 0.5, pieces=("t=", " x=", ""))
    p.do(ops.DEVICE_ASSERT, p.thread < 7, message="too many")
    with pytest.raises(TileError, match="thread 7 of block 0: too many"):
        p.run()
    assert capsys.readouterr().out == "t=0 x=0.5\nt=1 x=0.5\n"
    p.do(ops.CALL_EXTERN, function="mine")
    with pytest.raises(TileError, match="C function mine"):
        p.run()
