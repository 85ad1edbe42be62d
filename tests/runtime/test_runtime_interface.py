"""The public interface: targets, jit, simulation, observers, timing, and the alias."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import runtime_kernels as kernels
import torch
from tilelang_core.profiler import do_bench

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError
from tilelang_core.runtime.compiling.targets import resolve
from tilelang_core.runtime.launch import devices


@pytest.fixture
def machine(monkeypatch):
    """Pretend that a GPU of some kind, or none, is attached."""

    def attach(kind, arch=None):
        monkeypatch.delenv("TILELANG_TARGET", raising=False)
        monkeypatch.setattr(devices, "gpu_kind", lambda: kind)
        monkeypatch.setattr(devices, "gpu_arch", lambda index=None: arch)

    return attach


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("auto", "cpu"),
        ("llvm", "cpu"),
        ("cuda", "sm_90a"),
        ("hip", "gfx942"),
        ("cutedsl", "cutedsl sm_90a"),
        ("sm_80", "sm_80"),
        ("sm_100a", "sm_100a"),
        ("sm_120a", "sm_120a"),
        ("sm_100f", "sm_100"),
        ("gfx942:sramecc+:xnack-", "gfx942"),
        ("cuda -arch=sm_89", "sm_89"),
        ("hip -mcpu=gfx950", "gfx950"),
        ({"kind": "cuda", "arch": "sm_86"}, "sm_86"),
        ({"kind": "hip", "mcpu": "gfx90a"}, "gfx90a"),
        ({"kind": "cutedsl", "arch": "sm_80"}, "cutedsl sm_80"),
        ('{"kind": "cuda", "arch": "sm_80"}', "sm_80"),
    ],
)
def test_targets_resolve_with_no_gpu(machine, name, expected):
    machine(None)
    assert str(resolve(name)) == expected


def test_targets_follow_the_gpu_the_environment_and_the_scope(machine, monkeypatch):
    for kind, arch, expected in (("hip", "gfx90a", "gfx90a"), ("cuda", "sm_110", "sm_103"), ("cuda", "sm_89", "sm_89")):
        machine(kind, arch)
        assert resolve("auto").arch == resolve(kind).arch == expected
    monkeypatch.setenv("TILELANG_TARGET", "gfx942")
    assert (resolve().arch, resolve("sm_80").arch) == ("gfx942", "sm_80")
    with tilelang.default_target("sm_86"):
        assert (resolve().arch, resolve("sm_80").arch) == ("sm_86", "sm_80")
    assert resolve(tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_80"})).arch == "sm_80"


@pytest.mark.parametrize("name", ["metal", "sm_70", "", 5, {"arch": 1}, {"kind": "hip", "arch": "sm_80"}, "{oops"])
def test_an_unknown_target_lists_the_known_ones(name):
    with pytest.raises(TileError, match="(?s)fix: use .*cpu"):
        tilelang.compile(kernels.add(8), target=name)


def test_a_gpu_kernel_compiles_with_no_gpu_and_says_how_to_run_it(machine, capsys):
    machine(None)
    kernel, a = tilelang.compile(kernels.add(), out_idx=-1, target="sm_90a"), torch.randn(700)
    assert "__global__" in kernel.get_kernel_source() and kernel.binary[:4] == b"\x7fELF" and not kernel.runnable
    assert len(kernel.source_origins) == len(kernel.kernel_source.splitlines())
    kernel.show_ptx()
    kernel.show_source("host")
    shown = capsys.readouterr().out
    assert ".target sm_90a" in shown and "def host" in shown
    with pytest.raises(TileError, match="kernel.simulate"):
        kernel(a, a)
    assert torch.equal(kernel.simulate(a, a), a + a)


def test_flags_reach_the_device_compiler():
    level = {tilelang.PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL: 10}
    assert tilelang.compile(kernels.add(8), target="sm_80", pass_configs=level, compile_flags=["-O3"]).binary
    with pytest.raises(TileError, match="no-such-flag"):
        assert tilelang.compile(kernels.add(8), target="sm_80", compile_flags="--no-such-flag").binary


def test_an_option_without_effect_leaves_a_remark():
    keys = tilelang.PassConfigKey
    configs = {keys.TL_DISABLE_VECTORIZE_256: True, "tl.enable_fastmath": True, keys.TL_DISABLE_WGMMA: True}
    remarks = tilelang.compile(kernels.add(8), target="cpu", pass_configs=configs).remarks
    assert [remark.message for remark in remarks if "option" in remark.message] == [
        "The option tl.disable_vectorize_256 has no effect in this compiler.",
        "The option tl.enable_fastmath has no effect in this compiler. Did you mean tl.enable_fast_math?",
    ]


@tilelang.jit(target="cpu")
def scaled(A, bias, by: T.float32 = 2.0, shift=0):
    n = T.const("n")
    A: T.Tensor((n,), "float32")
    bias: T.Tensor((n,), "float32")
    B = T.empty((n,), "float32")
    with T.Kernel(n, threads=1) as i:
        B[i] = A[i] * by + shift if bias is None else A[i] * by + bias[i]
    return B


def test_an_eager_call_always_finds_its_own_kernel():
    a, b = torch.randint(9, (5,)).float(), torch.randint(9, (6,)).float()
    scaled.compile(a, None)(a, a, 2.0)  # The kernel that ignores its bias has now seen one.
    for _ in range(3):
        assert torch.equal(scaled(a, None), a * 2)
        assert torch.equal(scaled(a, a), a * 3)
        assert torch.equal(scaled(b, None), b * 2)
        assert torch.equal(scaled(a, None, 3.0, 1), a * 3 + 1)
        assert torch.equal(scaled(a, None, 4.0, 2), a * 4 + 2)
        assert torch.equal(scaled(shift=2, bias=None, A=a), a * 2 + 2)
    with pytest.raises(TileError, match="argument bias must have shape"):
        scaled(a, b)


def test_a_repeated_eager_call_is_not_analysed_again(monkeypatch):
    a = torch.ones(5)
    scaled(a, a, shift=1)
    monkeypatch.setattr(scaled._source, "split", None)
    assert torch.equal(scaled(a, a, shift=1), a * 3)


def test_a_jit_function_compiles_without_tensors(monkeypatch):
    kernel = scaled.compile(n=5)
    assert kernel.config == {"shift": 0}
    assert [(p.name, p.dtype, p.shape) for p in kernel.params][2:] == [("by", "float32", []), ("B", "float32", [5])]
    anywhere = scaled.with_options(target=None)
    for target in ("sm_80", "gfx942"):
        monkeypatch.setenv("TILELANG_TARGET", target)
        assert anywhere.compile(n=5).target.arch == target
    assert "__global__" in tilelang.lower(scaled.get_tir(n=5), target="cuda").kernel_source


def test_simulation_takes_the_variant_and_stops_after_any_pass():
    kernel, a = tilelang.compile(kernels.add(600), out_idx=-1, target="sm_80"), torch.randn(601)[1:]
    for after in (None, "trace", kernel.trace[len(kernel.trace) // 2].name):
        assert torch.equal(kernel.simulate(a, a, after=after), a + a)
    assert kernel.first_change(a, a) is None
    with pytest.raises(TileError, match="(?s)no pass 'nope'.*trace"):
        kernel.simulate(a, a, after="nope")


def test_simulation_shows_what_was_not_written():
    kernel, a = tilelang.compile(kernels.add(1024), out_idx=-1, target="cpu"), torch.randn(1024)
    c = kernel.simulate(a, a, blocks=[1])
    assert c[:512].isnan().all() and torch.equal(c[512:], 2 * a[512:])
    assert kernel.last_simulation.sampled


@pytest.mark.parametrize("from_disk", [False, True])
def test_the_cpu_simulates_a_kernel_that_depends_on_its_threads(from_disk):
    @T.prim_func
    def swap(A: T.Tensor((32,), "float32"), B: T.Tensor((32,), "float32")):
        with T.Kernel(1, threads=32):
            lane = T.get_thread_binding()
            B[lane] = T.shfl_xor(A[lane], 1)

    if from_disk:
        tilelang.compile(swap, out_idx=-1, target="cpu")
        tilelang.runtime.compiling.cache.KERNELS.clear()
    kernel, a = tilelang.compile(swap, out_idx=-1, target="cpu"), torch.randn(32)
    assert torch.equal(kernel(a), a.view(16, 2).flip(1).flatten())
    assert kernel.is_simulated and any("simulator" in remark.message for remark in kernel.remarks)


def test_an_observer_sees_kernels_and_makes_their_calls():
    class Observer:
        def __init__(self):
            self.events = []

        def compiled(self, kernel):
            self.events.append(("compiled", kernel.name))

        def call(self, kernel, args):
            self.events.append(("call", len(args)))
            return -kernel(*args)

    a, observer = torch.ones(5), Observer()
    scaled(a, a)
    with tilelang.observe(observer):
        assert torch.equal(scaled(a, a), -3 * a)
        kernel = tilelang.compile(kernels.add(5), out_idx=-1, target="cpu")
        do_bench(lambda: kernel(a, a), _n_warmup=1, _n_repeat=3, device="cpu")
    assert torch.equal(kernel(a, a), 2 * a)
    assert observer.events == [("compiled", "scaled"), ("call", 3), ("compiled", "add"), ("call", 2)]


def test_do_bench_gives_milliseconds():
    times = do_bench(lambda: time.sleep(0.002), _n_warmup=1, _n_repeat=7, return_mode="all", device="cpu")
    assert len(times) == 7 and 2 <= min(times) < 200
    low, high = do_bench(lambda: time.sleep(0.001), 1, 10, quantiles=[0.1, 0.9], device="cpu")
    assert 1 <= low <= high
    with pytest.raises(TileError, match="event, cupti, cudagraph"):
        do_bench(time.time, backend="sundial")


def test_the_profiler_checks_and_times():
    profiler = tilelang.compile(kernels.add(1000), out_idx=-1, target="cpu").get_profiler()
    profiler.assert_allclose(torch.add, atol=0, rtol=0, max_mismatched_ratio=0)
    profiler.assert_consistent(2)
    with pytest.raises(AssertionError, match=r"1 of 1000 elements.*\[7\]"):
        profiler.assert_allclose(lambda a, b: a + b + (torch.arange(1000) == 7), max_mismatched_ratio=0)
    dynamic = tilelang.compile(kernels.scale_rows(), out_idx=-1, target="cpu").get_profiler()
    assert dynamic.do_bench(warmup=1, rep=2, dynamic_symbolic_constraints={"m": 3, "n": 8, "pitch": 12}) > 0
    with pytest.raises(TileError, match="dynamic_symbolic_constraints"):
        dynamic.do_bench()


def test_generated_inputs_have_their_distributions():
    kernel, kinds = tilelang.compile(kernels.add(4000), out_idx=-1, target="cpu"), tilelang.TensorSupplyType
    drawn = {kind: kernel.get_profiler(kind)._get_inputs()[0] for kind in kinds}
    assert drawn[kinds.Zero].eq(0).all() and drawn[kinds.One].eq(1).all()
    assert drawn[kinds.Integer].unique().tolist() == [-2, -1, 0, 1, 2]
    assert 0.9 < drawn[kinds.Auto].abs().max() <= 1
    assert abs(drawn[kinds.Normal].mean()) < 0.1 and 0.9 < drawn[kinds.Normal].std() < 1.1


def test_host_helpers(machine):
    machine(None)
    assert [tilelang.cdiv(*pair) for pair in ((7, 2), (8, 2), (0, 3), (7, -3))] == [4, 4, 0, -2]
    assert [tilelang.math.next_power_of_2(x) for x in (0, 1, 2, 3, 1025)] == [1, 1, 2, 4, 2048]
    assert tilelang.carver.arch.driver.get_num_sms() == 132

    @tilelang.testing.requires_cuda
    def skipped(): ...

    assert skipped.pytestmark[0].args == (True,)
    assert tilelang.testing.requires_package("torch").args == (False,)
    assert all(getattr(tilelang, name) is not None for name in tilelang.__all__)


SCRIPT = """
import sys, torch, neighbour
import tilelang, tilelang.language as T, tilelang.testing, tilelang_core.language
from tilelang import tvm, DataType
from tilelang.autotuner import AutoTuner, autotune
from tilelang.carver.arch import CUDA, driver
from tilelang.contrib import nvcc
from tilelang.engine.callback import register_cuda_postproc_callback
from tilelang.engine.param import KernelParam
from tilelang.env import env
from tilelang.jit import JITImpl, JITKernel
from tilelang.layout import make_swizzled_layout
from tilelang.profiler import do_bench
from tilelang.transform import PassConfigKey
from tilelang.utils.tensor import TensorSupplyType, get_tensor_supply, torch_assert_close

