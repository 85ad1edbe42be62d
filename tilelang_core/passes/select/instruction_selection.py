"""Instruction selection for GEMMs: each takes the first of the target's families that applies.

    gemm(A, B, C)    becomes    gemm(A, B, C, instruction="mma", warps=(2, 2), types=("float16", "float16"))

and the family pins the layouts of A, B and C. A GEMM that no instruction takes becomes a loop of multiply-adds.
"""

from __future__ import annotations

import dataclasses
import itertools

from ... import ir
from ...hardware.gemm import WIDER, GemmFamily, MatrixInstruction, Warps
from ...ir import ops
from ..analysis import sparsity
from ..analysis.gemm import Gemm, asynchronous_family
from ..building import allocations, regions
from ..driver import Compilation, kernel_pass
from .gemm_pins import GemmPins
from .register_trades import settle_budgets


@kernel_pass
def choose_instructions(kernel: ir.Kernel, facts: ir.Facts, compilation: Compilation) -> ir.Kernel:
    """Chooses the matrix instruction for each GEMM, and pins the layouts of its operands."""
    kernel = settle_budgets(kernel, compilation)
    chooser = _Chooser(kernel, compilation)
    body = ir.rewrite_knowing(kernel.body, facts, chooser.visit)
    return dataclasses.replace(kernel, body=allocations.with_layouts(body, chooser.pins.pinned))


