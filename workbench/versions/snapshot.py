"""What is kept of one kernel of one run, so that it can be compared with another."""

from __future__ import annotations

import contextlib
import functools
import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from tilelang_core.errors import TileError

from ..errors import user_line
from ..report import contents, listings, sources
from ..run.outcome import KernelOutcome, shown
from ..schema import Language, ListingGroup, ResourcesData
from . import machine, names, written

_MARKERS = {"ptx": names.ptx, "llvm": names.llvm, "sass": machine.sass, "amdgcn": machine.amdgcn}
#: Its lines, and the numbers of those that a kernel came from.
_File = tuple[Sequence[str], set[int]]


@dataclass(eq=False)
class MarkedText:
    lines: list[str]

    @functools.cached_property
    def shape(self) -> int:
        """Equal for texts that are the same but for names."""
        return hash(repr(names.canonical(self.lines)))


@dataclass(frozen=True)
class Compared:
    """One listing. `schema.ComparedData` says what the fields mean."""

    group: ListingGroup
    name: str
    language: Language
    text: MarkedText
    numbers: list[int] | None = None


class KernelSnapshot:
    """It holds no tensors. Its listings are made when it is first compared."""

    def __init__(
        self, outcome: KernelOutcome, values: Mapping[str, str], files: Mapping[str, _File], cell: str | None
    ) -> None:
        self.name, self.target, self.kernel = outcome.name, outcome.target, outcome.kernel
        self.parameters = {**values, **{name: shown(value) for name, value in outcome.parameters.items()}}
        self.timing, self.device, self.verdict = outcome.timing, outcome.where, _verdict(outcome)
        self.remarks = [remark.message for remark in self.kernel.remarks] if self.kernel else []
        self.is_operator = outcome.shares is not None
        self.has_failed = outcome.failure is not None or outcome.passed is False
        self.is_disassembled = False
        self._launches, self._steps, self._files, self._cell = outcome.launches, _steps(outcome), files, cell
        self._machine_code: list[tuple[Compared, Counter[str]]] = []

    @property
    def has_all_source(self) -> bool:
        """An operator's own Python is known only as a part of a cell."""
        return bool(self.sources and (self.kernel or self._cell))

    @functools.cached_property
    def identity(self) -> tuple[object, ...]:
        """Equal for runs of the same text with the same values."""
        text, key = [each.text.lines for each in self.sources], self.kernel and self.kernel.key
        return self.name, self.target, self.parameters, key, text

    @functools.cached_property
    def resources(self) -> list[ResourcesData]:
        return contents.resources(self.kernel, self._launches) if self.kernel else []

    @functools.cached_property
    def sources(self) -> list[Compared]:
        found = (
            [Compared("source", "This cell", "python", MarkedText(names.lines_of(self._cell)))] if self._cell else []
        )
        parts: dict[str, list[tuple[int, str]]] = defaultdict(list)
        for filename, (lines, linenos) in self._files.items():
            name = ("Other cells" if self._cell else "Cells") if sources.is_cell(filename) else PurePath(filename).name
            parts[name] += [(at, lines[at - 1].rstrip()) for at in written.definitions(lines, linenos)]
        for name, part in parts.items():
            if part:
                text = MarkedText([names.lines_of(line)[0] for _, line in part])
                found.append(Compared("source", name, "python", text, [at for at, _ in part]))
        return found

    @functools.cached_property
    def _users(self) -> set[str]:
        return {word for each in self.sources for line in each.text.lines for word in re.findall(r"\w+", line)}

    @functools.cached_property
    def passes(self) -> list[Compared]:
        texts: list[str] = []
        for at, step in enumerate(self._steps):
            texts.append(texts[-1] if at and step.func is self._steps[at - 1].func else step.ir)
        distinct = list(dict.fromkeys(texts))
        marker = names.temporaries(distinct, False, self._users)
        marked, runs, found = {text: MarkedText(marker(text)) for text in distinct}, Counter[str](), []
        for step, text in zip(self._steps, texts, strict=True):
            runs[step.name] += 1
            name = step.name if runs[step.name] == 1 else f"{step.name} ({runs[step.name]})"
            found.append(Compared("ir", name, "python", marked[text]))
        return found

    @functools.cached_property
    def _generated(self) -> list[tuple[Compared, Counter[str]]]:
        if self.kernel is None:
            return []
        title, language = listings.language_of(self.kernel)
        found = [self._code("code", title, language, self.kernel.kernel_source)]
        with contextlib.suppress(TileError):  # The device's compiler is not installed, or refuses the source.
            if self.kernel.target.kind == "cuda" and self.kernel.ptx:
                found.append(self._code("ptx", "PTX", "ptx", self.kernel.ptx))
        return found

    def disassemble(self) -> None:
        """Adds the machine code to the listings. That costs a disassembler's start, so it waits to be asked for."""
        if self.is_disassembled:
            return
        with contextlib.suppress(TileError):
            if self.kernel and self.kernel.target.kind in ("cuda", "hip") and (text := self.kernel.sass):
                language: Language = "sass" if self.kernel.target.kind == "cuda" else "amdgcn"
                self._machine_code = [self._code("machine", language.upper(), language, text)]
        self.is_disassembled = True

    def _code(self, group: ListingGroup, name: str, language: Language, text: str) -> tuple[Compared, Counter[str]]:
        marker = _MARKERS.get(language) or names.temporaries([text], language != "python", self._users)
        mix = Counter[str]() if group == "code" else machine.mix(language, text)
        return Compared(group, name, language, MarkedText(marker(text))), mix

    def code(self) -> list[tuple[Compared, Counter[str]]]:
        """Each listing of generated code, with its count of each instruction."""
        return [*self._generated, *self._machine_code]

    def listings(self) -> list[Compared]:
        return [*self.sources, *self.passes, *(each for each, _ in self.code())]


def snapshots_of(
    outcomes: Sequence[KernelOutcome],
    values: Mapping[str, str],
    cell: tuple[str, str] | None = None,
    is_fresh: bool = False,
) -> list[KernelSnapshot]:
    """Of one run, whose pairs had `values`. `cell` is the filename and the text of the cell that made it.

    The files of a fresh run are read as they are now, and the others' as they were when each kernel was compiled.
    """

    def files(*among: KernelOutcome) -> dict[str, _File]:
        found: dict[str, _File] = {}
        for outcome in among:
            # A kernel from the cache may have been written before the latest edit of a comment.
            then = outcome.kernel.source_files if outcome.kernel and not is_fresh else {}
            origins = [origin for step in _steps(outcome)[:1] for origin in step.listing.origins]
            for name, lineno in origins + ([user_line(outcome.failure)] if outcome.failure else []):
                if name and lineno and not (cell and name == cell[0]):
                    found.setdefault(name, (then.get(name) or linecache.getlines(name), set()))[1].add(lineno)
        return found

    # An operator has the source of all its kernels.
    return [
        KernelSnapshot(each, values, files(each) if each.kernel else files(*outcomes), cell and cell[1])
        for each in outcomes
    ]


def _steps(outcome: KernelOutcome) -> Sequence[Any]:
    return outcome.kernel.trace if outcome.kernel else getattr(outcome.failure, "trace", [])


def _verdict(outcome: KernelOutcome) -> str:
    if outcome.failure is not None:
        return type(outcome.failure).__name__
    if outcome.passed is not None:
        return "right" if outcome.passed else "wrong"
    return "partly checked" if outcome.partly else "not run" if outcome.run == "none" else "not checked"
