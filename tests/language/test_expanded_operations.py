"""Operations that the tracer expands into plain statements."""

import numpy as np
import pytest
import torch
from kernel_text import inputs, run, traced
from tvm import tirx

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import ir
from tilelang_core.layout import make_swizzled_layout


def on_cpu(func, *arguments):
    return tilelang.compile(func, out_idx=-1, target="cpu")(*arguments)


def groups(body, threads=384):
    found = map(ir.ThreadGroup.of, ir.walk(traced(body, threads).func.body))
    return [(group.first, group.count) for group in found if group]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("with T.ws(1, 2):\n    Out[0] = 1", [(128, 256)]),
        ("with T.ws(0, 2):\n    Out[0] = 1", []),
        (
            "w = tx // 128\nif w == 0:\n    Out[0] = 1\nelif w == 1:\n    Out[1] = 1\nelse:\n    Out[2] = 1",
            [(0, 128), (128, 128), (256, 128)],
        ),
        (
            "if 128 <= tx < 256:\n    Out[0] = 1\nelif tx < 128:\n    Out[1] = 1\nelse:\n    Out[2] = 1",
            [(128, 128), (0, 128), (256, 128)],
        ),
        (
            "if I[0] > 0 and tx >= 256:\n    Out[0] = 1\n    if tx % 128 == 0:\n        Out[1] = 1",
            [(256, 128), (256, 1)],
        ),
        ("if tx % 2 == 0:\n    Out[0] = 1", []),
        ("if tx < bx:\n    Out[0] = 1", []),
    ],
)
def test_branches_on_the_thread_index_become_groups(body, expected):
    assert groups("tx = T.get_thread_binding()\n" + body) == expected


def test_groups_keep_the_meaning_of_their_branches():
    body = """
        tx = T.get_thread_binding()
        if 2 <= tx < 5:
            Out[tx] = 1
        elif tx < 7 and I[tx] >= 0:
            Out[tx] = 2
        if tx > 100:
            Out[0] = 3
    """
    assert run(body, threads=8) == [2, 2, 1, 1, 1, 2, 2, -77]


def test_thread_axes():
    body = "x, y, z = T.get_thread_bindings()\nOut[z * 4 + y * 2 + x] = 100 * z + 10 * y + x"
    assert run(body, threads=(2, 2, 2)) == [0, 1, 10, 11, 100, 101, 110, 111]


def test_nested_parallel_loops_merge_or_run_serially():
    merged = "for i in T.Parallel(2):\n    row = i * 4\n    for j in T.Parallel(4):\n        Out[row + j] = A[row + j]"
    serial = "for i in T.Parallel(2):\n    Out[i * 4] = 0\n    for j in T.Parallel(3):\n        Out[i * 4 + j + 1] = j"
    assert "for i, j in parallel(2, 4)" in traced(merged).script()
    assert run(merged, threads=4) == inputs()[0].tolist()
    assert run(serial, threads=4) == [0, 0, 1, 2] * 2


@pytest.mark.parametrize(
    ("copy", "regions"),
    [
        ("G[bx, 4, 8], s", "G[bx, 4 :+ 2, 8 :+ 4], s"),
        ("G[0:2, bx, 4:8], s", "G[0 :+ 2, bx, 4 :+ 4], s"),
        ("s, G[1, (bx + 1) * 4 // 2 : (bx + 2) * 4 // 2, 0:4]", "s, G[1, (bx + 1) * 4 // 2 :+ 2, 0 :+ 4]"),
        ("G[0, I[0] : I[1], 0:4], s", "G[0, start :+ length, 0 :+ 4], s[0 :+ length, :]"),
        ("s[1, :], G[0, 0, 0]", "s[1, :], G[0, 0, 0 :+ 4]"),
    ],
)
def test_copies_resolve_their_regions(copy, regions):
    body = f"G = T.alloc_global((4, 16, 16), 'float32')\ns = T.alloc_shared((2, 4), 'float32')\nT.copy({copy})"
    assert f"copy({regions})" in traced(body).script()


