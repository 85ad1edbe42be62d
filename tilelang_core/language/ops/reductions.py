"""Reductions, scans, and reducers that accumulate inside parallel loops."""

from __future__ import annotations

from typing import Any

from ... import ir
from ..control.loops import nested, parallel
from ..program.builder import current, in_kernel
from ..program.diagnostics import describe, named, reject
from ..values.buffers import Buffer, Element, Region, region_of, shape_text
from ..values.scalars import Value, binary, constant, convert, logical, logical_not, scalar, static_int, truth
from .allocation import scratch, variable
from .copies import copy, fill, same_shape, tile_operation


def _axis(region: Region, dim: Any, what: str, operand: Any) -> int:
    axis, rank = static_int(dim, "dim"), len(region.extents)
    if not -rank <= axis < rank:
        raise reject(f"{what} got dim={axis}, but {operand} has {rank} axes", f"use a dim from 0 to {rank - 1}")
    return axis % rank


def _on_chip(what: str, source: Region, target: Region) -> None:
    for region in (source, target):
        if region.buffer.space == "global":
            raise reject(f"{what} cannot work on the global tensor `{region.buffer.name}`", "T.copy a tile of it first")
    if (source.buffer.space in ("local", "var")) != (target.buffer.space in ("local", "var")):
        raise reject(
            f"{what} mixes `{source.buffer.name}` ({source.buffer.space}) with `{target.buffer.name}` "
            f"({target.buffer.space}), but only one of them belongs to a single thread",
            "allocate both with T.alloc_fragment, or both with T.alloc_local",
        )


def check_combiner(combiner: str, dtype: Any, what: str) -> None:
    if combiner not in ir.COMBINERS:
        raise reject(f"{what} cannot combine by {describe(combiner)}", f"use one of {', '.join(ir.COMBINERS)}")
    if combiner.startswith("bit") and "float" in dtype:
        raise reject(f"{what} needs integers, but got {dtype}", "use T.view to reach the bits")


def reduce(
    buffer: Any,
    out: Any,
    reduce_type: str,
    dim: int = -1,
    clear: bool = True,
    batch: int = 1,
    nan_propagate: bool = False,
    annotations: Any = None,
) -> None:
    """Fold one axis of a tile into `out`, which has that axis removed or of size 1."""
    what, combiner = f"T.reduce_{reduce_type}", str(reduce_type).removeprefix("abs")
    source, target = region_of(buffer, f"the input of {what}"), region_of(out, f"the output of {what}")
    _on_chip(what, source, target)
    check_combiner(combiner, source.dtype + target.dtype, what)
    axis = _axis(source, dim, what, buffer)
    rest = source.extents[:axis] + source.extents[axis + 1 :]
    if not same_shape([extent for extent in rest if constant(extent) != 1], target.long_shape()):
        raise reject(
            f"{what} of {buffer} along axis {axis} gives the shape {shape_text(rest or [1])}, but the output is {out}",
            "check dim, and the shape of the output",
        )
    flags = {"absolute": combiner != reduce_type, "clear": bool(clear), "nan": bool(nan_propagate)}
    stmt = ir.ops.REDUCE.stmt(source.place(), target.place(), dim=axis, combiner=combiner, **flags)
    tile_operation(what, source, target).emit(stmt)


def _reduction(kind: str) -> Any:
    def function(
        buffer: Any,
        out: Any,
        dim: int = -1,
        clear: bool = True,
        batch: int = 1,
        nan_propagate: bool = False,
        annotations: Any = None,
    ) -> None:
        reduce(buffer, out, kind, dim, clear, batch, nan_propagate)

    doc = f"Fold axis `dim` by {kind} into `out`; unless `clear`, what `out` held counts once."
    return named(f"reduce_{kind}", doc, function)


reduce_sum, reduce_max, reduce_min, reduce_absmax = map(_reduction, ("sum", "max", "min", "absmax"))
reduce_bitand, reduce_bitor, reduce_bitxor = map(_reduction, ("bitand", "bitor", "bitxor"))


