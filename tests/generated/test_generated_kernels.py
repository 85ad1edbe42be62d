"""A quick batch of random kernels. `python -m tests.generated --help` tells how to run more, or to shrink one."""

import pytest

from tests.generated import checking
from tests.generated.moves import generate
from tests.places import Place


@pytest.mark.parametrize("seed", range(1, 9))
def test_agrees_with_the_model(where, seed):
    checking.check(generate(seed), where)


def test_a_seed_always_gives_the_same_kernel():
    assert generate(5).source() == generate(5).source() != generate(6).source()


class _NeverRuns(Place):
    def call(self, kernel, *arguments):
        pass


def test_a_wrong_result_is_found_and_shrunk():
    broken, program = _NeverRuns("broken", "cpu"), generate(1)
    smallest = checking.shrink(program, broken)
    assert checking.failure(smallest, broken)[0].startswith("Mismatch")
    assert len(smallest.source()) < len(program.source())
