"""How a function's code uses each name that can lead outside it."""

from __future__ import annotations

import ast
import dis
import enum
import functools
import linecache
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from ..syntax.parsing import parse_block
from ..syntax.scopes import inner_code
from .frozen import Identity

_GLOBAL = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
_CELL = ("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_ATTRIBUTE = ("LOAD_ATTR", "LOAD_METHOD")


class Manner(enum.Enum):
    READ = enum.auto()  #: Anything may be done with the value.
    NAMED = enum.auto()  #: It is an annotation that calls nothing, so a class in it does not run.
    TESTED = enum.auto()  #: It is only compared with None.
    WRITTEN = enum.auto()  #: The last step is assigned, or added to, and its value goes nowhere else.


class Item(NamedTuple):
    """A step in square brackets. A step that is a string is an attribute."""

    key: int | str


class Use(NamedTuple):
    """A name, and the attributes and constant items that are taken from it at once, as in `config.sizes["m"]`."""

    name: str
    scope: str  #: "global", "variable", or "either" in an annotation.
    steps: tuple[str | Item, ...]
    manner: Manner
    line: int | None


class Import(NamedTuple):
    module: str
    level: int
    name: str | None  #: What `from` takes from the module.
    variable: str | None  #: What the result is bound to; None if that is not plain to see.
    line: int | None


class Uses(NamedTuple):
    uses: list[Use]
    imports: list[Import]
    mentioned: set[str]  #: Every attribute, global and constant string.


def _starts(following: Sequence[dis.Instruction], *names: str) -> bool:
    return tuple(each.opname for each in following[: len(names)]) == names


def _use(steps: Sequence[dis.Instruction], position: int, name: str, scope: str) -> Use:
    """Follow the value that the instruction at `position` loads."""
    line = steps[position].positions.lineno  # type: ignore[union-attr]
    path: list[str | Item] = []
    manner = Manner.READ
    while True:
        ahead = steps[position + 1 : position + 4]
        first = ahead[0]
        has_key = first.opname == "LOAD_CONST" and type(first.argval) in (int, str)
        if first.opname in _ATTRIBUTE:
            path.append(first.argval)
            position += 1
        elif has_key and ahead[1].opname == "BINARY_SUBSCR":
            path.append(Item(first.argval))
            position += 2
        else:
            break
    if first.opname == "STORE_ATTR":
        path, manner = [*path, first.argval], Manner.WRITTEN
    elif _starts(ahead, "COPY", "LOAD_ATTR") and first.arg == 1:
        path, manner = [*path, ahead[1].argval], Manner.WRITTEN
    elif has_key and (ahead[1].opname == "STORE_SUBSCR" or _starts(ahead[1:], "COPY", "COPY")):
        path, manner = [*path, Item(first.argval)], Manner.WRITTEN
    elif not path and has_key and ahead[1].opname == "BINARY_OP" and ahead[2].argval == name:
        manner = Manner.WRITTEN if ahead[2].opname in ("STORE_GLOBAL", "STORE_DEREF") else manner
    elif first.opname.endswith("_NONE") or (_starts(ahead, "LOAD_CONST", "IS_OP") and first.argval is None):
        manner = Manner.TESTED
    return Use(name, scope, tuple(path), manner, line)


def _imports(steps: Sequence[dis.Instruction], position: int) -> Iterator[Import]:
    def variable(step: dis.Instruction) -> str | None:
        if step.opname.startswith("STORE_FAST_"):  # Python 3.13 joins two steps of one line.
            return str(step.argval[0])
        return step.argval if step.opname in ("STORE_FAST", "STORE_DEREF") else None

    module, line = steps[position].argval, steps[position].positions.lineno  # type: ignore[union-attr]
    level, names = steps[position - 2].argval, steps[position - 1].argval
    for number, name in enumerate(names or ()):
        yield Import(module, level, name, variable(steps[position + 2 * number + 2]), line)
    if not names and steps[position + 1].opname != "IMPORT_FROM":  # `import a.b` binds `a`.
        yield Import(module.partition(".")[0], level, None, variable(steps[position + 1]), line)
    elif not names:
        store = next(step for step in steps[position:] if step.opname.startswith("STORE_"))
        yield Import(module, level, None, variable(store), line)


def _strings(constants: tuple[Any, ...]) -> Iterator[str]:
    """Also within tuples, where a class pattern keeps the names of its attributes."""
    for each in constants:
        yield from _strings(each) if isinstance(each, tuple) else [each] * isinstance(each, str)


def _scan(code: CodeType, found: Uses, is_outermost: bool) -> None:
    steps = [each for each in dis.get_instructions(code) if each.opname not in ("EXTENDED_ARG", "NOP")]
    imports = [each for at, step in enumerate(steps) if step.opname == "IMPORT_NAME" for each in _imports(steps, at)]
    found.imports.extend(imports)
    found.mentioned.update(code.co_names, _strings(code.co_consts))
    for position, step in enumerate(steps):
        if step.opname in _GLOBAL or step.opname in _CELL:
            found.uses.append(_use(steps, position, step.argval, "global" if step.opname in _GLOBAL else "variable"))
        elif "LOAD_FAST" in step.opname:
            *others, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
            uses = [Use(name, "variable", (), Manner.READ, None) for name in others if "STORE" not in step.opname]
            uses.append(_use(steps, position, last, "variable"))
            if step.opname != "LOAD_FAST_AND_CLEAR":  # Python 3.13 passes a cell to an inner function this way.
                uses = [use for use in uses if use.name not in (*code.co_cellvars, *code.co_freevars)]
            found.uses.extend(use for use in uses if is_outermost or any(use.name == i.variable for i in imports))
    for inner in inner_code(code):
        _scan(inner, found, False)


def _annotations(code: CodeType) -> Iterator[ast.expr]:
    """Python compiles few annotations, but a trace evaluates them. What has no source cannot be traced."""
    linecache.checkcache(code.co_filename)
    tree = parse_block(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :], code.co_firstlineno)
    for node in ast.walk(tree) if tree else ():
        if isinstance(node, ast.arg | ast.AnnAssign) and node.annotation is not None:
            yield node.annotation


def _scan_annotation(node: ast.expr, found: Uses) -> None:
    text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ast.unparse(node)
    try:
        code = compile(text, "", "eval", dont_inherit=True)
    except SyntaxError:
        return
    own = Uses([], [], found.mentioned)
    _scan(code, own, False)
    for use in own.uses:
        manner = Manner.NAMED if "(" not in text and use.manner is Manner.READ else use.manner
        found.uses.append(use._replace(scope="either", manner=manner, line=node.lineno))


def uses_of(function: FunctionType) -> Uses:
    """For a function, its annotations, and the functions and classes that it defines."""
    linecache.lazycache(function.__code__.co_filename, function.__globals__)
    return _uses_of(Identity(function.__code__))  # Equal code objects may differ in their annotations.


@functools.lru_cache(maxsize=1024)
def _uses_of(identity: Identity) -> Uses:
    found = Uses([], [], set())
    _scan(identity.target, found, True)
    for annotation in _annotations(identity.target):
        _scan_annotation(annotation, found)
    distinct: dict[Any, Use] = {use[:-1]: use for use in reversed(found.uses)}
    return found._replace(uses=list(distinct.values())[::-1])
