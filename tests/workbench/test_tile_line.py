"""The line after `%%tile`."""

import pytest

from workbench import UsageError
from workbench.cell.magic import TileMagics
from workbench.options.parsing import FLAGS, parse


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
        ("a=n -m b=2 * -x c=1,-x", {"a": ("n -m",), "b": ("2 * -x",), "c": ("1", "-x")}),
        ("a=1; b=2;", {"a": ("1",), "b": ("2",)}),
        ("a=“x – y” b=‘z’ c='“q” — ×'", {"a": ('"x – y"',), "b": ("'z'",), "c": ("'“q” — ×'",)}),
        ("a\u00a0=\u00a0−1\u200b\tb＝2，3 c=4×n d=–x", {"a": ("-1",), "b": ("2", "3"), "c": ("4*n",), "d": ("-x",)}),
        ("a=16, 384 b=16_384 c=f(16,384)", {"a": ("16", "384"), "b": ("16_384",), "c": ("f(16,384)",)}),
        ("a=0x2^12 b=x ^ y c=lambda i: 7 ^ i", {"a": ("0x2^12",), "b": ("x ^ y",), "c": ("lambda i: 7 ^ i",)}),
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
    "values", ["64,128", "128,256,512", "1,128", "64,512", "96,192", "32,384", "100,200", "127,128,129", "64,128,100"]
)
def test_usual_lists_are_not_taken_for_one_number(values):
    assert pairs(f"n={values}") == {"n": tuple(values.split(","))}


@pytest.mark.parametrize("number", [1000, 1500, 4096, 8192, 12288, 16384, 32768, 50257, 98304, 131072, 151936, 1048576])
def test_a_number_with_commas_is_asked_about(number):
    with pytest.raises(UsageError, match=f"the number {number}, or the values .* Write N={number:_} for the number"):
        parse(f"N={number:,}")


@pytest.mark.parametrize(
    "function",
    ["lambda x: -x", "lambda o: -o", "lambda a, o: a -o", "lambda a, b: a -b", "lambda x: -x if on else -torch.abs(x)"],
)
def test_a_minus_sign_is_no_flag(function):
    options = parse(f"--ref {function} N=2 --vs {function} -o kept")
    assert (options.ref, options.vs, options.output, len(options.pairs)) == (function, (function,), "kept", 1)


@pytest.mark.parametrize(
    "line",
    [
        "–ref f —no–trial –o kept ––target cpu sm_80",
        "--ref=“f” --no-trial, -o=kept --target [cpu, sm_80] # it’s",
        "--ref = `f` --no-trial -o kept --target cpu --target=‘sm_80’",
    ],
)
def test_flags_as_they_are_pasted(line):
    options = parse(line)
    assert (options.ref, options.trial, options.output, options.targets) == ("f", False, "kept", ("cpu", "sm_80"))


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
        ("a=1 -ref f", "Did you mean --ref?"),
        ("a=1 -tune", "Did you mean --tune?"),
        ("a=1 tune", "Did you mean --tune?"),
        ("a=1 block-M=64", "write block_M"),
        ("M,N=1,2", "its own value"),
        ("a= --tune", "a= needs a value"),
        ("N=2^12", "the power 4096, or Python's exclusive or, 14? Write 2**12 for the power, or 0x2^12 for"),
        ("N=64,3*2^10", "3*2**10"),
        ("N=*[2^i for i in range(9)]", "2**i"),
        ("N=n^2", "n**2"),
        ("--rtol 10^-3", "10**-3"),
        ("--flops 1,000,000", "write 1_000_000"),
        ("N=8,192,16,384", "the number 8192"),
        ("N=512, 1,024", "the number 1024"),
        ("block=64|128", "Write block=64, 128 for several"),
        ("N=4k", "4k may be 4096 or 4000"),
        ("N=2,1.5M", "1572864 or 1500000"),
        ("N=16 384", "16_384"),
        ("N=64x64", "64*64 for a product"),
        ("N=1..4", "*range(1, 5)"),
        ("N=064", "leading zeros"),
        ("N: 64", "written N=64"),
        ("M=1 N 64", "written N=64"),
        ("--ref lambda x: x.min(), x.max()", "parentheses"),
        ("mean=X.mean() X=torch.rand(9)", "Put X=... first"),
    ],
)
def test_mistakes_are_explained(line, message):
    with pytest.raises(UsageError) as caught:
        parse(line)
    assert message in str(caught.value)


def test_the_help_covers_every_flag():
    assert [flag for flag in FLAGS if f" {flag} " not in TileMagics.tile.__doc__] == []
