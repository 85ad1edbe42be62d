"""Reads the line after `%%tile`.

The line is neither shell nor Python: a value is a Python expression, which may hold spaces, and runs until the next
flag or `name=`. So it is cut here rather than by `shlex` and `argparse`.
"""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from IPython.core.error import UsageError

_SWITCHES = ("--simulate", "--tune", "--no-trial")
_VALUED = ("--ref", "--vs", "--target", "--code", "--rtol", "--atol", "--seed", "--flops", "--timeout", "-o")
_DTYPE = re.compile(r"(b?float|u?int)\d+(_e\dm\d\w*)?")
_TOKEN = re.compile(r"""  "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \w+ | . """, re.VERBOSE | re.DOTALL)
_FLAG = re.compile(r"--?[^\W\d][\w-]*")
#: Other magics expand `$name` and `{name}`.
_EXPANSION = re.compile(r"\$(\w+)|\$?\{(\w+)\}")
_NAMES = re.compile(r"(?:[^\W\d]\w*\s*=(?!=)\s*)+")
FLAGS = (*_VALUED, *_SWITCHES)
#: Of the code that the line's expressions become.
FILENAME = "<the %%tile line>"


@dataclass(frozen=True)
class Pair:
    """`block_N=128,256`, or `M=N=K=1024` for names that move together. Each choice is an expression.

    One that starts with `*` stands for several, until `Settings.expanded` lists them.
    """

    names: tuple[str, ...]
    choices: tuple[str, ...]

    @property
    def label(self) -> str:
        return "=".join(self.names)


@dataclass
class Options:
    """The line's content. Expressions stay text, since they may name what the cell's body defines."""

    pairs: list[Pair] = field(default_factory=list)
    ref: str | None = None
    vs: str | None = None
    targets: tuple[str, ...] = ()
    code: tuple[str, ...] = ()
    rtol: str | None = None
    atol: str | None = None
    seed: str | None = None
    flops: str | None = None
    timeout: str | None = None
    output: str | None = None
    simulate: bool = False
    tune: bool = False
    trial: bool = True
    #: The flags as they were written, but for `--tune`.
    flags: list[str] = field(default_factory=list)


def whole_line(line: str, text: str) -> tuple[str, int]:
    """The line with those of the body that continue it after a backslash, and how many those are."""
    rest, taken = text.splitlines(), 0
    while line.rstrip().endswith("\\") and taken < len(rest):
        line, taken = f"{line.rstrip()[:-1].rstrip()} {rest[taken].strip()}", taken + 1
    return line.strip(), taken


