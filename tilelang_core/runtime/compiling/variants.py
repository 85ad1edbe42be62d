"""One variant of a kernel on its way to a binary. Each stage is done once, when it is first needed."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
import re
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...errors import TileError
from ...hardware.target import Target
from ...passes.driver import Compilation, NoBarrier, run_passes
from ...passes.economy import Crowded, Economy
from ...passes.records import Remark
from ...targets.backends import Binary, Origin, Resources, backend_for
from ...targets.signature import kernel_name
from ...targets.waiting import finished, in_background, result_of
from ..launch.plan import Plan, Traits
from . import cache, code_size, options, planning
from .included import with_headers
from .scope import LOWERED_ELSEWHERE
from .targets import resolve

_INCLUDING = re.compile(r"(^|\s)(-I|-isystem|-iquote|--include)")
_SERIALIZED = re.compile(r"instructions are serialized due to (.*?) (?:in|for) (?:the )?function '")
_LEAST_SPILL = 32  # Bytes. A few spilled registers cost too little to tell.
_OWN_HEADER = re.compile(r"#\s*include\s*(?!\s|<\w)")


@dataclass(frozen=True, eq=False)
class Request:
    """Everything that decides a kernel's code."""

    func: ir.PrimFunc
    target: Target
    configs: dict[str, Any]
    flags: tuple[str, ...]
    callback: options.Callback | None
    #: Covers the program, its names and its lines relative to each other, the target, the options and the compiler.
    key: str
    #: The distinct lines of the program, the function's own first, and then the unknown one.
    places: list[Origin]
    #: It is only simulated, in place of a kernel for the CPU, so the limits of a GPU and of its compiler do not apply.
    stands_in: bool

    @staticmethod
    def of(
        func: ir.PrimFunc, target: Target, configs: dict[str, Any], flags: tuple[str, ...], stands_in: bool = False
    ) -> Request:
        func, flags = with_headers(func, flags)
        listing, uses = ir.listing(func), ir.find([*func.params, func.body], ir.Var)
        # The text leaves out the dtypes of variables, and cannot tell apart two of one name.
        numbers = {name: number for number, name in enumerate(dict.fromkeys(uses))}
        variables = [ir.dtype_of(name) for name in numbers], [numbers[name] for name in uses]
        origins = listing.origins + [ir.location(name.span) for name in numbers]
        places = [*dict.fromkeys(origin for origin in origins if origin[1] is not None), (None, None)]
        # A failed assertion prints its line, so there the source itself depends on where the kernel is.
        lines = origins if ir.calls(func.body, ir.ops.DEVICE_ASSERT) else _relative(origins)
        versions = cache.compiler_digest(), sys.modules["tvm"].__version__
        settings = _describe(target), configs, flags, stands_in
        key = cache.digest(listing.text, variables, ir.attrs(func).stored(), lines, settings, versions)
        return Request(func, target, configs, flags, dict(options.callbacks).get(target.kind), key, places, stands_in)

    @property
    def has_gpu_limits(self) -> bool:
        return self.target.is_gpu and not self.stands_in


def _describe(target: Target) -> list[Any]:
    """The architecture and the features settle the families, whose code is part of the compiler's digest."""
    return [target.kind, target.arch, target.warp_size, target.shared_bytes, sorted(target.features)]


def _relative(origins: list[Origin]) -> list[Any]:
    """Each line as the number of its file and its distance from the first line seen in that file."""
    firsts: dict[str | None, tuple[int, int]] = {}
    relative = []
    for filename, lineno in origins:
        number, first = firsts.setdefault(filename, (len(firsts), lineno or 0))
        relative.append((number, (lineno or 0) - first))
    return relative


