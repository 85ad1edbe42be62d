"""How people spell things on the `%%tile` line: what has one meaning is mended, and what has two is asked about."""

from __future__ import annotations

import ast
import itertools
import keyword
import re
import unicodedata
from collections.abc import Collection, Iterator

from ..errors import UsageError

_DASHES = "‐‑‒–—―−"
_PLAIN = {**dict.fromkeys(_DASHES, "-"), **dict.fromkeys("“”„", '"'), **dict.fromkeys("‘’", "'"), "×": "*", "`": ""}
_TYPESET = re.compile(
    rf"""  "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])*'
         | [“”„] (?P<double>[^“”"]*) [“”"] | [‘’] (?P<single>[^‘’']*) [‘’']
         | (?<!\S) [-{_DASHES}]{{1,2}} (?P<flag>[^\W\d][\w{_DASHES}-]*)
         | (?P<other>[^ -_a-~])""",
    re.VERBOSE,
)
_DECIMAL = r"(?<![\w.])\d+"
_SUFFIXED = re.compile(rf"({_DECIMAL}(?:\.\d+)?)(?: (?=k))?([kKmMgG])i?[bB]?\b")


def plain(line: str, flags: Collection[str]) -> str:
    """The line without the quotes, dashes and spaces of word processors and web pages. Text in quotes is kept."""

    def mended(found: re.Match[str]) -> str:
        if (text := found["double"]) is not None or (text := found["single"]) is not None:
            return f'"{text}"' if found["double"] is not None else f"'{text}'"
        if found["flag"] and not found.group().isascii():
            word = found.group().translate(str.maketrans(_PLAIN))
            is_long = "--" + word.lstrip("-") in flags or found.group()[0] == "—"
            return "--" + word.lstrip("-") if is_long and found["flag"] != "o" else word
        if (char := found["other"]) is None:
            return found.group()
        kind = unicodedata.category(char)
        if char.isspace() or kind == "Cf":
            return " " * char.isspace()
        return _PLAIN.get(char, unicodedata.normalize("NFKC", char) if kind[0] in "PS" else char)

    return _TYPESET.sub(mended, line)


def advice(text: str, flags: Collection[str]) -> str:
    """A sentence on what may be meant by text that is no expression, or nothing."""
    if flag := next((f"--{word}" for word in text.split()[1:] if f"--{word}" in flags), None):
        return f" Did you mean {flag}?"
    if found := re.search(r"\b([^\W\d]\w*(-\w+)+)=(?!=)", text):
        return f" A name has no dashes: write {found[1].replace('-', '_')}."
    if found := _SUFFIXED.search(text):
        power = "kmg".index(found[2].lower()) + 1
        binary, decimal = (f"{float(found[1]) * base**power:.15g}" for base in (1024, 1000))
        return f" {found.group()} may be {binary} or {decimal}: write the one that you mean."
    if re.fullmatch(r"\d{1,3}( \d{3})+", text):
        return f" Put commas between several values, or write {text.replace(' ', '_')} for one."
    if re.fullmatch(r"\d+( ?x ?\d+)+", text):
        sizes = re.findall(r"\d+", text)
        return f" Write {'*'.join(sizes)} for a product or ({', '.join(sizes)}) for a shape, or a pair for each size."
    if found := re.fullmatch(r"(\d+) ?(?:\.{2,3}|:| to ) ?(\d+)", text):
        return f" For each value in a range write *range({found[1]}, {int(found[2]) + 1}), with a step if need be."
    found = re.search(r"(?:^|\s)([^\W\d]\w*)(?:\s*(?::=?|==)\s*|\s+)(-?[\d'\"]\S*)$", text)
    if found and not keyword.iskeyword(found[1]) and "lambda" not in text:
        return f" A pair is written {found[1]}={found[2]}."
    return " Put commas between several values." if re.fullmatch(r"[\w.]+([\s;]+[\w.]+)+", text) else ""


def refuse_grouped_digits(text: str, written: str, is_list: bool = True) -> None:
    """`16,384` is probably one number, and `64,128` two. `written` comes before the text: "N=" or "--flops "."""
    for run in re.split(r",\s+", text.strip()):
        if not re.fullmatch(r"[1-9]\d{0,2}(,\d{1,3})+", run):
            continue
        parts = run.split(",")
        is_whole = all(len(part) == 3 for part in parts[1:])
        pairs = [list(pair) for pair in itertools.pairwise(parts) if len(pair[1]) == 3]
        if is_whole and (not is_list or _is_one_number(parts)):
            found = parts
        elif not (found := next((p for p in pairs if p[1][0] == "0" or _is_power(int("".join(p)))), [])):
            continue
        one, several = "_".join(found), ", ".join(str(int(part)) for part in found)
        if not is_list:
            raise UsageError(f"{written}{text}: a number has no commas, so write {one}.")
        raise UsageError(
            f"{written}{text}: is {','.join(found)} the number {int(one)}, or the values {several}? "
            f"Write {written}{one} for the number, or {written}{several} (with a space) for the values."
        )


def _is_power(number: int) -> bool:
    return number.bit_count() == 1


def _is_one_number(parts: list[str]) -> bool:
    """A list is believed if its values are round or near one another, unless they join into a rounder number."""
    values, joined = [int(part) for part in parts], int("".join(parts))
    if any(part[0] == "0" for part in parts) or (joined % 1024 == 0 and joined < 32 * (joined & -joined)):
        return True
    is_round = all(map(_is_power, values[1:])) or any(all(each % step == 0 for each in values) for step in (10, 16))
    return not is_round and any(max(pair) > 4 * min(pair) for pair in itertools.pairwise(values))


def refuse_bit_operators(text: str, tree: ast.expr, written: str) -> None:
    """`2^12` is probably a power, and `64|128` a choice. With an operand in hexadecimal, bits are meant."""
    for node in _outside_lambdas(tree):
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor | ast.BitOr)):
            continue
        left, right, whole = (ast.get_source_segment(text, each) or "" for each in (node.left, node.right, node))
        are_numbers = left.isdecimal() and right.isdecimal()
        if isinstance(node.op, ast.BitOr):
            if are_numbers and min(int(left), int(right)) >= 8:
                raise UsageError(
                    f"{written}{text}: in Python {whole} is the one number {int(left) | int(right)}. Write "
                    f"{written}{text.replace('|', ', ')} for several values, or {int(left):#x}|{right} for the bits."
                )
        elif "0x" not in whole and re.search(rf"{_DECIMAL}(\.\d+)?\s*\^|[\w)]\^[23]\b", whole):
            power, bits = "a power", "Python's exclusive or"
            if are_numbers and int(right) <= 64:
                power, bits = f"the power {int(left) ** int(right)}", f"{bits}, {int(left) ^ int(right)}"
            in_hex = re.sub(rf"{_DECIMAL}(?=\s*\^)|(?<=\^)[23]\b", lambda n: hex(int(n.group())), whole, count=1)
            raise UsageError(
                f"{written}{text}: is {whole} {power}, or {bits}? "
                f"Write {whole.replace('^', '**')} for the power, or {in_hex} for the exclusive or."
            )


def _outside_lambdas(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, ast.Lambda):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside_lambdas(child)
