"""From a Python function to its rewritten twin: finding the source, and giving the twin the same surroundings."""

from __future__ import annotations
import __future__

import ast
import contextlib
import inspect
import linecache
import re
import tokenize
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType
from typing import Any

from ...errors import TileError
from ..program.diagnostics import describe, reject
from .rewrite import FRAME, Rewriter, own_nodes, parameters, positional
from .scopes import inner_code, outer_variables

_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_PYTHON_TYPES = ("int", "float", "bool", "str", "list", "tuple", "dict")


@dataclass(frozen=True)
class Parsed:
    """What is learnt once from a function's source."""

    code: CodeType  #: Takes a `Frame`, then one value for each parameter.
    line: int  #: The line of the `def`.
    lines: dict[str, int]  #: The line of each parameter.
    declared: frozenset[str]  #: The parameters that a `name: type` statement makes run-time arguments.
    annotation_names: frozenset[str]
    declared_at: dict[str, int]  #: The line of each parameter's annotation.


_parsed: dict[int, Parsed] = {}  # By identity: equal code objects may differ in their annotations.


def check_function(function: Any, what: str) -> FunctionType:
    if not isinstance(function, FunctionType):
        raise reject(f"{what} takes a Python function, but got {describe(function)}", "put it right above a `def`")
    return function


def parse_block(lines: list[str], first: int) -> ast.AST | None:
    """The statement that these lines, numbered from `first`, start with. None if they hold none."""
    with contextlib.suppress(SyntaxError, tokenize.TokenError, IndexError):
        text = "".join(inspect.getblock([line.lstrip("\ufeff").rstrip("\r\n") + "\n" for line in lines]))
        is_nested = text[0] in " \t"
        node: Any = ast.parse("\n" * (first - 1 - is_nested) + "if 1:\n" * is_nested + text).body[0]
        return node.body[0] if is_nested else node
    return None


def _definition(function: FunctionType) -> ast.FunctionDef:
    code = function.__code__
    where = code.co_filename, code.co_firstlineno
    if code.co_name == "<lambda>":
        raise TileError("a kernel or a macro cannot be a lambda", *where, fix="write it with `def`")
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename, function.__globals__)[code.co_firstlineno - 1 :]
    if not lines:
        raise TileError(
            f"the source of `{code.co_name}` is not available: Python keeps none for exec, -c or the plain REPL",
            *where,
            fix="define the kernel in a file, a notebook cell or IPython",
        )
    node = parse_block(lines, code.co_firstlineno)
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        raise TileError(
            f"the source of `{code.co_name}` no longer matches the function: the file changed after it was loaded",
            *where,
            fix="reload the module or run the cell again",
        )
    return node


def _is_python_type(annotation: ast.expr) -> bool:
    annotation = annotation.value if isinstance(annotation, ast.Subscript) else annotation
    if isinstance(annotation, ast.Attribute):
        return annotation.attr == "dtype"
    return isinstance(annotation, ast.Name) and annotation.id in _PYTHON_TYPES


def _check_colons(node: ast.FunctionDef, nodes: list[ast.AST], filename: str) -> None:
    """Refuse `X = T.Tensor(...)` for a parameter `X`. With `data`, that is a view and is meant."""
    names, given = {arg.arg for arg in parameters(node)}, node.args
    assigned = [(getattr(each.targets[0], "id", ""), each.value) for each in nodes if isinstance(each, ast.Assign)]
    defaults = zip(reversed([*given.posonlyargs, *given.args]), reversed(given.defaults), strict=False)
    for name, value in [*((arg.arg, default) for arg, default in defaults), *assigned]:
        if name not in names or not isinstance(value, ast.Call | ast.Subscript):
            continue
        text = ast.unparse(value)
        if re.match(r"T\.(Tensor|StridedTensor|Buffer)[(\[]", text) and not _has_data(value):
            raise TileError(
                f"`{name} = ...` assigns the parameter an annotation, and does not declare it",
                filename,
                value.lineno,
                fix=f"write a colon: `{name}: {text}`",
            )


def _has_data(value: ast.Call | ast.Subscript) -> bool:
    if isinstance(value, ast.Subscript):
        return False
    position = 4 if "Strided" in ast.unparse(value.func) else 2
    return len(value.args) > position or any(keyword.arg in ("data", None) for keyword in value.keywords)


