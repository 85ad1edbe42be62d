"""Programs in the form that the passes leave, built by hand, so that the emitters are tested on their own."""

import importlib.util
import itertools
import os
import shutil

import pytest
import torch

from tilelang_core import ir
from tilelang_core.families import gpus
from tilelang_core.ir import dtypes, ops
from tilelang_core.passes.driver import Compilation, run_passes
from tilelang_core.runtime.compiling import planning
from tilelang_core.runtime.launch.executable import Executable
from tilelang_core.runtime.launch.plan import Program, Traits
from tilelang_core.targets.backends import backend_for
from tilelang_core.targets.cutedsl.jumps import remove_jumps

BLOCKS = tuple(ir.var(name) for name in ("bx", "by", "bz"))
TX = ir.var("tx")
FLOATS = [name for name in dtypes.NAMES if dtypes.is_float(name)]
INTEGERS = [name for name in dtypes.NAMES if dtypes.is_integer(name)]

HAS_CUTE = importlib.util.find_spec("cutlass") is not None
HAS_CLANG = any(map(shutil.which, ("clang-22", "/opt/rocm/llvm/bin/clang")))
needs_cute = pytest.mark.skipif(not HAS_CUTE and not os.environ.get("CI"), reason="needs the cutedsl extra")
needs_clang = pytest.mark.skipif(not HAS_CLANG and not os.environ.get("CI"), reason="needs clang 22 or ROCm")


def target_of(name):
    kind, _, arch = name.rpartition(" ")
    return gpus.cutedsl(arch) if kind else gpus.GPUS[arch]


def program(params, body, threads=128, blocks=1, host=(), **options):
    kernel = ir.Kernel(BLOCKS, (blocks, 1, 1), TX, threads, body, ir.KernelOptions(**options))
    return ir.function(params, [*host, kernel.stmt()], name="main", guarded=True, synchronized=True)


def emit(func, name="sm_90a", **variant):
    target = target_of(name)
    compilation = Compilation(target, variant=Traits(**variant))
    func = remove_jumps(func, compilation) if target.kind == "cutedsl" else func
    return backend_for(target).emit(run_passes(func, [], compilation))


def build(func, name="sm_90a", flags=()):
    source, target = emit(func, name), target_of(name)
    return source, backend_for(target).build(source.text, target, flags, source.origins)


def device_targets():
    """The back ends that the attached GPU can run."""
    device = torch.cuda.get_device_properties(0)
    if torch.version.hip:
        return [device.gcnArchName.split(":")[0]]
    arch = f"sm_{device.major}{device.minor}".replace("sm_90", "sm_90a")
    return [arch] + [f"cutedsl {arch}"] * HAS_CUTE


def plain_program(func, name):
    (source, binary), target, places = build(func, name), target_of(name), [(None, None)]
    signature, plan = planning.signature_of(func, [], places), planning.plan_of(func, source, places)
    return Program(target.kind, target.arch, signature, Traits(), plan, binary.data)


def launch(compiled, arguments):
    """Run a program on the bytes of its parameters, and return them."""
    tensors = [torch.from_numpy(raw).cuda() for raw in arguments]
    Executable(compiled)(
        *(raw.view(param.torch_dtype) for raw, param in zip(tensors, compiled.signature.params, strict=True))
    )
    return [raw.cpu().numpy() for raw in tensors]


def tensor(name, dtype="float32", size=128):
    return ir.buffer(name, [size], dtype, "global")


def run(buffer, start=0, count=1):
    return ir.region(buffer, [start], [count])


def at(buffer, index=TX):
    return ir.load(buffer, [index])


def unrolled(name, count, body):
    index = ir.var(name)
    return ir.loop(index, count, body(index), ir.ForKind.UNROLLED)


