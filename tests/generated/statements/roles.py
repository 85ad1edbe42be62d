"""Warp roles: a producer fills shared tiles, turn after turn, and each consumer does its own work on them."""

from dataclasses import dataclass, replace

from tilelang_core.runtime.compiling.targets import resolve

from .base import Statement, indented, lines_of, run_all, simpler_bodies
from .control import run_scoped
from .tiles import Copy


@dataclass(frozen=True)
class Turn(Statement):
    """What a consumer does each time that the tiles are ready. `Roles` writes and runs it."""

    index: str
    body: tuple = ()

    def simpler(self):
        return ([replace(self, body=body)] for body in simpler_bodies(self.body))


@dataclass(frozen=True)
class Consumer:
    first: int
    count: int
    body: tuple = ()  #: It has one `Turn` at most.

    def parts(self):
        """The statements before the turns, in each, and after them."""
        for position, statement in enumerate(self.body):
            if isinstance(statement, Turn):
                return self.body[:position], statement.body, self.body[position + 1 :]
        return self.body, (), ()


@dataclass(frozen=True)
class Roles(Statement):
    """Consumers share nothing that they write, so the model can run one after the other, each with its own producer."""

    index: str
    turns: int
    stages: int  #: How many turns the producer may be ahead.
    producer: tuple  #: Its first thread and their number.
    style: str  #: How threads are picked: "chain", "ranges" or "ws".
    by_tma: bool
    produce: tuple = ()
    body: tuple = ()  #: The consumers.
    has_mbarriers: bool = True

    def on(self, target):
        features = resolve(target).features
        has_mbarriers = "mbarrier" in features or target == "cpu"
        return replace(self, has_mbarriers=has_mbarriers, by_tma=self.by_tma and "tma" in features)

    def _among(self, bodies):
        """Each role's lines, under the condition that picks its threads."""
        roles, lines = sorted(bodies.items()), []
        for number, ((first, count), body) in enumerate(roles):
            if self.style == "chain":
                last = number == len(roles) - 1
                lines += ["else:" if last else f"{'elif' if number else 'if'} tx < {first + count}:", *indented(body)]
            elif body and self.style == "ws" and first % 128 == 0 and count == 128:
                lines += [f"with T.ws({first // 128}):", *indented(body)]
            elif body:
                lines += [f"if tx >= {first} and tx < {first + count}:", *indented(body)]
        return lines if any(bodies.values()) else []

    def _repeated(self, lines):
        return [f"for {self.index} in T.serial({self.turns}):", *indented(lines)] if self.index else lines

    def lines(self):
        parts = {(each.first, each.count): list(map(lines_of, each.parts())) for each in self.body}
        lines = self._with_mbarriers(parts) if self.has_mbarriers else self._with_block_barriers(parts)
        return [*lines, "T.sync_threads()"]

    def _with_mbarriers(self, parts):
        turn = self.index or "0"
        stage, parity = (f"[{turn} % 2]", f"{turn} // 2 % 2") if self.stages == 2 else ("", f"{turn} % 2")
        produce = [
            f"T.tma_copy({each.src}, {each.dst}, barrier=full{stage})" if self.by_tma and type(each) is Copy else line
            for each in self.produce
            for line in each.lines()
        ]
        wait = [f"T.barrier_wait(empty{stage}, ({parity}) ^ 1)"] if self.index else []
        bodies = {self.producer: self._repeated([*wait, *produce, f"T.barrier_arrive(full{stage})"])}
        for threads, (before, each, after) in parts.items():
            release = [f"T.barrier_arrive(empty{stage})"] if self.index else []
            bodies[threads] = [
                *before,
                *self._repeated([f"T.barrier_wait(full{stage}, {parity})", *each, *release]),
                *after,
            ]
        arrivals = {"full": self.producer[1], "empty": sum(count for _, count in parts)}
        barriers = [f"{name} = T.alloc_barrier({[count] * 2 if stage else count})" for name, count in arrivals.items()]
        return [*barriers[: 1 + bool(self.index)], "T.sync_threads()", *self._among(bodies)]

    def _with_block_barriers(self, parts):
        before, each, after = (
            self._among({self.producer: [], **{threads: part[n] for threads, part in parts.items()}}) for n in range(3)
        )
        produce = self._among({**dict.fromkeys(parts, []), self.producer: lines_of(self.produce)})
        return [*before, *self._repeated([*produce, "T.sync_threads()", *each, "T.sync_threads()"]), *after]

    def run(self, state):
        thread = state.scalars["tx"]
        for consumer in self.body:
            own = replace(state, active=(thread >= consumer.first) & (thread < consumer.first + consumer.count))
            before, each, after = consumer.parts()
            run_all(before, own)
            for turn in range(self.turns):
                run_scoped((*self.produce, *each), own, **{self.index: turn})
            run_all(after, own)

    def simpler(self):
        for n, consumer in enumerate(self.body):
            for body in simpler_bodies(consumer.body):
                yield [replace(self, body=(*self.body[:n], replace(consumer, body=body), *self.body[n + 1 :]))]
        yield from ([replace(self, produce=body)] for body in simpler_bodies(self.produce))
        if self.by_tma:
            yield [replace(self, by_tma=False)]
