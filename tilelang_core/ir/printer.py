"""The IR as Python-like text, with the source line behind each line."""

from __future__ import annotations

from typing import Any, NamedTuple

from . import build
from . import nodes as n
from .memo import by_node
from .registry import attrs, op_of
from .structure import Kernel, ParallelLoop, ThreadGroup

_LEVELS = ("or", "and", "not", "== != < <= > >=", "|", "^", "&", "<< >>", "+ -", "* / // %", "~")
_PRECEDENCE = {symbol: level for level, symbols in enumerate(_LEVELS) for symbol in symbols.split()}
_LOOPS = {n.ForKind.SERIAL: "range", n.ForKind.UNROLLED: "unroll", n.ForKind.VECTORIZED: "vectorized"}


class Listing(NamedTuple):
    text: str
    #: For each line of the text, the file and line that it came from.
    origins: list[tuple[str | None, int | None]]


def show(node: Any, level: int = 0) -> str:
    """An expression, region or buffer as text; in parentheses if it binds less tightly than `level`."""
    kind = type(node)
    if kind is n.Var:
        return str(node.name)
    if kind in (n.IntImm, n.FloatImm):
        dtype = n.dtype_of(node)
        if dtype == "bool":
            return str(bool(node.value))
        text = str(node.value) if kind is n.IntImm or dtype == "float64" else repr(float(f"{node.value:.9g}"))
        return text if dtype in ("int32", "float32") else f"{dtype}({text})"
    if kind in n.BINARY or kind in (n.Not, n.BitwiseNot):
        symbol = n.BINARY.get(kind) or ("not" if kind is n.Not else "~")
        if symbol not in _PRECEDENCE:
            return f"{symbol}({show(node.a)}, {show(node.b)})"
        own = _PRECEDENCE[symbol]
        if kind in n.BINARY:
            text = f"{show(node.a, own + (kind in n.COMPARISONS))} {symbol} {show(node.b, own + 1)}"
        else:
            text = ("not " if kind is n.Not else "~") + show(node.a, own)
        return f"({text})" if own < level else text
    if kind is n.Load:
        return _element(node.source, node.indices)
    if kind is n.Region:
        return _region(node)
    if kind is n.Cast:
        return f"{n.dtype_of(node)}({show(node.value)})"
    if kind is n.Select:
        return _call("select", [node.condition, node.true_value, node.false_value], {})
    if op := op_of(node):
        result = {"dtype": n.dtype_of(node)} if op.name == "reinterpret" else {}
        return _call(op.name, node.args, attrs(node).stored() | result)
    return node if isinstance(node, str) else repr(node)


def _element(buffer: n.Buffer, indices: Any) -> str:
    return str(buffer.name) if n.scope_of(buffer) == "var" else f"{buffer.name}[{', '.join(map(show, indices))}]"


@by_node
def _region(region: n.Region) -> str:
    axes = []
    for start, extent, size in zip(n.starts(region), n.extents(region), n.shape_of(region.source), strict=True):
        if n.as_int(start) == 0 and n.same(extent, size):
            axes.append(":")
        else:
            axes.append(show(start) if n.as_int(extent) == 1 else f"{show(start)} :+ {show(extent)}")
    return str(region.source.name) + ("" if set(axes) == {":"} else f"[{', '.join(axes)}]")


def _call(name: str, operands: Any, options: dict[str, Any]) -> str:
    keywords = [f"{key}={options[key]!r}" for key in sorted(options)]
    return f"{name}({', '.join([*map(show, operands), *keywords])})"


def _type(name: n.Var) -> str:
    if not n.is_buffer(name):
        return n.dtype_of(name)
    strides = f" strides ({', '.join(map(show, name.ty.strides))})" if len(name.ty.strides) else ""
    return f"{n.dtype_of(name)}[{', '.join(map(show, n.shape_of(name)))}]{strides}"


@by_node  # Most statements outlive many passes.
def _simple(stmt: n.Stmt) -> str:
    kind = type(stmt)
    if kind is n.Store:
        return f"{_element(stmt.buffer, stmt.indices)} = {show(stmt.value)}"
    if kind is n.Bind:
        return f"{stmt.var.name} = {show(stmt.value)}"
    if kind is n.AllocBuffer:
        return f"{stmt.buffer.name} = {_call(n.scope_of(stmt.buffer), [_type(stmt.buffer)], attrs(stmt).stored())}"
    if kind is not n.Evaluate:
        return kind.__name__.lower()
    if (op := op_of(stmt)) and op.name in ("view", "from_address"):
        declared, origin = stmt.value.args
        return f"{declared.name} = {op.name}({show(origin)}, {_type(declared)})"
    return show(stmt.value)


@by_node
def _headed_blocks(stmt: n.Stmt) -> list[tuple[str, n.Stmt]]:
    """The heading and body of each block of a compound statement."""
    if kernel := Kernel.of(stmt):
        call = _call("kernel", kernel.grid, {"threads": kernel.threads, **kernel.options.stored()})
        return [(f"with {call} as {', '.join(map(show, (*kernel.blocks, kernel.thread)))}:", kernel.body)]
    if group := ThreadGroup.of(stmt):
        return [(f"with threads({group.first} :+ {group.count}):", group.body)]
    if loop := ParallelLoop.of(stmt):
        indices = ", ".join(map(show, loop.indices))
        return [(f"for {indices} in {_call('parallel', loop.extents, loop.options.stored())}:", loop.body)]
    if type(stmt) is n.For:
        call = _call(_LOOPS[stmt.kind], [stmt.extent], attrs(stmt).stored())
        return [(f"for {stmt.loop_var.name} in {call}:", stmt.body)]
    if type(stmt) is n.While:
        return [(f"while {show(stmt.condition)}:", stmt.body)]
    if type(stmt) is n.IfThenElse:
        otherwise = [] if stmt.else_case is None else [("else:", stmt.else_case)]
        return [(f"if {show(stmt.condition)}:", stmt.then_case), *otherwise]
    return []


def listing(root: n.PrimFunc | n.Stmt) -> Listing:
    """A function or a statement as text. In a region, `a :+ n` is the `n` elements from `a`."""
    lines: list[tuple[str, n.Span | None]] = []

    def block(body: n.Stmt, indent: str) -> None:
        inside = build.statements(body)
        if not inside:
            lines.append((indent + "pass", body.span))
        for stmt in inside:
            blocks = _headed_blocks(stmt)
            if not blocks:
                lines.append((indent + _simple(stmt), stmt.span))
            for heading, inner in blocks:
                lines.append((indent + heading, stmt.span))
                block(inner, indent + "    ")

    if isinstance(root, n.PrimFunc):
        params = ", ".join(f"{param.name}: {_type(param)}" for param in root.params)
        lines.append((f"def {attrs(root).name}({params}):", root.span))
        block(root.body, "    ")
    else:
        block(root, "")
    return Listing("\n".join(text for text, _ in lines), [n.location(span) for _, span in lines])
