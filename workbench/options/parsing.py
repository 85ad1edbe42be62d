"""Reads the line after `%%tile`.

The line is neither shell nor Python: a value is a Python expression, which may hold spaces, and runs until the next
flag or `name=`. So it is cut here rather than by `shlex` and `argparse`.
"""

from __future__ import annotations

import ast
import difflib
import re
import symtable
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..errors import LINE_FILENAME, UsageError
from . import spelling

_SWITCHES = ("--simulate", "--tune", "--sweep", "--grad", "--yes", "--profile", "--no-ncu", "--no-trial")
_FUNCTIONS = ("--ref", "--vs", "--call", "--inputs", "--expect", "--on")
_NUMBERS = ("--rtol", "--atol", "--seed", "--flops", "--timeout", "--block")
_WORDS = ("--target", "--code", "--watch", "-o")
#: What other languages and libraries call a value.
_OTHER_NAMES = {
    "true": "True", "false": "False", "none": "None", "null": "None", "inf": 'float("inf")', "half": "float16",
    "fp16": "float16", "f16": "float16", "bf16": "bfloat16", "fp32": "float32", "f32": "float32", "fp64": "float64",
    "fp8": "float8_e4m3fn",
}  # fmt: skip
_DTYPE = re.compile(r"(b?float|u?int)\d+(_e\dm\d\w*)?")
_TOKEN = re.compile(r"""  "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*' | \w+ | . """, re.VERBOSE | re.DOTALL)
_FLAG = re.compile(r"--?[^\W\d][\w-]*")
#: A name with a value after it, where an expression would need an operator.
_WITH_VALUE = re.compile(r"-\w+(\s*=(?!=)|\s+(?!(if|else|for|in|is|not|and|or)\b|\w+\s*=(?!=))[\w'\"])")
_UNFINISHED = re.compile(r"([-+*/%@&|^~<>=:]|\b(if|else|in|not|and|or))\s*$")
#: Other magics expand `$name` and `{name}`.
_EXPANSION = re.compile(r"\$(\w+)|\$?\{(\w+)\}")
_NAMES = re.compile(r"(?:[^\W\d]\w*\s*=(?!=)\s*)+")
#: `M,N=` or `(M, N)=`.
_UNPACKED = re.compile(r"(\(\s*)?[^\W\d]\w*(\s*,\s*[^\W\d]\w*)+(?(1)\s*\))\s*=(?!=)\s*")
_SOME_NAMES = re.compile(r"([^\W\d]\w*\s*,\s*)+")
#: Their value may be `name=value, name=value`, which is a dictionary.
_BY_NAME = ("--expect", "--block")
_MORE_BY_NAME = re.compile(rf"({'|'.join(_BY_NAME)})[\s=]+{_NAMES.pattern}.*,")
FLAGS = (*_FUNCTIONS, *_NUMBERS, *_WORDS, *_SWITCHES)


@dataclass(frozen=True)
class Pair:
    """`block_N=128,256`, or `M=N=K=1024` for names that move together. Each choice is an expression.

    One that starts with `*` stands for several, until `Pairs` lists them.
    """

    names: tuple[str, ...]
    choices: tuple[str, ...]
    #: `M,N=(64, 128)`: each value has a part for each name.
    unpacks: bool = False
    #: What controls and charts call the choices, if not by their text.
    titles: tuple[str, ...] = ()

    @property
    def label(self) -> str:
        return ("," if self.unpacks else "=").join(self.names)

    @property
    def captions(self) -> tuple[str, ...]:
        return self.titles or self.choices


@dataclass
class Options:
    """The line's content. Expressions stay text, since they may name what the cell's body defines."""

    pairs: list[Pair] = field(default_factory=list)
    ref: str | None = None
    vs: tuple[str, ...] = ()
    call: str | None = None
    inputs: str | None = None
    watch: str | None = None
    expect: str | None = None
    block: str | None = None
    on: str | None = None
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
    sweep: bool = False
    grad: bool = False
    profile: bool = False
    ncu: bool = True
    yes: bool = False
    trial: bool = True
    #: How the line starts: `%%tile` and the flags as they were written, but for `--tune`.
    flags: list[str] = field(default_factory=list)

    @property
    def asks_for_tiles(self) -> bool:
        return bool(self.watch or self.expect or self.block)

    @property
    def expressions(self) -> list[str]:
        """Those of the flags."""
        functions = self.ref, *self.vs, self.call, self.inputs, self.expect
        return list(filter(None, (*functions, self.rtol, self.atol, self.seed, self.flops, self.timeout, self.block)))


