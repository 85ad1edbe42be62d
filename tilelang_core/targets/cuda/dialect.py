"""CUDA C++, with inline PTX in place of the toolkit's headers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ... import ir
from ...hardware.occupancy import occupancy
from ...ir import dtypes, ops
from ..cfamily.emitter import CEmitter
from ..cfamily.operations import ACQUIRING
from ..cfamily.syntax import TYPES, Code, bits_type, call, infix, integer
from ..library import read_helpers
from ..ranges import Purpose
from ..statements import unroll_factor
from ..writer import size
from . import ptx

_HERE = Path(__file__).parent
_AMPLE_REGISTERS = 160
_MANY_WAITS, _MANY_WORDS = 10, 32
_CONSTRAINTS = {8: "h", 16: "h", 32: "r", 64: "l"}
_ARITHMETIC = {ir.Add: "add.rn", ir.Sub: "sub.rn", ir.Mul: "mul.rn"}
_SIGNS, _EXTREMES = {"abs": "abs", "neg": "neg"}, {ir.Min: "min", ir.Max: "max"}
#: The instructions for 16-bit floats, by the first generation that has them.
_NARROW: dict[str, dict[int, dict[Any, str]]] = {
    "float16": {75: _ARITHMETIC | _SIGNS, 80: _EXTREMES},
    "bfloat16": {80: _SIGNS | _EXTREMES, 90: _ARITHMETIC},
}
_SHUFFLES = {"idx": "__shfl_sync", "xor": "__shfl_xor_sync", "up": "__shfl_up_sync", "down": "__shfl_down_sync"}

#: Operations that are a call of a helper with their operands: its name, given their attributes.
_HELPERS: dict[ir.Op, Callable[[Any], str]] = {
    ops.CLUSTER_RANK: lambda _: "cluster_rank",
    ops.MULTIPROCESSOR: lambda _: "multiprocessor",
    ops.SYNC_GRID: lambda _: "sync_grid",
    ops.SYNC_CLUSTER: lambda sync: "cluster_sync_relaxed" if sync.relaxed else f"cluster_{sync.only or 'sync'}",
    ops.NAMED_BARRIER: lambda barrier: "barrier_sync" if barrier.wait else "barrier_arrive",
    ops.MBARRIER_INIT: lambda _: "mbarrier_init",
    ops.MBARRIER_EXPECT: lambda expect: "mbarrier_expect_and_arrive" if expect.arrive else "mbarrier_expect",
    ops.SET_MAX_REGISTERS: lambda trade: f"{'raise' if trade.increase else 'lower'}_registers<{trade.count}>",
    ops.DEPENDENT_LAUNCH: lambda launch: f"dependent_launch_{launch.mode}",
}


class CudaEmitter(CEmitter):
    #: The first thread of the warp. ptxas keeps what is computed from it in uniform registers.
    warp_start: ir.Var
    preamble = "#define TL_DEVICE __device__ __forceinline__"
    reserved = frozenset({"threadIdx", "blockIdx", "blockDim", "gridDim", "warpSize"})
    thread_index = "threadIdx.x"
    block_indices = ("blockIdx.x", "blockIdx.y", "blockIdx.z")
    kernel_qualifiers = 'extern "C" __global__ void'
    tensor_map_type = "const __grid_constant__ tl::TensorMap"
    arena_declaration = "extern __shared__ __align__(1024) uint8_t %s[];"
    fixed_code = {ops.ACTIVE_MASK: "uint64_t(__activemask())", ops.SYNC_THREADS: "__syncthreads()"}
    fast_functions = frozenset(
        {"exp", "exp2", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "sqrt", "rsqrt", "divide"}
    )

    @property
    def generation(self) -> int:
        return ptx.generation(self.target.arch)

    def helper_files(self) -> list[Path]:
        files = [_HERE / f"sm{number}.cuh" for number in (75, 80, 89, 90, 120) if number <= self.generation]
        files += [_HERE / "clocks.cuh"] + [family.header for family in self.target.families if family.header]
        return files + [_HERE / "prelude.cuh"] * self.uses_foreign_code

    def prelude_support(self) -> tuple[str, Sequence[str]]:
        text = "#include <cuda_fp16.h>\n#include <cuda_bf16.h>"
        if any("__builtin_memcpy" in prelude or "#include" in prelude for prelude in self.preludes):
            text += "\n#define __builtin_memcpy memcpy"  # nvcc has it, and NVRTC does not.
        return text, list(read_helpers(_HERE / "prelude.cuh"))

    def kernel_attributes(self, kernel: ir.Kernel) -> str:
        # Stating one block invites ptxas to use every register. setmaxnreg needs that, and a small grid has them spare.
        grid = math.prod(ir.as_int(ir.expr(count)) or math.inf for count in kernel.grid)
        is_alone = grid <= self.target.multiprocessors and bool(ir.find(kernel.body, ir.For))
        is_alone = is_alone or (self.generation >= 100 and self._fills_the_registers(kernel))
        is_alone = is_alone or bool(ir.calls(kernel.body, ops.SET_MAX_REGISTERS)) or _updates_in_place(kernel)
        blocks = kernel.options.min_blocks or (1 if is_alone else None)
        blocks = blocks or self._few_resident(kernel)
        bounds = call("__launch_bounds__", kernel.threads, *([blocks] if blocks else [])).text
        cluster = kernel.options.cluster
        if not cluster or (math.prod(cluster) == 1 and "clusters" not in self.target.features):
            return bounds
        if "clusters" not in self.target.features:
            raise ir.error(f"Clusters of blocks are not available on {self.target}.", "Compile for sm_90a.")
        return f"{bounds} {call('__cluster_dims__', *cluster)}"

    def _fills_the_registers(self, kernel: ir.Kernel) -> bool:
        """For Blackwell, some versions of ptxas give a kernel that must spill only 32, unless it states one block."""
        return 2 * _local_words(kernel) >= min(self.target.register_file // kernel.threads, self.target.most_registers)

    def _few_resident(self, kernel: ir.Kernel) -> int | None:
        """The blocks that fit shared memory, if they leave registers spare. Else ptxas saves them, and loads late."""
        fit = occupancy(self.target, kernel.threads, shared_bytes=kernel.options.shared_bytes)
        room = self.target.register_file // max(fit.warps * self.target.warp_size, 1)
        multiplies_tiles = any(ir.any_attr(each, "shape") for each in ir.find(kernel.body, ir.Call))
        return fit.blocks if room >= max(_AMPLE_REGISTERS, _local_words(kernel)) and not multiplies_tiles else None

    def coordinates(self) -> dict[ir.Var, str]:
        self.warp_start = ir.var("warp_start", ir.dtype_of(self.kernel.thread))
        self.has_descriptors = bool(ir.calls_that_may(self.kernel.body, ir.Effect.STARTS_GEMM))
        self.has_phases = _has_phases(self.kernel)
        self.ranges.set(self.warp_start, self.ranges.of(self.kernel.thread))
        return {**super().coordinates(), self.warp_start: "__shfl_sync(0xffffffffu, threadIdx.x, 0)"}

    def prologue(self, arguments: Mapping[ir.Var, str]) -> Mapping[ir.Var, str]:
        """NVRTC learns no bound from `__launch_bounds__`, so it would test every round of a padded loop."""
        counters = {loop.loop_var for loop in ir.find(self.kernel.body, ir.For) if loop.kind == ir.ForKind.UNROLLED}
        tested = (ir.variables(branch.condition) for branch in ir.find(self.kernel.body, ir.IfThenElse))
        lines = dict(super().prologue(arguments))
        if self.has_phases:
            lines[self.kernel.thread] = lines[self.kernel.thread].removeprefix("const ")
        if any(names & counters and names - counters == {self.kernel.thread} for names in tested):
            lines[self.kernel.thread] += f" __builtin_assume(threadIdx.x < {self.kernel.threads});"
        return lines

    def for_loop(self, stmt: ir.Stmt) -> None:
        if self.has_descriptors and _repeats_gemm_loops(stmt):
            self.line("#pragma unroll 1")
        super().for_loop(stmt)
        if stmt.kind == ir.ForKind.SERIAL or unroll_factor(stmt):
            self._after_loop(stmt)

    def while_loop(self, stmt: ir.Stmt) -> None:
        super().while_loop(stmt)
        self._after_loop(stmt)

    def _after_loop(self, loop: ir.Stmt) -> None:
        for family in self.target.families if self.has_descriptors else ():
            for line in family.after_loop(loop, self):
                self.line(line)

    def selector(self, group: ir.ThreadGroup) -> ir.Var:
        """Once a branch on the thread index holds a barrier, ptxas keeps no GEMM's descriptor in uniform registers."""
        whole_warps = group.first % 32 == 0 and group.count % 32 == 0
        return self.warp_start if whole_warps and self.has_descriptors else self.kernel.thread

    def widened(self, node: ir.Expr, use: Purpose = Purpose.DATA) -> Code:
        if type(node) is ir.Load and ir.dtype_of(node) == "float8_e4m3fn" and self.generation >= 89:
            array, allocated = node.source, (each.buffer for each in ir.find(self.kernel.body, ir.AllocBuffer))
            if ir.scope_of(array) == "local" and ir.bytes_of(array) % 2 == 0 and any(map(array.same_as, allocated)):
                return call("tl::widen_in_pair", self.name(array), self.offset(array, node.indices[0]))
        return super().widened(node, use)

    def narrow_arithmetic(self, kind: type | str, dtype: str) -> str | None:
        tables = (table for first, table in _NARROW.get(dtype, {}).items() if first <= self.generation)
        if (name := next((table[kind] for table in tables if kind in table), None)) is None:
            return None
        names, ctype, suffix = "a" if isinstance(kind, str) else "ab", TYPES[dtype], ptx.TYPES[dtype]
        places = ", ".join(f"%{place}" for place in range(len(names) + 1))
        inputs = ", ".join(f'"h"(bitcast<uint16_t>({each}))' for each in names)
        body = f'asm("{name}.{suffix} {places};" : "=h"(bits) : {inputs});'
        parameters, result = ", ".join(f"{ctype} {each}" for each in names), f"return bitcast<{ctype}>(bits);"
        return self.define(f"{name[:3]}_{suffix}", ctype, parameters, "uint16_t bits;", body, result)

    def operation(self, node: ir.Call, use: Purpose) -> Code:
        op = ir.op_of(node)
        if op and op.needs and op.needs not in self.target.features:
            raise ir.error(f"`{op.name}` is not available on {self.target}.", "Compile for sm_90a.")
        return super().operation(node, use)

    def other_operation(self, op: ir.Op, node: ir.Call) -> Code:
        if op not in _HELPERS:
            return super().other_operation(op, node)
        return self.helper(_HELPERS[op](ir.attrs(node)), *self.arguments(node))

    def helper(self, name: str, *arguments: Code | int) -> Code:
        """A call of a helper that only some generations have."""
        stem = name.partition("<")[0]
        if stem not in self.helpers:
            raise ir.error(f"`{stem}` is not available on {self.target}.", "Compile for sm_90a.")
        return call(f"tl::{name}", *arguments)

    # Warps

    def _mask(self, node: ir.Expr) -> Code:
        known = ir.as_int(node)
        return self.expr(node) if known is None else integer(known & 0xFFFFFFFF, "uint32")

    def op_ieee(self, node: ir.Call) -> Code:
        name, single = ir.attrs(node).operation, ir.dtype_of(node) == "float32"
        stem = ("fmaf" if single else "fma") if name == "fma" else ("f" if single else "d") + name
        return call(f"__{stem}_{ir.attrs(node).rounding}", *map(self.expr, node.args))

    def op_shuffle(self, node: ir.Call) -> Code:
        value, lane, width, mask = node.args
        rest = [self.index(lane)] + ([] if ir.as_int(width) == 32 else [self.index(width)])
        function = _SHUFFLES[ir.attrs(node).mode]
        return self.as_word(value, lambda word: call(function, self._mask(mask), word, *rest))

    def op_vote(self, node: ir.Call) -> Code:
        predicate, mask = node.args
        vote = call(f"__{ir.attrs(node).mode}_sync", self._mask(mask), self.expr(predicate))
        return call(TYPES[ir.dtype_of(node)], vote)

    def op_match(self, node: ir.Call) -> Code:
        value, mask = node.args
        function = "__match_any_sync" if ir.attrs(node).mode == "any" else "tl::match_all"
        return call(TYPES[ir.dtype_of(node)], call(function, self._mask(mask), self.word_of(value)))

    # Synchronisation

    def op_sync_count(self, node: ir.Call) -> Code:
        mode = ir.attrs(node).mode
        result = call(f"__syncthreads_{mode}", self.expr(ir.cast(node.args[0], "bool")))
        return call(TYPES[ir.dtype_of(node)], result if mode == "count" else infix(result, "!=", integer(0)))

    def op_sync_warp(self, node: ir.Call) -> Code:
        return call("__syncwarp", *([] if ir.as_int(node.args[0]) == -1 else [self._mask(node.args[0])]))

    def op_fence(self, node: ir.Call) -> Code:
        kind = ir.attrs(node).kind
        return call("__threadfence") if kind == "device" else self.helper(f"fence_{kind}")

    def op_mbarrier_wait(self, node: ir.Call) -> Code:
        if not self.has_phases:
            return call("tl::mbarrier_wait", *self.arguments(node))
        mask = (1 << (self.kernel.threads - 1).bit_length()) - 1
        return call(f"tl::mbarrier_wait_afresh<{mask}>", *self.arguments(node), self.name(self.kernel.thread))

    def op_mbarrier_arrive(self, node: ir.Call) -> Code:
        return self.helper("mbarrier_arrive" if len(node.args) == 1 else "mbarrier_arrive_in", *self.arguments(node))

    # Clocks

    def op_read_clock(self, node: ir.Call) -> Code:
        return self.helper(ir.attrs(node).unit)

    def op_tally(self, node: ir.Call) -> Code:
        return self.helper(f"tally_{ir.scope_of(node.args[0].source)}", *self.arguments(node))

    def op_await_value(self, node: ir.Call) -> Code:
        value = ir.load(node.args[0].source, ir.starts(node.args[0]))
        return self.helper("await_value", call("uint32_t", self.word_of(value)))

    # Atomics

    def native_atomic(self, combiner: str, dtype: str, scope: str, order: str, returns: bool) -> str | None:
        name = ptx.atomic_name(combiner, dtype, self.target.arch)
        if name is None:
            return None
        bits, constraint = bits_type(dtype), _CONSTRAINTS[dtypes.bits(dtype)]
        inputs = [_address(scope), f'"{constraint}"(bitcast<{bits}>(value))']
        semantics = {"consume": "acquire", "seq_cst": "acq_rel"}.get(order, order)
        name = f"{semantics}.{'cta.shared' if scope == 'shared' else 'gpu.global'}.{name}"
        fence = "fence.sc.gpu; " if order == "seq_cst" else ""
        if not returns and order not in ACQUIRING and combiner != "exchange":
            return ptx.asm(f"red.{name} [%0], %1;", inputs=inputs)
        lines = [f"{bits} old;", ptx.asm(f"{fence}atom.{name} %0, [%1], %2;", [f'"={constraint}"(old)'], inputs)]
        return "\n".join(lines + [f"return bitcast<{TYPES[dtype]}>(old);"] * returns)

    def ordered_access(self, width: int, order: str, stores: bool) -> str:
        access, constraint = ptx.ordered_access(order, stores), _CONSTRAINTS[width]
        register = f"uint{max(width, 16)}_t"
        if stores:
            inputs = ['"l"(address)', f'"{constraint}"({register}(value))']
            return ptx.asm(f"{access}.u{width} [%0], %1;", inputs=inputs)
        load = ptx.asm(f"{access}.u{width} %0, [%1];", [f'"={constraint}"(value)'], ['"l"(address)'])
        return f"{register} value;\n{load}\nreturn value;"

    def vector_sum(self, target: ir.Region) -> str:
        dtype, scope, words = ir.dtype_of(target), ir.scope_of(target.source), size(target) // 4
        wide = "vector_atomics" in self.target.features and scope == "global" and words in (2, 4)
        if dtype == "float32" and wide:
            kind = "add"
        elif dtypes.bits(dtype) == 16 and dtypes.is_float(dtype) and ptx.atomic_name("sum", dtype, self.target.arch):
            kind = "add.noftz"
        else:
            return super().vector_sum(target)
        element = "f32" if dtype == "float32" else f"{ptx.TYPES[dtype]}x2"
        name = f"red.relaxed.{'cta.shared' if scope == 'shared' else 'gpu.global'}.{kind}"
        if wide:
            text = f"{name}.v{words}.{element} [%0], {ptx.vector(1, words)};"
        else:
            text = " ".join(f"{name}.{element} [%0 + {4 * word}], %{word + 1};" for word in range(words))
        return ptx.asm(text, inputs=[_address(scope), *ptx.registers("values", dtype, words)])


