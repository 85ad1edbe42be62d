"""The source behind a kernel, wherever it was written: its definitions, and those that they name."""

from __future__ import annotations

import ast
from collections.abc import Collection, Sequence


def definitions(lines: Sequence[str], linenos: Collection[int]) -> list[int]:
    """The numbers of the lines worth comparing in a file, of which a kernel came from `linenos`."""
    try:
        statements = ast.parse("".join(lines)).body
    except (SyntaxError, ValueError):  # A cell with IPython's own syntax, or a file that is being edited.
        return list(range(1, len(lines) + 1))
    kept = [each for each in statements if any(lineno in _span(each) for lineno in linenos)]
    for statement in kept:  # It grows.
        used = _names(statement, ast.Load)
        kept += [each for each in statements if each not in kept and used & _defined(each)]
    return sorted({lineno for each in kept for lineno in _span(each)})


def _span(statement: ast.stmt) -> range:
    first = min(each.lineno for each in (statement, *getattr(statement, "decorator_list", ())))
    return range(first, (statement.end_lineno or first) + 1)


def _names(node: ast.AST, use: type[ast.expr_context]) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, use)}


def _defined(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    return _names(statement, ast.Store) if isinstance(statement, ast.Assign | ast.AnnAssign) else set()
