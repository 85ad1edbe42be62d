"""Runs the body of a cell as ordinary Python, and finds the kernel that it ends with."""

from __future__ import annotations

import ast
import builtins
import functools
import hashlib
import inspect
import linecache
import re
import textwrap
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Any

import torch
from IPython.core.interactiveshell import InteractiveShell

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError

from ..options.parsing import free_names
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
        self._value: Any = None

    @functools.cached_property
    def _compiled(self) -> list[tuple[ast.stmt, Any]]:
        shell = self.shell
        return _compiled(shell, self._code, self.filename, (shell.compile.flags, *shell.ast_transformers))

    @property
    def _statements(self) -> list[ast.stmt]:
        return [statement for statement, _ in self._compiled]

    @functools.cached_property
    def _bound(self) -> list[set[str]]:
        """For each statement, the global names that it binds."""
        return [set() if _is_name(each) else set(_names(each)) for each in self._statements]

    @property
    def variables(self) -> set[str]:
        return set().union(*self._bound)

    def reads(self, names: Collection[str]) -> set[str]:
        """Which of these it uses and does not bind. Modules and built-in functions keep their meanings."""
        if not (wanted := set(names) & set(re.findall(r"\w+", self._code)) - self.variables):
            return set()
        meant = {**self.shell.user_ns, **_READY}
        wanted = {name for name in wanted if not hasattr(builtins, name) and not inspect.ismodule(meant.get(name))}
        return wanted & set().union(*map(_reads, self._statements))

    def run(self, waits: Mapping[str, Collection[str]], value_of: Callable[[str], Any]) -> None:
        """Each name of `waits` is bound when it is first used, but not before the names that it waits for."""
        shell, unbound, needed = self.shell, dict(waits), set[str]()
        prepare(shell.user_ns)
        for position, (statement, code) in enumerate([*self._compiled, (None, None)]):
            if unbound:
                needed |= _reads(statement) if statement else unbound.keys()
                later = set().union(*self._bound[position:])
                for name in [name for name in unbound if name in needed and later.isdisjoint(unbound[name])]:
                    shell.user_ns[name] = value_of(name)
                    del unbound[name]
            if code is not None:
                self._value = eval(code, shell.user_global_ns, shell.user_ns)

    @property
    def value(self) -> Any:
        """That of a final expression, unless it is a kernel."""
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
def _compiled(shell: Any, text: str, filename: str, _settings: Hashable) -> list[tuple[ast.stmt, Any]]:
    """Each statement with its code. That of a final expression gives its value.

    The tracer keeps its analysis of a function for as long as the code is the same object, which halves a rerun.
    """
    source = shell.transform_cell("# %%tile\n" + text)
    # With no time of modification, `linecache` never looks for a file of this name.
    linecache.cache[filename] = len(source), None, [f"{line}\n" for line in source.split("\n")], filename
    try:
        tree = shell.transform_ast(shell.compile.ast_parse(source, filename))
        return [
            (each, shell.compile(ast.Expression(each.value), filename, "eval"))
            if each is tree.body[-1] and isinstance(each, ast.Expr)
            else (each, shell.compile(ast.Module([each], []), filename, "exec"))
            for each in tree.body
        ]
    except SyntaxError as error:  # IPython would show it under a traceback through the magic.
        raise TileError(f"{type(error).__name__}: {error.msg}", filename, error.lineno) from None


@functools.lru_cache(maxsize=256)
def _reads(statement: ast.stmt) -> set[str]:
    return free_names(ast.unparse(statement), "exec")


def _is_name(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Name)


def _names(node: ast.AST) -> Iterator[str]:
    """The global names that a statement binds, or the one that it consists of."""
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Expr(value=ast.Name(id=name)):
            yield name
        case ast.Name(id=name, ctx=ast.Store()):
            yield name
        case ast.alias():
            yield node.asname or node.name
        case ast.comprehension():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _names(child)


def _launches(function: ast.FunctionDef) -> bool:
    items = (item for each in function.body if isinstance(each, ast.With) for item in each.items)
    return any(ast.unparse(item.context_expr).startswith("T.Kernel(") for item in items)
