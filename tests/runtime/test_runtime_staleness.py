"""A jit function gives the kernel that tracing now would give, and traces only when it cannot be sure of that."""

import linecache
import logging
import sys
import types

import pytest
import torch

import tilelang_core as tilelang
from tilelang_core.runtime.jit import decorator

PRELUDE = """
import collections, contextlib, dataclasses, enum, functools, itertools, logging, math, operator, os, random, types
import typing, warnings
import numpy as np, torch
import tilelang_core as tilelang, tilelang_core.language as T
import settings
G, traces, arg = 2.0, [], None
class Config:
    shared = 2.0
    def __init__(self): self.scale, self.table = 2.0, {"a": [2.0]}
    def method(self): return self.scale
    def of_global(self): return G
    def load(self): return open(self.scale).read()
    @property
    def derived(self): return self.scale
    @classmethod
    def of_class(cls): return cls.shared
    @staticmethod
    def static(): return G
cfg = Config()
def same(x): return x
"""
LAZY = """
@tilelang.jit(target="cpu")
def make(arg):
    traces.append(1)
    {statement}
    @T.prim_func
    def main(Y: T.Tensor((1,), "float32")):
        with T.Kernel(1, threads=1):
            Y[0] = {read}
    return main
def run(y): make(arg)(y)
"""
EAGER = """
@tilelang.jit(target="cpu")
def make(Y, arg):
    traces.append(1)
    {statement}
    Y: T.Tensor((1,), "float32")
    with T.Kernel(1, threads=1):
        Y[0] = {read}
def run(y): make(y, arg)
"""
FROZEN = "@dataclasses.dataclass(frozen=True)\nclass F:\n scale: float = 2.0\n def get(self): return self.scale\n"
MATCHED = (
    "class C:\n __match_args__ = ('x',)\n def x(self): return G\ndef f(c):\n match c:\n  case C({}): return found()"
)
CACHED = "@functools.lru_cache({})\ndef f(): return {}"

