"""`kernel.watch` and `kernel.block_of`. Whole numbers make every tile exact."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.costs import Calls
from tests.places import assert_same, integers, line_of, on
from tilelang_core.errors import Deadlock, OutOfBounds, TileError
from tilelang_core.kernels import CATALOGUE
from tilelang_core.simulator.memory.paging import Pager


def gemm(M, N, K):
    @T.prim_func
    def kernel(A: T.Tensor((M, K), "float16"), B: T.Tensor((K, N), "float16"), C: T.Tensor((M, N), "float32")):
        with T.Kernel(T.ceildiv(N, 64), T.ceildiv(M, 64)) as (column, row):
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            T.use_swizzle(2)
            T.clear(c)
            for k in T.Pipelined(T.ceildiv(K, 32), num_stages=3):
                T.copy(A[row * 64, k * 32], a)
                T.copy(B[k * 32, column * 64], b)
                T.gemm(a, b, c)
            T.copy(c, C[row * 64, column * 64])

    return kernel


def halves(*shape):
    return integers(*shape, dtype="float16")


def on_cpu(func, outputs=-1):
    return tilelang.compile(func, out_idx=outputs, target="cpu")


@pytest.fixture(scope="module")
def product():
    return on_cpu(gemm(128, 192, 64)), halves(128, 64), halves(64, 192)


@on("cpu", "sm_80", "sm_90a", "gfx942")
def test_every_write_of_a_pipelined_gemm(where):
    kernel, a, b = where.compile(gemm(104, 192, 128)), halves(104, 128), halves(128, 192)
    *tiles, store = kernel.watch(a.to(where.device), b.to(where.device), tiles="all", block=(2, 1))
    left, right = torch.cat([a[64:], torch.zeros(24, 128, dtype=a.dtype)]), b[:, 128:]
    expected = [("c", {}, torch.zeros(64, 64))]
    for k in range(4):
        start, end = k * 32, k * 32 + 32
        total = left[:, :end].float() @ right[:end].float()
        expected += [("a", {"k": k}, left[:, start:end]), ("b", {"k": k}, right[start:end]), ("c", {"k": k}, total)]
    for tile, (name, indices, value) in zip(tiles, expected, strict=True):
        assert (tile.name, tile.indices, tile.value.dtype) == (name, {"column": 2, "row": 1, **indices}, value.dtype)
        assert torch.equal(tile.value, value) and tile.defined.all()
    assert [along.tolist() for along in store.positions] == [list(range(64, 104)), list(range(128, 192))]
    assert_same(store.value, total[:40])


@on("cpu", "sm_80", "sm_90a", "gfx942")
def test_a_persistent_kernel_has_the_indices_of_its_tiles(where):
    @T.prim_func
    def kernel(
        A: T.Tensor((128, 64), "float16"), B: T.Tensor((64, 192), "float16"), C: T.Tensor((128, 192), "float32")
    ):
        with T.Kernel(4) as worker:
            a, b = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            for m, n in T.Persistent([2, 3], 4, worker):
                T.clear(c)
                for start in T.serial(0, 64, 32):
                    T.copy(A[m * 64, start], a)
                    T.copy(B[start, n * 64], b)
                    T.gemm(a, b, c)
                T.copy(c, C[m * 64, n * 64])

    a, b, compiled = halves(128, 64).to(where.device), halves(64, 192).to(where.device), where.compile(kernel)
    tiles = [tile for tile in compiled.watch(a, b, tiles="c", block=1) if tile.lineno == line_of("T.gemm")]
    wanted = [{"worker": 1, "m": m, "n": n, "start": start} for m, n in ((0, 1), (1, 2)) for start in (0, 32)]
    assert [tile.indices for tile in tiles] == wanted
    for tile in tiles:
        _, m, n, start = tile.indices.values()
        left, right = a[m * 64 : m * 64 + 64, : start + 32], b[: start + 32, n * 64 : n * 64 + 64]
        assert_same(tile.value, left.cpu().float() @ right.cpu().float())
    assert compiled.block_of(a, b, tensor="C", index=(100, 70)).indices == {"worker": 0}


def test_a_block_is_the_users_when_the_compiler_makes_the_kernel_persistent():
    kernel = CATALOGUE["gemm"].compile({"M": 4096, "N": 4096, "K": 256}, "sm_90a")
    assert any("persistent" in remark.message for remark in kernel.remarks)
    a, b = (integers(4096, 256, dtype="bfloat16") for _ in range(2))
    last = kernel.watch(a, b, tiles=["acc"], block={"by": 20, "bx": 7})[-1]
    rows, columns = last.value.shape
    assert last.indices == {"bx": 7, "by": 20, "k": 3}
    assert_same(last.value, a[20 * rows :][:rows].float() @ b[7 * columns :][:columns].float().T)
    assert kernel.block_of(a, b, tensor="C", index=(21 * rows - 1, 7 * columns)).block == (7, 20)


@on("cpu", "sm_90a")
def test_roles_and_barriers_written_by_hand(where):
    @T.prim_func
    def kernel(A: T.Tensor((64, 96), "float16"), B: T.Tensor((96, 64), "float16"), C: T.Tensor((64, 64), "float32")):
        with T.Kernel(1, threads=256):
            a, b = T.alloc_shared((2, 64, 32), "float16"), T.alloc_shared((2, 32, 64), "float16")
            c = T.alloc_fragment((64, 64), "float32")
            full, empty = T.alloc_barrier([128, 128]), T.alloc_barrier([128, 128])
            with T.ws(1):
                for k in T.serial(3):
                    T.mbarrier_wait_parity(empty[k % 2], (k // 2 + 1) % 2)
                    T.tma_copy(A[:, k * 32 : k * 32 + 32], a[k % 2, :, :], barrier=full[k % 2])
                    T.tma_copy(B[k * 32 : k * 32 + 32, :], b[k % 2, :, :], barrier=full[k % 2])
                    T.mbarrier_arrive(full[k % 2])
            with T.ws(0):
                T.clear(c)
                for k in T.serial(3):
                    T.mbarrier_wait_parity(full[k % 2], k // 2 % 2)
                    T.gemm(a[k % 2, :, :], b[k % 2, :, :], c)
                    T.mbarrier_arrive(empty[k % 2])
                T.copy(c, C)

    a, b = halves(64, 96), halves(96, 64)
    tiles = where.compile(kernel).watch(a.to(where.device), b.to(where.device))
    loads, sums = ([tile for tile in tiles if tile.name == name] for name in "ac")
    assert (loads[0].threads, sums[0].threads) == (range(128, 256), range(128))
    assert loads[0].defined[0].all() and not loads[0].defined[1].any() and loads[0].value[1].isnan().all()
    for k in range(3):
        assert_same(loads[k].value[k % 2], a[:, k * 32 : k * 32 + 32])
        assert_same(sums[k + 1].value, a[:, : k * 32 + 32].float() @ b[: k * 32 + 32].float())


def test_groups_that_each_keep_their_own_values_in_one_fragment():
    @T.prim_func
    def kernel(A: T.Tensor((2, 128), "float32"), B: T.Tensor((2, 128), "float32")):
        with T.Kernel(1, threads=256):
            x = T.alloc_fragment((128,), "float32")
            T.fill(x, 1)
            for group in (0, 1):
                with T.ws(group):
                    for i in T.Parallel(128):
                        x[i] += A[group, i]
                    T.copy(x, B[group, :])

    a = integers(2, 128)
    tiles = tilelang.compile(kernel, out_idx=-1, target="sm_80").watch(a, tiles=["x"])
    for group in (0, 1):
        filled, added = (tile for tile in tiles if tile.threads.start == 128 * group)
        assert_same(filled.value, torch.ones(128))
        assert_same(added.value, a[group] + 1)


def test_one_write_is_one_statement():
    @T.prim_func
    def kernel(A: T.Tensor((4, 32), "float32"), B: T.Tensor((4,), "float32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            rows, total = T.alloc_shared((4, 32), "float32"), T.alloc_fragment((4,), "float32")
            flat, own = T.reshape(rows, (128,)), T.alloc_local((2,), "float32")
            for r in T.serial(4):
                rows[r, tx] = A[r, tx]
            for step in T.serial(2):
                own[step] = rows[step, tx]
                flat[tx] = flat[tx] + own[step]
            T.reduce_sum(rows, total, dim=1)
            for i, j in T.Parallel(4, 32):
                total[i] += A[i, j]
            T.copy(total, B)

    a, compiled = integers(4, 32), tilelang.compile(kernel, out_idx=-1, target="sm_80")
    tiles = compiled.watch(a)
    assert [(tile.name, tile.lineno, tile.indices) for tile in tiles] == [
        ("rows", line_of("rows[r, tx] ="), {"bx": 0}),
        ("rows", line_of("flat[tx] ="), {"bx": 0, "step": 0}),
        ("rows", line_of("flat[tx] ="), {"bx": 0, "step": 1}),
        ("total", line_of("T.reduce_sum"), {"bx": 0}),
        ("total", line_of("total[i] +="), {"bx": 0}),
    ]
    rows = torch.cat([2 * a[:1] + a[1], a[1:]])
    assert_same(tiles[-1].value, (rows + a).sum(1))
    assert_same(compiled.watch(a, tiles="flat")[-1].value, rows.flatten())
    first, second = compiled.watch(a, tiles="own")
    assert first.defined.tolist() == [[True, False]] * 32
    assert_same(second.value, a[:2].T)
    assert {tile.name for tile in compiled.tiles} == {"rows", "flat", "own", "total", "B"}


def test_a_while_loop_has_the_variable_that_it_tests():
    @T.prim_func
    def kernel(A: T.Tensor((8, 32), "int32"), B: T.Tensor((8, 32), "int32")):
        with T.Kernel(3, threads=32) as bx:
            x, row = T.alloc_fragment((32,), "int32"), T.alloc_var("int32", init=bx)
            while row < 8:
                T.copy(A[row, :], x)
                T.copy(x, B[row, :])
                row += 3

    a, compiled = integers(8, 32, dtype="int32"), on_cpu(kernel)
    tiles = compiled.watch(a, block=1)
    assert [tile.indices for tile in tiles] == [{"bx": 1, "row": row} for row in (1, 4, 7)]
    assert_same(torch.stack([tile.value for tile in tiles]), a[1::3])
    assert compiled.block_of(a, tensor="B", index=(5, 0)).block == (2,)


@pytest.mark.parametrize("target", ["cpu", "sm_80"])
def test_a_loop_that_can_tell_its_threads_apart_runs_on_those_of_its_layout(target):
    by_rows = T.Fragment((16, 64), forward_fn=lambda i, j: (i * 4 + j // 16, j % 16))

    @T.prim_func
    def kernel(A: T.Tensor((16, 64), "float32"), B: T.Tensor((16, 64), "float32")):
        with T.Kernel(1, threads=64):
            x, y = T.alloc_fragment((16, 64), "float32"), T.alloc_shared((16, 64), "float32")
            T.annotate_layout({x: by_rows})
            T.copy(A, x)
            for i, j in T.Parallel(16, 64):
                y[i, j] = T.shfl_xor(x[i, j], 1) + 10 * T.get_thread_binding()
            T.copy(y, B)

    a, j = integers(16, 64), torch.arange(64)
    (tile,) = tilelang.compile(kernel, out_idx=-1, target=target).watch(a, tiles="y")
    assert_same(tile.value, a[:, j ^ 16] + 10 * (j[:16, None] * 4 + j // 16))


def two_launches():
    n = T.dynamic("n")

    @T.prim_func
    def kernel(A: T.Tensor((n, 64), "float32"), B: T.Tensor((n, 64), "float32")):
        doubled = T.alloc_global((n, 64), "float32")
        with T.Kernel(n) as i:
            x = T.alloc_fragment((64,), "float32")
            T.copy(A[i, :], x)
            for j in T.Parallel(64):
                doubled[i, j] = 2 * x[j]
                A[i, j] = 0
        with T.Kernel(T.ceildiv(n, 4)) as i:
            x = T.alloc_fragment((4, 64), "float32")
            T.copy(doubled[i * 4, 0], x)
            T.copy(x, B[i * 4, 0])

    return on_cpu(kernel)


def test_a_later_launch_sees_what_earlier_ones_wrote_and_the_caller_does_not():
    a = integers(20, 64).requires_grad_()
    before, version = a.detach().clone(), a._version
    first, second = two_launches().watch(a, tiles="x", block=3)
    assert [(tile.name, tile.launch, tile.indices) for tile in (first, second)] == [
        ("x", 0, {"i": 3}),
        ("x", 1, {"i": 3}),
    ]
    assert_same(first.value, before[3])
    assert_same(second.value, 2 * before[12:16])
    assert torch.equal(a, before) and a._version == version
    assert [tile.launch for tile in two_launches().watch(a, block=19)] == [0]


def test_a_large_problem_costs_what_a_small_one_does(monkeypatch):
    kernel, pagers, calls = two_launches(), [], []
    monkeypatch.setattr(Pager, "load", lambda self, at, load=Pager.load: (pagers.append(self), load(self, at)))
    for rows in (64, 64, 1 << 18):
        a = torch.empty(rows, 64)
        a[12:16] = 1
        with Calls() as counted:
            (tile,) = kernel.watch(a, launch=1, block=3)
            found = kernel.block_of(a, tensor="B", index=(rows - 5, 0))
        calls.append(counted.count)
        assert_same(tile.value, torch.full((4, 64), 2))
        assert (found.launch, found.block) == (1, (rows // 4 - 2,))
    assert calls[2] < 4 * calls[1]  # Halving the grid takes a few more steps.
    assert max(pager._is_loaded.sum() for pager in pagers) <= 2


def test_the_block_of_an_element_whose_place_is_data():
    @T.prim_func
    def kernel(A: T.Tensor((6, 32), "float32"), Rows: T.Tensor((6,), "int32"), B: T.Tensor((8, 32), "float32")):
        with T.Kernel(6, threads=32) as bx:
            T.copy(A[bx, :], B[Rows[bx], :])

    args, compiled = (integers(6, 32), torch.tensor([7, 2, 0, 5, 1, 4], dtype=torch.int32)), on_cpu(kernel)
    found = [compiled.block_of(*args, tensor="B", index=(row, 3)) for row in range(8)]
    assert [each and each.indices["bx"] for each in found] == [2, 4, 1, None, 5, 3, None, 0]
    assert found[0].lineno == line_of("T.copy")


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint32", "bfloat16", "float8_e4m3fn", "float64"])
def test_a_tile_has_its_dtype(dtype):
    @T.prim_func
    def kernel(A: T.Tensor((8, 16), dtype), B: T.Tensor((4, 16), dtype)):
        with T.Kernel(1):
            x = T.alloc_shared((8, 16), dtype)
            T.copy(A[4:, :], x[:4, :])
            T.copy(x[:4, :], B)

    a, compiled = integers(8, 16, dtype=dtype), on_cpu(kernel)
    (tile,) = compiled.watch(a)
    assert tile.value.dtype == a.dtype and tile.defined.sum(1).tolist() == [16] * 4 + [0] * 4
    assert_same(tile.value[:4], a[4:])
    assert compiled.first_wrong_tile(a, expect=compiled) is None
    assert compiled.first_wrong_tile(a, expect={"B": lambda A: A[4:]}) is None
    assert compiled.first_wrong_tile(a, expect={"B": lambda A: A[:4]}).name == "B"


def test_the_writes_before_a_hang_or_a_bad_index_are_kept():
    def failing(hangs):
        @T.prim_func
        def kernel(A: T.Tensor((32,), "int32"), B: T.Tensor((32,), "int32")):
            with T.Kernel(1, threads=32):
                x, ready, tx = T.alloc_shared((32,), "int32"), T.alloc_barrier(64), T.get_thread_binding()
                T.copy(A, x)
                T.mbarrier_arrive(ready)
                if hangs:
                    T.mbarrier_wait_parity(ready, 0)
                B[tx] = x[x[tx]]

        return tilelang.compile(kernel, out_idx=-1, target="sm_90a")

    a = torch.arange(1, 33, dtype=torch.int32)
    for hangs, finding in ((True, Deadlock), (False, OutOfBounds)):
        with pytest.warns(UserWarning, match=f"only the first 1 writes.*{finding.__name__}"):
            tiles = failing(hangs).watch(a)
        assert type(tiles.finding) is finding and torch.equal(tiles[0].value, a)
        assert failing(hangs).first_wrong_tile(a, expect={"x": lambda A: A + 1}).name == "x"
        with pytest.raises(finding):
            failing(hangs).first_wrong_tile(a, expect={"x": lambda A: A})


def test_a_watch_of_gigabytes_is_refused_and_a_work_limit_gives_its_start():
    depth = 1 << 21
    kernel = on_cpu(gemm(64, 64, depth))
    a, b = torch.empty(64, depth, dtype=torch.float16), torch.empty(depth, 64, dtype=torch.float16)
    with pytest.raises(TileError, match=r"would take 1.7 GiB.*c 1,088 MiB"):
        kernel.watch(a, b)
    first, again = (kernel.watch(a, b, tiles="a", work_limit=100) for _ in range(2))
    assert first.is_cut and 0 < len(first) == len(again) < 200
    with pytest.raises(TileError, match="before work_limit ended it"):
        kernel.first_wrong_tile(a, b, expect={"a": lambda k: None}, work_limit=100)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tiles": ["cc"]}, r"no tile called 'cc'; did you mean c\?(?s:.*)choose among c, a, b, C"),
        ({"block": 6}, r"block 6 is not in the grid \(3, 2\)(?s:.*)0 to 5.*column from 0 to 2, row from 0 to 1"),
        ({"block": (0, 2)}, "not in the grid"),
        ({"block": -1}, "not in the grid"),
        ({"block": {"bx": 0}}, "column from 0 to 2"),
        ({"block": 1.5}, "pass a number"),
        ({"launch": 1}, "no launch 1(?s:.*)choose one of 0"),
        ({"work_limit": "much"}, "no amount of work"),
        ({"expect": {"c": lambda A, kk: A}}, "takes kk(?s:.*)any of A, B, column, row, k"),
        ({"expect": {"a": lambda A, k: A[:32, :64]}}, r"column=0, row=0, k=0 has shape \(32, 64\).* has \(64, 32\)"),
        ({"expect": {"a": lambda: "zero"}}, "gave str"),
        ({"expect": {"c": torch.zeros(64, 64)}}, "must be a function(?s:.*)lambda A, B, column, row, k"),
        ({"expect": gemm}, "compiled kernel or a dict(?s:.*)any of c, a, b, C"),
    ],
)
def test_bad_input_is_told_what_would_do(product, settings, message):
    kernel, *args = product
    with pytest.raises(TileError, match=message) as raised:
        kernel.watch(*args, **settings)
    assert raised.value.lineno == line_of("kernel.watch")


def test_block_of_refuses_what_is_no_element(product):
    kernel, *args = product
    with pytest.raises(TileError, match="choose among C"):
        kernel.block_of(*args, tensor="A", index=(0, 0))
    with pytest.raises(TileError, match=r"within its shape \(128, 192\)"):
        kernel.block_of(*args, tensor="C", index=(128, 0))
