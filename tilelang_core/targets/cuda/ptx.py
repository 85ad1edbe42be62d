"""PTX instructions that come in too many variants to list: their text, and the registers that they take."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from ... import ir
from ..writer import VERBS

TYPES = {
    "float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64", "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2", "int8": "s8", "uint8": "u8", "int32": "s32", "uint32": "u32", "int64": "s64",
    "uint64": "u64",
}  # fmt: skip
_WIDTH = 100


def generation(arch: str) -> int:
    """90 for "sm_90a"."""
    return int(arch.removeprefix("sm_").rstrip("af"))


def operand_type(dtype: str) -> str:
    """The type of an operand of a GEMM."""
    return "tf32" if dtype == "float32" else TYPES[dtype]


def shape_name(node: ir.Call) -> str:
    return "m{}n{}k{}".format(*ir.attrs(node).shape)


def mma_name(node: ir.Call) -> str:
    a, b, c = map(ir.dtype_of, node.args[:3])
    return f"mma.sync.aligned.{shape_name(node)}.row.col.{TYPES[c]}.{operand_type(a)}.{operand_type(b)}.{TYPES[c]}"


def atomic_name(combiner: str, dtype: str, arch: str) -> str | None:
    """The operation and type of `atom` and `red`, if there is such an instruction."""
    width, operation = ir.dtypes.bits(dtype), "exch" if combiner == "exchange" else VERBS[combiner]
    if combiner == "sum" and (dtype == "float16" or (dtype == "bfloat16" and generation(arch) >= 90)):
        return f"add.noftz.{TYPES[dtype]}"
    if width < 32 or (combiner in ("max", "min") and ir.dtypes.is_float(dtype)):
        return None
    if combiner in ("sum", "max", "min"):
        return f"{operation}.{'u64' if (combiner, dtype) == ('sum', 'int64') else TYPES[dtype]}"
    return f"{operation}.b{width}"


def ordered_access(order: str, stores: bool) -> str:
    """The start of a load or store in a C++ memory order."""
    semantics = "relaxed" if order == "relaxed" else "release" if stores else "acquire"
    return f"{'fence.sc.gpu; ' if order == 'seq_cst' else ''}{'st' if stores else 'ld'}.{semantics}.gpu"


def vector(first: int, count: int) -> str:
    """A list of `count` operands in braces."""
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def registers(name: str, dtype: str, count: int, mode: str = "") -> list[str]:
    """The asm operands for an array. Narrow elements are packed into words."""
    if dtype in ("float32", "float64"):
        return [f'"{mode}{"f" if dtype == "float32" else "d"}"({name}[{number}])' for number in range(count)]
    array = name if dtype in ("int32", "uint32") else f"(({'' if mode else 'const '}uint32_t*){name})"
    return [f'"{mode}r"({array}[{number}])' for number in range(count)]


def shared(name: str) -> str:
    """The asm operand for a pointer into shared memory."""
    return f'"r"(shared_address({name}))'


def asm(text: str, outputs: Sequence[str] = (), inputs: Sequence[str] = (), memory: bool = True) -> str:
    """A volatile inline assembly statement, on one line if that is short."""
    clobbers = ' : "memory"' if memory else ""
    line = f'asm volatile("{text}" : {", ".join(outputs)} : {", ".join(inputs)}{clobbers});'.replace(":  :", "::")
    if len(line) <= _WIDTH + 14:
        return line
    lines = [f'"{part}"' for part in textwrap.wrap(text, _WIDTH, drop_whitespace=False)]
    for operands in (outputs, inputs):
        wrapped = textwrap.wrap(", ".join(each.replace(" ", "\0") for each in operands), _WIDTH) or [""]
        lines += [f"{'  ' if row else ': '}{part}".replace("\0", " ").rstrip() for row, part in enumerate(wrapped)]
    return "asm volatile(\n" + textwrap.indent("\n".join(lines), "  ") + clobbers + ");"
