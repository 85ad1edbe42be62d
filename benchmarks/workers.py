"""The work that needs no GPU, in other processes."""

from __future__ import annotations

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import tilelang_core
from tilelang_core.kernels import CATALOGUE

from . import host
from .contender import Contender

_MOST_WORKERS = 8


def pool() -> ProcessPoolExecutor:
    """Its processes see no GPU. They are not forks, since importing TVM has already asked CUDA for its devices."""
    count, context = min(len(os.sched_getaffinity(0)), _MOST_WORKERS), multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(count, context, os.putenv, ("CUDA_VISIBLE_DEVICES", ""))


def program(label: str, arch: str) -> bytes:
    return bytes(Contender(tilelang_core, CATALOGUE).compile(label, target=arch).program().to_bytes())


def host_figures() -> list[str]:
    return list(host.measure())
