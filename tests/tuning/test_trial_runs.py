"""The worker process: a bad kernel costs it, and nothing else."""

import linecache
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import OutOfBounds, TileError
from tilelang_core.runtime.trials import worker, worker_memory

VISIBLE = "CUDA_VISIBLE_DEVICES"
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def increment(target, size=1000):
    @T.prim_func
    def kernel(X: T.Tensor((size,)), step: T.float32, Y: T.Tensor((size,))):
        with T.Kernel(T.ceildiv(size, 1024)) as bx:
            for i in T.Parallel(1024):
                X[bx * 1024 + i] += step
                Y[bx * 1024 + i] = X[bx * 1024 + i] * 2

    return tilelang.compile(kernel, out_idx=2, target=target)


def spin(target):
    """Each step waits for the last, so the time grows with `steps`, and it always ends."""

    @T.prim_func
    def kernel(X: T.Tensor((1,), "uint32"), steps: T.int64):
        with T.Kernel(1, threads=32):
            x = T.alloc_var("uint32", init=X[0])
            left = T.alloc_var("int64", init=steps)
            while left > 0:
                x = (x * x + 12345) ^ (x >> 7)
                left -= 1
            X[0] = x

    return tilelang.compile(kernel, target=target)


def stray(target):
    @T.prim_func
    def kernel(address: T.ptr, offset: T.int64):
        X = T.make_tensor(address, (2**46,), "float32")
        with T.Kernel(1):
            X[offset] = 1

    return tilelang.compile(kernel, target=target)


def word(device):
    return torch.ones(1, dtype=torch.int32, device=device).view(torch.uint32)


def worker_id():
    return worker._worker.process.popen.pid


def assert_all_is_well(device):
    kernel, x = increment(device), torch.randn(1000, device=device)
    assert worker.trial(kernel, kernel.bind(x, 1.0))
    assert torch.equal(kernel(x.clone(), 1.0), (x + 1) * 2)


@pytest.mark.parametrize("device", DEVICES)
def test_a_trial_runs_on_copies(device):
    kernel, x = increment(device), torch.randn(1001, device=device)[1:]
    before, bound = x.clone(), kernel.bind(x, 0.5)
    assert worker.trial(kernel, bound)
    first = worker_id()
    with worker.Trial(bound) as copies:
        after = copies.run(kernel.program(bound), 10)
        assert copies.time(kernel.program(bound), 10, warmup=1, rep=1) > 0
    assert torch.equal(x, before)
    assert torch.equal(after["X"], before + 0.5)
    assert torch.equal(after["Y"], (before + 0.5) * 2)
    assert worker_id() == first


def test_copies_overlap_and_align_as_the_originals_do():
    base, other = torch.randn(64, 64), torch.randint(0, 9, (7,), dtype=torch.int8)
    bound = {
        "a": base[1:, 3:],
        "b": base.T,
        "c": other[1:],
        "d": base[:0],
        "e": base[5, 5],
        "f": other[2:3].expand(9),
        "n": 3,
    }
    copies = worker_memory.copies_of(bound)
    for name in "abcdef":
        assert torch.equal(copies[name], bound[name])
        assert copies[name].stride() == bound[name].stride()
        assert name == "d" or copies[name].data_ptr() % 16 == bound[name].data_ptr() % 16
    copies["b"].zero_()
    assert not copies["a"].any() and base.all() and copies["n"] == 3


@pytest.mark.parametrize("device", DEVICES)
def test_a_fault_costs_only_the_worker(device):
    kernel, x = stray(device), torch.zeros(4, device=device)
    assert worker.trial(kernel, kernel.bind(x, 3))
    with pytest.raises(worker.Fault, match="segmentation fault" if device == "cpu" else "(?i)illegal") as caught:
        worker.trial(kernel, kernel.bind(x, 2**45))
    assert "T.Kernel" in linecache.getline(caught.value.filename, caught.value.lineno)
    assert not x.any()
    assert_all_is_well(device)


@pytest.mark.parametrize("device", DEVICES)
def test_a_hang_costs_only_the_worker(device):
    kernel = spin(device)
    assert worker.trial(kernel, kernel.bind(word(device), 10))
    first = worker_id()
    with pytest.raises(worker.Hang, match="0.3 s"):
        worker.trial(kernel, kernel.bind(word(device), 5 * 10**9 if device == "cpu" else 3 * 10**8), timeout=0.3)
    assert worker_id() != first
    assert_all_is_well(device)


def test_an_interrupt_ends_the_trial(monkeypatch):
    kernel = spin("cpu")
    assert worker.trial(kernel, kernel.bind(word("cpu"), 10))
    process = worker._worker.process
    running, receive = process.popen, process.receive

    def interrupt_once_it_computes(seconds, is_computing=False):
        if is_computing:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        return receive(seconds, is_computing)

    monkeypatch.setattr(process, "receive", interrupt_once_it_computes)
    with pytest.raises(KeyboardInterrupt):
        worker.trial(kernel, kernel.bind(word("cpu"), 10**12), timeout=60)
    assert running.poll() is not None
    assert_all_is_well("cpu")


