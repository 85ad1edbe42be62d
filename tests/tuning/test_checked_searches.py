"""A search, like a cell, accepts only what is right: by a reference, by the other configurations, and at each size."""

import gc
import weakref

import pytest
import torch
from tilelang_core.autotuner import set_autotune_inputs

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError

QUICK = {"warmup": 0, "rep": 1}
SLOW = {"block": 1, "waste": 100}
FACTOR = {"now": 2}
pytestmark = pytest.mark.usefixtures("times_by_waste")


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))


def scaling(size, block=1, waste=0, factor=2.0):
    """Its grid is rounded down."""

    @T.prim_func
    def scale(X: T.Tensor((size,)), Y: T.Tensor((size,))):
        with T.Kernel(size // block) as bx:
            slow = T.alloc_var("float32", init=X[0])
            for _ in range(waste):
                slow = T.abs(slow) * 0.5 + 1
            for i in T.Parallel(block):
                Y[bx * block + i] = X[bx * block + i] * T.if_then_else(slow == 7, 0.0, factor)

    return scale


def search(configs, size=200, **options):
    tuner = tilelang.AutoTuner(lambda **config: scaling(size, **config), configs)
    return tuner.set_compile_args(out_idx=-1, target="cpu").run(**QUICK, **options)


def test_small_values_are_held_to_their_own_scale_unless_a_tolerance_is_given():
    options = {"ref_prog": lambda x: x * 1e-3}
    with pytest.raises(TileError, match="differs from the reference"):
        search([{"factor": 0.0}], **options)
    assert search([{"factor": 0.0}], atol=0.01, **options).config == {"factor": 0.0}
    with pytest.raises(TileError, match="never written"):
        search([{"block": 199}], atol=1e9, max_mismatched_ratio=0.5, **options)


def test_assert_allclose_makes_the_same_check():
    def profiler(**config):
        return tilelang.compile(scaling(200, **config), target="cpu").get_profiler()

    profiler().assert_allclose(lambda x, y: 2 * x)
    profiler(factor=2.002).assert_allclose(lambda x, y: 2 * x, rtol=0.01)
    with pytest.raises(AssertionError, match="differs from the reference"):
        profiler(factor=2.002).assert_allclose(lambda x, y: 2 * x)
    with pytest.raises(AssertionError, match="never written"):
        profiler(block=199).assert_allclose(lambda x: 2 * x, [torch.ones(200), torch.full((200,), 2.0)], rtol=0.01)


def test_with_no_reference_the_configurations_are_compared():
    with pytest.warns(RuntimeWarning, match="results differ"):
        assert search([{"block": 64}, {"block": 32}, SLOW]).config == SLOW
    with pytest.warns(RuntimeWarning, match="results differ"):
        assert "factor" not in search([{"factor": 3.0}, SLOW, {**SLOW, "block": 2}]).config
    with pytest.raises(TileError, match="different results"):
        search([{"factor": 3.0}, SLOW])
    assert search([{"factor": 3.0}, SLOW], skip_check=True).config == {"factor": 3.0}


def test_a_remembered_winner_does_not_outlive_its_reference(monkeypatch):
    def winner():
        return search([{"factor": 3.0}, {"factor": 2.0}], ref_prog=lambda x: x * FACTOR["now"]).config["factor"]

    assert winner() == 2
    monkeypatch.setitem(FACTOR, "now", 3)
    assert winner() == 3


@pytest.mark.filterwarnings("ignore:autotune left out")
@pytest.mark.parametrize("reference", [lambda x: 2 * x, None])
def test_a_winner_is_checked_at_each_new_size(reference):
    @tilelang.autotune(configs=[{"block": 64, "waste": 0}, SLOW], ref_prog=reference, **QUICK)
    @tilelang.jit(out_idx=-1, target="cpu")
    def factory(block, waste):
        return scaling(T.dynamic("n"), block, waste)

    with set_autotune_inputs(torch.ones(128)):
        kernel = factory()
    assert kernel.config["block"] == 64
    for size in (256, 200, 64, 200):
        assert kernel(torch.ones(size)).tolist() == [2] * size


def test_an_eager_function_checks_a_size_once_and_keeps_no_tensors():
    sizes = []

    @tilelang.autotune(configs=[{"block": 64}], ref_prog=lambda x: sizes.append(len(x)) or x.mul_(2), **QUICK)
    @tilelang.jit(target="cpu")
    def double(X, block):
        n = T.dynamic("n")
        X: T.Tensor((n,))
        with T.Kernel(n // block) as bx:
            for i in T.Parallel(block):
                X[bx * block + i] *= 2

    double(first := torch.ones(128))
    first, sizes[:] = weakref.ref(first), []
    for size in (128, 64, 64):
        double(torch.ones(size))
    gc.collect()
    assert sizes == [64] and first() is None
    with pytest.raises(TileError, match="differs from the reference in 1 of 12801"):
        double(torch.ones(12801))


def test_a_value_that_is_not_specialized_keeps_the_winner_only_if_it_is_right():
    options = {"ref_prog": lambda x: 2 * x, "do_not_specialize": ["size"], **QUICK}

    @tilelang.autotune(configs=[{"block": 64, "waste": 0}, SLOW], **options)
    @tilelang.jit(out_idx=-1, target="cpu")
    def factory(size, block, waste):
        return scaling(size, block, waste)

    assert [factory(size).config["block"] for size in (128, 192, 200)] == [64, 64, 1]


def test_a_scalar_that_sets_the_length_of_a_loop_is_a_size():
    @tilelang.autotune(configs=[{"block": 64}], ref_prog=lambda x, n: x[:n].sum()[None], **QUICK)
    @tilelang.jit(target="cpu")
    def total(X, n: T.int32, block):
        X: T.Tensor((256,))
        Y = T.empty((1,))
        with T.Kernel(1):
            steps, running = n // block, T.alloc_var("float32", init=0)
            for k in T.serial(steps * block):
                running += X[k]
            Y[0] = running
        return Y

    assert total(torch.ones(256), 128).item() == 128
    with pytest.raises(TileError, match="192.*200"):
        total(torch.ones(256), 200)


def test_an_output_that_is_right_already_does_not_pass_a_configuration():
    @tilelang.autotune(configs=[{"block": 64}], ref_prog=lambda x: 2 * x, **QUICK)
    @tilelang.jit(target="cpu")
    def double(X, Y, block):
        X: T.Tensor((200,))
        Y: T.Tensor((200,))
        with T.Kernel(200 // block) as bx:
            for i in T.Parallel(block):
                Y[bx * block + i] = X[bx * block + i]
                Y[bx * block + i] *= 2

    x = torch.randn(200)
    with pytest.raises(TileError, match="8 of 200"):
        double(x, 2 * x)
