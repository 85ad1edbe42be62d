"""Python's own state cannot follow a device loop or branch, and a global never stands in for an outer variable."""

import collections
import itertools
import linecache
import textwrap

import numpy as np
import pytest
import torch
from kernel_text import cell, run, traced

from tilelang_core.errors import TileError

HELPERS = """
class Counter:
    def __init__(self):
        self.n = 0

    def take(self):
        self.n += 1
        return self.n

calls, table, cache = 0, [0], {}

def count():
    global calls
    calls += 1
    return calls

def count_in_table():
    table[0] += 1
    return table[0]

class Tally(Counter):
    __slots__ = ("__last",)
    total = 0

    def note(self):
        self.__last = getattr(self, "_Tally__last", 0) + 1
        return self.__last

    @classmethod
    def bump(cls):
        Tally.total += 1
        return Tally.total

class Heir(Tally):
    pass

def count_on_itself():
    count_on_itself.n += 1
    return count_on_itself.n

count_on_itself.n = 0

def count_in_default(*, held=[0]):
    held[0] += 1
    return held[0]

def counts():
    while True:
        yield count()

def cached(n):
    return cache.setdefault(n, n * 2)

@T.macro
def advance(state):
    state[0] += 1
"""
LOOP = "for i in range(8):\n    "
REFUSED = [
    f"x = I[0]\n{LOOP}x = x + 1  #!\n    Out[i] = x",
    f"x = 0\n{LOOP}Out[i] = x\n    x = 0\n    x = 1  #!",
    f"x = 0\n{LOOP}Out[i] = x\n    if I[i]:\n        x = 1  #!",
    "x = 0\nif I[0]:\n    for x in [1, 2]:  #!\n        pass\nOut[0] = x",
    "x = 0\ndef get():\n    return x\nif I[0]:\n    x = 1  #!\nOut[0] = get()",
    f"x = 0\n@T.macro\ndef put(i):\n    Out[i] = x\n{LOOP}put(i)\n    x = 1  #!",
    f"a, b = 0, 1\n{LOOP}a, b = b, a + b  #!",
    f"x = 0\n{LOOP}Out[i] = (x := x + 1)  #!",
    "x = 0\nwhile I[0] < 9:\n    I[0] += x\n    x += 1  #!",
    f"s = [0]\n{LOOP}Out[i] = s[0]\n    s[0] += 1  #!",
    f"s = [0, 0]\n{LOOP}Out[i] = s[1]\n    s[-1] = I[i]  #!",
    f"s = {{'a': [0]}}\n{LOOP}s['a'][0] = s['a'][0] + I[i]  #!",
    f"s = {{}}\n{LOOP}s['n'] = s.get('n', 0) + 1  #!",
    f"s = [0]\n{LOOP}t = s\n    t[0] += 1  #!",
    f"s = [0]\n{LOOP}s[0] = 1\nOut[0] = s[0]  #!",
    "s = [0]\nfor i in T.Parallel(8):\n    s[0] += I[i]  #!",
    f"s = [1, 2]\n{LOOP}Out[i] = s.pop()  #!",
    f"s = []\n{LOOP}s.append(1)  #!\n    Out[i] = len(s)",
    f"s = []\n{LOOP}s.append(1)\nOut[0] = len(s)  #!",
    "s = set()\nif I[0]:\n    s.add(1)\nOut[0] = 1 in s  #!",
    "s = {}\nif I[0]:\n    s.update(a=1)\nOut[0] = s.get('a', 0)  #!",
    "s = [0]\nif I[0]:\n    for i in range(2):\n        s[0] = 1  #!",
    f"s = Counter()\n{LOOP}Out[i] = s.take()  #!",
    "s = Counter()\nOut[0] = I[0] and s.take()  #!",
    f"s = Counter()\n{LOOP}s.n += 1  #!",
    f"{LOOP}Out[i] = count()  #!",
    f"{LOOP}Out[i] = count_in_table()  #!",
    f"global calls\n{LOOP}calls += 1  #!",
    f"n = 0\ndef more():\n    nonlocal n\n    n += 1\n{LOOP}more()  #!",
    f"s = iter([1, 2])\n{LOOP}Out[i] = next(s)  #!",
    f"s = (n for n in [1, 2, 3])\nnext(s)\n{LOOP}Out[i] = next(s)  #!",
    f"s = itertools.count()\n{LOOP}Out[i] = next(s)  #!",
    f"s = itertools.cycle([1, 2])\n{LOOP}Out[i] = next(s)  #!",
    f"s = map(abs, reversed([1, 2]))\n{LOOP}Out[i] = next(s)  #!",
    f"s = enumerate({{1: 2}}.values())\n{LOOP}Out[i] = next(s)[0]  #!",
    f"s = lambda: setattr(Counter, 'made', Counter.made + 1)\nsetattr(Counter, 'made', 0)\n{LOOP}s()  #!",
    f"s = type(np)('settings')\nsetattr(s, 'n', 0)\n{LOOP}setattr(s, 'n', s.n + 1)  #!",
    *(
        f"x = 0\n{LOOP}if {test}:\n        Out[i] = x\n    else:\n        x = I[i]  #!"
        for test in ("i > 2", "8 - i < 4", "i * -2 < -5", "i % 4 < 2", "I[i] < 2", "i < I[0]")
    ),
    f"x = 0\n{LOOP}Out[0] = x\n    if i < 2:\n        Out[i] = x\n    else:\n        x = I[i]  #!",
    f"s = np.zeros(1)\n{LOOP}s[0] += 1  #!",
    *(f"s = Heir()\n{LOOP}Out[i] = {step}  #!" for step in ("s.note()", "Heir.bump()")),
    *(f"{LOOP}Out[i] = {helper}()  #!" for helper in ("count_on_itself", "count_in_default")),
    f"s = counts()\nnext(s)\n{LOOP}Out[i] = next(s)  #!",
    f"s = itertools.cycle([1])\nnext(s), next(s)\n{LOOP}Out[i] = next(s)  #!",
    f"s = itertools.product([1, 2], [3, 4])\n{LOOP}Out[i] = next(s)[1]  #!",
    *(f"s = {made}\n{LOOP}s[0] += 1  #!" for made in ("bytearray(1)", "collections.UserDict({0: 0})")),
    f"s = torch.zeros(1)\n{LOOP}s.add_(1)  #!",
    f"s = collections.OrderedDict(a=1, b=2)\n{LOOP}s.move_to_end('a')  #!",
    "def f():\n    return 1\nif I[0]:\n    def f():  #!\n        return 2\nOut[0] = f()",
    "from math import floor as f\nif I[0]:\n    from math import ceil as f  #!\nOut[0] = f(1.5)",
]


