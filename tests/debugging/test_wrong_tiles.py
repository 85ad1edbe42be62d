"""`kernel.first_wrong_tile`, and the first NaN, infinity or overflow."""

import math
import runpy

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, line_of
from tilelang_core.errors import CannotCompare, TileError

ATTENTION = """
import tilelang_core.language as T

ROWS, KEYS, DTYPE = 32, 32, "float16"

@T.prim_func
def kernel(Q: T.Tensor((96, 32), DTYPE), K: T.Tensor((96, 32), DTYPE), V: T.Tensor((96, 32), DTYPE),
           Out: T.Tensor((96, 32), DTYPE)):
    with T.Kernel(96 // ROWS, threads=64) as bx:
        q, keys = T.alloc_shared((ROWS, 32), DTYPE), T.alloc_shared((KEYS, 32), DTYPE)
        values, weights = T.alloc_shared((KEYS, 32), DTYPE), T.alloc_shared((ROWS, KEYS), DTYPE)
        scores = T.alloc_fragment((ROWS, KEYS), "float32")
        acc = T.alloc_fragment((ROWS, 32), "float32")
        total = T.alloc_fragment((ROWS,), "float32")
        first = bx * ROWS
        T.copy(Q[first, 0], q)
        T.clear(acc)
        T.clear(total)
        for k in T.Pipelined(96 // KEYS, num_stages=2):
            T.copy(K[k * KEYS, 0], keys)
            T.gemm(q, keys, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(ROWS, KEYS):
                scores[i, j] = T.if_then_else(k * KEYS + j <= first + i, scores[i, j], -T.infinity("float32"))
            for i, j in T.Parallel(ROWS, KEYS):
                scores[i, j] = T.exp(scores[i, j] * 0.2)
            T.reduce_sum(scores, total, dim=1, clear=False)
            T.copy(scores, weights)
            T.copy(V[k * KEYS, 0], values)
            T.gemm(weights, values, acc)
        for i, j in T.Parallel(ROWS, 32):
            acc[i, j] /= total[i]
        T.copy(acc, Out[first, 0])
"""
MASK = "".join(ATTENTION.splitlines(keepends=True)[21:23])


class Version:
    def __init__(self, folder, *edits, target="cpu"):
        self.text = ATTENTION
        for old, new in zip(edits[::2], edits[1::2], strict=True):
            assert old in self.text
            self.text = self.text.replace(old, new, 1)
        path = folder / f"version_{len(list(folder.iterdir()))}.py"
        path.write_text(self.text)
        self.kernel = tilelang.compile(runpy.run_path(str(path))["kernel"], out_idx=-1, target=target)

    def line(self, text):
        return self.text[: self.text.index(text)].count("\n") + 1


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("versions")


@pytest.fixture(scope="module")
def right(folder):
    return Version(folder).kernel


def inputs(dtype=torch.float16):
    return [torch.randn(96, 32).to(dtype) for _ in range(3)]


def powers(Q, K, bx):
    scores = Q[bx * 32 : bx * 32 + 32].double() @ K.double().T
    return (scores * 0.2).exp().tril(bx * 32)


EXPECTED = {
    "keys": lambda K, k: K[k * 32 : k * 32 + 32],
    "scores": lambda Q, K, bx, k: powers(Q, K, bx)[:, k * 32 : k * 32 + 32],
    "weights": lambda Q, K, bx, k: powers(Q, K, bx)[:, k * 32 : k * 32 + 32],
    "total": lambda Q, K, bx: powers(Q, K, bx).sum(1),
    "acc": lambda Q, K, V, bx, k: powers(Q, K, bx)[:, : k * 32 + 32] @ V[: k * 32 + 32].double(),
    "Out": lambda Q, K, V: (
        torch.cat([powers(Q, K, bx) / powers(Q, K, bx).sum(1, True) for bx in range(3)]) @ V.double()
    ),
}


@pytest.mark.parametrize(("dtype", "target"), [("float16", "cpu"), ("bfloat16", "gfx942"), ("float32", "sm_80")])
def test_a_right_kernel_meets_exact_expectations(folder, dtype, target):
    kernel, args = Version(folder, '"float16"', f'"{dtype}"', target=target).kernel, inputs(getattr(torch, dtype))
    assert kernel.first_wrong_tile(*args, expect=EXPECTED) is None
    compared = [tile.name for tile in kernel.watch(*args, tiles="all", expect=EXPECTED) if tile.expected is not None]
    assert compared == ["keys", "scores", "weights", "acc"] * 2 + ["keys", "scores", "total", "weights", "acc", "Out"]


