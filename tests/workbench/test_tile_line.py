"""The line after `%%tile`."""

import pytest
from IPython.core.error import UsageError

from workbench.magic import TileMagics
from workbench.options import FLAGS, parse


def pairs(line):
    return {pair.label: pair.choices for pair in parse(line).pairs}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("a=1,2 b=3", {"a": ("1", "2"), "b": ("3",)}),
        ("a=1, 2 ,3  b = 4", {"a": ("1", "2", "3"), "b": ("4",)}),
        ("a=1, b=2,c=3,", {"a": ("1",), "b": ("2",), "c": ("3",)}),
        ("M=N = K=512,1024", {"M=N=K": ("512", "1024")}),
        ("a=4 * 1024 b=-1 c= -x d=x - y", {"a": ("4 * 1024",), "b": ("-1",), "c": ("-x",), "d": ("x - y",)}),
        ("shape=(1, 2),(3, 4) x=f(n=1, m=2)", {"shape": ("(1, 2)", "(3, 4)"), "x": ("f(n=1, m=2)",)}),
        ("""s="a b, c=1 # --x",'it"s'""", {"s": ('"a b, c=1 # --x"', "'it\"s'")}),
        ("a=1  # b=2, it's (open", {"a": ("1",)}),
        ("größe=1 same=a == b", {"größe": ("1",), "same": ("a == b",)}),
        ("", {}),
    ],
)
def test_pairs(line, expected):
    assert pairs(line) == expected


@pytest.mark.parametrize("written", ["{}", '"{}"', "'{}'"])
@pytest.mark.parametrize("separator", [" ", "="])
def test_a_reference_needs_no_quotes(written, separator):
    function = "lambda a, scale=2: a[:, 1] @ a.T * scale"
    options = parse(f"M=1 --ref{separator}{written.format(function)} N=2 --tune -o kept --target sm_80, 'gfx942'")
    assert (options.ref, options.tune, options.output, options.targets) == (function, True, "kept", ("sm_80", "gfx942"))
    assert [pair.label for pair in options.pairs] == ["M", "N"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--simulat", "Did you mean --simulate?"),
        ("--reference f", "Did you mean --ref?"),
        ("-ref f", "Did you mean --ref?"),
        ("tune", "Did you mean --tune?"),
        ("--ref", "needs a value"),
        ("--tune 3", "takes no value"),
        ("a=", "needs a value"),
        ("a=1 a=2", "twice"),
        ("a=1 2", "not a Python expression"),
        ("a='1", "closing quote"),
        ("a=(1, 2", "')'"),
        ("a=64 128", "commas"),
        ("a=$n", "write n"),
        ("a={n}", "write n"),
        ("--N 300", "write N=300"),
        ("--ref f --ref g", "twice"),
        ("-o a.b", "name of a variable"),
    ],
)
def test_mistakes_are_explained(line, message):
    with pytest.raises(UsageError) as caught:
        parse(line)
    assert message in str(caught.value)


def test_the_help_covers_every_flag():
    assert [flag for flag in FLAGS if f" {flag} " not in TileMagics.tile.__doc__] == []