class _Chooser:
    def __init__(self, kernel: ir.Kernel, compilation: Compilation) -> None:
        self.compilation, self.target = compilation, compilation.target
        self.pins = GemmPins(kernel, compilation)

    def families(self, gemm: Gemm) -> list[GemmFamily]:
        return [each for each in self.target.families_of(GemmFamily) if each.sparse == bool(gemm.metadata)]

    def visit(self, stmt: ir.Stmt, facts: ir.Facts) -> ir.Body:
        gemm = Gemm.of(stmt)
        if gemm is None:
            return None
        instruction = self.instruction(gemm)
        m, n, k = gemm.size
        if gemm.metadata and (why := self.why_dense(gemm, instruction, facts)):
            self.compilation.warn(
                f"the sparse operand is expanded in shared memory, which is slower than T.gemm: {why}"
            )
            expansion, dense = sparsity.densified(gemm, self.compilation)
            return [expansion, self.visit(dense.stmt(), facts)]
        if instruction is None or facts.group[0] % self.target.warp_size or facts.group[1] % self.target.warp_size:
            types = " and ".join(dict.fromkeys(ir.dtype_of(each.region) for each in (gemm.a, gemm.b)))
            self.compilation.warn(
                f"no matrix instruction of {self.target} takes {types} on {facts.group[1]} threads, "
                "so this GEMM uses multiply-adds"
            )
            return self.multiply_adds(gemm)
        unit_m, unit_n, unit_k = instruction.shape
        if not m * n * k or m % unit_m or n % unit_n or k % unit_k:
            self.compilation.warn(
                f"a {m}x{n}x{k} GEMM uses multiply-adds, which are slow; "
                f"matrix instructions need M, N and K to be multiples of {unit_m}, {unit_n} and {unit_k}"
            )
            return self.multiply_adds(gemm)
        return self.first_family(gemm, instruction.dtypes, facts)

    def why_dense(self, gemm: Gemm, instruction: MatrixInstruction | None, facts: ir.Facts) -> str | None:
        """Why no instruction takes a sparse GEMM. Elements of 32 bits have other groups, so none is widened so."""
        dtype = ir.dtype_of(gemm.a.region)
        if instruction is None or (instruction.dtypes[0] == "float32" and dtype != "float32"):
            return f"{self.target} has no sparse instruction for {dtype} times {ir.dtype_of(gemm.b.region)}"
        if any(size % unit for size, unit in zip(gemm.size, instruction.shape, strict=True)):
            return "sparse instructions need M, N and K to be multiples of {}, {} and {}".format(*instruction.shape)
        return "sparse instructions need whole warps" if any(n % self.target.warp_size for n in facts.group) else None

    def instruction(self, gemm: Gemm) -> MatrixInstruction | None:
        """The least demanding instruction for the operands' own types if there is one, and otherwise for wider ones."""
        a, b, c = (ir.dtype_of(each.region) for each in (gemm.a, gemm.b, gemm.c))
        usual = "int32" if ir.dtypes.is_integer(c) else "float32"
        results = (c,) if c == "float64" else (c, usual)
        choices = itertools.product(results, (a, *WIDER.get(a, ())), (b, *WIDER.get(b, ())))
        found = (family.instruction((x, y, z)) for z, x, y in choices for family in reversed(self.families(gemm)))
        return next(filter(None, found), None)

    def multiply_adds(self, gemm: Gemm) -> ir.Body:
        """The GEMM as a parallel loop, for the shapes and types that no instruction takes."""
        c, wide = gemm.c, ir.dtypes.working(ir.dtype_of(gemm.c.region))
        i, j, k = regions.counters([1, 1, 1])
        total = self.compilation.scratch("total", [1], wide, "var")
        a = ir.cast(ir.load(gemm.a.buffer, gemm.a.element(i, k)), wide)
        b = ir.cast(ir.load(gemm.b.buffer, gemm.b.element(j, k)), wide)
        old = ir.cast(ir.load(c.buffer, c.element(i, j)), wide)
        body = [
            ir.allocate(total),
            ir.store(total, [0], ir.if_then_else(gemm.accumulate, old, 0)),
            ir.loop(k, gemm.a.shape[1], ir.store(total, [0], ir.add(ir.load(total, [0]), ir.mul(a, b)))),
            ir.store(c.buffer, c.element(i, j), ir.load(total, [0])),
        ]
        return [ir.ParallelLoop((i, j), c.shape, body).stmt(), self.empty_group(gemm)]

    def empty_group(self, gemm: Gemm) -> ir.Body:
        """A GEMM that the program waits for by counting groups must be one, even if it has finished."""
        family = asynchronous_family(self.target)
        return family.commit.stmt() if family and gemm.options.asynchronous else []

    def first_family(self, gemm: Gemm, dtypes: tuple[str, ...], facts: ir.Facts) -> ir.Body:
        """The GEMM by the first family that applies. A remark says why each faster one does not."""
        declined: dict[str, str] = {}
        for family in self.families(gemm):
            instruction = family.instruction(dtypes)
            warps = family.arrange(gemm, instruction, self.pins, facts) if instruction else f"it takes no {dtypes[0]}"
            if instruction and not isinstance(warps, str):
                if family.passed_over:
                    declined[family.passed_over] = "that adds into a tile from T.alloc_tmem, and this into a fragment"
                for name, reason in declined.items():
                    self.compilation.warn(f"this GEMM uses {family.name}, not {name}: {reason}{family.advice}")
                return self.chosen(gemm, family, instruction, warps, facts)
            declined[family.name] = str(warps)
        raise AssertionError(f"the last GEMM family of {self.target} must apply wherever it has an instruction")

    def chosen(
        self, gemm: Gemm, family: GemmFamily, instruction: MatrixInstruction, warps: Warps, facts: ir.Facts
    ) -> ir.Body:
        """The GEMM with its choices written in, between the copies that its operands need."""
        (unit_m, unit_n, _), present = instruction.shape, facts.group[1] // self.target.warp_size
        if warps[0] * warps[1] < present:
            self.compilation.warn(
                f"this GEMM has too few {unit_m}x{unit_n} tiles for {present} warps, so some repeat work; "
                f"with M a multiple of {unit_m * present} none would"
            )
        self.pins.start(f"the {family.name} GEMM needs it, with {warps[0]}x{warps[1]} warps")
        gemm = dataclasses.replace(gemm, options=gemm.options.replace(warps=warps))
        placed = family.place(gemm, instruction, instruction.tiled(gemm.size, warps, facts.group[1]), self.pins, facts)
        after = [] if placed.c is gemm.c else [ops.COPY.stmt(placed.c.region, gemm.c.region)]
        waited = bool(family.asynchronous and not after and gemm.options.asynchronous)
        choices = {"instruction": family.feature, "types": instruction.dtypes[:2]}
        stmt = placed.stmt(**choices, background=family.asynchronous, asynchronous=waited)
        return [self.pins.copies, stmt, after, [] if waited else self.empty_group(gemm)]
