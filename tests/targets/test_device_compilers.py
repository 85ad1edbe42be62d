"""Everything that the emitters write gets through the device compilers, with no GPU."""

import re

import pytest

from tests.targets import semantics
from tests.targets.final_ir import (
    TX,
    at,
    atomics,
    build,
    hopper_pipeline,
    needs_clang,
    needs_cute,
    product,
    program,
    run,
    several,
    target_of,
    tensor,
    warp_operations,
)
from tilelang_core import ir
from tilelang_core.errors import TileError
from tilelang_core.families.gpus import GPUS
from tilelang_core.hardware.gemm import GemmFamily
from tilelang_core.ir import dtypes, ops
from tilelang_core.kernels import CATALOGUE
from tilelang_core.targets.backends import backend_for

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CUTE = pytest.param("cutedsl sm_90a", marks=needs_cute)
GFX942 = pytest.param("gfx942", marks=needs_clang)
AMD = [pytest.param(arch, marks=needs_clang) for arch in ("gfx90a", "gfx942", "gfx950")]
NVIDIA = [arch for arch, target in GPUS.items() if target.kind == "cuda" and f"{arch}a" not in GPUS]


def machine_code(binary, name):
    return backend_for(target_of(name)).disassemble(binary.data)


@pytest.mark.parametrize("name", [*NVIDIA, *AMD, CUTE])
def test_every_matrix_instruction(name):
    target = target_of(name)
    family = next(each for each in target.families_of(GemmFamily) if each.feature in ("mma", "mfma"))
    (op,), instructions = family.spells, family.instructions
    source, binary = build(several(product(op, each, target.warp_size) for each in instructions), name)
    assert binary.resources[source.entries[0].name].stack_bytes == 0
    code, pattern = (binary.ptx, r"mma\.sync\S+") if binary.ptx else (machine_code(binary, name), r"v_mfma\w+")
    assert len(set(re.findall(pattern, code))) == len(instructions)


@pytest.mark.parametrize("name", ["sm_80", GFX942, CUTE])
def test_warp_operations_and_printing_of_every_dtype(name):
    _, binary = build(several(map(warp_operations, dtypes.NAMES)), name)
    assert ("ds_bpermute" if name == "gfx942" else "SHFL") in machine_code(binary, name)


@pytest.mark.parametrize("name", ["sm_80", GFX942, CUTE])
def test_atomics_of_every_width_and_scope(name):
    cases = [("int4", "global"), ("bfloat16", "shared"), ("float32", "global"), ("int64", "shared"), ("uint8", "local")]
    _, binary = build(several((atomics(*case) for case in cases), shared_bytes=1024), name)
    assert ("cmpswap" if name == "gfx942" else "CAS") in machine_code(binary, name)


@pytest.mark.parametrize("name", ["sm_90a", GFX942, CUTE])
def test_the_table_that_needs_a_whole_grid(name):
    source, binary = build(semantics.cooperation(target_of(name).warp_size).function(), name)
    assert binary.resources[source.entries[0].name].registers > 0


@pytest.mark.parametrize("name", ["sm_90a", GFX942])
def test_every_function_is_found(name):
    source, binary = build(semantics.functions().function(), name)
    assert binary.log == "" and source.entries[0].name in binary.resources


def test_an_unused_atomic_is_a_reduction():
    x = tensor("X")
    _, binary = build(program([x], ir.evaluate(ops.ATOMIC(run(x), 1.0, dtype="float32", combiner="sum"))))
    assert "red.relaxed.gpu.global.add.f32" in binary.ptx and "atom." not in binary.ptx


def test_hopper_code_stays_in_registers_and_asynchronous():
    _, binary = build(hopper_pipeline())
    sass = machine_code(binary, "sm_90a")
    assert binary.log == ""
    assert all(name in sass for name in ("HGMMA", "UTMALDG", "UTMASTG", "USETMAXREG", "STSM"))
    assert not re.search(r"\b(PRMT|LDL|STL)\b", sass)


def test_lost_performance_is_reported():
    func = hopper_pipeline()
    interrupted = ir.rewrite(
        func.body, lambda stmt: [stmt, ops.PRINT.stmt(pieces=["!"])] if ir.op_of(stmt) is ops.WGMMA_COMMIT else None
    )
    assert "C7510" in build(ir.with_body(func, interrupted))[1].log


