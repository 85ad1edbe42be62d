"""A fragment that one group of threads computes gives its elements to whichever threads ask for them."""

import textwrap

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.language.kernel_text import cell
from tests.places import assert_same


@pytest.mark.parametrize("use", ["once", "by one thread", "by a few", "in a branch", "stored by one"])
def test_scalar_code_of_only_some_of_its_owners(where, use):
    @T.prim_func
    def kernel(A: T.Tensor((8, 8), "int32"), Out: T.Tensor((64,), "int32")):
        with T.Kernel(1, threads=128):
            tile, tx = T.alloc_fragment((8, 8), "int32"), T.get_thread_binding()
            T.copy(A, tile)
            if tx < 64:
                for i, j in T.Parallel(8, 8):
                    tile[i, j] += 1
            if use == "once":
                Out[0] += tile[7, 0]
            elif use == "by one thread":
                if tx == 0:
                    Out[0] = tile[7, 0]
            elif use == "by a few":
                if tx < 8:
                    Out[tx] = tile[7, tx]
            elif use == "in a branch":
                if A[0, tx % 8] > 5:  # noqa: SIM102
                    if tx < 64:
                        Out[tx] = tile[7, 0]
            else:
                if tx == 0:
                    tile[7, 0] = -1
                if tx < 64:
                    T.copy(tile[7, :], Out[:8])

    a, out, expected = torch.arange(64).int().view(8, 8), torch.zeros(64).int(), torch.zeros(64)
    if use in ("by a few", "stored by one"):
        expected[:8] = a[7] + 1
    expected[torch.arange(64) % 8 > 5 if use == "in a branch" else 0] = -1 if use == "stored by one" else 57
    where.run(kernel, a, out, outputs=0)
    assert_same(out, expected)


KERNEL = """\
@T.prim_func
def kernel(A: T.Tensor((16, 16), "int32"), Out: T.Tensor((16, 16), "int32")):
    with T.Kernel(1, threads=256):
        f, g = T.alloc_fragment((16, 16), "int32"), T.alloc_fragment((16, 16), "int32")
        tx = T.get_thread_binding()
"""
EACH = "for i, j in T.Parallel(16, 16): "
OUT = "T.copy(f, Out)"
#: Statements, and what they do to a tensor `f` that starts as `A`.
PASSED_ON = {
    "a copy between two groups' fragments": (
        f"if tx < 32: T.copy(A, g)\nif tx >= 32: T.fill(f, 2)\nT.copy(g, f)\n{OUT}",
        "",
    ),
    "a sum of them": (
        f"if tx < 128: T.copy(A, f)\nif tx >= 128: T.fill(g, 2)\n{EACH}f[i, j] += g[i, j]\n{OUT}",
        "f += 2",
    ),
    "the sum into the other": (
        f"if tx < 128: T.copy(A, g)\nif tx >= 128: T.fill(f, 2)\n{EACH}f[i, j] += g[i, j]\n{OUT}",
        "f += 2",
    ),
    "stores of other threads": (f"if tx >= 32: T.copy(A, f)\nif tx < 16: f[tx, 5] = -1\n{OUT}", "f[:, 5] = -1"),
    "a store of another warp": (f"if tx >= 32: T.copy(A, f)\nif tx < 32: f[3, 5] = -1\n{OUT}", "f[3, 5] = -1"),
    "a store between its owner's uses": (
        f"if tx >= 128: T.copy(A, f)\nif tx == 0: f[1, 1] = -1\nif tx >= 128: {OUT}",
        "f[1, 1] = -1",
    ),
    "a store that no thread reaches": (
        f"if tx >= 128: T.copy(A, f)\nif tx < 128:\n    if tx >= 160: f[0, 0] = 9\n{OUT}",
        "",
    ),
    "an update of two halves": (
        "if tx < 128: T.copy(A[:8, :], f[:8, :])\nif tx >= 128: T.copy(A[8:, :], f[8:, :])\n"
        f"{EACH}f[i, j] += 1\nOut[tx // 16, tx % 16] = f[tx // 16, tx % 16]",
        "f += 1",
    ),
    "an update by the other group": (
        f"if tx < 128: T.copy(A, f)\nif tx >= 128:\n    {EACH}f[i, j] += 1\n    {OUT}",
        "f += 1",
    ),
    "a test by the other group": (
        f"T.copy(A, f)\nif tx < 128: T.fill(g, 1)\n{EACH}f[i, j] += g[i, j]\n"
        f"if tx >= 128:\n    if f[1, 1] > 0: f[0, 0] = 9\n{OUT}",
        "f += 1; f[0, 0] = 9",
    ),
    "a move within a wider group": (
        f"if tx >= 128: T.copy(A, f)\nif tx >= 32: T.copy(f[:12, :8], f[A[0, 2] : A[0, 2] + 12, 3:11])\n{OUT}",
        "f[2:14, 3:11] = f[:12, :8].clone()",
    ),
}


def written(statements):
    return cell(KERNEL + textwrap.indent(statements, " " * 8))["kernel"]


@pytest.mark.parametrize("case", PASSED_ON)
def test_values_pass_between_groups_in_the_order_of_the_text(where, case):
    statements, effect = PASSED_ON[case]
    a = torch.arange(256).int().view(16, 16)
    exec(effect, scope := {"f": a.clone()})
    assert_same(where.run(written(statements), a), scope["f"])


def test_an_update_of_memory_is_not_repeated_for_each_group():
    own = f"{EACH}f[i, j] += 1\n    T.atomic_add(Out, f)"
    statements = f"{EACH}f[i, j] = 0; Out[i, j] += 1\nif tx < 128:\n    {own}\nelse:\n    {own}"
    with pytest.raises(tilelang.TileError, match="each would update `Out`"):
        tilelang.compile(written(statements), target="sm_80")


def test_a_conversion_with_no_barrier_to_order_it_is_refused():
    statements = (
        "T.copy(A, f); T.copy(A, g)\nif tx >= 32:\n    k = T.alloc_var('int32')\n    while k < f[0, 3]:\n"
        "        T.copy(f[k : k + 8, :8], g[k : k + 8, 1:9])\n        k += 1\nT.copy(g, Out)"
    )
    with pytest.raises(tilelang.TileError, match="need a barrier here, and gfx942 has none"):
        tilelang.compile(written(statements), target="gfx942")
