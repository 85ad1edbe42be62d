"""A script that runs the generated module `kernel.py` of this folder on the host, through the DSL's own compiler.

Threads run one after another. The few PTX instructions that scalar code uses are replaced by their meaning.
"""

import re
import sys
from pathlib import Path

import numpy as np

HOST = """
def ptx(text, results=(), *operands, pure=False):
    name, (a, b, c) = text.split()[0], (*operands, None, None)[:3]
    if name[:3] in ("min", "max"):
        return select((b != b) | (a < b if name[:3] == "min" else a > b), a, b)
    if name.startswith("cvt"):
        word = a.bitcast(cutlass.Uint32)
        rounded = select(a != a, cutlass.Uint32(0x7FC0), word + 0x7FFF + (word >> 16 & 1) >> 16)
        return results[0](rounded) if "bf16" in name else cutlass.Float16(a).bitcast(results[0])
    if "approx" in name:
        function = {"ex2": "exp2", "lg2": "log2"}.get(name[:3], name.partition(".")[0])
        return 1.0 / a if function == "rcp" else getattr(cute.math, function)(a)
    if name.startswith("dp4a"):
        return c + sum(Int32(cutlass.Int8(a >> s)) * Int32(cutlass.Int8(b >> s)) for s in (0, 8, 16, 24))
    dtype = type(a)
    shifted = [a >> dtype(count) for count in range(a.width)]
    return sum(Int32(rest & dtype(1) if name[:4] == "popc" else rest == dtype(0)) for rest in shifted)


def keep(*arguments):
    pass


def atomic_store(array, index, value):
    store_nibble(array, index, value.bitcast(Uint8) & Uint8(15))


def store_nibble(pairs, index, bits):
    shift = (index & 1) * 4
    pairs[index >> 1] = Uint8(Int32(pairs[index >> 1]) & ~(Int32(15) << shift) | Int32(bits) << shift)


atomic_exchange_int4 = atomic_exchange_uint4 = atomic_exchange_float4_e2m1fn = atomic_store
"""


def main(blocks, threads):
    text = Path("kernel.py").read_text()
    types = re.findall(r"nullptr\((\w+)", text)
    text = text[: text.index("main_kernel.set_name_prefix")].replace("@cute.kernel", HOST + "\n\n@cute.jit")
    text = text.replace("cute.arch.block_idx()[0]", "block").replace("cute.arch.thread_idx()[0]", "thread")
    text = text.replace("def main_kernel(", "def main_kernel(block: Int32, thread: Int32,")
    Path("on_host.py").write_text(text)
    sys.path.insert(0, "")
    import on_host

    arrays = list(np.load("arguments.npz").values())
    make = on_host.cute.runtime.make_ptr
    pointers = [make(getattr(on_host, name), array.ctypes.data) for name, array in zip(types, arrays, strict=True)]
    kernel = on_host.cute.compile(on_host.main_kernel, 0, 0, *pointers)
    for index in range(blocks * threads):
        kernel(*divmod(index, threads), *pointers)
    np.savez("arguments.npz", *arrays)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
