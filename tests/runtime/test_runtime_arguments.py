"""What a call accepts, on the cpu target. Calls are made twice: the second takes the generated launcher."""

import math
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import runtime_kernels as kernels
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError
from tilelang_core.runtime.launch import binding, expressions
from tilelang_core.runtime.launch.codegen import MISS
from tilelang_core.runtime.launch.plan import Traits


def build(func, out_idx=-1):
    return tilelang.compile(func, out_idx=out_idx, target="cpu")


def twice(kernel, *args):
    first = kernel(*args)
    second = kernel._dispatcher.attempt(args)
    assert second is not MISS
    torch.testing.assert_close(second, first, rtol=0, atol=0, equal_nan=True)
    return second


def refusal(kernel, *args):
    with pytest.raises(TileError) as caught:
        kernel(*args)
    return caught.value


def test_a_written_view_is_not_told_to_become_a_temporary():
    error = refusal(build(kernels.add(8), out_idx=None), torch.ones(8), torch.ones(8), torch.zeros(16)[::2])
    assert "copy the result back" in error.fix


@pytest.mark.parametrize("size", [None, 8])
@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (torch.zeros(8, dtype=torch.float16), ["float32", "float16"]),
        (torch.zeros(9), ["(9,)", "8"]),
        (torch.zeros(8, 1), ["rank 1", "rank 2"]),
        (torch.zeros(16)[::2], ["contiguous", "(2,)", "B.contiguous()"]),
        (torch.zeros(1).expand(8), ["contiguous", "(0,)"]),
        (torch.zeros(8, device="meta"), ["meta"]),
        (torch.zeros(8).to_sparse(), ["sparse"]),
        (None, ["None", "never accesses"]),
        ([0.0] * 8, ["list"]),
        (np.zeros(8), ["float32", "float64"]),
        (np.zeros(8, np.float32)[::-1], ["strides (-4,)"]),
    ],
)
def test_a_bad_tensor_is_named_at_the_callers_line(size, bad, words):
    kernel, good = build(kernels.add(size)), torch.ones(8)
    twice(kernel, good, good)
    error = refusal(kernel, good, bad)
    assert all(word in str(error) for word in ["argument B", *words, "kernel(*args)"]), str(error)
    assert error.filename == __file__


def test_an_error_has_no_traceback_through_the_runtime(monkeypatch):
    monkeypatch.delenv("TILELANG_DEBUG", raising=False)
    with pytest.raises(TileError) as caught:
        build(kernels.add(8))(torch.ones(8), None)
    assert all(str(entry.path) == __file__ for entry in caught.traceback)


def test_the_count_of_arguments_is_checked():
    a = torch.ones(8)
    assert "takes 2 arguments (A, B), but 1 came" in str(refusal(build(kernels.add(8)), a))
    assert "leave out C" in str(refusal(build(kernels.add(8)), a, a, a))


def test_sizes_that_disagree_name_both_tensors():
    assert "n is 5, from A.shape[0]" in str(refusal(build(kernels.add()), torch.ones(5), torch.ones(6)))


@pytest.mark.parametrize("out_idx", [3, -4, [2, -1], "C", 1.0])
def test_a_bad_out_idx_is_refused(out_idx):
    with pytest.raises(TileError, match="out_idx"):
        build(kernels.add(8), out_idx)


def test_offset_empty_and_differentiable_tensors():
    kernel, a, b = build(kernels.add()), torch.randn(1001), torch.randn(1001)
    assert torch.equal(twice(kernel, a[1:], b[:-1]), a[1:] + b[:-1])
    assert twice(kernel, a[:0], torch.empty(0)).shape == (0,)
    assert torch.equal(twice(kernel, torch.nn.Parameter(a), b.clone().requires_grad_()), a + b)


def test_a_written_tensor_may_alias_an_input():
    kernel, a, b = build(kernels.add(), None), torch.randn(700), torch.randn(700)
    expected = a + b + b
    assert twice(kernel, a, b, a) is None
    assert torch.equal(a, expected)


def test_numpy_arrays_are_used_in_place():
    a, b, c = (np.random.default_rng(seed).normal(size=40).astype(ml_dtypes.bfloat16) for seed in range(3))
    kernel = build(kernels.add(40, "bfloat16"), None)
    a.flags.writeable = False
    kernel(a, b, c)
    assert np.array_equal(c, a + b)
    assert "argument C is a read-only array" in str(refusal(kernel, c, b, a))


