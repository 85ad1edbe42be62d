"""Tolerances, the picture of the errors, and computing part of a reference."""

import math

import pytest
import torch
import torch.nn.functional as F

from tilelang_core.runtime.checking import partial
from tilelang_core.runtime.checking.calling import CheckedIndices
from tilelang_core.runtime.checking.compare import Part, compare, take
from tilelang_core.runtime.checking.lineage import Cause, Fact
from tilelang_core.runtime.checking.tolerance import Limits, tolerance_for
from tilelang_core.runtime.launch import tensors

IN_BFLOAT16 = frozenset({Fact(Cause.COMPUTED, "bfloat16", 1)})


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def check(actual, expected, part=None, lineage=frozenset(), **limits):
    return compare("Y", actual, expected, tolerance_for(actual.dtype, expected.dtype, lineage, Limits(**limits)), part)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn])
def test_rounding_passes_and_one_wrong_element_does_not(dtype):
    exact = torch.randn(300, 200, dtype=torch.float64)
    assert check(exact.to(dtype), exact).passed
    wrong = exact.clone()
    wrong[123, 45] += 1
    result = check(wrong.to(dtype), exact)
    assert (result.wrong, result.compared, result.worst["index"]) == (1, 60000, [123, 45])


def test_small_values_are_not_excused():
    expected = torch.randn(8, 8192).softmax(-1).bfloat16()
    assert check(expected * 1.25, expected).wrong > 0.95 * expected.numel()


@pytest.mark.parametrize("value", [-100, -1e4, -65504, -1e30])
@pytest.mark.parametrize("is_added", [False, True])
@pytest.mark.parametrize("pattern", ["random", "causal", "band"])
def test_a_mask_does_not_widen_the_tolerance(value, is_added, pattern):
    scores, (rows, columns) = torch.randn(600, 600), torch.meshgrid(*[torch.arange(600)] * 2, indexing="ij")
    masked = {"random": torch.rand(600, 600) < 0.7, "causal": columns > rows, "band": (columns - rows).abs() > 1}[
        pattern
    ]
    expected = torch.where(masked, value + scores * is_added, scores)
    assert check(expected + 0.002 * ~masked, expected).wrong == (~masked).sum()
    assert check(expected + 1e-6 * torch.randn(600, 600), expected).passed


@pytest.mark.parametrize("shape", [(64, 64), (200, 3), (4000,), (5,)])
def test_an_outlier_does_not_widen_the_tolerance(shape):
    expected = torch.randn(shape)
    expected.view(-1)[2] = 1e8
    assert check(expected + 0.002, expected).wrong == expected.numel() - 1


@pytest.mark.parametrize("width", [4, 64])
def test_large_rows_and_columns_do_not_excuse_small_ones(width):
    expected = torch.randn(64, width) * torch.where(torch.arange(width) == 1, 1, 1e4)
    assert check(expected + 0.01 * (torch.arange(width) == 1), expected).wrong == 64
    expected = torch.randn(64, 64) * torch.where(torch.arange(64) == 1, 1, 1e6)[:, None]
    assert check(expected + 0.01, expected).wrong == 64


def truncated(values, dtype):
    dropped = round(math.log2(torch.finfo(dtype).eps)) + 23
    return (values.view(torch.int32) & -(1 << dropped)).view(torch.float32).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_a_steady_bias_is_wrong(dtype):
    exact = torch.randn(64, 128) * 20
    for expected in (exact, exact.to(dtype)):
        assert check((exact * (1 + 1e-6 * torch.randn_like(exact))).to(dtype), expected).passed
        assert not check(truncated(exact, dtype), expected).passed
        assert not check((exact * 1.03).to(dtype), expected).passed
    assert "too small" in check(truncated(exact, dtype), exact.to(dtype)).bias


def test_a_bias_shows_through_a_wide_tolerance_and_a_mask():
    exact = (torch.rand(32, 64) + 1).masked_fill(torch.rand(32, 64) < 0.7, -1e4)
    result = check(torch.where(exact > 0, exact * 1.03, exact).bfloat16(), exact.bfloat16(), lineage=IN_BFLOAT16)
    assert result.wrong == 0 and not result.passed and "% too large" in result.bias


def test_a_given_share_of_mismatches_never_covers_nan_or_poison():
    for expected in (torch.ones(1000), torch.ones(1000, dtype=torch.int32)):
        actual = expected.clone()
        actual[7] = 5
        assert check(actual, expected, rtol=0, atol=0, excused=0.01).passed
        tensors.poison(actual[7:8])
        assert not check(actual, expected, rtol=0, atol=0, excused=0.01).passed


def test_nan_and_infinity_must_agree():
    expected = torch.tensor([math.nan, math.inf, -math.inf, 1.0])
    assert check(expected.clone(), expected).passed
    result = check(expected.roll(1), expected)
    assert (result.wrong, result.max_error) == (4, math.inf)


def test_integers_are_exact_and_overrides_apply():
    large = torch.tensor([2**60, 5])
    assert check(large + torch.tensor([1, 0]), large).wrong == 1
    assert check(torch.ones(4) + 0.1, torch.ones(4), atol=0.2).passed
    assert check(torch.ones(4) + 1e-7, torch.ones(4), rtol=0, atol=0).wrong == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e5m2, torch.int32, torch.bool])