@pytest.mark.parametrize("name", ["sm_80", GFX942, CUTE])
def test_an_array_in_memory_is_counted(name):
    x, table, i = tensor("X", "int32", 4096), ir.buffer("table", [1024], "int32", "local"), ir.var("i")
    fill = ir.loop(i, 1024, ir.store(table, [at(x, i)], i), rolled=True)
    source, binary = build(program([x], [ir.allocate(table), fill, ir.store(x, [TX], at(table, at(x)))]), name)
    assert binary.resources[source.entries[0].name].stack_bytes >= 4096


PRELUDE = """
#include <stdint.h>
#include <cuda_runtime.h>
#include <cuda_fp8.h>
template <class T> __device__ void halve(T* x) { x[0] = T(float(x[0]) * 0.5f); }
TL_DEVICE uint packed(const half_t* x) { return __pack_half2(x[0], __hadd(x[1], half(1.0f))); }
"""


def test_the_users_c_takes_our_types():
    x, y, out = tensor("X", "float16"), tensor("Y", "bfloat16"), tensor("Out", "uint32")
    pointers = [ops.ADDRESS_OF(run(each, TX), dtype="handle") for each in (x, y)]
    body = [ir.evaluate(ops.CALL_EXTERN(pointer, dtype="float16", function="halve")) for pointer in pointers]
    body.append(
        ir.store(out, [TX], ops.CALL_EXTERN(ops.ADDRESS_OF(run(x), dtype="handle"), dtype="uint32", function="packed"))
    )
    body += [ir.store(x, [TX], ir.mul(at(x), at(x))), ir.store(y, [TX], ir.cast(at(x), "float8_e4m3fn"))]
    assert "mul.rn.f16" in build(program([x, y, out], body, prelude=PRELUDE))[1].ptx


@pytest.mark.parametrize("name", ["sm_80", GFX942])
def test_a_compilers_error_is_at_the_users_line(name):
    with ir.at(ir.span("cell.py", 12)):
        call = ops.CALL_EXTERN.stmt(function="missing")
    with ir.at(ir.span("cell.py", 3)), pytest.raises(TileError, match="missing") as caught:
        build(program([], call, prelude="__device__ void present() {}"), name)
    assert (caught.value.filename, caught.value.lineno) == ("cell.py", 12)


def test_flags_for_nvcc_are_understood():
    x = tensor("X")
    func = program([x], ir.store(x, [TX], ops.MATH["sin"](at(x), dtype="float32")))
    flags = [
        "-O3",
        "--use_fast_math",
        "--expt-relaxed-constexpr",
        "-Xptxas -v,--register-usage-level=10",
        "-U__CUDA_NO_HALF2__",
    ]
    assert "sin.approx" in build(func, flags=flags)[1].ptx
    with pytest.raises(TileError, match="no-such-flag"):
        build(func, flags=["--no-such-flag"])


@needs_cute
def test_cute_dsl_takes_the_arguments_that_the_entries_list():
    scalars = [
        ir.var(f"s{number}", dtype)
        for number, dtype in enumerate(("bool", "bfloat16", "int64", "float8_e5m2", "int32"))
    ]
    x = tensor("X", size=ir.var("n"))  # No instruction needs its size, nor the value that is loaded first.
    unused = ir.bind(ir.var("unused", "float32"), at(y := tensor("Y")))
    kernels = [
        ir.kernels(program([], [unused, *(ir.store(x, [number], each) for number, each in enumerate(used))]))[0].stmt()
        for used in (scalars, scalars[2:3])
    ]
    source, binary = build(ir.function([y, *scalars[:2], x, *scalars[2:]], kernels, name="main"), "cutedsl sm_80")
    for entry in source.entries:
        parameters = re.search(rf"\.entry {entry.name}\((.*?)\)", binary.ptx, re.DOTALL)[1]
        widths = [64 if kind == "buffer" else dtypes.bits(dtype) for _, kind, dtype in entry.arguments]
        found = [re.search(r"\.[usbf](\d+)(?: .*\[(\d+)\])?", each).groups() for each in parameters.split(",")]
        assert [int(width) * int(count or 1) for width, count in found] == widths


@pytest.mark.parametrize("arch", AMD)
@pytest.mark.parametrize("name", CATALOGUE)
def test_library_kernels_build_for_amd(name, arch):
    entry = CATALOGUE[name]
    kernel = entry.compile(entry.options_for(arch, entry.large), arch)
    assert all(resources.spill_bytes == 0 for resources in kernel.resources.values())
    if re.search("gemm|attention|conv|mla", name) and not ("fp8" in name and arch == "gfx90a"):
        assert "v_mfma" in kernel.sass
