"""`python -m tilelang_core doctor`: what was found on this machine, and how to mend what was not.

Each check imports what it needs, so that a broken package is a finding and not the end of the report.
"""

from __future__ import annotations

import ctypes
import importlib.metadata
import os
import platform
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from .. import RELEASE
from ..errors import TileError

OK, ABSENT, BROKEN = "ok", "absent", "BROKEN"
#: The only pair that is known to work: other releases of the ffi crash this TVM.
PINNED = {"apache-tvm": "0.27.0.post1", "apache-tvm-ffi": "0.1.14.post1"}
_PACKAGE = Path(__file__).parents[1]
_REPIN = "pip install " + " ".join(f"{name}=={version}" for name, version in PINNED.items())


class Finding(NamedTuple):
    state: str  #: `ABSENT` is for what the rest works without.
    text: str
    fix: str | None = None


def _installed(distribution: str) -> str | None:
    """What `switch on` puts in place of upstream's package does not count."""
    found = importlib.metadata.distributions(name=distribution)
    return next((each.version for each in found if not Path(str(each.locate_file(""))).is_relative_to(_PACKAGE)), None)


def _python() -> Finding:
    return Finding(OK, f"{platform.python_version()} at {sys.executable}, with Tile Workbench {RELEASE}")


def _torch() -> Finding:
    import torch

    hip, cuda = torch.version.hip, torch.version.cuda
    build = f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "the CPU only"
    if torch.__version__ < "2.11":  # It compares as a version, not as text.
        return Finding(BROKEN, f"{torch.__version__} is too old", 'pip install "torch>=2.11"')
    return Finding(OK, f"{torch.__version__}, built for {build}")


def _tvm() -> Finding:
    found = {name: _installed(name) for name in PINNED}
    text = ", ".join(f"{name} {version or 'is missing'}" for name, version in found.items())
    return Finding(OK, text) if found == PINNED else Finding(BROKEN, text, _REPIN)


def _upstream() -> Finding:
    version = _installed("tilelang")
    if version is None:
        return Finding(OK, "the tilelang package is not installed, so nothing clashes")
    text = f"tilelang {version} is installed here; it brings another TVM and needs another ffi"
    return Finding(BROKEN, text, f"give it an environment of its own: pip uninstall tilelang && {_REPIN}")


