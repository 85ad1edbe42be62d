"""Matrix instructions and the copies that feed them. The index formulas here are written out case by case."""

import pytest
import torch

from tests.simulator.assembly import Program, poisoned, small_integers
from tilelang_core.errors import DataRace, Deadlock, SimulationError, UninitializedRead
from tilelang_core.ir import ops


def name(dtype):
    return str(dtype).removeprefix("torch.")


def product(a, b, dtype=torch.float32):
    return (a.double() @ b.double()).to(dtype)


def store_accumulator(p, out, acc, n, length, thread):
    for i in range(length):
        row = thread // 32 * 16 + thread % 32 // 4 + 8 * (i // 2 % 2)
        out[row * n + 8 * (i // 4) + thread % 4 * 2 + i % 2] = acc[i]


# For each element of a thread, its offsets from the thread's row and first column.
HALF = 2, [(0, 0), (0, 1), (8, 0), (8, 1), (0, 8), (0, 9), (8, 8), (8, 9)], [0, 1, 8, 9]
SINGLE = 1, [(0, 0), (8, 0), (0, 4), (8, 4)], [0, 4]
BYTE = 4, [(r, c + i) for c in (0, 16) for r in (0, 8) for i in range(4)], [0, 1, 2, 3, 16, 17, 18, 19]
DOUBLE = 1, [(0, 0)], [0]


@pytest.mark.parametrize(
    ("dtype", "result", "m", "k", "table"),
    [
        (torch.float16, torch.float32, 16, 16, HALF),
        (torch.float16, torch.float16, 16, 16, HALF),
        (torch.bfloat16, torch.float32, 16, 16, HALF),
        (torch.float32, torch.float32, 16, 8, SINGLE),
        (torch.int8, torch.int32, 16, 32, BYTE),
        (torch.float8_e4m3fn, torch.float32, 16, 32, BYTE),
        (torch.float64, torch.float64, 8, 4, DOUBLE),
    ],
)
def test_mma(dtype, result, m, k, table):
    x, y, z = small_integers(m, k, dtype=dtype), small_integers(k, 8, dtype=dtype), poisoned(m, 8, dtype=result)
    p = Program(32)
    A, B, C = p.tensor("A", x), p.tensor("B", y), p.tensor("C", z)
    (run, a_offsets, b_offsets), length = table, m // 4
    a, b = p.allocate("a", len(a_offsets), name(dtype)), p.allocate("b", len(b_offsets), name(dtype))
    c = p.allocate("c", length, name(result))
    for i, (row, column) in enumerate(a_offsets):
        a[i] = A[(p.thread // 4 + row) * k + p.thread % 4 * run + column]
    for i, row in enumerate(b_offsets):
        b[i] = B[(p.thread % 4 * run + row) * 8 + p.thread // 4]
    with p.loop(length) as i:
        c[i] = 1
    p.do(ops.MMA, a(0, len(a_offsets)), b(0, len(b_offsets)), c(0, length), shape=(m, 8, k))
    store_accumulator(p, C, c, 8, length, p.thread)
    p.run()
    assert torch.equal(z, product(x, y, result) + 1)


@pytest.mark.parametrize(
    ("dtype", "result", "run"),
    [
        (torch.float16, torch.float32, 4),
        (torch.bfloat16, torch.float32, 4),
        (torch.float32, torch.float32, 1),
        (torch.int8, torch.int32, 4),
        (torch.int8, torch.int32, 8),
        (torch.float8_e4m3fnuz, torch.float32, 8),
    ],
)
def test_mfma(dtype, result, run):
    k = 4 * run
    x, y, z = small_integers(16, k, dtype=dtype), small_integers(k, 16, dtype=dtype), poisoned(16, 16, dtype=result)
    p = Program(64, arch="gfx942")
    A, B, C = p.tensor("A", x), p.tensor("B", y), p.tensor("C", z)
    a, b, c = p.allocate("a", run, name(dtype)), p.allocate("b", run, name(dtype)), p.allocate("c", 4, name(result))
    with p.loop(run) as i:
        a[i] = A[p.thread % 16 * k + p.thread // 16 * run + i]
        b[i] = B[(p.thread // 16 * run + i) * 16 + p.thread % 16]
    with p.loop(4) as i:
        c[i] = 0
    p.do(ops.MFMA, a(0, run), b(0, run), c(0, 4), shape=(16, 16, k))
    with p.loop(4) as i:
        C[(p.thread // 16 * 4 + i) * 16 + p.thread % 16] = c[i]
    p.run()
    assert torch.equal(z, product(x, y, result))


def ampere_product(skip=(), clear=True, lanes=32):
    """16 x 16 x 8 through cp.async, ldmatrix (B transposed) and mma."""
    x, y, z = torch.randn(16, 16).half(), torch.randn(16, 8).half(), poisoned(16, 8)
    p = Program(32, arch="sm_80", skip=skip)
    A, B, C, t = p.tensor("A", x), p.tensor("B", y), p.tensor("C", z), p.thread
    As, Bs = p.shared("As", 256, "float16"), p.shared("Bs", 128, "float16")
    a, b, c = p.allocate("a", 8, "float16"), p.allocate("b", 4, "float16"), p.allocate("c", 4, "float32")
    p.do(ops.CP_ASYNC, As(t * 8, 8), A(t * 8, 8), True, label="copy")
    p.do(ops.CP_ASYNC, Bs(t * 4, 4), B(t * 4, 4), True)
    p.do(ops.CP_ASYNC_COMMIT, label="commit")
    p.do(ops.CP_ASYNC_WAIT, pending=0, label="wait")
    p.do(ops.SYNC_WARP, -1, label="sync")
    p.do(ops.LDMATRIX, a(0, 8), As(t % 16 * 16 + t // 16 * 8, 8), label="load")
    p.do(ops.LDMATRIX, b(0, 4), Bs(t * 8, 8), transpose=True)
    with p.loop(4 if clear else 3) as i:
        c[i] = 0
    with p.when(t < lanes):
        p.do(ops.MMA, a(0, 8), b(0, 4), c(0, 4), shape=(16, 8, 16), label="mma")
    store_accumulator(p, C, c, 8, 4, t)
    return p, z, product(x, y)


def test_cp_async_ldmatrix_and_mma():
    p, actual, expected = ampere_product()
    (traffic,) = [each for each in p.run().lines if each.lineno == p.lines["load"]]
    torch.testing.assert_close(actual, expected)
    assert (traffic.transactions, traffic.ideal, traffic.ways) == (8, 4, 2)  # Rows of 32 bytes meet in pairs.


@pytest.mark.parametrize("label", ["commit", "wait", "sync"])
def test_cp_async_lasts_until_its_wait_is_passed_on(label):
    p, _, _ = ampere_product(skip=[label])
    with pytest.raises(DataRace, match=r"As\[\d+\].*asynchronous") as caught:
        p.run()
    assert (caught.value.lineno, caught.value.other_lines) == (p.lines["load"], (p.lines["copy"],))


def test_an_unset_accumulator_is_named_at_the_product():
    p, _, _ = ampere_product(clear=False)
    with pytest.raises(UninitializedRead, match=r"c\[3\]") as caught:
        p.run()
    assert caught.value.lineno == p.lines["mma"]


def test_mma_needs_the_whole_warp():
    with pytest.raises(Deadlock, match="threads 16-31"):
        ampere_product(lanes=16)[0].run()


@pytest.mark.parametrize("transpose", [False, True])
def test_stmatrix(transpose):
    x, y = torch.randn(2, 8, 8).half(), poisoned(2, 8, 8, dtype=torch.float16)
    p = Program(32)
    X, Y, t = p.tensor("X", x), p.tensor("Y", y), p.thread
    tile, own = p.shared("tile", 128, "float16"), p.allocate("own", 4, "float16")
    for matrix in range(2):
        p.do(ops.MOVE, own(2 * matrix, 2), X(64 * matrix + t * 2, 2))
    p.do(ops.STMATRIX, tile(t * 8, 8), own(0, 4), transpose=transpose)
    p.do(ops.SYNC_THREADS)
    p.do(ops.MOVE, Y(t * 4, 4), tile(t * 4, 4))
    p.run()
    assert torch.equal(y, x.mT if transpose else x)


def hopper_product(dtype=torch.bfloat16, swizzle=128, b_mn_major=False, a_in_registers=False, skip=(), parity=0):
    """A producer warp and a consumer warp group, with one stage, as the hardware wants them."""
    width, n, steps = dtype.itemsize, 128, 3
    depth, k = swizzle // width, 32 // width
    result = torch.int32 if dtype == torch.int8 else torch.float32
    x, y = small_integers(64, depth * steps, dtype=dtype), small_integers(n, depth * steps, dtype=dtype)
    z = poisoned(64, n, dtype=result)
    p = Program(160, skip=skip)
    A, B, C = p.tensor("A", x), p.tensor("B", y.T.contiguous() if b_mn_major else y), p.tensor("C", z)
    maps = p.tensor_map(A, (64, depth), swizzle), p.tensor_map(B, (depth if b_mn_major else n, depth), swizzle)
    c_map = p.tensor_map(C, (64, n))
    As, Bs = p.shared("As", 64 * depth, name(dtype)), p.shared("Bs", n * depth, name(dtype))
    Cs, t = p.shared("Cs", 64 * n, name(result)), p.thread
    bars = p.allocate("bars", 2, "uint64", "barrier")
    with p.when(t == 0):
        p.do(ops.MBARRIER_INIT, bars(0), 1)
        p.do(ops.MBARRIER_INIT, bars(1), 4)
        p.do(ops.FENCE, kind="barrier_init", label="init fence")
    p.do(ops.SYNC_THREADS, label="init barrier")
    with p.group(0, 128):
        acc, a = p.allocate("acc", n // 2, name(result)), p.allocate("a", 8, name(dtype))
        with p.loop(n // 2) as i:
            acc[i] = 0
        with p.loop(steps) as step:
            p.do(ops.MBARRIER_WAIT, bars(0), (step + parity) % 2, label="full wait")
            with p.loop(depth // k) as j:
                options = {"swizzle": swizzle, "leading": 16, "stride": 8 * swizzle}
                left = p.value(ops.MATRIX_DESCRIPTOR, "uint64", As(0), **options) + p.let(j * 2)
                if a_in_registers:
                    p.do(ops.WGMMA_WAIT, pending=0, label="operand wait")
                    row = t // 32 * 16 + t % 16
                    p.do(ops.LDMATRIX, a(0, 8), As(row * 64 + ((2 * j + t % 32 // 16) ^ row % 8) * 8, 8))
                    left = a(0, 8)
                if b_mn_major:
                    options["leading"] = depth * swizzle
                right = p.value(ops.MATRIX_DESCRIPTOR, "uint64", Bs(j * k * (depth if b_mn_major else 1)), **options)
                p.do(ops.WGMMA_FENCE, label="wgmma fence")
                types = {"a_dtype": name(dtype), "b_dtype": name(dtype), "b_mn_major": b_mn_major}
                p.do(ops.WGMMA, left, right, acc(0, n // 2), True, shape=(64, n, k), label="wgmma", **types)
                p.do(ops.WGMMA_COMMIT, label="wgmma commit")
            p.do(ops.WGMMA_WAIT, pending=0, label="wgmma wait")
            if a_in_registers:
                p.do(ops.FENCE, kind="proxy_shared", label="readers' fence")
                p.do(ops.SYNC_WARP, -1, label="warp barrier")
            with p.when(t % 32 == 0):
                p.do(ops.MBARRIER_ARRIVE, bars(1), label="release")
        store_accumulator(p, Cs, acc, n, n // 2, t)
        p.do(ops.FENCE, kind="proxy_async", label="proxy fence")
        p.do(ops.NAMED_BARRIER, 1, 128, wait=True, label="named barrier")
        with p.when(t == 0):
            p.do(ops.TMA_STORE, Cs(0, 64 * n), c_map, 0, 0, label="store")
            p.do(ops.BULK_COMMIT, label="bulk commit")
            p.do(ops.BULK_WAIT, pending=0, read=True, label="bulk wait")
    with p.group(128, 32), p.when(t == 128), p.loop(steps) as step:
        p.do(ops.MBARRIER_WAIT, bars(1), (step + 1) % 2, label="empty wait")
        p.do(ops.MBARRIER_EXPECT, bars(0), (64 + n) * swizzle, arrive=True, label="expect")
        p.do(ops.TMA_LOAD, As(0, 64 * depth), maps[0], bars(0), 0, step * depth, 0, label="load")
        for part in range(n // depth if b_mn_major else 1):
            corner = (part * depth, step * depth) if b_mn_major else (step * depth, 0)
            p.do(ops.TMA_LOAD, Bs(part * depth * depth), maps[1], bars(0), 0, *corner)
    return p, z, product(x, y.T, result)


@pytest.mark.parametrize(
    "options",
    [
        *({"swizzle": swizzle, "b_mn_major": major} for swizzle in (32, 64, 128) for major in (False, True)),
        *({"dtype": dtype} for dtype in (torch.float16, torch.float32, torch.int8, torch.float8_e5m2)),
        {"a_in_registers": True},
    ],
    ids=str,
)
def test_tma_and_wgmma(options):
    p, actual, expected = hopper_product(**options)
    p.run()
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("mn_major", [False, True])
def test_wgmma_without_swizzle_reads_core_matrices(mn_major):
    x, y, z = small_integers(64, 16, dtype=torch.float16), small_integers(16, 16, dtype=torch.float16), poisoned(64, 16)
    p = Program(128)
    acc, descriptors = p.allocate("acc", 8, "float32"), []
    for label, matrix in (("A", x), ("B", y)):
        cores = matrix.reshape(-1, 8, 2, 8).permute(*((0, 2, 3, 1) if mn_major else (0, 2, 1, 3))).contiguous()
        source, tile = p.tensor(label, cores), p.shared(f"{label}s", matrix.numel(), "float16")
        with p.when(p.thread < matrix.numel() // 8):
            p.do(ops.MOVE, tile(p.thread * 8, 8), source(p.thread * 8, 8))
        descriptors.append(p.value(ops.MATRIX_DESCRIPTOR, "uint64", tile(0), swizzle=0, leading=128, stride=256))
    p.do(ops.SYNC_THREADS)
    p.do(ops.FENCE, kind="proxy_async")  # The readers may fence in place of the writers.
    p.do(ops.WGMMA_FENCE)
    options = {"a_dtype": "float16", "b_dtype": "float16", "a_mn_major": mn_major, "b_mn_major": mn_major}
    p.do(ops.WGMMA, *descriptors, acc(0, 8), False, shape=(64, 16, 16), **options)
    p.do(ops.WGMMA_COMMIT)
    p.do(ops.WGMMA_WAIT, pending=0)
    store_accumulator(p, p.tensor("C", z), acc, 16, 8, p.thread)
    p.run()
    assert torch.equal(z, product(x, y.T))


@pytest.mark.parametrize(
    ("label", "kind", "words", "at"),
    [
        ("init fence", DataRace, "no fence", "load"),
        ("init barrier", SimulationError, "initialis", None),
        ("full wait", SimulationError, "As|Bs|acc|bars", None),
        ("empty wait", DataRace, "TMA load", None),
        ("expect", Deadlock, r"bars\[0\] for phase 0.*1 of 1 arrivals is missing; 24576 bytes landed", "full wait"),
        ("release", Deadlock, r"bars\[1\] for phase 0.*4 of 4 arrivals are missing", "empty wait"),
        ("wgmma fence", DataRace, "no wgmma fence", "wgmma"),
        ("wgmma commit", DataRace, "TMA load.*WGMMA read", "load"),
        ("wgmma wait", DataRace, "TMA load.*WGMMA read", "load"),
        ("proxy fence", DataRace, "no proxy fence", "store"),
        ("named barrier", DataRace, r"Cs\[", "store"),
        ("bulk commit", DataRace, "may end", "store"),
        ("bulk wait", DataRace, "may end", "store"),
    ],
)
def test_every_step_of_the_hopper_protocol_is_needed(label, kind, words, at):
    p, _, _ = hopper_product(skip=[label])
    with pytest.raises(kind, match=words) as caught:
        p.run()
    assert at is None or caught.value.lineno == p.lines[at]


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("operand wait", r"register a\[0\]"),
        ("warp barrier", "ldmatrix"),
        ("readers' fence", "ldmatrix.*no proxy fence"),
    ],
)
def test_register_operands(label, words):
    with pytest.raises(DataRace, match=words):
        hopper_product(a_in_registers=True, skip=[label])[0].run()


def test_a_wrong_parity_is_found():
    p, _, _ = hopper_product(parity=1)
    with pytest.raises((DataRace, Deadlock)) as caught:
        p.run()
    assert {p.lines["full wait"], p.lines["wgmma"]} & {caught.value.lineno, *caught.value.other_lines}