def atomics(dtype, scope):
    """Every combiner, and every order."""
    source, old = tensor("source", dtype), tensor("old", dtype)
    place = ir.buffer("place", [128], dtype, scope)
    combiners = ["sum", "max", "min", "exchange"] + ["bitand", "bitor", "bitxor"] * dtypes.is_integer(dtype)
    orders = itertools.cycle([None, "acquire", "release", "acq_rel", "seq_cst", "consume"])
    body = [] if scope == "global" else [ir.allocate(place, offset=0)]
    for combiner, order in zip(combiners * 2, orders, strict=False):
        atomic = ops.ATOMIC(run(place, TX), at(source), dtype=dtype, combiner=combiner, order=order)
        body += [ir.evaluate(atomic), ir.store(old, [TX], atomic)]
    for order in (None, "acquire", "seq_cst"):
        value = ops.ATOMIC_LOAD(run(place, TX), dtype=dtype, order=order)
        body.append(ops.ATOMIC_STORE.stmt(run(old, TX), value, order=order and order.replace("acquire", "release")))
    return [source, old] + [place] * (scope == "global"), body


def warp_operations(dtype):
    values = tensor("values", dtype)
    body = [
        ir.store(values, [TX], ops.SHUFFLE(at(values), 1, width, -1, dtype=dtype, mode=mode))
        for mode, width in (("idx", 32), ("xor", 32), ("up", 8), ("down", 16))
    ]
    for mode in ("any", "all"):
        body.append(
            ops.PRINT.stmt(at(values), ops.MATCH(at(values), -1, dtype="uint64", mode=mode), pieces=["%", "{é}", ""])
        )
    return [values], body


def several(parts, **options):
    """One kernel of several (parameters, body) pairs."""
    parts = list(parts)
    return program([param for params, _ in parts for param in params], [body for _, body in parts], **options)


def product(op, instruction, warp_size):
    """One matrix instruction, on operands from global memory."""
    m, n, k = instruction.shape
    kinds = zip("abc", instruction.dtypes, (m * k, n * k, m * n), strict=True)
    params, registers, body = [], [], []
    for name, dtype, total in kinds:
        count = total // warp_size
        source, local = tensor(name.upper(), dtype, total), ir.buffer(name, [count], dtype, "local")
        params.append(source)
        registers.append(ir.whole(local))
        body += [ir.allocate(local), ops.MOVE.stmt(ir.whole(local), run(source, ir.mul(TX, count), count))]
    body.append(op.stmt(*registers, shape=instruction.shape))
    return params, [*body, ops.MOVE.stmt(run(source, ir.mul(TX, count), count), registers[2])]


