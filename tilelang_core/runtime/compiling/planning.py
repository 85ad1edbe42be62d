"""From the IR to plain data: the signature of a traced function, and the plan of a lowered one."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import Any

from ... import ir
from ...errors import TileError
from ...ir import ops
from ...passes.driver import multiples
from ...targets.backends import EntryPoint, Origin, Source
from ...targets.signature import arguments_of
from ..launch import expressions
from ..launch.expressions import Expression
from ..launch.plan import MULTIPROCESSORS, KernelParam, Launch, Plan, Signature


def _encode(node: ir.Expr, names: dict[ir.Var, str]) -> Expression:
    """An expression as JSON. Raises `TileError` if the host cannot compute it from `names`."""
    kind, dtype = type(node), ir.dtype_of(node)
    if kind is ir.IntImm:
        return int(node.value)
    if kind is ir.FloatImm:
        return float(node.value)
    if kind is ir.Var and node in names:
        return ["var", dtype, names[node]]
    op = ir.op_of(node)
    operator = "Select" if op is ops.IF_THEN_ELSE else op.name if op else kind.__name__
    if operator not in expressions.OPERATORS:
        raise ir.error(
            f"`{ir.show(node)}` cannot be computed outside a kernel: the host knows only sizes and scalar arguments",
            fix="move it inside `T.Kernel`, or pass its value as a scalar argument",
        )
    encoded = [_encode(operand, names) for operand in ir.operands(node)]
    if operator == "reinterpret":  # The operand must say its dtype, which a bare number does not.
        encoded = [["Cast", ir.dtype_of(ir.operands(node)[0]), encoded[0]]]
    return [operator, dtype, *encoded]


def _try_encode(node: ir.Expr, names: dict[ir.Var, str]) -> Expression | None:
    try:
        return _encode(node, names)
    except TileError:
        return None


def _element_count(buffer: ir.Buffer, names: dict[ir.Var, str]) -> Expression:
    sizes = [_encode(size, names) for size in ir.shape_of(buffer)] or [1]
    return functools.reduce(lambda a, b: ["Mul", "int64", a, b], sizes)


def _accesses(func: ir.PrimFunc, as_declared: bool = False) -> tuple[set[ir.Var], set[ir.Var]]:
    """The buffers that are read, and those that are written, directly or through a view.

    External code counts as writing through any address, unless its access is taken `as_declared`.
    """
    read = {load.source for load in ir.find(func.body, ir.Load)}
    written = {store.buffer for store in ir.find(func.body, ir.Store)}
    views = []
    for call in ir.find(func.body, ir.Call):
        op, operands = ir.op_of(call), ir.args(call)
        assert op is not None
        if op is ops.VIEW:
            views.append([getattr(operand, "source", operand) for operand in operands])
            continue
        for position, operand in enumerate(operands):
            if type(operand) is ir.Region:
                effect = op.effect(position) or "rw"
                if as_declared and op is ops.ADDRESS_OF:
                    effect = ir.attrs(call).access
                if "w" in effect:
                    written.add(operand.source)
                if "r" in effect or (op in (ops.COPY, ops.FILL, ops.BULK_COPY) and ir.attrs(call).combiner):
                    read.add(operand.source)
    given = ir.variables(ir.calls(func.body, ops.CALL_EXTERN))
    for bind in ir.find(func.body, ir.Bind) if given else ():
        if bind.var in given and ir.op_of(bind.value) is ops.TENSOR_MAP:
            read.add(bind.value.args[0])
            written.add(bind.value.args[0])
    for view, base in reversed(views):
        for accessed in (read, written):
            if view in accessed:
                accessed.add(base)
    return read, written


def _modified(func: ir.PrimFunc, pointers: set[ir.Var]) -> set[ir.Var]:
    """The buffers that are written, and the pointers that lead anywhere but to a tensor that is only read."""
    _, written = _accesses(func, as_declared=True)
    sources = {pointer: {pointer} for pointer in pointers}
    for stmt in ir.walk(func.body) if pointers else ():
        found = set().union(*(sources.get(name, ()) for name in ir.variables(ir.own_exprs(stmt))))
        if type(stmt) is ir.Bind and not ir.calls(stmt.value, ops.CALL_EXTERN):
            sources[stmt.var] = found
        elif ir.op_of(stmt) is not ops.FROM_ADDRESS or ir.args(stmt)[0] in written:
            written |= found
    return written


def _unconditional(func: ir.PrimFunc) -> Iterator[ir.Stmt]:
    """The statements of the function and of its kernels that no branch, loop or return can skip."""
    for stmt in ir.statements(func.body):
        kernel = ir.Kernel.of(stmt)
        yield from takewhile(lambda each: not ir.has_jump(each), ir.statements(kernel.body)) if kernel else [stmt]


def _param(param: ir.Var, names: dict[ir.Var, str], pointers: Collection[str], **use: bool) -> KernelParam:
    name, dtype, is_pointer = str(param.name), ir.dtype_of(param), param.name in pointers
    if not ir.is_buffer(param):
        return KernelParam(name, "pointer" if is_pointer else "scalar", dtype, [], None, read=True, written=is_pointer)
    with ir.at(param.span):
        shape = [_encode(size, names) for size in ir.shape_of(param)]
        strides = [_encode(stride, names) for stride in param.ty.strides] or None
    return KernelParam(name, "tensor", dtype, shape, strides, **use)


def signature_of(func: ir.PrimFunc, outputs: Sequence[int], places: list[Origin]) -> Signature:
    attributes = ir.attrs(func)
    symbols = ir.symbols(func)
    names = {name: str(name.name) for name in (*func.params, *symbols) if not ir.is_buffer(name)}
    read, written = _accesses(func)
    params = [
        _param(param, names, attributes.pointers, read=param in read, written=param in written, is_output=at in outputs)
        for at, param in enumerate(func.params)
    ]
    live = [each for each in read | written if ir.scope_of(each) == "global"] + [func.params[i] for i in outputs]
    mentioned = ir.variables([func.body, [[buffer.ty.shape, buffer.ty.strides] for buffer in live]])
    sizes = {str(size.name): ir.dtype_of(size) for size in symbols if size.name != MULTIPROCESSORS}
    needed = [str(size.name) for size in symbols if size in mentioned and size.name in sizes]
    names = {name: text for name, text in names.items() if text != MULTIPROCESSORS}
    extents = [
        _element_count(buffer, names)
        for buffer in sorted(set(live) - set(func.params), key=lambda buffer: buffer.name)
        if set() < ir.variables(ir.shape_of(buffer)) <= names.keys()
    ]
    facts = [
        (condition, ir.show(ir.args(stmt)[0]), _place(places, stmt.span))
        for stmt in _unconditional(func)
        if ir.op_of(stmt) is ops.ASSUME and (condition := _try_encode(ir.args(stmt)[0], names)) is not None
    ]
    name = attributes.name
    pairs = list(zip(params, func.params, strict=True))
    modified = _modified(func, {each for param, each in pairs if param.kind == "pointer"})
    unchanged = [param.name for param, each in pairs if param.written and each not in modified]
    return Signature(name, params, list(outputs), sizes, needed, multiples(func), extents, facts, places, unchanged)


def _place(places: list[Origin], span: ir.Span | None) -> int:
    origin = ir.location(span)
    return places.index(origin) if origin in places else 0


class _HostPlanner:
    """Walks the statements outside the kernels."""

    def __init__(self, func: ir.PrimFunc, entries: Sequence[EntryPoint], places: list[Origin]) -> None:
        self.func, self.entries, self.places = func, entries, places
        self.names = {name: str(name.name) for name in (*func.params, *ir.symbols(func))}
        self.taken = Counter(self.names.values())
        self.launches: list[Launch] = []

    def define(self, name: ir.Var) -> str:
        """The user may bind one name several times, and a kernel may use more than one of the values."""
        self.taken[name.name] += 1
        count = self.taken[name.name]
        self.names[name] = str(name.name) if count == 1 else f"{name.name}#{count}"
        return self.names[name]

    def encode(self, node: ir.Expr) -> Expression:
        return _encode(node, self.names)

    def block(self, body: ir.Body) -> list[list[Any]]:
        planned = []
        for stmt in ir.statements(body):
            with ir.at(stmt.span):
                if step := self.statement(stmt):
                    planned.append([step[0], _place(self.places, stmt.span), *step[1:]])
        return planned

    def statement(self, stmt: ir.Stmt) -> list[Any] | None:
        kind, op = type(stmt), ir.op_of(stmt)
        if kernel := ir.Kernel.of(stmt):
            self.launches.append(self.launch(kernel, self.entries[len(self.launches)]))
            return ["launch", len(self.launches) - 1, [self.encode(size) for size in kernel.grid]]
        if kind is ir.Bind and ir.op_of(stmt.value) is ops.TENSOR_MAP:
            buffer, *sizes = ir.args(stmt.value)
            options, buffer = ir.attrs(stmt.value), getattr(buffer, "source", buffer)
            described = [self.names[buffer], ir.dtype_of(buffer), [self.encode(size) for size in sizes]]
            return [
                "tensor_map",
                self.define(stmt.var),
                *described,
                list(options.box),
                options.swizzle,
                *options.window,
            ]
        if kind is ir.Bind:
            return ["bind", self.define(stmt.var), self.encode(stmt.value)]
        if kind is ir.AllocBuffer and ir.scope_of(stmt.buffer) == "global":
            count = _element_count(stmt.buffer, self.names)
            return ["scratch", self.define(stmt.buffer), count, ir.dtype_of(stmt.buffer)]
        if kind is ir.IfThenElse:
            return ["if", self.encode(stmt.condition), self.block(stmt.then_case), self.block(stmt.else_case)]
        if kind is ir.For:
            return ["for", self.define(stmt.loop_var), self.encode(stmt.extent), self.block(stmt.body)]
        if op is ops.VIEW:
            view, base = (getattr(operand, "source", operand) for operand in ir.args(stmt))
            return ["alias", self.define(view), self.names[base]] if base in self.names else None
        if op is ops.FROM_ADDRESS:  # Kernels declare it again, so it matters here only to a tensor map.
            buffer, address = ir.args(stmt)
            encoded = _try_encode(address, self.names)
            return None if encoded is None else ["bind", self.define(buffer), encoded]
        if op in (ops.ASSUME, ops.DEVICE_ASSERT):
            (condition,) = ir.args(stmt)
            encoded = _try_encode(condition, self.names) if op is ops.ASSUME else self.encode(condition)
            message = ir.attrs(stmt).message or f"`{ir.show(condition)}` does not hold"
            return None if encoded is None else ["check", encoded, message]
        if op is ops.REMARK:
            return None
        raise ir.error("this statement cannot run outside a kernel", fix="move it inside `with T.Kernel(...)`")

    def launch(self, kernel: ir.Kernel, entry: EntryPoint) -> Launch:
        asserts = [
            (ir.attrs(stmt).message, _place(self.places, stmt.span))
            for stmt in ir.find(kernel.body, ir.Evaluate)
            if ir.op_of(stmt) is ops.DEVICE_ASSERT
        ]
        names = self.argument_names(kernel, entry)
        return Launch(
            symbol=entry.name,
            arguments=[(name, each.kind, each.dtype) for name, each in zip(names, entry.arguments, strict=True)],
            threads=entry.threads,
            shared_bytes=entry.shared_bytes,
            cluster=list(kernel.options.cluster or (1, 1, 1)),
            cooperative=entry.cooperative,
            dependent=entry.dependent,
            prints=bool(ir.calls(kernel.body, ops.PRINT)),
            asserts=asserts,
            place=_place(self.places, kernel.span),
        )

    def argument_names(self, kernel: ir.Kernel, entry: EntryPoint) -> list[str]:
        if all(self.taken[argument.name] == 1 for argument in entry.arguments):
            return [argument.name for argument in entry.arguments]
        return [self.names[name] for name in arguments_of(self.func, kernel)]


def plan_of(func: ir.PrimFunc, source: Source, places: list[Origin]) -> Plan:
    """The last of `places` must be the unknown one."""
    planner = _HostPlanner(func, source.entries, places)
    positions = {place: position for position, place in enumerate(places)}
    lines = [positions.get(origin, -1) for origin in source.origins]
    return Plan(planner.block(func.body), planner.launches, lines)