def test_an_expectation_may_be_computed_in_the_narrow_dtype(right):
    def scores(Q, K, bx, k):
        return (Q[bx * 32 : bx * 32 + 32] @ K.T * 0.2).exp().tril(bx * 32)[:, k * 32 : k * 32 + 32]

    args = [each / 2 for each in inputs()]
    assert right.first_wrong_tile(*args, expect={"scores": scores}) is None
    assert right.first_wrong_tile(*args, expect={"scores": lambda Q, K, bx, k: scores(Q, K, bx, k).float()}) is None


def test_a_tile_is_allowed_only_the_roundings_before_it(right):
    def off_by(factor):
        return {name: lambda Q, K, bx, k: EXPECTED["scores"](Q, K, bx, k) * factor for name in ("weights", "scores")}

    assert right.first_wrong_tile(*inputs(), expect=off_by(1.00008)).name == "scores"
    assert right.first_wrong_tile(*inputs(), expect={"weights": off_by(1.00008)["weights"]}) is None
    assert right.first_wrong_tile(*inputs(), expect={"weights": off_by(1.003)["weights"]}).name == "weights"


def test_it_names_the_tile_line_block_and_iteration(folder):
    version, args = Version(folder, "K[k * KEYS, 0]", "K[k * KEYS + (bx == 2 and k == 1), 0]"), inputs()
    wrong = version.kernel.first_wrong_tile(*args, expect=EXPECTED)
    assert (wrong.name, wrong.lineno, wrong.indices) == ("keys", version.line("T.copy(K["), {"bx": 2, "k": 1})
    assert torch.equal(wrong.value, args[1][33:65]) and torch.equal(wrong.expected, args[1][32:64])
    assert torch.equal(wrong.wrong, wrong.value != wrong.expected)
    assert str(wrong).startswith(f"keys is wrong after line {wrong.lineno}, bx=2, k=1: ")
    assert str(wrong).endswith("T.copy(K[k * KEYS + (bx == 2 and k == 1), 0], keys)")
    assert version.kernel.first_wrong_tile(*args, expect=EXPECTED, block=1) is None
    wrong = version.kernel.first_wrong_tile(*args, expect={"scores": EXPECTED["scores"], "keys": lambda k: None})
    assert (wrong.name, wrong.lineno) == ("scores", version.line("T.exp"))


ADDED = "for i, j in T.Parallel(ROWS, 32):\n                acc[i, j] *= 1.01\n            T.copy(V["


@pytest.mark.parametrize(
    ("old", "new", "name", "line", "indices", "message"),
    [
        ("j <= first", "j < first", "scores", "if_then_else", {"k": 0}, "32 of 1024 elements differ"),
        ("first = bx * ROWS", "\n\n        first = bx * ROWS + 1", "q", "T.copy(Q[", {}, "The worst is q["),
        ("/= total[i]", "/= total[i] * 1.002", "acc", "/= total", {}, "differ"),
        ("Out[first, 0]", "Out[first, 1]", "Out", "Out[first", {}, "stores Out[0:32, 1:32]"),
        (MASK, "", "scores", "T.gemm(q", {"k": 0}, "That statement is gone"),
        ("T.copy(V[", ADDED, "acc", "*= 1.01", {"k": 1}, "did not have this statement"),
        ("T.clear(acc)", "", "acc", "T.gemm(weights", {"k": 0}, "Nothing has written acc yet"),
        ("Pipelined(96", "Pipelined(1, 96", "total", "T.clear(total)", {}, "range of the loop at line 19 has changed"),
    ],
    ids=["mask", "offset", "scale", "store", "removed", "added", "not cleared", "range"],
)
def test_the_first_write_that_departs_from_an_earlier_version(folder, right, old, new, name, line, indices, message):
    version = Version(folder, old, new)
    wrong = version.kernel.first_wrong_tile(*inputs(), expect=right)
    assert (wrong.name, wrong.lineno, wrong.indices) == (name, version.line(line), {"bx": 0, **indices})
    assert message in wrong.message and wrong.expected.shape == wrong.value.shape
    suspect = {"T.gemm(q": "T.exp", "T.clear(total)": "for k in"}.get(line)
    assert (wrong.suspect and wrong.suspect[1]) == (suspect and version.line(suspect))


