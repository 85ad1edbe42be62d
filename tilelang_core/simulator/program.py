"""Binds a program's arguments and runs its host statements, which launch its kernels."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from .. import ir
from ..errors import TileError
from ..hardware.target import Target
from ..ir import dtypes
from . import models  # noqa: F401  Importing them registers them.
from .engine import declarations, statements
from .engine.arrays import Array
from .engine.compiler import Compiler
from .engine.lanes import Lanes
from .engine.machine import Cluster, LaunchState, Run
from .engine.survey import KernelSurvey, Survey
from .memory.paging import PagedTensors
from .memory.tables import zeros
from .memory.tensors import Tensors, cells_of
from .results import Simulation
from .watching import Watcher

#: The statements that one block may run before its loop counts as endless.
STEP_LIMIT = 1_000_000
#: A persistent kernel has a block for each multiprocessor. With few, a small problem still goes round its tile loop;
#: with very many, each block of a large problem has one tile, so that a sample is cheap.
_FEW_MULTIPROCESSORS, _MANY_MULTIPROCESSORS, _LARGE_TENSOR = 4, 1 << 16, 1 << 20


def run(
    func: ir.PrimFunc,
    target: Target,
    arguments: Mapping[str, Any],
    *,
    blocks: str | int | Iterable[Any] | None = None,
    step_limit: int = STEP_LIMIT,
    progress: Callable[[int, int], None] | None = None,
    seconds: float | None = None,
    work_limit: int | None = None,
    undefined: Iterable[str] = (),
    multiprocessors: int | None = None,
    watcher: Watcher | None = None,
    in_place: bool = True,
) -> Simulation:
    """Run a program, as any pass left it, on CPU tensors in place. A finding is raised as a `SimulationError`.

    `arguments` gives each parameter and run-time size by name. `blocks` is None for all, "sample" for the first, the
    last and an edge, "auto" for all if that is cheap and else the sample, a number of blocks to spread over the grid,
    or a list of blocks. No further block starts after `seconds`. `progress` is called with the blocks done and their
    total. The tensors named in `undefined` start uninitialised. A persistent kernel has `multiprocessors` blocks.
    Once `work_limit` steps are spent the run ends with no error, even in the middle of a block.
    With a `watcher`, or if not `in_place`, the tensors may be on any device, and are not changed.
    """
    if multiprocessors is not None:
        arguments = {**arguments, ir.MULTIPROCESSORS: multiprocessors}
    start = time.perf_counter()
    program = Survey(func)
    deadline = None if seconds is None else start + seconds
    synchronized = program.attributes.synchronized
    memory, choice = Tensors() if in_place and watcher is None else PagedTensors(), _checked_choice(blocks)
    state = Run(target, memory, choice, step_limit, progress, deadline, synchronized, work_limit, watcher)
    compiler = Compiler(state, program)
    compiler.location = ir.location(func.span)
    outputs = {func.params[position].name for position in program.attributes.outputs}
    with np.errstate(all="ignore"):
        body = statements.as_action(statements.block(compiler, func.body), compiler.site("program"))
        host = _host(compiler)
        read = {buffer.name for kernel in compiler.kernels for buffer in kernel.reads}
        _bind_scalars(compiler, func, arguments, host)
        tensors = _bind_tensors(compiler, func, arguments, host, {*undefined, *outputs} & read)
        body(host)
    changed = {buffer.name for kernel in compiler.kernels for buffer in kernel.writes}
    written = {
        name: cells_of(tensor, array.storage, array.storage.written)[..., 0]
        for name, (tensor, array) in tensors.items()
        if name in changed or name in outputs
    }
    elapsed = time.perf_counter() - start
    stopped_at = (state.stopped_at.filename, state.stopped_at.lineno) if state.stopped_at else None
    counts = state.steps, elapsed, state.work, state.is_cut, stopped_at
    return Simulation(tuple(state.launches), written, state.traffic.lines(), synchronized, *counts)


def _checked_choice(blocks: Any) -> Any:
    if isinstance(blocks, Iterable) and not isinstance(blocks, str):
        return list(blocks)
    if blocks in (None, "all", "sample", "auto") or (type(blocks) is int and blocks > 0):
        return blocks
    raise TileError(f"blocks={blocks!r} chooses no blocks", fix='pass "all", "sample", "auto", a count or a list')


def _host(compiler: Compiler) -> Lanes:
    """The host runs its statements as the only thread of an empty kernel."""
    kernel = ir.Kernel((), (), ir.var("host"), 1, ir.seq())
    launch = LaunchState(compiler.run, kernel, KernelSurvey(kernel, compiler.program), [1])
    return Lanes(Cluster(launch, 0).blocks[0], np.zeros(1, np.intp), {})


def _bind_scalars(compiler: Compiler, func: ir.PrimFunc, arguments: Mapping[str, Any], host: Lanes) -> None:
    largest = max((each.numel() for each in arguments.values() if isinstance(each, torch.Tensor)), default=0)
    many = largest >= _LARGE_TENSOR and compiler.run.blocks not in (None, "all")
    given = {ir.MULTIPROCESSORS: _MANY_MULTIPROCESSORS if many else _FEW_MULTIPROCESSORS, **arguments}
    for variable in (*func.params, *ir.symbols(func)):
        if ir.is_buffer(variable):
            continue
        value, dtype = given.get(variable.name), ir.dtype_of(variable)
        if isinstance(value, torch.Tensor):
            value = value.data_ptr() if variable.name in compiler.program.attributes.pointers else value.item()
        value = value or 0  # A size that only absent tensors carry has no value, and nothing that runs needs it.
        value = dtypes.wrap(int(value), dtype) if dtypes.is_integer(dtype) else value
        host.values[compiler.slot(variable)] = dtypes.convert(value, dtype)[()]


def _bind_tensors(
    compiler: Compiler, func: ir.PrimFunc, arguments: Mapping[str, Any], host: Lanes, undefined: set[str]
) -> dict[str, tuple[torch.Tensor, Array]]:
    program, memory = compiler.program, compiler.run.tensors
    memory.pointed_cell_bits = min(map(program.cell_bits, program.pointed), default=64)
    buffers = {buffer: arguments.get(buffer.name) for buffer in func.params if ir.is_buffer(buffer)}
    cell_bits: dict[int, int] = defaultdict(lambda: 64)
    for buffer, tensor in buffers.items():
        if tensor is None:
            continue
        if not isinstance(tensor, torch.Tensor) or not memory.accepts(tensor):
            raise TileError(f"the simulator needs a CPU tensor for {buffer.name}", *compiler.location)
        address = tensor.untyped_storage().data_ptr()
        cell_bits[address] = min(cell_bits[address], program.cell_bits(buffer), 8 * tensor.element_size())
    bound = {}
    for buffer, tensor in buffers.items():
        if tensor is None:
            host.values[compiler.slot(buffer)] = declarations.Absent("None")
            continue
        storage = memory.add(tensor, cell_bits[tensor.untyped_storage().data_ptr()])
        shape, strides = (declarations.sizes(compiler, nodes)(host) for nodes in (buffer.ty.shape, buffer.ty.strides))
        offset = tensor.storage_offset() * tensor.element_size()
        array = host.values[compiler.slot(buffer)] = Array(
            buffer.name, ir.dtype_of(buffer), shape, storage, offset, strides
        )
        if tensor.is_contiguous() and tensor.numel() == array.size:
            array.shown_shape = tuple(tensor.shape)
        bound[buffer.name] = tensor, array
    for name, (tensor, array) in bound.items():
        alone = sum(other.storage is array.storage for _, other in bound.values()) == 1
        if name in undefined and alone and tensor.numel():
            array.storage.state = zeros(array.storage.cells, np.int64)
    return bound