import tilelang.cuda.language as dialect
from tilelang.dtypes import float16
from tilelang.engine.lower import lower
from tilelang.jit.kernel import JITKernel
assert (dialect, float16, lower, JITKernel) == (T, T.float16, tilelang.engine.lower, tilelang.JITKernel)
assert T is tilelang_core.language and T.__name__ == "tilelang_core.language" and __name__ == "__main__"

@tilelang.jit(target="cpu")
def double(A: T.Tensor((3,), T.int32)):
    with T.Kernel(3, threads=1) as i:
        A[i] *= 2

a = torch.arange(3, dtype=torch.int32)
double(a)
print(a.tolist(), sys.argv[1:])
double(a.float())
"""


def command(*arguments, **options):
    environment = {**os.environ, "PYTHONPATH": str(Path(tilelang.__file__).parent.parent), "TILELANG_DEBUG": ""}
    words = [sys.executable, "-m", "tilelang_core", *arguments]
    return subprocess.run(words, env=environment, capture_output=True, text=True, **options)


def test_a_script_for_upstream_runs_under_the_alias(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    (tmp_path / "neighbour.py").write_text("")
    done = command(str(tmp_path / "script.py"), "--size", "3")
    assert (done.stdout, done.returncode) == ("[0, 2, 4] ['--size', '3']\n", 1), done.stderr
    assert "argument A must have dtype int32" in done.stderr and done.stderr.count('File "') == 1


def test_a_module_runs_under_the_alias(tmp_path):
    (tmp_path / "tool.py").write_text("import sys, tilelang.math\nsys.exit(tilelang.cdiv(int(sys.argv[1]), 2))")
    assert command("-m", "tool", "13", cwd=tmp_path).returncode == 7
    assert "usage" in command("missing.py").stderr
    assert "No module named 'tilelang.nothing'" in command("-c", "import tilelang.nothing").stderr
