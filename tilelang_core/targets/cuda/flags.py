"""Flags written for nvcc, as NVRTC spells them. One that neither knows is passed on, so that NVRTC names it."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

#: The options that take a value, as the next word or after "=", by NVRTC's name for them.
_WITH_VALUE = {
    "--define-macro": "-D",
    "--undefine-macro": "-U",
    "--include-path": "-I -isystem --system-include",
    "--ptxas-options": "-Xptxas",
    "--std": "-std",
    "--maxrregcount": "-maxrregcount",
    "--fmad": "-fmad",
    "--ftz": "-ftz",
    "--prec-div": "-prec-div",
    "--prec-sqrt": "-prec-sqrt",
    "--diag-suppress": "-diag-suppress",
    # These are for the host compiler, the linker, warnings or nvcc itself. The target decides the architecture.
    "": "-Xcompiler --compiler-options -Xcudafe -Xlinker --linker-options -Xfatbin -Xnvlink -ccbin --compiler-bindir "
    "-gencode --generate-code -arch --gpu-architecture -code --gpu-code -t --threads -Werror --Werror -L -l "
    "-cudart --cudart",
}
_NAMES = {theirs: ours for ours, others in _WITH_VALUE.items() for theirs in (ours, *others.split()) if theirs}
#: The options without a value that NVRTC lacks and does not need.
_IGNORED = re.compile(
    r"-O\d|-g|-w|-v|--verbose|--?W.+|-fPIC|--?shared|-[Ll](?!ineinfo).+|-t\d+|--?(expt-)?(relaxed-constexpr|extended-lambda)"
    r"|--?forward-unknown-.+|--?allow-unsupported-compiler|--?keep|--?res(ource)?-usage"
)


def words_of(flags: Sequence[str]) -> list[str]:
    """An entry may hold several flags, or be a path with spaces in it."""
    return [word for flag in flags for word in (shlex.split(flag) if re.match(r"[\s'\"]*-", flag) else [flag])]


def for_nvrtc(flags: Sequence[str]) -> list[str]:
    words, options = words_of(flags), list[str]()
    while words:
        word = words.pop(0)
        name, equals, value = word.partition("=")
        if name not in _NAMES:
            options += [] if _IGNORED.fullmatch(word) else [word]
            continue
        # A bare -Werror is the host compiler's, and has no value.
        if not equals and words and not (name == "-Werror" and words[0].startswith("-")):
            value = words.pop(0)
        values = value.split(",") if _NAMES[name] == "--ptxas-options" else [value]
        options += [f"{_NAMES[name]}={each}" for each in values if _NAMES[name]]
    return options