#: What is set up, what the kernel reads, and what changes that from 2 to 3.
WATCHED = [
    ("", "G", "G = 3"),
    ("", "cfg.method()", "cfg.scale = 3"),
    ("", "cfg.method()", "cfg.method = lambda: 3"),
    ("", "cfg.method()", "Config.method = lambda self: 3"),
    ("", "cfg.derived", "cfg.scale = 3"),
    ("", "cfg.shared", "Config.shared = 3"),
    ("", "cfg.shared", "cfg.shared = 3"),
    ("", "cfg.of_class()", "Config.shared = 3"),
    ("", "Config.static()", "G = 3"),
    ("", "Config().of_global()", "G = 3"),
    ("", "same(cfg).table['a'][0]", "cfg.table['a'][0] = 3"),
    ("", "same(cfg).shared", "Config.shared = 3"),
    ("", "same(cfg).of_global()", "G = 3"),
    ("class S(Config):\n def method(self): return super().method()\ns = S()", "s.method()", "s.scale = 3"),
    ("class C: pass\nc = C()", "getattr(c, 'sca' + 'le', 2)", "c.scale = 3"),
    ("class C:\n def get(self): return G\nc, name = C(), 'get'", "getattr(c, name)()", "G = 3"),
    ("class C:\n def __getattr__(self, name): return G\nc = C()", "c.anything", "G = 3"),
    ("class C:\n def __call__(self): return G\nc = C()", "c()", "G = 3"),
    ("class D:\n def __get__(self, *_): return G\nclass C: x = D()\nc = C()", "c.x", "G = 3"),
    ("class C:\n __slots__ = ('x',)\nc = C(); c.x = 2", "c.x", "c.x = 3"),
    ("class C:\n __slots__ = ('x',)\nc = C(); c.x = 2", "same(c).x", "c.x = 3"),
    ("class C:\n @functools.cached_property\n def x(self): return G\nc = C()", "c.x", "G = 3; del c.x"),
    ("class E(enum.Enum):\n A = 1\n def get(self): return G\narg = E.A", "arg.get()", "G = 3"),
    ("class N(typing.NamedTuple):\n x: list\narg = N([2])", "arg.x[0]", "arg.x[0] = 3"),
    ("C = dataclasses.make_dataclass('C', ['x']); c = C(2)", "dataclasses.asdict(c)['x']", "c.x = 3"),
    (FROZEN + "arg = F()", "same(arg).get()", "arg = F(3)"),
    (FROZEN + "c = F()", "dataclasses.replace(c).scale", "c = F(3)"),
    ("class C:\n def keys(self): return 'abc'[:int(G)]\n def __getitem__(*_): pass\nc = C()", "len({**c})", "G = 3"),
    (MATCHED.format("x=found"), "f(same(C()))", "G = 3"),
    (MATCHED.format("found"), "f(same(C()))", "G = 3"),
    ("class A: x = 2\nclass B: x = 3\nclass C(A): pass\nc = C()", "same(c).x", "C.__bases__ = (B,)"),
    ("arg = cfg", "arg.table['a'][0]", "cfg.table['a'] = [3]"),
    ("arg = cfg.method", "arg()", "cfg.scale = 3"),
    ("arg = [lambda: G]", "arg[0]()", "G = 3"),
    ("arg = {'a': {2}}", "sum(arg['a'])", "arg['a'].add(1)"),
    ("arg = types.SimpleNamespace(x=types.SimpleNamespace(y=2))", "arg.x.y", "arg.x.y = 3"),
    ("d = {'a': 2, 'b': 3}", "next(iter(d.values()))", "d['a'] = d.pop('a')"),
    ("d = collections.defaultdict(lambda: G)", "d['a']", "G = 3; d.clear()"),
    ("d = collections.deque([2])", "d[0]", "d.appendleft(3)"),
    ("d = [1]", "2 + isinstance(same(d)[0], float)", "d[0] = 1.0"),
    ("a = np.array([2.0])", "float(np.sum(a))", "a[0] = 3"),
    ("t = torch.ones(2)", "t.shape[0]", "t.resize_(3)"),
    ("arg = torch.ones(2)", "(arg.numel() if isinstance(arg.dtype, torch.dtype) else 0)", "arg = torch.ones(3)"),
    ("m = torch.nn.Linear(2, 2); m.x = 0", "m.weight.size(1) + m.x", "m.x = 1"),
    ("", "settings.SCALE", "settings.SCALE = 3"),
    ("", "same(settings).SCALE", "settings.SCALE = 3"),
    ("", "import settings as s; s.SCALE", "settings.SCALE = 3"),
    ("", "from settings import SCALE; SCALE", "settings.SCALE = 3"),
    ("", "float(os.environ.get('TILE_TEST_SCALE'))", "os.environ['TILE_TEST_SCALE'] = '3'"),
    ("", "import os as system; float(system.getenv('TILE_TEST_SCALE'))", "os.environ['TILE_TEST_SCALE'] = '3'"),
    ("", "abs(2)", "abs = lambda x: 3"),
    ("def f(x=2): return x", "f()", "f.__defaults__ = (3,)"),
    ("def f(*, x=2): return x", "f()", "f.__kwdefaults__['x'] = 3"),
    ("def f(x=[2]): return x[0]", "f()", "f.__defaults__[0][0] = 3"),
    ("def f(): return 2", "f()", "f.__code__ = (lambda: 3).__code__"),
    ("def f(): '2'", "float(same(f).__doc__)", "f.__doc__ = '3'"),
    ("import abc\nclass A(abc.ABC): pass", "2 + isinstance(cfg, A)", "A.register(Config)"),
    ("def f(): return f.x\nf.x = 2", "f()", "f.x = 3"),
    ("f = (lambda x: lambda: x)(2)", "f()", "f.__closure__[0].cell_contents = 3"),
    ("f = functools.partial(same, x=2)", "f()", "f.keywords['x'] = 3"),
    ("f = functools.partial(Config.method, cfg)", "f()", "cfg.scale = 3"),
    (CACHED.format(None, "G"), "f()", "G = 3; run(torch.ones(1)); f.cache_clear(); f()"),
    (CACHED.format(4, "[2]"), "f()[0]", "f()[0] = 3"),
    ("@contextlib.contextmanager\ndef f(): yield G", "f().__enter__()", "G = 3"),
    ("@T.macro\ndef f(): return cfg.derived", "f()", "cfg.scale = 3"),
    ("l = T.Layout((4,), lambda i: [i + int(G)])", "int(l.map_forward_index([0])[0])", "G = 3"),
    ("log = logging.getLogger('kernels')", "log.debug('x'); math.ceil(G) * torch.float32.itemsize / 4", "G = 3"),
]
UNWATCHED = [
    ("t = torch.tensor(2.0)", "t.item()", "t.data.fill_(3)"),
    ("arg = torch.tensor(2.0)", "float(arg.sum())", "arg.numpy()[...] = 3"),
    ("cfg.scale = torch.tensor(2.0)", "float(cfg.method())", "cfg.scale += 1"),
    ("", "float(open(path).read())", "path.write_text('3')"),
    ("", "float(path.read_text())", "path.write_text('3')"),
    ("", "globals()['G']", "G = 3"),
    ("", "eval('G')", "G = 3"),
    ("", "same.__globals__['G']", "G = 3"),
    ("", "__import__('settings').SCALE", "settings.SCALE = 3"),
    ("import sys", "sys.modules[same('settings')].SCALE", "settings.SCALE = 3"),
    ("import contextvars; v = contextvars.ContextVar('v', default=2)", "v.get()", "v.set(3)"),
    ("import threading; v = threading.local(); v.x = 2", "v.x", "v.x = 3"),
    ("import array; a = array.array('f', [2])", "a[0]", "a[0] = 3"),
    ("import weakref; r = weakref.ref(cfg)", "r().scale", "cfg.scale = 3"),
    ("g = (G for _ in itertools.count())", "next(g)", "G = 3"),
    ("r = random.Random(1); n = hash(r.getstate())", "2 + (hash(r.getstate()) != n)", "r.random()"),
    ("r = np.random.RandomState(1).get_state", "2 + (r()[2] != 624)", "r.__self__.rand()"),
    ("a = np.array([cfg])", "a[0].scale", "cfg.scale = 3"),
    ("queue = [2] * 99", "queue.pop()", "queue[:] = [3] * len(queue)"),
]


