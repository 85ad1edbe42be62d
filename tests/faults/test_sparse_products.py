"""T.gemm_sp on each dtype, transpose and kind of operand."""

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tests.places import assert_same, integers, on, on_nvidia
from tilelang_core.runtime.checking.supply import generate

ALLOCATORS = {"s": T.alloc_shared, "f": T.alloc_fragment}


def sparse_matrix(M, K, dtype, words):
    """The elements that are kept, in any order within their group; their metadata; and the dense matrix."""
    group, bits = 2 if dtype == "float32" else 4, 8 * getattr(torch, words).itemsize
    kept = integers(M, K // 2, dtype=dtype)
    places = torch.rand(M, K // group, group).argsort(-1)[..., : group // 2]
    dense = torch.zeros(M, K // group, group).double().scatter(-1, places, kept.double().view(places.shape))
    codes = places[..., 0] * 2 if group == 2 else places[..., 0] + 4 * places[..., 1]
    metadata = (codes.view(M, -1, bits // 4) << torch.arange(0, bits, 4)).sum(-1)
    return kept, metadata.to(getattr(torch, words)), dense.view(M, K)


def sparse_product(dtype="float16", words="int16", scopes="sss", turns="nnt", sizes=(64, 32, 64), threads=128, steps=1):
    """`scopes` has s or f for A, E and B, and `turns` has t for each that is stored transposed."""
    (M, N, K), flags = sizes, [turn == "t" for turn in turns]
    accumulator = "int32" if dtype == "int8" else "float32"
    kept, metadata, dense = sparse_matrix(M, steps * K, dtype, words)
    right = integers(steps * K, N, dtype=dtype)
    parts = [torch.stack(each.chunk(steps, axis)) for each, axis in ((kept, 1), (metadata, 1), (right, 0))]
    stored = [each.mT.contiguous() if flag else each for each, flag in zip(parts, flags, strict=True)]
    a_shape, e_shape, b_shape = (tuple(each.shape) for each in stored)

    @T.prim_func
    def kernel(
        A: T.Tensor(a_shape, dtype),
        E: T.Tensor(e_shape, words),
        B: T.Tensor(b_shape, dtype),
        C: T.Tensor((M, N), accumulator),
    ):
        with T.Kernel(1, threads=threads):
            a, e = ALLOCATORS[scopes[0]](a_shape[1:], dtype), ALLOCATORS[scopes[1]](e_shape[1:], words)
            b, c = ALLOCATORS[scopes[2]](b_shape[1:], dtype), T.alloc_fragment((M, N), accumulator)
            T.fill(c, 2)
            for k in T.Pipelined(steps, num_stages=2):
                T.copy(A[k, :, :], a)
                T.copy(E[k, :, :], e)
                T.copy(B[k, :, :], b)
                T.gemm_sp(a, e, b, c, *flags)
            T.copy(c, C)

    return kernel, stored, dense @ right.double() + 2


def check(where, *arguments, **options):
    kernel, operands, expected = sparse_product(*arguments, **options)
    compiled = where.compile(kernel)
    assert_same(where.call(compiled, *operands), expected)
    return compiled


@pytest.mark.parametrize(("dtype", "words", "turns"), [("float16", "int16", "nnn"), ("float32", "int8", "ntt")])
def test_every_target_gives_the_dense_product(where, dtype, words, turns):
    check(where, dtype, words, turns=turns, steps=3)


@on_nvidia
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "bfloat16", "words": "int32", "sizes": (128, 64, 128), "threads": 256, "steps": 3},
        {"dtype": "int8", "words": "uint8", "sizes": (64, 32, 128)},
        {"scopes": "ffs", "sizes": (128, 32, 96), "turns": "nnn"},
        {"turns": "ttn", "sizes": (64, 64, 32), "threads": 256},
    ],
)
def test_sparse_instructions_do_it(where, options):
    source = check(where, **options).get_kernel_source()
    assert ("wgmma.mma_async.sp" if where.target == "sm_90a" else "mma.sp.sync") in source


@on("sm_90a")
@pytest.mark.parametrize(("options", "instruction"), [({}, "wgmma.mma_async.sp"), ({"scopes": "ssf"}, "mma.sp.sync")])
def test_eight_bit_floats(where, options, instruction):
    assert instruction in check(where, "float8_e4m3fn", **options).get_kernel_source()


@on("sm_80")
def test_a_shape_that_no_sparse_instruction_takes_is_expanded(where):
    remarks = [remark.message for remark in check(where, sizes=(64, 32, 16)).remarks]
    assert any("expanded in shared memory" in each and "multiples of 16, 8 and 32" in each for each in remarks)


@pytest.mark.parametrize(("dtype", "codes"), [("float16", {4, 8, 9, 12, 13, 14}), ("float32", {4, 14})])
def test_generated_metadata_is_valid(dtype, codes):
    kernel = tilelang.compile(sparse_product(dtype)[0], target="cpu")
    metadata = generate(kernel, kernel.params[1], device="cpu", seed=0)
    assert set((metadata[..., None] >> torch.arange(0, 16, 4) & 15).unique().tolist()) == codes


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_the_assembler_takes_both_selectors(target):
    (resources,) = tilelang.compile(sparse_product()[0], target=target).resources.values()
    assert resources.registers > 0
