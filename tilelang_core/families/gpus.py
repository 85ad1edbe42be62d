"""The GPUs that we compile for: their limits, optional hardware and instruction families."""

from __future__ import annotations

import dataclasses

from ..hardware.target import Target
from . import mfma, mma
from .cp_async import CP_ASYNC
from .ldmatrix import LDMATRIX, STMATRIX
from .tma import TMA
from .wgmma import WGMMA

_KIB = 1024
_BARRIERS = frozenset({"mbarrier", "named_barriers"})
_CLUSTERS = _BARRIERS | {"clusters", "vector_atomics"}
_AMPERE = (mma.AMPERE, CP_ASYNC, LDMATRIX)
_ADA = (mma.ADA, CP_ASYNC, LDMATRIX)
_HOPPER = (*_ADA, STMATRIX, TMA)

GPUS = {
    target.arch: target
    for target in (
        Target("cuda", "sm_80", 32, 163 * _KIB, _BARRIERS, _AMPERE),
        Target("cuda", "sm_86", 32, 99 * _KIB, _BARRIERS, _AMPERE),
        Target("cuda", "sm_87", 32, 163 * _KIB, _BARRIERS, _AMPERE),
        Target("cuda", "sm_89", 32, 99 * _KIB, _BARRIERS, _ADA),
        Target("cuda", "sm_90", 32, 227 * _KIB, _CLUSTERS, _HOPPER),
        Target("cuda", "sm_90a", 32, 227 * _KIB, _CLUSTERS | {"setmaxnreg"}, (WGMMA, *_HOPPER)),
        Target("cuda", "sm_100", 32, 227 * _KIB, _CLUSTERS, _HOPPER),
        Target("cuda", "sm_103", 32, 227 * _KIB, _CLUSTERS, _HOPPER),
        Target("cuda", "sm_120", 32, 99 * _KIB, _BARRIERS, (*_ADA, STMATRIX)),
        Target("cuda", "sm_121", 32, 99 * _KIB, _BARRIERS, (*_ADA, STMATRIX)),
        Target("hip", "gfx90a", 64, 64 * _KIB, frozenset(), (mfma.CDNA2,)),
        Target("hip", "gfx942", 64, 64 * _KIB, frozenset(), (mfma.CDNA3,)),
        Target("hip", "gfx950", 64, 160 * _KIB, frozenset(), (mfma.CDNA4,)),
    )
}


def cutedsl(arch: str) -> Target:
    """An NVIDIA GPU as the CuTe DSL back end drives it: with the instructions that every generation has."""
    device = GPUS[arch]
    families = tuple(family for family in device.families if family in (*_AMPERE, *_ADA))
    return dataclasses.replace(device, kind="cutedsl", features=_BARRIERS, families=families)
