"""Searching and rewriting the IR."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tvm_ffi

from . import build
from . import nodes as n
from .memo import by_node
from .nodes import Expr, Stmt, Var
from .registry import Effect, Op, effects_of, op_of
from .structure import Kernel

# What `tvm_ffi.structural_walk` calls. That works out its arguments anew each time, which takes longer than the walk.
_walk, _INNER_FIRST = tvm_ffi.get_global_func("ffi.StructuralWalk"), int(tvm_ffi.WalkOrder.POSTORDER)


@functools.cache
def _type_numbers(kinds: Any) -> list[int]:
    return [kind.__tvm_ffi_type_info__.type_index for kind in (kinds if type(kinds) is tuple else [kinds])]


@by_node
def find(root: Any, kinds: type | tuple[type, ...]) -> list[Any]:
    """Every node of these classes in a node or a list of nodes, inner ones first."""
    if type(root) is list:
        return [node for each in root for node in find(each, kinds)]
    found: list[Any] = []
    if type(root) is not n.IntImm or kinds is not Var:
        _walk(root, [(number, found.append) for number in _type_numbers(kinds)], (), _INNER_FIRST)
    return found


def calls(root: Any, *wanted: Op) -> list[n.Call]:
    return [call for call, op in _operations(root) if op in wanted]


@by_node
def _operations(root: Any) -> tuple[tuple[n.Call, Op | None], ...]:
    return tuple((call, op_of(call)) for call in find(root, n.Call))


def calls_that_may(root: Any, effects: Effect) -> list[n.Call]:
    """The calls that may have one of these effects, which includes those that declare nothing."""
    return [call for call, bits in _effects(root) if bits & effects._value_]


@by_node
def _effects(root: Any) -> tuple[tuple[n.Call, int], ...]:
    return tuple((call, bits) for call, _ in _operations(root) if (bits := effects_of(call)._value_))


def variables(root: Any) -> set[Var]:
    """The variables and buffers that occur."""
    return set(find(root, Var))


def replace(root: Any, kinds: type | tuple[type, ...], rule: Callable[[Any], Any]) -> Any:
    """Apply `rule` to every node of these classes, inner ones first. It returns the node or its replacement."""
    return tvm_ffi.structural_map(root, (kinds, rule))


def substitute(root: Any, values: Mapping[Var, Expr]) -> Any:
    """Replace variables by values of the same dtype, or buffers by buffers."""
    return replace(root, Var, lambda name: values.get(name, name)) if values else root


@by_node
def blocks_of(stmt: Stmt) -> list[Stmt]:
    """The statements directly inside a statement."""
    kind = type(stmt)
    if kind is n.SeqStmt:
        return list(stmt.seq)
    if kind is n.IfThenElse:
        return [stmt.then_case] if stmt.else_case is None else [stmt.then_case, stmt.else_case]
    return [stmt.body] if kind in (n.For, n.While, n.AttrStmt) else []


def walk(body: build.Body) -> Iterator[Stmt]:
    """Every statement in program order, outer ones first."""
    pending = build.statements(body)[::-1]
    while pending:
        stmt = pending.pop()
        if type(stmt) is not n.SeqStmt:
            yield stmt
        pending.extend(reversed(blocks_of(stmt)))


def map_blocks(stmt: Stmt, rule: Callable[[Stmt], build.Body]) -> Stmt:
    """A statement with `rule` applied to each statement directly inside it, at that statement's span."""

    def apply(child: Stmt) -> Stmt:
        token = build.current_span.set(child.span)
        try:
            result = rule(child)
            return build.seq(result) if result is None or type(result) in (list, tuple) else result
        finally:
            build.current_span.reset(token)

    old = blocks_of(stmt)
    new = [apply(child) for child in old]
    if all(a is b for a, b in zip(old, new, strict=True)):
        return stmt
    kind, span = type(stmt), stmt.span
    if kind is n.SeqStmt:
        with build.at(span):
            return build.seq(new)
    if kind is n.IfThenElse:
        return n.IfThenElse(stmt.condition, new[0], new[1] if build.statements(new[1:]) else None, span)
    if kind is n.For:
        return n.For(stmt.loop_var, stmt.min, stmt.extent, stmt.kind, new[0], None, stmt.annotations, None, span)
    if kind is n.While:
        return n.While(stmt.condition, new[0], span)
    return n.AttrStmt(stmt.node, stmt.attr_key, stmt.value, new[0], span)