def _address(scope: str) -> str:
    return ptx.shared("address") if scope == "shared" else '"l"(address)'


def _has_phases(kernel: ir.Kernel) -> bool:
    """Whether a role with rationed registers has a loop of so many steps that their addresses would not all fit."""
    waits = (len(ir.calls(loop, ops.MBARRIER_WAIT)) for loop in ir.find(kernel.body, ir.For))
    is_by_hand = ir.calls(kernel.body, ops.SET_MAX_REGISTERS) and not kernel.options.consumers
    return bool(is_by_hand) and max(waits, default=0) >= _MANY_WAITS


def _updates_in_place(kernel: ir.Kernel) -> bool:
    """Whether each thread rewrites a long run of a tensor in one go.

    To save registers, ptxas would put its later loads behind its first stores, where they wait for those.
    """
    moves = ir.accesses(ir.calls(kernel.body, ops.MOVE))
    read, written = (
        {each.buffer for each in moves if each.scope == "global" and each.writes is w} for w in (False, True)
    )
    loops = ir.find(kernel.body, (ir.For, ir.While))
    is_straight = all(type(loop) is ir.For and loop.kind != ir.ForKind.SERIAL for loop in loops)
    return is_straight and bool(read & written) and _local_words(kernel) >= _MANY_WORDS


def _repeats_gemm_loops(loop: ir.For) -> bool:
    """Whether a plain loop holds a loop of background GEMMs, and may stay rolled.

    NVRTC would write out both if they are short, and may then leave an accumulator in local memory.
    """
    inner = ir.find(loop.body, ir.For)
    serial = [each for each in inner if each.kind == ir.ForKind.SERIAL]
    if loop.kind != ir.ForKind.SERIAL or unroll_factor(loop) or not ir.calls_that_may(serial, ir.Effect.STARTS_GEMM):
        return False
    indices = [start for each in ir.accesses(loop.body) if each.scope == "local" for start in each.starts]
    return ir.variables(indices) <= {each.loop_var for each in inner}


def _local_words(kernel: ir.Kernel) -> int:
    buffers = (stmt.buffer for stmt in ir.find(kernel.body, ir.AllocBuffer))
    return sum(ir.bytes_of(buffer) for buffer in buffers if ir.scope_of(buffer) == "local") // 4
