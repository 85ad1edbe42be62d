"""The steps of a search: compiling the candidates, giving each its inputs, and running, checking and timing it."""

from __future__ import annotations

import functools
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from .._waiting import result_of
from ..errors import TileError
from ..language import dtype
from . import devices, elements, worker, worker_memory
from .binding import Bound
from .comparison import torch_assert_close
from .kernel import JITKernel
from .plan import Program
from .scope import observe
from .supply import TensorSupplyType, supply
from .timing import do_bench
from .worker_memory import Arrangement


def as_tile_error(error: Exception) -> TileError:
    """The user's own exception, such as an `assert` on a tile size, at the line that raised it."""
    if isinstance(error, TileError):
        return error
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    where = (trace.tb_frame.f_code.co_filename, trace.tb_lineno) if trace else (None, None)
    wrapped = TileError(f"{type(error).__name__}: {error}".rstrip(": "), *where)
    wrapped.__cause__ = error
    return wrapped


def compile_all(builders: Iterable[Callable[[], JITKernel]]) -> Iterator[JITKernel | TileError]:
    """The kernel of each builder in order, with its binary built, or why there is none.

    The passes are Python, so they run here, and stop a kernel that cannot fit before the device's compiler sees it.
    That compiler runs outside Python's lock, on as many threads as there are cores.
    """

    def build(kernel: JITKernel) -> JITKernel:
        kernel.binary  # noqa: B018
        return kernel

    def finished(task: Future[JITKernel]) -> JITKernel | TileError:
        try:
            return result_of(task)
        except Exception as error:
            return as_tile_error(error)

    pool, pending = ThreadPoolExecutor(os.cpu_count(), "tile-compile"), deque[Future[JITKernel]]()
    try:
        for builder in builders:
            try:
                with observe(None):
                    pending.append(pool.submit(build, builder()))
            except Exception as error:
                pending.append(Future())
                pending[-1].set_exception(error)
            while pending and pending[0].done():
                yield finished(pending.popleft())
        yield from map(finished, pending)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


@dataclass(frozen=True)
class ProfileArgs:
    """How candidates are fed, checked and timed. `warmup` and `rep` are milliseconds, and `timeout` is seconds."""

    warmup: float = 25
    rep: float = 100
    timeout: float = 100
    supply_type: TensorSupplyType = TensorSupplyType.Auto
    ref_prog: Callable[..., Any] | None = None
    supply_prog: Callable[..., Any] | None = None
    rtol: float = 0.01
    atol: float = 0.01
    max_mismatched_ratio: float = 0.01
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None
    cache_input_tensors: bool = False  #: Accepted for compatibility: candidates always share their inputs.
    backend: str = "event"
    early_stop: bool = False
    early_stop_factor: float = 2.0

    @property
    def checks(self) -> bool:
        return self.ref_prog is not None and not self.skip_check

    def timing(self, best: float | None = None) -> dict[str, Any]:
        baseline = best * self.early_stop_factor if best and self.early_stop else None
        return {"warmup": self.warmup, "rep": self.rep, "backend": self.backend, "early_stop_baseline": baseline}

    @property
    def timing_timeout(self) -> float:
        return 10 * self.timeout + (self.warmup + self.rep) / 1000  # Timing repeats even the slowest kernel.


def _listed(values: Any) -> list[Any]:
    return [] if values is None else list(values) if isinstance(values, list | tuple) else [values]


def _assert_written(name: str, result: torch.Tensor, reference: torch.Tensor) -> None:
    """The share of elements that may differ is for rounding. It must not let a tile that misses the edge win."""
    if count := int((result.float().isnan() & ~reference.to(result.device).float().isnan()).sum()):
        raise AssertionError(f"{count} elements of {name} are NaN or were never written")


