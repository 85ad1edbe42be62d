"""Reads what one pass does to a small kernel, from the listings in `kernel.trace`."""

import re
import textwrap

import tilelang_core as tilelang
import tilelang_core.language as T

Vector = T.Tensor((128,), "float32")
Matrix = T.Tensor((64, 64), "float32")


@T.prim_func
def row_sums(A: Matrix, B: T.Tensor((64,), "float32")):
    with T.Kernel(1):
        tile, sums = T.alloc_fragment((64, 64), "float32"), T.alloc_fragment((64,), "float32")
        T.copy(A, tile)
        T.reduce_sum(tile, sums, dim=1)
        T.copy(sums, B)


def gemm(stages=2, blocks=1, start=0):
    """The GEMM that the tests follow down the stages: `blocks` by `blocks` tiles, each of four steps along K."""
    size = 64 * blocks

    @T.prim_func
    def gemm(
        A: T.Tensor((size, 256), "float16"), B: T.Tensor((256, size), "float16"), C: T.Tensor((size, size), "float32")
    ):
        with T.Kernel(blocks, blocks) as (bx, by):
            a, b = T.alloc_shared((64, 64), "float16"), T.alloc_shared((64, 64), "float16")
            acc = T.alloc_fragment((64, 64), "float32")
            T.fill(acc, start)
            for k in T.Pipelined(4, num_stages=stages):
                T.copy(A[by * 64, k * 64], a)
                T.copy(B[k * 64, bx * 64], b)
                T.gemm(a, b, acc)
            T.copy(acc, C[by * 64, bx * 64])

    return gemm


def assert_rewrites(target, name, func, diff, **options):
    """The pass makes this change, which is written as a diff of the lines that matter.

    Other lines may lie between them, and `...` stands for any text. Their order and their nesting count.
    """
    before, after = _around(target, name, func, **options)
    marked = [(line[0], line[2:]) for line in textwrap.dedent(diff).strip("\n").splitlines()]
    old, new = ([line for mark, line in marked if mark in (" ", sign)] for sign in "-+")
    shown = f"\n\nBefore {name}:\n{before}\n\nAfter it:\n{after}"
    assert has_lines(before, old), f"{name} was given another program{shown}"
    assert has_lines(after, new), f"{name} left another program{shown}"
    assert not (has_lines(before, new) and has_lines(after, old)), f"the diff fits both programs{shown}"
    for line in set(map(str.strip, old)) - set(map(str.strip, new)):
        assert not has_lines(after, [line]), f"{name} left `{line}`{shown}"


def assert_leaves_alone(target, name, func, **options):
    before, after = _around(target, name, func, **options)
    assert after == before


def _around(target, name, func, **options):
    trace = tilelang.compile(func, target=target, **options).trace
    position = [step.name for step in trace].index(name)
    return trace[position - 1].ir, trace[position].ir


def has_lines(listing, wanted):
    lines = listing.splitlines()
    patterns = [re.compile(".*".join(map(re.escape, line.strip().split("...")))) for line in wanted]

    def continues(done, last):
        """Whether the rest can be found, once `done` lines have been, and the last of them at line `last`."""
        return done == len(wanted) or any(
            patterns[done].fullmatch(lines[at].strip())
            and (not done or _nesting(lines[last], lines[at]) == _nesting(wanted[done - 1], wanted[done]))
            and continues(done + 1, at)
            for at in range(last + 1, len(lines))
        )

    return continues(0, -1)


def _nesting(first, second):
    """1 if the second line is indented further than the first, -1 if less far, and otherwise 0."""
    outer, inner = (len(line) - len(line.lstrip()) for line in (first, second))
    return (inner > outer) - (inner < outer)
