"""The headers that a kernel's own C may include and NVRTC lacks: the host's, upstream's, and a corner of CUTLASS.

The names are theirs, and the text is ours. What needs no `#include` is in `prelude.cuh`.
"""

from __future__ import annotations

import functools
from pathlib import Path

from . import ptx

_C_LIBRARY = ("stdint", "stddef", "stdio", "math", "assert", "string")
_UPSTREAM = "barrier common copy cuda_fp8 debug gemm intrin ldsm reduce threadblock_swizzle"
_CUTLASS = (
    *("cutlass/numeric_types.h", "cutlass/float8.h", "cutlass/gemm/collective/builders/sm90_common.inl"),
    *("cute/tensor.hpp", "cute/algorithm/gemm.hpp", "cute/atom/mma_atom.hpp"),
    *("cute/arch/copy_sm75.hpp", "cute/arch/copy_sm90.hpp", "cute/arch/mma_sm90.hpp"),
)
_ACCUMULATORS = range(2, 129, 2)  #: The registers of each `wgmma`, from 8 columns of float16 to 256 of float32.


def _wgmma(count: int, kind: str, in_registers: bool) -> str:
    """Inline assembly has a fixed list of operands, so there is one function for each length of the accumulator."""
    left = [f'"r"(a[{i}])' for i in range(4)] if in_registers else ['"l"(a)']
    after = count + len(left)
    a = ptx.vector(count, 4) if in_registers else f"%{count}"
    text = f"%{after + 2} {ptx.vector(0, count)}, {a}, %{after}, keep%{after + 3};"
    return (
        f"template <> struct Wgmma<{count}, {kind}, {int(in_registers)}> {{ template <class Text> static TL_DEVICE "
        f"void run({'const unsigned*' if in_registers else 'uint64_t'} a, uint64_t b, {kind}* c, bool keep) {{ "
        f'asm volatile("{{ .reg .pred keep; setp.ne.b32 keep, %{after + 1}, 0; {text} }}" : '
        + ", ".join(f'"+{"f" if kind == "float" else "r"}"(c[{i}])' for i in range(count))
        + f' : {", ".join(left)}, "l"(b), "r"(int(keep)), '
        + '"C"(Chars<Text::name>::text), "C"(Chars<Text::tail>::text)); } };'
    )


@functools.cache
def headers() -> dict[str, str]:
    here = Path(__file__).parent
    forms = (_wgmma(n, kind, held) for n in _ACCUMULATORS for kind in ("float", "unsigned") for held in (False, True))
    empty = ("cuda.h", "cuda_runtime.h", *(form % name for name in _C_LIBRARY for form in ("%s.h", "c%s")))
    return {
        **dict.fromkeys((*empty, *(f"tl_templates/cuda/{name}.h" for name in _UPSTREAM.split())), "\n"),
        **dict.fromkeys(_CUTLASS, "#include <tile/cutlass.cuh>\n"),
        "type_traits": (here / "type_traits.cuh").read_text(),
        "tile/cutlass.cuh": (here / "cutlass.cuh").read_text(),
        "tile/wgmma_forms.cuh": "\n".join(forms),
        "tl_templates/cuda/instruction/wgmma.h": (here / "wgmma_templates.cuh").read_text(),
    }
