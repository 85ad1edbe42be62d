"""From the ways in which users name a target to its description."""

from __future__ import annotations

import functools
import json
import logging
import os
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import torch

from ...errors import TileError
from ...families import gpus
from ...hardware.target import Target
from ..launch import devices
from ..launch.blame import at_caller
from .scope import is_switched_on, setting

DEFAULT_TARGET: ContextVar[Any] = ContextVar("default_target", default=None)
_USUAL = {"cuda": "sm_90a", "hip": "gfx942"}
_KINDS = {"cuda": "cuda", "hip": "hip", "rocm": "hip", "cutedsl": "cutedsl", "cpu": "cpu", "llvm": "cpu", "c": "cpu"}
_ARCH = re.compile(r"\b(sm_\d+[af]?|gfx[0-9a-f]+)\b")


def default_target(target: Any) -> AbstractContextManager[None]:
    """Use this target inside, for kernels that name none or "auto". It comes before `TILELANG_TARGET`."""
    return setting(DEFAULT_TARGET, None if target in (None, "auto") else resolve(target))


def simulates_calls() -> bool:
    """Whether a GPU's kernel that is called on CPU tensors runs in the simulator."""
    return is_switched_on("TILELANG_SIMULATE")


def _chosen(target: Any) -> Any:
    if target in (None, "auto"):
        return DEFAULT_TARGET.get() or os.environ.get("TILELANG_TARGET", "").strip() or "auto"
    return target


def follows_tensors(target: Any) -> bool:
    """Whether a kernel for this target is left to suit whichever GPU holds its tensors."""
    chosen = _chosen(target)
    return not isinstance(chosen, Target) and (chosen == "auto" or _parse(chosen) in (("cuda", None), ("hip", None)))


def nearest_card(arch: str) -> Target:
    return gpus.GPUS[_nearest(arch)]


@functools.cache
def _tell_of_unsupported(name: str, arch: str) -> None:
    logging.getLogger("tilelang_core").warning(
        "The %s (%s) is not a GPU that we compile for, so kernels run on the cpu target and in the simulator. "
        "Keep their tensors on the CPU.",
        *(name, arch),
    )


def resolve(target: Any = None) -> Target:
    """The description of a target. It needs no GPU."""
    try:
        return _described(_chosen(target))
    except TileError as error:
        if target in (None, "auto") and _chosen(target) != "auto":
            raise at_caller(f"TILELANG_TARGET: {error.message}", error.fix) from None
        raise


def _described(target: Any) -> Target:
    if target == "auto" and torch.cuda.is_available() and not devices.gpu_kind():
        _tell_of_unsupported(torch.cuda.get_device_properties(0).name, devices.gpu_arch(0))
    if isinstance(target, Target):
        return target
    without_gpu = "cuda" if simulates_calls() else "cpu"
    kind, arch = (devices.gpu_kind() or without_gpu, None) if target == "auto" else _parse(target)
    if kind == "cpu":
        from ...targets.cpu import host_target

        return host_target()
    family = "hip" if kind == "hip" else "cuda"
    if arch is None:
        arch = _nearest(devices.gpu_arch()) if devices.is_present(family) else _USUAL[family]
    if arch not in gpus.GPUS and arch.startswith("sm_"):
        arch = arch.rstrip("af") if arch.rstrip("af") in gpus.GPUS else arch
    if arch not in gpus.GPUS or gpus.GPUS[arch].kind != family:
        known = ", ".join(name for name, gpu in gpus.GPUS.items() if gpu.kind == family)
        raise at_caller(f"{arch} is not a {family} architecture that we compile for", f'use "cpu" or one of {known}')
    if kind == "cutedsl" and "mbarrier" not in gpus.GPUS[arch].features:
        raise at_caller(f"the CuTe DSL starts at sm_80, and this is {arch}", 'use target="cuda"')
    return gpus.cutedsl(arch) if kind == "cutedsl" else gpus.GPUS[arch]


def _nearest(arch: str) -> str:
    """A GPU that we do not describe runs the code of the newest one before it."""
    earlier = [name for name in gpus.GPUS if devices.runs_source(arch, name)]
    return arch if arch in gpus.GPUS or not earlier else earlier[-1]


def _parse(target: Any) -> tuple[str, str | None]:
    """The kind and the architecture of a name, a dict, or one of TVM's targets, whose text is such a dict."""
    if not isinstance(target, Mapping) and str(target).lstrip().startswith("{"):
        try:
            target = json.loads(str(target).replace("'", '"'))
        except ValueError:
            target = str(target)
    if isinstance(target, Mapping):
        word = "cutedsl" if "cutedsl" in target.get("keys", ()) else str(target.get("kind"))
        arch = target.get("arch") or target.get("mcpu")
    else:
        words, archs = str(target).split() or [""], set(_ARCH.findall(str(target)))
        kinds = {_KINDS[each] for each in words if each in _KINDS}
        if len(kinds) > 1 or len(archs) + ("cpu" in kinds) > 1:
            raise at_caller(f"{target!r} names several targets", "name one; an export takes a list of them")
        word, arch = words[0], next(iter(archs), None)
        if word.partition(":")[0] == arch:
            word = "hip" if word.startswith("gfx") else "cuda"
    if word not in _KINDS:
        raise at_caller(
            f"{target!r} is not a target that we know",
            fix='use "auto", "cpu", "cuda", "hip", "cutedsl", or an architecture such as "sm_90a" or "gfx942"',
        )
    return _KINDS[word], arch and str(arch).partition(":")[0]