def whole_line(line: str, text: str) -> tuple[str, int]:
    """The line with those of the body that continue it after a backslash, and how many those are."""
    rest, taken = text.splitlines(), 0
    while line.rstrip().endswith("\\") and taken < len(rest):
        line, taken = f"{line.rstrip()[:-1].rstrip()} {rest[taken].strip()}", taken + 1
    if taken < len(rest) and (flag := _FLAG.match(spelling.plain(rest[taken], FLAGS).strip())) and flag[0] in FLAGS:
        raise UsageError(f"{flag[0]} is on a line of its own. End the line above it with a backslash, or join the two.")
    return line.strip(), taken


def parse(line: str) -> Options:
    options = Options(flags=["%%tile"])
    for item in _items(spelling.plain(line, FLAGS)):
        if flag := _FLAG.match(item):
            _set_flag(options, flag.group(), item[flag.end() :].strip().removeprefix("=").strip())
            options.flags += [item] * (item not in ("--tune", "--yes"))
        elif names := _NAMES.match(item) or _UNPACKED.match(item):
            _add_pair(options, tuple(re.findall(r"\w+", names.group())), item[names.end() :], names.re is _UNPACKED)
        else:
            word = item.lstrip("- ").partition(" ")[0]
            hint = (len(word) > 1 and suggestion(word, FLAGS)) or spelling.advice(item, FLAGS)
            hint = hint or " Each name needs its own value, as in M=1 N=2." * item.isidentifier()
            raise UsageError(f"%%tile expected a flag or name=value, not {item!r}.{hint}")
    _refuse_later_names(options.pairs)
    return options


def free_names(text: str, mode: str = "eval") -> set[str]:
    """The global names that an expression of the line reads, or that statements do."""
    names, tables = set(), [symtable.symtable(text.removeprefix("*").lstrip(), LINE_FILENAME, mode)]
    for table in tables:
        names |= {each.get_name() for each in table.get_symbols() if each.is_global() and each.is_referenced()}
        tables += table.get_children()
    return names


def _refuse_later_names(pairs: list[Pair]) -> None:
    """A variable of the notebook would stand in for the pair, unseen. With `N=N` the two are the same."""
    for position, pair in enumerate(pairs):
        later = {name for each in pairs[position + 1 :] for name in each.names if each.choices != (name,)}
        if used := later & set().union(*map(free_names, pair.choices)):
            raise UsageError(f"{pair.label} uses {min(used)}, whose pair comes after it. Put {min(used)}=... first.")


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
        return eval(compile(text, LINE_FILENAME, "eval"), namespace)
    except NameError as error:
        unknown = error.name or text
        hint = suggestion(unknown, (name for name in namespace if not name.startswith("_")))
        if meant := _OTHER_NAMES.get(unknown.lower()):
            hint = f" Did you mean {meant}?"
        elif "--" + unknown in FLAGS:
            hint = f" Did you mean --{unknown}?"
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
    starts, end = [0], len(line)
    for token in _outermost(line):
        at = token.start()
        if token.group() == "#":
            end = at
        elif at and line[at - 1] in " ,;" and _starts_item(line[starts[-1] : at].strip(), line[at:]):
            starts.append(at)
    items = (line[start:stop].strip(",; ") for start, stop in zip(starts, [*starts[1:], end], strict=True))
    return [item for item in items if item]


def _starts_item(before: str, rest: str) -> bool:
    """A single dash is a minus sign wherever it can be one: `lambda x: -x`, or `n -m`."""
    if not (flag := _FLAG.match(rest)):
        if _SOME_NAMES.fullmatch(before) or before.endswith("=") or before in (*_BY_NAME, "--watch"):
            return False
        if _MORE_BY_NAME.fullmatch(before):
            return False
        return bool(_NAMES.match(rest)) or _starts_unpacking(before, rest)
    if rest.startswith("--") or _WITH_VALUE.match(rest) or before.partition(" ")[0] in (*_SWITCHES, *_WORDS):
        return True
    is_operand = _UNFINISHED.search(before) or flag[0][1:] in re.findall(r"\w+", before)
    return not is_operand and (flag[0] in FLAGS or "-" + flag[0] in FLAGS)


def _starts_unpacking(before: str, rest: str) -> bool:
    """In `a=x, y, b=1` and `--target cpu sm_80, b=1`, the names before the last belong to what came before."""
    if not (names := _UNPACKED.match(rest)):
        return False
    if names[1]:
        return True
    is_unfinished = before.endswith(",") or _UNFINISHED.search(before) or (before in FLAGS and before not in _SWITCHES)
    return not is_unfinished and not (before.partition(" ")[0] in _WORDS and ", " in names.group())


def _split(text: str) -> tuple[str, ...]:
    commas = [token.start() for token in _outermost(text) if token.group() == ","]
    parts = (text[start + 1 : stop].strip() for start, stop in zip([-1, *commas], [*commas, len(text)], strict=True))
    return tuple(dict.fromkeys(part for part in parts if part))


