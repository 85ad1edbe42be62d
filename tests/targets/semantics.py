"""Programs that exercise the meaning of every operator and dtype, each with the answers that NumPy gives."""

import math

import numpy as np

from tests.targets.final_ir import BLOCKS, FLOATS, INTEGERS, TX, at, program, run, tensor
from tilelang_core import ir
from tilelang_core.ir import dtypes, ops

COUNT, THREADS = 1024, 128
INDEX = ir.add(ir.mul(BLOCKS[0], THREADS), TX)
LANES = np.arange(COUNT)
_EDGES = [0, -0.0, 1, -1, 0.5, 2.5, -3.5, 240, 248, 448, 464, 480, 57344, 61440, 65520, 2**-10, 2**-127, 3e9, -3e9]


def pack(values):
    """An array as the bytes of a buffer."""
    raw = np.ascontiguousarray(values).view(np.uint8)
    return (raw[::2] & 15 | raw[1::2] << 4) if dtypes.bits(values.dtype.name) == 4 else raw.copy()


def unpack(raw, dtype):
    raw = np.stack([raw & 15, raw >> 4], -1).ravel() if dtypes.bits(dtype) == 4 else raw
    return raw.view(dtypes.to_numpy(dtype))


def samples(dtype, seed):
    """Every code of a type of up to 8 bits; else random codes, small numbers and the edges of the narrow types."""
    random, width = np.random.default_rng(seed), dtypes.bits(dtype)
    if width <= 8:
        codes = random.permutation(COUNT) % (2 if dtype == "bool" else 2**width)
        return codes.astype(np.uint8).view(dtypes.to_numpy(dtype))
    values = random.integers(0, 256, COUNT * width // 8, np.uint8).view(dtypes.to_numpy(dtype))
    if dtypes.is_float(dtype):
        grid = np.round(random.normal(size=640) * 32) * 2.0 ** random.integers(-14, 6, 640)  # Many are ties.
        chosen = [*grid, *[*_EDGES, math.inf, -math.inf, math.nan] * 6]
    else:
        chosen = [*random.integers(-70, 70, 640), *[0, 1, -1] * 16]
    values[: len(chosen)] = dtypes.convert(np.array(chosen), dtype)
    values[np.isnan(values.astype(np.float64))] = math.nan if dtypes.is_float(dtype) else 0  # None may be signalling.
    if dtypes.is_integer(dtype):
        values[-32:] = np.array(dtypes.limits(dtype) * 16, values.dtype)
    return random.permutation(values)


class Table:
    """A kernel in which thread `i` writes element `i` of many rows, and what those should hold."""

    def __init__(self):
        self.inputs, self.values, self.rows, self.body = {}, {}, {}, []
        self.outputs = {dtype: tensor(f"out_{dtype}", dtype, 0) for dtype in dtypes.NAMES}
        self.shared_bytes = 0

    def buffer(self, values):
        source = tensor(f"in{len(self.inputs)}", values.dtype.name, len(values))
        self.inputs[source] = values
        return source

    def column(self, values):
        """A variable that holds this thread's element."""
        name = ir.var("x", values.dtype.name)
        self.body.append(ir.bind(name, at(self.buffer(values), INDEX)))
        self.values[name] = values
        return name

    def row(self, label, expected, rtol=0, where=True):
        """A new row, as its buffer and first index. Where `where` is false, the IR leaves the result open."""
        rows = self.rows.setdefault(expected.dtype.name, [])
        rows.append((label, np.broadcast_to(expected, COUNT), rtol, where))
        return self.outputs[expected.dtype.name], (len(rows) - 1) * COUNT

    def expect(self, value, expected=None, **options):
        expected = ir.tabulate(value, self.values) if expected is None else expected
        output, start = self.row(f"{ir.show(value)} of {[*map(ir.dtype_of, ir.variables(value))]}", expected, **options)
        self.body.append(ir.store(output, [ir.add(start, INDEX)], value))

    def function(self):
        sized = {
            self.outputs[dtype]: tensor(f"out_{dtype}", dtype, len(rows) * COUNT) for dtype, rows in self.rows.items()
        }
        body = ir.substitute(ir.seq(self.body), sized)
        return program([*self.inputs, *sized.values()], body, THREADS, COUNT // THREADS, shared_bytes=self.shared_bytes)

    def arguments(self):
        """The bytes of each parameter."""
        sizes = [len(rows) * COUNT * dtypes.bits(dtype) // 8 for dtype, rows in self.rows.items()]
        return [*map(pack, self.inputs.values()), *(np.full(size, 0xA5, np.uint8) for size in sizes)]

    def mistakes(self, arguments):
        found = []
        for (dtype, rows), raw in zip(self.rows.items(), arguments[len(self.inputs) :], strict=True):
            for (label, expected, rtol, where), actual in zip(rows, unpack(raw, dtype).reshape(-1, COUNT), strict=True):
                if dtypes.is_float(dtype):
                    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
                    atol = rtol and float(np.finfo(np.float32 if dtypes.bits(dtype) < 64 else np.float64).tiny)
                    right = np.isclose(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
                else:
                    right = actual == expected
                if len(wrong := np.flatnonzero(~right & where)):
                    first = wrong[0]
                    found.append(
                        f"{label}: {len(wrong)} wrong; element {first} is {actual[first]}, not {expected[first]}"
                    )
        return found


def integer_operators():
    table = Table()
    for dtype in [*INTEGERS, "bool"]:
        a, b = (table.column(samples(dtype, seed)) for seed in (1, 2))
        kinds = [ir.Min, ir.Max, ir.BitwiseAnd, ir.BitwiseOr, ir.BitwiseXor, *ir.COMPARISONS]
        for kind in kinds + ([ir.And, ir.Or] if dtype == "bool" else [ir.Add, ir.Sub, ir.Mul, ir.LShift, ir.RShift]):
            table.expect(kind(a, b))
        table.expect(
            ir.Not(a) if dtype == "bool" else ir.BitwiseNot(a),
            ir.tabulate(ir.BitwiseXor(a, ir.const(-1, dtype)), table.values),
        )
        table.expect(ir.Select(ir.LT(a, b), b, ir.const(dtypes.limits(dtype)[0], dtype)))
        if dtype == "bool":
            continue
        divisors = samples(dtype, 3)
        divisors[np.isin(divisors.astype(np.int64), (0, -1))] = 3
        for divisor in (table.column(divisors), ir.const(4, dtype), ir.const(7, dtype)):
            table.expect(ir.FloorDiv(a, divisor))
            table.expect(ir.FloorMod(a, divisor))
            table.expect(ir.Div(a, divisor))
            table.expect(ir.Mod(a, divisor))
        table.expect(ir.lt(a, ir.add(a, ir.const(1, dtype))))  # True in C, where the sum cannot overflow.
        table.expect(ir.floordiv(ir.mul(a, ir.const(6, dtype)), ir.const(3, dtype)))
        table.expect(ir.Sub(a, ir.Sub(b, ir.Mul(a, ir.RShift(ir.LShift(b, ir.const(2, dtype)), ir.const(1, dtype))))))
    table.values |= {BLOCKS[0]: LANES // THREADS, TX: LANES % THREADS}
    hashed = ir.floormod(ir.floordiv(ir.add(ir.mul(INDEX, 1103515245), 12345), 65536), 1000)
    table.expect(hashed)
    table.expect(at(table.buffer(LANES.astype(np.int32)), hashed), ir.tabulate(hashed, table.values))
    return table


def float_operators():
    table = Table()
    for dtype in FLOATS:
        a, b = (table.column(samples(dtype, seed)) for seed in (1, 2))
        for kind in (ir.Add, ir.Sub, ir.Mul, ir.Div, ir.Min, ir.Max, *ir.COMPARISONS):
            table.expect(kind(a, b))
        table.expect(ir.NE(a, a))
        table.expect(ir.Mul(a, ir.const(2, dtype)))
        if dtypes.bits(dtype) < 32:
            table.expect(ir.Add(ir.Mul(a, b), a))  # Each step rounds, so the two may not be fused.
        else:
            table.expect(ir.sub(ir.add(a, ir.const(12582912, dtype)), ir.const(12582912, dtype)))
            table.expect(ir.Mul(a, ir.const(0, dtype)))
            table.expect(ir.Min(a, ir.const(-math.inf, dtype)))
            table.expect(ir.Mod(a, b))
            table.expect(ir.FloorMod(a, b))
            with np.errstate(all="ignore"):
                table.expect(ir.FloorDiv(a, b), where=~(abs(table.values[a] / table.values[b]) > 2**21))
    return table


def casts():
    table = Table()
    for source in dtypes.NAMES:
        x = table.column(samples(source, 1))
        wide = table.values[x].astype(np.float64)
        # Every type goes to and from the common ones, through which the other pairs pass.
        common = ("float32", "float64", "int32", "int8", "bool")
        for dtype in dtypes.NAMES if source in common else (*common, "bfloat16", "uint64"):
            defined = True
            if dtypes.is_float(source) and dtypes.is_integer(dtype):
                defined = (abs(wide) < 2**63) & ((wide > -1) | (dtype != "uint64"))
            if dtype != source:
                table.expect(ir.Cast(dtype, x), where=defined)
        twin = f"uint{dtypes.bits(source)}"
        if source != "bool":
            table.expect(ops.REINTERPRET(x, dtype=twin), unpack(pack(table.values[x]), twin), where=~np.isnan(wide))
    return table


_FUNCTIONS = {
    "exp10": lambda x: 10.0**x, "rsqrt": lambda x: 1 / np.sqrt(x), "erf": np.vectorize(math.erf), "neg": np.negative,
    "round": lambda x: np.trunc(x + np.copysign(0.5, x)), "max_nan": np.maximum, "min_nan": np.minimum,
    "fma": lambda x, y, z: x * y + z,
}  # fmt: skip


def functions(without=()):
    table, random = Table(), np.random.default_rng(0)
    for dtype, rtol in (("float64", 2**-48), ("float32", 2**-20), ("bfloat16", 2**-7)):
        numbers = [np.round(random.normal(size=COUNT) * 64) / 32 for _ in range(3)]
        for column in numbers:
            column[random.choice(COUNT, 30)] = [math.inf, -math.inf, math.nan] * 10
        columns = [table.column(dtypes.convert(column, dtype)) for column in numbers]
        for name, op in ops.MATH.items():
            if name not in ("popcount", "clz", "dp4a", *without):
                operands = columns[: len(op.operands)]
                with np.errstate(all="ignore"):
                    exact = (_FUNCTIONS.get(name) or getattr(np, name))(
                        *(table.values[x].astype(float) for x in operands)
                    )
                result = "bool" if name.startswith("is") else dtype
                table.expect(op(*operands, dtype=result), dtypes.convert(exact, result), rtol=rtol)
    x = table.column(random.uniform(1.25, 1.5, COUNT).astype(np.float32))
    for name in ("exp", "exp2", "exp10", "log", "log2", "log10", "sin", "cos", "tan", "tanh", "sqrt", "rsqrt"):
        exact = (_FUNCTIONS.get(name) or getattr(np, name))(table.values[x])
        table.expect(ops.MATH[name](x, dtype="float32", fast=True), exact, rtol=2**-10)
    table.expect(ops.MATH["divide"](3.0, x, dtype="float32", fast=True), 3 / table.values[x], rtol=2**-20)
    for dtype in INTEGERS:
        x, width = table.column(samples(dtype, 1)), dtypes.bits(dtype)
        results = {
            "abs": abs, "neg": int.__neg__, "floor": int, "popcount": lambda n, w=width: (n % 2**w).bit_count(),
            "clz": lambda n, w=width: w - (n % 2**w).bit_length(), "pow": lambda n: n**3,
        }  # fmt: skip
        for name, function in results.items():
            exact = np.array([dtypes.wrap(function(int(n)), dtype) for n in table.values[x]], dtypes.to_numpy(dtype))
            table.expect(ops.MATH[name](x, *[ir.const(3, dtype)] * (name == "pow"), dtype=dtype), exact)
    a, b = (table.column(samples("int32", seed)) for seed in (1, 2))
    products = table.values[a].view(np.int8).astype(np.int32) * table.values[b].view(np.int8)
    table.expect(ops.MATH["dp4a"](a, b, 5, dtype="int32"), products.reshape(-1, 4).sum(1, np.int32) + 5)
    return table


def control_flow():
    """Jumps, an early return, an extent that the loop changes, and a guard that must not be evaluated."""
    table = Table()
    total, limit = (ir.buffer(name, [1], "int32", "var") for name in ("total", "limit"))
    i, j, kept = ir.var("i"), ir.var("j"), ir.var("kept")

    def gain(value):
        return ir.store(total, [0], ir.add(at(total, 0), value))

    def model(n):
        result = sum(10 * i + sum(range(min(4, i))) for i in range(min(n % 11, 8)) if i % 3 != 1) + n % 5
        return result + (-result % 7)

    divisible = ir.eq(ir.floormod(at(total, 0), 7), 0)
    inner = ir.loop(j, 4, [ir.if_then(ir.eq(j, i), ir.Break()), gain(j)], ir.ForKind.UNROLLED)
    jumps = [
        ir.if_then(ir.eq(i, ir.floormod(INDEX, 11)), ir.Break()),
        ir.if_then(ir.eq(ir.floormod(i, 3), 1), ir.Continue()),
    ]
    table.body += [
        ir.allocate(total), ir.allocate(limit), ir.store(total, [0], 0), ir.store(limit, [0], ir.floormod(INDEX, 5)),
        ir.loop(i, 8, [jumps, inner, gain(ir.mul(i, 10))]),
        ir.bind(kept, at(limit, 0)), ir.loop(i, at(limit, 0), [ir.store(limit, [0], 0), gain(1)]),
        ir.while_loop(ir.lt(at(total, 0), 9999), [ir.if_then(divisible, ir.Break()), gain(1)]),
    ]  # fmt: skip
    table.expect(at(total, 0), np.array([model(n) for n in LANES], np.int32))
    table.expect(kept, (LANES % 5).astype(np.int32))
    far = at(table.buffer(np.ones(8, np.int32)), ir.mul(ir.cast(INDEX, "int64"), 1 << 30))
    table.expect(ir.all_of([ir.eq(INDEX, 0), ir.eq(far, 1)]), LANES == 0)
    table.expect(ops.if_then_else(ir.eq(INDEX, 0), far, 7), np.where(LANES == 0, 1, 7).astype(np.int32))
    return table


def early_return():
    table = Table()
    output, start = table.row("stores around thread_return", np.where(LANES % 3 == 0, 1, 2).astype(np.int32))
    stop = ir.if_then(ir.eq(ir.floormod(INDEX, 3), 0), [ir.store(output, [INDEX], 1), ops.THREAD_RETURN.stmt()])
    table.body += [stop, ir.store(output, [ir.add(start, INDEX)], 2)]
    return table


def atomics():
    """Threads in fours update one element, and then the last of each four reads it."""
    table, random = Table(), np.random.default_rng(0)
    orders = iter([None, "acq_rel", "release", "seq_cst", "acquire"] * 20)
    place, checks = ir.floordiv(INDEX, 4), []
    for dtype in (
        "int4",
        "uint8",
        "int16",
        "int32",
        "uint64",
        "float8_e4m3fn",
        "float16",
        "bfloat16",
        "float32",
        "float64",
    ):
        numbers = random.integers(0 if dtypes.is_unsigned(dtype) else -1, 2 if dtype == "int4" else 4, COUNT)
        x = table.column(dtypes.convert(numbers, dtype))
        folds = {"sum": np.add, "max": np.maximum} | ({"bitxor": np.bitwise_xor} if dtypes.is_integer(dtype) else {})
        for combiner, fold in folds.items():
            target = run(table.buffer(dtypes.convert(np.ones(COUNT // 4), dtype)), place)
            table.body.append(ir.evaluate(ops.ATOMIC(target, x, dtype=dtype, combiner=combiner, order=next(orders))))
            result = fold(1, fold.reduce(numbers.reshape(-1, 4), 1)).repeat(4)
            checks.append((ops.ATOMIC_LOAD(target, dtype=dtype, order="acquire"), dtypes.convert(result, dtype)))
        own = run(table.buffer(table.values[x]), INDEX)
        table.expect(ops.ATOMIC(own, ir.const(1, dtype), dtype=dtype, combiner="exchange"), table.values[x])
        table.body.append(ops.ATOMIC_STORE.stmt(own, ir.const(2, dtype), order="release"))
        table.expect(ops.ATOMIC(own, x, dtype=dtype, combiner="min"), dtypes.convert(2, dtype))
    table.body.append(ops.SYNC_THREADS.stmt())
    for value, expected in checks:
        table.expect(value, expected, where=LANES % 4 == 3)
    return table


def cooperation(warp_size, whole_grid=True):
    """What takes several threads at once: shuffles, votes, barriers and atomics in shared memory."""
    table, lane = Table(), LANES % warp_size
    first = LANES - lane
    for dtype in ("int4", "int8", "bfloat16", "float32", "int64", "float64"):
        x = table.column(samples(dtype, 1))
        for mode, operand, width, source in (
            ("idx", 11, 8, LANES // 8 * 8 + 3),
            ("xor", 5, warp_size, LANES ^ 5),
            ("up", 3, 16, np.where(LANES % 16 >= 3, LANES - 3, LANES)),
            ("down", 3, warp_size, np.where(lane + 3 < warp_size, LANES + 3, LANES)),
        ):
            table.expect(ops.SHUFFLE(x, operand, width, -1, dtype=dtype, mode=mode), table.values[x][source])
    keys = np.random.default_rng(0).integers(0, 3, COUNT).astype(np.int16) * (LANES >= 256)
    key, peers = table.column(keys), keys[first[:, None] + np.arange(warp_size)]

    def mask(flags):
        return (flags.astype(np.uint64) << np.arange(warp_size, dtype=np.uint64)).sum(1, np.uint64)

    zero = ir.eq(key, ir.const(0, "int16"))
    table.expect(ops.VOTE(zero, -1, dtype="uint64", mode="ballot"), mask(peers == 0))
    table.expect(ops.VOTE(zero, -1, dtype="bool", mode="all"), (peers == 0).all(1))
    table.expect(ops.VOTE(ir.negate(zero), -1, dtype="bool", mode="any"), (peers != 0).any(1))
    table.expect(ops.MATCH(key, -1, dtype="uint64", mode="any"), mask(peers == keys[:, None]))
    table.expect(ops.MATCH(key, -1, dtype="uint64", mode="all"), mask(peers >= 0) * (peers == keys[:, None]).all(1))
    zeros = (keys == 0).reshape(-1, THREADS).sum(1, np.int32).repeat(THREADS)
    table.expect(ops.SYNC_COUNT(zero, dtype="int32", mode="count"), zeros)
    table.expect(ops.SYNC_COUNT(zero, dtype="bool", mode="and"), zeros == THREADS)
    for dtype, count in (("float16", 8), ("bfloat16", 2), ("float32", 4)):
        ones, sums = ir.buffer("ones", [count], dtype, "local"), ir.buffer("sums", [THREADS], dtype, "shared")
        totals = table.buffer(dtypes.convert(np.zeros(COUNT), dtype))
        table.body += [ir.allocate(ones), ir.allocate(sums, offset=table.shared_bytes), ir.store(sums, [TX], 0)]
        table.body += [*(ir.store(ones, [number], number) for number in range(count)), ops.SYNC_THREADS.stmt()]
        table.shared_bytes += 512
        for target, index in ((sums, TX), (totals, INDEX)):
            start = ir.mul(ir.floordiv(index, count), count)
            table.body += [ops.ATOMIC_VECTOR.stmt(run(target, start, count), ir.whole(ones)), ops.SYNC_THREADS.stmt()]
            table.expect(at(target, index), dtypes.convert(LANES % count * count, dtype))
    if not whole_grid:
        return table
    passed = table.buffer(np.zeros(COUNT, np.int32))
    for step in (1, 2):
        table.body += [ir.store(passed, [INDEX], ir.mul(INDEX, step)), ops.SYNC_GRID.stmt()]
        table.expect(at(passed, ir.sub(COUNT - 1, INDEX)), (LANES[::-1] * step).astype(np.int32))
        table.body.append(ops.SYNC_GRID.stmt())
    return table


#: The tables whose threads need nothing from a later thread, so that a host can run them one after another.
SERIAL = (integer_operators, float_operators, casts, functions, control_flow, early_return, atomics)