def test_vectors_pack_from_the_low_bits():
    body = """
        pair = T.abs2(T.bfloat16x2(A[0], A[1]))
        word = T.reinterpret(T.max2(pair, T.bfloat16x2(0.5, 0.5)), T.int32)
        Out[0] = word
        Out[1:5] = T.reinterpret(word, T.uint8x4)
        held = T.alloc_local((2,), T.int16x2)
        held[1] = T.int16x2(-3, 4)
        Out[5:7] = held[1] * 2
    """
    pair = inputs()[0][:2].bfloat16().abs().clamp(min=0.5)
    expected = [*pair.view(torch.int32).tolist(), *pair.view(torch.uint8).tolist(), -6, 8, -77]
    assert run(body, dtype="int32") == expected


def test_helpers_may_use_tvm_constructors():
    def signed_nibble(word: tirx.PrimExpr):
        high = (word & tirx.const(15, T.uint8)) << tirx.const(4, T.uint8)
        value = tirx.reinterpret(T.int8, high) >> tirx.const(4, T.int8)
        return tirx.Select(word > 12, tirx.const(1, T.int8) - value, value)

    out = run("for i in range(8):\n    Out[i] = nibble(T.uint8(2 * i))", nibble=signed_nibble)
    assert out == [0, 2, 4, 6, -8, -6, -4, 3]


def test_philox_gives_the_published_answers():
    body = "T.rng_init({}, {}, {})\nfor i in range({}):\n    Out[i] = T.rng_rand()"
    zeros = [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]  # Random123's answer for a zero counter and key.
    assert run(body.format(0, 0, 0, 4), dtype="int64")[:4] == zeros
    assert run(body.format(0, 0, 2, 2), dtype="int64")[:2] == zeros[2:]

    counter, key = [1, 0, 5, 2], [7, 1]
    for _ in range(10):
        first, second = counter[0] * 0xD2511F53, counter[2] * 0xCD9E8D57
        counter = [second >> 32 ^ counter[1] ^ key[0], second % 2**32, first >> 32 ^ counter[3] ^ key[1], first % 2**32]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    assert run(body.format(2**32 + 7, 2**33 + 5, 4, 4), dtype="int64")[:4] == counter


@pytest.mark.parametrize(
    ("dtype", "below", "above"), [("bfloat16", 3.0, 3.015625), ("float8_e4m3fn", -(2**-9), -(2**-8))]
)
def test_stochastic_rounding_is_unbiased(dtype, below, above):
    @T.prim_func
    def main(Out: T.Tensor((2**16,), "float32")):
        with T.Kernel(1):
            for i in T.Parallel(2**16):
                Out[i] = T.cast(below + (above - below) / 4, dtype, round="rs", rbits=i)

    values, counts = on_cpu(main).unique(return_counts=True)
    assert dict(zip(values.tolist(), counts.tolist(), strict=True)) == {below: 3 * 2**14, above: 2**14}