@pytest.mark.parametrize("body", REFUSED, ids=range(len(REFUSED)))
def test_state_that_the_device_would_have_to_carry_is_refused(body):
    with pytest.raises(TileError, match="T.alloc_var") as caught:
        cell(HELPERS + kernel(body), collections=collections, itertools=itertools, np=np, torch=torch)
    assert "#!" in linecache.getline(caught.value.filename, caught.value.lineno)


def kernel(body):
    head = '@T.prim_func\ndef main(I: T.Tensor(8, "int32"), Out: T.Tensor(8)):\n    with T.Kernel(1):\n'
    return head + textwrap.indent(body, " " * 8)


def test_a_loop_may_give_a_buffers_name_to_a_scalar():
    body = """
        t = T.alloc_local((4,), "int32")
        T.fill(t, 3)
        for i in range(4):
            t = t[i] + i
            Out[i] = t
    """
    assert run(body)[:4] == [3, 4, 5, 6]


def test_a_name_may_be_used_again_once_the_iterations_that_read_it_are_over():
    body = """
        x = 9
        for i in range(4):
            end = i * 2 + 2
            if end <= 4:
                Out[i] = x
            else:
                x = i + 1
                Out[i] = x
    """
    assert run(body)[:4] == [9, 9, 3, 4]


def test_a_macro_cannot_carry_state_either():
    with pytest.raises(TileError, match="next iteration"):
        traced(f"s = [0]\n{LOOP}advance(s)", advance=cell(HELPERS)["advance"])


def test_caches_logs_and_unrolled_loops_may_keep_state():
    helpers, log = cell(HELPERS), []
    body = """
        counter = Counter()
        for i in range(2):
            log.append("traced")
            Out[i] = cached(3)
        for i in [2, 3]:
            Out[i] = counter.take()
        while counter.take() < 5:
            Out[counter.n + 1] = cached(counter.n)
    """
    assert run(body, log=log, cached=helpers["cached"], Counter=helpers["Counter"])[:6] == [6, 6, 1, 2, 6, 8]


FUTURE = "from __future__ import annotations\n"
INNER = "def main(Y: T.Tensor((rows,))):\n    with T.Kernel(1):\n        T.fill(Y, 1)\n"
IN_BODY = "def main(Y):\n    Y: T.Tensor((rows,))\n    with T.Kernel(1):\n        T.fill(Y, 1)\n"
QUOTED = INNER.replace("T.Tensor((rows,))", "'T.Tensor((rows,))'")


def inside(heading, text, result):
    return f"{heading}\n{textwrap.indent(text, '    ')}    return {result}\n"


@pytest.mark.parametrize(
    "text",
    [
        FUTURE + inside("def outer(rows):", INNER, "main") + "T.prim_func(outer(9))",
        inside("def outer(rows):", QUOTED, "main") + "T.prim_func(outer(9))",
        FUTURE + inside("def outer(rows):", IN_BODY, "main") + "tilelang.jit(outer(9)).get_tir()",
        FUTURE + inside("def outer(rows):", inside("def f():", INNER, "T.prim_func(main)"), "f") + "outer(9)()",
        FUTURE + inside("def f(rows):", inside("def g(rows):", INNER, "main"), "T.prim_func(g(9))") + "f(4)",
    ],
    ids=["decorated later", "quoted", "in the body", "around a factory", "a farther function"],
)
def test_a_lost_outer_variable_is_an_error_whatever_else_has_its_name(text):
    with pytest.raises(TileError, match="outer function that has already returned"):
        cell(text, rows=4)


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        (FUTURE + inside("def outer(rows):", INNER, "T.prim_func(main)") + "made = outer(9)", 9),
        (inside("def outer(rows):", QUOTED, "T.prim_func(main)") + "made = outer(9)", 9),
        (FUTURE + inside("def outer(other):", INNER, "main") + "made = T.prim_func(outer(9))", 4),
    ],
)
def test_an_annotation_finds_the_name_that_python_would(text, rows):
    assert int(cell(text, rows=4)["made"].params[0].ty.shape[0]) == rows


def test_a_library_may_set_itself_up_under_a_device_branch():
    library = cell(
        "state = None\ndef ready():\n    global state\n    state = state or {}\n"
        "class Log:\n    def note(self):\n        Entry().add()\nclass Entry:\n    def add(self):\n        ready()"
    )
    assert run("if I[0] < 9:\n    log.note()\n    Out[0] = 1", log=library["Log"]())[0] == 1