def reduce_abssum(buffer: Any, out: Any, dim: int = -1, batch: int = 1, annotations: Any = None) -> None:
    """The sum of the magnitudes along one axis."""
    reduce(buffer, out, "abssum", dim)


def _scan(what: str, combiner: str, src: Any, dst: Any, dim: Any, reverse: Any) -> None:
    source = region_of(src, f"the input of {what}")
    target = source if dst is None else region_of(dst, f"the output of {what}")
    _on_chip(what, source, target)
    if not same_shape(source.long_shape(), target.long_shape()):
        raise reject(f"{what} needs equal shapes, but got {src} and {dst}")
    axis = _axis(source, dim, what, src)
    stmt = ir.ops.SCAN.stmt(source.place(), target.place(), dim=axis, combiner=combiner, reverse=bool(reverse))
    tile_operation(what, source, target).emit(stmt)


def cumsum(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """Inclusive running sums along one axis, in place without `dst`."""
    _scan("T.cumsum", "sum", src, dst, dim, reverse)


def cummax(src: Any, dst: Any = None, dim: int = 0, reverse: bool = False, annotations: Any = None) -> None:
    """Inclusive running maxima along one axis, in place without `dst`."""
    _scan("T.cummax", "max", src, dst, dim, reverse)


def alloc_reducer(shape: Any, dtype: Any, op: str = "sum", replication: str | None = None) -> Buffer:
    """A fragment that the iterations of parallel loops accumulate into, until `T.finalize_reducer`."""
    if replication not in (None, "all", "none"):
        raise reject(f"replication cannot be {describe(replication)}", "leave it out, or use 'all' or 'none'")
    made = scratch(in_kernel("T.alloc_reducer").hint("reducer"), shape, dtype, "fragment")
    check_combiner(op, made.dtype, "a reducer")
    made.combiner, made.accumulating, made.update = op, True, update_by_assignment
    current().launch.state.setdefault("reducers", []).append(made)
    return made


def _reducer(operand: Any, what: str) -> Buffer:
    buffer = region_of(operand, f"the operand of {what}").buffer
    if buffer.combiner is None:
        raise reject(f"{what} needs a reducer, but got {buffer}", "allocate it with T.alloc_reducer")
    return buffer


def reducer_init(reducer: Any, init: Any = None) -> None:
    """Start a reducer from `init`, by default its identity."""
    buffer = _reducer(reducer, "T.reducer_init")
    fill(reducer, ir.dtypes.identity(str(buffer.combiner), buffer.dtype.held) if init is None else init)


def reducer_update(target: Any, value: Any) -> None:
    """Fold a value into one element of a reducer."""
    buffer = _reducer(target, "T.reducer_update")
    if not isinstance(target, Element):
        raise reject(f"T.reducer_update needs one element, but got {target}", "index the reducer")
    if not buffer.accumulating:
        raise reject(f"the reducer `{buffer.name}` is updated after T.finalize_reducer", "call T.reducer_init again")
    held = convert(value, target.held)
    if any(name.same_as(buffer.var) for name in ir.variables(held.expr)):
        raise reject(f"the reducer `{buffer.name}` is read before T.finalize_reducer", "finalize it first")
    if in_kernel("T.reducer_update").inside("parallel"):
        current().emit(ir.ops.REDUCE_UPDATE.stmt(target.place(), held.expr, combiner=buffer.combiner))
        return
    used = ir.variables(current().sources(held.expr) + [entry.expr for entry in target.indices])
    private = [name for name in used if ir.is_buffer(name) and ir.scope_of(name) in ("local", "var")]
    if private or current().launch.thread in used:
        raise reject(
            f"the reducer `{buffer.name}` is updated outside T.Parallel with a value that may differ between threads",
            "update it in a T.Parallel loop, or use T.warp_reduce_sum or an atomic",
        )
    with parallel(1):
        reducer_update(target, held)


def update_by_assignment(target: Element, value: Value) -> bool:
    """Treat `r[i] = r[i] + x` and its like as an update. False if it is an ordinary store."""
    buffer = target.buffer
    if not any(name.same_as(buffer.var) for name in ir.variables(value.expr)):
        return False
    if ir.same(value.expr, target.expr):
        return True
    if ir.op_of(value.expr) is ir.ops.IF_THEN_ELSE and buffer.var not in ir.variables(value.expr.args[0]):
        condition, *arms = map(Value, value.expr.args)
        condition = current().settle("chosen", condition)
        for reached, arm in zip((condition, logical_not(condition)), arms, strict=True):
            with current().when(reached):
                target.store(arm)
        return True
    kind = ir.COMBINERS[str(buffer.combiner)]
    terms = _terms(value.expr, kind)
    others = [term for term in terms if not ir.same(term.value if type(term) is ir.Cast else term, target.expr)]
    if len(others) != len(terms) - 1 or not others:
        loops = {index for block in current().stack if block.kind == "parallel" for index in block.indices}
        if loops and all(any(index.same_as(entry.expr) for entry in target.indices) for index in loops):
            return False  # Each element is changed once, as when a running sum is rescaled.
        raise reject(
            f"`{buffer.name}` is a reducer by {buffer.combiner}, so until T.finalize_reducer an element can only be "
            "combined with a new value",
            "write r[i] += x for a sum, or r[i] = T.max(r[i], x) for a maximum",
        )
    total = Value(others[0])
    for term in others[1:]:
        total = binary(kind, total, Value(term))
    reducer_update(target, total)
    return True


def _terms(expr: ir.Expr, kind: Any) -> list[ir.Expr]:
    if type(expr) is ir.Sub and kind is ir.Add:
        return [*_terms(expr.a, kind), (-Value(expr.b)).expr]
    if ir.op_of(expr) is ir.ops.MATH["fma"] and kind is ir.Add:
        return [ir.mul(expr.args[0], expr.args[1]), *_terms(expr.args[2], kind)]
    if isinstance(expr, kind):
        return _terms(expr.a, kind) + _terms(expr.b, kind)
    return [expr]


def finalize_reducer(reducer: Any, dst: Any = None, batch: int = 1, annotations: Any = None) -> None:
    """Combine what the threads accumulated, in place or into the fragment `dst`."""
    buffer = _reducer(reducer, "T.finalize_reducer")
    whole = buffer.whole()
    stmt = ir.ops.FINALIZE_REDUCER.stmt(whole.place(), combiner=buffer.combiner)
    tile_operation("T.finalize_reducer", whole).emit(stmt)
    buffer.accumulating = False
    if dst is not None:
        copy(buffer, dst)


def _test(what: str, operand: Any, wanted: bool) -> Value:
    """Whether any element's truth is `wanted`. Short runs are one expression, which a pipeline can run ahead."""
    region = region_of(operand, f"the operand of {what}")
    shape = region.long_shape()
    in_kernel(what)

    def matches(at: Any) -> Value:
        return truth(region.at(at)) if wanted else logical_not(region.at(at))

    if len(shape) <= 1 and all(constant(size) is not None and size <= 32 for size in shape):
        found = scalar(False)
        for at in [[lane] for lane in range(shape[0])] if shape else [[]]:
            found = logical(ir.Or, found, matches(at))
        return found
    flag = variable("found", "bool")
    with nested(*shape) as at:
        flag.store(logical(ir.Or, flag, matches(at)))
    return flag


def any_of(buffer: Any) -> Value:
    """Whether any element of a buffer or slice is true."""
    return _test("T.any_of", buffer, True)


def all_of(buffer: Any) -> Value:
    """Whether every element of a buffer or slice is true."""
    return logical_not(_test("T.all_of", buffer, False))