@pytest.mark.parametrize("value", [0, 1])
def test_poison_never_passes(dtype, value):
    expected = torch.full((5, 3), value).to(dtype)
    output = expected.clone()
    tensors.poison(output)
    assert check(output, expected).wrong == 15


def test_the_picture_shows_where():
    expected = torch.randn(2, 64, 256)
    actual = expected.clone()
    actual[1, :, 128:] += 1
    actual[0, 0, 0] = math.nan
    assert check(actual, expected).picture == ["n" + "0" * 63] + ["0" * 64] * 31 + ["0" * 32 + "9" * 32] * 32


def test_a_part_compares_only_what_was_written():
    expected, written = torch.randn(4, 4), torch.zeros(4, 4, dtype=torch.bool)
    written[0, :2] = written[3, 3] = True
    part = Part.of(written)
    actual = expected.masked_fill(~written, math.nan)
    assert check(actual, take(expected, part.indices), part).picture == ["00..", "....", "....", "...0"]
    actual[3, 3] += 1
    assert check(actual, take(expected, part.indices), part).worst["index"] == [3, 3]


def test_copies_keep_strides_alignment_and_aliasing():
    base = torch.randn(10, 20)
    bound = {"a": base[1:, 3::2], "b": base[1:, 3::2], "c": base, "n": 3}
    copies = tensors.copied(bound, ["a"])
    assert copies["a"] is copies["b"] and copies["c"] is base and copies["n"] == 3
    assert torch.equal(copies["a"], bound["a"]) and copies["a"].stride() == (20, 2)
    assert (copies["a"].data_ptr() - bound["a"].data_ptr()) % 16 == 0 and copies["a"].data_ptr() != bound[
        "a"
    ].data_ptr()


def masked_attention(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k)
    scores /= 3
    scores.masked_fill_(torch.ones(6, 6, device=q.device).tril() == 0, -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


WEIGHTS = torch.randn(8, 8)
REFERENCES = {
    "attention": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
    "masked attention": masked_attention,
    "norm": lambda q, k, v: q * torch.rsqrt(k.pow(2).mean(-1, keepdim=True) + 1e-6) + v.amax((0, 2))[:, None],
    "closure": lambda q, k, v: F.linear(q, WEIGHTS, WEIGHTS[0]).relu(),
    "reshapes": lambda q, k, v: (q.reshape(12, 16, 3).transpose(0, 1).reshape(3, 6, 4, 8) + k).cumsum(1),
    "no rule": lambda q, k, v: q.flip(1).sort(-1).values + torch.cat([k[:1], v[1:]]),
}


@pytest.mark.parametrize("name", REFERENCES)
def test_a_part_of_a_reference_is_the_references_own_value(name):
    inputs = [torch.randn(3, 6, 4, 8) for _ in range(3)]
    whole, deferred = REFERENCES[name](*inputs), partial.defer(REFERENCES[name], inputs)
    for _ in range(10):
        indices = [torch.randperm(size)[: torch.randint(1, size + 1, ())].sort().values for size in whole.shape]
        torch.testing.assert_close(deferred.part(indices), take(whole, indices))


def test_a_part_of_a_huge_product_costs_little():
    a, b = torch.ones(1, 64).expand(10**6, 64), torch.ones(64, 1).expand(64, 10**6)
    corner = partial.defer(lambda a, b: (a @ b).relu(), [a, b]).part([torch.tensor([0, 999_999])] * 2)
    assert corner.tolist() == [[64, 64], [64, 64]]


def test_a_change_through_another_view_is_refused():
    def reference(x):
        y = x + 1
        y[0].zero_()
        return y

    with pytest.raises(partial.CannotSample):
        partial.defer(reference, [torch.ones(2, 2)])


def test_a_large_column_has_its_own_scale_and_lends_it_to_no_other():
    sizes = torch.where(torch.arange(128) == 5, 100, 1)
    expected = torch.randn(256, 128) * sizes
    assert check(expected + 3e-6 * sizes * torch.randn(256, 128), expected).passed
    assert check(expected + 3e-4, expected).wrong >= 256 * 127
    assert check(expected + 3e-2 * (sizes > 1), expected).wrong == 256


def test_a_byte_that_equals_the_poison_by_chance_is_not_called_unwritten():
    expected = torch.arange(4096).to(torch.int8)
    result = check(expected + 1, expected)
    assert (result.wrong, result.unwritten) == (4096, 0)


INDEXING = [
    lambda x, i: x[i],
    lambda x, i: x.T[:, i],
    lambda x, i: x.T[None][..., i],
    lambda x, i: x.index_select(0, i),
    lambda x, i: torch.gather(x, dim=0, index=i[:, None]),
    lambda x, i: x.clone().index_add_(0, i, x[:2]),
    lambda x, i: F.embedding(i, x),
    lambda x, i: F.cross_entropy(x.T[:2], i),
]


@pytest.mark.parametrize("reference", INDEXING)
def test_an_index_is_checked_before_the_device_sees_it(reference):
    x, fits = torch.randn(5, 3), torch.tensor([0, 4])
    with CheckedIndices():
        guarded = reference(x, fits)
        with pytest.raises(IndexError, match="index 5 is out of bounds for an axis of size 5"):
            reference(x, torch.tensor([0, 5]))
    assert torch.equal(guarded, reference(x, fits))
