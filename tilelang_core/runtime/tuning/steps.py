"""The steps of a search: compiling the candidates, giving each its inputs, and running, checking and timing it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from ... import ir
from ...errors import TileError
from ...language import dtype
from ...targets.waiting import result_of
from ..checking.calling import inputs_of, written_tensors
from ..checking.reference import Reference, returned_names
from ..checking.supply import TensorSupplyType, generate, prepare
from ..checking.swaps import exposing_swaps
from ..checking.tolerance import Limits
from ..jit.kernel import JITKernel
from ..launch import devices, tensors
from ..launch.binding import Bound
from ..launch.plan import Program
from ..launch.tensors import listed
from ..timing.timer import do_bench
from ..trials import worker, worker_memory
from ..trials.worker_memory import Arrangement
from .workshop import Builder, Workshop, cores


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


def compile_all(builders: Iterable[Builder], workshop: Workshop | None = None) -> Iterator[JITKernel | TileError]:
    """The kernel of each builder in order, with its binary built, or why there is none.

    A `workshop` runs the passes of a GPU's kernels on every core. They stop one that cannot fit before the device's
    compiler sees it. That compiler runs outside Python's lock, on as many threads as there are cores.
    """

    def build(kernel: JITKernel) -> JITKernel:
        kernel.binary  # noqa: B018
        return kernel

    def finished(task: Future[JITKernel]) -> JITKernel | TileError:
        try:
            return result_of(task)
        except Exception as error:
            return as_tile_error(error)

    pool, pending = ThreadPoolExecutor(cores(), "tile-compile"), deque[Future[JITKernel]]()
    builders, shop = list(builders), workshop or Workshop()
    try:
        for builder in builders if workshop else ():
            shop.prepare(builder)
        for builder in builders:
            try:
                pending.append(pool.submit(build, shop.build(builder)))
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
    rtol: float | None = None
    atol: float | None = None
    max_mismatched_ratio: float | None = None
    skip_check: bool = False
    manual_check_prog: Callable[..., Any] | None = None
    cache_input_tensors: bool = False  #: Accepted for compatibility: candidates always share their inputs.
    backend: str = "event"
    early_stop: bool = False
    early_stop_factor: float = 2.0

    @property
    def checks(self) -> bool:
        return self.ref_prog is not None and not self.skip_check

    @property
    def limits(self) -> Limits:
        return Limits.of_upstream(self.rtol, self.atol, self.max_mismatched_ratio)

    def timing(self, best: float | None = None) -> dict[str, Any]:
        baseline = best * self.early_stop_factor if best and self.early_stop else None
        lengths = {"warmup": self.warmup, "rep": self.rep, "early_stop_baseline": baseline}
        return {**lengths, "backend": self.backend, "return_mode": "median"}  # One stall of the host spoils a mean.

    @property
    def timing_timeout(self) -> float:
        return 10 * self.timeout + (self.warmup + self.rep) / 1000  # Timing repeats even the slowest kernel.


def sizing_scalars(kernel: JITKernel) -> list[str]:
    """The scalar arguments on which a grid or a loop's length may depend. They are run-time sizes in all but name."""
    func = kernel._func
    on_host = [stmt.value for stmt in ir.statements(func.body) if type(stmt) is ir.Bind]
    sizing = set(ir.variables([*on_host, *(list(each.grid) for each in ir.kernels(func))]))
    for stmt in reversed(list(ir.walk(func.body))):
        if type(stmt) in (ir.For, ir.While) or (type(stmt) is ir.Bind and stmt.var in sizing):
            sizing |= set(ir.variables(list(ir.own_exprs(stmt))))
    names = {name.name for name in sizing}
    return [each.name for each in kernel.params if each.kind == "scalar" and "int" in each.dtype and each.name in names]