def _from_driver() -> tuple[int, list[str]]:
    """The CUDA version that NVIDIA's driver supports, as 12040, and its cards, whatever torch is built for."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0, []
    version, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    driver.cuDriverGetVersion(ctypes.byref(version))
    if driver.cuInit(0) == 0:
        driver.cuDeviceGetCount(ctypes.byref(count))
    return version.value, [
        name.value.decode() for at in range(count.value) if not driver.cuDeviceGetName(name, 256, at)
    ]


def _gpu() -> Finding:
    import torch

    from .launch import devices

    if torch.cuda.is_available():
        cards = [
            (torch.cuda.get_device_properties(at), devices.gpu_arch(at)) for at in range(torch.cuda.device_count())
        ]
        text = "; ".join(f"{card.name} ({arch}, {card.total_memory / 2**30:.0f} GiB)" for card, arch in cards)
        if devices.gpu_kind():
            return Finding(OK, text)
        return Finding(
            ABSENT, f"{text} is not one that we compile for; kernels run on the cpu target and are simulated"
        )
    version, names = _from_driver()
    if names:
        return Finding(BROKEN, f"the driver finds {', '.join(names)}, and torch does not", _for_driver(version))
    if version:
        return Finding(ABSENT, "NVIDIA's driver is installed, and finds no GPU", "check CUDA_VISIBLE_DEVICES")
    if os.path.exists("/dev/kfd"):
        return Finding(ABSENT, "AMD's driver is installed, but torch finds no GPU", "install torch's build for ROCm")
    return Finding(ABSENT, "none; kernels run on the cpu target and in the simulator")


def _for_driver(version: int) -> str:
    if version < 12000:
        return "update the NVIDIA driver to 525 or later"
    build = "cu126, which PyTorch's own index has" if version < 13000 else "the one that `pip install torch` gives"
    return f"install torch's build for CUDA {version // 1000} ({build}); it brings the NVRTC that suits this driver"


def _driver() -> Finding:
    version, _ = _from_driver()
    if not version:
        return Finding(ABSENT, "not needed without an NVIDIA GPU")
    text, bindings = f"supports CUDA {version // 1000}.{version % 1000 // 10}", _installed("cuda-bindings") or "0"
    if (major := version // 1000) < int(bindings.partition(".")[0]):
        fix = 'pip install "cuda-bindings<13" nvidia-cuda-nvrtc-cu12' if major == 12 else _for_driver(version)
        return Finding(BROKEN, f"{text}, but cuda-bindings {bindings} and its NVRTC need a later one", fix)
    return Finding(OK, text)


def _compiler(target: str) -> Finding:
    """Build a kernel. Failing to is a fault only if this machine has the device."""
    from ..targets.backends import backend_for
    from .launch import devices

    try:
        kernel = _doubling(target)
        kernel.binary  # noqa: B018
    except TileError as error:
        return Finding(BROKEN if devices.gpu_kind() == target else ABSENT, error.message.partition("\n")[0], error.fix)
    version = backend_for(kernel.target).version().split(";")[0]
    return Finding(OK, f"built a kernel for {kernel.target}" + (f" with {version}" if target != "hip" else ""))


def _rocm() -> Finding:
    import torch

    finding = _compiler("hip")
    if not torch.version.hip:
        return finding._replace(text=f"{finding.text}; running on an AMD GPU needs a torch that is built for ROCm")
    from .launch.hip import library_path

    return finding._replace(text=f"{finding.text}; launches go through {library_path()}")


def _cutedsl() -> Finding:
    if version := _installed("nvidia-cutlass-dsl"):
        return Finding(OK, f"nvidia-cutlass-dsl {version}")
    return Finding(ABSENT, 'needed only to build for target="cutedsl"', "pip install nvidia-cutlass-dsl")


def _cache() -> Finding:
    from .compiling import cache

    if not cache.is_cache_enabled():
        return Finding(ABSENT, "turned off by TILELANG_DISABLE_CACHE")
    try:
        tempfile.TemporaryFile(dir=cache._private_folder()).close()
    except OSError as error:
        fix = "set TILELANG_CACHE_DIR to a folder of your own"
        return Finding(ABSENT, f"every kernel is compiled afresh: {error}", fix)
    return Finding(OK, cache.cache_dir())


def _target() -> Finding:
    from .compiling.targets import resolve
    from .launch import devices

    target = resolve("auto")
    if devices.is_present(target.kind):
        return Finding(OK, f"kernels are compiled for {target} unless they name another")
    return Finding(ABSENT, f"the environment asks for {target}, whose kernels can only be simulated here")


def _doubling(target: str) -> Any:
    from .. import language as T
    from .jit.kernel import compile

    @T.prim_func
    def double(X: T.Tensor((256,), "float32"), Y: T.Tensor((256,), "float32")) -> None:  # type: ignore[valid-type]
        with T.Kernel(1):
            for i in T.Parallel(256):
                Y[i] = 2 * X[i]  # type: ignore[index]

    return compile(double, out_idx=1, target=target)


def _runs(on_gpu: bool) -> Finding:
    import torch

    from .launch import devices
    from .trials import worker

    if (kind := devices.gpu_kind() if on_gpu else "cpu") is None:
        return Finding(ABSENT, "there is no GPU to run on")
    kernel, x = _doubling(kind), torch.randn(256, device=devices.torch_type(kind))
    if kind == (devices.gpu_kind() or "cpu") and worker.can_try(kernel, bound := kernel.bind(x)):
        worker.trial(kernel, bound, timeout=60)
    if not torch.equal(kernel(x), 2 * x):
        fix = "please report this, with this output"
        return Finding(BROKEN, f"a kernel for {kernel.target} gave a wrong result", fix)
    return Finding(OK, f"a kernel for {kernel.target.arch} gave the right result")


_CHECKS: dict[str, Callable[[], Finding]] = {
    "Python": _python,
    "torch": _torch,
    "TVM": _tvm,
    "upstream": _upstream,
    "GPU": _gpu,
    "driver": _driver,
    "cache": _cache,
    "CuTe DSL": _cutedsl,
}
#: These use TVM, which the wrong ffi can crash.
_COMPILING: dict[str, Callable[[], Finding]] = {
    "target": _target,
    "NVRTC": lambda: _compiler("cuda"),
    "ROCm": _rocm,
    "CPU run": lambda: _runs(on_gpu=False),
    "GPU run": lambda: _runs(on_gpu=True),
}


def findings() -> Iterator[tuple[str, Finding]]:
    for subject, check in {**_CHECKS, **_COMPILING}.items():
        try:
            is_unsafe = subject in _COMPILING and _tvm().state != OK
            finding = Finding(ABSENT, "not tried until TVM is mended") if is_unsafe else check()
        except TileError as error:
            finding = Finding(BROKEN, error.message, error.fix)
        except Exception as error:
            finding = Finding(BROKEN, f"{type(error).__name__}: {error}", "install Tile Workbench in a new environment")
        yield subject, finding


def main() -> int:
    """Print the report. The status is 1 if anything is broken."""
    broken = []
    for subject, finding in findings():
        print(f"{finding.state:<7} {subject:<9} {finding.text}", flush=True)
        if finding.fix:
            print(f"{'':<17} fix: {finding.fix}")
        if finding.state == BROKEN:
            broken.append(subject)
    print(f"\nTo mend: {', '.join(broken)}." if broken else "\nNothing is broken.")
    return int(bool(broken))
