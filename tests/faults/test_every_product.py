"""T.gemm on each dtype, transpose, policy and kind of operand."""

import itertools

import pytest
import torch

import tilelang_core.language as T
from tests.places import assert_same, integers, on_gpus

ALLOCATORS = {"s": T.alloc_shared, "f": T.alloc_fragment}


def product(dtype, accumulator, scopes="ss", turns="nt", policy="Square", sizes=(64, 32, 32), threads=128, **options):
    """`scopes` has s or f for each operand, and `turns` has t for one that is stored transposed."""
    (M, N, K), (turn_a, turn_b) = sizes, (turn == "t" for turn in turns)
    a_shape, b_shape = (K, M) if turn_a else (M, K), (N, K) if turn_b else (K, N)
    a_dtype, b_dtype = (dtype, dtype) if isinstance(dtype, str) else dtype

    @T.prim_func
    def kernel(A: T.Tensor(a_shape, a_dtype), B: T.Tensor(b_shape, b_dtype), C: T.Tensor((M, N), accumulator)):
        with T.Kernel(1, threads=threads):
            a, b = ALLOCATORS[scopes[0]](a_shape, a_dtype), ALLOCATORS[scopes[1]](b_shape, b_dtype)
            c = T.alloc_fragment((M, N), accumulator)
            T.copy(A, a)
            T.copy(B, b)
            T.fill(c, 2)
            T.gemm(a, b, c, turn_a, turn_b, getattr(T.GemmWarpPolicy, policy), **options)
            T.copy(c, C)

    a, b = integers(M, K, dtype=a_dtype), integers(K, N, dtype=b_dtype)
    stored = (a.T.contiguous() if turn_a else a, b.T.contiguous() if turn_b else b)
    return kernel, stored, a.double() @ b.double() + 2


def check(where, *arguments, **options):
    kernel, operands, expected = product(*arguments, **options)
    compiled = where.compile(kernel)
    assert_same(where.call(compiled, *operands), expected)
    return compiled


@pytest.mark.parametrize("turns", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("scopes", ["ss", "fs", "sf", "ff"])
def test_half_precision_accumulation(where, scopes, turns):
    check(where, "float16", "float16", scopes, turns)


TYPES = [
    ("float16", "float32"),
    ("bfloat16", "float32"),
    ("float32", "float32"),
    ("float64", "float64"),
    ("int8", "int32"),
    (("uint8", "int8"), "int32"),
    ("float8_e4m3fn", "float32"),
    (("float8_e5m2", "float8_e4m3fn"), "float32"),
    ("float8_e4m3fnuz", "float32"),
]


@pytest.mark.parametrize(("scopes", "turns"), [("ss", "nt"), ("ss", "tn"), ("fs", "nt")])
@pytest.mark.parametrize(("dtype", "accumulator"), TYPES, ids=str)
def test_dtypes(where, dtype, accumulator, scopes, turns):
    check(where, dtype, accumulator, scopes, turns)


@on_gpus
@pytest.mark.parametrize(("policy", "threads"), list(itertools.product(["Square", "FullRow", "FullCol"], [64, 256])))
def test_policies_use_matrix_instructions(where, policy, threads):
    kernel = check(where, "bfloat16", "float32", policy=policy, sizes=(128, 64, 16), threads=threads)
    instruction = {"gfx942": "mfma(", "sm_90a": "wgmma(" if threads == 256 else "mma("}.get(where.target, "mma(")
    assert instruction in kernel.trace[-1].ir


@pytest.mark.parametrize(
    ("sizes", "threads"), [((1, 1, 1), 128), ((17, 9, 5), 32), ((48, 40, 24), 96), ((192, 24, 16), 384)], ids=str
)
def test_awkward_shapes(where, sizes, threads):
    check(where, "float16", "float32", turns="nn", sizes=sizes, threads=threads)


def test_k_pack(where):
    check(where, "float16", "float32", sizes=(32, 32, 64), k_pack=2)


def test_half_precision_accumulation_stays_within_its_error_bound(where):
    kernel, _, _ = product("float16", "float16", turns="nn")
    a, b = torch.randn(64, 32).half(), torch.randn(32, 32).half()
    error = (where.run(kernel, a, b) - (a.double() @ b.double() + 2)).abs()
    assert (error <= 32 * 2**-11 * (a.double().abs() @ b.double().abs() + 2)).all()


def test_int4(where):
    @T.prim_func
    def kernel(A: T.Tensor((32, 64), "int4"), B: T.Tensor((16, 64), "int4"), C: T.Tensor((32, 16), "int32")):
        with T.Kernel(1, threads=64):
            a, b = T.alloc_shared((32, 64), "int4"), T.alloc_shared((16, 64), "int4")
            c = T.alloc_fragment((32, 16), "int32")
            T.copy(A, a)
            T.copy(B, b)
            T.gemm(a, b, c, transpose_B=True, clear_accum=True)
            T.copy(c, C)

    a, b = torch.randint(-8, 8, (32, 64)), torch.randint(-8, 8, (16, 64))
    packed = (((x[:, ::2] & 15) | (x[:, 1::2] << 4)).to(torch.int8) for x in (a, b))
    assert_same(where.run(kernel, *packed), a @ b.T)


def test_dp4a(where):
    @T.prim_func
    def kernel(A: T.Tensor((32, 8), "int8"), C: T.Tensor((32,), "int32")):
        with T.Kernel(1, threads=32):
            tx = T.get_thread_binding()
            row, total = T.alloc_local((8,), "int8"), T.alloc_local((1,), "int32")
            T.copy(A[tx, :], row)
            total[0] = 5
            T.dp4a(row[0], row[4], total[0])
            C[tx] = total[0]

    a = integers(32, 8, dtype="int8", limit=127)
    assert_same(where.run(kernel, a), (a[:, :4].long() * a[:, 4:]).sum(1) + 5)
