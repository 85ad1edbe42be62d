"""What every back end offers, and the plain data that it returns."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ..errors import TileError
    from ..hardware.target import Target
    from ..passes.driver import Compilation, Pass

Origin = tuple[str | None, int | None]


class Argument(NamedTuple):
    """One parameter of a device function.

    A "buffer" is the address of a parameter or of a global allocation, never of a view. A "scalar" is passed as the
    bits of its dtype, in at least a byte. A "tensor_map" is its 128 bytes, by value.
    """

    name: str  #: As in the IR.
    kind: str
    dtype: str


@dataclass(frozen=True)
class EntryPoint:
    """The device function of one kernel, and what its launch needs. The function itself fixes its cluster size."""

    name: str
    arguments: tuple[Argument, ...]
    threads: int = 1
    shared_bytes: int = 0  #: Dynamic shared memory.
    cooperative: bool = False  #: It synchronises the grid, so all its blocks must be resident at once.
    dependent: bool = False  #: It waits for the previous launch itself, so it may start before that one ends.


@dataclass(frozen=True)
class Source:
    text: str
    origins: list[Origin]  #: For each line of the text, the file and line that it came from.
    entries: list[EntryPoint]  #: For each kernel, in program order.


@dataclass(frozen=True)
class Resources:
    """What a device function takes for each thread."""

    registers: int = 0
    spill_bytes: int = 0
    stack_bytes: int = 0  #: Spills, and arrays that could not stay in registers.


@dataclass(frozen=True)
class Binary:
    data: bytes  #: A cubin, an hsaco or host code.
    log: str = ""  #: The device compiler's warnings.
    ptx: str | None = None
    resources: dict[str, Resources] = field(default_factory=dict)  #: By entry name.


@dataclass
class Backend:
    """A language and its compiler. Each package under `targets` has one as `BACKEND`, and a target's kind names it."""

    emit: Callable[[Compilation], Source]  #: Writes source for the program that the passes left.
    #: `build(text, target, flags=(), origins=())` compiles source, with no device present. A failure is a `TileError`
    #: at the line that `origins` gives.
    build: Callable[..., Binary]
    version: Callable[[], str]  #: Names the device compiler, for cache keys.
    disassemble: Callable[[bytes], str]  #: Raises `TileError` if no disassembler is installed.
    own_passes: Sequence[Pass] = ()
    takes_gpu_passes: bool = True  #: They go before its own.
    #: What a pass raises for a program that only the simulator can run.
    declines: tuple[type[TileError], ...] = ()
    warm_up: str = ""  #: A source to build ahead of time, if the compiler is slow to start.

    @property
    def passes(self) -> Sequence[Pass]:
        """The pipeline from the traced program to what `emit` takes."""
        if not self.takes_gpu_passes:
            return self.own_passes
        from ..passes.order import GPU  # A kernel that is in the cache needs none of them.

        return [*GPU, *self.own_passes]


def backend_for(target: Target) -> Backend:
    """Back ends load on first use, so that one's dependencies never burden another."""
    backend: Backend = importlib.import_module(f"{__package__}.{target.kind}").BACKEND
    return backend
