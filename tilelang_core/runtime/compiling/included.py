"""Headers that the flags name with `-include`. They go after the types that the source defines, which they use."""

from __future__ import annotations

import dataclasses
import shlex

from ... import ir
from ...targets.cuda.flags import words_of


def with_headers(func: ir.PrimFunc, flags: tuple[str, ...]) -> tuple[ir.PrimFunc, tuple[str, ...]]:
    """The program with an `#include` of each before the kernels that call C, and the flags that are left."""
    words, headers, rest = iter(words_of(flags)), [], []
    for word in words:
        name, equals, value = word.partition("=")
        if name in ("-include", "--pre-include"):
            headers.append(value if equals else next(words, ""))
        else:
            rest.append(word)
    if not headers:
        return func, flags
    lines = [f'#include "{header}"' for header in headers]

    def visit(stmt: ir.Stmt) -> ir.Body:
        kernel = ir.Kernel.of(stmt)
        if kernel is None or not ir.calls(func.body, ir.ops.CALL_EXTERN):
            return stmt if kernel else None
        prelude = "\n".join(filter(None, [*lines, kernel.options.prelude]))
        lines.clear()  # The kernels share one file.
        return dataclasses.replace(kernel, options=kernel.options.replace(prelude=prelude or None)).stmt()

    return ir.with_body(func, ir.rewrite(func.body, visit)), tuple(
        shlex.quote(word) if word.startswith("-") else word for word in rest
    )
