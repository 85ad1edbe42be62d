"""What all statements have. Each gives its source `lines`, and can `run` on the model's state."""

from dataclasses import dataclass

#: Ends a line that has no right meaning. The compiler must refuse the kernel at such a line.
REFUSED = "  # refused"


def indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


def lines_of(body):
    return [line for statement in body for line in statement.lines()]


def run_all(body, state):
    for statement in body:
        if state.active.any():
            statement.run(state)


class Statement:
    def simpler(self):
        """Lists of statements that the shrinker may try in this one's place."""
        return []


@dataclass(frozen=True)
class Refused(Statement):
    """A statement whose first line is an error where it stands."""

    statement: Statement

    def lines(self):
        first, *rest = self.statement.lines()
        return [first + REFUSED, *rest]

    def run(self, state):
        """It never runs."""


def simpler_bodies(body):
    for n in reversed(range(len(body))):
        yield (*body[:n], *body[n + 1 :])
    for n, statement in enumerate(body):
        for replacement in statement.simpler():
            yield (*body[:n], *replacement, *body[n + 1 :])
