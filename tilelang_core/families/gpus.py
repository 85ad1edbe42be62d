"""The table of cards: one row for each GPU that we compile for. `Target` says what each column means."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

from ..hardware.target import Target
from . import mfma, mma, sparse
from .cp_async import CP_ASYNC
from .fma import FMA
from .ldmatrix import LDMATRIX, STMATRIX
from .tcgen05 import TCGEN05, TCGEN05_FLOATS
from .tma import TMA
from .wgmma import WGMMA

_KIB = 1024
_BARRIERS = frozenset({"mbarrier", "named_barriers"})
_SM75 = frozenset({"named_barriers", "directed_rounding"})
_SM80 = _SM75 | _BARRIERS
_SM120 = _SM80 | {"clusters", "vector_atomics"}
_SM90 = _SM120 | {"multicast"}
_TRADES = frozenset({"setmaxnreg"})  # Only code for one card alone, whose name ends in "a", may have it.
_TURING = (mma.TURING, FMA, LDMATRIX)
_AMPERE = (sparse.AMPERE, mma.AMPERE, CP_ASYNC, LDMATRIX)
_ADA = (sparse.ADA, mma.ADA, CP_ASYNC, LDMATRIX)
_HOPPER = (*_ADA, STMATRIX, TMA)
_SM90A = (WGMMA, sparse.HOPPER, *_HOPPER)
_BLACKWELL = (sparse.ADA, mma.BLACKWELL, CP_ASYNC, LDMATRIX, STMATRIX, TMA)
_SM100A, _SM103A = (*_BLACKWELL, TCGEN05), (*_BLACKWELL, TCGEN05_FLOATS)
_TURING_SHARED: dict[str, Any] = {"reserved_bytes": 0, "shared_unit": 256}
_nvidia = functools.partial(Target, "cuda")
_amd = functools.partial(Target, "hip", warp_size=64, reserved_bytes=0, private_bytes=127 * _KIB)

# fmt: off
_CARDS = (
    # The name; shared memory; resident warps and blocks; SMs; rates of GEMMs, float32 and float64; features; families
    _nvidia("sm_75",    64 * _KIB, 32, 16,   40, 1024,  128,     (4, 4), _SM75, _TURING, **_TURING_SHARED),
    _nvidia("sm_80",   163 * _KIB, 64, 32,  108, 2048,  128,  (128, 64), _SM80, _AMPERE),
    _nvidia("sm_86",    99 * _KIB, 48, 16,   84, 1024,  256,     (4, 4), _SM80, _AMPERE),
    _nvidia("sm_87",   163 * _KIB, 48, 16,   16, 2048,  256,     (4, 4), _SM80, _AMPERE),
    _nvidia("sm_89",    99 * _KIB, 48, 24,  128, 1024,  256,     (4, 4), _SM80, _ADA),
    _nvidia("sm_90",   227 * _KIB, 64, 32,  132, 4096,  256, (256, 128), _SM90, _HOPPER),
    _nvidia("sm_90a",  227 * _KIB, 64, 32,  132, 4096,  256, (256, 128), _SM90 | _TRADES, _SM90A),
    _nvidia("sm_100",  227 * _KIB, 64, 32,  148, 8192,  256, (128, 128), _SM90, _BLACKWELL, tuned_for=132),
    _nvidia("sm_100a", 227 * _KIB, 64, 32,  148, 8192,  256, (128, 128), _SM90 | _TRADES, _SM100A, tuned_for=132),
    _nvidia("sm_103",  227 * _KIB, 64, 32,  148, 8192,  256,     (4, 4), _SM90, _BLACKWELL, tuned_for=132),
    _nvidia("sm_103a", 227 * _KIB, 64, 32,  148, 8192,  256,     (4, 4), _SM90 | _TRADES, _SM103A, tuned_for=132),
    _nvidia("sm_120",   99 * _KIB, 48, 24,  170, 1024,  256,     (4, 4), _SM120, _HOPPER),
    _nvidia("sm_120a",  99 * _KIB, 48, 24,  170, 1024,  256,     (4, 4), _SM120 | _TRADES, _HOPPER),
    _nvidia("sm_121",   99 * _KIB, 48, 24,   48, 1024,  256,     (4, 4), _SM120, _HOPPER),
    _nvidia("sm_121a",  99 * _KIB, 48, 24,   48, 1024,  256,     (4, 4), _SM120 | _TRADES, _HOPPER),
    _amd(   "gfx90a",   64 * _KIB, 32, 32,  104, 1024,  128, (256, 128), families=(mfma.CDNA2,)),
    _amd(   "gfx942",   64 * _KIB, 32, 32,  304, 2048,  256, (256, 128), families=(mfma.CDNA3,)),
    _amd(   "gfx950",  160 * _KIB, 32, 32,  256, 4096,  256, (128, 128), families=(mfma.CDNA4,)),
)
# fmt: on
GPUS = {card.arch: card for card in _CARDS}


def cutedsl(arch: str) -> Target:
    """An NVIDIA GPU as the CuTe DSL back end drives it: with the instructions of every generation since Ampere."""
    device = GPUS[arch]
    spelled = (mma.Mma, type(CP_ASYNC), type(LDMATRIX))
    families = tuple(family for family in device.families if isinstance(family, spelled))
    return dataclasses.replace(device, kind="cutedsl", features=_BARRIERS, families=families)
