"""Trial runs: a kernel runs on copies of its tensors in another process, where a fault or a hang costs nothing.

One worker serves the whole program. It starts on first use, is replaced in the background after a fault, and ends
with this process.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

from ... import ir
from ...errors import TileError
from ..compiling.compiled import CompiledKernel
from ..launch import devices, tensors
from ..launch.blame import entry_point
from ..launch.plan import Program
from . import worker_memory
from .worker_main import NO_DEVICE, READY, STARTED, Answer, FunctionJob, Job, is_gpu_lost
from .worker_memory import Arrangement, CannotShare, SharedBlock

__all__ = [
    "Fault", "Hang", "Trial", "WorkerUnavailable", "can_try", "is_gpu_lost", "stop", "trial", "uses_addresses", "warm",
]  # fmt: skip

_STARTUP_SECONDS = 300
_DYING_SECONDS = 10
_MOST_CROWDED = 20  # Processes for each core.
_MOST_BYTES_SHARED = 1 << 31  # For work that this process could do itself.
_START = f"from {__package__}.worker_main import main; main()"
_SIMULATE = "kernel.simulate(...) on small CPU tensors finds the line"


class Fault(TileError):
    """The kernel crashed its worker, as by an illegal address or a failed assertion."""


class Hang(TileError):
    """The kernel did not finish within its time limit."""


class WorkerUnavailable(TileError):
    """The worker could not start or load the kernel. This says nothing about the kernel."""


class _Process:
    def __init__(self, kind: str, simulates: bool, sees_gpus: bool) -> None:
        self.kind, self.is_ready = kind, False
        self.channel, theirs = socket.socketpair()
        self.channel.setblocking(True)
        theirs.setblocking(True)
        self.connection = Connection(os.dup(self.channel.fileno()))
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        paths = dict.fromkeys([*filter(None, sys.path), str(Path(__file__).parents[3])])
        numbers = theirs.fileno(), os.getpid(), _current_gpu(), int(simulates)
        hidden = {} if sees_gpus else {"CUDA_VISIBLE_DEVICES": ""}
        with theirs:
            self.popen = subprocess.Popen(
                [sys.executable, "-P", "-c", _START, kind, *map(str, numbers)],
                env={**os.environ, **hidden, "PYTHONPATH": os.pathsep.join(map(str, paths))},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,  # What a kernel prints is shown by its real run.
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # An interrupt of the notebook goes to its whole process group.
            )

    def receive(self, seconds: float, is_computing: bool = False) -> Any:
        """The next message. Raises `TimeoutError`, or `EOFError` if the process has ended.

        If it `is_computing`, the time that it waits for a core does not count, so a busy machine makes no hang.
        """
        deadline = time.monotonic() + (_STARTUP_SECONDS + _MOST_CROWDED * seconds if is_computing else seconds)
        began = self._busy() if is_computing else {}
        while not self.connection.poll(0.1):  # In short waits, so that any kind of interrupt is noticed.
            busy = self._busy() if is_computing else {}
            if time.monotonic() > deadline or any(now - began.get(id, 0) > seconds for id, now in busy.items()):
                raise TimeoutError
        return self.connection.recv()

    def _busy(self) -> dict[int, float]:
        """The processor time of each of its threads."""
        with contextlib.suppress(psutil.Error):
            return {each.id: each.user_time + each.system_time for each in psutil.Process(self.popen.pid).threads()}
        return {}

    def send(self, job: Job | FunctionJob, block: SharedBlock | None = None) -> None:
        self.connection.send(job)
        if block and block.descriptor is not None:
            socket.send_fds(self.channel, [b"."], [block.descriptor])

    def end(self) -> str:
        """Kill it if it lives. Says how it ended."""
        self.popen.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.popen.wait(_DYING_SECONDS)
        code = self.popen.returncode or 0
        self.log.seek(0)
        last_words = self.log.read().decode(errors="replace").strip().rpartition("\n")[2]
        for resource in (self.connection, self.channel, self.log):
            resource.close()
        return (signal.strsignal(-code) or f"signal {-code}").lower() if code < 0 else last_words or f"status {code}"


class _Worker:
    """The process of the moment. Jobs take turns."""

    def __init__(self) -> None:
        self.process: _Process | None = None
        self.lock = threading.RLock()
        self.can_share_gpu_memory = True
        self.simulates = False

    def start(self, kind: str) -> _Process:
        if self.process is not None and self.process.is_ready and self.process.popen.poll() is not None:
            self.stop()
        if self.process is None:
            # Even a job for the CPU can open a GPU that it sees, as when it asks whether a fault has cost it that.
            is_shut_out = self is not _deputy and _is_exclusive()
            sees_gpus = not (is_shut_out and all(map(_is_exclusive, range(torch.cuda.device_count()))))
            self.process = _Process(NO_DEVICE if is_shut_out and kind != "cpu" else kind, self.simulates, sees_gpus)
        return self.process

    def stop(self) -> str:
        process, self.process = self.process, None
        return process.end() if process else ""

    def replace(self, kind: str) -> str:
        ending = self.stop()
        self.start(kind)
        return ending

    def ready(self, kind: str) -> _Process:
        try:
            process = self.start(kind)
            process.is_ready = process.is_ready or process.receive(_STARTUP_SECONDS) == READY
        except (EOFError, OSError) as error:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process and self.process.popen.wait(1)  # noqa: B018
            raise WorkerUnavailable(f"the worker process did not start: {self.stop() or error}") from None
        return process

    def run(self, program: Program, job: Job, block: SharedBlock, timeout: float) -> Any:
        name, launches = program.signature.name, program.plan.launches
        where = program.signature.places[launches[0].place if len(launches) == 1 else 0]
        with self.lock:
            process, message = self.ready(program.kind), None
            try:
                process.send(job, block)
                message = process.receive(_STARTUP_SECONDS)
                answer: Answer = process.receive(timeout, program.kind == "cpu") if message == STARTED else message
            except (EOFError, OSError) as error:
                ending = self.replace(program.kind)
                if message != STARTED:
                    raise WorkerUnavailable(f"the worker process could not load {name}: {ending}") from None
                if isinstance(error, TimeoutError):
                    fix = f"if it is only slow, allow it more time; if it hangs, {_SIMULATE}"
                    raise Hang(
                        f"{name} did not finish in {timeout:g} s, so its trial run was ended", *where, fix
                    ) from None
                raise Fault(f"{name} crashed in its trial run: {ending}", *where, _SIMULATE) from None
            except BaseException:  # An interrupt. The kernel may never end.
                self.replace(program.kind)
                raise
            if answer.error is None:
                return answer.value
            if not answer.is_fatal:
                if message == STARTED or isinstance(answer.error, CannotShare) or answer.error.lineno:
                    raise answer.error
                raise WorkerUnavailable(f"the worker process could not load {name}: {answer.error.message}")
            self.replace(program.kind)
            where = (answer.error.filename, answer.error.lineno) if answer.error.lineno else where
            raise Fault(f"{name} crashed in its trial run: {answer.error.message}", *where, _SIMULATE)

    @contextlib.contextmanager
    def calling(self, job: FunctionJob, block: SharedBlock) -> Iterator[Callable[[], Any]]:
        """The worker does the job meanwhile, if it is free. Yields a function that waits for the value, or None."""
        if (process := self.process) is None or not self.lock.acquire(blocking=False):
            yield lambda: None
            return
        answers: list[Answer] = []

        def value() -> Any:
            with contextlib.suppress(EOFError, OSError):
                answers[:] = answers or [process.receive(_STARTUP_SECONDS)]
            return answers[0].value if answers else None

        try:
            try:
                process.is_ready = process.is_ready or (process.connection.poll() and process.receive(0) == READY)
                process.send(job, block) if process.is_ready else answers.append(Answer())
            except (EOFError, OSError):  # The next trial finds that it has ended.
                answers.append(Answer())
            try:
                yield value
            except Exception:
                value()  # It is still reading the block.
                raise
            value()
        finally:
            try:
                if not answers or answers[0].is_fatal:
                    self.replace(process.kind)
            finally:
                self.lock.release()


#: The first runs kernels. The second runs whole functions, and has a first of its own.
_worker, _deputy = _Worker(), _Worker()
os.register_at_fork(after_in_child=_worker.__init__)  # type: ignore[misc]
os.register_at_fork(after_in_child=_deputy.__init__)  # type: ignore[misc]


def _current_gpu() -> int:
    return int(torch.cuda.current_device()) if torch.cuda.is_initialized() else 0


def _is_exclusive(gpu: int | None = None) -> bool:
    """Whether only one process may use a GPU. Asking does not make this that process."""
    return devices.gpu_kind() == "cuda" and worker_memory.is_exclusive(_current_gpu() if gpu is None else gpu)


def warm(simulates: bool = False) -> None:
    """Start the worker, without waiting for it. It takes a few seconds to be ready.

    If it `simulates`, it then loads the compiler, so that it can take over a part of the simulator's checks.
    """
    _worker.simulates |= simulates
    if _worker.lock.acquire(blocking=False):
        try:
            with contextlib.suppress(OSError):  # A trial reports it.
                _worker.start(devices.gpu_kind() or "cpu")
        finally:
            _worker.lock.release()


@atexit.register
def stop() -> None:
    """End the worker and free its memory. The next trial starts another."""
    _worker.stop()
    _deputy.stop()


def apart(function: Callable[[], Any], seconds: float) -> Any:
    """What a function gives in another process. That serves the next too, unless it dies, hangs or loses its GPU."""
    with _deputy.lock:
        process, answer = _deputy.ready(NO_DEVICE), Answer(is_fatal=True)
        try:
            process.send(FunctionJob(pickle.dumps(function)))
            answer = process.receive(seconds)
        except TimeoutError:
            raise Hang(f"the run did not end in {seconds:g} s", fix="if it is only slow, raise the timeout") from None
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.popen.wait(1)
            raise Fault(f"the run crashed its process: {_deputy.stop()}") from None
        finally:
            if answer.is_fatal:
                _deputy.replace(NO_DEVICE)
    if answer.error is not None:
        raise answer.error
    return answer.value


def end_apart() -> None:
    """The next function that runs `apart` gets a new process."""
    with _deputy.lock:
        _deputy.stop()


class Trial:
    """Copies of a bound call's tensors on which the worker runs programs. Use it in a `with` statement.

    Both ways of running raise `Fault`, `Hang`, `WorkerUnavailable`, or the `TileError` that a real call would.
    """

    def __init__(self, bound: Mapping[str, Any]) -> None:
        self._bound, self._arrangement = bound, Arrangement.of(bound)
        self._device = worker_memory.device_of(bound)
        self._resources = contextlib.ExitStack()

    def __enter__(self) -> Trial:
        try:
            self._copy()
        except BaseException:
            self._resources.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        del self._block
        self._resources.close()

    def _copy(self, on_device: bool = True) -> None:
        """Device memory is shared where the driver can. Otherwise the copies go through the host."""
        size, block = self._arrangement.size, None
        if on_device and self._device.type == "cuda" and not torch.version.hip and _worker.can_share_gpu_memory:
            with contextlib.suppress(CannotShare):
                block = self._resources.enter_context(worker_memory.device_block(size, self._device))
        self._block = block or self._resources.enter_context(worker_memory.host_block(size))
        self._arrangement.fill(self._block.data, self._bound)

    def _submit(self, program: Program, timeout: float, timing: dict[str, Any] | None, wants_results: bool) -> Any:
        gpu = _current_gpu()
        if self._device.type == "cuda":
            gpu = self._device.index
            torch.cuda.synchronize(gpu)
        details = self._block.handle, gpu, torch.get_num_threads(), timing, wants_results
        try:
            return _worker.run(program, Job(program.to_bytes(), self._arrangement, *details), self._block, timeout)
        except CannotShare:
            _worker.can_share_gpu_memory = False
            self._resources.close()
            self._copy(on_device=False)
            return self._submit(program, timeout, timing, wants_results)

    def run(self, program: Program, timeout: float, results: bool = True) -> dict[str, Any] | None:
        """Run once. With `results`, give the bound call as that left it, in tensors of its own."""
        self._submit(program, timeout, None, results)
        return self._arrangement.bound(self._block.data.to(self._device, copy=True)) if results else None

    def time(self, program: Program, timeout: float, **settings: Any) -> float:
        """The milliseconds of one run, by `do_bench` with these settings."""
        return float(self._submit(program, timeout, settings, False))


@contextlib.contextmanager
def meanwhile(function: Callable[[Mapping[str, Any]], Any], bound: Mapping[str, Any]) -> Iterator[Callable[[], Any]]:
    """The worker calls a function of the compiler's on copies of a call, while this process does something else.

    Yields a function that waits for its value. That is None if the worker cannot do it at once, or fails.
    """
    device = worker_memory.device_of(bound)
    is_cheap = device.type == "cpu" or not (torch.version.hip or _is_exclusive(device.index))
    is_cheap = is_cheap and Arrangement.of(bound).size <= _MOST_BYTES_SHARED
    with contextlib.ExitStack() as stack:
        value: Callable[[], Any] = lambda: None  # noqa: E731
        if is_cheap and _worker.simulates and _worker.can_share_gpu_memory:
            copies = stack.enter_context(Trial(bound))
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            job = FunctionJob(pickle.dumps(function), copies._arrangement, copies._block.handle, device.index)
            value = stack.enter_context(_worker.calling(job, copies._block))
        yield value


def uses_addresses(kernel: CompiledKernel, bound: Mapping[str, Any]) -> bool:
    """Whether a call reaches memory through bare addresses, so that it cannot be made on copies."""
    copied = {param.name for param in kernel.params if isinstance(bound[param.name], torch.Tensor)}
    pointers = [param.name for param in kernel.params if param.kind == "pointer"]
    if any(name not in copied and bound[name] for name in pointers):
        return True
    addresses = [ir.args(call)[1] for call in ir.calls(kernel._func.body, ir.ops.FROM_ADDRESS)]
    return not all(type(address) is ir.Var and address.name in pointers for address in addresses)


def can_try(kernel: CompiledKernel, bound: Mapping[str, Any]) -> bool:
    """Whether another process can make a call, and it is the same there."""
    return not (kernel.is_simulated or uses_addresses(kernel, bound) or _needs_whole_gpu(kernel, bound))


def _needs_whole_gpu(kernel: CompiledKernel, bound: Mapping[str, Any]) -> bool:
    return kernel.target.is_gpu and _is_exclusive(worker_memory.device_of(bound).index)


@entry_point
def trial(kernel: CompiledKernel, bound: Mapping[str, Any], timeout: float = 10, keep_results: bool = False) -> bool:
    """Run a call from `kernel.bind` on copies in the worker. It changes nothing here, unless to `keep_results`.

    Gives True if the kernel finished, and False, having run nothing, unless `can_try`. Raises as `Trial` does.
    """
    if _needs_whole_gpu(kernel, bound):
        raise WorkerUnavailable("the GPU is in exclusive compute mode, so a worker process cannot share it")
    if not can_try(kernel, bound):
        return False
    program = kernel.program(bound)
    with Trial(bound) as copies:
        after = copies.run(program, timeout, keep_results)
    for param in kernel.params:
        if after and param.written and isinstance(bound[param.name], torch.Tensor):
            tensors.assign(bound[param.name], after[param.name])
    return True
