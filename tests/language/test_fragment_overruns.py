"""A parallel loop that stores past a fragment enlarges it, unless something relies on where it ends."""

import pytest
from kernel_text import inputs, run, traced

from tilelang_core.errors import TileError

START = 'f, g = T.alloc_fragment(4, "float32"), T.alloc_fragment(1, "float32")\n'
OVERRUNS = [
    "for i in T.Parallel(8):\n    f[i] = A[i]\n",
    "for i in T.Parallel(4):\n    f[i + 2] = A[i]\n",
    "for i, j in T.Parallel(2, 4):\n    at = i * 4 + j\n    f[at] = A[at]\n",
    "for i in T.Parallel(8):\n    for k in range(2):\n        f[i] = A[k]\n",
]
WHOLE_USES = ["T.reduce_sum(f, g, dim=0)\n", "T.copy(f, Out[0])\n", "T.clear(f)\n", "T.cumsum(f[:])\n"]


@pytest.mark.parametrize("overrun", OVERRUNS)
@pytest.mark.parametrize("use", WHOLE_USES)
def test_work_on_all_of_an_overrun_fragment_is_refused(overrun, use):
    for body in (overrun + use, use + overrun):
        with pytest.raises(TileError, match=r"stores past the end of `f` of shape \(4,\).*works on all of it"):
            traced(START + body)


def test_a_viewed_fragment_cannot_grow():
    with pytest.raises(TileError, match="a view or a layout"):
        traced(START + "v = T.reshape(f, (2, 2))\n" + OVERRUNS[0])


def test_elements_past_the_end_keep_their_values():
    body = OVERRUNS[2] + "for i in T.Parallel(8):\n    Out[i] = f[7 - i]\n"
    assert run(START + body, threads=4) == inputs()[0].flip(0).tolist()


@pytest.mark.parametrize("guard", ["if i < 4:\n        f[i] = A[i]", "if i >= 4:\n        continue\n    f[i] = A[i]"])
def test_a_guarded_store_is_no_overrun(guard):
    body = f"for i in T.Parallel(8):\n    {guard}\nT.copy(f, Out[0])\n"
    assert run(START + body, threads=4) == [*inputs()[0][:4].tolist(), *[-77] * 4]
