"""Runs blocks of one call in the simulator, and keeps what one of them writes."""

from __future__ import annotations

import contextlib
import io
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from ... import ir, simulator
from ...errors import SimulationError, TileError
from ...ir import dtypes
from ...simulator.watching import CastOverflow, Contents, Coordinates, Probe, Watcher
from ..compiling import cache
from ..compiling.compiled import SIMULATED, CompiledKernel
from ..compiling.targets import resolve
from ..launch import binding
from ..launch.blame import at_caller
from .footprints import Footprints
from .outline import LaunchOutline, Outline, WriteSite
from .owners import rounds_by_loop
from .records import WatchedTile, WatchedTiles

#: The most that one block's tiles may take.
MOST_BYTES = 1 << 30
_BYTES_PER_WRITE = 1024
_OUTLINES: cache.Recent[Outline] = cache.Recent(8)


class StopRun(Exception):
    """A watcher has seen enough."""


def outline_of(kernel: CompiledKernel) -> Outline:
    key = kernel._request.key, *kernel._request.places
    target = kernel.target if kernel.target.is_gpu else resolve(SIMULATED)
    return _OUTLINES.get(key) or _OUTLINES.setdefault(key, Outline(kernel._func, target))


class WatchedCall:
    """A kernel with its arguments. All its runs share the `work_limit`."""

    def __init__(self, kernel: CompiledKernel, args: Sequence[Any], work_limit: int | None) -> None:
        if work_limit is not None and (type(work_limit) is not int or work_limit < 0):
            raise at_caller(f"work_limit={work_limit!r} is no amount of work", "pass a whole number, or None")
        self.kernel, self.args, self.work_left, self.outline = kernel, args, work_limit, outline_of(kernel)
        self.rounds = rounds_by_loop(kernel, self.outline.func)
        # The outputs are never touched, so they take no memory.
        signature = kernel._signature
        self.bound = binding.complete(signature, binding.accept(signature, args), torch.device("cpu"))
        self._arguments = {name: each.detach() if torch.is_tensor(each) else each for name, each in self.bound.items()}
        if any(name.name == ir.MULTIPROCESSORS for name in ir.symbols(kernel._func)):
            self._arguments[ir.MULTIPROCESSORS] = kernel._multiprocessors()
        self.target = resolve(SIMULATED) if kernel.is_simulated and not kernel.target.is_gpu else kernel.target
        self.has_tf32 = self.target.kind in ("cuda", "cutedsl")
        self.footprints = Footprints(self.outline, self._arguments)

    def grid(self, launch: LaunchOutline) -> tuple[int, ...]:
        return self.footprints.grids[launch.number][: len(launch.axes)]

    def shape_of(self, buffer: ir.Buffer) -> tuple[int, ...] | None:
        """Of a parameter or of scratch memory; None for a tensor at an address."""
        if buffer in {each.args[0] for each in ir.calls(self.outline.func.body, ir.ops.FROM_ADDRESS)}:
            return None
        return tuple(map(self.footprints.size, ir.shape_of(buffer)))

    def run(self, func: ir.PrimFunc, watcher: Watcher) -> bool:
        """Whether it came to its end within the limit."""
        outputs = [param.name for param in self.kernel.params if param.is_output]
        watcher.rounds = self.rounds
        with contextlib.redirect_stdout(io.StringIO()):  # What T.print writes.
            done = simulator.run(
                func, self.target, self._arguments, undefined=outputs, work_limit=self.work_left, watcher=watcher
            )
        if self.work_left is not None:
            self.work_left = max(self.work_left - done.work, 0)
        return not done.is_cut

    def record(self, launch: LaunchOutline, block: Coordinates, sites: Collection[WriteSite]) -> WatchedTiles:
        if self.work_left is None:
            self._check_size(launch, block, sites)
        recorder = _TileRecorder(self, launch, block, sites)
        tiles = recorder.tiles
        try:
            tiles.is_cut = not self.run(self.outline.func, recorder)
        except StopRun:
            tiles.is_cut = True
        except TileError as error:
            if not recorder.has_started and not isinstance(error, SimulationError):
                raise
            tiles.finding = error.with_traceback(None)
        return tiles

    def _check_size(self, launch: LaunchOutline, block: Coordinates, sites: Collection[WriteSite]) -> None:
        count, sizes = self.footprints.counts(launch, block), defaultdict[str, int](int)
        for site in sites:
            each = 0 if site.scope == "global" else ir.bytes_of(site.buffer)
            each *= launch.kernel.threads if site.scope == "local" else 1
            sizes[site.name] += count(site) * (each + _BYTES_PER_WRITE)
        if (total := sum(sizes.values())) > MOST_BYTES:
            parts = ", ".join(f"{name} {size / 2**20:,.0f} MiB" for name, size in sizes.items())
            raise at_caller(
                f"the writes of this block would take {total / 2**30:,.1f} GiB, and the limit is 1 GiB ({parts})",
                "watch fewer tiles, use a problem with shorter loops, or pass a work_limit to see the first writes",
            )