def parse(line: str) -> Options:
    options = Options()
    for item in _items(line):
        if flag := _FLAG.match(item):
            _set_flag(options, flag.group(), item[flag.end() :].strip().removeprefix("=").strip())
            options.flags += [item] * (item != "--tune")
        elif names := _NAMES.match(item):
            _add_pair(options, tuple(re.findall(r"\w+", names.group())), item[names.end() :])
        else:
            hint = suggestion("--" + item.split()[0], FLAGS)
            raise UsageError(f"%%tile expected a flag or name=value, not {item!r}.{hint}")
    return options


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or nothing."""
    spellings = {each.lower().lstrip("-"): each for each in known}
    word = word.lower().lstrip("-")
    near = difflib.get_close_matches(word, spellings, n=1)
    if not near and len(word) > 1:
        near = [each for each in spellings if len(each) > 1 and (word.startswith(each) or each.startswith(word))]
    return f" Did you mean {spellings[near[0]]}?" if near else ""


def evaluate(
    text: str, namespace: dict[str, Any], what: str, advice: str = "Put quotes around it if it is text"
) -> Any:
    """The value of an expression of the line. A dtype needs no quotes. `advice` is for an unknown name."""
    if _DTYPE.fullmatch(text) and text not in namespace:
        return text
    try:
        return eval(compile(text, FILENAME, "eval"), namespace)
    except NameError as error:
        hint = suggestion(error.name or text, (name for name in namespace if not name.startswith("_")))
        raise UsageError(f"{what}: {error}.{hint or f' {advice}.'}") from None
    except Exception as error:
        raise UsageError(f"{what}: {text} raised {type(error).__name__}: {error}") from None


def _outermost(text: str) -> Iterator[re.Match[str]]:
    """The tokens that lie outside brackets and outside the parameters of a lambda, up to a comment."""
    closers: list[str] = []
    for token in _TOKEN.finditer(text):
        word = token.group()
        if word in ("'", '"'):
            raise UsageError(f"%%tile found no closing quote in {text[token.start() :]}")
        if not closers:
            yield token
        if word == "#":
            break
        if closer := {"(": ")", "[": "]", "{": "}", "lambda": ":"}.get(word):
            closers.append(closer)
        elif closers and word == closers[-1]:
            closers.pop()
    if closers:
        raise UsageError(f"%%tile expected {closers[-1]!r} before the end of the line.")


def _items(line: str) -> list[str]:
    """The line cut before each flag and each pair."""
    starts, end, previous = [0], len(line), ""
    for token in _outermost(line):
        at = token.start()
        if token.group() == "#":
            end = at
        elif at and line[at - 1] in " \t," and previous != "=" and (_FLAG.match(line, at) or _NAMES.match(line, at)):
            starts.append(at)
        previous = token.group().strip() or previous
    items = (line[start:stop].strip().rstrip(", \t") for start, stop in zip(starts, [*starts[1:], end], strict=True))
    return [item for item in items if item]


def _split(text: str) -> tuple[str, ...]:
    commas = [token.start() for token in _outermost(text) if token.group() == ","]
    parts = (text[start + 1 : stop].strip() for start, stop in zip([-1, *commas], [*commas, len(text)], strict=True))
    return tuple(dict.fromkeys(part for part in parts if part))


def _expression(text: str, what: str) -> ast.expr:
    if expansion := _EXPANSION.fullmatch(text):
        raise UsageError(f"{what}: a value is a Python expression, so write {expansion[1] or expansion[2]} for {text}.")
    try:
        return ast.parse(text, mode="eval").body
    except SyntaxError:
        hint = " Put commas between several values." if re.fullmatch(r"[\w.]+(\s+[\w.]+)+", text) else ""
        raise UsageError(f"{what}: {text!r} is not a Python expression.{hint}") from None


def _unquoted(text: str) -> str:
    return text[1:-1].strip() if text[:1] in ("'", '"') and _TOKEN.fullmatch(text) else text


def _add_pair(options: Options, names: tuple[str, ...], text: str) -> None:
    pair = Pair(names, _split(text))
    if not pair.choices:
        raise UsageError(f"{pair.label}= needs a value.")
    for choice in pair.choices:
        _expression(choice.removeprefix("*").lstrip(), pair.label)
    if repeated := set(names) & {name for earlier in options.pairs for name in earlier.names}:
        name = min(repeated)
        raise UsageError(f"{name} is given twice. For several values write {name}=1,2.")
    options.pairs.append(pair)


def _set_flag(options: Options, flag: str, text: str) -> None:
    if flag not in FLAGS:
        as_pair = f" If it is the kernel's, write {flag.lstrip('-')}={text}." if text else ""
        raise UsageError(f"%%tile has no flag {flag}.{suggestion(flag, FLAGS) or as_pair} Run %%tile? to see them all.")
    if flag in _SWITCHES:
        if text:
            raise UsageError(f"{flag} takes no value, but {text!r} follows it.")
        setattr(options, flag.removeprefix("--no-").removeprefix("--"), not flag.startswith("--no-"))
        return
    if not (text := _unquoted(text)):
        raise UsageError(f"{flag} needs a value.")
    if flag == "--target":
        options.targets += tuple(map(_unquoted, _split(text)))
    elif flag == "--code":
        options.code += tuple(map(_unquoted, _split(text)))
    elif flag == "-o":
        if not isinstance(_expression(text, flag), ast.Name):
            raise UsageError(f"-o needs the name of a variable, not {text!r}.")
        options.output = text
    elif getattr(options, flag.removeprefix("--")) is not None:
        raise UsageError(f"{flag} is given twice.")
    else:
        _expression(text, flag)
        setattr(options, flag.removeprefix("--"), text)
