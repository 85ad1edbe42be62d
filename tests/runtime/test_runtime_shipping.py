"""Copies, pickles and exported files of compiled kernels."""

import copy
import io
import json
import math
import os
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import runtime_kernels as kernels
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError
from tilelang_core.runtime.compiling import options
from tilelang_core.runtime.launch import devices

COPIERS = [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))]


@tilelang.jit(out_idx=-1, target="cpu")
def mapped(function, dtype=T.float32):
    n = T.dynamic("n")

    @T.prim_func
    def mapped(A: T.Tensor((n,), dtype), B: T.Tensor((n,), dtype)):
        with T.Kernel(T.ceildiv(n, 64), threads=64) as block:
            for i in T.Parallel(64):
                B[block * 64 + i] = function(A[block * 64 + i])

    return mapped


class Layer(torch.nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel, self.factory = kernel, mapped

    def forward(self, x):
        return self.kernel(x)


def build(func, out_idx=None, target="sm_90a"):
    return tilelang.compile(func, out_idx=out_idx, target=target)


def halves(*shape):
    return torch.zeros(shape, dtype=torch.float16)


def exported(kernel, folder, **settings):
    kernel.export(folder / "kernel.zip", **settings)
    return tilelang.load(folder / "kernel.zip")


def elsewhere(code, *arguments):
    paths = [str(Path(__file__).parent), str(Path(tilelang.__file__).parent.parent)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths), "TILELANG_DISABLE_CACHE": "1"}
    done = subprocess.run([sys.executable, "-c", code, *arguments], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("copier", COPIERS)
def test_a_module_with_a_kernel_is_copied(copier):
    layer, x = Layer(mapped(lambda x: x * 0.1)), torch.randn(100)
    layer(x)
    twin = copier(layer)
    assert torch.equal(twin(x), x * 0.1) and twin.factory is mapped
    assert twin.kernel.config["dtype"] is T.float32 and twin.kernel.key == layer.kernel.key


@tilelang.autotune(configs=[{"size": 8}])
@tilelang.jit
def tuned(size):
    return kernels.add(size)


@pytest.mark.parametrize("copier", COPIERS)
def test_a_tuned_function_is_copied_as_any_function_is(copier):
    assert copier([tuned])[0] is tuned


def test_a_pickle_keeps_every_bit_of_a_constant():
    values = [-0.0, 5e-324, 0.1 + 0.2, -3.0, 2.0**63, -math.inf, math.nan]

    @T.prim_func
    def constants(A: T.Tensor((len(values),), "float64")):
        with T.Kernel(1, threads=1):
            for position, value in enumerate(values):
                A[position] = T.float64(value)

    kernel = pickle.loads(pickle.dumps(build(constants, 0, "cpu")))
    assert repr(kernel().tolist()) == repr(values) == repr(kernel.simulate().tolist())


def test_a_deep_copy_has_its_own_config():
    kernel = mapped(abs)
    copy.deepcopy(kernel).config.clear()
    assert kernel.config["function"] is abs


@pytest.mark.parametrize("copier", COPIERS)
def test_a_copy_keeps_its_variant_and_compiles_new_ones(copier):
    kernel, a, b = build(kernels.add(1024), -1), torch.randn(1025), torch.randn(1025)
    skewed = kernel.variant(kernel.bind(a[1:], b[:-1]))
    assert copier(skewed).kernel_source == skewed.kernel_source != kernel.kernel_source
    assert torch.equal(copier(kernel).simulate(a[:-1], b[1:]), a[:-1] + b[1:])


def test_pickles_and_exports_keep_the_kernels_own_callback(tmp_path):
    plain = pickle.dumps(build(kernels.add(8)))
    tilelang.register_cuda_postproc_callback(subtract)
    kernel = build(kernels.add(8))
    expected = kernel.retarget("sm_80").binary
    assert pickle.loads(plain).kernel_source != kernel.kernel_source
    options.clear_postproc_callbacks()
    assert pickle.loads(pickle.dumps(kernel)).kernel_source == kernel.kernel_source
    assert exported(kernel, tmp_path, targets="sm_80", fallback=False).program.binary == expected
    assert kernel.retarget("sm_80").binary != expected


def subtract(source, target):
    return source.replace("] + ", "] - ")


def test_another_process_unpickles_a_kernel(tmp_path):
    gemm = build(kernels.matmul(), -1)
    torch.save([build(kernels.two_steps(), -1, "cpu"), gemm, gemm.kernel_source], tmp_path / "saved")
    code = """if True:
        import sys, torch
        reverse, gemm, source = torch.load(sys.argv[1], weights_only=False)
        assert reverse(torch.arange(3.0)).tolist() == [3, 2, 1] and gemm.kernel_source == source"""
    elsewhere(code, tmp_path / "saved")


WITHOUT_THE_COMPILER = """
import sys
sys.modules.update(tvm=None, tvm_ffi=None, ml_dtypes=None, psutil=None)
import torch, standin, tilelang_core as tilelang
driver = standin.install(setattr)
operator = tilelang.custom_op("shipped::matmul", tilelang.load(sys.argv[1]))
for k in (64, 64, 65):
    c = operator(torch.zeros(300, k, dtype=torch.float16), torch.zeros(k, 128, dtype=torch.float16))
assert c.shape == (300, 128) and len(driver.launches) == 3 and len(driver.modules) == 2 and driver.maps
parts = {name.split(".")[1] for name in sys.modules if name.startswith("tilelang_core.")}
assert not parts & {"ir", "language", "layout", "families", "simulator"}, parts
"""


def test_a_loaded_kernel_is_an_operator_without_the_compiler(driver, tmp_path):
    exported(build(kernels.matmul(), -1), tmp_path, examples=[(halves(8, 65), halves(65, 128))], fallback=False)
    elsewhere(WITHOUT_THE_COMPILER, tmp_path / "kernel.zip")


def test_a_loaded_kernel_computes_and_has_gradients(tmp_path):
    square, x = exported(mapped(lambda x: x * x), tmp_path), torch.randn(70, requires_grad=True)
    for copier in COPIERS:
        assert torch.equal(copier(Layer(square))(x.detach()), x * x)
    operator = tilelang.custom_op("shipped::square", square, backward=lambda A, dB: 2 * A * dB)
    operator(x).sum().backward()
    assert torch.equal(x.grad, 2 * x) and operator(x.to("meta")).shape == (70,)


def test_a_call_gets_its_own_variant_or_a_fallback_or_an_error(driver, empty_cache, tmp_path):
    kernel, a, b, c = build(kernels.add(1024)), *(torch.zeros(1028) for _ in range(3))
    usual, seen, example = (a[4:], b[4:], c[4:]), (a[1:1025], b[4:], c[4:]), (a[4:], b[1:1025], c[4:])
    overlapping = a[4:], b[4:], a[:1024]
    kernel(*seen)
    few = exported(kernel, tmp_path, examples=[example], fallback=False)
    whole = exported(kernel, tmp_path)
    for arguments in (usual, seen, example):
        few(*arguments), few(*arguments)
        assert [*driver.modules.values()][-1] == kernel.program(kernel.bind(*arguments)).binary
    with pytest.raises(TileError, match=r"(?s)a written tensor overlaps another.*few\(\*overlapping\).*examples="):
        few(*overlapping)
    whole(*overlapping)
    assert [*driver.modules.values()][-1] == whole.programs[-1].binary and whole.programs[-1].traits.aliased


def test_the_fallbacks_compute_what_the_usual_variant_does():
    kernel, a, b = build(kernels.matmul(), -1), halves(9, 72).random_(4), halves(72, 128).random_(4)
    _, *fallbacks = kernel._shipped(None, (), True)
    assert [program.traits.wide for program in fallbacks] == [False, True]
    for program in fallbacks:
        bound = kernel.bind(a, b)
        kernel._simulate(kernel._variant_for(program.traits).compilation.trace[-1], bound)
        assert torch.equal(bound["C"], a.float() @ b.float())


def test_the_gpu_gets_code_that_it_can_run(driver, tmp_path, monkeypatch):
    kernel, a = build(kernels.add(8), -1), torch.zeros(8)
    loaded = exported(kernel, tmp_path, targets="sm_80, sm_86, sm_90a", fallback=False)
    assert loaded.targets == ["sm_80", "sm_86", "sm_90a"]
    for device, arch in {"sm_80": "sm_80", "sm_89": "sm_86", "sm_90a": "sm_90a"}.items():
        monkeypatch.setattr(devices.device_for("cuda"), "arch", device)
        copy.copy(loaded)(a, a)
        assert [*driver.modules.values()][-1] == kernel.retarget(arch).binary
    monkeypatch.setattr(devices.device_for("cuda"), "arch", "sm_100")
    with pytest.raises(TileError, match="built for sm_80, sm_86, sm_90a, but the GPU is sm_100"):
        loaded(a, a)


@pytest.mark.parametrize("targets", ["sm_80 sm_90a", "cpu sm_80", "sm_80 cpu", "cuda hip"])
def test_no_target_of_several_in_one_name_is_dropped(tmp_path, targets):
    with pytest.raises(TileError, match="names several targets"):
        exported(build(kernels.add(8), -1), tmp_path, targets=targets)


def test_mistaken_arguments_are_named(tmp_path):
    kernel = tilelang.compile(kernels.add(8), target="sm_80")
    for export in kernel.export, kernel.export_c:
        with pytest.raises(TileError, match="is a folder"):
            export(f"{tmp_path}/build/", fallback=False)
    assert not list(tmp_path.iterdir())
    kernel.export(tmp_path / "add.zip", fallback=False)
    with open(tmp_path / "add.zip") as file, pytest.raises(TileError, match="open as text"):
        tilelang.load(file)
    with pytest.raises(TileError, match="takes programs"):
        tilelang.Executable(kernel)


def test_one_file_serves_the_cpu_beside_a_gpu(tmp_path):
    loaded, a = exported(build(kernels.add(8), -1), tmp_path, targets=["sm_80", "cpu"], fallback=False), torch.randn(8)
    assert torch.equal(loaded(a, a), a + a) and torch.equal(loaded(a, -a), a - a)


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "deep" / "rows.zip"
    build(kernels.scale_rows(), -1, "cpu").export(path, fallback=False)
    return path.read_bytes()


def edited(data, edit):
    result = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(result, "w") as new:
        index = json.loads(old.read("kernel.json"))
        edit(index, index["programs"][0])
        for name in old.namelist():
            new.writestr(name, json.dumps(index) if name == "kernel.json" else old.read(name))
    return result.seek(0) or result


def test_a_damaged_file_is_refused_or_unharmed(sample):
    whole = tilelang.load(io.BytesIO(sample)).programs
    places = [*range(60), *range(60, len(sample), 37), *range(len(sample) - 150, len(sample))]
    for data in [sample[:at] + bytes([sample[at] ^ 0x41]) + sample[at + 1 :] for at in places]:
        try:
            assert tilelang.load(io.BytesIO(data)).programs == whole
        except TileError as error:
            assert "damaged" in error.message
    for data in (b"", sample[:-1], sample[100:], pickle.dumps(whole)):
        with pytest.raises(TileError, match="damaged, or is not an exported kernel"):
            tilelang.load(io.BytesIO(data))


@pytest.mark.parametrize(
    "edit, message",
    [
        (lambda index, program: index.update(format=2), "has format 2, and this version reads format 1"),
        (lambda index, program: index.update(programs=[]), "damaged"),
        (lambda index, program: program.update(sha256="0"), "checksum"),
        (lambda index, program: program["plan"]["statements"].append(["novelty", 0]), "damaged"),
        (lambda index, program: program["signature"]["multiples"].update(n="print(1)"), "stands where"),
        (lambda index, program: program.update(processor="another"), "built for another processor"),
    ],
)
def test_a_file_that_cannot_be_right_is_refused(sample, edit, message):
    with pytest.raises(TileError, match=message):
        tilelang.load(edited(sample, edit))(torch.zeros(2, 4), 2.0)


def test_a_jit_function_says_how_to_get_a_kernel_to_export(tmp_path):
    for export in mapped.export, mapped.export_c:
        with pytest.raises(TileError, match=r"mapped\.compile\(\.\.\.\)"):
            export(tmp_path / "mapped")


def test_a_failed_export_keeps_the_old_file(tmp_path):
    kernel, path = build(kernels.add(8), -1, "cpu"), tmp_path / "old"
    path.write_text("old")
    for where, settings, message in [
        (path, {"targets": ["cpu", "sm_5"]}, "sm_5 is not"),
        (path, {"targets": []}, "no targets"),
        (path, {"examples": (torch.zeros(8), torch.zeros(8))}, r"examples=\[\(a, b\)\]"),
        (path / "inside", {}, "cannot be written"),
        (tmp_path, {}, "is a folder"),
    ]:
        with pytest.raises(TileError, match=message):
            kernel.export(where, **settings)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"
    with pytest.raises(TileError, match="cannot be read: No such file"):
        tilelang.load(tmp_path / "absent")


@pytest.mark.gpu("sm_80")
def test_loaded_and_unpickled_kernels_multiply_on_the_gpu(tmp_path):
    kernel = tilelang.compile(kernels.matmul(), -1)
    for run in (exported(kernel, tmp_path), pickle.loads(pickle.dumps(kernel))):
        for k, skew in ((320, 0), (65, 0), (64, 1)):
            a, b = halves(200 * k + skew).random_(4).cuda()[skew:].view(200, k), halves(k, 128).random_(4).cuda()
            assert torch.equal(run(a, b).cpu(), a.cpu().float() @ b.cpu().float())