def _analyse(node: ast.FunctionDef, code: CodeType) -> Parsed:
    nodes = own_nodes(node)
    _check_colons(node, nodes, code.co_filename)
    lines = {arg.arg: arg.lineno for arg in parameters(node)}
    statements = [each for each in nodes if isinstance(each, ast.AnnAssign)]
    bare = [each for each in statements if each.value is None and not _is_python_type(each.annotation)]
    declared = {each.target.id for each in bare if isinstance(each.target, ast.Name)} & set(lines)
    annotations = [arg.annotation for arg in parameters(node) if arg.annotation] + [s.annotation for s in statements]
    mentioned = {name.id for each in annotations for name in ast.walk(each) if isinstance(name, ast.Name)}

    try:
        node.body = Rewriter(node, code.co_filename).block(node.body)
        node.name, node.args, node.decorator_list, node.returns = FRAME + "body", positional([FRAME, *lines]), [], None
        outside = {*code.co_freevars, *(mentioned if code.co_flags & _LAZY_ANNOTATIONS else ())}
        module: Any = ast.parse(f"def outer({', '.join(sorted(outside))}): pass")
        module.body[0].body = [node]
        flags = code.co_flags & _LAZY_ANNOTATIONS
        compiled = compile(ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True)
    except (RecursionError, SyntaxError, MemoryError) as error:
        reason = error.msg if isinstance(error, SyntaxError) else "it is nested too deeply"
        raise TileError(f"`{code.co_name}` cannot be traced: {reason}", code.co_filename, node.lineno) from None
    twin = inner_code(inner_code(compiled)[0])[0].replace(co_name=code.co_name, co_qualname=code.co_qualname)
    places = lines | {each.target.id: each.lineno for each in bare if isinstance(each.target, ast.Name)}
    return Parsed(twin, node.lineno, lines, frozenset(declared), frozenset(mentioned), places)


def _names_in(text: str) -> set[str]:
    try:
        return {node.id for node in ast.walk(ast.parse(text, mode="eval")) if isinstance(node, ast.Name)}
    except SyntaxError:  # Prose, which matters only if the parameter turns out to need a type.
        return set()


class Definition:
    """A function that can be traced. Make it while the function is being decorated.

    Under `from __future__ import annotations`, Python does not close over the names that only annotations use. They
    are taken from the frames that are defining the function, which are still running at that moment. One that belongs
    to a function that has returned is lost, whatever global has its name.
    """

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.signature = inspect.signature(function, follow_wrapped=False)
        texts = [written for written in function.__annotations__.values() if type(written) is str]
        names = {name for text in texts for name in _names_in(text)}
        if function.__code__.co_flags & _LAZY_ANNOTATIONS:
            with contextlib.suppress(TileError):  # A factory needs no source; a kernel says so when it is traced.
                names |= self.parsed.annotation_names
        self.hidden, self._lost = outer_variables(function, names)

    @property
    def parsed(self) -> Parsed:
        code = self.function.__code__
        if id(code) not in _parsed:
            _parsed[id(code)] = _analyse(_definition(self.function), code)
            weakref.finalize(code, _parsed.pop, id(code), None)
        return _parsed[id(code)]

    def _cells(self) -> dict[str, CellType]:
        own = dict(zip(self.function.__code__.co_freevars, self.function.__closure__ or (), strict=True))
        return {name: CellType(value) for name, value in self.hidden.items()} | own

    def annotation(self, name: str) -> Any:
        """The annotation of a parameter, evaluated if it is text."""
        written = self.function.__annotations__.get(name)
        if type(written) is not str:
            return written
        if lost := sorted(_names_in(written) & self._lost):
            raise NameError(f"`{lost[0]}` belongs to an outer function that has returned", name=lost[0])
        scope = {key: cell.cell_contents for key, cell in self._cells().items() if cell != CellType()}
        return eval(written, self.function.__globals__ | scope)

    def twin(self) -> Callable[..., Any]:
        cells, code, scope = self._cells(), self.parsed.code, self.function.__globals__
        builtins = self.function.__builtins__  # type: ignore[attr-defined]
        for name in code.co_freevars:
            if name not in cells:
                source = scope if name in scope else builtins
                cells[name] = CellType(source[name]) if name in source and name not in self._lost else CellType()
        return FunctionType(code, scope, code.co_name, None, tuple(cells[name] for name in code.co_freevars))
