"""Helpers for generated CuTe DSL. This file is never imported: each definition is copied into the kernels that use it.

A float of 8 bits or fewer is a Uint8 that holds its code, and so is a bool in memory.
"""

# ruff: noqa: ANN001, ANN002, ANN201, ANN202
# mypy: ignore-errors
import cutlass
from cutlass import Boolean, Float32, Float64, Int8, Int32, Uint8, Uint16, Uint32, Uint64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm


def ptx(text, results=(), *operands, pure=False):
    """Inline PTX, whose operands $0, $1 ... are the results and then the rest."""

    def register(dtype):
        return {Float32: "f", Float64: "d"}.get(dtype) or {16: "h", 32: "r", 64: "l"}[dtype.width]

    constraints = [f"={register(dtype)}" for dtype in results] + [register(type(each)) for each in operands]
    types = [dtype.mlir_type for dtype in results]
    packed = llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None
    values = [each.ir_value() for each in operands]
    clobbers = [] if pure else ["~{memory}"]
    output = llvm.inline_asm(packed, values, text, ",".join(constraints + clobbers), has_side_effects=not pure)
    if len(results) > 1:
        return [dtype(llvm.extractvalue(types[number], output, [number])) for number, dtype in enumerate(results)]
    return results[0](output) if results else None


def keep(*arguments):
    """Uses each argument in no instruction. The DSL drops any that a kernel never needs, yet a launch passes all."""
    for each in arguments:
        ptx("", [], each.toint() if hasattr(each, "toint") else each if each.width >= 32 else Float32(each))


def registers(count, dtype, zeroed=False):
    tensor = cute.make_rmem_tensor(count, dtype)
    if zeroed:
        tensor.fill(0)
    return tensor.iterator


def words(pointer, count, dtype=Uint32):
    pointer = cute.recast_ptr(pointer, dtype=dtype)
    return [dtype(pointer[number]) for number in range(count)]


def set_words(pointer, values):
    pointer = cute.recast_ptr(pointer, dtype=type(values[0]))
    for number, value in enumerate(values):
        pointer[number] = value


