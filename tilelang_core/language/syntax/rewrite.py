"""Rewrites a kernel's syntax tree so that its assignments and control flow call a `Frame`.

    x = a if c else b          _tile_.at(7, 'x');  x = _tile_.assign('x', _tile_.choose(c, lambda: a, lambda: b))

Line numbers are kept, so Python's own errors and tracebacks still point at the user's source.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from ...errors import TileError

FRAME = "_tile_"
_BUILTINS = ("min", "max", "any", "all", "int", "float", "bool")
_UNSUPPORTED = {ast.Yield: "yield", ast.YieldFrom: "yield from", ast.Await: "await", ast.AsyncFor: "async for"}


def _name(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def _method(owner: str, method: str, *args: Any) -> ast.Call:
    nodes = [arg if isinstance(arg, ast.expr) else ast.Constant(arg) for arg in args]
    return ast.Call(ast.Attribute(_name(owner), method, ast.Load()), nodes, [])


def _hook(method: str, *args: Any) -> ast.Call:
    return _method(FRAME, method, *args)


def _thunk(body: ast.expr) -> ast.Lambda:
    return ast.Lambda(positional([]), body)


def _set(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)


def positional(names: Iterable[str]) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def parameters(node: ast.FunctionDef | ast.Lambda) -> list[ast.arg]:
    """In the order of the signature."""
    given = node.args
    listed = [*given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg]
    return [arg for arg in listed if arg is not None]


def _targets(target: ast.expr) -> list[str]:
    if isinstance(target, ast.Tuple | ast.List):
        return [name for part in target.elts for name in _targets(part)]
    return [target.id] if isinstance(target, ast.Name) else []


def _defined(node: ast.AST) -> list[str]:
    """The names that a definition or an import binds."""
    if isinstance(node, ast.Import | ast.ImportFrom):
        return [each.asname or each.name.partition(".")[0] for each in node.names]
    return [node.name] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) else []


def _leaving(node: ast.AST, in_loop: bool = False) -> Iterator[ast.AST]:
    """The jumps that can leave a statement."""
    if isinstance(node, ast.Return) or (isinstance(node, ast.Break | ast.Continue) and not in_loop):
        yield node
    for child in () if _defined(node) else ast.iter_child_nodes(node):
        yield from _leaving(child, in_loop or (isinstance(node, ast.For | ast.While) and child in node.body))


def own_nodes(function: ast.FunctionDef) -> list[ast.AST]:
    """The nodes of a function's body, outside the functions and classes that it defines."""
    found: list[ast.AST] = list(function.body)
    for node in found:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            found.extend(ast.iter_child_nodes(node))
    return found