def _spills(func: ir.PrimFunc, resources: dict[str, Resources]) -> Iterator[Remark]:
    """A remark for each device function that spills, at the line of its largest array."""
    for name, used in resources.items():
        if used.spill_bytes < _LEAST_SPILL:
            continue
        kernels = ir.kernels(func)
        named = [each for each in kernels if name == f"{kernel_name(func, each).removesuffix('_kernel')}_kernel"]
        arrays = [stmt.buffer for each in named or kernels for stmt in ir.find(each.body, ir.AllocBuffer)]
        largest = max((each for each in arrays if ir.scope_of(each) == "local"), key=ir.bytes_of, default=None)
        share = "" if largest is None else f", and `{largest.name}` takes {-(-ir.bytes_of(largest) // 4)}"
        message = (
            f"each thread spills {used.spill_bytes} bytes of registers to local memory, which is as slow as a cached "
            f"tensor: it has {used.registers} registers{share}; use smaller tiles, or keep one in shared memory"
        )
        yield Remark(*ir.location((func if largest is None else largest).span), message, True)


class Variant:
    """Making one runs the passes and writes the source, unless the disk cache has their result."""

    def __init__(self, request: Request, traits: Traits) -> None:
        self.request, self.traits = request, traits
        self.backend = backend_for(request.target)
        self._lock = threading.RLock()
        self._compilation: Compilation | None = None
        self._declined = False
        self._binaries: dict[str, Future[Binary]] = {}
        key = cache.digest("source", request.key, traits.to_json())
        #: None if the CPU back end declined the kernel, which then runs in the simulator.
        self.plan: Plan | None
        if entry := cache.read(key):
            self.plan, self.text = entry[0] and Plan.from_json(entry[0]), entry[1].decode()
        else:
            elsewhere = LOWERED_ELSEWHERE.get()
            self.plan, self.text = (elsewhere and elsewhere(request, traits)) or self._emit()
            cache.write(key, self.plan and dataclasses.asdict(self.plan), self.text.encode())
        self.origins = [request.places[place] for place in self.plan.lines] if self.plan else []
        if request.callback is not None:
            self._post_process(request.callback)

    @property
    def compilation(self) -> Compilation:
        """What the passes left. After a cache hit they run now, on today's lines."""
        with self._lock:
            if self._compilation is None:
                self._compilation = self._run_passes(frozenset(), Economy())
            return self._compilation

    @property
    def remarks(self) -> list[Remark]:
        """Those of the passes and, once it has finished, the device compiler's about spills and serialized GEMMs."""
        remarks, task = list(self.compilation.remarks), self._binaries.get(self.request.target.arch)
        if not task or not task.done() or task.exception():
            return remarks
        if not any("so it spills" in each.message for each in remarks):
            remarks += _spills(self.compilation.func, task.result().resources)
        found = _SERIALIZED.search(task.result().log)
        if found and not any("ptxas serialize" in each.message for each in remarks):
            stmts = ir.walk(self.compilation.func.body)
            first = next((stmt for stmt in stmts if ir.does(stmt, ir.Effect.STARTS_GEMM)), self.request.func)
            message = f"ptxas serializes this kernel's WGMMAs, so each waits for the one before. Its reason: {found[1]}"
            remarks.append(Remark(*ir.location(first.span), message, True))
        return remarks

    def _run_passes(self, narrowed: frozenset[tuple[int, int]], economy: Economy) -> Compilation:
        request = self.request
        compilation = Compilation(request.target, request.configs, self.traits, narrowed, economy)
        if self.traits != Traits():
            compilation.remark(f"A variant was compiled for a call in which {self.traits}.", request.func.span)
        for key in sorted(request.configs.keys() - options.HONOURED):
            similar = difflib.get_close_matches(key, options.HONOURED, 1, 0.9)
            hint = f" Did you mean {similar[0]}?" if similar else ""
            compilation.warn(f"The option {key} has no effect in this compiler.{hint}", request.func.span)
        if not request.target.is_gpu:
            code_size.check_for_cpu(request.func)
        func = request.func
        if request.has_gpu_limits:
            code_size.check_traced(func, request.target)
            func = code_size.roll_long_loops(func, compilation)
        try:
            run_passes(func, self.backend.passes, compilation)
        except self.backend.declines as reason:
            compilation.remarks.append(Remark(reason.filename, reason.lineno, reason.message))
            self._declined = True
        except NoBarrier as error:
            if error.group in narrowed:
                raise
            return self._run_passes(narrowed | {error.group}, economy)
        except Crowded as error:
            with contextlib.suppress(TileError):  # If nothing helps, the kernel as written is what to report.
                return self._run_passes(narrowed, error.economy)
            error.refusal.trace = compilation.trace
            raise error.refusal from None
        return compilation

    def _emit(self) -> tuple[Plan | None, str]:
        compilation = self.compilation
        if self._declined:
            return None, ir.listing(self.request.func).text
        try:
            with ir.at(compilation.func.span):
                if self.request.has_gpu_limits:
                    code_size.check_lowered(compilation.func)
                source = self.backend.emit(compilation)
                return planning.plan_of(compilation.func, source, self.request.places), source.text
        except TileError as error:
            error.trace = compilation.trace
            raise

    def _post_process(self, callback: options.Callback) -> None:
        text = callback(self.text, self.request.target)
        if not isinstance(text, str):
            raise TileError(f"the post-processing callback returned {text!r:.40}", fix="return the new source")
        lines = text.splitlines()
        origins: list[Origin] = [(None, None)] * len(lines)
        for old, new, count in difflib.SequenceMatcher(None, self.text.splitlines(), lines).get_matching_blocks():
            origins[new : new + count] = self.origins[old : old + count]
        self.text, self.origins = text, origins

    @property
    def is_closed(self) -> bool:
        """Whether the text is all of the source. The user's own headers can change without our seeing it."""
        return not _OWN_HEADER.search(self.text) and not any(map(_INCLUDING.search, self.request.flags))

    def binary(self, arch: str | None = None) -> Binary:
        """The source as machine code, for the target's architecture or for a later one."""
        task = self.building(arch)
        try:
            return result_of(task)
        except Exception:  # The cause may be mended, as a header or a missing compiler can be.
            self._binaries.pop(arch or self.request.target.arch, None)
            raise

    def building(self, arch: str | None = None) -> Future[Binary]:
        """`binary`, without waiting for it."""
        arch = arch or self.request.target.arch
        with self._lock:
            if arch not in self._binaries:
                self._binaries[arch] = self._build(arch) if self.plan else finished(Binary(b""))
            return self._binaries[arch]

    def binaries(self) -> dict[str, Binary]:
        """Those that have been built, by architecture."""
        return {arch: task.result() for arch, task in self._binaries.items() if task.done() and not task.exception()}

    def adopt(self, binaries: dict[str, Binary]) -> None:
        """Take those that another machine built from this source."""
        self._binaries.update({arch: finished(binary) for arch, binary in binaries.items()})

    def binary_with_lines(self) -> Binary:
        """A second build of CUDA source, whose listings name its lines. It is never launched."""
        return result_of(self._build(self.request.target.arch, "-lineinfo"))

    def _build(self, arch: str, *more_flags: str) -> Future[Binary]:
        """The key is the final text, so it covers whatever a callback did, and survives edits that change no code."""
        target, flags = dataclasses.replace(self.request.target, arch=arch), (*self.request.flags, *more_flags)
        versions = self.backend.version(), cache.compiler_digest()
        key = cache.digest("binary", self.text, target.kind, arch, flags, *versions)
        if self.is_closed and (entry := cache.read(key)):
            resources = {name: Resources(**used) for name, used in entry[0]["resources"].items()}
            return finished(Binary(entry[1], **{**entry[0], "resources": resources}))

        def build() -> Binary:
            binary = self.backend.build(self.text, target, flags, self.origins)
            if self.is_closed:
                header = dataclasses.asdict(binary)
                cache.write(key, header, header.pop("data"))
            return binary

        return in_background(build)


def warm_up(target: Any = None) -> None:
    """Pay the device compiler's start-up cost now, so that the first kernel does not. Never fails."""
    with contextlib.suppress(TileError):
        resolved = resolve(target)
        backend = backend_for(resolved)
        cache.compiler_digest(), backend.passes, backend.version()
        if backend.warm_up:
            backend.build(backend.warm_up, resolved)
