"""The worker process: it runs compiled kernels for its parent, so that a fault or a hang ends only this process.

It answers each `Job` with `STARTED` once the kernel is loaded, and then with an `Answer`. A job may also be a
function of Python's to call, which gets only the answer.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle
import resource
import socket
import sys
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch

from ...errors import TileError
from ..launch import devices
from ..launch.executable import Executable
from ..launch.plan import Program
from ..timing.timer import do_bench
from . import worker_memory
from .worker_memory import Arrangement

READY, STARTED = "ready", "started"
NO_DEVICE = "none"  #: The kind of a worker that opens no device until a job needs it.


class Job(NamedTuple):
    program: bytes
    arrangement: Arrangement
    handle: bytes | None  #: Of device memory. Without one, a file of host memory follows on the socket.
    gpu: int
    threads: int
    timing: dict[str, Any] | None  #: The settings of `do_bench`, to time the kernel and not just run it once.
    wants_results: bool


class FunctionJob(NamedTuple):
    function: bytes  #: Pickled. It takes the bound call, if there is one.
    arrangement: Arrangement | None = None
    handle: bytes | None = None
    gpu: int | None = None  #: None for tensors on the host.


class Answer(NamedTuple):
    value: Any = None  #: The latency, or what the function returned.
    error: TileError | None = None
    is_fatal: bool = False  #: The GPU can run nothing more for this process.


def _end_with(parent: int) -> None:
    """The closing of the socket is not enough: a kernel may be hanging, or a fork of the parent may hold it open."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


def _load_compiler() -> None:
    for name in ("..jit.kernel", "...passes.order", "...simulator"):
        importlib.import_module(name, __package__)


#: It runs beside the first trials, which should not wait for it.
_loading = threading.Thread(target=_load_compiler, daemon=True)


def _warm(kind: str, gpu: int) -> None:
    if kind == "cpu":
        from ...targets import cpu

        cpu.BACKEND.version()
    elif kind != NO_DEVICE:
        torch.cuda.set_device(gpu)
        devices.device_for(kind).scratch(1)
        torch.cuda.synchronize()


@contextlib.contextmanager
def _memory(job: Job | FunctionJob, descriptor: int | None, device: torch.device) -> Iterator[torch.Tensor]:
    assert job.arrangement is not None
    if descriptor is None:
        assert job.handle is not None
        with worker_memory.open_device_block(job.handle, job.arrangement.size, device) as block:
            yield block
        return
    shared = worker_memory.map_file(descriptor, job.arrangement.size)
    block = shared.to(device)
    yield block
    if isinstance(job, Job) and job.wants_results and block is not shared:
        shared.copy_(block)


def _run(job: Job, descriptor: int | None, connection: Connection) -> Answer:
    program, latency = Program.from_bytes(job.program), None
    torch.set_num_threads(job.threads)
    if not devices.is_present(program.kind):
        raise TileError(
            f"{program.signature.name} was compiled for {program.arch}, and {socket.gethostname()} has no such GPU"
        )
    if program.kind != "cpu":
        torch.cuda.set_device(job.gpu)
    device = devices.device_for(program.kind).torch_device
    with _memory(job, descriptor, device) as block:
        launch = Executable(program)._dispatcher.runner(job.arrangement.bound(block))
        connection.send(STARTED)
        if job.timing is None:
            launch()
        else:
            if _loading.is_alive():
                _loading.join()
            latency = float(do_bench(launch, device=device, **job.timing))
        if device.type != "cpu":
            torch.cuda.synchronize()
    return Answer(latency)


def _call(job: FunctionJob, descriptor: int | None) -> Answer:
    if job.arrangement is None:
        return Answer(pickle.loads(job.function)(), is_fatal=is_gpu_lost())
    if _loading.is_alive():
        return Answer()
    device = torch.device("cpu" if job.gpu is None or job.handle is None else f"cuda:{job.gpu}")
    with _memory(job, descriptor, device) as block:
        return Answer(pickle.loads(job.function)(job.arrangement.bound(block)))


def is_gpu_lost() -> bool:
    """Whether a fault has left this process unable to use its GPU."""
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _answer(job: Job | FunctionJob, descriptor: int | None, connection: Connection) -> Answer:
    try:
        return _run(job, descriptor, connection) if isinstance(job, Job) else _call(job, descriptor)
    except TileError as error:
        return Answer(error=error.with_traceback(None), is_fatal=is_gpu_lost())
    except RuntimeError as error:  # torch's report of a fault, or of memory running out.
        return Answer(error=TileError(str(error).partition("\n")[0]), is_fatal=is_gpu_lost())


def main() -> None:
    kind, (descriptor, parent, gpu, simulates) = sys.argv[1], map(int, sys.argv[2:])
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel, connection = socket.socket(fileno=os.dup(descriptor)), Connection(descriptor)
    _warm(kind, gpu)
    with contextlib.suppress(EOFError, ConnectionError):
        if simulates:
            _loading.start()
        connection.send(READY)
        while True:
            job: Job | FunctionJob = connection.recv()
            files = socket.recv_fds(channel, 1, 1)[1] if job.arrangement and job.handle is None else []
            connection.send(_answer(job, files[0] if files else None, connection))
            for file in files:
                os.close(file)
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()
    sys.stderr.flush()
    os._exit(0)
