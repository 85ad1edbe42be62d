"""Kernels written as text, so that a table of them can be one test."""

import itertools
import linecache
import textwrap

import torch

import tilelang_core as tilelang
import tilelang_core.language as T

_numbers = itertools.count()
_FRAME = """\
@T.prim_func
def main(A: T.Tensor((8,), "float32"), I: T.Tensor((8,), "int32"), Out: T.Tensor((8,), "{dtype}")):
    with T.Kernel(1, threads={threads}) as bx:
{body}
"""


def cell(text, **names):
    """Run text as a notebook does, and give its namespace."""
    filename = f"<cell {next(_numbers)}>"
    linecache.cache[filename] = len(text), None, text.splitlines(True), filename
    namespace = {"T": T, "tilelang": tilelang, "__name__": "cell", **names}
    exec(compile(text, filename, "exec"), namespace)
    return namespace


def traced(body, threads=1, dtype="float32", **names):
    """A kernel of one block around some statements, with the inputs `A` and `I` and the output `Out`."""
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), " " * 8)
    return cell(_FRAME.format(body=body, threads=threads, dtype=dtype), **names)["main"]


def inputs():
    generator = torch.Generator().manual_seed(0)
    return torch.randn(8, generator=generator), torch.randperm(8, generator=generator).int()


def run(body, threads=1, dtype="float32", **names):
    """`Out` as a list. An element that the kernel leaves alone is -77."""
    out = torch.full((8,), -77, dtype=getattr(torch, dtype))
    tilelang.compile(traced(body, threads, dtype, **names), target="cpu")(*inputs(), out)
    return out.tolist()
