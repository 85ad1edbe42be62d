"""What an instruction family answers for. The families themselves are in `families`, and a target lists its own.

They sit above the passes and the emitters, which call them through these classes. That is why the objects that a
pass or an emitter hands to a family have no type here.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from .. import ir
from ..layout.algebra import Layout


@dataclass(frozen=True)
class Family:
    """Hardware instructions that belong together. It is part of a `Target`, so its fields are plain values."""

    name: ClassVar[str]  #: As remarks and errors call it.
    feature: ClassVar[str]  #: What it adds to the features of a target.
    lowers: ClassVar[tuple[ir.Op, ...]] = ()  #: The operations whose statements `lower` is offered.
    #: A method `op_<name>(node, emitter)` writes each of these in C++. Without one it is `tl::<name>(operands)`.
    spells: ClassVar[tuple[ir.Op, ...]] = ()
    header: ClassVar[Path | None] = None  #: A file of the C++ helpers that those methods call.

    def lower(self, stmt: ir.Stmt, lowering: Any, facts: ir.Facts) -> ir.Body:
        """One thread's part in a statement, or None to leave it to another family."""
        return None

    def after_loop(self, loop: ir.Stmt, emitter: Any) -> list[str]:
        """Lines of C++ that must follow a loop which is not unrolled."""
        return []

    def prologue(self, lowering: Any) -> ir.Body:
        """What a kernel does first, once all its statements are lowered."""
        return None

    def lower_loop(self, loop: ir.ParallelLoop, layout: Layout, lowering: Any, facts: ir.Facts) -> ir.Body:
        """One thread's part in a parallel loop, if these instructions can do the whole loop; otherwise None."""
        return None
