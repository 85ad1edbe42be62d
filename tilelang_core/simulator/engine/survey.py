"""What the simulator must know about a program before it runs it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ... import ir
from ...ir import dtypes, ops

_ARENA_ALIGNMENT = 1024
ACQUIRING = ("consume", "acquire", "acq_rel", "seq_cst")
#: Adds what a model knows of one call to the survey of its kernel.
Surveyor = Callable[["KernelSurvey", ir.Call], None]
_SURVEYORS: dict[Any, Surveyor] = {}


def surveys(*operations: ir.Op) -> Callable[[Surveyor], Surveyor]:
    def register(surveyor: Surveyor) -> Surveyor:
        _SURVEYORS.update(dict.fromkeys(operations, surveyor))
        return surveyor

    return register


def accessed(root: Any, effect: str) -> Iterator[ir.Buffer]:
    """The buffers that are read ("r") or written ("w") as elements or regions."""
    if effect == "w":
        yield from (store.buffer for store in ir.find(root, ir.Store))
    else:
        yield from (load.source for load in ir.find(root, ir.Load))
    for call in ir.find(root, ir.Call):
        op = ir.op_of(call)
        for position, operand in enumerate(call.args):
            if op and type(operand) is ir.Region and effect in op.effect(position):
                yield operand.source


class Survey:
    """Facts about the whole program."""

    def __init__(self, func: ir.PrimFunc) -> None:
        self.attributes: ir.FunctionOptions = ir.attrs(func)
        self.calls: dict[Any, list[ir.Call]] = defaultdict(list)
        for call in ir.find(func.body, ir.Call):
            self.calls[ir.op_of(call)].append(call)
        self._bases = {call.args[0]: call.args[1] for call in self.calls[ops.VIEW]}
        self.definitions = {bind.var: bind.value for bind in ir.find(func.body, ir.Bind)}
        self.layouts = {each.buffer: ir.attrs(each).layout for each in ir.find(func.body, ir.AllocBuffer)}
        self._narrowest: dict[ir.Buffer, int] = {}
        for view in self._bases:
            self._narrowest[self.root(view)] = min(self.cell_bits(self.root(view)), _width(view))
        loops = (stmt for stmt in ir.find(func.body, (ir.For, ir.While)) if ir.find(stmt, ir.AttrStmt))
        #: Whether a kernel is launched in a loop.
        self.repeats = any(ir.Kernel.of(inner) for loop in loops for inner in ir.find(loop, ir.AttrStmt))
        #: The buffers declared at an address, which could be in any tensor.
        self.pointed = [call.args[0] for call in self.calls[ops.FROM_ADDRESS]]

    def root(self, buffer: ir.Buffer) -> ir.Buffer:
        """The buffer whose storage a view shares."""
        while buffer in self._bases:
            buffer = self._bases[buffer]
        return buffer

    def cell_bits(self, buffer: ir.Buffer) -> int:
        return self._narrowest.get(buffer) or _width(buffer)

    def globals(self, buffers: Iterable[ir.Buffer]) -> set[ir.Buffer]:
        """The roots of those buffers that are global."""
        return {self.root(buffer) for buffer in buffers if ir.scope_of(buffer) == "global"}


class KernelSurvey:
    """Facts about one kernel, among them where its shared buffers lie."""

    def __init__(self, kernel: ir.Kernel, program: Survey) -> None:
        calls = ir.find(kernel.body, ir.Call)
        self.program, used = program, {op for call in calls if (op := ir.op_of(call))}
        parallel = any(loop.kind == ir.ForKind.PARALLEL for loop in ir.find(kernel.body, ir.For))
        #: Whether work remains that is not yet divided among the threads.
        self.has_tiles = parallel or any(op.kind is ir.Kind.TILE for op in used)
        self.writes, self.reads = (program.globals(accessed(kernel.body, effect)) for effect in "wr")
        orders = {ir.attrs(call).order for call in calls if ir.op_of(call) in (ops.ATOMIC, ops.ATOMIC_LOAD)}
        fences = {ir.attrs(call).kind for call in calls if ir.op_of(call) is ops.FENCE}
        #: Whether a thread can learn what another has released.
        self.acquires = "device" in fences or not orders.isdisjoint(ACQUIRING)
        #: Whether a block may wait for another, so that none can be left out.
        self.cooperative = ops.SYNC_GRID in used or any(map(polls, ir.find(kernel.body, ir.While)))
        self.threads_copy = False  #: Whether threads have asynchronous copies of their own.
        #: The operations that reach memory through the asynchronous proxy, and the global buffers that they access.
        self.proxied: set[ir.Op | None] = set()
        self.copied: set[ir.Buffer] = set()
        #: For each local buffer that an asynchronous instruction takes, how to make the watcher of its cells.
        self.watchers: dict[ir.Buffer, Callable[[int], Any]] = {}
        self.matrices: list[ir.Buffer] = []  #: The shared buffers that descriptors name.
        for call in calls:
            if surveyor := _SURVEYORS.get(ir.op_of(call)):
                surveyor(self, call)
        self.is_proxied = bool(self.proxied) and not self.has_tiles
        accesses = ir.accesses(kernel.body) if self.copied else ()
        #: If the copy engine is used, the global buffers that threads access.
        self.ordinary = program.globals(each.buffer for each in accesses if each.op not in self.proxied)
        self.offsets: dict[ir.Buffer, int] = {}
        self.arena_bytes = 0
        self._place(kernel)
        shared = [buffer for buffer in self.offsets if ir.scope_of(buffer) == "shared"]
        self.cell_bits = min(map(program.cell_bits, shared), default=64)

    def _place(self, kernel: ir.Kernel) -> None:
        """A buffer that has no offset yet gets bytes of its own; matrices first, since descriptors have 18 bits."""
        allocations = [each for each in ir.find(kernel.body, ir.AllocBuffer) if _in_arena(each.buffer)]
        offsets = {each.buffer: ir.attrs(each).offset for each in allocations}
        for buffer in sorted(offsets, key=lambda each: (offsets[each] is None, each not in self.matrices)):
            fresh = -(-self.arena_bytes // _ARENA_ALIGNMENT) * _ARENA_ALIGNMENT
            self.offsets[buffer] = fresh if offsets[buffer] is None else offsets[buffer]
            self.arena_bytes = max(self.arena_bytes, self.offsets[buffer] + ir.bytes_of(buffer))


def polls(loop: ir.While) -> bool:
    """Whether a loop may be waiting for another thread's atomic: it loads atomically, or tests an atomic's result."""
    if ir.calls(loop, ops.ATOMIC_LOAD):
        return True
    unused = sum(ir.op_of(stmt) is ops.ATOMIC for stmt in ir.find(loop, ir.Evaluate))
    return len(ir.calls(loop, ops.ATOMIC)) > unused


def buffer_of(node: Any) -> ir.Buffer:
    return node if ir.is_buffer(node) else node.source


def _in_arena(buffer: ir.Buffer) -> bool:
    return ir.scope_of(buffer) in ("shared", "barrier")


def _width(buffer: ir.Buffer) -> int:
    return dtypes.bits(ir.dtype_of(buffer))
