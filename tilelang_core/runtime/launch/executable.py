"""Runs compiled kernels: chooses the device and the variant for a call, and keeps a fast path for the next one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from . import binding, codegen, devices
from .binding import Bound
from .blame import at_caller, entry_point
from .devices import Device, Launcher, Module
from .plan import KernelParam, Launch, Program, Signature, Traits
from .writes import note_writes

#: Each kind of call adds a launcher to a chain, which starts afresh when it is this long.
_LONGEST_CHAIN = 8


def _miss(args: Sequence[Any]) -> Any:
    return codegen.MISS


class Dispatcher:
    """The launching half of a kernel. `program_for` gives the variant for some traits, built for a device."""

    def __init__(
        self, signature: Signature, kind: str, arch: str, program_for: Callable[[Traits, Device], Program]
    ) -> None:
        self.signature, self.kind, self.arch, self._program_for = signature, kind, arch, program_for
        #: Does a whole call that is like an earlier one, given the tuple of its arguments, or returns `MISS`.
        self.attempt: codegen.Call = _miss
        self._hosts: dict[tuple[Traits, Device], Callable[..., None]] = {}
        self._chained: set[Any] = set()
        self._lock = threading.RLock()

    def bind(self, args: Sequence[Any], device_type: str | None = None) -> Bound:
        """Check a call. Without a `device_type` its tensors may be on any one device."""
        accepted = binding.accept(self.signature, args)
        if device_type is None:
            tensors = [value for value in accepted.values() if isinstance(value, torch.Tensor)]
            usual = devices.torch_type(self.kind) if devices.is_present(self.kind) else "cpu"
            device_type = tensors[0].device.type if tensors else usual
        where = binding.device_of(accepted, device_type, "this call")
        return binding.complete(self.signature, accepted, where or torch.device(device_type))

    def device(self, bound: Mapping[str, Any]) -> Device:
        if not devices.is_present(self.kind):
            raise at_caller(
                f"{self.signature.name} was compiled for {self.arch}, and torch finds no such GPU here",
                fix='use kernel.simulate(...) on CPU tensors (a loaded kernel cannot), or compile with target="cpu"',
            )
        purpose = f"a kernel for {'cpu' if self.kind == 'cpu' else self.arch}"
        return devices.device_for(self.kind, binding.device_of(bound, devices.torch_type(self.kind), purpose))

    def traits(self, bound: Mapping[str, Any]) -> Traits:
        return self.relevant(binding.traits_of(self.signature, bound))

    def relevant(self, traits: Traits) -> Traits:
        return Traits(wide=traits.wide) if self.kind == "cpu" else traits

    def runner(self, bound: Mapping[str, Any]) -> Callable[[], None]:
        """A function that launches a bound call, which is checked now and not at each launch."""
        signature = self.signature
        binding.check_again(signature, bound)
        host, modified = self._host(self.traits(bound), self.device(bound)), binding.modified(signature, bound)
        values = [binding.address(bound[name]) for name in signature.names]

        def run() -> None:
            note_writes(modified, signature.name)
            host(*values)

        vars(run)["tensors"] = list(bound.values())  # The addresses are good only while these live.
        return run

    def _host(self, traits: Traits, device: Device) -> Callable[..., None]:
        with self._lock:
            if (traits, device) not in self._hosts:
                program = self._program_for(traits, device)
                host = codegen.host_function(self.signature, program.plan, device, device.load(program))
                self._hosts[traits, device] = host
            return self._hosts[traits, device]

    def call(self, args: Sequence[Any]) -> Any:
        """Do any call, with every check, and prepare for more like it."""
        accepted = binding.accept(self.signature, args)
        device = self.device(accepted)
        bound = binding.complete(self.signature, accepted, device.torch_device)
        traits = binding.traits_of(self.signature, bound)
        host = self._host(self.relevant(traits), device)
        note_writes(binding.modified(self.signature, accepted), self.signature.name)
        host(*(binding.address(bound[name]) for name in self.signature.names))
        self._chain(bound, traits, device, host)
        return binding.result(self.signature, bound)

    def _chain(self, bound: Bound, traits: Traits, device: Device, host: Callable[..., None]) -> None:
        forms = [getattr(bound[param.name], "dtype", type(bound[param.name])) for param in self.signature.inputs]
        key = (traits, device, *forms)
        with self._lock:
            if key in self._chained:
                return
            if len(self._chained) == _LONGEST_CHAIN:
                self.attempt, self._chained = _miss, set()
            self.attempt = codegen.CallWriter(self.signature, bound, traits, device).write(host, self.attempt)
            self._chained.add(key)


def in_order_of_choice(programs: Iterable[Program]) -> list[Program]:
    """A call takes the first that serves it: the least general variant, for the latest architecture."""

    def generality(program: Program) -> tuple[bool, bool, int]:
        traits = program.traits
        return traits.wide, traits.aliased, len(traits.misaligned) + len(traits.ragged)

    return sorted(sorted(programs, key=lambda program: (program.arch, program.kind), reverse=True), key=generality)


class Executable:
    """Runs the programs of one kernel, which may differ in variant and in target.

    For a GPU it needs neither the compiler nor TVM.
    """

    def __init__(self, program: Program, *others: Program) -> None:
        if not all(isinstance(each, Program) for each in (program, *others)):
            raise at_caller("Executable takes programs", fix="use kernel.program(), or tilelang.load(path) for a file")
        self.program, self.programs, self._signature = program, (program, *others), program.signature
        if any(other.signature != program.signature for other in others):
            raise at_caller("these programs are not all of one kernel", fix="give each kernel an Executable")
        self._dispatchers = {
            kind: Dispatcher(self._signature, kind, ", ".join(self._targets(kind)), partial(_choose, programs))
            for kind in dict.fromkeys(_driver(each) for each in self.programs)
            if (programs := in_order_of_choice(each for each in self.programs if _driver(each) == kind))
        }
        self._dispatcher = self._dispatchers[_driver(program)]  #: That of the latest call.

    def _targets(self, kind: str | None = None) -> list[str]:
        programs = (each for each in self.programs if kind in (None, _driver(each)))
        return list(dict.fromkeys("cpu" if each.kind == "cpu" else each.arch for each in programs))

    targets = property(_targets, doc="The architectures that it has code for.")

    @property
    def name(self) -> str:
        return self._signature.name

    @property
    def params(self) -> list[KernelParam]:
        """All the parameters, outputs included."""
        return list(self._signature.params)

    def __repr__(self) -> str:
        inputs = ", ".join(param.name for param in self._signature.inputs)
        return f"<Executable {self.name}({inputs}) for {', '.join(self.targets)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Executable, self.programs

    def __deepcopy__(self, memo: dict[int, Any]) -> Executable:
        return Executable(*self.programs)

    def _dispatcher_for(self, values: Iterable[Any]) -> Dispatcher:
        """The CPU's code takes tensors on the CPU, and that for this machine's kind of GPU takes the rest."""
        if len(self._dispatchers) == 1:
            return self._dispatcher
        places = [each.device for each in values if isinstance(each, torch.Tensor | np.ndarray)]
        kinds = ("cpu", "cuda", "hip") if places and str(places[0]) == "cpu" else ("cuda", "hip", "cpu")
        usable = (self._dispatchers[kind] for kind in kinds if kind in self._dispatchers and devices.is_present(kind))
        return next(usable, self._dispatcher)

    @entry_point
    def __call__(self, *args: Any) -> Any:
        result = self._dispatcher.attempt(args)
        if result is not codegen.MISS:
            return result
        dispatcher = self._dispatcher = self._dispatcher_for(args)
        return dispatcher.call(args)

    @entry_point
    def bind(self, *args: Any) -> Bound:
        return self._dispatcher_for(args).bind(args)

    @entry_point
    def run(self, bound: Mapping[str, Any]) -> None:
        self._dispatcher_for(bound.values()).runner(bound)()


def _driver(program: Program) -> str:
    return "cuda" if program.kind == "cutedsl" else program.kind


def _choose(programs: Sequence[Program], traits: Traits, device: Device) -> Program:
    name = programs[0].signature.name
    if not (runnable := [program for program in programs if device.runs(program)]):
        built = ", ".join(sorted({program.processor or program.arch for program in programs}))
        if device.arch == "cpu":
            raise at_caller(f"{name} was built for another processor ({built})", "compile it on a machine like this")
        raise at_caller(
            f"{name} was built for {built}, but the GPU is {device.arch}",
            fix=f'build it for this GPU too: kernel.export(path, targets=[..., "{device.arch}"])',
        )
    for program in runnable:
        if program.traits.covers(traits):
            return program
    raise at_caller(
        f"this build of {name} cannot take these arguments, since {traits}",
        fix="build it for arguments like these: kernel.export(path, examples=[arguments]), "
        "or kernel.program(kernel.bind(*arguments))",
    )


class LaunchShape(NamedTuple):
    """One launch that a call would make."""

    name: str
    grid: tuple[int, int, int]
    threads: int
    shared_bytes: int
    cluster: tuple[int, ...]


class Rehearsal(Device, Module):
    """A device that only notes what is launched."""

    torch_device = torch.device("meta")

    def __init__(self, arch: str, multiprocessors: int) -> None:
        self.arch, self.multiprocessors = arch, multiprocessors
        self.launches: list[LaunchShape] = []

    def load(self, program: Program) -> Module:
        return self

    def tensor_map_encoder(self, dtype: str, box: Sequence[int], swizzle: int, *window: int) -> Callable[..., bytes]:
        return lambda *measures: b""

    def launcher(self, launch: Launch) -> Launcher:
        details = launch.threads, launch.shared_bytes, tuple(launch.cluster)
        return lambda x, y, z, *values: self.launches.append(LaunchShape(launch.symbol, (x, y, z), *details))
