"""A load or an effect happens where Python evaluates it, whatever keeps the result; `and` and `or` give operands."""

import collections
import dataclasses
import textwrap
import types

import pytest
import torch
from kernel_text import cell, inputs, run, traced

import tilelang_core as tilelang
import tilelang_core.language as T
from tilelang_core.errors import TileError


@dataclasses.dataclass
class Box:
    item: object


def pair(buffer):
    return {"sum": buffer[0] + buffer[1]}


def put(buffer, first, second):
    buffer[0] = second
    buffer[1] = first


def bump(buffer):
    buffer[0] += 10
    return buffer[0]


def extend(items, buffer):
    items.append(buffer[1])


NAMES = {"Box": Box, "pair": pair, "put": put, "deque": collections.deque, "Namespace": types.SimpleNamespace}
MACROS = {"bump": bump, "extend": extend}

AS_IN_PYTHON = {
    "containers": """
        d, s, o, q, items = {"a": I[0]}, {I[1]}, Box(I[2] * 2), deque([I[3]]), []
        items.append(I[4])
        items += [I[5]]
        table = {k: I[k] for k in [6, 7]}
        for i in range(8):
            I[i] = 50
        Out[0], Out[1], Out[2], Out[3] = d["a"], s.pop(), o.item, q.pop()
        Out[4], Out[5], Out[6], Out[7] = items[0], items[1], table[6], table[7]
        """,
    "iterables": """
        for i, v in enumerate([I[1], I[0]]):
            I[i] = v
        late = (I[k] for k in [2, 3])
        I[2] = 30
        for k, v in zip([3, 2], list(late)):
            I[k] = v
        for i in range(4):
            Out[i] = I[i]
        """,
    "helpers": """
        kept = pair(I)
        put(I, I[0], I[1])
        Out[0], Out[1] = I[0], I[1]
        f = lambda x=I[2]: x
        def g(x=I[3], *, y=I[4]):
            return x * 10 + y + I[3]
        I[0] = I[2] = I[3] = I[4] = 9
        Out[2], Out[3], Out[4] = kept["sum"], f(), g()
        """,
    "walrus": """
        x = 3
        Out[0] = (x := I[0]) + 1
        I[0] = 20
        Out[1] = x
        if I[1] >= 0 and (y := I[2]) >= 0:
            Out[2] = 1
        Out[3] = True and (x := I[3])
        Out[4] = x
        """,
    "a write later in the loop": """
        d = {"first": I[0], "at": I[I[1]]}
        for i in range(3):
            Out[i] = d["first"]
            Out[i + 4] = d["at"]
            I[0] += 1
            I[1] = (I[1] + 1) % 8
        """,
    "a write in a branch": 'd = {"a": I[0]}\nif I[1] >= 0:\n    I[0] = 40\n    Out[0] = d["a"]\nOut[1] = d["a"]',
    "loads before a macro": """
        Out[0] = I[0] + bump(I)
        Out[1] = bump(I) - I[0] + bump(I)
        I[0] += bump(I)
        Out[2] = I[0]
        Out[3] = (I[0] + bump(I)) if I[1] >= 0 else 0
        Out[4] = I[0] < bump(I) < 1000
        Out[5] = max(I[0], -bump(I))
        """,
    "an inner function in the other arm": """
        x = 1
        def get():
            return x
        if I[0] < 0:
            x = 2
            Out[0] = get()
        else:
            Out[1] = get()
        """,
    "lists are shared": "a = []\na.append(I[0])\nb = a\nextend(b, I)\nI[0] = I[1] = 9\nOut[0], Out[1] = a",
    "scratch entries": """
        scratch, sizes = [0, 0], {"n": 2}
        for i in range(4):
            scratch[0] = I[i] * sizes["n"]
            scratch[1] = scratch[0] + 1
            own = [1]
            own[0] += scratch[1]
            own.append(2)
            if I[i] >= 0:
                inner = {"a": 0}
                inner["a"] = own[0]
                Out[i] = inner["a"] + own[1]
        scratch[0] = 5
        Out[7] = scratch[0]
        """,
    "and or": "for i in range(8):\n    Out[i] = (I[i] % 3 or 7) * 10 + (I[i] % 2 and 5)",
    "and or on floats": "for i in range(8):\n    Out[i] = A[i] * (I[i] % 2) or I[i] % 3 and 0.5 or -2",
    "and or in chains": """
        for i in range(8):
            x = I[i] > 2 and I[i] % 4 and I[i] - 5 or I[i] == 0 or 9
            if x and (i or I[0]):
                Out[i] = x
        """,
    "and or skip": "for i in range(8):\n    Out[i] = (i % 2 and bump(I)) + (i % 3 or bump(I))",
    "and or fold": "Out[0] = I[0] > 1 and False and missing\nOut[1] = I[0] or 3 or missing\nOut[2] = I[0] > 9 or True",
}


