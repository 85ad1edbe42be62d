"""Machines that are not at hand, as torch and the driver would describe them."""

import dataclasses
import importlib
import sys
import tomllib
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from packaging.requirements import Requirement

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core import doctor
from tilelang_core.__main__ import main
from tilelang_core.families import gpus
from tilelang_core.kernels import CATALOGUE, _trial
from tilelang_core.runtime.compiling import targets
from tilelang_core.runtime.launch import devices
from tilelang_core.targets.cuda import toolchain as cuda_toolchain
from tilelang_core.targets.hip import toolchain


def doubling(rows=1):
    @T.prim_func
    def double(X: T.Tensor((rows, 256), "float32"), Y: T.Tensor((rows, 256), "float32")):
        with T.Kernel(1):
            tile = T.alloc_shared((rows, 256), "float32")
            T.copy(X, tile)
            for i, j in T.Parallel(rows, 256):
                Y[i, j] = 2 * tile[rows - 1 - i, j]

    return double


@pytest.fixture
def attach(monkeypatch):
    def attached(*archs):
        def properties(index):
            major, minor = divmod(int(archs[index][3:]) if archs[index][0] == "s" else 0, 10)
            return SimpleNamespace(name="Card", major=major, minor=minor, gcnArchName=archs[index], total_memory=2**33)

        answers = {"is_available": True, "device_count": len(archs), "current_device": 0}
        for name, answer in answers.items():
            monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
        monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
        monkeypatch.setattr(torch.version, "hip", "6.3" if archs[0].startswith("gfx") else None)
        targets._tell_of_unsupported.cache_clear()

    return attached


@pytest.mark.parametrize("arch", ["sm_61", "sm_70", "gfx1100"])
def test_an_unsupported_gpu_falls_back_with_one_notice(arch, attach, caplog):
    attach(arch)
    kernel, x = tilelang.compile(doubling(), out_idx=1), torch.randn(1, 256)
    assert kernel.target.kind == "cpu" and torch.equal(kernel(x), 2 * x)
    assert not tilelang.compile(doubling(), target="cuda").runnable
    assert tilelang.compile(doubling(2)).target.kind == "cpu"
    assert [record.getMessage().count(f"({arch}) is not a GPU") for record in caplog.records] == [1]
    assert doctor._gpu().state == doctor.ABSENT and arch in doctor._gpu().text


def test_the_runtime_and_the_table_agree_on_the_cards():
    assert all(map(devices.is_supported, gpus.GPUS))


def test_auto_skips_an_unsupported_gpu(attach):
    attach("sm_61", "sm_86")
    assert targets.resolve("auto").arch == "sm_86"


def test_auto_follows_the_tensors_and_a_named_target_does_not(attach):
    attach("sm_90", "sm_86")
    on = [[SimpleNamespace(is_cuda=True, device=torch.device("cuda", index))] for index in range(2)]
    kernel, named = tilelang.compile(doubling(), out_idx=1), tilelang.compile(doubling(), out_idx=1, target="sm_90a")
    assert kernel._suited_to(on[0]) is kernel and named._suited_to(on[1]) is named
    assert (kernel._suited_to(on[1]).target.arch, kernel._suited_to(on[1]).out_idx) == ("sm_86", [1])


def test_a_kernel_that_outgrows_the_attached_card_is_not_runnable(attach):
    attach("sm_86")
    small, large = (tilelang.compile(doubling(rows), target="sm_80") for rows in (64, 128))
    assert small.runnable and not large.runnable
    with pytest.raises(tilelang.TileError, match=r"131,072 bytes of shared memory, and this GPU \(sm_86\) has 101,376"):
        large._arch_for(SimpleNamespace(arch="sm_86"))


def test_jetson_builds_its_own_binaries():
    assert devices.runs_source("sm_87", "sm_80") and not devices.runs_binary("sm_87", "sm_80")