def test_strides_are_read_and_checked():
    kernel, wide = build(kernels.scale_rows()), torch.randn(6, 300)
    for a in (wide, wide[1::2, 3:203], wide[:1, :7], wide[0].expand(4, 300), wide.T[:, :1], wide[:0]):
        assert torch.equal(twice(kernel, a, 1.5), a * 1.5)
    assert "argument A must have stride 1 along axis 1" in str(refusal(kernel, wide.T, 1.5))


def test_a_size_is_solved_from_a_linear_shape():
    n = T.dynamic("n")

    @T.prim_func
    def odd_ones(A: T.Tensor((2 * n + 1,), "int32"), B: T.Tensor((n,), "int32")):
        with T.Kernel(n, threads=1) as i:
            B[i] = A[2 * i + 1]

    kernel = build(odd_ones)
    for length in (1, 7, 21):
        a = torch.arange(length, dtype=torch.int32)
        assert torch.equal(twice(kernel, a), a[1::2])
    assert "argument A must have shape" in str(refusal(kernel, torch.zeros(8, dtype=torch.int32)))


def test_none_stands_for_an_unused_tensor():
    n, m, pitch = T.dynamic("n"), T.dynamic("m"), T.dynamic("pitch")

    @T.prim_func
    def copy(U: T.StridedTensor((m, n), (pitch, 1), "int32"), A: T.Tensor((n,), "int32"), B: T.Tensor((n,), "int32")):
        with T.Kernel(n, threads=1) as i:
            B[i] = A[i]

    @T.prim_func
    def count(U: T.Tensor((m,), "int32"), B: T.Tensor((4,), "int32")):
        with T.Kernel(m, threads=1) as i:
            B[i] = i

    a = torch.arange(5, dtype=torch.int32)
    assert torch.equal(twice(build(copy), None, a), a)
    assert "argument A" in str(refusal(build(copy), torch.zeros(2, 6, dtype=torch.int32), a))
    assert torch.equal(twice(build(count), a), a[:4])
    assert "needs the size m, but no argument gives it: U came as None" in str(refusal(build(count), None))


@pytest.mark.parametrize(
    ("dtypes", "values"),
    [
        (("int8", "uint64", "bool"), (-128, 2**64 - 1, True)),
        (("uint16", "int64", "float64"), (65535, -(2**63), 0.1)),
        (("float16", "bfloat16", "float32"), (0.1, -3.3, 1e39)),
        (("float8_e4m3fn", "float32", "int32"), (0.3, 7, np.int64(-5))),
    ],
)
def test_scalars_of_every_dtype(dtypes, values):
    outputs = twice(build(kernels.echo(dtypes), [3, 4, 5]), *values)
    for output, value, dtype in zip(outputs, values, dtypes, strict=True):
        exact = torch.tensor(value, dtype=torch.float64).to(output.dtype).item() if "float" in dtype else value
        assert output.item() == exact


@pytest.mark.parametrize(("bad", "words"), [(128, "outside the range of int8"), (1.5, "an integer"), ("1", "str")])
def test_a_bad_scalar_is_named(bad, words):
    kernel = build(kernels.echo(("int8", "uint64", "bool")), [3, 4, 5])
    twice(kernel, 1, 1, True)
    message = str(refusal(kernel, bad, 1, True))
    assert "argument x" in message and words in message


def test_outputs_come_in_the_order_of_out_idx():
    outputs = build(kernels.echo(("int8", "uint64", "bool")), [-1, 3, 4])(5, 6, True)
    assert [output.item() for output in outputs] == [True, 5, 6]


def test_a_pointer_takes_a_tensor_or_an_address():
    @T.prim_func
    def double(address: T.ptr, n: T.int32, B: T.Tensor((8,), "float32")):
        A = T.make_tensor(address, (n,), "float32")
        with T.Kernel(8, threads=1) as i:
            B[i] = A[i] * 2

    kernel, a = build(double), torch.randn(9)
    assert torch.equal(twice(kernel, a[1:], 8), a[1:] * 2)
    assert torch.equal(twice(kernel, a.data_ptr(), 8), a[:8] * 2)