def _expression(text: str, what: str) -> ast.expr:
    if expansion := _EXPANSION.fullmatch(text):
        raise UsageError(f"{what}: a value is a Python expression, so write {expansion[1] or expansion[2]} for {text}.")
    try:
        compile(text, LINE_FILENAME, "eval")
    except (SyntaxError, ValueError) as error:
        reason = getattr(error, "msg", str(error)).partition(";")[0]
        hint = spelling.advice(text, FLAGS) or f" Python says: {reason}." * (not reason.startswith("invalid syntax"))
        raise UsageError(f"{what}: {text!r} is not a Python expression.{hint}") from None
    return ast.parse(text, mode="eval").body


def _unquoted(text: str) -> str:
    return text[1:-1].strip() if text[:1] in ("'", '"') and _TOKEN.fullmatch(text) else text


def _add_pair(options: Options, names: tuple[str, ...], text: str, unpacks: bool) -> None:
    pair = Pair(names, _split(text), unpacks)
    if not pair.choices:
        raise UsageError(f"{pair.label}= needs a value.")
    spelling.refuse_grouped_digits(text, f"{pair.label}=")
    for choice in pair.choices:
        choice = choice.removeprefix("*").lstrip()
        spelling.refuse_bit_operators(choice, tree := _expression(choice, pair.label), f"{pair.label}=")
        if unpacks and isinstance(tree, ast.Constant):
            raise UsageError(f"Each name needs its own value, as in M=1 N=2. Or write {pair.label}=({text.strip()}).")
    if repeated := set(names) & {name for earlier in options.pairs for name in earlier.names}:
        name = min(repeated)
        raise UsageError(f"{name} is given twice. For several values write {name}=1,2.")
    options.pairs.append(pair)


def _set_flag(options: Options, flag: str, text: str) -> None:
    if flag not in FLAGS:
        as_pair = f" If it is the kernel's, write {flag.lstrip('-')}={text}." if text else ""
        advice = suggestion(flag, FLAGS) if len(flag.lstrip("-")) > 1 else ""  # One letter is near to too many flags.
        raise UsageError(f"%%tile has no flag {flag}.{advice or as_pair} Run %%tile? to see them all.")
    if flag in _SWITCHES:
        if text:
            raise UsageError(f"{flag} takes no value, but {text!r} follows it.")
        setattr(options, flag.removeprefix("--no-").removeprefix("--"), not flag.startswith("--no-"))
        return
    if flag == "--watch":
        options.watch = ",".join(filter(None, (options.watch, text or "all")))
        return
    if flag in _BY_NAME and _NAMES.match(text):
        text = f"dict({text})"
    if not (text := _unquoted(text)):
        raise UsageError(f"{flag} needs a value.")
    if flag == "--target":
        options.targets += _words(text)
    elif flag == "--code":
        options.code += _words(text)
    elif flag == "--vs":
        _check_value(flag, text)
        options.vs += (text,) * (text not in options.vs)
    elif flag == "-o":
        if not isinstance(_expression(text, flag), ast.Name):
            raise UsageError(f"-o needs the name of a variable, not {text!r}.")
        options.output = text
    elif flag == "--expect" and all(each.startswith(("dict(", "{")) for each in (options.expect or "", text)):
        _check_value(flag, text)
        options.expect = f"{options.expect} | {text}"
    elif getattr(options, flag.removeprefix("--")) is not None:
        raise UsageError(f"{flag} is given twice.")
    else:
        _check_value(flag, text)
        setattr(options, flag.removeprefix("--"), text)


def _words(text: str) -> tuple[str, ...]:
    """Names with commas or spaces between them, perhaps in brackets."""
    parts = map(_unquoted, _split(text[1:-1] if text[0] + text[-1] in ("[]", "()") else text))
    return tuple(word for part in parts for word in (part.split() if re.fullmatch(r"[\w ]+", part) else [part]))


def _check_value(flag: str, text: str) -> None:
    if flag == "--on" and re.fullmatch(r"(\w+://)?[\w.-]+:\d+", text):
        raise UsageError(
            f"--on takes an executor, not an address. Run gpu = distributed.Client({text!r}), and then write --on gpu."
        )
    if flag == "--block":
        _expression(text, flag)
    elif flag not in _FUNCTIONS:
        spelling.refuse_grouped_digits(text, f"{flag} ", is_list=False)
        spelling.refuse_bit_operators(text, _expression(text, flag), f"{flag} ")
    elif isinstance(tree := _expression(text, flag), ast.Tuple):
        hint = " A lambda that returns several values needs parentheses around them."
        is_lambda = bool(tree.elts) and isinstance(tree.elts[0], ast.Lambda)
        hint = hint if is_lambda else " Give --vs once for each." * (flag == "--vs")
        raise UsageError(f"{flag} takes one function, but a comma follows the first in {text!r}.{hint}")
