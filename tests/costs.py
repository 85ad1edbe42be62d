"""What some code costs, counted so that neither the machine's speed nor its load changes the figure."""

import cProfile


class Calls(cProfile.Profile):
    """Counts the calls of Python functions that are made inside a `with` statement."""

    def __init__(self):
        super().__init__(subcalls=False, builtins=False)

    @property
    def count(self):
        return sum(entry.callcount for entry in self.getstats())
