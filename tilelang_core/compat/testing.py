"""Helpers for the test files of kernels. The decorators need pytest."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import io
import operator
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ..runtime.checking.compare import torch_assert_close
from ..runtime.launch import devices
from . import targets

__all__ = [
    "main", "process_func", "regression", "requires_cdna", "requires_cuda", "requires_cuda_or_cdna",
    "requires_cuda_compute_version",
    "requires_cuda_compute_version_eq", "requires_cuda_compute_version_ge", "requires_cuda_compute_version_gt",
    "requires_cuda_compute_version_le", "requires_cuda_compute_version_lt", "requires_gfx950", "requires_gpu",
    "requires_llvm", "requires_metal", "requires_package", "requires_rocm", "set_random_seed", "torch_assert_close",
]  # fmt: skip

_Decorator = Callable[[Any], Any]
_COMPARISONS = {"eq": "exactly", "ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


def main() -> None:
    """Run pytest on the calling file, and exit with its status."""
    import pytest

    sys.exit(pytest.main([sys._getframe(1).f_code.co_filename, *sys.argv[1:]]))


def set_random_seed(seed: int = 42) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _needs(is_met: bool, what: str) -> _Decorator:
    import pytest

    return pytest.mark.skipif(not is_met, reason=f"needs {what}")


def _requirement(test: Callable[[], bool], what: str) -> Any:
    """A decorator that can be written with or without parentheses."""

    def decorate(function: Any = None) -> Any:
        mark = _needs(test(), what)
        return mark if function is None else mark(function)

    return decorate


requires_gpu = _requirement(lambda: targets.gpu_kind() is not None, "a GPU")
requires_cuda = _requirement(lambda: targets.gpu_kind() == "cuda", "an NVIDIA GPU")
requires_rocm = _requirement(lambda: targets.gpu_kind() == "hip", "an AMD GPU")
requires_cdna, requires_cuda_or_cdna = requires_rocm, requires_gpu
requires_gfx950 = _requirement(lambda: targets.gpu_kind() == "hip" and devices.gpu_arch() == "gfx950", "a gfx950")
requires_metal = _requirement(lambda: False, "a Metal target, which this compiler does not have")
requires_llvm = _requirement(lambda: True, "LLVM, which comes with TVM")


def requires_package(*packages: str) -> _Decorator:
    return _needs(all(importlib.util.find_spec(name.partition(".")[0]) for name in packages), " and ".join(packages))


def requires_cuda_compute_version(major_version: int, minor_version: int = 0, mode: str = "ge") -> _Decorator:
    wanted, compare = (major_version, minor_version), getattr(operator, mode)
    is_met = targets.gpu_kind() == "cuda" and compare(tuple(torch.cuda.get_device_capability()), wanted)
    return _needs(is_met, f"an NVIDIA GPU of compute capability {_COMPARISONS[mode]} {major_version}.{minor_version}")


requires_cuda_compute_version_eq = functools.partial(requires_cuda_compute_version, mode="eq")
requires_cuda_compute_version_ge = functools.partial(requires_cuda_compute_version, mode="ge")
requires_cuda_compute_version_gt = functools.partial(requires_cuda_compute_version, mode="gt")
requires_cuda_compute_version_le = functools.partial(requires_cuda_compute_version, mode="le")
requires_cuda_compute_version_lt = functools.partial(requires_cuda_compute_version, mode="lt")


@contextlib.contextmanager
def suppress_stdout_stderr() -> Iterator[None]:
    """Drops what Python prints inside."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def process_func(func: Callable[..., float], name: str | None = None, /, **kwargs: Any) -> float:
    """Call a function that measures a latency in milliseconds, and print it."""
    latency = float(func(**kwargs))
    print(f"{name or func.__module__}: {latency:.6f} ms")
    return latency


def regression(prefixes: tuple[str, ...] = ("regression_",)) -> None:
    """Call each function of the calling file whose name has one of these prefixes."""
    for name, function in list(sys._getframe(1).f_globals.items()):
        if name.startswith(tuple(prefixes)) and callable(function):
            function()
