"""`tilelang_core.remote`: a machine that a `concurrent.futures.Executor` reaches, for tools that run kernels there."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib
import socket
import uuid
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from ...errors import ExecutorError, TileError
from ...hardware.target import Target
from ...targets.backends import backend_for
from ..compiling.targets import resolve
from ..jit.kernel import JITKernel
from ..launch import devices
from ..trials import worker
from . import modules
from .pickling import Packer, Unpacker
from .serving import Reply, edition, serve

__all__ = ["Destination", "Remote"]

_Value = TypeVar("_Value")
_MOST_SECONDS = 600
_MOMENT_SECONDS = 1
#: For so many moments in a row Dask may have no worker, as while it restarts one.
_MOST_MOMENTS_ALONE = 20


class Destination(NamedTuple):
    """What the name of a target means on the other machine."""

    host: str
    target: str
    device: str  #: Where its tensors belong: "cuda" or "cpu".
    toolchain: str | None


class Remote:
    """Both sides need the same version of the compiler and of `packages`. The other side runs whatever it is sent.

    `executor` may also be Dask's client. `waiting` is called now and then while a task has not ended.
    """

    def __init__(self, executor: Any, packages: Sequence[str] = (), waiting: Callable[[], None] = lambda: None) -> None:
        self._executor = executor.get_executor() if hasattr(executor, "get_executor") else executor
        self._packages, self._waiting = ("tilelang_core", *packages), waiting
        self._destinations: dict[str | None, Destination] = {}

    def destination(self, target: str | None = None) -> Destination:
        if target not in self._destinations:
            self._destinations[target] = self.call(functools.partial(_destination, target))
        return self._destinations[target]

    def builds_here(self, target: Any) -> bool:
        """Whether this machine has the device's compiler, in a version whose binaries the other can load."""
        resolved = resolve(target)
        known = next((each for each in self._destinations.values() if each.target == str(resolved)), None)
        toolchain = _toolchain(resolved)
        return toolchain is not None and toolchain == (known or self.destination(str(resolved))).toolchain

    def call(self, function: Callable[[], _Value], device: str = "cpu", more_seconds: float = 0) -> _Value:
        """What the function gives, prints or raises there, with its tensors on `device`.

        Tensors that it changes are changed here too, and those that it gives are on the CPU. Raises `worker.Fault` or
        `worker.Hang` if it crashes or does not end, and `ExecutorError` if it cannot be called.
        """
        packer = Packer(ships=self._ships)
        try:
            request = packer.pack((function, modules.digests(), modules.changed()))
        except ExecutorError:
            raise
        except Exception as error:
            fix = "put what cannot be pickled into a module, and install that on both machines"
            raise ExecutorError(f"the run cannot be sent: {type(error).__name__}: {error}", fix=fix) from None
        reply = self._reply(request, device, _MOST_SECONDS + more_seconds)
        print(reply.printed, end="")
        for number, data in reply.changes.items():
            packer.memories[number].copy_(torch.tensor(data))
        changed = {packer.memories[number].data_ptr() for number in reply.changes}
        for tensor in packer.tensors:
            if tensor.untyped_storage().data_ptr() in changed and not tensor.is_inference():
                torch.autograd.graph.increment_version(tensor)
        value, failure = Unpacker(reply.packed, "cpu", packer).unpack()
        if failure is not None:
            raise failure
        return value  # type: ignore[no-any-return]

    def _ships(self, kernel: JITKernel) -> bool:
        return bool(kernel._shown.binaries()) and self.builds_here(kernel.target)

    def _reply(self, request: bytes, device: str, seconds: float) -> Reply:
        given = self._packages, edition(self._packages), request, device, seconds, uuid.uuid4().hex
        if self._has_lost_scheduler():  # Dask would wait for it until its timeout.
            raise _unconnected()
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Sending large graph")  # Dask's advice is not for our users.
                task = self._executor.submit(serve, *given)
            try:
                reply = self._result(task)
            finally:
                task.cancel()
        except Exception as error:
            if self._has_lost_scheduler():
                raise _unconnected() from None
            cause = type(error).__name__ + f": {error}" * bool(str(error))
            fix = "check that it is open and has a worker, with the same version of this package as here"
            raise ExecutorError(f"the executor gave no result: {cause}", fix=fix) from None
        if isinstance(reply, str):
            raise ExecutorError(reply, fix="install the same version on both, and start the executor's worker again")
        if isinstance(reply, worker.Fault | worker.Hang):
            raise reply
        if isinstance(reply, TileError):
            raise ExecutorError(reply.message, fix=reply.fix)
        return reply  # type: ignore[no-any-return]

    def _has_lost_scheduler(self) -> bool:
        return getattr(getattr(self._executor, "_client", None), "status", "running") != "running"

    def _result(self, task: concurrent.futures.Future[Any]) -> Any:
        """Other executors fail a task whose worker is lost. Dask would keep it until another worker came."""
        workers, alone = getattr(getattr(self._executor, "_client", None), "nthreads", None), 0
        while not concurrent.futures.wait([task], _MOMENT_SECONDS).done:
            self._waiting()
            alone = alone + 1 if workers and not workers() else 0
            if alone > _MOST_MOMENTS_ALONE:
                raise ConnectionError("Dask has no worker")
        return task.result()


def _unconnected() -> ExecutorError:
    fix = "check the scheduler and any tunnel to it, and then make a new Client and give it to --on or run_on"
    return ExecutorError("Dask's client is not connected to its scheduler", fix=fix)


def _toolchain(target: Target) -> str | None:
    """A driver loads what any NVRTC of its own major version builds."""
    with contextlib.suppress(TileError):
        version = backend_for(target).version()
        return version.partition(".")[0] if target.kind == "cuda" else version
    return None


def _destination(target: str | None) -> Destination:
    """It also readies this process for the runs to come."""
    with contextlib.suppress(TileError):
        importlib.import_module("tilelang_core").alias()
    resolved = resolve(target)
    on_gpu = resolved.is_gpu and devices.is_present(resolved.kind)
    if on_gpu:
        worker.warm(simulates=True)
    return Destination(socket.gethostname(), str(resolved), "cuda" if on_gpu else "cpu", _toolchain(resolved))
