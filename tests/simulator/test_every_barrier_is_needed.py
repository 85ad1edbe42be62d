"""Each barrier, wait and fence that the compiler places is removed in turn, and the simulator must notice."""

import itertools

import pytest

from tilelang_core import ir, simulator
from tilelang_core.errors import SimulationError
from tilelang_core.ir import ops
from tilelang_core.kernels import CATALOGUE

#: With two multiprocessors, a persistent block works on two tiles, so it reuses every stage.
SIZES = {
    "gemm": {"M": 512, "N": 256, "K": 256},
    "attention": {"batch": 1, "heads": 1, "length": 512, "dim": 64},
}


def synchronizes(stmt):
    op = ir.op_of(stmt)
    return op is not None and op.kind is ir.Kind.SYNC and op is not ops.SET_MAX_REGISTERS


def without(func, position):
    counter = itertools.count()
    body = ir.rewrite(func.body, lambda stmt: [] if synchronizes(stmt) and next(counter) == position else None)
    return ir.with_body(func, body)


def why_not_needed(stmt, earlier):
    """Why the program is right without this statement, if it is."""
    op = ir.op_of(stmt)
    if op is ops.WGMMA_FENCE:
        since = itertools.takewhile(lambda each: ir.op_of(each) is not ops.WGMMA_FENCE, reversed(earlier))
        registers = {region.source for region in ir.args(stmt)}
        if not any(type(each) is ir.Store and each.buffer in registers for each in since):
            return "nothing wrote its registers since the last fence; it only keeps the device compiler from reordering"
    if op is ops.MBARRIER_WAIT:
        if ir.args(stmt)[0].source.name == "Q_shared_empty":
            return "Q is in registers before the first stage of K is released, and the producer has waited for that"
        since = itertools.takewhile(
            lambda each: type(each) is not ir.Store or ir.scope_of(each.buffer) != "var", reversed(earlier)
        )
        if any(ir.op_of(each) is op and ir.same(each.value, stmt.value) for each in since):
            return "it repeats a wait that has passed, to keep ptxas from hoisting the WGMMA wait that follows"
    return None


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("name", SIZES)
def test_removing_any_one_is_caught(name, arch):
    entry = CATALOGUE[name]
    options = entry.options_for(arch, SIZES[name])
    kernel, inputs = entry.compile(options, arch), entry.inputs(options)
    func = kernel.trace[-1].func

    def is_caught(program):
        try:
            simulator.run(program, kernel.target, {**kernel.bind(*inputs), ir.MULTIPROCESSORS: 2}, blocks=[0])
        except SimulationError:
            return True
        return False

    assert not is_caught(func)
    statements = list(ir.walk(func.body))
    placed = [at for at, stmt in enumerate(statements) if synchronizes(stmt)]
    missed = [at for position, at in enumerate(placed) if not is_caught(without(func, position))]
    unexplained = [at for at in missed if not why_not_needed(statements[at], statements[:at])]
    assert [f"line {statements[at].span.line}: {ir.show(statements[at].value)}" for at in unexplained] == []
    assert len(placed) >= 4 and len(missed) <= len(placed) // 8
