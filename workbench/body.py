"""Runs the body of a cell as ordinary Python, and finds the kernel that it ends with."""

from __future__ import annotations

import ast
import functools
import hashlib
import inspect
import linecache
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError

_READY = {"T": T, "tilelang": tilelang, "torch": torch}


def prepare(namespace: dict[str, Any]) -> None:
    """Define the names that every cell can count on, unless the user has given them another meaning."""
    for name, module in _READY.items():
        namespace.setdefault(name, module)


def is_kernel(value: Any) -> bool:
    """A jit function, one that is tuned, a traced program or a compiled one."""
    return isinstance(value, tilelang.JITImpl | T.PrimFunc | tilelang.JITKernel) or (
        type(value).__module__.startswith(tilelang.__name__) and hasattr(value, "compile")
    )


class Body:
    """Its lines are numbered as in the editor, where the first is the magic's own."""

    def __init__(self, shell: InteractiveShell, text: str) -> None:
        self.shell = shell
        self.text = text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip()
        # The name follows from the text alone. So an unchanged kernel is found in memory, and messages are repeatable.
        self.filename = f"<cell {hashlib.sha256(self.text.encode()).hexdigest()[:8]}>"
        self._statements: list[ast.stmt] = []
        self._value: Any = None

    def run(self) -> Any:
        """Returns the value of a final expression, unless that is a kernel."""
        shell = self.shell
        settings = shell.compile.flags, *shell.ast_transformers
        self._statements, block, last = _compiled(shell, self.text, self.filename, settings)
        prepare(shell.user_ns)
        exec(block, shell.user_global_ns, shell.user_ns)
        self._value = last and eval(last, shell.user_global_ns, shell.user_ns)
        return None if is_kernel(self._value) or self.text.endswith(";") else self._value

    def kernels(self) -> list[Any]:
        """The kernels that its statements define, import or end with, in order."""
        values = (self._kernel(name, node) for statement in self._statements for name, node in _bindings(statement))
        return [value for value in (*values, self._value) if is_kernel(value)]

    def _kernel(self, name: str, node: ast.AST) -> Any:
        value = self.shell.user_ns.get(name)
        return tilelang.jit(value) if inspect.isfunction(value) and _is_factory(node) else value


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


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """The global names that a statement binds."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name, node
    elif isinstance(node, ast.alias):
        yield node.asname or node.name, node
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id, node
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bindings(child)


def _is_factory(node: ast.AST) -> bool:
    """Whether a plain function returns a `T.prim_func` that it defines."""
    inside = list(ast.walk(node))
    programs = {
        each.name
        for each in inside
        if isinstance(each, ast.FunctionDef) and any("prim_func" in ast.unparse(mark) for mark in each.decorator_list)
    }
    return any(isinstance(each, ast.Return) and getattr(each.value, "id", None) in programs for each in inside)