def hopper_pipeline():
    """A producer and a consumer group with every Hopper instruction: two products, the second from registers."""
    a, out = tensor("A", "bfloat16", 1 << 20), tensor("Out", "bfloat16", 1 << 20)
    a_map, out_map = ir.var("A_map", "handle"), ir.var("Out_map", "handle")
    tile, full = ir.buffer("tile", [16384], "bfloat16", "shared"), ir.buffer("full", [2], "uint64", "barrier")
    scores, total = (ir.buffer(name, [32], "float32", "local") for name in ("scores", "total"))
    weights, k = ir.buffer("weights", [32], "bfloat16", "local"), ir.var("k")
    stage = ir.floormod(k, 2)
    barrier, pair = run(full, stage), dict(shape=(64, 64, 16), a_dtype="bfloat16", b_dtype="bfloat16")

    def matrix(offset):
        start = run(tile, ir.add(ir.mul(stage, 4096), offset))
        return ops.MATRIX_DESCRIPTOR(start, dtype="uint64", swizzle=128, leading=16, stride=1024)

    def weigh(i):
        values = [ops.MATH["exp2"](at(scores, ir.add(ir.mul(i, 2), j)), dtype="float32", fast=True) for j in (0, 1)]
        return ops.CONVERT_PAIR.stmt(run(weights, ir.mul(i, 2), 2), *values)

    def first(i):
        return ops.WGMMA.stmt(matrix(ir.mul(i, 16)), matrix(ir.mul(i, 16)), ir.whole(scores), ir.lt(0, i), **pair)

    def second(i):
        operands = run(weights, ir.mul(i, 8), 8), matrix(ir.mul(i, 1024)), ir.whole(total), True
        return ops.WGMMA.stmt(*operands, b_mn_major=True, **pair)

    def stage_out(i):
        return ops.STMATRIX.stmt(run(tile, ir.add(ir.mul(TX, 8), ir.mul(i, 1024)), 8), run(weights, ir.mul(i, 8), 8))

    consume = [
        ops.MBARRIER_WAIT.stmt(barrier, ir.floormod(ir.floordiv(k, 2), 2)),
        ops.WGMMA_FENCE.stmt(ir.whole(scores)), unrolled("i", 4, first), ops.WGMMA_COMMIT.stmt(),
        ops.WGMMA_WAIT.stmt(ir.whole(scores), ir.whole(tile), pending=0), unrolled("i", 16, weigh),
        ops.WGMMA_FENCE.stmt(ir.whole(total), ir.whole(weights)), unrolled("i", 4, second), ops.WGMMA_COMMIT.stmt(),
        ops.WGMMA_WAIT.stmt(ir.whole(total), ir.whole(weights), pending=0),
        ops.MBARRIER_ARRIVE.stmt(barrier), ops.MBARRIER_ARRIVE.stmt(barrier, 1),
    ]  # fmt: skip
    consumer = [
        ops.SET_MAX_REGISTERS.stmt(count=232, increase=True), *map(ir.allocate, (scores, total, weights)),
        unrolled("i", 32, lambda i: ir.store(total, [i], 0.0)), ir.loop(k, 64, consume, rolled=True),
        unrolled("i", 32, lambda i: ir.store(weights, [i], at(total, i))),
        unrolled("i", 4, stage_out),
        ops.FENCE.stmt(kind="proxy_async"), ops.NAMED_BARRIER.stmt(1, 256, wait=True),
        ops.TMA_STORE.stmt(run(tile, 0, 4096), out_map, 0, 0),
        ops.TMA_STORE.stmt(run(tile, 0, 4096), out_map, 0, 0, combiner="sum"),
        ops.BULK_STORE.stmt(run(out, 0, 64), run(tile, 0, 64)),
        ops.BULK_COMMIT.stmt(), ops.BULK_WAIT.stmt(pending=0, read=True),
    ]  # fmt: skip
    produce = [
        ops.MBARRIER_EXPECT.stmt(barrier, 8192, arrive=True), ops.MBARRIER_EXPECT.stmt(barrier, 128),
        ops.TMA_LOAD.stmt(run(tile, ir.mul(stage, 4096), 4096), a_map, barrier, 0, ir.mul(k, 64), BLOCKS[0]),
        ops.TMA_LOAD.stmt(run(tile, 8192, 4096), a_map, barrier, 3, 0, ops.CLUSTER_RANK(dtype="int32")),
        ops.BULK_LOAD.stmt(run(tile, 0, 64), run(a, 0, 64), barrier),
    ]  # fmt: skip
    producer = [
        ops.SET_MAX_REGISTERS.stmt(count=40),
        ir.ThreadGroup(256, 1, ir.loop(k, 64, produce, rolled=True)).stmt(),
    ]
    start = [
        ops.PREFETCH_TENSOR_MAP.stmt(a_map),
        ops.MBARRIER_INIT.stmt(run(full), 1),
        ops.FENCE.stmt(kind="barrier_init"),
    ]
    body = [
        ir.allocate(tile, offset=0), ir.allocate(full, offset=32768), ir.ThreadGroup(0, 1, start).stmt(),
        ops.SYNC_CLUSTER.stmt(), ops.DEPENDENT_LAUNCH.stmt(mode="wait"),
        ir.ThreadGroup(256, 128, producer).stmt(), ir.ThreadGroup(0, 256, consumer).stmt(),
    ]  # fmt: skip
    host = [
        ir.bind(name, ops.TENSOR_MAP(source, 1024, 1024, 1024, dtype="handle", box=(64, 64), swizzle=128))
        for name, source in ((a_map, a), (out_map, out))
    ]
    return program([a, out], body, 384, 2, host, shared_bytes=32784, cluster=(2, 1, 1))
