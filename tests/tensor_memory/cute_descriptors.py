"""A script that prints the descriptors that CuTe DSL builds for the cases in its argument, both as JSON."""

import json
import re
import sys

import cutlass
from cutlass import cute
from cutlass.cute.nvgpu import tcgen05
from cutlass.cute.runtime import make_ptr
from cutlass.experimental.primitives import descriptors

TYPES = {
    "float16": cutlass.Float16, "bfloat16": cutlass.BFloat16, "float32": cutlass.Float32, "int8": cutlass.Int8,
    "uint8": cutlass.Uint8, "int32": cutlass.Int32, "float8_e4m3fn": cutlass.Float8E4M3FN,
    "float8_e5m2": cutlass.Float8E5M2, "float4_e2m1fn": cutlass.Float4E2M1FN,
}  # fmt: skip
GEMMS, MATRICES = json.loads(sys.argv[1])


def instruction(kind, dtypes, m, n, majors):
    a, b, c = (TYPES[name] for name in dtypes)
    given = {"a_dtype": a, "b_dtype": b, "m_dim": m, "n_dim": n, "a_major": majors[0], "b_major": majors[1]}
    if kind in ("mxf4", "mxf4nvf4"):
        return descriptors.Tcgen05MxOmmaInstrDesc.build(**given, scale_format=int(kind == "mxf4"), sparsity_version=0)
    if kind == "mxf8f6f4":
        return descriptors.Tcgen05MxInstrDesc.build(**given)
    return descriptors.Tcgen05InstrDesc.build(**given, c_dtype=c)


def store_matrices(out):
    """Each tile lies at address 0, in panels as wide as its swizzle."""
    for number, (dtype, rows, depth, major, swizzle) in enumerate(MATRICES):
        element = TYPES[dtype]
        atom = tcgen05.make_smem_layout_atom(tcgen05.SmemLayoutAtomKind[f"{major.upper()}_SW{swizzle}"], element)
        tile = cute.tile_to_shape(atom, (rows, depth), order=(0, 1) if major == "k" else (1, 0))
        start = cute.recast_ptr(cute.make_ptr(element, 0, cutlass.AddressSpace.smem, assumed_align=1024), tile.inner)
        one_step = cute.group_modes(cute.composition(tile.outer, (rows, 256 // element.width)), 0, 2)
        made = tcgen05.make_umma_smem_desc(start, one_step, major)
        cute.make_tensor(out, len(MATRICES))[number] = tcgen05.smem_descriptor_to_int(made)


@cute.kernel
def kernel(out: cute.Pointer):
    store_matrices(out)


@cute.jit
def launch(out: cute.Pointer):
    kernel(out).launch(grid=(1, 1, 1), block=(1, 1, 1))


pointer = make_ptr(cutlass.Int64, 0, cutlass.AddressSpace.gmem)
ptx = cute.compile(launch, pointer, options="--gpu-arch sm_100a --keep-ptx").__ptx__
stored = dict(re.findall(r"st\.global\.b64\s+\[%rd\d+(?:\+(\d+))?\], (-?\d+);", ptx))
matrices = [int(stored[str(8 * number or "")]) % 2**64 for number in range(len(MATRICES))]
print(json.dumps([[instruction(*each).value for each in GEMMS], matrices]))
