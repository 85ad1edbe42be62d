"""One loop of `vectorize`, once all that its lanes share has moved out: which accesses become wide, and how."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ... import ir
from ...ir import ops
from ..analysis.vector_widths import Widths
from .lowering.context import unrolled
from .vector_dependences import Overlaps, VectorLanes, unchecked

_PAIRED = ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn")


@dataclass(frozen=True)
class _Run:
    """The neighbouring elements that one access touches as the loop goes by."""

    buffer: ir.Buffer
    leading: list[ir.Expr]
    first: ir.Index
    dtype: str  #: Of the last index.
    place: ir.Index  #: The position within the run, by iteration.
    length: int
    width: int  #: The most elements that are aligned to go at once.

    def part(self, offset: ir.Index, width: int) -> ir.Region:
        starts = [*self.leading, (self.first + offset).expr(self.dtype)]
        return ir.region(self.buffer, starts, [*[1] * len(self.leading), width])


@dataclass(frozen=True)
class _Reach:
    """When part of the loop's body is evaluated."""

    condition: ir.Expr  #: It is not unless this holds, which is the same in all lanes.
    certain: bool  #: Under that condition, every lane evaluates it.
    lanes: Sequence[int]  #: No others do.


class VectorLoop:
    """One vector loop, as wide loads, then its scalar body, then wide stores."""

    def __init__(self, lanes: VectorLanes, stmts: list[ir.Stmt], facts: ir.Facts, widths: Widths) -> None:
        self.lanes, self.stmts, self.facts, self.widths = lanes, stmts, facts, widths
        self.lane, self.count = lanes.lane, lanes.count
        self.storage, self.compilation = widths.storage, widths.compilation
        self.overlaps = Overlaps(lanes, stmts, facts, widths)
        self.before: list[ir.Body] = []
        self.after: list[ir.Body] = []
        self.changed: list[ir.Access] = []  #: The writes of the statements so far.
        self.filled: set[Any] = set()  #: The runs of which several loads take every element.
        self.loaded: dict[Any, _Run] = {}  #: The registers that hold each run.

    def lower(self) -> ir.Body:
        stmts = self.stmts
        if len(stmts) == 1 and (direct := self.direct(stmts[0])) is not None:
            return direct
        certain = ir.accesses([*filter(_is_plain, stmts)])
        self.filled = set(self.interleaved([(0, access) for access in certain if not access.writes]))
        writes = Counter(each.buffer for each in self.overlaps.accesses if each.writes and each.scope not in ir.PRIVATE)
        for buffer in (buffer for buffer, count in writes.items() if count > 1):
            stmts = self.sink_repeated(buffer, stmts)
        body, interleaved = [], self.sink_interleaved(stmts)
        for position, stmt in enumerate(stmts):
            with ir.at(stmt.span):
                stmt = self.with_loads_ahead(stmt, _Reach(ir.expr(True), True, range(self.count)))
                self.changed += [access for access in ir.accesses(stmt) if access.writes]
                if held := interleaved.get(position):
                    body.append(ir.store(held.buffer, [held.place.expr()], stmt.value))
                else:
                    body.append(self.sink(stmt, stmts[position + 1 :]))
        return [self.before, self.paired(ir.seq(body)), self.after]

    def walk(self, buffer: ir.Buffer, indices: Any) -> tuple[list[ir.Expr], ir.Index, ir.Index, str] | None:
        """If only the last index moves with the lane: the others, its moving part and the rest of it, and its dtype."""
        indices = [*map(unchecked, indices)]
        if not indices or buffer in self.overlaps.defined or ir.variables(indices) & self.overlaps.unknown:
            return None
        *leading, last = indices
        if not ir.is_pure(indices) or ir.dtype_of(last) not in ("int32", "int64"):
            return None
        leading = [self.facts.simplify(index) for index in leading]
        moving, first = self.lanes.index(last, self.facts).split([self.lane])
        is_along = moving.terms and self.lane not in ir.variables(leading)
        return (leading, moving, first, ir.dtype_of(last)) if is_along else None

    def run(self, buffer: ir.Buffer, indices: Any, gaps: bool = False) -> _Run | None:
        """The run that an access makes, if it is aligned enough for a wide one. With `gaps` it may skip elements."""
        if (walk := self.walk(buffer, indices)) is None:
            return None
        (leading, moving, first, dtype), facts, lane = walk, self.facts, self.facts.index(self.lane)
        # Several lanes may take each element, as when they unpack it.
        lengths = {self.count // times: lane // times for times in (1, 2, 4, 8) if self.count % times == 0}
        lengths |= {self.count * step: lane * step for step in (2, 4) if gaps}
        length = next((length for length, place in lengths.items() if (moving - place).value == 0), None)
        if length is None:
            return None
        skipped = first.const % max(1, length // self.count)
        width = math.gcd(length, self.widths.aligned(buffer, leading, first - skipped, facts))
        run = _Run(buffer, leading, first - skipped, dtype, moving + skipped, length, width)
        return run if width > max(1, length // self.count) else None

    def window(self, load: ir.Load, lanes: Sequence[int]) -> _Run | None:
        """An aligned run around what these lanes load in any order, as `X[i + 1]` and `X[i ^ 1]` do."""
        if (walk := self.walk(load.source, load.indices)) is None:
            return None
        leading, moving, first, dtype = walk
        if (table := self.lanes.table(moving.expr(dtype))) is None:
            return None
        offsets, base = {table[lane] + first.const for lane in lanes}, first - first.const
        width = math.gcd(self.count, self.widths.aligned(load.source, leading, base, self.facts))
        if len(offsets) < 2:
            return None
        low, high = min(offsets) // width * width, (max(offsets) // width + 1) * width
        run = _Run(load.source, leading, base + low, dtype, moving + (first.const - low), high - low, width)
        return run if 2 * run.length <= len(offsets) * width else None

    def moves(self, target: _Run, source: _Run, op: ir.Op = ops.MOVE, *more: Any, width: int = 0) -> ir.Stmt:
        width = width or min(target.width, source.width)
        parts = target.length // width
        name, part = self.facts.counter("part", parts)
        wide = unrolled(name, parts, op.stmt(target.part(part * width, width), source.part(part * width, width), *more))
        is_aligned = ir.all_of(self.widths.condition(run.buffer) for run in (target, source))
        if ir.as_int(is_aligned):
            return wide
        name, step = self.facts.counter("e", target.length)
        place, value = target.part(step, 1), ir.load(source.buffer, ir.starts(source.part(step, 1)))
        single = ir.store(target.buffer, ir.starts(place), ir.if_then_else(more[0], value, 0) if more else value)
        if op is ops.ATOMIC_VECTOR:
            single = ir.evaluate(ops.ATOMIC(place, value, dtype=ir.dtype_of(value), combiner="sum"))
        return ir.if_then(is_aligned, wide, unrolled(name, target.length, single))

    def can_move(self, buffer: ir.Buffer, indices: Any, writes: bool, passed: list[ir.Access]) -> bool:
        """Whether an access can leave the loop, past these of its own lane and all those of the other lanes."""
        return not (self.overlaps.may_meet(buffer, indices, passed) or self.overlaps.crosses(buffer, indices, writes))

    def registers(self, like: _Run) -> _Run:
        held = self.compilation.scratch(f"{like.buffer.name}_run", [like.length], ir.dtype_of(like.buffer), "local")
        self.before.append(ir.allocate(held))
        return _Run(held, [], ir.Index.of(0), "int32", like.place, like.length, like.width)

    def direct(self, stmt: ir.Stmt) -> ir.Body:
        """A plain copy needs no registers of its own."""
        valid, stmt = self.unmasked(stmt)
        if type(stmt) is not ir.Store or type(stmt.value) is not ir.Load:
            return None
        if self.storage.of(stmt.value.source).same_as(self.storage.of(stmt.buffer)):
            return None
        if ir.scope_of(stmt.buffer) == "global" and self.overlaps.crosses(stmt.buffer, stmt.indices, True):
            return None
        target, source = self.run(stmt.buffer, stmt.indices), self.run(stmt.value.source, stmt.value.indices)
        runs = (target, source) if target and source and target.length == source.length == self.count else None
        if (started := self.started(stmt, valid, runs)) is not None:
            return started
        if runs is None or ir.as_int(valid) != 1:
            return None
        target, source = runs
        scopes = ir.scope_of(source.buffer), ir.scope_of(target.buffer)
        if "local" not in scopes:
            held = self.registers(source)
            return [self.before, self.moves(held, source), self.moves(target, held)]
        return self.moves(target, source) if scopes.count("local") == 1 else None

    def started(self, copy: ir.Stmt, valid: ir.Expr, runs: tuple[_Run, _Run] | None) -> ir.Body:
        """A copy as asynchronous ones: of its runs, or else of each element. None if they would be too short."""
        copier, load = self.lanes.copier, copy.value
        is_fill = (ir.scope_of(load.source), ir.scope_of(copy.buffer)) == ("global", "shared")
        if not (copier and is_fill) or load.source.name in self.compilation.safe_values:
            return None
        row = self.facts.exact(ir.shape_of(load.source)[-1]).multiple if runs else 1
        width = math.gcd(row, *(run.width for run in runs or ()))
        if width * ir.dtypes.bits(ir.dtype_of(load.source)) < copier.least_bits:
            return None
        if runs:
            return self.moves(*runs, copier.op, valid, width=width)
        if self.overlaps.crosses(copy.buffer, copy.indices, True) or not ir.is_pure([*copy.indices, *load.indices]):
            return None
        elements = ir.region(copy.buffer, list(copy.indices)), ir.region(load.source, list(load.indices))
        return unrolled(self.lane, self.count, copier.op.stmt(*elements, valid))

    def unmasked(self, stmt: ir.Stmt) -> tuple[ir.Expr, ir.Stmt]:
        """A store of a run or else of zeros, as its condition and a plain store: an asynchronous copy can do both."""
        if not self.lanes.copier or type(stmt) is not ir.Store or ir.op_of(stmt.value) is not ops.IF_THEN_ELSE:
            return ir.expr(True), stmt
        test, a, b = ir.args(stmt.value)
        test, zero = self.lanes.shared(test, self.facts), ir.const(0, ir.dtype_of(a))
        test, a, b = (ir.negate(test), b, a) if ir.same(a, zero) else (test, a, b)
        is_shared = ir.is_pure(test) and not ir.variables(test) & {self.lane, *self.overlaps.unknown}
        # The indices are then computed even where the test fails, and shared memory has no bounds checks.
        if not (is_shared and ir.same(b, zero)) or any(each.scope == "shared" for each in ir.accesses(a)):
            return ir.expr(True), stmt
        inner, plain = self.unmasked(ir.store(stmt.buffer, stmt.indices, a))
        return ir.all_of([test, inner]), plain

    def with_loads_ahead(self, stmt: ir.Stmt, reach: _Reach) -> ir.Stmt:
        if type(stmt) in (ir.For, ir.While, ir.AttrStmt):
            return stmt
        arms = self.arms(stmt.condition, reach) if type(stmt) is ir.IfThenElse else [reach]
        stmt, inner = ir.map_exprs(stmt, lambda node: self.hoist(node, reach)), itertools.cycle(arms)
        return ir.map_blocks(stmt, lambda child: self.with_loads_ahead(child, next(inner)))

    def arms(self, test: ir.Expr, reach: _Reach) -> list[_Reach]:
        """The reach of what runs if a test holds that may differ between the lanes, and if it does not."""
        table = self.lanes.table(self.lanes.shared(test, self.facts))
        chosen = ([lane for lane in reach.lanes if table is None or table[lane] == holds] for holds in (True, False))
        return [_Reach(reach.condition, False, lanes) for lanes in chosen]

    def hoist(self, node: Any, reach: _Reach) -> Any:
        """An expression whose runs come from registers."""
        if ir.op_of(node) is ops.IF_THEN_ELSE:
            test, a, b = node.args
            test = self.lanes.shared(test, self.facts)
            if ir.variables(test) & {self.lane, *self.overlaps.unknown} or not ir.is_pure(test) or not reach.certain:
                return ir.if_then_else(self.hoist(test, reach), *map(self.hoist, (a, b), self.arms(test, reach)))
            arms = (_Reach(ir.all_of([reach.condition, each]), True, reach.lanes) for each in (test, ir.negate(test)))
            return ir.if_then_else(test, *map(self.hoist, (a, b), arms))
        if type(node) in (ir.And, ir.Or):
            second = dataclasses.replace(reach, certain=False)
            return ir.binary(type(node), self.hoist(node.a, reach), self.hoist(node.b, second))
        if type(node) is ir.Load and (value := self.loaded_ahead(node, reach)) is not None:
            return value
        return ir.map_operands(node, lambda operand: self.hoist(operand, reach))

    def loaded_ahead(self, load: ir.Load, reach: _Reach) -> ir.Expr | None:
        """The register that a wide load before the loop puts this element in, if there can be one."""
        is_constant = self.widths.is_constant(load.source)
        may_guess = is_constant and ir.is_arithmetic(load.indices)
        if ir.scope_of(load.source) in ir.PRIVATE or not (reach.certain or may_guess):
            return None
        run = self.run(load.source, load.indices, gaps=True) or (
            self.window(load, reach.lanes) if is_constant else None
        )
        if run is None or not self.can_move(load.source, load.indices, False, self.changed):
            return None
        key = self.key(run)
        if run.length > self.count and not is_constant and key not in self.filled:
            return None
        if (held := self.loaded.get(key)) is None:
            held = self.registers(run)
            self.before.append(ir.if_then(reach.condition, self.moves(held, run)))
            if ir.as_int(reach.condition) == 1:
                self.loaded[key] = held
        return ir.load(held.buffer, [run.place.expr()])

    def interleaved(self, accesses: list[tuple[int, ir.Access]]) -> dict[Any, list[tuple[int, _Run]]]:
        """Numbered accesses in the groups that fill a run between them, like `Y[2 * j]` and `Y[2 * j + 1]`."""
        groups = defaultdict(list)
        for number, access in accesses:
            if access.scope not in ir.PRIVATE and access.op is None:
                run = self.run(access.buffer, access.starts, gaps=True)
                if run is not None and run.length > self.count:
                    groups[self.key(run)].append((number, run))
        return {
            key: group
            for key, group in groups.items()
            if len({run.place.const for _, run in group}) == group[0][1].length // self.count
        }

    def sink_interleaved(self, stmts: list[ir.Stmt]) -> dict[int, _Run]:
        """The registers that stand in for such stores, by their positions."""
        stores = [
            (at, access) for at, stmt in enumerate(stmts) if type(stmt) is ir.Store for access in ir.accesses(stmt)
        ]
        found: dict[int, _Run] = {}
        for group in self.interleaved([(at, access) for at, access in stores if access.writes]).values():
            first, run = group[0]
            earlier, later = (
                [access for access in ir.accesses(part) if self.overlaps.may_share(run.buffer, access.buffer)]
                for part in (stmts[:first], stmts[first + 1 :])
            )
            crosses = any(self.overlaps.crosses(run.buffer, stmts[at].indices, True) for at, _ in group)
            if len(later) == len(group) - 1 and not crosses and not any(access.writes for access in earlier):
                held = self.registers(run)
                self.after.append(self.moves(run, held))
                found |= {at: dataclasses.replace(held, place=each.place) for at, each in group}
        return found

    def sink_repeated(self, buffer: ir.Buffer, stmts: list[ir.Stmt]) -> list[ir.Stmt]:
        """The statements with registers for a run that several of them store, as the two arms of a branch do."""
        first, *others = (each for each in self.overlaps.accesses if self.overlaps.may_share(buffer, each.buffer))
        stores = [store for store in ir.find(stmts, ir.Store) if store.buffer.same_as(buffer)]
        own = [each for each in ir.accesses(stores) if each.buffer.same_as(buffer) and each.op is None]
        # Outside its tensor an element does not keep what is stored, so nothing but these stores may read it.
        if len(own) <= len(others) or not all(ir.same(each.starts, first.starts) for each in others):
            return stmts
        run, (is_stored, is_read) = self.run(buffer, first.starts), _first_use(stmts, buffer)
        if run is None or run.length != self.count or not is_stored:
            return stmts
        if is_read and not _is_plain(next(stmt for stmt in stmts if buffer in ir.variables(stmt))):
            return stmts
        held, place = self.registers(run), [run.place.expr()]
        self.before.append(self.moves(held, run) if is_read else None)
        self.after.append(self.moves(run, held))

        def load(node: ir.Load) -> ir.Expr:
            return ir.load(held.buffer, place) if node.source.same_as(buffer) else node

        def store(stmt: ir.Stmt) -> ir.Body:
            is_own = type(stmt) is ir.Store and stmt.buffer.same_as(buffer)
            return ir.store(held.buffer, place, ir.replace(stmt.value, ir.Load, load)) if is_own else None

        return ir.statements(ir.rewrite(stmts, store))

    def key(self, run: _Run) -> Any:
        """Equal for runs of the same elements."""
        return run.buffer, run.first.key, run.length, *(self.facts.index(index).key for index in run.leading)

    def sink(self, stmt: ir.Stmt, later: list[ir.Stmt]) -> ir.Stmt:
        """A store or atomic sum of a run, as a store to registers and a wide access after the loop."""
        if ir.op_of(stmt) is ops.ATOMIC and self.widths.is_wide_sum(stmt.value):
            element, value = ir.args(stmt)
            op, buffer, indices = ops.ATOMIC_VECTOR, element.source, ir.starts(element)
        elif type(stmt) is ir.Store and ir.scope_of(stmt.buffer) not in ir.PRIVATE:
            op, buffer, indices, value = ops.MOVE, stmt.buffer, stmt.indices, stmt.value
        else:
            return stmt
        run = self.run(buffer, indices)
        if run is None or run.length != self.count or not self.can_move(buffer, indices, True, ir.accesses(later)):
            return stmt
        held = self.registers(run)
        self.after.append(self.moves(run, held, op))
        return ir.store(held.buffer, [run.place.expr()], value)

    def paired(self, body: ir.Stmt) -> ir.Stmt:
        """The scalar loop; two lanes at a time if all it does is narrow float32 values into registers."""
        run = self.run(body.buffer, body.indices) if _narrows_into_registers(body) else None
        if run is None or run.length != self.count:
            return unrolled(self.lane, self.count, body)
        name, pair = self.facts.counter("pair", self.count // 2)
        lanes = [(pair * 2 + half).expr(ir.dtype_of(self.lane)) for half in (0, 1)]
        halves = [ir.substitute(body.value.value, {self.lane: lane}) for lane in lanes]
        return unrolled(name, self.count // 2, ops.CONVERT_PAIR.stmt(run.part(pair * 2, 2), *halves))


def _is_plain(stmt: ir.Stmt) -> bool:
    """Whether a statement makes all of its accesses whenever it is reached."""
    return not (ir.blocks_of(stmt) or ir.find(stmt, (ir.And, ir.Or)) or ir.calls(stmt, ops.IF_THEN_ELSE))


def _first_use(body: ir.Body, buffer: ir.Buffer) -> tuple[bool, bool]:
    """Whether every path stores into a buffer, and whether any may read it before that."""
    is_read = False
    for stmt in ir.statements(body):
        if type(stmt) is ir.IfThenElse:
            stored, read = zip(*(_first_use(arm, buffer) for arm in (stmt.then_case, stmt.else_case)), strict=True)
            is_stored, is_read = all(stored), is_read or any(read)
        else:
            is_stored = type(stmt) is ir.Store and stmt.buffer.same_as(buffer)
            is_read = is_read or any(each.reads and each.buffer.same_as(buffer) for each in ir.accesses(stmt))
        if is_stored:
            return True, is_read
    return False, is_read


def _narrows_into_registers(stmt: ir.Stmt) -> bool:
    if type(stmt) is not ir.Store or ir.scope_of(stmt.buffer) != "local" or type(stmt.value) is not ir.Cast:
        return False
    cast = stmt.value
    narrows = ir.dtype_of(cast) in _PAIRED and ir.dtype_of(cast.value) == "float32"
    return narrows and ir.is_pure(cast) and stmt.buffer not in ir.variables(cast)