class Problem:
    """The inputs and the right answer, which all candidates with the same parameters share."""

    def __init__(self, kernel: JITKernel, profile: ProfileArgs, given: Sequence[Any] | None) -> None:
        self.profile = profile
        self.names = [param.name for param in kernel.params if not param.is_output]
        self.bound = kernel.bind(*(self._inputs(kernel) if given is None else given))
        for param in kernel.params:
            if param.is_output:
                elements.poison(self.bound[param.name])

    def _inputs(self, kernel: JITKernel) -> list[Any]:
        params = [param for param in kernel.params if not param.is_output]
        if self.profile.supply_prog is not None:
            return _listed(self.profile.supply_prog([replace(each, dtype=dtype(each.dtype)) for each in params]))
        if kernel.sizes or any(param.kind == "pointer" for param in params):
            raise TileError(
                f"inputs cannot be generated for {kernel.name}, which has run-time sizes or pointers",
                fix="tune inside `with set_autotune_inputs(...)`, or give a supply_prog",
            )
        device = devices.torch_type(kernel.target.kind) if kernel.runnable else "cpu"
        return [supply(param, self.profile.supply_type, device=device) for param in params]

    def _call_reference(self) -> tuple[Bound, Callable[[], Any]]:
        assert self.profile.ref_prog is not None
        copies = worker_memory.copies_of({name: self.bound[name] for name in self.names})
        return copies, functools.partial(self.profile.ref_prog, *copies.values())

    @functools.cached_property
    def expected(self) -> tuple[list[Any], Bound]:
        """What the reference returns, and its inputs as it left them."""
        copies, call = self._call_reference()
        return _listed(call()), copies

    def reference_latency(self) -> float:
        device = worker_memory.device_of(self.bound)
        return float(do_bench(self._call_reference()[1], device=device, **self.profile.timing()))

    def check(self, kernel: JITKernel, results: Bound) -> None:
        """The reference gives the outputs, or else every tensor that the kernel writes, or it works in place."""
        profile, (expected, inputs) = self.profile, self.expected
        written = [param.name for param in kernel.params if param.is_tensor and (param.written or param.is_output)]
        names = [kernel.params[position].name for position in kernel.out_idx] or written
        names = written if len(names) < len(expected) == len(written) else names
        expected = expected or [inputs[name] for name in names if name in inputs]
        try:
            if profile.manual_check_prog is not None:
                profile.manual_check_prog([results[name] for name in names], expected)
                return
            if len(expected) != len(names):
                raise AssertionError(f"the kernel gives {len(names)} results and the reference {len(expected)}")
            for name, reference in zip(names, expected, strict=True):
                if reference is not None:
                    tolerances = {key: getattr(profile, key) for key in ("rtol", "atol", "max_mismatched_ratio")}
                    torch_assert_close(results[name], reference, base_name=name, ref_name="the reference", **tolerances)
                    _assert_written(name, results[name], reference)
        except AssertionError as error:
            raise TileError(f"the result differs from the reference: {str(error).strip()}") from None

    def measure(self, kernel: JITKernel, best: float | None) -> float:
        """Run, check and time a candidate on this machine."""
        profile = self.profile
        if not worker.can_try(kernel, self.bound):
            copies = worker_memory.copies_of(self.bound)
            kernel.run(copies)
            if profile.checks:
                self.check(kernel, copies)
            return float(
                do_bench(kernel.runner(copies), device=worker_memory.device_of(copies), **profile.timing(best))
            )
        program = kernel.program(self.bound)
        with worker.Trial(self.bound) as trial:
            if (results := trial.run(program, profile.timeout, profile.checks)) is not None:
                self.check(kernel, results)
            return trial.time(program, profile.timing_timeout, **profile.timing(best))

    @functools.cached_property
    def parcel(self) -> Parcel:
        return Parcel.of(self.bound)


class Parcel(NamedTuple):
    """A bound call as data that any executor can carry."""

    arrangement: Arrangement
    data: np.ndarray[Any, Any]

    @staticmethod
    def of(bound: Mapping[str, Any]) -> Parcel:
        arrangement = Arrangement.of(bound)
        block = torch.zeros(arrangement.size, dtype=torch.uint8)
        arrangement.fill(block, bound)
        return Parcel(arrangement, block.numpy())

    def open(self, device: Any = "cpu") -> Bound:
        # torch's own allocation starts on 64 bytes, so the tensors are aligned as they were.
        return self.arrangement.bound(torch.tensor(self.data).to(device))


def measure_elsewhere(
    program: bytes, inputs: Parcel, timeouts: tuple[float, float], timing: dict[str, Any], results: Sequence[str]
) -> tuple[float, Parcel] | TileError:
    """What an executor runs for each candidate, in its own machine's worker. Gives the latency and these tensors."""
    try:
        with worker.Trial(inputs.open()) as trial:
            after = trial.run(Program.from_bytes(program), timeouts[0], bool(results)) or {}
            latency = trial.time(Program.from_bytes(program), timeouts[1], **timing)
    except TileError as error:
        return error.with_traceback(None)
    return latency, Parcel.of({name: after[name] for name in results})
