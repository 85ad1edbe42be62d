"""Reads NVIDIA's and AMD's machine code: its labels, and which registers each instruction reads and writes."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator

from . import webs
from .names import lines_of, mark
from .webs import Access, MachineLine, RegisterOperand

_SASS = re.compile(r"\s+(/\*[0-9a-f]+\*/)\s+(@!?\w+ )?([A-Z][\w.]*)(.*?) *;")
_SASS_LABEL = re.compile(r"(\.L_x_|\$__internal_)(\d+)")
_SASS_REGISTER = re.compile(r"(?<![\w.$])(U?[RP]|B)(\d+|(?<=P)R)(?!\w)")
#: The size of an instruction, and how long before a call its return address may be set.
_SASS_BYTES, _CALL_BYTES = 16, 256
#: Each of their operands is one register, unless a modifier says 64.
_SCALAR = re.compile(
    r"U?(F(ADD|MUL|FMA|MNMX|SEL|SETP?|CHK|RND|LO)|H(ADD|MUL|FMA|MNMX|SETP?)2|MUFU|[FI]2[FI]P?|V?I(ADD|MNMX|ADDMNMX)3?"
    r"|IMAD|IABS|ISETP|LEA|P?LOP3|SHF|SEL|PRMT|MOV|S2U?R|R2UR|SHFL|VOTEU?|POPC|BREV|BSSY|ELECT|IDP|SGXT|BMSK|REDUX)"
)
_LOAD = re.compile(r"U?LD([CGSL]|SM)?")
_STORE = re.compile(r"ST([GSL]|SM)?|LDGSTS")
#: The registers of the result, the two factors and the addend.
_MMA = {"HMMA.16816.F32": (4, 4, 2, 4), "HMMA.16816.F16": (2, 4, 2, 2), "IMMA.16832": (4, 4, 2, 4)}

_AMD = re.compile(r"\s+(\w+)(.*?)\s*// 0*([0-9A-F]+):[ 0-9A-F]*(?:<(.+?)(?:\+0x([0-9a-f]+))?>)?")
_AMD_FUNCTION = re.compile(r"([0-9a-f]+)( <(.+)>:)")
_AMD_REGISTER = re.compile(r"\b([vsa])((\d+)\b|\[(\d+):(\d+)\])")
#: These set their first operand, and those that match the second set only a part of it, or also read it.
_AMD_WRITES = re.compile(r"v_|s_(mov|add|sub|mul|and|x?or|lsh|ashr|bfe|cselect|min|max|not)|\w+_load_|ds_read")
_AMD_UPDATES = re.compile(r"mac|dot\w*c_|dpp|sdwa|d16|writelane|swap|addk|mulk|mix[lh]|lds|cvt_\w*[fb][pf]8|op_sel")
#: A kernel starts with its thread's and its block's numbers, and pointers, in some of these.
_AMD_INPUTS = {"v0", "v1", "v2", *(f"s{each}" for each in range(20))}
#: A line of inline assembly may hold several.
_PTX = re.compile(r"(?:^\t|[;{:])\s*(?:@!?%?\w+\s+)?([a-z]\w*)((?:\.[\w:]+)*)(?=[\s;])", re.MULTILINE)


def _with_operands(
    text: str, pattern: re.Pattern[str], operands: Iterator[RegisterOperand]
) -> list[str | RegisterOperand]:
    parts: list[str | RegisterOperand] = []
    end = 0
    for match, operand in zip(pattern.finditer(text), operands, strict=True):
        parts += [text[end : match.start()], operand]
        end = match.end()
    return [*parts, text[end:]]


def _shape(opcode: str, fields: list[str]) -> tuple[list[int], int] | None:
    """For an instruction that we know: how many registers each operand is, and how many operands it writes."""
    base, *modifiers = opcode.split(".")
    ones = [1] * len(fields)
    if (is_load := bool(_LOAD.fullmatch(base))) or _STORE.fullmatch(base):
        width = max({"64": 2, "128": 4, "2": 2, "4": 4, "256": 8}.get(each, 1) for each in ["", *modifiers])
        return [1 if "[" in each else width for each in fields], int(is_load)
    if widths := next((each for name, each in _MMA.items() if opcode.startswith(name)), None):
        return [*widths, *ones], 1
    if size := re.match(r"[HQI]GMMA\.64x(\d+)x\d+\.(F16)?", opcode):
        result = int(size[1]) // (4 if size[2] else 2)
        return [result, 4, *[result] * len(fields)], 1
    if base == "CS2R":
        return [1 if "32" in modifiers else 2, *ones], 1
    if not _SCALAR.fullmatch(base) or ("64" in opcode and not base.endswith("SHF")):
        return None
    if base.endswith("IMAD") and {"WIDE", "HI"} & {*modifiers}:
        addend = max(at for at, each in enumerate(fields) if not re.fullmatch(r" !?U?P[\dT]", each))
        ones[0], ones[addend] = 1 + ("WIDE" in modifiers), 2
    is_flag = [bool(re.fullmatch(r" U?P[\dT]", each)) for each in [*fields, ""]]
    has_two = is_flag[0] if base.endswith(("LOP3", "SHFL")) else is_flag[1] and base.endswith(("IADD3", "LEA", "IMAD"))
    return ones, 1 + has_two


def _sass_operands(guard: str, opcode: str, text: str) -> Iterator[RegisterOperand]:
    yield from (RegisterOperand(flag[1], flag[2], [flag[0]], "read") for flag in _SASS_REGISTER.finditer(guard))
    fields = text.split(",")
    shape = _shape(opcode, fields)
    for at, field in enumerate(fields):
        for match in _SASS_REGISTER.finditer(field):
            kind, number = match.groups()
            access: Access = "both" if not shape or (at < shape[1] and guard) else "write" if at < shape[1] else "read"
            if number == "R":
                yield RegisterOperand(kind, number, [f"{kind}{each}" for each in range(7)], "both")
                continue
            first, ahead = int(number), field[: match.start()]
            if not kind.endswith("R"):
                width = 1
            elif field[match.end() :].startswith((".64", ".reuse.64")) or ahead.endswith(" desc["):
                width = 2
            elif not shape or "gdesc" in ahead:
                width = 8 if kind == "UR" and opcode.startswith("U") and first % 4 == 0 else min(4, first & -first or 4)
            else:
                width = 2 if kind == "UR" and "[" in ahead and ".E" in opcode else shape[0][at]
            yield RegisterOperand(kind, number, [f"{kind}{first + each}" for each in range(width)], access)


def _sass_labels(text: str) -> str:
    return _SASS_LABEL.sub(lambda label: label[1] + mark(label[2], [label[0]]), text)


def _sass_line(line: str, returns: set[int]) -> MachineLine:
    """`returns` has the addresses that follow calls. A caller puts that in a register."""
    if not (match := _SASS.fullmatch(line)):
        if line.startswith("\t//## "):
            return MachineLine([mark(line)])
        return MachineLine([_sass_labels(" ".join(line.split()))], line[:-1] if line.endswith(":") else None)
    address, guard, opcode, text = match.groups("")
    parts = _with_operands(guard + opcode + text, _SASS_REGISTER, _sass_operands(guard, opcode, text))
    base = opcode.partition(".")[0]
    is_last = not guard and opcode in ("BRA", "EXIT", "RET.REL.NODEC") and not re.search(r"P\d|,", text)
    if returns and "MOV" in opcode and (constant := re.fullmatch(r"(.*, )(0x\w+)", str(parts[-1]))):
        value = int(constant[2], 16)
        if value in returns and 0 < value - int(address[2:-2], 16) <= _CALL_BYTES:
            parts[-1] = constant[1] + mark(constant[2])
    return MachineLine(
        [mark(address), " ", *(_sass_labels(part) if isinstance(part, str) else part for part in parts)],
        targets=re.findall(r"`\((.+?)\)", text) if base not in ("BSSY", "RET") else [],
        jumps_anywhere=base in ("BRX", "BRXU", "JMX", "JMXU"),
        falls_through=not is_last,
        calls=base == "CALL",
        returns=base == "RET",
    )


def sass(text: str) -> list[str]:
    lines = []
    for number, function in enumerate(re.split(r"\n(?=\t\.section)", "\n".join(lines_of(text)))):
        returns = {int(call, 16) + _SASS_BYTES for call in re.findall(r"/\*(\w+)\*/.* CALL\.", function)}
        lines += webs.marked([_sass_line(line, returns) for line in function.split("\n")], number)
    return lines


def amdgcn(text: str) -> list[str]:
    """A branch's operand is a distance, so it is marked as the place where it leads."""
    lines = lines_of(text)
    starts = {each[3]: int(each[1], 16) for each in map(_AMD_FUNCTION.fullmatch, lines) if each}
    matches = [_AMD.fullmatch(line) for line in lines]
    goals = {
        at: f"{starts.get(each[4], 0) + int(each[5] or '0', 16):X}"
        for at, each in enumerate(matches)
        if each and each[4]
    }
    labels, functions, masks = set(goals.values()), [list[MachineLine]()], 0
    for at, (line, match) in enumerate(zip(lines, matches, strict=True)):
        if heading := _AMD_FUNCTION.fullmatch(line):
            functions.append([MachineLine([mark(heading[1]), heading[2]])])
        elif not match:
            functions[-1].append(MachineLine([line]))
        else:
            opcode, rest, address = match.groups()[:3]
            masks = max(0, masks + ("s_and_saveexec" in opcode) - (opcode + rest).startswith("s_or_b64 exec, exec"))
            parts = _with_operands(rest, _AMD_REGISTER, _amd_operands(opcode, rest, masks > 0))
            label = address if address in labels else None
            head = [mark(f"/*{address}*/", [label] if label else []), " ", opcode]
            functions[-1].append(
                MachineLine(
                    [*head, " ", mark(goals[at], [goals[at]])] if at in goals else [*head, *parts],
                    label,
                    [goals[at]] if at in goals else [],
                    jumps_anywhere=opcode.startswith(("s_setpc", "s_swappc")),
                    falls_through=opcode not in ("s_branch", "s_endpgm"),
                )
            )
    return [line for number, code in enumerate(functions) for line in webs.marked(code, number, _AMD_INPUTS)]


