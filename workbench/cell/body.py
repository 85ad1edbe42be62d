"""Runs the body of a cell as ordinary Python, and finds the kernel that it ends with."""

from __future__ import annotations

import ast
import functools
import hashlib
import linecache
import textwrap
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError

from ..run.factories import Factory, as_kernel, is_function, uses_kernels

_READY = {"T": T, "tilelang": tilelang, "torch": torch}


def prepare(namespace: dict[str, Any]) -> None:
    """Define the names that every cell can count on, unless the user has given them another meaning."""
    for name, module in _READY.items():
        namespace.setdefault(name, module)


class Body:
    """Its lines are numbered as in the editor, where the first is the magic's own. `skipped` more continue that one."""

    def __init__(self, shell: InteractiveShell, text: str, skipped: int = 0) -> None:
        self.shell = shell
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip()
        self._code = "\n" * skipped + textwrap.dedent("\n".join(self.text.split("\n")[skipped:]))
        # The name follows from the text alone. So an unchanged kernel is found in memory, and messages are repeatable.
        self.filename = f"<cell {hashlib.sha256(self.text.encode()).hexdigest()[:8]}>"
        self._statements: list[ast.stmt] = []
        self._value: Any = None

    def run(self) -> Any:
        """Returns the value of a final expression, unless that is a kernel."""
        shell = self.shell
        settings = shell.compile.flags, *shell.ast_transformers
        self._statements, block, last = _compiled(shell, self._code, self.filename, settings)
        prepare(shell.user_ns)
        exec(block, shell.user_global_ns, shell.user_ns)
        self._value = last and eval(last, shell.user_global_ns, shell.user_ns)
        is_shown = not (as_kernel(self._value) or uses_kernels(self._value) or self.text.endswith(";"))
        return self._value if is_shown else None

    def kernels(self, pairs: Collection[str] = ()) -> list[Any]:
        """The kernels that its statements define, import, name or end with, in order.

        Only a call shows whether some other function gives a kernel. So one counts only if the body ends with it, or
        if the body has no kernel and the function takes some of the names in `pairs`.
        """
        values = [self.shell.user_ns.get(name) for statement in self._statements for name in _names(statement)]
        kernels = list(filter(None, map(as_kernel, (*values, self._value))))
        if as_kernel(self._value) or (not kernels and self.undecorated()):
            return kernels
        if uses_kernels(self._value):
            last = Factory(self._value)
            if set(last.required) <= set(pairs) or (pairs and not kernels):
                return [*kernels, last]
        if kernels or not pairs:
            return kernels
        others = [each for each in values if uses_kernels(each)] + [self._value] * is_function(self._value)
        return [each for each in map(Factory, others) if each.signature.parameters.keys() & set(pairs)]

    def undecorated(self) -> str | None:
        """The name of a function that launches a kernel, but has no decorator to make it one."""
        functions = (each for each in self._statements if isinstance(each, ast.FunctionDef))
        return next((each.name for each in functions if not each.decorator_list and _launches(each)), None)


@functools.lru_cache(maxsize=64)
def _compiled(shell: Any, text: str, filename: str, _settings: Hashable) -> tuple[list[ast.stmt], Any, Any]:
    """The statements, their code, and that of a final expression.

    The tracer keeps its analysis of a function for as long as the code is the same object, which halves a rerun.
    """
    source = shell.transform_cell("# %%tile\n" + text)
    # With no time of modification, `linecache` never looks for a file of this name.
    linecache.cache[filename] = len(source), None, [f"{line}\n" for line in source.split("\n")], filename
    try:
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
        statements = list(tree.body)
        last = ast.Expression(tree.body.pop().value) if tree.body and isinstance(tree.body[-1], ast.Expr) else None
        return statements, shell.compile(tree, filename, "exec"), last and shell.compile(last, filename, "eval")
    except SyntaxError as error:  # IPython would show it under a traceback through the magic.
        raise TileError(f"{type(error).__name__}: {error.msg}", filename, error.lineno) from None


def _names(node: ast.AST) -> Iterator[str]:
    """The global names that a statement binds, or the one that it consists of."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Expr(value=ast.Name(id=name)):
            yield name
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.alias():
            yield node.asname or node.name
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _names(child)


def _launches(function: ast.FunctionDef) -> bool:
    items = (item for each in function.body if isinstance(each, ast.With) for item in each.items)
    return any(ast.unparse(item.context_expr).startswith("T.Kernel(") for item in items)