@pytest.mark.parametrize(("swizzle", "column_major"), [(1, True), (1, False), (2, True), (2, False)])
def test_the_scheduler_deals_each_tile_once_in_order(swizzle, column_major):
    @T.prim_func
    def main(Order: T.Tensor((5, 3), "int32")):
        with T.Kernel(4, threads=1) as worker:
            tiles = T.PersistentTileScheduler(5, 3, swizzle_size=swizzle, column_major=column_major)
            tiles.init(worker)
            while tiles.valid():
                Order[tiles.m_idx, tiles.n_idx] = tiles.current_iter * 4 + worker
                tiles.next_tile()

    def place(tile):
        fast, slow = tile if column_major else tile[::-1]
        return (fast // swizzle if swizzle > 1 else 0), slow, fast

    order = on_cpu(main)
    assert [order[tile].item() for tile in sorted(np.ndindex(5, 3), key=place)] == list(range(15))


@pytest.mark.parametrize(("threads", "axis"), [((8, 4), 0), ((2, 16), 1), ((3, 32), 1)])
def test_thread_allreduce(threads, axis):
    @T.prim_func
    def main(A: T.Tensor(threads, "int32"), Out: T.Tensor(threads, "int32")):
        with T.Kernel(1, threads=threads):
            x = T.thread_binding(0, threads[0], thread="threadIdx.x")
            y = T.get_thread_binding(1)
            total = T.alloc_local((1,), "int32")
            with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", 0):
                T.evaluate(T.tvm_thread_allreduce(T.uint32(1), A[x, y], True, total[0], (x, y)[axis], dtype="handle"))
            Out[x, y] = total[0]

    a = torch.randint(100, threads, dtype=torch.int32)
    assert torch.equal(on_cpu(main, a), a.sum(axis, keepdim=True).expand(threads).int())


def test_a_branch_and_a_reducer_under_the_combiner_of_thread_allreduce():
    @T.prim_func
    def main(A: T.Tensor((32,), "int32"), Out: T.Tensor((2,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            total = T.alloc_local((1,), "int32")
            with T.attr(T.comm_reducer(lambda a, b: a + b, [0]), "reduce_scope", 0):
                largest = T.alloc_reducer((1,), "int32", op="max")
                T.tvm_thread_allreduce(1, A[tx], True, total[0], tx)
                if tx == 0:
                    Out[0] = total[0]
            T.fill(largest, 0)
            for i in T.Parallel(32):
                largest[0] = T.max(largest[0], A[i])
            T.finalize_reducer(largest)
            T.copy(largest, Out[1:2])

    a = torch.randint(100, (32,), dtype=torch.int32)
    assert on_cpu(main, a).tolist() == [a.sum(), a.max()]


@pytest.mark.parametrize("width", [4, 40])
def test_any_and_all(width):
    @T.prim_func
    def main(Mask: T.Tensor((3, width), "bool"), Out: T.Tensor((3, 2), "bool")):
        with T.Kernel(3, threads=1) as row:
            Out[row, 0], Out[row, 1] = T.any_of(Mask[row, :]), T.all_of(Mask[row, :])

    mask = torch.zeros(3, width, dtype=torch.bool)
    mask[1, -1] = mask[2] = True
    assert on_cpu(main, mask).tolist() == [[False, False], [True, False], [True, True]]


def test_a_reducer_takes_updates_written_as_assignments():
    body = """
        r = T.alloc_reducer(2, "int32", replication="all")
        T.clear(r)
        for i, j in T.Parallel(2, 4):
            r[i] = I[i * 4 + j] + r[i] - 1
        T.finalize_reducer(r)
        for i in T.Parallel(2):
            r[i] = r[i] * 2
        T.copy(r, Out[0])
    """
    assert "reduce_update" in traced(body).script()
    assert run(body, threads=32)[:2] == ((inputs()[1].view(2, 4) - 1).sum(1) * 2).tolist()


def test_a_fragment_grows_to_the_loop_that_fills_it():
    body = """
        f = T.alloc_fragment(2, "float32")
        for i in T.Parallel(8):
            f[i] = A[i]
        for i in T.Parallel(8):
            Out[i] = f[i]
    """
    assert "f = fragment(float32[8])" in traced(body).script() and "enlarged to (8,)" in traced(body).script()
    assert run(body, threads=4) == inputs()[0].tolist()


def test_printing(capfd):
    body = """
        f = T.alloc_fragment(2, "int32")
        T.copy(I[0], f)
        T.print(f, msg="tile")
        if T.get_thread_binding() == 1:
            T.print(I[2], msg="third")
    """
    run(body, threads=2)
    first, second, third = inputs()[1][:3].tolist()
    expected = [f"tile: f[0] = {first}", f"tile: f[1] = {second}", f"third: {third} (block 0, 0, 0; thread 1)"]
    assert sorted(capfd.readouterr().out.splitlines()) == sorted(expected)


@pytest.mark.parametrize(
    ("alloc", "layout", "shown"),
    [
        ("shared", "T.Layout((8, 64), lambda i, j: (j, i))", "layout='8x64: 8o1, 64o8'"),
        ("shared", "lambda i, j: i * 72 + j", "layout='8x64: 8o72, 64o1'"),
        ("shared", "swizzled(t)", "xor 8 8 8"),
        ("shared", "lambda i, j: i * 64 + (j * j if i > 9 else (j * 5 + i) % 64)", "the layout is ignored"),
        ("fragment", "T.Fragment((8, 64), lambda i, j: (j // 2, i * 2 + j % 2))", "32t1 2r1"),
        ("fragment", "T.Fragment((8, 64), forward_thread_fn=lambda i, j, r: i * 4 + r, replicate=4)", "copies 4t1"),
        ("fragment", "T.Fragment((8, 4), lambda i, j: (i * 4 + j, 0)).repeat([1, 16])", "8t4, 16r1 4t1"),
    ],
)
def test_annotated_layouts_are_fitted_or_dropped(alloc, layout, shown):
    body = f"t = T.alloc_{alloc}((8, 64), 'float16')\nT.annotate_layout({{t: {layout}}})"
    assert shown in traced(body, 32, swizzled=make_swizzled_layout).script()
