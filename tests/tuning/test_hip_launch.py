"""The HIP launcher, through ctypes into a stand-in library that is written in C."""

import ctypes
import dataclasses
import gc
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError
from tilelang_core.runtime.launch import codegen, hip

STREAM = 0x7F0012345678
Word = ctypes.c_longlong


class State(ctypes.Structure):
    _fields_ = [
        *[(name, Word) for name in ("device", "capturing", "fail_with", "last_error", "loaded", "synchronized")],
        *[("launches", Word), ("cooperative", Word), ("grid", Word * 3), ("block", Word * 3), ("shared", Word)],
        *[("stream", Word), ("argument_count", Word), ("arguments", Word * 8), ("name", ctypes.c_char * 64)],
    ]


class SecondGpu(hip.HipDevice):
    def connect_torch(self):
        self.torch_device, self.arch, self.multiprocessors = torch.device("cpu"), "gfx942", 304
        self.current_stream = lambda index: STREAM


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    compiler = next(filter(shutil.which, ("cc", *(f"clang-{major}" for major in range(19, 30)), "clang")), None)
    if compiler is None:
        pytest.skip("needs a C compiler")
    path = tmp_path_factory.mktemp("hip") / "libamdhip64.so"
    subprocess.run([compiler, "-shared", "-fPIC", Path(__file__).with_name("hip_stand_in.c"), "-o", path], check=True)
    return path, ctypes.CDLL(str(path))


@pytest.fixture
def state(library, monkeypatch):
    assert hip.library_path() == str(library[0]) or torch.version.hip
    monkeypatch.setattr(hip, "library_path", lambda: str(library[0]))
    state = State.in_dll(library[1], "state")
    ctypes.memset(ctypes.addressof(state), 0, ctypes.sizeof(state))
    return state


@pytest.fixture(scope="module")
def program():
    rows = T.dynamic("rows")

    @T.prim_func
    def mirror(X: T.Tensor((rows, 256)), scale: T.float32):
        with T.Kernel(rows, 3, threads=256) as (row, _):
            tile = T.alloc_shared((256,), "float32")
            T.copy(X[row, :], tile)
            for i in T.Parallel(256):
                X[row, i] = tile[255 - i] * scale

    try:
        return tilelang.compile(mirror, target="gfx942").program()
    except TileError as error:
        if "clang" not in str(error):
            raise
        pytest.skip(error.message)


def host_of(program, device):
    return codegen.host_function(program.signature, program.plan, device, device.load(program))


def test_a_launch_reaches_hip_whole(state, program):
    state.argument_count, (launch,) = 3, program.plan.launches
    host_of(program, SecondGpu(1))(0x7E0000001000, 1.5, 70000)
    assert (list(state.grid), list(state.block)) == ([70000, 3, 1], [256, 1, 1])
    assert (state.shared, state.stream, state.name.decode()) == (launch.shared_bytes, STREAM, launch.symbol)
    assert state.name in program.binary and state.shared >= 1024
    values = {"X": ("Q", 0x7E0000001000), "scale": ("f", 1.5), "rows": ("i", 70000)}
    for (name, _, _), word in zip(launch.arguments, state.arguments, strict=False):
        assert struct.unpack_from(values[name][0], struct.pack("q", word)) == (values[name][1],)
    assert (state.launches, state.cooperative, state.device) == (1, 0, 0)


def test_a_cooperative_launch(state, program):
    launch = dataclasses.replace(program.plan.launches[0], cooperative=True)
    SecondGpu(1).load(program).launcher(launch)(2, 3, 1, *[0] * len(launch.arguments))
    assert (state.launches, state.cooperative, list(state.grid)) == (1, 1, [2, 3, 1])


@pytest.mark.parametrize(("changes", "waits"), [({"prints": True}, 3), ({"asserts": [("", 0)]}, 1), ({}, 0)])
def test_a_launch_is_waited_for_if_it_may_have_something_to_say(state, program, changes, waits):
    launch = dataclasses.replace(program.plan.launches[0], **changes)
    run = SecondGpu(1).load(program).launcher(launch)
    for state.capturing in (1, 0, 0, 0):
        run(2, 3, 1, *[0] * len(launch.arguments))
    assert (state.launches, state.synchronized, state.device) == (4, waits, 0)


def test_failures_name_the_kernels_line(state, program):
    host = host_of(program, SecondGpu(1))
    with pytest.raises(TileError, match=r"(?s)limit of .16777215, .*with T.Kernel"):
        host(0x1000, 1.0, 2**24)
    state.fail_with = 701
    with pytest.raises(TileError, match=r"(?s)hipErrorLaunchOutOfResources.*with T.Kernel.*fewer threads"):
        host(0x1000, 1.0, 1)
    assert (state.launches, state.last_error, state.device) == (0, 0, 0)
    with pytest.raises(TileError, match="loading mirror"):
        SecondGpu(1).load(dataclasses.replace(program, binary=b"not a code object"))


def test_modules_are_unloaded_unless_a_graph_holds_them(state, program):
    device = SecondGpu(1)
    state.capturing = 1
    host_of(program, device)(0x1000, 1.0, 1)
    state.capturing = 0
    for _ in range(16):
        host_of(program, device)(0x1000, 1.0, 1)
    gc.collect()
    device.load(program)
    assert (state.loaded, state.synchronized, state.launches) == (2, 1, 17)


def test_a_missing_library_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setattr(hip, "library_path", lambda: str(tmp_path / "absent.so"))
    with pytest.raises(TileError, match="ROCm"):
        SecondGpu(1)