class Problem:
    """The inputs and the right answer, which all candidates with the same parameters share."""

    def __init__(self, kernel: JITKernel, profile: ProfileArgs, given: Sequence[Any] | None) -> None:
        self.profile = profile
        bound = kernel.bind(*(self._inputs(kernel) if given is None else given))
        self.written = [param.name for param in written_tensors(kernel, bound)]
        changes_inputs = any(param.written and not param.is_output for param in kernel.params)
        self.bound = worker_memory.copies_of(bound) if changes_inputs else bound
        takes = [param.name for param in inputs_of(kernel, profile.ref_prog, prefers_all=profile.ref_prog is not None)]
        prepare(kernel, self.bound, takes, self.written if given is None and profile.supply_prog is None else ())
        self.reference = profile.ref_prog and Reference(profile.ref_prog, self.bound, takes, profile.limits)
        if self.reference and profile.checks:
            for name in self.reference.already_right(kernel):
                tensors.clear(self.bound[name])

    def _inputs(self, kernel: JITKernel) -> list[Any]:
        params = kernel._signature.inputs
        if self.profile.supply_prog is not None:
            return listed(self.profile.supply_prog([replace(each, dtype=dtype(each.dtype)) for each in params]))
        if kernel.sizes or any(param.kind == "pointer" for param in params):
            raise TileError(
                f"inputs cannot be generated for {kernel.name}, which has run-time sizes or pointers",
                fix="tune inside `with set_autotune_inputs(...)`, or give a supply_prog",
            )
        device = devices.torch_type(kernel.target.kind) if kernel.runnable else "cpu"
        kind = self.profile.supply_type
        inputs = {param.name: generate(kernel, param, {}, device, kind, place) for place, param in enumerate(params)}
        if self.profile.checks and (function := self.profile.ref_prog):
            takes = [param.name for param in inputs_of(kernel, function, prefers_all=True)]
            inputs, _ = exposing_swaps(kernel, inputs, inputs, function, takes)
        return list(inputs.values())

    def reference_latency(self) -> float:
        assert self.reference
        inputs = tensors.copied(self.reference.inputs, self.reference.inputs)
        call = functools.partial(self.reference.function, *inputs.values())
        return float(do_bench(call, device=worker_memory.device_of(self.bound), **self.profile.timing()))

    def check(self, kernel: JITKernel, after: Bound) -> None:
        if not self.reference or self.profile.skip_check:
            return
        results = {name: after[name] for name in self.written}
        if self.profile.manual_check_prog is None:
            complaints = self.reference.complaints(kernel, results)
        else:
            returned, left = self.reference.answer()
            expected = listed(returned) or [left[name] for name in self.written if name in left]
            names = returned_names(kernel, self.written, len(expected))
            try:
                complaints = []
                self.profile.manual_check_prog([results[name] for name in names], expected)
            except AssertionError as error:
                complaints = [f"the result differs from the reference: {str(error).strip()}"]
        if complaints:
            raise TileError(complaints[0])

    def measure(self, kernel: JITKernel, timing: dict[str, Any] | None) -> tuple[float | None, Bound]:
        """Run and check a candidate on this machine. Gives its time, if there is a `timing`, and what it left."""
        profile = self.profile
        if not worker.can_try(kernel, self.bound):
            after = worker_memory.copies_of(self.bound)
            kernel.run(after)
            self.check(kernel, after)
            if timing is None:
                return None, after
            runner = kernel.runner(worker_memory.copies_of(self.bound))
            return float(do_bench(runner, device=worker_memory.device_of(after), **timing)), after
        program = kernel.program(self.bound)
        with worker.Trial(self.bound) as trial:
            after = trial.run(program, profile.timeout, not profile.skip_check) or {}
            self.check(kernel, after)
            return None if timing is None else trial.time(program, profile.timing_timeout, **timing), after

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
    program: bytes, inputs: Parcel, timeouts: tuple[float, float], timing: dict[str, Any] | None, results: Sequence[str]
) -> tuple[float | None, Parcel] | TileError:
    """What an executor runs for each candidate, in its own machine's worker. Gives the latency and these tensors."""
    try:
        with worker.Trial(inputs.open()) as trial:
            after = trial.run(Program.from_bytes(program), timeouts[0], bool(results)) or {}
            latency = None if timing is None else trial.time(Program.from_bytes(program), timeouts[1], **timing)
    except TileError as error:
        return error.with_traceback(None)
    return latency, Parcel.of({name: after[name] for name in results})
