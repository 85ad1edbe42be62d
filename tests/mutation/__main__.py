"""Measures the check by mutation: `python -m tests.mutation [BUGS [SEED]]`.

It runs the library's kernels as default cells, and then mutants of them until so many have changed the result.
"""

import contextlib
import io
import itertools
import sys
from collections import Counter

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tilelang_core.errors import SimulationError
from tilelang_core.kernels import CATALOGUE

from .judging import CHANGED, SAME, cell_error, effect, original, shuffled

RIGHT = "the kernel as it is"


def main(bugs=200, seed=0):
    shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}))
    shell.run_line_magic("load_ext", "workbench")
    ran, failed, kinds, mistakes = Counter(), Counter(), Counter(), 0
    planted = ((mutant, effect(mutant)) for mutant in shuffled(seed))
    for mutant, found in itertools.chain(((original(name), RIGHT) for name in CATALOGUE), planted):
        if found is None:
            continue
        with contextlib.redirect_stdout(io.StringIO()):
            error = cell_error(shell, mutant)
        ran[found] += 1
        failed[found] += error is not None
        kinds[mutant.kind] += found == CHANGED
        # A mutant that is right on the CPU may still race on a GPU, or read what it never wrote.
        # And the library's inputs may fit a narrower dtype where the cell's do not.
        is_hidden = isinstance(error, SimulationError) or mutant.kind == "wrong dtype"
        is_needless = error is not None and (found == RIGHT or (found == SAME and not is_hidden))
        is_mistake = is_needless or (found == CHANGED and error is None)
        mistakes += is_mistake
        print(f"{'MISTAKE ' * is_mistake}{mutant}: {found}; {type(error).__name__ if error else 'passes'}", flush=True)
        if ran[CHANGED] == bugs:
            break
    print(*(f"{failed[found]} of {count} fail: {found}" for found, count in ran.items()), dict(+kinds), sep="\n")
    return mistakes


sys.exit(main(*map(int, sys.argv[1:])) > 0)
