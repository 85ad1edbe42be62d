"""A compiled kernel: what it is, how it was compiled, and how it is called."""

from __future__ import annotations

import abc
import copy
import linecache
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self

import torch
from torch.compiler import is_dynamo_compiling

from ... import ir
from ...errors import TileError
from ...hardware import occupancy
from ...hardware.target import Target
from ...passes.records import LayoutChoice, PipelineRecord, Remark, Step
from ...targets.backends import Origin, Resources
from ..launch import binding, codegen, devices, grids
from ..launch.binding import Bound
from ..launch.blame import at_caller, entry_point, shortened
from ..launch.codegen import MISS
from ..launch.executable import Dispatcher, LaunchShape, Rehearsal
from ..launch.plan import KernelParam, Program, Traits
from . import cache, planning
from .scope import OBSERVER, observe
from .targets import nearest_card, simulates_calls
from .variants import Request, Variant

#: A kernel for the CPU is simulated as it would run on this GPU.
SIMULATED = "sm_90a"


class CompiledKernel(abc.ABC):
    """The part of `JITKernel` that checks, trials and timers need. The rest of it calls them in its turn."""

    #: If it suits whichever of several GPUs holds its tensors: the same kernel for each, by index.
    _for_gpus: dict[int, Self] | None = None

    def _build(self, prim_func: Any, request: Request, outputs: Sequence[int], given: Mapping[str, Any]) -> Self:
        self.prim_func, self._request, self._given = prim_func, request, given
        self._func = request.func  #: The IR of the program as it was written.
        #: The lines of the files that it was written in, as they were then.
        self.source_files = {name: linecache.getlines(name) for name in {name for name, _ in request.places} if name}
        self._signature = planning.signature_of(request.func, outputs, request.places)
        self._shown = Variant(request, Traits())
        if self._shown.plan is not None and not request.stands_in:
            grids.check_plan(self._signature, self._shown.plan, request.target.arch)
        self._variants = {Traits(): self._shown}
        self._lock = threading.Lock()
        self._dispatcher = Dispatcher(self._signature, request.target.kind, request.target.arch, self._program)
        return self

    # What it is

    @property
    def name(self) -> str:
        return self._signature.name

    @property
    def target(self) -> Target:
        return self._request.target

    @property
    def key(self) -> str:
        """Equal for kernels that have the same code and are called in the same way."""
        rewritten = self._variants[Traits()].text if self._request.callback else None
        return cache.digest(self._request.key, self._signature.outputs, rewritten)

    @property
    def params(self) -> list[KernelParam]:
        """All the parameters, outputs included."""
        return list(self._signature.params)

    @property
    def out_idx(self) -> list[int]:
        return list(self._signature.outputs)

    @property
    def sizes(self) -> list[str]:
        """The names of the run-time sizes."""
        return list(self._signature.sizes)

    @property
    def pass_configs(self) -> dict[str, Any]:
        return dict(self._request.configs)

    @property
    def runnable(self) -> bool:
        """Whether this machine can run it."""
        kind = self.target.kind
        return kind == "cpu" or (devices.is_present(kind) and not self._misfit(devices.gpu_arch()))

    def _misfit(self, card: str) -> str | None:
        """Why a GPU of this architecture cannot run it."""
        if not devices.runs_source(card, self.target.arch):
            return f"{self.name} was compiled for {self.target.arch}, which this GPU ({card}) cannot run"
        needed = max((shared for _, shared in self.block_sizes.values()), default=0)
        if needed > (limit := nearest_card(card).shared_bytes):
            return f"{self.name} takes {needed:,} bytes of shared memory, and this GPU ({card}) has {limit:,}"
        return None

    @property
    def is_simulated(self) -> bool:
        """Whether calls go through the simulator, as on the CPU they do for a kernel that depends on its threads."""
        return self._shown.plan is None

    # How it was compiled

    @property
    def trace(self) -> list[Step]:
        """The passes in order, each with the program that it left."""
        return self._shown.compilation.trace

    @property
    def layouts(self) -> dict[str, LayoutChoice]:
        return self._shown.compilation.layouts

    @property
    def pipelines(self) -> list[PipelineRecord]:
        return self._shown.compilation.pipelines

    @property
    def remarks(self) -> list[Remark]:
        """What was chosen or declined, and why; also in the variants that calls have needed so far."""
        variants = list(self._variants.values()) if self._shown.traits == Traits() else [self._shown]
        return list(dict.fromkeys(remark for variant in variants for remark in variant.remarks))

    def get_kernel_source(self, kernel_only: bool = True) -> str:
        return self._shown.text if kernel_only else f"{self._shown.text}\n{self.get_host_source()}"

    @property
    def kernel_source(self) -> str:
        return self._shown.text

    @property
    def source_origins(self) -> list[Origin]:
        """For each line of the source, the file and line that it came from."""
        return self._shown.origins or self.trace[0].listing.origins

    def get_host_source(self) -> str:
        """The Python that launches the kernel, once its arguments are checked."""
        plan, device = self._shown.plan, Rehearsal(self.target.arch, 1)
        return codegen.host_source(self._signature, plan, device, device) if plan else ""

    host_source = property(get_host_source)

    @property
    @entry_point
    def binary(self) -> bytes:
        """The cubin, hsaco or host code, built on first use."""
        return self._shown.binary().data

    @property
    @entry_point
    def ptx(self) -> str | None:
        return self._shown.binary().ptx

    @property
    def sass(self) -> str | None:
        """The machine code as text, or None if no disassembler is installed."""
        data = self.binary
        try:
            return self._shown.backend.disassemble(data)
        except TileError:
            return None

    @entry_point
    def marked_listing(self, language: str) -> str:
        """The "ptx" or "sass" of a CUDA kernel's second build, with markers that name lines of `kernel_source`."""
        binary = self._shown.binary_with_lines()
        return (binary.ptx or "") if language == "ptx" else self._shown.backend.disassemble(binary.data)

    @property
    @entry_point
    def resources(self) -> dict[str, Resources]:
        """The registers and spills of each device function, by its name."""
        return self._shown.binary().resources

    @property
    def block_sizes(self) -> dict[str, tuple[int, int]]:
        """The threads and the bytes of shared memory of a block of each device function, by its name."""
        launches = self._shown.plan.launches if self._shown.plan and self.target.is_gpu else []
        return {launch.symbol: (launch.threads, launch.shared_bytes) for launch in launches}

    def occupancy(self) -> dict[str, occupancy.Occupancy]:
        """How many blocks of each device function fit on a multiprocessor. It needs no GPU."""
        launches = self._shown.plan.launches if self._shown.plan and self.target.is_gpu else []
        used = {launch.symbol: self.resources.get(launch.symbol, Resources()).registers for launch in launches}
        return {
            launch.symbol: occupancy.occupancy(self.target, launch.threads, used[launch.symbol], launch.shared_bytes)
            for launch in launches
        }

    # Running

    def __call__(self, *args: Any) -> Any:
        if is_dynamo_compiling():  # It would trace into the launcher. `custom_op` puts a kernel in its graph.
            return torch.compiler.disable(self.__call__)(*args)
        try:
            if (observer := OBSERVER.get()) is not None:
                with observe(None):
                    return observer.call(self, args)
            result = self._dispatcher.attempt(args)
            if result is not MISS:
                return result
            if self._simulates_call(args):
                return self.simulate(*args)
            if (suited := self._suited_to(args)) is not self:
                return suited(*args)
            if not self.is_simulated:
                return self._dispatcher.call(args)
            bound = self._dispatcher.bind(args, "cpu")
            self.run(bound)
            return self.result(bound)
        except TileError as error:
            shortened(error)
            raise

    def _simulates_call(self, values: Iterable[Any]) -> bool:
        return self.target.is_gpu and simulates_calls() and all(getattr(each, "is_cpu", True) for each in values)

    def _suited_to(self, args: Sequence[Any]) -> Self:
        index = next((each.device.index for each in args if getattr(each, "is_cuda", False)), None)
        if self._for_gpus is None or index is None or not devices.is_supported(card := devices.gpu_arch(index)):
            return self
        if (target := nearest_card(card)) is self.target:
            return self
        if index not in self._for_gpus:
            self._for_gpus[index] = self._compile(self.prim_func, target=target, **self._given)
        return self._for_gpus[index]

    @abc.abstractmethod
    def simulate(self, *args: Any) -> Any:
        """What a call returns, from the simulator and with its checks."""

    @entry_point
    def bind(self, *args: Any) -> Bound:
        """Check a call and allocate its outputs. Gives the value of every parameter and run-time size, by name."""
        return self._dispatcher.bind(args)

    @entry_point
    def runner(self, bound: Mapping[str, Any]) -> Callable[[], Any]:
        """A function that launches a bound call at the least cost. Its tensors may be swapped for like ones first."""
        return self._dispatcher.runner(bound)

    @entry_point
    def run(self, bound: Mapping[str, Any]) -> None:
        self.runner(bound)()

    def result(self, bound: Mapping[str, Any]) -> Any:
        """What the call returns."""
        return binding.result(self._signature, bound)

    @entry_point
    def variant(self, bound: Mapping[str, Any]) -> Self:
        """This kernel, but showing the source, trace and remarks of the variant that a bound call uses."""
        kernel = copy.copy(self)
        kernel._shown = self._variant_for(self._dispatcher.traits(bound))
        return kernel

    @entry_point
    def launches(self, bound: Mapping[str, Any]) -> list[LaunchShape]:
        """The launches that a bound call makes. It needs no GPU."""
        if (plan := self._variant_for(self._dispatcher.traits(bound)).plan) is None:
            return []
        signature, device = self._signature, Rehearsal(self.target.arch, self._multiprocessors())
        host = codegen.host_function(signature, plan, device, device)
        host(*(binding.address(bound[name]) for name in signature.names))
        return device.launches

    def _multiprocessors(self) -> int:
        count = devices.device_for(self.target.kind).multiprocessors if self.runnable else None
        return count or self.target.multiprocessors

    @entry_point
    def program(self, bound: Mapping[str, Any] | None = None) -> Program:
        """The variant for a bound call, by default the usual one, as plain data for an `Executable`."""
        traits = self._shown.traits if bound is None else self._dispatcher.traits(bound)
        return self._program(traits, self._dispatcher.device({}) if self.runnable else None)

    @entry_point
    def start_building(self) -> Future[Any]:
        """Start the device's compiler on a thread, for the binary that this machine will need. It ends with that."""
        device = self._dispatcher.device({}) if self.runnable else None
        return self._shown.building(self._arch_for(device))

    def _variant_for(self, traits: Traits) -> Variant:
        with self._lock:
            if traits not in self._variants:
                self._variants[traits] = Variant(self._request, traits)
            return self._variants[traits]

    def _arch_for(self, device: devices.Device | None) -> str:
        arch = self.target.arch
        if device is None or self.target.kind == "cpu":
            return arch
        if misfit := self._misfit(device.arch):
            raise at_caller(misfit, fix='compile with target="auto", or use kernel.simulate(...)')
        return arch if devices.runs_binary(device.arch, arch) else device.arch.rstrip("a")

    def _program(self, traits: Traits, device: devices.Device | None) -> Program:
        kind, arch = self.target.kind, self._arch_for(device)
        variant = self._variant_for(traits)
        if variant.plan is None:
            raise at_caller(f"{self.name} runs in the simulator on the CPU, so it has no compiled program")
        processor = variant.backend.version() if kind == "cpu" else ""
        return Program(kind, arch, self._signature, traits, variant.plan, variant.binary(arch).data, processor)

    # Related kernels

    @abc.abstractmethod
    def _compile(self, prim_func: Any, **settings: Any) -> Self:
        """A kernel for another program or target, through the memory cache."""

    def _as_gpu_kernel(self, edited: ir.PrimFunc | None = None) -> Self:
        """What the simulator runs for this kernel, or for an edited program with its options."""
        if self.target.is_gpu:
            return self if edited is None else self._compile(edited, target=self.target, **self._given)
        func = self.prim_func if edited is None else edited
        return self._compile(func, target=SIMULATED, stands_in=True, **self._given)