def test_four_bit_tensors_hold_two_elements_to_a_byte():
    n = T.dynamic("n")

    @T.prim_func
    def unpack(A: T.Tensor((2, n), "int4"), B: T.Tensor((2, n), "int32")):
        with T.Kernel(2, n, threads=1) as (row, i):
            B[row, i] = T.cast(A[row, i], "int32")

    packed = torch.randint(-128, 128, (2, 6), dtype=torch.int8)
    expected = torch.stack([(packed << 4) >> 4, packed >> 4], dim=-1).flatten(1).int()
    assert torch.equal(twice(build(unpack), packed), expected)
    assert torch.equal(twice(build(unpack), packed.view(torch.uint8)), expected)


def test_launches_run_in_order_and_share_scratch():
    kernel = build(kernels.two_steps())
    for a in (torch.randn(300), torch.randn(0)):
        assert torch.equal(twice(kernel, a), (a + 1).flip(0))


def test_the_host_runs_branches_loops_and_arithmetic():
    @T.prim_func
    def repeat(count: T.int32, x: T.float32, A: T.Tensor((1,), "float32")):
        root = T.sqrt(x) * 0.5
        for step in T.serial(count):
            if step % 2 == 0:
                with T.Kernel(1, threads=1):
                    A[0] += root * step

    a = torch.zeros(1)
    twice(build(repeat, None), 5, 16.0, a)
    assert a.item() == 2 * 2.0 * (0 + 2 + 4)


def test_host_integers_wrap_as_the_devices_do():
    x = ["var", "int32", "x"]
    hashed = ["FloorDiv", "int32", ["Add", "int32", ["Mul", "int32", x, 1103515245], 12345], 65536]
    for value in (0, 7, -9, 2**31 - 1):
        with np.errstate(over="ignore"):
            expected = (np.int32(value) * np.int32(1103515245) + np.int32(12345)) // 65536
        assert expressions.evaluate(hashed, {"x": value}, exact=False) == expected
        assert expressions.evaluate(["Div", "int32", x, -4], {"x": value}) == math.trunc(value / -4)


@pytest.mark.parametrize("inside", [False, True])
def test_an_assumption_is_checked_at_launch(inside):
    n = T.dynamic("n")

    @T.prim_func
    def even(A: T.Tensor((n,), "int32")):
        if not inside:
            T.assume(n % 4 == 0)
        with T.Kernel(n, threads=1) as i:
            if inside:
                T.assume(n % 4 == 0)
            A[i] = i

    kernel = build(even, None)
    twice(kernel, torch.zeros(8, dtype=torch.int32))
    message = str(refusal(kernel, torch.zeros(6, dtype=torch.int32)))
    assert "n = 6" in message and "T.assume(n % 4 == 0)" in message


def test_a_division_by_zero_on_the_host_has_its_line():
    @T.prim_func
    def share(parts: T.int32, A: T.Tensor((8,), "int32")):
        with T.Kernel(8 // parts, threads=1) as i:
            A[i] = i

    assert "T.Kernel(8 // parts" in str(refusal(build(share), 0))


def test_unusual_arguments_are_told_apart():
    kernel, a = build(kernels.scale_rows(), None), torch.zeros(4, 64)

    def traits(source, result):
        return binding.traits_of(kernel._signature, kernel.bind(source, 1.0, result))

    assert traits(a, a.clone()) == Traits()
    assert traits(a[:2], a[2:]) == Traits()
    assert traits(a[:3], a[1:]) == Traits(aliased=True)
    assert traits(a[:, 1:33], torch.zeros(4, 32)) == Traits(misaligned={"A"})
    assert traits(torch.zeros(4, 6), torch.zeros(4, 6)) == Traits(ragged={"n", "pitch"})
    bound = kernel.bind(a, 1.0, a.clone())
    assert binding.traits_of(kernel._signature, {**bound, "m": 2**31 - 5}).wide
    assert not binding.traits_of(kernel._signature, {**bound, "m": 2**30}).wide


def test_threads_compile_and_launch_at_once():
    def work(number):
        kernel = build(kernels.add(100 + number % 2))
        pairs = [torch.randn(2, 100 + number % 2) for _ in range(50)]
        return all(torch.equal(kernel(a, b), a + b) for a, b in pairs)

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))
