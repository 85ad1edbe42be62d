"""Values, and statements that only declare something."""

from typing import Literal

from .. import build, nodes
from ..attributes import AnyLayout
from ..registry import Kind, define

IF_THEN_ELSE = define("if_then_else", Kind.PURE, "condition a b", "Evaluates only the chosen arm.")


def if_then_else(condition: nodes.Expr, a: nodes.Expr, b: build.Value) -> nodes.Expr:
    """The operation, or one arm if the condition is constant."""
    dtype, known = nodes.dtype_of(a), nodes.as_int(condition)
    b = build.expr(b, dtype)
    if known is None:
        return IF_THEN_ELSE(condition, a, b, dtype=dtype)
    return a if known else b


REINTERPRET = define("reinterpret", Kind.PURE, "value", "The same bits as another dtype of that width.")
IEEE = define(
    "ieee", Kind.PURE, "*values", "One `operation` with this `rounding`, never fused or approximated.",
    operation=str, rounding=Literal["rn", "rz", "ru", "rd"],
)  # fmt: skip
WARP_SIZE = define("warp_size", Kind.PURE, "", "The lanes in a warp; a constant once the target is known.")
CLUSTER_RANK = define("cluster_rank", Kind.PURE, "", "This block's number within its cluster.", needs="clusters")
CHECKED = define(
    "checked", Kind.PURE, "offset *indices",
    "`offset`, which came from these indices into the buffer `name` of this `shape`. The simulator checks them.",
    lowered=True, name=str, shape=tuple[int, ...],
)  # fmt: skip
ADDRESS_OF = define(
    "address_of", Kind.PURE, "region:rw", "A handle to the region's first element, for external code.",
    access=(Literal["r", "w", "rw"], "rw"),
)  # fmt: skip

_ARITY = {
    **dict.fromkeys(("exp", "exp2", "exp10", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "erf"), 1),
    **dict.fromkeys(("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"), 1),
    **dict.fromkeys(("asinh", "acosh", "atanh", "floor", "ceil", "trunc", "rint", "round"), 1),
    **dict.fromkeys(("abs", "neg", "popcount", "clz", "isnan", "isinf", "isfinite"), 1),
    **dict.fromkeys(("pow", "atan2", "fmod", "copysign", "hypot", "max_nan", "min_nan", "divide"), 2),
    **dict.fromkeys(("fma", "dp4a"), 3),
}
#: Elementwise functions, as in C: `rint` rounds ties to even and `round` away from zero. `max_nan` and `min_nan`
#: pass a NaN on; `dp4a` adds the dot product of the int8 quarters of two int32 values to a third. The result has the
#: operands' dtype, or bool for the three tests. With `fast`, the device may approximate; with `unfused`, it may
#: not merge the function with its neighbours.
MATH = {
    name: define(name, Kind.PURE, " ".join("xyz"[:arity]), f"The function {name}.", fast=bool, unfused=bool)
    for name, arity in _ARITY.items()
}

VIEW = define(
    "view", Kind.DECLARATION, "view base", "Declares `view`: the storage of `base` from its start, in another shape."
)
FROM_ADDRESS = define(
    "from_address", Kind.DECLARATION, "buffer address", "Declares a global buffer at an int64 address."
)
ASSUME = define(
    "assume", Kind.DECLARATION, "condition",
    "A fact from here on. Outside kernels, the launch checks it. "
    "With a `hint`, it only marks the line that set that option of the kernel.",
    hint=str | None, message=(str, ""),
)  # fmt: skip
ANNOTATE_LAYOUT = define("annotate_layout", Kind.DECLARATION, "buffer", "Asks for this `layout`.", layout=AnyLayout)
REMARK = define("remark", Kind.DECLARATION, "", "Leaves a `message` for the user at this line.", message=str)