@pytest.fixture
def load(monkeypatch, tmp_path):
    def run(text):
        name, settings = f"<cell {hash(text)}>", types.ModuleType("settings")
        settings.SCALE = 2.0
        monkeypatch.setitem(sys.modules, "settings", settings)
        monkeypatch.setitem(linecache.cache, name, (len(text), None, text.splitlines(True), name))
        monkeypatch.setenv("TILE_TEST_SCALE", "2")
        space = {"__name__": "__main__", "path": tmp_path / "scale"}
        space["path"].write_text("2")
        exec(compile(text, name, "exec", dont_inherit=True), space)
        return space

    return run


def result(space):
    y = torch.zeros(1)
    space["run"](y)
    return y.item()


@pytest.mark.parametrize("style", [LAZY, EAGER], ids=["lazy", "eager"])
@pytest.mark.parametrize("case", WATCHED + UNWATCHED, ids=lambda case: f"{case[1]} after {case[2]}")
def test_a_change_reaches_the_kernel(load, style, case):
    setup, (statement, _, read), change = case[0], case[1].rpartition("; "), case[2]
    if style is EAGER and setup.startswith("arg = torch"):
        setup, read = setup.replace("arg", "t"), read.replace("arg", "t")
        change = change.replace("arg", "t")
    space = load(PRELUDE + setup + style.format(statement=statement, read=read))
    assert [result(space) for _ in range(2)] == [2, 2]
    count = len(space["traces"])
    assert result(space) == 2
    assert (len(space["traces"]) == count) == (case in WATCHED)
    exec(change, space)
    assert [result(space) for _ in range(2)] == [3, 3]