def copy_bytes(target, source, count):
    """One aligned access."""
    dtype = ir.VectorType.get([count // 4], Int32.mlir_type) if count > 4 else ir.IntegerType.get_signless(8 * count)
    llvm.store(llvm.load(dtype, source.llvm_ptr, alignment=count), target.llvm_ptr, alignment=count)


def staged(constant):
    """A value of the device, so that Python does not compute with it in double precision."""
    return type(constant)(constant.ir_value())


def select(condition, a, b):
    return type(a)(cutlass.select_(condition, a, b))


def minimum(a, b):
    return ptx(f"min.f{a.width} $0, $1, $2;", [type(a)], a, b, pure=True) if a.dtype.is_float else select(a < b, a, b)


def maximum(a, b):
    return ptx(f"max.f{a.width} $0, $1, $2;", [type(a)], a, b, pure=True) if a.dtype.is_float else select(a > b, a, b)


def min_nan(a, b):
    return select((a != a) | (a < b), a, b)


def max_nan(a, b):
    return select((a != a) | (a > b), a, b)


def is_nan(x):
    return x != x


def is_inf(x):
    return cute.math.abs(x) == float("inf")


def is_finite(x):
    return cute.math.abs(x) < float("inf")


def exp10(x):
    return cute.math.pow(type(x)(10.0), x)


def hypot(x, y):
    a, b = Float64(cute.math.abs(x)), Float64(cute.math.abs(y))
    large, small = max_nan(a, b), min_nan(a, b)
    length = select(small == 0.0, large, large * cute.math.sqrt(small / large * (small / large) + 1.0))
    return type(x)(select(is_inf(a) | is_inf(b), Float64(float("inf")), length))


def approximate(name, x):
    return ptx(f"{name}.approx{'' if name == 'tanh' else '.ftz'}.f32 $0, $1;", [Float32], x, pure=True)


def floor_mod(a, b):
    return a - a // b * b


def trunc_div(a, b):
    quotient = a // b
    return quotient + type(a)((quotient < type(a)(0)) & (quotient * b != a))


def trunc_mod(a, b):
    return a - trunc_div(a, b) * b


def float_floor_mod(a, b):
    rest = cute.math.rem(a, b)
    moved = select((rest < 0.0) != (b < 0.0), rest + b, rest)
    return select(rest == 0.0, cute.math.copysign(type(a)(0.0), b), moved)


def float_floor_div(a, b):
    rest = cute.math.rem(a, b)
    quotient = (a - rest) / b - type(a)(Int32((rest != 0.0) & ((rest < 0.0) != (b < 0.0))))
    rounded = select(quotient == 0.0, cute.math.copysign(type(a)(0.0), a / b), cute.math.roundeven(quotient))
    return select(b == 0.0, a / b, rounded)


def shift_count(count):
    """At most the type's width. A select around the shift would not do: NVVM then tests only a count's low word."""
    return type(count)(minimum(Uint64(count), Uint64(count.width)))


def shift_left(value, count):
    """In two steps, so that a count outside the type's width shifts every bit out."""
    count = shift_count(count)
    half = count >> type(count)(1)
    return value << half << (count - half)


def shift_right(value, count):
    """In two steps, so that a count outside the type's width shifts every bit out."""
    count = shift_count(count)
    half = count >> type(count)(1)
    return value >> half >> (count - half)


def integer_abs(x):
    return select(x > type(x)(0), x, type(x)(0) - x)


def integer_pow(base, exponent):
    one = type(base)(1)
    result, square = one, base
    for bit in range(base.width):
        result = select(exponent >> type(base)(bit) & one == one, result * square, result)
        square = square * square
    return select((exponent < type(base)(0)) & (integer_abs(base) != one), type(base)(0), result)


def wrap_int4(value):
    return Int8(((Int32(value) & 15) ^ 8) - 8)


def wrap_uint4(value):
    return Uint8(Int32(value) & 15)


def load_nibble(pairs, index):
    return wrap_uint4(Int32(Uint8(pairs[index >> 1])) >> Int32(index & 1) * 4)


def store_at(memory, offset, value):
    memory[offset] = value


def store_nibble(pairs, index, bits):
    shift = Int32(index & 1) * 4
    pairs[index >> 1] = Uint8(Int32(pairs[index >> 1]) & ~(Int32(15) << shift) | Int32(bits) << shift)


@cute.jit
def update_bits(pointer, shift, width: cutlass.Constexpr, change: cutlass.Constexpr, space: cutlass.Constexpr):
    """Atomically applies `change` to a field of the aligned word around `pointer`, and returns the old field."""
    word = Uint64 if cutlass.const_expr(width == 64) else Uint32
    address, field = pointer.toint(), word(2**width - 1)
    place = word(Int32(address & 3) * 8 + shift)
    address = address - (address & 3)
    seen = ptx(f"ld.volatile.{space}.b{word.width} $0, [$1];", [word], address)
    old = ~seen
    while seen != old:
        old = seen
        new = old & ~(field << place) | word(change(old >> place & field)) << place
        seen = ptx(f"atom.{space}.cas.b{word.width} $0, [$1], $2, $3;", [word], address, old, new)
    return old >> place & field


def encode_magnitude(x, mantissa, bias):
    """The code of the magnitude nearest to x, ties to even, in a format whose exponent has no upper limit."""
    bits = x.bitcast(Int32) & 0x7FFFFFFF
    unit = (151 - bias - mantissa) << 23  # A float whose last place is the least subnormal.
    subnormal = (bits.bitcast(Float32) + Int32(unit).bitcast(Float32)).bitcast(Int32) - unit
    rounded = minimum(bits, Int32(0x7F800000)) + ((1 << (22 - mantissa)) - 1) + (bits >> (23 - mantissa) & 1)
    return select(bits < (128 - bias) << 23, subnormal, (rounded >> (23 - mantissa)) - ((127 - bias) << mantissa))


def decode_signed(code, sign, mantissa, bias):
    magnitude = code & (sign - 1)
    normal = ((magnitude + ((127 - bias) << mantissa)) << (23 - mantissa)).bitcast(Float32)
    value = select(magnitude < 1 << mantissa, Float32(magnitude) * 2.0 ** (1 - bias - mantissa), normal)
    return select(code >= sign, -value, value)


def encode_float8(x, mantissa, bias, greatest):
    code = select(x != x, Int32(0x7F), minimum(encode_magnitude(x, mantissa, bias), Int32(greatest)))
    return Uint8(x.bitcast(Int32) >> 24 & 0x80 | code)


def decode_float8(bits, mantissa, bias):
    code, infinite = Int32(bits), 0x7F >> mantissa << mantissa
    value = decode_signed(code, 0x80, mantissa, bias)
    value = select(code & 0x7F == infinite, value * float("inf"), value)
    return select(code & 0x7F > infinite, Float32(float("nan")), value)


def encode_fnuz(x, mantissa, bias):
    code = encode_magnitude(x, mantissa, bias)
    return Uint8(select(code > 0x7F, Int32(0x80), select(code == 0, code, x.bitcast(Int32) >> 24 & 0x80 | code)))


def decode_fnuz(bits, mantissa, bias):
    return select(Int32(bits) == 0x80, Float32(float("nan")), decode_signed(Int32(bits), 0x80, mantissa, bias))


def to_float16(x):
    return ptx("cvt.rn.f16.f32 $0, $1;", [Uint16], x, pure=True).bitcast(cutlass.Float16)


def to_bfloat16(x):
    return ptx("cvt.rn.bf16.f32 $0, $1;", [Uint16], x, pure=True).bitcast(cutlass.BFloat16)


def to_float8_e4m3fn(x):
    return encode_float8(x, 3, 7, 0x7E)


def from_float8_e4m3fn(bits):
    return select(Int32(bits) & 0x7F == 0x7F, Float32(float("nan")), decode_signed(Int32(bits), 0x80, 3, 7))


def to_float8_e4m3(x):
    return encode_float8(x, 3, 7, 0x78)


def from_float8_e4m3(bits):
    return decode_float8(bits, 3, 7)


def to_float8_e5m2(x):
    return encode_float8(x, 2, 15, 0x7C)


def from_float8_e5m2(bits):
    return decode_float8(bits, 2, 15)


def to_float8_e4m3fnuz(x):
    return encode_fnuz(x, 3, 8)


def from_float8_e4m3fnuz(bits):
    return decode_fnuz(bits, 3, 8)


def to_float8_e5m2fnuz(x):
    return encode_fnuz(x, 2, 16)


def from_float8_e5m2fnuz(bits):
    return decode_fnuz(bits, 2, 16)


def to_float8_e8m0fnu(x):
    code = minimum(x.bitcast(Int32) & 0x7FFFFFFF, Int32(0x7F800000))
    return Uint8(select(code <= 0x400000, Int32(0), (code + 0x400000) >> 23))


def from_float8_e8m0fnu(bits):
    code = Int32(bits)
    return select(code == 0xFF, Float32(float("nan")), maximum(code << 23, Int32(0x400000)).bitcast(Float32))


def to_float4_e2m1fn(x):
    return Uint8(select(x != x, Int32(8), x.bitcast(Int32) >> 28 & 8 | minimum(encode_magnitude(x, 1, 1), Int32(7))))


def from_float4_e2m1fn(bits):
    return decode_signed(Int32(bits), 8, 1, 1)


def convert_pair(pair, a, b, kind):
    set_words(pair, [ptx(f"cvt.rn.{kind}x2.f32 $0, $2, $1;", [Uint32], a, b, pure=True)])


def shuffle(mode, value, lane, width, mask):
    bounds = (32 - Int32(width)) << 8 | (0 if mode == "up" else 31)
    function = getattr(cute.arch, "shuffle_sync" if mode == "idx" else f"shuffle_sync_{mode}")
    return type(value)(function(value, Int32(lane), mask=mask, mask_and_clamp=bounds))


def sync_count(mode, predicate):
    if mode == "count":
        text = "{ .reg .pred p; setp.ne.b32 p, $1, 0; bar.red.popc.u32 $0, 0, p; }"
    else:
        text = f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; bar.red.{mode}.pred p, 0, p; selp.b32 $0, 1, 0, p; }}"
    return ptx(text, [Int32], Int32(Boolean(predicate)))