@pytest.mark.parametrize("case", AS_IN_PYTHON)
def test_values_are_those_of_python(case):
    body = textwrap.dedent(AS_IN_PYTHON[case]).strip("\n")
    expected, scope = [-77.0] * 8, NAMES | MACROS
    exec("def plain(A, I, Out):\n" + textwrap.indent(body, "    "), scope)
    scope["plain"](*(tensor.tolist() for tensor in inputs()), expected)
    assert run(body, **NAMES, **{name: T.macro(function) for name, function in MACROS.items()}) == expected


def test_a_variable_is_read_where_it_is_named():
    body = """
        v, state = T.alloc_var("int32", 1), Namespace(n=T.alloc_var("int32", 2))
        both = [T.alloc_var("int32", 3), T.alloc_var("int32", 4)]
        kept = {"v": v, "n": state.n}
        third = both[0]
        fourth = []
        fourth.append(both[1])
        v = state.n = both[0] = both[1] = 0
        Out[0], Out[1], Out[2], Out[3] = kept["v"], kept["n"], third, fourth[0]
        Out[4] = v + bump(v)
        Out[5] = v
    """

    @T.macro
    def bump(counter: T.Ref):
        counter += 10
        return counter

    assert run(body, bump=bump, **NAMES)[:6] == [1, 2, 3, 4, 10, 10]


def test_a_slice_between_two_readings_of_a_variable_has_their_distance():
    body = """
        end = T.alloc_var("int32", 1)
        kept = {"start": end}
        end += 3
        T.fill(Out[kept["start"] : end + 1], 5)
    """
    assert run(body) == [-77, 5, 5, 5, 5, -77, -77, -77]


def test_vectors_are_kept_and_views_are_seen_through():
    body = """
        own = T.alloc_local(4, "int32")
        own[0:4] = I[0:4]
        pairs = T.view(own, (2,), "int32x2")
        kept = {"doubled": own[0:4] * 2, "pair": pairs[1], "one": own[0]}
        pairs[0] = pairs[1] = 0
        Out[0:4] = kept["doubled"]
        Out[4:6] = kept["pair"]
        Out[6], Out[7] = kept["one"], kept["pair"][1]
    """
    i = inputs()[1].tolist()
    assert run(body) == [2 * each for each in i[:4]] + [i[2], i[3], i[0], i[3]]


def test_an_effect_happens_once_and_in_order():
    body = """
        I[0] = 0
        tickets = {k: take(I) for k in "abc"}
        Out[0], Out[1] = tickets["c"], tickets["a"]
        Out[2] = square(take(I))
        Out[3] = I[0] * 100 + take(I) * 10 + I[0]
        Out[4] = take(I) > 0 and False
        Out[5] = T.if_then_else(False, take(I), 1) + T.if_then_else(I[0] < 0, take(I), I[0])
        Out[6] = (I[0] < 0 and square(take(I))) + (take(I) or 1)
        Out[7] = I[0]
    """
    names = {"take": lambda buffer: T.atomic_add(buffer[0], 1, return_prev=True), "square": lambda x: x * x}
    assert run(body, **names) == [2, 0, 9, 445, 0, 7, 6, 7]


def test_a_kept_load_stays_guarded_and_precedes_other_threads_stores():
    body = """
        t = T.get_thread_binding()
        shared = T.alloc_shared(8, "int32")
        shared[t] = I[t]
        kept = {"next": shared[t + 1] if t < 7 else -1, "previous": T.if_then_else(t > 0, shared[t - 1], -1)}
        shared[t] = 0
        Out[t] = kept["next"] * 10 + kept["previous"]
    """
    out, i = torch.zeros(8), [-1, *inputs()[1].tolist(), -1]
    tilelang.compile(traced(body, threads=8), target="sm_80").simulate(*inputs(), out)
    assert out.tolist() == [i[t + 2] * 10 + i[t] for t in range(8)]


def test_nothing_is_bound_or_selected_without_need():
    body = """
        own = T.alloc_local(8, "float32")
        d = {"a": A[0]}
        own[0] = 1
        Out[2] = d["a"]
        if I[0] and (I[1] or I[2] > 0):
            Out[0] = T.if_then_else(I[3] and I[4], own[0], 0)
        if I[0] > 0 and False:
            Out[1] = I[5]
    """
    text = traced(body).script()
    assert "kept" not in text and text.count("if_then_else") == 1 and "I[5]" not in text


def test_a_tensor_behind_a_false_flag_may_be_none():
    out = torch.zeros(8)
    body = """
        for i in range(8):
            Out[i] = 1 if i == 3 or not flag else A[i]
            if i == 3 and flag:
                I[i] = 0
    """
    tilelang.compile(traced(body, flag=False), target="cpu")(None, None, out)
    assert out.tolist() == [1] * 8


def test_a_load_from_before_the_launch_is_refused_if_it_matters():
    text = """
        @T.prim_func
        def main(A: T.Tensor(2)):
            kept = {"a": A[0]}
            with T.Kernel(1):
                A[0] = 1
                A[1] = kept["a"]
    """
    with pytest.raises(TileError, match="read outside") as caught:
        cell(textwrap.dedent(text))
    assert caught.value.lineno == 4
