"""Attributes are checked, and an operation that declares no effects is safe for nothing."""

import pytest

import tilelang_core.language as T
from tests.passes.listings import Vector, gemm
from tilelang_core import ir
from tilelang_core.ir import Effect, ops
from tilelang_core.ir.registry import define
from tilelang_core.layout.algebra import Layout
from tilelang_core.passes import order
from tilelang_core.passes.driver import Compilation, run_passes
from tilelang_core.runtime.compiling.targets import resolve

SILENT = define("test_silent", ir.Kind.THREAD, "tile?:r", "Says nothing of its effects.")
HARMLESS = define("test_harmless", ir.Kind.THREAD, "tile?:r", "Says that it has none.", Effect.NONE)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ops.FENCE.stmt(knid="device"), "fence has no attribute `knid`; did you mean `kind`"),
        (lambda: ops.FENCE.stmt(kind="devise"), "`kind` of fence must be .*'device'.*, but is 'devise'"),
        (lambda: ops.FENCE.stmt(), "fence needs the attribute `kind`"),
        (lambda: ops.CP_ASYNC_WAIT.stmt(pending="1"), "`pending` of cp_async_wait must be int, but is '1'"),
        (lambda: ops.SYNC_THREADS.stmt(relaxed=False), "sync_threads has no attribute `relaxed`; it has none"),
        (lambda: ir.KernelOptions(persistant=True), "`persistant`; did you mean `persistent`"),
        (lambda: ir.KernelOptions().replace(cluster=2), "`cluster` of KernelOptions must be tuple"),
        (lambda: ir.loop(ir.var("i"), 4, [], roled=True), "`roled`; did you mean `rolled`"),
        (lambda: ir.LoopOptions(layout="4: 4t1"), "`layout` of LoopOptions must be .*a Layout"),
        (lambda: ir.allocate(ir.buffer("b", [4], "int32", "shared"), manged=True), "did you mean `managed`"),
        (lambda: ir.function([], [], garded=True), "did you mean `guarded`"),
    ],
)
def test_a_wrong_attribute_is_named_when_the_node_is_built(build, message):
    with pytest.raises(TypeError, match=message):
        build()


def test_a_wrong_attribute_is_named_when_it_is_read():
    wait = ops.BULK_WAIT.stmt(read=True)
    assert (ir.attrs(wait).read, ir.attrs(wait).pending, ir.any_attr(wait, "combiner")) == (True, 0, None)
    with pytest.raises(AttributeError, match="bulk_wait has no attribute `pendign`; did you mean `pending`"):
        _ = ir.attrs(wait).pendign
    with pytest.raises(AttributeError, match="`combinr`; did you mean `combiner`"):
        ir.any_attr(wait, "combinr")


def test_a_layout_comes_back_as_a_layout():
    layout = Layout.parse("8x4: 8t1, 4r1")
    assert ir.attrs(ir.allocate(ir.buffer("f", [8, 4], "int32", "fragment"), layout=layout)).layout == layout


def test_a_program_can_carry_attributes_of_its_own():
    func = gemm().with_attr("author", "me").with_attr("notes", 3).with_attr("global_symbol", "renamed")
    assert (func.attrs["author"], func.attrs["notes"], func.name) == ("me", 3, "renamed")


def test_every_operation_of_the_ir_declares_its_effects():
    assert [op.name for op in ir.OPERATIONS if op.effects == ~Effect.NONE] == [SILENT.name]


def test_an_operation_that_declares_nothing_may_do_everything_and_surely_does_nothing():
    for effect in Effect:
        assert ir.may(SILENT.stmt(), effect) and not ir.does(SILENT.stmt(), effect)
        assert not ir.may(HARMLESS.stmt(), effect)


def compiled(func, target, op, after, *operands):
    """Run the passes up to `plan_shared`, with a call of `op` behind each call of `after`."""
    body = ir.rewrite(func.func.body, lambda stmt: [stmt, op.stmt(*operands)] if ir.op_of(stmt) is after else None)
    passes = order.GPU[: [each.name for each in order.GPU].index("plan_shared") + 1]
    return run_passes(ir.with_body(func.func, body), passes, Compilation(resolve(target)))


@pytest.mark.parametrize(("target", "usual"), [("sm_80", "cp.async"), ("sm_90a", "specialized")])
def test_no_load_runs_ahead_of_it(target, usual):
    kinds = [compiled(gemm(), target, op, ops.GEMM).pipelines[0]["kind"] for op in (HARMLESS, SILENT)]
    assert kinds == [usual, "serial"]


def test_blocks_keep_their_order_around_it():
    def is_reordered(op):
        trace = compiled(gemm(blocks=32), "sm_90a", op, ops.GEMM).trace
        at = [step.name for step in trace].index("schedule_blocks")
        return trace[at].ir != trace[at - 1].ir

    assert is_reordered(HARMLESS) and not is_reordered(SILENT)


def test_shared_memory_that_it_is_given_is_never_reused():
    @T.prim_func
    def in_turn(A: T.Tensor((2, 8192), "float32"), B: T.Tensor((2, 8192), "float32"), C: Vector):
        with T.Kernel(1):
            first, second = T.alloc_shared((8192,), "float32"), T.alloc_shared((8192,), "float32")
            T.copy(A[0, :], first)
            T.copy(first, B[0, :])
            T.fill(C, 0)
            T.copy(A[1, :], second)
            T.copy(second, B[1, :])

    first = ir.whole(ir.find(in_turn.func.body, ir.AllocBuffer)[0].buffer)
    planned = [ir.kernels(compiled(in_turn, "sm_80", op, ops.FILL, first).func)[0] for op in (HARMLESS, SILENT)]
    assert [kernel.options.shared_bytes for kernel in planned] == [32768, 65536]