@cute.jit
def sync_grid():
    """The arrivals of a grid add up to 2^31, so the last one flips the top bit and leaves the counter fit for reuse."""
    cute.arch.sync_threads()
    if cute.arch.thread_idx()[0] == 0:
        x, y, z = cute.arch.block_idx()
        columns, rows, layers = cute.arch.grid_dim()
        step = select(x | y | z == 0, Int32(-(2**31)) - (columns * rows * layers - 1), Int32(1))
        text = """{
            .global .u32 counters[256]; .reg .u64 slot, base; .reg .b32 old, now; .reg .pred waiting;
            mov.u64 slot, %gridid; and.b64 slot, slot, 255; mov.u64 base, counters; mad.lo.u64 slot, slot, 4, base;
            fence.sc.gpu; atom.global.add.u32 old, [slot], $0;
            AGAIN: ld.acquire.gpu.global.b32 now, [slot]; xor.b32 now, now, old; setp.ge.s32 waiting, now, 0;
            @waiting bra AGAIN; fence.sc.gpu;
        }"""
        ptx(text, [], step)
    cute.arch.sync_threads()


def mbarrier_wait(barrier, parity):
    text = "{ .reg .pred done; AGAIN: mbarrier.test_wait.parity.shared.b64 done, [$0], $1; @!done bra AGAIN; }"
    ptx(text, [], barrier.toint(), Int32(parity))


def cp_async(target, source, count, valid=True):
    text = f"cp.async.{'cg' if count == 16 else 'ca'}.shared.global.L2::128B [$0], [$1], {count}"
    if valid is True:
        ptx(f"{text};", [], target.toint(), source.toint())
    else:
        ptx(f"{text}, $2;", [], target.toint(), source.toint(), select(valid, Int32(count), Int32(0)))


def operand_list(first, count):
    return "{" + ", ".join(f"${number}" for number in range(first, first + count)) + "}"


def ldmatrix(target, row, count, transpose=False):
    name = f"ldmatrix.sync.aligned.m8n8.x{count}{'.trans' if transpose else ''}.shared.b16"
    loaded = ptx(f"{name} {operand_list(0, count)}, [${count}];", [Uint32] * count, row.toint())
    set_words(target, loaded if count > 1 else [loaded])


def mma(variant, a, b, c, counts):
    """`counts` gives the registers of each operand."""
    factor = Float64 if variant.endswith("f64") else Uint32
    total = Float32 if variant.endswith("f32") else factor
    operands = [*words(a, counts[0], factor), *words(b, counts[1], factor), *words(c, counts[2], total)]
    sizes = [counts[2], *counts]
    lists = ", ".join(operand_list(sum(sizes[:place]), size) for place, size in enumerate(sizes))
    set_words(c, ptx(f"mma.sync.aligned.{variant} {lists};", [total] * counts[2], *operands))
