"""A quick batch of random kernels. `python -m tests.generated --help` tells how to run more, or to shrink one."""

import re

import pytest

from tests.generated import checking
from tests.generated.moves import generate
from tests.places import Place

#: For each pattern that is easy to miscompile, a seed that has it, and what shows that in its source. A change to the
#: generator that moves one fails here: find another with `--theme` and `--show`.
PATTERNS = {
    "outputs staged together": (45, r"(?s)T.gemm.*(T.copy\(f\d+, s\d+\)\s+){2}"),
    "a value kept in one role": (71, r"(?s)alloc_barrier.*f\d+\[0\] = "),
    "a fragment that two roles use": (871, r"(?s)alloc_barrier.*(f\d+)\[0\] = .*if tx.*T.fill\(\1, "),
    "a row from a carried variable": (9, r"T.copy\(In\d+\[(t\d+), .*\s+\1 = tx"),
    "rows in a while loop": (25, r"(?s)while .*T.copy"),
    "a row from a shuffle": (76, r"(?s)T.shfl_xor.*T.fill"),
    "a row from an atomic": (44, r"(?s)return_prev.*T.copy"),
    "a copy that some threads reach": (10, r"(?s)if tx < count.*T.copy\(f"),
    "a loop that some threads reach": (17, r"(?s)if tx < bx.*T.Parallel"),
    "work after some threads return": (53, r"(?s)return\n.*T.atomic_add"),
    "a fragment indexed by data": (22, r"f\d+\[\w+\[i\]\] (\+=|= T.m)"),
    "a variable summed in a loop": (233, r"t\d+ \+= .*\s+.* # refused"),
    "an atomic on a whole buffer": (38, r"T.atomic_add\(Out\d+, count"),
    "a halo in a grid of one block": (24, r"(?s)T.Kernel\(1, threads.*bx \* \d+ - 1"),
    "a load from a run-time slice": (77, r"T.copy\(In\d+\[Idx\d+\[bx\]:"),
    "a store to a run-time slice": (111, r"Out\d+\[.*:(Idx\d+\[bx \+ 1\]|.*count % \d+)"),
    "a 64-bit index in a pipeline": (110, r'(?s)Idx\d+: [^\n]*"int64".*Pipelined.*T.gemm'),
    "a store past a fragment": (468, r"T.copy\(f\d+, .* # refused"),
    "a tile loaded page by page": (447, r"(?s)Pipelined.*for p\d+ in.*T.copy"),
    "a long loop with no stages": (1043, r"(?s)T.serial\((8|9|10)\).*s\d+"),
    "a window under a mask": (1087, r"T.if_then_else\(.* and .*//"),
    "a warp that stores a shared tile": (1035, r"(?s)alloc_barrier.*T.copy\(s\d+.*, Out"),
    "a tile loaded before the loop that loads it": (1983, r"(?s)T.copy\(In\d+[^\n]*, s1\).*Pipelined.*T.fill\(s1"),
    "an element that one thread takes from its group": (1381, r"(?s)if tx.*T.Parallel.*if tx == "),
    "conversions with little room": (49, r"(f\d+)\[i, j\].* - .*\1\["),
}


@pytest.mark.parametrize("seed", range(30))
def test_agrees_with_the_model(where, seed):
    checking.check(generate(seed), where)


@pytest.mark.parametrize("name", PATTERNS)
def test_pattern(where, name):
    seed, pattern = PATTERNS[name]
    program = generate(seed)
    assert re.search(pattern, program.source())
    checking.check(program, where)


def test_a_seed_always_gives_the_same_kernel():
    assert generate(5).source() == generate(5).source() != generate(6).source()


class _NeverRuns(Place):
    def call(self, kernel, *arguments):
        assert self.device == "cpu", "a kernel that is wrong in the simulator reached the GPU"


def test_a_wrong_result_is_found_and_shrunk():
    broken, program = _NeverRuns("broken", "cpu"), generate(1)
    smallest = checking.shrink(program, broken)
    assert checking.failure(smallest, broken)[0].startswith("Mismatch")
    assert len(smallest.source()) < len(program.source())


def test_a_kernel_that_is_wrong_in_the_simulator_never_reaches_the_gpu():
    with pytest.raises(checking.Mismatch):
        checking.check(generate(1), _NeverRuns("broken", "sm_80"))