def rewrite(body: build.Body, rule: Callable[[Stmt], build.Body]) -> Stmt:
    """Apply `rule` to statements, outer ones first. Where it returns None, go on inside; `[]` removes a statement."""

    def visit(stmt: Stmt) -> build.Body:
        result = None if type(stmt) is n.SeqStmt else rule(stmt)
        return map_blocks(stmt, visit) if result is None else result

    root = build.seq(body)
    with build.at(root.span):
        return build.seq(visit(root))


def map_exprs(stmt: Stmt, rule: Callable[[Any], Any]) -> Stmt:
    """A statement with `rule` applied to its own expressions, but not to the statements inside it."""
    kind, span = type(stmt), stmt.span
    if kind is n.Store:
        return n.Store(stmt.buffer, rule(stmt.value), [rule(index) for index in stmt.indices], span)
    if kind is n.Bind:
        return n.Bind(stmt.var, rule(stmt.value), span)
    if kind is n.Evaluate:
        return n.Evaluate(rule(stmt.value), span)
    if kind is n.IfThenElse:
        return n.IfThenElse(rule(stmt.condition), stmt.then_case, stmt.else_case, span)
    if kind is n.While:
        return n.While(rule(stmt.condition), stmt.body, span)
    if kind is n.For:
        extent = build.cast(rule(stmt.extent), n.dtype_of(stmt.loop_var))
        return n.For(stmt.loop_var, stmt.min, extent, stmt.kind, stmt.body, None, stmt.annotations, None, span)
    return stmt


@by_node
def own_exprs(stmt: Stmt) -> list[Expr]:
    """The expressions that `map_exprs` visits."""
    kind = type(stmt)
    if kind is n.Store:
        return [stmt.value, *stmt.indices]
    if kind in (n.Bind, n.Evaluate):
        return [stmt.value]
    if kind in (n.IfThenElse, n.While):
        return [stmt.condition]
    return [stmt.extent] if kind is n.For else []


def kernels(func: n.PrimFunc) -> list[Kernel]:
    def search(stmt: Stmt) -> list[Kernel]:
        kernel = Kernel.of(stmt)
        return [kernel] if kernel else [found for child in blocks_of(stmt) for found in search(child)]

    return search(func.body)


@by_node
def symbols(func: n.PrimFunc) -> list[Var]:
    """The run-time sizes: variables that the function uses but neither takes nor defines, in order of appearance."""
    defined = set(func.params)
    defined.update(stmt.var if type(stmt) is n.Bind else stmt.loop_var for stmt in find(func.body, (n.Bind, n.For)))
    for kernel in kernels(func):
        defined.update((*kernel.blocks, kernel.thread))
    used = dict.fromkeys(find([*func.params, func.body], Var))
    sizes = find([[name.ty.shape, name.ty.strides] for name in used if n.is_buffer(name)], Var)
    return [name for name in dict.fromkeys([*sizes, *used]) if name not in defined and not n.is_buffer(name)]


def map_operands(node: Any, rule: Callable[[Any], Any]) -> Any:
    """An expression with `rule` applied to its direct operands. Constants fold."""
    kind = type(node)
    if kind in n.BINARY:
        return build.binary(kind, rule(node.a), rule(node.b))
    if kind is n.Load:
        return build.load(node.source, [rule(index) for index in node.indices])
    if kind is n.Cast:
        return build.cast(rule(node.value), n.dtype_of(node))
    if kind is n.Call:
        return n.Call(node.op, [rule(operand) for operand in node.args], node.attrs, ret_ty=node.ty)
    if kind is n.Region:
        return build.region(node.source, *([rule(each) for each in axes] for axes in (n.starts(node), n.extents(node))))
    if kind is n.Select:
        return build.select(rule(node.condition), rule(node.true_value), rule(node.false_value))
    if kind is n.Not:
        return build.negate(rule(node.a))
    return n.BitwiseNot(rule(node.a)) if kind is n.BitwiseNot else node
