"""Searches, mostly on the cpu target. The configuration with the least `waste` counts as the fastest."""

import concurrent.futures
import functools
import json
import signal
import threading
from pathlib import Path

import pytest
import torch
from tilelang_core.autotuner import AutoTuner, Winner, compile_all, set_autotune_inputs

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import OutOfBounds, TileError
from tilelang_core.runtime.trials import worker
from tilelang_core.runtime.tuning import steps

SLOW = 100
QUICK = {"warmup": 0, "rep": 1}


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))


@T.macro
def burn(X, waste):
    """Gives 0, slowly."""
    x = T.alloc_var("float32", init=X[0])
    for _ in range(waste):
        x = T.abs(x) * 0.5 + 1
    return T.if_then_else(x == 7, 1.0, 0.0)


def doubling(size=128, block=128, waste=0, factor=2, shift=0):
    assert block % 2 == 0, "the block must be even"

    @T.prim_func
    def double(X: T.Tensor((size,)), Y: T.Tensor((size,))):
        with T.Kernel(T.ceildiv(size, block)) as bx:
            tile = T.alloc_shared((block,), "float32")
            T.copy(X[bx * block], tile)
            zero = burn(X, waste)
            for i in T.Parallel(block):
                Y[bx * block + i] = factor * tile[i + bx * shift] + zero

    return double


def tuner(configs, **profile):
    made = AutoTuner.from_kernel(doubling, configs).set_compile_args(out_idx=[-1], target="cpu")
    return made.set_profile_args(**{"ref_prog": lambda x: 2 * x, **QUICK, **profile})


def test_the_fastest_right_configuration_wins(times_by_waste):
    configs = [{"block": 3}, {"waste": SLOW}, {"factor": 3}, {"block": 64, "shift": 1}, {"block": 32, "waste": 1}]
    seen = []
    result = tuner(configs).run(progress=lambda outcome, done, total: seen.append((done, total)))
    assert result.config == result.kernel.config == configs[-1]
    assert result.latency == result.kernel.latency > 0 and result.ref_latency > 0
    assert seen == [(done, 5) for done in range(1, 6)]
    errors = [outcome.error for config in configs for outcome in result.outcomes if outcome.config == config]
    assert "the block must be even" in errors[0].message
    assert errors[1] is None and errors[4] is None
    assert "differs from the reference" in errors[2].message
    assert isinstance(errors[3], OutOfBounds)
    x = torch.randn(128)
    assert torch.equal(result.kernel(x), 2 * x)


def test_the_winner_has_the_least_of_the_measured_times():
    """Load only adds time, and no core does thirty million steps, each after the last, in five milliseconds."""
    result = tuner([{"waste": 30_000_000}, {"waste": 0}]).run()
    assert result.outcomes[0].latency > 5
    best = min(result.outcomes, key=lambda outcome: outcome.latency)
    assert (result.config, result.latency) == (best.config, best.latency)


