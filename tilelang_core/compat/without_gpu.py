"""A pytest plugin that runs a library's GPU tests in the simulator: `pytest -p tilelang_core.without_gpu`.

The tests are shown a GPU, their "cuda" tensors lie on the CPU, and their kernels are simulated with every check.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import pytest
import torch

from . import carver, switch, targets, testing

#: These packages are told the truth, since they would go on to use the driver.
_KNOWING = ("torch", "tilelang_core", "workbench", "tvm", "tvm_ffi", "triton")


def _is_asked_by_a_test() -> bool:
    """By whoever called the function that calls this one."""
    module = sys._getframe(2).f_globals.get("__name__", "")
    return module == testing.__name__ or module.partition(".")[0] not in _KNOWING


def _on_cpu(value: Any) -> Any:
    return "cpu" if isinstance(value, str | torch.device) and str(value).partition(":")[0] == "cuda" else value


class _TensorsOnCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        if function is torch.Tensor.cuda:
            return args[0]
        keywords = {name: _on_cpu(value) for name, value in (kwargs or {}).items() if name != "pin_memory"}
        if isinstance(keywords.get("device"), int):
            keywords["device"] = "cpu"
        return function(*(args if function is torch.device else map(_on_cpu, args)), **keywords)


def _answering(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: answer if _is_asked_by_a_test() else real(*args, **kwargs)


def _answers() -> dict[str, Any]:
    """What the functions of `torch.cuda` give, for the best-known card of the target."""
    card, (major, minor) = carver.facts(), targets.parse_compute_version(targets.get_target_compute_version())
    properties = SimpleNamespace(
        name=card.name,
        major=major,
        minor=minor,
        multi_processor_count=card.multiprocessors,
        shared_memory_per_block_optin=card.shared_bytes_per_block,
        shared_memory_per_multiprocessor=card.shared_bytes_per_multiprocessor,
    )
    return {
        **dict.fromkeys(("synchronize", "set_device", "empty_cache", "manual_seed", "manual_seed_all")),
        "is_available": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "get_device_name": card.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
    }


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Iterator[None]:
    """A library's `conftest.py` may already import it, and ask about the GPU."""
    os.environ["TILELANG_SIMULATE"] = "1"
    switch.alias()
    changes = contextlib.ExitStack()
    early_config.add_cleanup(changes.close)
    patch = changes.enter_context(pytest.MonkeyPatch.context())
    for name, answer in _answers().items():
        patch.setattr(torch.cuda, name, _answering(getattr(torch.cuda, name), answer))
    patch.setattr(targets, "gpu_kind", lambda: "cuda")
    patch.setattr(torch.Tensor, "is_cuda", property(lambda _: _is_asked_by_a_test()))
    changes.enter_context(_TensorsOnCpu())
    yield