@pytest.mark.parametrize(
    ("version", "bindings", "state", "advice"),
    [
        (12040, "13.0.3", doctor.BROKEN, "cuda-bindings<13"),
        (12040, "12.9.4", doctor.OK, ""),
        (13000, "12.9.4", doctor.OK, ""),
        (11080, "12.9.4", doctor.BROKEN, "update the NVIDIA driver"),
    ],
)
def test_the_doctor_asks_the_driver(version, bindings, state, advice, monkeypatch):
    monkeypatch.setattr(doctor, "_from_driver", lambda: (version, ["Tesla T4"]))
    monkeypatch.setattr(doctor, "_installed", lambda _: bindings)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert doctor._driver().state == state and advice in (doctor._driver().fix or "")
    assert doctor._gpu()[:2] == (doctor.BROKEN, "the driver finds Tesla T4, and torch does not")
    assert version < 12000 or f"build for CUDA {version // 1000}" in doctor._gpu().fix


def test_the_doctor_checks_the_library(monkeypatch, capsys):
    wrong = dataclasses.replace(CATALOGUE["add"], reference=lambda a, b: a - b)
    monkeypatch.setattr(doctor, "main", lambda: 0)
    monkeypatch.setattr(_trial, "CATALOGUE", {"softmax": CATALOGUE["softmax"], "add": wrong})
    assert main(["doctor", "--kernels"]) == 1
    rows = [line.split()[:2] for line in capsys.readouterr().out.splitlines()]
    assert ["right", "softmax"] in rows and ["WRONG", "add"] in rows


@pytest.mark.parametrize("folder", [".", "tilelang_core"])
def test_the_pins_of_torchs_cuda_builds_satisfy_ours(folder):
    project = tomllib.loads((Path(__file__).parents[2] / folder / "pyproject.toml").read_text())["project"]
    wanted = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    assert "12.9.4" in wanted["cuda-bindings"] and "13.0.3" in wanted["cuda-bindings"]
    assert "13.0.88" in wanted["nvidia-cuda-nvrtc"] and "2.11.0+cu126" in wanted["torch"]


def test_nvrtc_is_of_torchs_cuda_version(tmp_path, monkeypatch):
    wanted = [tmp_path / "nvidia/cuda_nvrtc/lib" / name for name in ("libnvrtc-builtins.so.12.8", "libnvrtc.so.12")]
    wanted[0].parent.mkdir(parents=True)
    for file in wanted:
        file.touch()
    loaded = []
    cuda_toolchain.release()
    monkeypatch.setattr(cuda_toolchain, "_installations", lambda parts: [tmp_path / "nvidia" / part for part in parts])
    monkeypatch.setattr(cuda_toolchain.ctypes, "CDLL", loaded.append)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    cuda_toolchain._nvrtc.__wrapped__()
    assert loaded == list(map(str, wanted))


def test_rocms_wheel_has_the_compiler(tmp_path, monkeypatch):
    llvm = tmp_path / "_rocm_sdk_core/lib/llvm"
    for file in (llvm / "bin/clang", llvm / "amdgcn/bitcode/ocml.bc", llvm.parents[1] / "__init__.py"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch(0o755)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("ROCM_PATH", raising=False)
    assert toolchain._tools("clang")[0] == str(llvm / "bin/clang")
    assert toolchain._device_libraries("gfx942") == [llvm / "amdgcn/bitcode/ocml.bc"]


def test_windows_is_sent_to_wsl2(monkeypatch):
    spec = importlib.util.spec_from_file_location("tilelang_core", tilelang.__file__)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(ImportError, match="WSL2"):
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


def test_torch_compile_steps_around_a_bare_kernel():
    kernel, x = tilelang.compile(doubling(), out_idx=1, target="cpu"), torch.randn(1, 256)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert torch.equal(torch.compile(lambda x: kernel(x + 1) + 1, backend="eager")(x), 2 * (x + 1) + 1)
    assert not [each for each in caught if "Dynamo" in str(each.message)]