def test_a_configuration_that_misses_the_edge_never_wins():
    def short(block):
        @T.prim_func
        def double(X: T.Tensor((1000,)), Y: T.Tensor((1000,))):
            with T.Kernel(1000 // block) as bx:
                for i in T.Parallel(block):
                    Y[bx * block + i] = 2 * X[bx * block + i]

        return double

    search = AutoTuner(short, [{"block": 111}, {"block": 10}]).set_compile_args(out_idx=-1, target="cpu")
    outcomes = search.run(ref_prog=lambda x: 2 * x, **QUICK).outcomes
    assert "never written" in outcomes[0].error.message and outcomes[1].error is None


def test_a_configuration_that_hangs_is_dropped():
    result = tuner([{"waste": 2**31 - 1}, {"waste": 0}]).run(timeout=1)
    assert isinstance(result.outcomes[0].error, worker.Hang)
    assert result.config == {"waste": 0}


def test_when_nothing_works_the_reasons_are_given():
    with pytest.raises(TileError, match=r"(?s)none of the 2 .*must be even.*differs from the reference"):
        tuner([{"block": 3}, {"factor": 3}]).run()
    with pytest.raises(TileError, match="list of one or more dicts"):
        tuner({"block": 64}).run()
    with pytest.raises(TileError, match="no option refprog"):
        tuner([{}], refprog=None)


def test_the_winner_is_remembered_for_its_kernel_shape_and_reference(times_by_waste):
    configs = [{"waste": SLOW}, {"waste": 0}]
    first, again = tuner(configs).run(), tuner(configs).run()
    assert first.outcomes and not again.outcomes
    assert (again.config, again.latency, again.ref_latency) == (first.config, first.latency, first.ref_latency)
    other_shape = AutoTuner(lambda waste: doubling(50, waste=waste), configs).set_compile_args(out_idx=-1, target="cpu")
    assert other_shape.run(**QUICK).outcomes
    with pytest.raises(TileError, match="differs from the reference"):
        tuner(configs, ref_prog=lambda x: 3 * x).run()
    tuner(configs, ref_prog=functools.partial(torch.mul, other=2)).run()
    with pytest.raises(TileError, match="differs from the reference"):
        tuner(configs, ref_prog=functools.partial(torch.mul, other=3)).run()


def test_the_stored_format_is_still_read():
    stored = json.loads(Path(__file__).with_name("winner_format_1.json").read_text())
    config = {"block": 64, "pass_configs": {tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True}}
    winner = Winner(2, config, "5b1f", 0.25)
    assert Winner.from_json(stored) == winner
    assert winner.to_json() == stored
    assert [Winner.from_json(data) for data in ({**stored, "format": 2}, {"format": 1}, None)] == [None] * 3


def test_an_interrupt_leaves_what_is_known(times_by_waste):
    def interrupt(outcome, done, total):
        if done == 2:
            raise KeyboardInterrupt

    search = tuner([{"waste": SLOW}, {"block": 32}, {"block": 64}])
    with pytest.raises(KeyboardInterrupt):
        search.run(progress=interrupt)
    assert len(search.outcomes) == 2 and search.best.config == {"block": 32}
    assert len(search.run().outcomes) == 3


def test_a_configuration_that_cannot_fit_never_reaches_the_device_compiler(monkeypatch):
    from tilelang_core.targets.cuda import BACKEND

    built, build = [], BACKEND.build
    monkeypatch.setattr(BACKEND, "build", lambda text, *rest: built.append(text) or build(text, *rest))
    builders = [lambda block=block: tilelang.compile(doubling(2**17, block), target="sm_80") for block in (2**16, 128)]
    too_large, fitting = compile_all(builders)
    assert "shared memory" in too_large.message
    assert built == [fitting.get_kernel_source()]


def test_a_decorated_factory(times_by_waste):
    searches = []

    def configs(size, label):
        searches.append(size)
        return [{"waste": SLOW}, {"waste": 0, "pass_configs": {"tl.enable_fast_math": True}}]

    @tilelang.autotune(configs=configs, do_not_specialize=["label"], **QUICK)
    @tilelang.jit(out_idx=-1, target="cpu")
    def factory(size, label, waste=7):
        return doubling(size, waste=waste)

    assert factory(10, "a", waste=5).latency is None
    searches.clear()
    kernel = factory(10, "a")
    assert kernel.config["waste"] == 0 and kernel.latency > 0 and kernel.pass_configs == {"tl.enable_fast_math": True}
    assert factory(10, "a") is kernel and factory(10, "b").config == kernel.config
    assert factory(20, "a")(torch.ones(20)).tolist() == [2] * 20
    assert searches == [10, 20]


def gathering(**options):
    @tilelang.autotune(configs=[{"waste": SLOW}, {"waste": 0}], **QUICK, **options)
    @tilelang.jit(target="cpu")
    def gather(X, Where, Total, waste):
        n = T.dynamic("n")
        X: T.Tensor((16,))
        Where: T.Tensor((n,), "int32")
        Total: T.Tensor((n,))
        with T.Kernel(1):
            tile = T.alloc_shared((16,), "float32")
            T.copy(X, tile)
            zero = burn(X, waste)
            for i in T.Parallel(n):
                Total[i] += tile[Where[i]] + zero

    return gather


def test_a_decorated_kernel_is_tuned_on_copies_of_its_arguments(times_by_waste):
    def reference(x, where, total):
        total += x[where]

    outcomes = []
    gather = gathering(ref_prog=reference, progress=lambda outcome, *_: outcomes.append(outcome))
    x, where, total = torch.randn(16), torch.randperm(16, dtype=torch.int32), torch.ones(16)
    gather(x, where, total)
    assert torch.equal(total, 1 + x[where])
    gather(x, where[:5], total[:5])
    assert [outcome.error for outcome in outcomes] == [None, None]
    assert gather.compile(x, where, total).config == {"waste": 0}


def test_inputs_can_be_supplied(times_by_waste):
    inputs = [torch.randn(16), torch.arange(9, dtype=torch.int32), torch.zeros(9)]
    with pytest.raises(TileError, match="set_autotune_inputs"):
        gathering().compile()
    with set_autotune_inputs(*inputs):
        assert gathering().compile().config == {"waste": 0}
    checked = []
    options = {"ref_prog": lambda x, where, total: x[where], "manual_check_prog": lambda *pair: checked.append(pair)}

    def supply(params):
        assert [param.dtype.as_torch() for param in params] == [tensor.dtype for tensor in inputs]
        return inputs

    gathering(supply_prog=supply, **options).compile()
    assert [torch.equal(ours[0], theirs[0]) for ours, theirs in checked] == [True, True]
    assert not inputs[2].any()


def check_search_on(executor):
    result = tuner([{"waste": SLOW}, {"factor": 3}, {"block": 64, "shift": 1}, {"block": 32}]).run(executor=executor)
    assert result.config == {"block": 32}
    errors = {str(outcome.config): outcome.error for outcome in result.outcomes if outcome.error}
    assert "differs from the reference" in errors.pop("{'factor': 3}").message
    assert [type(error) for error in errors.values()] == [OutOfBounds], errors


def test_an_executor(times_by_waste):
    with concurrent.futures.ThreadPoolExecutor(2) as executor:
        check_search_on(executor)


@pytest.mark.parametrize("stalls_at", ["card_name", "measure_elsewhere"])
def test_a_search_on_a_stalled_executor_can_be_interrupted(stalls_at):
    over, gave_up = threading.Event(), threading.Event()

    def stall():
        over.wait(0.3)
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)  # The system may pick any thread.
        if not over.wait(120):
            gave_up.set()

    class Stalling(concurrent.futures.ThreadPoolExecutor):
        def submit(self, function, *args):
            return super().submit(stall) if function.__name__ == stalls_at else super().submit(function, *args)

    with Stalling(1) as executor:
        with pytest.raises(KeyboardInterrupt):
            tuner([{"block": 32}]).run(executor=executor)
        over.set()
    assert not gave_up.is_set()


