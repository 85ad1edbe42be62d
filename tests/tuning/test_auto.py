"""Values left to `auto`, rankings with no GPU, and the templates of `carver`."""

import math
import os

import pytest
import torch
from tilelang_core.autotuner import AutoTuner, SearchLoop, tile_space
from tilelang_core.carver import CUDA, template

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import TileError, kernels
from tilelang_core.runtime.compiling.variants import Variant
from tilelang_core.runtime.tuning import guide, workshop
from tilelang_core.runtime.tuning.workshop import Forecast
from workbench import inspect
from workbench.errors import UsageError


@pytest.fixture(autouse=True)
def two_cores(monkeypatch, tmp_path):
    monkeypatch.setenv("TILELANG_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def space_of(function, names, is_checked=True, **given):
    defaults = {name: each.default for name, each in function.signature.parameters.items()}
    with tilelang.default_target("sm_90a"):
        return tile_space(lambda chosen: function.compile(**given, **chosen), names.split(), defaults, is_checked)


@tilelang.jit(out_idx=-1)
def doubled(size, width=None, warps=None, rounds_up=True, mode="auto"):
    if width == 16:  # Not `assert`, whose rewriting would make the function capture the changing state of pytest.
        raise ValueError("any width but this one")

    @T.prim_func
    def doubled(X: T.Tensor((size,)), Y: T.Tensor((size,))):
        with T.Kernel(T.ceildiv(size, width) if rounds_up else size // width, threads=32 * warps) as bx:
            for i in T.Parallel(width):
                Y[bx * width + i] = 2 * X[bx * width + i]

    return doubled


def test_the_space_comes_from_what_each_parameter_changes():
    space = space_of(kernels.gemm, "block_M block_N block_K stages threads", M=48, N=4096, K=128)
    assert space.values == {
        "block_M": [16, 32, 64],
        "block_N": [16, 32, 64, 96, 128, 192, 256],
        "block_K": [32, 64, 128],
        "stages": [1, 2, 3, 4, 6, 8],
        "threads": [128, 256, 384, 512],
    }
    staged = [2 * (each["block_M"] + each["block_N"]) * each["block_K"] * each["stages"] for each in space.configs]
    assert 200 * 1024 < max(staged) <= 227 * 1024
    assert space_of(doubled, "warps rounds_up", size=64, width=32).values == {
        "warps": [1, 2, 4, 8, 16, 32],
        "rounds_up": [False, True],
    }


def test_no_value_leaves_out_a_part_of_the_problem():
    assert space_of(doubled, "width", size=192, warps=1).values["width"][-3:] == [64, 128, 256]
    assert space_of(doubled, "width", size=192, warps=1, rounds_up=False).values["width"][-1] == 64
    sides = space_of(kernels.gemm, "block_N", is_checked=False, M=256, N=1024, K=256).values["block_N"]
    assert sides == [16, 32, 64, 128, 256]


@pytest.mark.parametrize(("name", "message"), [("size", "shape of a tensor"), ("mode", "whole numbers and switches")])
def test_what_auto_cannot_choose(name, message):
    with pytest.raises(TileError, match=message):
        AutoTuner(lambda size=64, mode="a": doubled.get_tir(size, 32, 1), {name: "auto"}).rank()


def test_the_guide_finds_the_best_although_the_estimate_is_skewed():
    points = {at: divmod(at, 12) for at in range(144)}

    def time(at):
        return math.exp(0.03 * ((points[at][0] - 8) ** 2 + (points[at][1] - 3) ** 2))

    def estimate(positions, is_built):
        asked.update(positions)
        return {at: Forecast(time(at) * 1.06 ** points[at][0], 0, 0, 0, 1, str(at)) for at in positions}

    asked, times = set(), {}
    chooser = guide.Guide(points, estimate)
    chooser.survey()
    for at in chooser.to_time(times):
        times[at] = time(at)
    assert len(asked) == 64 and len(times) == 12 and min(times.values()) == 1


@pytest.mark.parametrize(("spilling", "order"), [(1 - 1e-12, [1, 0]), (0.99, [1, 0]), (0.9, [0, 1])])
def test_a_tie_goes_to_the_tile_that_does_not_spill(spilling, order):
    forecasts = [Forecast(spilling, 128, 0, 372, 1, "spills"), Forecast(1, 80, 0, 0, 6, "fits")]
    chooser = guide.Guide({0: [0], 1: [1]}, lambda positions, _: {at: forecasts[at] for at in positions})
    chooser.survey()
    assert chooser.ranked(2) == order


def test_autotune_times_a_dozen_and_drops_what_the_function_refuses(monkeypatch):
    record = SearchLoop._record

    def by_width(search, position, attempt):
        latency = attempt.latency and 1 + abs(math.log2(search.configs[position]["width"]) - 7) / 4
        record(search, position, type(attempt)(attempt.error, latency))

    monkeypatch.setattr(SearchLoop, "_record", by_width)
    outcomes = []
    tuned = tilelang.autotune(
        configs={"width": "auto", "warps": [1, 2]}, ref_prog=lambda x: 2 * x, warmup=0, rep=1,
        progress=lambda outcome, *_: outcomes.append(outcome),
    )(doubled.with_options(target="cpu"))  # fmt: skip
    kernel = tuned(5000)
    assert kernel.config["width"] in (64, 128, 256) and kernel(torch.ones(5000)).eq(2).all()
    times = [each.latency for each in outcomes if each.latency]
    assert len(times) == 12 and kernel.latency == min(times)
    assert tuned(5000) is kernel


def test_with_no_gpu_the_cell_ranks_by_the_estimate():
    options = {"size": 512, "mode": "auto", "target": "sm_120", "ref": lambda x: 2 * x, "tune": True}
    for width in ("auto", [128, 512]):
        result = inspect(doubled, width=width, warps=4, **options)
        notices = result.report["notices"]
        times = [float(line.split()[0]) for line in notices[2:-1]]
        assert result.passed and notices[1].split() == ["estimate", "registers", "spills", "shared", "blocks/SM"]
        assert len(times) > 1 and times == sorted(times)
        assert f"width={result.kernel.config['width']} " in notices[-1] and "not measured" in notices[-1]


def test_nothing_is_recommended_when_every_tile_that_was_checked_is_wrong():
    options = {"size": 512, "target": "sm_120", "ref": lambda x: 3 * x, "tune": True, "raises": False}
    result = inspect(doubled, width="auto", warps=1, **options)
    notices = result.report["notices"]
    assert not result.passed and "tried 3" in notices[0] and "fastest: none" in notices[-1]
    assert not any("by the estimate" in line for line in notices)


def test_a_search_of_thousands_is_asked_about():
    with pytest.raises(UsageError, match=r"2,400 combinations.*--yes"):
        inspect(doubled, size=64, width=range(1, 601), warps=range(1, 5), tune=True)


def test_the_passes_of_a_search_run_in_other_processes(monkeypatch):
    lowered, run_passes = [], Variant._run_passes
    monkeypatch.setattr(Variant, "_run_passes", lambda *given: lowered.append(1) or run_passes(*given))
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    programs = [kernels.cumsum.get_tir(8, 1 << 17, block_N=width) for width in (64, 1 << 16)]
    builders = [lambda program=program: tilelang.compile(program, target="sm_80") for program in programs]
    shop = workshop.Workshop()
    fitting, too_large = tilelang.autotuner.compile_all(builders, shop)
    shop.close()
    assert not lowered and "shared memory" in too_large.message and too_large.lineno
    here = builders[0]()
    assert (fitting.kernel_source, fitting.source_origins) == (here.kernel_source, here.source_origins)


@pytest.fixture
def few_estimates(monkeypatch):
    survey = guide.Guide.survey
    monkeypatch.setattr(guide.Guide, "survey", lambda self, most: survey(self, 1))
    monkeypatch.setattr(guide, "_ESTIMATED_TOGETHER", 3)


def test_a_hint_for_a_matmul_divides_among_its_warps(few_estimates):
    matmul = template.MatmulTemplate(M=256, N=256, K=256, accum_dtype=T.float32).with_arch(CUDA("sm_80"))
    first, second = matmul.recommend_hints(topk=2)
    assert 0 < first.seconds <= second.seconds and first.use_tc and first.rstep[0] % 16 == 0
    assert math.prod(side // part for side, part in zip(first.block, first.warp, strict=True)) in (4, 8, 12, 16)


def test_a_hint_for_a_reduction_has_its_axes(few_estimates):
    reduction = template.GeneralReductionTemplate("SSR", [8, 64, 1024]).with_arch(CUDA("sm_80"))
    (hint,) = reduction.recommend_hints(topk=1)
    assert [len(each) for each in (hint.block, hint.thread, hint.rstep, hint.reduce_thread)] == [2, 2, 1, 1]
    with pytest.raises(TileError, match="positive K"):
        template.MatmulTemplate(M=1, N=1)
    with pytest.raises(TileError, match="not one of carver's architectures"):
        reduction.with_arch("sm_80").recommend_hints()


def test_each_template_computes_what_it_names():
    def run(made, *inputs):
        return tilelang.compile(made.equivalent_function(), out_idx=-1, target="cpu")(*inputs).float()

    a, b = torch.randn(48, 40).half(), torch.randn(48, 24).half()
    q, k, v = torch.randn(2, 24, 16).half(), torch.randn(2, 70, 16).half(), torch.randn(2, 70, 16).half()
    scores = (q.float() @ k.float().mT / 4).masked_fill(~torch.ones(24, 70).tril(46).bool(), -math.inf)
    pairs = [
        (run(template.MatmulTemplate(40, 24, 48, True, False, accum_dtype="float32"), a, b), a.float().T @ b.float()),
        (run(template.GEMVTemplate(48, 40), a, a[0].clone()), a.float() @ a[0].float()),
        (run(template.ElementwiseTemplate([48, 40]), a.flatten()), a.flatten().float() + 1),
        (run(template.FlashAttentionTemplate(1, 2, 16, 24, 70, True), q, k, v), scores.softmax(-1) @ v.float()),
    ]
    for actual, expected in pairs:
        torch.testing.assert_close(actual, expected, rtol=2e-3, atol=2e-3)