@pytest.mark.parametrize(
    "edits",
    [
        ('(ROWS, 32), "float32"', '(ROWS, 32), "float16"'),
        ("T.exp(scores[i, j] * 0.2)", f"T.exp2(scores[i, j] * {0.2 * math.log2(math.e)})"),
        ("scores[i, j] * 0.2", "scores[i, j] * 0.2 - 1"),
        ("for k in T.Pipelined(96 // KEYS, num_stages=2)", "for k in range(2, -1, -1)"),
        ("bx * ROWS", "(2 - bx) * ROWS"),
        ("T.copy(acc, Out[first, 0])", "T.copy(acc, q)\n        T.copy(q, Out[first, 0])"),
    ],
    ids=["narrower", "exp2", "shifted", "backwards", "renumbered", "staged"],
)
def test_two_right_versions_raise_no_alarm(folder, right, edits):
    other, args = Version(folder, *edits).kernel, inputs()
    assert other.first_wrong_tile(*args, expect=right) is None
    assert right.first_wrong_tile(*args, expect=other) is None


def test_a_fault_is_found_beyond_a_change_of_rounding(folder, right):
    version = Version(folder, '(ROWS, 32), "float32"', '(ROWS, 32), "float16"', "/= total[i]", "/= total[0]")
    assert version.kernel.first_wrong_tile(*inputs(), expect=right).lineno == version.line("/= total")


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        (("= 32, 32,", "= 32, 16,"), r"tile sizes differ: keys has the shape \(16, 32\), and had \(32, 32\)"),
        (("96 // ROWS", "95 // ROWS"), r"the grid is \(2,\), and was \(3,\)"),
        (('"float16"', '"bfloat16"'), "does not run on these arguments: argument Q must have dtype float16"),
    ],
)
def test_versions_that_do_not_correspond_are_refused(folder, right, edits, reason):
    kernel = Version(folder, *edits).kernel
    with pytest.raises(CannotCompare, match=reason):
        kernel.first_wrong_tile(*inputs(kernel.params[0].torch_dtype), expect=right)


def test_a_fault_is_followed_into_the_launch_that_makes_it():
    def chain(factor):
        @T.prim_func
        def kernel(A: T.Tensor((64, 32), "float32"), B: T.Tensor((64, 32), "float32")):
            scaled = T.alloc_global((64, 32), "float32")
            with T.Kernel(64) as row:
                for j in T.Parallel(32):
                    scaled[row, j] = A[row, j] * factor
            with T.Kernel(32) as bx:
                T.copy(scaled[bx * 2 : bx * 2 + 2, :], B[bx * 2 : bx * 2 + 2, :])

        return tilelang.compile(kernel, out_idx=-1, target="cpu")

    a = integers(64, 32)
    wrong = chain(3).first_wrong_tile(a, expect=chain(2), launch=1, block=20)
    assert (wrong.launch, wrong.indices, wrong.lineno) == (0, {"row": 40}, line_of("* factor"))
    assert_same(wrong.expected[0], 2 * a[40])


def test_a_whole_tensor_is_expected_only_of_its_last_stores():
    @T.prim_func
    def kernel(A: T.Tensor((4, 32), "float32"), B: T.Tensor((32,), "float32")):
        with T.Kernel(1):
            T.clear(B)
        with T.Kernel(4) as row:
            for j in T.Parallel(32):
                T.atomic_add(B[j], A[row, j])

    compiled = tilelang.compile(kernel, out_idx=-1, target="cpu")
    with pytest.raises(TileError, match="updates B atomically") as raised:
        compiled.first_wrong_tile(integers(4, 32), expect={"B": lambda A: A.sum(0)})
    assert raised.value.lineno == line_of("T.atomic_add")


def test_a_narrow_tile_is_within_half_a_step_of_an_exact_expectation():
    @T.prim_func
    def kernel(A: T.Tensor((1024,), "float32"), B: T.Tensor((1024,), "float8_e4m3fn")):
        with T.Kernel(1):
            T.copy(A, B)

    compiled, a = tilelang.compile(kernel, out_idx=-1, target="cpu"), torch.randn(1024)
    assert compiled.first_wrong_tile(a, expect={"B": lambda A: A}) is None
    assert compiled.first_wrong_tile(a, expect={"B": lambda A: (A * 1.001).to(torch.float8_e4m3fn).float()}) is None
    assert compiled.first_wrong_tile(a, expect={"B": lambda A: A * 1.03}).name == "B"