def test_an_ordinary_error_keeps_its_line_and_the_worker():
    @T.prim_func
    def pick(index: T.int32, Y: T.Tensor((1,))):
        with T.Kernel(1):
            tile = T.alloc_shared((8,), "float32")
            T.clear(tile)
            Y[0] = tile[index]

    kernel = tilelang.compile(pick, out_idx=1, target="cpu")
    assert worker.trial(kernel, kernel.bind(7))
    first = worker_id()
    with pytest.raises(OutOfBounds) as caught:
        worker.trial(kernel, kernel.bind(8))
    assert "tile[index]" in str(caught.value)
    assert worker_id() == first


def test_bare_addresses_are_not_tried():
    @T.prim_func
    def indirect(Table: T.Tensor((1,), T.ptr)):
        with T.Kernel(1):
            X = T.make_tensor(Table[0], (1,), "float32")
            X[0] = 1

    x, by_table, by_number = torch.zeros(1), tilelang.compile(indirect, target="cpu"), stray("cpu")
    assert not worker.trial(by_table, by_table.bind(torch.tensor([x.data_ptr()])))
    assert not worker.trial(by_number, by_number.bind(x.data_ptr(), 0))
    assert not x.any()


def test_a_worker_that_cannot_start_says_so(monkeypatch):
    kernel = increment("cpu")
    monkeypatch.setattr(worker, "_worker", worker._Worker())
    monkeypatch.setattr(worker, "_START", "import a_missing_module")
    with pytest.raises(worker.WorkerUnavailable, match="a_missing_module"):
        worker.trial(kernel, kernel.bind(torch.zeros(1000), 1.0))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_worker_ends_with_its_parent_even_while_it_hangs():
    script = (
        "from test_trial_runs import *\n"
        "worker.warm()\n"
        "kernel = spin('cpu')\n"
        "worker.trial(kernel, kernel.bind(word('cpu'), 1))\n"
        "print(worker_id(), flush=True)\n"
        "threading.Timer(0.3, os._exit, [0]).start()\n"
        "worker.trial(kernel, kernel.bind(word('cpu'), 10**11), timeout=60)"
    )
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    output = subprocess.check_output(
        [sys.executable, "-c", script], env={**os.environ, "PYTHONPATH": paths}, timeout=200
    )

    def is_running():
        try:
            return "zombie" not in Path(f"/proc/{int(output)}/status").read_text()
        except OSError:
            return False

    deadline = time.monotonic() + 30
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not is_running()


@pytest.mark.gpu
def test_a_failed_assertion_on_the_gpu_names_its_line():
    @T.prim_func
    def positive(X: T.Tensor((64,))):
        with T.Kernel(1):
            for i in T.Parallel(64):
                T.device_assert(X[i] > 0, "X must be positive")

    kernel = tilelang.compile(positive, target="cuda")
    with pytest.raises(TileError, match="X must be positive") as caught:
        worker.trial(kernel, kernel.bind(torch.zeros(64, device="cuda")))
    assert "T.device_assert" in str(caught.value)
    assert_all_is_well("cuda")


@pytest.mark.gpu
def test_large_gpu_tensors_stay_on_the_gpu():
    kernel, x = increment("cuda", 2**28), torch.zeros(2**28, device="cuda")
    bound, times = kernel.bind(x, 1.0), []
    for _ in range(6):
        start = time.perf_counter()
        assert worker.trial(kernel, bound)
        times.append(round(1000 * (time.perf_counter() - start)))
    print(f"trials on 2 GiB took {times} ms")
    assert worker._worker.can_share_gpu_memory
    with worker.Trial(bound) as copies:
        assert copies._block.handle is not None
    assert not x.any()


@pytest.mark.gpu
def test_gpu_tensors_can_go_through_the_host(monkeypatch):
    monkeypatch.setattr(worker._worker, "can_share_gpu_memory", False)
    kernel, x = increment("cuda"), torch.randn(1000, device="cuda")
    bound = kernel.bind(x, 1.0)
    with worker.Trial(bound) as copies:
        assert torch.equal(copies.run(kernel.program(bound), 10)["Y"], (x + 1) * 2)


def test_a_gpu_in_exclusive_mode_is_left_to_this_process(monkeypatch):
    kernel, started = increment("sm_80"), []
    bound = kernel.bind(torch.ones(1000), 1.0)
    monkeypatch.setattr(worker.devices, "gpu_kind", lambda: "cuda")
    monkeypatch.setattr(worker_memory, "is_exclusive", lambda gpu: True)
    monkeypatch.setattr(worker, "_worker", worker._Worker())
    monkeypatch.setattr(worker, "_deputy", worker._Worker())
    monkeypatch.setattr(subprocess, "Popen", lambda words, env, **_: started.append((words[4], env.get(VISIBLE))))
    monkeypatch.setenv(VISIBLE, "3")
    worker.warm()
    worker._worker.process = None
    worker._worker.start("cpu")
    worker._deputy.start(worker.NO_DEVICE)  # It makes the runs of --on, and so it is the one that needs the GPU.
    assert started == [(worker.NO_DEVICE, ""), ("cpu", ""), (worker.NO_DEVICE, "3")]
    assert not worker.can_try(kernel, bound)
    with pytest.raises(worker.WorkerUnavailable, match="exclusive compute mode"):
        worker.trial(kernel, bound)
