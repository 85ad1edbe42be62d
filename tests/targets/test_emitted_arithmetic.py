"""Emitted code computes what the IR means: on the host where its language allows, and on a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.targets import semantics
from tests.targets.final_ir import device_targets, emit, launch, needs_clang, needs_cute, plain_program, target_of
from tests.targets.hip_on_host import HostDevice
from tests.targets.semantics import COUNT, THREADS

HERE = Path(__file__).parent
_NOT_ON_THE_HOST = ("erf", "asinh", "acosh", "atanh")  # The DSL lowers these for GPUs only.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def each(tables):
    return pytest.mark.parametrize("make", tables, ids=lambda make: make.__name__)


@needs_clang
@each([*semantics.SERIAL, semantics.cooperation])
def test_hip_on_the_host(make):
    table = make(64, whole_grid=False) if make is semantics.cooperation else make()
    source, arguments = emit(table.function(), "gfx942"), table.arguments()
    assert len(source.entries[0].arguments) == len(arguments)
    HostDevice(source.text).start(
        "main_kernel", (COUNT // THREADS, 1, 1, THREADS), [array.ctypes.data for array in arguments]
    )
    assert table.mistakes(arguments) == []


@needs_cute
@each([make for make in semantics.SERIAL if make not in (semantics.early_return, semantics.atomics)])
def test_cute_dsl_on_the_host(make, tmp_path):
    table = make(without=_NOT_ON_THE_HOST) if make is semantics.functions else make()
    (tmp_path / "kernel.py").write_text(emit(table.function(), "cutedsl sm_80").text)
    np.savez(tmp_path / "arguments.npz", *table.arguments())
    command = [sys.executable, HERE / "cute_on_host.py", str(COUNT // THREADS), str(THREADS)]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "CUTE_DSL_ARCH": "sm_80"}, check=True)
    assert table.mistakes(list(np.load(tmp_path / "arguments.npz").values())) == []


@pytest.mark.gpu
@pytest.mark.parametrize("target", device_targets() if torch.cuda.is_available() else ["none"])
@each([*semantics.SERIAL, semantics.cooperation])
def test_on_a_gpu(make, target):
    table = make(target_of(target).warp_size) if make is semantics.cooperation else make()
    assert table.mistakes(launch(plain_program(table.function(), target), table.arguments())) == []