def test_whole_numbers_may_differ_at_ties_but_not_throughout():
    @T.prim_func
    def kernel(A: T.Tensor((4096,), "float32"), B: T.Tensor((4096,), "int8")):
        with T.Kernel(1):
            for i in T.Parallel(4096):
                B[i] = T.floor(A[i] * 0.1 + 0.5)

    compiled, a = tilelang.compile(kernel, out_idx=-1, target="cpu"), torch.randn(4096) * 200
    a[:20] = torch.arange(20) * 10 + 5
    assert compiled.first_wrong_tile(a, expect={"B": lambda A: (A.double() / 10).round()}) is None
    assert compiled.first_wrong_tile(a, expect={"B": lambda A: (A / 10).floor()}).name == "B"


@pytest.mark.parametrize(
    ("edits", "problem", "name", "line"),
    [
        ((), None, None, None),
        (("* 0.2", "* 200"), "infinity", "scores", "T.exp"),
        (("* 0.2", "* 2"), "overflow", "weights", "T.copy(scores"),
        (("j <= first", "j < first"), "nan", "acc", "/= total"),
    ],
)
def test_the_first_value_that_is_not_finite_and_not_a_mask(folder, edits, problem, name, line):
    version = Version(folder, *edits)
    found = version.kernel.watch(*inputs(), tiles="all").first_nonfinite
    assert (found and (found.problem, found.name, found.lineno)) == (problem and (problem, name, version.line(line)))


def test_an_infinity_from_a_tile_that_is_not_watched_may_be_a_mask():
    @T.prim_func
    def kernel(B: T.Tensor((32,), "float32")):
        with T.Kernel(1):
            peak, old = T.alloc_fragment((32,), "float32"), T.alloc_fragment((32,), "float32")
            T.fill(peak, -T.infinity("float32"))
            T.copy(peak, old)
            T.copy(old, B)

    tiles = tilelang.compile(kernel, out_idx=-1, target="cpu").watch(tiles="old")
    assert tiles[0].value.isinf().all() and tiles.first_nonfinite is None


@pytest.mark.parametrize(("dtype", "fits", "beyond"), [("float8_e4m3fn", 450, 500), ("int8", -128.5, 128)])
def test_a_cast_that_saturates_or_wraps_is_an_overflow(dtype, fits, beyond):
    @T.prim_func
    def kernel(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), dtype)):
        with T.Kernel(1):
            for i in T.Parallel(32):
                B[i] = A[i]

    compiled = tilelang.compile(kernel, out_idx=-1, target="cpu")
    assert compiled.watch(torch.full((32,), float(fits))).first_nonfinite is None
    found = compiled.watch(torch.full((32,), float(beyond))).first_nonfinite
    assert found.problem == "overflow" and f"{beyond} is cast to {dtype} at line {line_of('B[i] =')}" in found.message


def partial_copy(count, blocks=4):
    @T.prim_func
    def copy(A: T.Tensor((256,), "float32"), B: T.Tensor((256,), "float32")):
        with T.Kernel(4, threads=64) as bx:
            if bx < blocks:
                for i in T.Parallel(count):
                    B[bx * 64 + i] = A[bx * 64 + i]

    return tilelang.compile(copy, target="sm_80")


def test_an_expectation_that_works_in_place_changes_no_argument():
    a = torch.arange(256.0)
    expect = {"B": lambda A: A.mul_(2) / 2}
    assert partial_copy(64).first_wrong_tile(a, torch.zeros(256), expect=expect) is None
    assert torch.equal(a, torch.arange(256.0))


def test_elements_that_are_never_stored_do_not_pass():
    a, expect = torch.arange(256.0), {"B": lambda A: A}
    with pytest.raises(TileError, match=r"no block stores 128 elements of B, such as B\[32\]"):
        partial_copy(32).first_wrong_tile(a, torch.zeros(256), expect=expect)
    assert partial_copy(32).first_wrong_tile(a, a.clone(), expect=expect) is None
    with pytest.raises(TileError, match="nothing was compared"):
        partial_copy(64, blocks=2).first_wrong_tile(a, torch.zeros(256), expect=expect, block=3)