@pytest.mark.parametrize("counting", ["global n; n += 1", "cfg.scale += 1", "tally['n'] += 1", "print(end='')"])
def test_a_function_that_counts_its_traces_is_traced_once(load, counting):
    space = load(PRELUDE + "n, tally = 0, {'n': 0}" + LAZY.format(statement=counting, read="G"))
    assert [result(space) for _ in range(3)] == [2, 2, 2] and len(space["traces"]) == 1


def test_equal_values_and_values_that_return_are_not_traced_again(load):
    space = load(PRELUDE + FROZEN + "arg = F()" + LAZY.format(statement="", read="same(arg).scale * G"))
    for change, expected in [("", 4), ("arg = F(); G = float('2')", 4), ("G = 3", 6), ("G = 2.0", 4)]:
        exec(change, space)
        assert result(space) == expected
    assert len(space["traces"]) == 2


@pytest.mark.parametrize("future", ["", "from __future__ import annotations\n"])
def test_names_that_only_annotations_use(load, future):
    text = """
@tilelang.jit(target="cpu")
def lazy():
    @T.prim_func
    def main(Y: T.Tensor((int(cfg.method()),), torch.float32)):
        with T.Kernel(1):
            T.clear(Y)
    return main
@tilelang.jit(target="cpu")
def eager(Y):
    Y: T.Tensor((int(cfg.derived),), torch.float32)
    with T.Kernel(1):
        T.clear(Y)
"""
    space = load(future + PRELUDE + text)
    for size in (2, 2, 3):
        space["cfg"].scale = size
        assert space["lazy"]().params[0].shape == space["eager"].compile().params[0].shape == [size]


@pytest.mark.parametrize("style", [LAZY, EAGER], ids=["lazy", "eager"])
def test_the_functions_own_code_and_defaults_can_be_replaced(load, style):
    def text(read):
        return PRELUDE + style.format(statement="", read=read).replace("arg):", "arg, by=2):")

    space = load(text("by"))
    assert result(space) == result(space) == 2
    space["make"].func.__defaults__ = (3,)
    assert result(space) == 3
    space["make"].func.__code__ = load(text("by + 1"))["make"].func.__code__
    assert result(space) == 4


def test_a_decorator_under_jit_is_watched_too(load):
    wrap = "def scaled(f):\n return functools.wraps(f)(lambda arg: f(G))"
    space = load(PRELUDE + wrap + LAZY.format(statement="", read="arg").replace("def make", "@scaled\ndef make"))
    assert result(space) == result(space) == 2
    space["G"] = 3
    assert result(space) == 3


def test_a_helper_can_ask_whether_a_tensor_is_none(load):
    text = """
@T.macro
def biased(x, bias): return x if bias is None else x + bias[0]
@tilelang.jit(target="cpu")
def add(Y, Bias):
    Y: T.Tensor((1,), "float32")
    Bias: T.Tensor((1,), "float32")
    with T.Kernel(1, threads=1):
        Y[0] = biased(Y[0], Bias)
"""
    add, y = load(PRELUDE + text)["add"], torch.zeros(1)
    for bias in (None, None, torch.ones(1), None, torch.ones(1)):
        add(y, bias)
    assert y.item() == 2


def test_tracing_again_keeps_the_kernel_and_says_why(load, monkeypatch, caplog):
    monkeypatch.setattr(sys.modules[decorator.__name__], "_PATIENCE_SECONDS", 1e-9)
    monkeypatch.setenv("TILELANG_DISABLE_CACHE", "1")
    make = load(PRELUDE + LAZY.format(statement="", read="float(open(path).read())"))["make"]
    with caplog.at_level(logging.WARNING, "tilelang_core"):
        assert make(None) is make(None) is make(None)
    assert len(caplog.records) == 1 and "`open`" in caplog.text


def test_a_tuned_function_follows_changes(load):
    space = load(PRELUDE + "t = torch.tensor(0.0)" + LAZY.format(statement="", read="cfg.derived + t.item()"))
    tuned = tilelang.autotune(configs=[{"arg": 1}], warmup=0, rep=0)(space["make"])
    for change, expected in [("", 2), ("t += 1", 3)]:
        exec(change, space)
        tuned()(y := torch.zeros(1))
        assert y.item() == expected