def _amd_operands(opcode: str, text: str, is_masked: bool) -> Iterator[RegisterOperand]:
    """While some lanes are masked, a write leaves their part of a vector register as it was."""
    writes, updates = _AMD_WRITES.match(opcode), _AMD_UPDATES.search(opcode + text)
    for match in _AMD_REGISTER.finditer(text):
        kind, first, last = match[1], int(match[3] or match[4]), int(match[3] or match[5])
        is_set = match.start() == 1 and writes and not updates and not (is_masked and kind != "s")
        access: Access = "write" if is_set else "both" if match.start() == 1 else "read"
        yield RegisterOperand(kind, match[2], [f"{kind}{each}" for each in range(first, last + 1)], access)


def mix(language: str, text: str) -> Counter[str]:
    """How often each instruction is written in a "sass", "amdgcn" or "ptx" listing, leaving out the padding."""
    lines = text.split("\n")
    if language == "ptx":
        return Counter(_ptx_kind(*each) for each in _PTX.findall(re.sub("//.*", "", text)))
    if language == "sass":
        found = (_sass_kind(each[3]) for each in map(_SASS.fullmatch, lines) if each)
    else:
        found = (re.sub(r"_e(32|64)$", "", each[1]) for each in map(_AMD.fullmatch, lines) if each)
    return Counter(each for each in found if each not in ("NOP", "s_nop", "s_code_end"))


def _sass_kind(opcode: str) -> str:
    """The width of an access matters as much as its kind."""
    base, *modifiers = opcode.split(".")
    return ".".join([base, *(each for each in modifiers if each in ("64", "128") and base.startswith(("LD", "ST")))])


def _ptx_kind(base: str, modifiers: str) -> str:
    telling = r"\.(?:global|shared|local|param|async|bulk|v\d|mma_async|f16(?:x2)?|bf16(?:x2)?|f32|f64)\b"
    return base + "".join(dict.fromkeys(re.findall(telling, modifiers)))