class _Expressions(ast.NodeTransformer):
    """Python gives no way to overload `and`, `or`, `not`, `in`, chained comparisons or the conditional expression."""

    def __init__(self, names: set[str], inline: set[str], filename: str) -> None:
        self.names, self.inline, self.filename = names, inline, filename

    def visit(self, node: ast.AST) -> Any:
        if type(node) in _UNSUPPORTED:
            raise TileError(f"`{_UNSUPPORTED[type(node)]}` cannot be used in a kernel", self.filename, node.lineno)  # type: ignore[attr-defined]
        return ast.copy_location(super().visit(node), node)

    def holder(self, node: ast.expr) -> ast.expr:
        """An expression of which only a part is wanted."""
        if isinstance(node, ast.Name):
            value: ast.expr = node
            if node.id in self.names and node.id in self.inline:
                value = _hook("recall", node.id, _thunk(node))
            elif node.id in self.names:
                value = _hook("read", node.id, node)
            return ast.copy_location(_hook("named", node.id, value), node)
        if isinstance(node, ast.Attribute):
            node.value = self.holder(node.value)
        elif isinstance(node, ast.Subscript):
            node.value, node.slice = _hook("opened", self.holder(node.value)), _hook("entry", self.key(node))
        else:
            return self.visit(node)
        return node

    def key(self, node: ast.Subscript) -> ast.expr:
        """What stands between the brackets, as a value."""
        return ast.Subscript(_name(FRAME), self.visit(node.slice), ast.Load())

    def _used(self, node: ast.Name | ast.Attribute | ast.Subscript) -> ast.expr:
        if not isinstance(node.ctx, ast.Load):
            return node
        return _hook("used", self.holder(node), not isinstance(node, ast.Name))

    visit_Name = visit_Attribute = visit_Subscript = _used

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        name = node.target.id
        node.value = _hook("assign", name, self.visit(node.value)) if name in self.names else self.visit(node.value)
        return _hook("used", node, False)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        is_builtin = isinstance(node.func, ast.Name) and node.func.id in _BUILTINS
        self.generic_visit(node)
        if is_builtin:
            node.func = _hook("builtin", node.func)
        return _hook("made", node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        return _hook("made", self.generic_visit(node))

    def test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth is wanted."""
        if not isinstance(node, ast.BoolOp):
            return self.visit(node)
        first, *rest = map(self.test, node.values)
        return ast.copy_location(_hook("connect_tests", isinstance(node.op, ast.And), first, *map(_thunk, rest)), node)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        first, *rest = (self.visit(value) for value in node.values)
        return _hook("connect", isinstance(node.op, ast.And), first, *map(_thunk, rest))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        if isinstance(node.op, ast.Not):
            return _hook("negate", self.test(node.operand))
        return _hook("made", self.generic_visit(node))

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _hook("choose", self.test(node.test), _thunk(self.visit(node.body)), _thunk(self.visit(node.orelse)))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn | ast.Is | ast.IsNot):
            return node
        operators = tuple(type(op).__name__ for op in node.ops)
        return _hook("compare", operators, node.left, *map(_thunk, node.comparators))

    def _scoped(self, node: ast.AST, own: Iterable[str]) -> ast.AST:
        names, self.names = self.names, self.names - set(own)
        self.generic_visit(node)
        self.names = names
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.generic_visit(node.args)
        inline = [each.target.id for each in ast.walk(node.body) if isinstance(each, ast.NamedExpr)]
        body = ast.Expr(node.body)
        self._scoped(body, [*inline, *(arg.arg for arg in parameters(node))])
        node.body = body.value
        return node

    def _comprehension(self, node: Any) -> ast.AST:
        return self._scoped(node, (name for clause in node.generators for name in _targets(clause.target)))

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = _comprehension


class Rewriter:
    """Rewrites the statements of one function, in place."""

    def __init__(self, function: ast.FunctionDef, filename: str) -> None:
        nodes = own_nodes(function)
        stored = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        stored |= {name for node in nodes for name in _defined(node)}
        cleaned = [node for node in nodes if isinstance(node, ast.Try) and node.finalbody]
        parts = [part for node in cleaned for part in (*node.body, *node.handlers, *node.orelse)]
        self.in_try = {jump for part in parts for jump in _leaving(part)}  #: Those that a `finally` clause follows.
        self.parameters = {arg.arg for arg in parameters(function)}
        self.outer = {name for node in nodes if isinstance(node, ast.Nonlocal | ast.Global) for name in node.names}
        inline = {node.target.id for node in nodes if isinstance(node, ast.NamedExpr)}
        expressions = _Expressions(stored, inline, filename)
        self.expr, self.test = expressions.visit, expressions.test
        self.holder, self.key = expressions.holder, expressions.key
        self.temporaries = 0

    def block(self, body: list[ast.stmt]) -> list[ast.stmt]:
        result = []
        for stmt in body:
            made = getattr(self, f"_{type(stmt).__name__}", self._other)(stmt)
            for new in [ast.Expr(_hook("at", stmt.lineno, *self._hints(stmt))), *made]:
                if not hasattr(new, "lineno"):
                    new.lineno = new.end_lineno = stmt.lineno
                    new.col_offset = new.end_col_offset = stmt.col_offset
                result.append(new)
        return result

    @staticmethod
    def _hints(stmt: ast.stmt) -> list[str]:
        if isinstance(stmt, ast.Assign):
            return _targets(stmt.targets[0])
        if isinstance(stmt, ast.With):
            return _targets(stmt.items[0].optional_vars) if stmt.items[0].optional_vars else []
        return _targets(stmt.target) if isinstance(stmt, ast.For | ast.AnnAssign) else []

    def _temporary(self) -> str:
        self.temporaries += 1
        return f"{FRAME}{self.temporaries}"

    def _other(self, stmt: ast.stmt) -> list[ast.stmt]:
        """Definitions and imports are plain Python; `try` and `match` are too, around rewritten blocks."""
        if isinstance(stmt, ast.FunctionDef):
            stmt.args.defaults = list(map(self.expr, stmt.args.defaults))
            stmt.args.kw_defaults = [default and self.expr(default) for default in stmt.args.kw_defaults]
        if names := _defined(stmt):
            return [stmt, *(ast.Expr(_hook("define", name, _name(name))) for name in names)]
        if isinstance(stmt, ast.Match):
            flags = [each for case in stmt.cases for each in ast.walk(case.pattern) if type(each) is ast.MatchSingleton]
            if any(each.value is not None for each in flags):
                stmt.subject = _hook("subject", self.expr(stmt.subject))
        if isinstance(stmt, ast.Nonlocal | ast.Global):
            return [stmt, *(ast.Expr(_hook("inherit", name, _thunk(_name(name)))) for name in stmt.names)]
        for part in [stmt, *getattr(stmt, "handlers", ()), *getattr(stmt, "cases", ())]:
            for field in ("body", "orelse", "finalbody"):
                if hasattr(part, field):
                    setattr(part, field, self.block(getattr(part, field)))
        return [stmt]

    def _store(self, target: ast.expr, value: ast.expr) -> list[ast.stmt]:
        if isinstance(target, ast.Name):
            old = [_thunk(_name(target.id))] if target.id in self.outer else []
            return [_set(target.id, _hook("assign", target.id, value, *old))]
        if isinstance(target, ast.Subscript):
            return [ast.Expr(_hook("store", value, self.holder(target.value), self.key(target)))]
        if isinstance(target, ast.Attribute):
            return [ast.Expr(_hook("store_attribute", value, self.holder(target.value), target.attr))]
        assert isinstance(target, ast.Tuple | ast.List)
        names = [self._temporary() for _ in target.elts]
        places: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
        stores = []
        for position, part in enumerate(target.elts):
            if isinstance(part, ast.Starred):
                places[position], part = ast.Starred(places[position], ast.Store()), part.value
            stores += self._store(part, _name(names[position]))
        count = None if any(isinstance(place, ast.Starred) for place in places) else len(places)
        return [ast.Assign([ast.Tuple(places, ast.Store())], _hook("unpack", value, count)), *stores]

    def _Expr(self, stmt: ast.Expr) -> list[ast.stmt]:
        return [ast.Expr(_hook("evaluate", self.expr(stmt.value)))]

    def _Assign(self, stmt: ast.Assign) -> list[ast.stmt]:
        value = self.expr(stmt.value)
        if isinstance(stmt.value, ast.List | ast.ListComp) and isinstance(stmt.targets[0], ast.Name):
            value = _hook("capture_items", stmt.targets[0].id, value)
        if len(stmt.targets) == 1:
            return self._store(stmt.targets[0], value)
        held = self._temporary()
        stores = [store for target in stmt.targets for store in self._store(target, _name(held))]
        return [_set(held, _hook("capture", "value", value)), *stores]

    def _AugAssign(self, stmt: ast.AugAssign) -> list[ast.stmt]:
        target, operator, value = stmt.target, type(stmt.op).__name__, self.expr(stmt.value)
        if isinstance(target, ast.Subscript):
            update = _hook("update", self.holder(target.value), self.key(target), operator)
            return [ast.Expr(ast.Call(update, [value], []))]
        if isinstance(target, ast.Name):
            old = self.expr(ast.copy_location(_name(target.id), target))
        else:
            old = self.expr(ast.copy_location(ast.parse(ast.unparse(target), mode="eval").body, target))
        return self._store(target, _hook("combine", old, operator, value))

    def _AnnAssign(self, stmt: ast.AnnAssign) -> list[ast.stmt]:
        if stmt.value is not None:
            return self._store(stmt.target, _hook("annotated", self.expr(stmt.value), _thunk(stmt.annotation)))
        if isinstance(stmt.target, ast.Name) and stmt.target.id in self.parameters:
            name = stmt.target.id
            return [_set(name, _hook("declare", name, _name(name), self.expr(stmt.annotation)))]
        return []

    def _If(self, stmt: ast.If) -> list[ast.stmt]:
        branch = self._temporary()
        made = [_set(branch, _hook("branch", self.test(stmt.test), bool(stmt.orelse)))]
        made.append(ast.If(_method(branch, "then"), self.block(stmt.body), []))
        if stmt.orelse:
            made.append(ast.If(_method(branch, "otherwise"), self.block(stmt.orelse), []))
        return [*made, ast.Expr(_method(branch, "finish"))]

    def _For(self, stmt: ast.For) -> list[ast.stmt]:
        source, item = stmt.iter, self._temporary()
        is_range = isinstance(source, ast.Call) and isinstance(source.func, ast.Name) and source.func.id == "range"
        items = _hook("loop", self.expr(source), bool(stmt.orelse))
        if is_range and isinstance(source, ast.Call):
            source.func = _hook("builtin", source.func)
        fresh = ast.Expr(_hook("iterate", *_targets(stmt.target)))
        body = [fresh, *self._store(stmt.target, _name(item)), *self.block(stmt.body)]
        return [ast.For(ast.Name(item, ast.Store()), items, body, self.block(stmt.orelse))]

    def _While(self, stmt: ast.While) -> list[ast.stmt]:
        turns = _hook("repeat", isinstance(stmt.test, ast.Constant), _thunk(self.test(stmt.test)), bool(stmt.orelse))
        turn = ast.Name(self._temporary(), ast.Store())
        return [ast.For(turn, turns, self.block(stmt.body), self.block(stmt.orelse))]

    def _Break(self, stmt: ast.Break | ast.Continue) -> list[ast.stmt]:
        return [ast.If(_hook("jump", ast.unparse(stmt), stmt in self.in_try), [stmt], [])]

    _Continue = _Break

    def _Return(self, stmt: ast.Return) -> list[ast.stmt]:
        value = None if stmt.value is None else _hook("result", self.expr(stmt.value))
        return [ast.If(_hook("leaves", value is not None, stmt in self.in_try), [ast.Return(value)], [])]

    def _Assert(self, stmt: ast.Assert) -> list[ast.stmt]:
        message = ast.Constant(ast.unparse(stmt.test)) if stmt.msg is None else self.expr(stmt.msg)
        return [ast.Expr(_hook("check", self.test(stmt.test), _thunk(message)))]

    def _With(self, stmt: ast.With) -> list[ast.stmt]:
        first, *others = stmt.items
        inner: list[ast.stmt] = [ast.copy_location(ast.With(others, stmt.body), stmt)] if others else stmt.body
        held, body = self._temporary(), self.block(inner)
        if first.optional_vars is not None:
            fresh = ast.Expr(_hook("forget", *_targets(first.optional_vars)))
            body = [fresh, *self._store(first.optional_vars, _name(held)), *body]
        return [ast.With([ast.withitem(self.expr(first.context_expr), ast.Name(held, ast.Store()))], body)]
