"""HIP, with clang's builtins in place of ROCm's headers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from ... import ir
from ...ir import dtypes, ops
from ...passes.driver import Compilation
from ..cfamily.emitter import CEmitter
from ..cfamily.syntax import TYPES, Code, bits_type, call, infix, integer
from ..writer import VERBS

#: Functions that the compiler expands by itself, with full accuracy. The rest come from ROCm's math library.
_BUILTIN = ("fabs", "fmin", "fmax", "fma", "copysign", "sqrt", "floor", "ceil", "trunc", "rint", "round")
_BUILTIN_FOR_FLOAT = ("exp", "exp2", "log", "log2", "log10")
_OPERATORS = ("neg", "abs", "popcount", "clz", "isnan", "isinf", "isfinite", "max_nan", "min_nan", "divide", "dp4a")
_SIMDS = 4  # In a compute unit.


def _math_helpers() -> dict[str, str]:
    """C's math functions under their own names."""
    arities = {name: len(op.operands) for name, op in ops.MATH.items() if name not in (*_OPERATORS, "rsqrt")}
    helpers = {"printf": 'extern "C" __device__ int printf(const char*, ...);'}
    for name, arity in {**arities, "fabs": 1, "fmin": 2, "fmax": 2}.items():
        for ctype, suffix, width in (("float", "f", 32), ("double", "", 64)):
            parameters = ", ".join(f"{ctype} {letter}" for letter in "xyz"[:arity])
            if name in _BUILTIN or (name in _BUILTIN_FOR_FLOAT and width == 32):
                declaration, function = "", f"__builtin_{name}{suffix}"
            else:
                function = f"__ocml_{name}_f{width}"
                declaration = f'extern "C" __device__ {ctype} {function}({parameters});\n'
            body = call(function, *"xyz"[:arity])
            helpers[name + suffix] = f"{declaration}TL_DEVICE {ctype} {name}{suffix}({parameters}) {{ return {body}; }}"
    return helpers


class HipEmitter(CEmitter):
    preamble = "\n".join(
        [
            *(f"#define __{name}__ __attribute__(({name}))" for name in ("global", "device", "shared")),
            "#define TL_DEVICE __device__ inline __attribute__((always_inline))",
        ]
    )
    reserved = frozenset()
    thread_index = "__builtin_amdgcn_workitem_id_x()"
    block_indices = tuple(f"__builtin_amdgcn_workgroup_id_{axis}()" for axis in "xyz")
    kernel_qualifiers = 'extern "C" __global__ void'
    arena_declaration = "extern __shared__ uint8_t %s[] __attribute__((aligned(16)));"
    library_prefix = "tl::"
    fixed_code = {op: f"tl::{op.name}()" for op in (ops.SYNC_THREADS, ops.SYNC_WARP, ops.SYNC_GRID)}
    fixed_code[ops.ACTIVE_MASK] = "tl::ballot(true)"
    fast_functions = frozenset({"exp", "exp2", "exp10", "log", "log2", "log10", "sqrt", "rsqrt", "divide"})

    def __init__(self, compilation: Compilation) -> None:
        super().__init__(compilation)
        self.helpers.update(_math_helpers())

    def helper_files(self) -> list[Path]:
        files = [Path(__file__).with_name(name) for name in ("cdna.h", f"{self.target.arch}.h")]
        return [path for path in files if path.exists()]

    def prelude_support(self) -> tuple[str, Sequence[str]]:
        macros = "#define __host__ __attribute__((host))\n#define __forceinline__ inline __attribute__((always_inline))"
        return macros, ["uint", "ushort", "uchar", "rsqrtf", *_math_helpers()]

    def kernel_attributes(self, kernel: ir.Kernel) -> str:
        if math.prod(kernel.options.cluster or ()) > 1:
            raise ir.error(f"Clusters of blocks are NVIDIA's, and {self.target} has none.", "Use T.Kernel.")
        attributes = [f"amdgpu_flat_work_group_size(1, {kernel.threads})"]
        if blocks := kernel.options.min_blocks:
            waves = math.ceil(blocks * math.ceil(kernel.threads / self.target.warp_size) / _SIMDS)
            attributes.append(f"amdgpu_waves_per_eu({min(waves, 8)})")
        return f"__attribute__(({', '.join(attributes)}))"

    def other_operation(self, op: ir.Op, node: ir.Call) -> Code:
        fix = "Leave it out for AMD GPUs: T.copy, T.gemm and T.Pipelined work on every target."
        raise ir.error(f"`{op.name}` needs an NVIDIA GPU, and the target is {self.target}.", fix)

    # Wavefronts. Their lanes run in step, so only votes need a mask.

    def _mask(self, node: ir.Expr) -> Code:
        return integer(-1) if ir.as_int(node) == -1 else self.expr(node)

    def op_shuffle(self, node: ir.Call) -> Code:
        value, lane, width, _ = node.args
        function = f"tl::shuffle_{ir.attrs(node).mode}"
        return self.as_word(value, lambda word: call(function, word, self.index(lane), self.index(width)))

    def op_vote(self, node: ir.Call) -> Code:
        return call(f"tl::{ir.attrs(node).mode}", self.expr(node.args[0]), self._mask(node.args[1]))

    def op_match(self, node: ir.Call) -> Code:
        lanes = call(f"tl::match_{ir.attrs(node).mode}", self.word_of(node.args[0]), self._mask(node.args[1]))
        return call(TYPES[ir.dtype_of(node)], lanes)

    # Synchronisation

    def op_sync_count(self, node: ir.Call) -> Code:
        mode, predicate = ir.attrs(node).mode, ir.cast(node.args[0], "bool")
        count = call("tl::sync_count", self.expr(ir.negate(predicate) if mode == "and" else predicate))
        result = count if mode == "count" else infix(count, "==" if mode == "and" else "!=", integer(0))
        return call(TYPES[ir.dtype_of(node)], result)

    def op_fence(self, node: ir.Call) -> Code:
        return call("tl::device_fence") if ir.attrs(node).kind == "device" else self.other_operation(ops.FENCE, node)

    # Atomics

    def native_atomic(self, combiner: str, dtype: str, scope: str, order: str, returns: bool) -> str | None:
        if dtypes.bits(dtype) < 32 or (dtypes.is_float(dtype) and combiner in ("max", "min")):
            return None
        name = combiner if combiner == "exchange" else f"fetch_{VERBS[combiner]}"
        atomic = call(f"__hip_atomic_{name}", "address", "value", *_ordering(order, scope))
        return f"{'return ' * returns}{atomic};"

    def ordered_access(self, width: int, order: str, stores: bool) -> str:
        pointer = f"({'' if stores else 'const '}{bits_type(f'uint{width}')}*)address"
        if stores:
            return f"{call('__hip_atomic_store', pointer, 'value', *_ordering(order))};"
        return f"return {call('__hip_atomic_load', pointer, *_ordering(order))};"


def _ordering(order: str, scope: str = "global") -> tuple[str, str]:
    return f"__ATOMIC_{order.upper()}", f"__HIP_MEMORY_SCOPE_{'WORKGROUP' if scope == 'shared' else 'AGENT'}"
