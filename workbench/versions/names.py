"""Marks the names that a compiler numbers as it pleases, so that a diff can see past them.

A mark covers the number, and says which variables it stands for. Two listings are the same but for names if one
one-to-one pairing of their variables makes them equal. So `%r7` may become `%r9` throughout, but an instruction that
now reads another value has changed. `schema.ComparedLine` gives the form of a marked line.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence

from ..schema import FIELD, MARK

#: Each has the whole name as its match, and the part that varies as its last group.
_PTX = re.compile(r"%(?:rd?|rs|rq|fd?|p|hh?)(\d+)\b|\$L__(?:BB|tmp)([\d_]+)|__local_depot(\d+)")
_LLVM = re.compile(r"(?<![@\w.])%?[A-Za-z_][\w.]*\.(\d+)(?![\w.])")
#: How many registers PTX names, and its line information.
_PTX_COUNTS = re.compile(r"(\s*\.reg .*%\w+<|\s*\.loc\s)(\d+(?=>;$)|.*)(.*)")
_PTX_FUNCTION = re.compile(r"(?:\.\w+ )*\.(?:entry|func)\b")
_DECLARED_IN_C = re.compile(r"\w[*&]? +[*&]?(\w+)(?= = |\[\w*\](?:;| = )|;)")
_DECLARED_IN_PYTHON = re.compile(r"^ *(?:for ([\w, ]+) in |(\w+)(?:: \w+)? = )", re.MULTILINE)
#: Comments and strings come first, so that what they hold is left alone.
_WORD = re.compile(r"""//.*|"(?:[^"\\]|\\.)*"|'[^']*'|(?<![\w.:])([A-Za-z_]\w*?)(_\d+)?(?![\w(]|=(?!=))""")
_SEPARATORS = {ord(MARK): "␟", ord(FIELD): "␞"}


def mark(spelling: str, variables: Iterable[object] = ()) -> str:
    """With no variables, the text is only a position or a count, and any other will do in its place."""
    return MARK + FIELD.join([spelling, *map(str, variables)]) + MARK


def lines_of(text: str) -> list[str]:
    return text.translate(_SEPARATORS).rstrip().split("\n")


def text_of(line: str) -> str:
    return "".join(part.partition(FIELD)[0] for part in line.split(MARK))


def canonical(lines: Iterable[str]) -> list[tuple[object, ...]]:
    """Equal for listings that are the same but for names."""
    numbers: dict[str, int] = {}

    def numbered(part: str) -> list[int]:
        return [numbers.setdefault(variable, len(numbers)) for variable in part.split(FIELD)[1:]]

    split = (line.split(MARK) for line in lines)
    return [(*parts[::2], *map(numbered, parts[1::2])) for parts in split]


def _number(match: re.Match[str], variable: str) -> str:
    number = match[match.lastindex or 0]
    return match[0].removesuffix(number) + mark(number, [variable])


def ptx(text: str) -> list[str]:
    lines, function = [], 0
    for line in lines_of(text):
        function += bool(_PTX_FUNCTION.match(line))
        if counts := _PTX_COUNTS.match(line):
            lines.append(counts[1] + mark(counts[2]) + counts[3])
        else:
            lines.append(_PTX.sub(lambda name: _number(name, f"{name[0]}@{function}"), line))  # noqa: B023
    return lines


def llvm(text: str) -> list[str]:
    declared = set(re.findall(r"%([\w.]+)", text))

    def marked(name: re.Match[str]) -> str:
        bare = name[0].removeprefix("%")
        return _number(name, bare) if bare in declared else name[0]

    return [_LLVM.sub(marked, line) for line in lines_of(text)]


def temporaries(texts: Sequence[str], is_c: bool, users: Collection[str]) -> Callable[[str], list[str]]:
    """What marks any of `texts`, in which a compiler's `run`, `run_2` and `run_3` are one name with three numbers.

    `users` has the words of the user's source. Those with a number are the user's own choice, and are left alone.
    """
    whole = "\n".join(texts)
    found = _DECLARED_IN_C.findall(whole) if is_c else map(" ".join, _DECLARED_IN_PYTHON.findall(whole))
    declared = {name for names in found for name in re.findall(r"\w+", names)}
    known: dict[str, str] = {}

    def marked(word: re.Match[str]) -> str:
        name = word[0]
        if name not in declared or (word[2] and name in users):
            return name
        return word[1] + mark(word[2] or "", [name])

    def line_of(line: str) -> str:
        return known.get(line) or known.setdefault(line, _WORD.sub(marked, line))

    return lambda text: [*map(line_of, lines_of(text))]