class _TileRecorder(Watcher):
    def __init__(
        self, call: WatchedCall, launch: LaunchOutline, block: Coordinates, sites: Collection[WriteSite]
    ) -> None:
        super().__init__()
        self.tiles, self.has_started = WatchedTiles(), False
        self._launch, self._block, self._sites, self._bytes = launch, block, set(sites), 0
        launches, needed = call.outline.launches, call.footprints.needed(launch, [block])
        self._blocks = {each.kernel.thread: blocks for each, blocks in zip(launches, needed, strict=True)}
        self._latest: dict[ir.Buffer, WatchedTile] = {}
        self._probes: dict[ir.Stmt, list[WriteSite]] = defaultdict(list)
        for site in (site for each in launches for site in each.sites):
            self._probes[site.stmts[-1]].append(site)

    def blocks(self, kernel: ir.Kernel) -> Sequence[Coordinates] | None:
        return self._blocks[kernel.thread]

    def probes(self, stmt: ir.Stmt, threads: range) -> list[Probe]:
        """A pass may have put one statement in several places."""
        sites = {(site.buffer, site.view): site for site in self._probes.get(stmt, ()) if site.threads == threads}
        return [Probe(site.buffer, _variables(site), site.view, site) for site in sites.values()]

    def see(
        self,
        probe: Probe,
        block: Coordinates,
        variables: list[int],
        contents: Callable[[], Contents],
        overflow: CastOverflow | None,
    ) -> None:
        site, self.has_started = probe.key, True
        if site not in self._sites or block != self._block:
            return
        iteration, rank = tuple(variables[: len(site.levels)]), len(self._launch.axes)
        indices = dict(zip(site.index_names, [*block[:rank], *variables[len(site.levels) :]], strict=True))
        values, defined, positions = _boxed(contents(), MOST_BYTES - self._bytes)
        value, mask = _as_tensors(values, defined)
        inputs = {buffer: self._latest[buffer] for buffer in site.reads if buffer in self._latest}
        filename, lineno = site.place
        tile = WatchedTile(
            site.name, site.scope, site.buffer.name, filename, lineno, site.lines, self._launch.number, block[:rank],
            site.threads, indices, value, mask, positions, site, iteration, inputs, overflow,
        )  # fmt: skip
        self._bytes += values.nbytes + _BYTES_PER_WRITE
        self.tiles.append(tile)
        if site.view is None:
            self._latest[site.buffer] = tile


def _variables(site: WriteSite) -> tuple[ir.Var, ...]:
    """The count of each loop, then the user's variables."""
    return *(level.counter for level in site.levels), *(var for level in site.levels for var in level.named.values())


def _boxed(contents: Contents, room: int) -> tuple[Any, Any, tuple[torch.Tensor, ...] | None]:
    """Stores to a tensor as every combination of their indices along its axes."""
    values, defined, coordinates = contents
    axes = [np.unique(along, return_inverse=True) for along in coordinates or ()]
    shape = values.shape if coordinates is None else [len(along) for along, _ in axes]
    if math.prod(shape) * values.itemsize > room:
        raise StopRun
    if coordinates is None:
        return values, defined, None
    box, stored, places = np.zeros(shape, values.dtype), np.zeros(shape, bool), tuple(place for _, place in axes)
    box[places], stored[places] = values if axes else values[0], True
    return box, stored, tuple(torch.from_numpy(along) for along, _ in axes)


def _as_tensors(values: Any, defined: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Torch has no tensor of single four-bit elements, so those are widened."""
    dtype = values.dtype.name
    if dtypes.bits(dtype) < 8 or dtype == "float8_e4m3":
        values = values.astype(dtype := "float32" if dtypes.is_float(dtype) else dtypes.torch_name(dtype))
    if defined.all():
        mask = torch.ones((), dtype=torch.bool).expand(values.shape)
    else:
        values[~defined], mask = np.nan if dtypes.is_float(dtype) else 0, torch.from_numpy(defined)
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(getattr(torch, dtype)), mask
