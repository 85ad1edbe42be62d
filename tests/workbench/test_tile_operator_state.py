"""What an operator does beside its result: to its arguments, to memory that it keeps, and to autograd."""

import runpy

import pytest
import torch

import workbench
from tilelang_core.errors import TileError
from tilelang_core.runtime.checking.compare import torch_assert_close

pytestmark = pytest.mark.usefixtures("times")
SOURCE = """\
import tilelang_core as tilelang
import tilelang_core.language as T

@tilelang.jit
def scale(X, Y, factor: T.float32, covered=1, given="float32"):
    N = T.const("N")
    X: T.Tensor((N,), given)
    Y: T.Tensor((N,), "float32")
    with T.Kernel(N // 64 // covered, threads=64) as bx:
        for i in T.Parallel(64):
            Y[bx * 64 + i] = factor * T.cast(X[bx * 64 + i], "float32")
"""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(scope="module")
def scale(tmp_path_factory):
    (path := tmp_path_factory.mktemp("kernels") / "scaling.py").write_text(SOURCE)
    return runpy.run_path(str(path))["scale"]


@pytest.fixture(scope="module")
def doubled(scale):
    def doubled(x, **options):
        scale(x, y := torch.empty(x.shape, device=x.device), 2.0, **options)
        return y

    return doubled


def noise(n=128):
    return torch.randn(n, generator=torch.Generator().manual_seed(n))


def inspect(*args, **options):
    return workbench.inspect(*args, target=DEVICE, **options)


def verdicts(result):
    return {check["output"]: check["passed"] for check in result.report["kernels"][-1]["checks"]}


@pytest.mark.parametrize(("factor", "passed"), [(3.0, True), (4.0, False), (None, False)])
def test_an_argument_that_the_reference_updates_is_compared(scale, doubled, factor, passed):
    def step(x, cache):
        if factor:
            scale(x, cache, factor)
        return doubled(x)

    def right(x, cache):
        cache.copy_(3 * x)
        return 2 * x

    result = inspect(step, noise(), torch.zeros(128), ref=right, raises=False)
    assert verdicts(result) == {"result": True, "cache": passed}


def test_an_input_that_is_overwritten_is_wrong_unless_the_reference_says_so(doubled):
    def spoiling(x):
        return doubled(x.mul_(2))

    with pytest.raises(workbench.WrongResult, match="spoiling changes x in place"):
        inspect(spoiling, noise(), ref=lambda x: 4 * x)
    assert verdicts(inspect(spoiling, noise(), ref=lambda x: (4 * x, 2 * x))) == {"result": True, "x": True}
    assert verdicts(inspect(spoiling, noise(), ref=lambda x: (4 * x, None))) == {"result": True}


def test_a_workspace_among_the_arguments_is_not_compared_nor_trusted(scale, doubled):
    def twice(x, space, covered):
        scale(x, space, 2.0, covered=covered)
        return doubled(space)

    assert inspect(twice, noise(), torch.zeros(128), covered=1, ref=lambda x, space: 4 * x).passed
    for right in (lambda x, space: 4 * x, lambda x: 4 * x):
        assert inspect(twice, noise(), 2 * noise(), covered=2, ref=right, raises=False).passed is False


def test_a_result_that_is_missing_is_an_error(doubled):
    with pytest.raises(TileError, match=r"gives no tensor for result\[1\]"):
        inspect(lambda x: (doubled(x), None), noise(), ref=lambda x: (2 * x, 3 * x))


def test_a_kept_workspace_cannot_pass_on_what_an_earlier_call_left(scale, doubled):
    space = torch.zeros(128, device=DEVICE)

    def twice(x, covered):
        if covered:
            scale(x, space, 2.0, covered=covered)
        return doubled(space)

    for covered in (2, 0):
        assert inspect(twice, noise(), covered=1, ref=lambda x: 4 * x).passed
        space.copy_(2 * noise())
        with pytest.raises(workbench.WrongResult, match="On other inputs"):
            inspect(twice, noise(), covered=covered, ref=lambda x: 4 * x)


def test_an_operator_that_is_right_only_once(doubled):
    kept = {}

    def summed(x):
        return kept.setdefault("total", torch.zeros_like(x)).add_(doubled(x))

    def remembered(x):
        return kept["y"] if "y" in kept else kept.setdefault("y", doubled(x))

    for operator, when in ((summed, "On a second call"), (remembered, "On other inputs")):
        with pytest.raises(workbench.WrongResult, match=when):
            inspect(operator, noise(), ref=lambda x: 2 * x)


def test_a_result_that_autograd_loses_is_named(doubled):
    def both(x):
        return 3 * x, doubled(x.detach())

    with pytest.raises(TileError, match=r"cannot follow both from its arguments to result\[1\]"):
        inspect(both, noise(), ref=lambda x: (3 * x, 2 * x), grad=True)
    assert inspect(both, noise(), ref=lambda x: (3 * x, 2 * x.detach()), grad=True).passed


def test_a_rounding_is_seen_where_autograd_is_off(doubled):
    @torch.inference_mode()
    def narrowed(x):
        return doubled(x.half(), given="float16")

    with pytest.raises(workbench.WrongResult, match="rounds to float16"):
        inspect(narrowed, noise(), ref=lambda x: 2 * x)


def test_tuning_fails_at_a_size_where_nothing_is_right(doubled):
    def operator(x, unused):
        return doubled(x, covered=2 if len(x) == 128 else 1)

    result = inspect(operator, inputs=noise, ref=lambda x: 2 * x, n=[128, 256], unused=[0, 1], tune=True, raises=False)
    assert result.passed is False


def test_a_sweep_fails_even_if_the_failure_does_not_recur(doubled):
    calls = []

    def operator(x):
        calls.append(len(x))
        return doubled(x) + (len(calls) == 1)

    result = inspect(operator, inputs=noise, ref=lambda x: 2 * x, n=[128, 256], sweep=True, raises=False)
    assert result.passed is False and [row["passed"] for row in result.table] == [False, True]


def test_a_sweep_says_where_no_kernel_ran(doubled):
    result = inspect(lambda x: doubled(x) if len(x) > 128 else 2 * x, inputs=noise, n=[128, 256], sweep=True)
    assert "launched no kernel of this compiler's at n=128" in str(result)


def test_a_reference_may_make_its_result_in_an_argument(doubled):
    assert inspect(lambda x: doubled(x), noise(), ref=lambda x: x.mul_(2)).passed


def test_both_parts_of_a_complex_result_are_compared(doubled):
    def operator(x):
        return torch.complex(doubled(x), x).conj()

    assert inspect(operator, noise(), ref=lambda x: torch.complex(2 * x, -x)).passed
    for wrong in (lambda x: torch.complex(2 * x, x), lambda x: torch.complex(2.01 * x, -x)):
        with pytest.raises(workbench.WrongResult):
            inspect(operator, noise(), ref=wrong)
    with pytest.raises(AssertionError):
        torch_assert_close(torch.tensor([1j]), torch.tensor([-1j]))
