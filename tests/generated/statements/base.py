"""What all statements have. Each gives its source `lines`, and can `run` on the model's state."""

#: Ends each line at which the compiler may refuse the kernel. It must refuse it at one of them.
REFUSED = "  # refused"


def indented(lines):
    return [f"    {line}" for line in lines or ["pass"]]


def lines_of(body):
    return [line for statement in body for line in statement.lines()]


def run_all(body, state):
    for statement in body:
        statement.run(state)


class Statement:
    def simpler(self):
        """Lists of statements that the shrinker may try in this one's place."""
        return []


def simpler_bodies(body):
    for n in reversed(range(len(body))):
        yield (*body[:n], *body[n + 1 :])
    for n, statement in enumerate(body):
        for replacement in statement.simpler():
            yield (*body[:n], *replacement, *body[n + 1 :])