def test_a_dask_cluster(monkeypatch, times_by_waste):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(steps.worker, "Trial", None)  # Nothing may run here.
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        check_search_on(client.get_executor(pure=False))


@pytest.mark.gpu
def test_a_gemm_is_tuned_on_the_gpu():
    tiles = [(16, 16, 2), (128, 64, 3), (128, 512, 4)]

    @tilelang.autotune(
        configs=[dict(zip(("block", "depth", "stages"), tile, strict=True)) for tile in tiles],
        ref_prog=torch.matmul, rtol=0.02, atol=0.5, max_mismatched_ratio=0, warmup=5, rep=20,
    )  # fmt: skip
    @tilelang.jit(out_idx=-1)
    def gemm(n, block=None, depth=None, stages=None):
        @T.prim_func
        def main(A: T.Tensor((n, n), "float16"), B: T.Tensor((n, n), "float16"), C: T.Tensor((n, n), "float16")):
            with T.Kernel(n // block, n // block) as (bx, by):
                a, b = T.alloc_shared((block, depth), "float16"), T.alloc_shared((depth, block), "float16")
                c = T.alloc_fragment((block, block), "float32")
                T.clear(c)
                for k in T.Pipelined(n // depth, num_stages=stages):
                    T.copy(A[by * block, k * depth], a)
                    T.copy(B[k * depth, bx * block], b)
                    T.gemm(a, b, c)
                T.copy(c, C[by * block, bx * block])

        return main

    kernel = gemm(2048)
    assert kernel.config["block"] == 128 and kernel.ref_latency > 0
    a, b = torch.randint(-2, 3, (2, 2048, 2048), device="cuda").half()
    assert torch.equal(kernel(a, b), (a.float() @ b.float()).half())
