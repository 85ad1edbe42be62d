"""Generated code for the report.

The kernel's own source is always there. The rest costs a disassembler's start or a whole compile, and space in the
notebook, so it is made only when asked for.
"""

from __future__ import annotations

from tilelang_core import JITKernel
from tilelang_core.errors import TileError

from ..schema import CodeData, Language
from . import assembly
from .sources import Sources

#: For each kind of target: the name of its language, how to highlight it, and the suffix of its files.
_LANGUAGES: dict[str, tuple[str, Language, str]] = {
    "cuda": ("CUDA", "cuda", "cu"),
    "hip": ("HIP", "hip", "hip"),
    "cutedsl": ("CuTe DSL", "python", "py"),
    "cpu": ("LLVM", "llvm", "ll"),
    "simulated": ("Program", "python", "txt"),
}
#: What the control offers. `--code` also takes any other target.
OFFERED = {
    "PTX": "ptx",
    "SASS": "sass",
    "CUDA (sm_90a)": "sm_90a",
    "CUDA (sm_80)": "sm_80",
    "HIP (gfx942)": "gfx942",
    "CuTe DSL": "cutedsl",
}
ASSEMBLIES = ("ptx", "sass")


def listings(kernel: JITKernel, wanted: list[str], sources: Sources) -> list[CodeData]:
    entries = [_source(kernel, sources)]
    for name in wanted:
        try:
            is_assembly = name in ASSEMBLIES
            entries.append(_assembly(kernel, name, sources) if is_assembly else _source(kernel.retarget(name), sources))
        except TileError as error:
            note = error.message + (f" To mend it, {error.fix}." if error.fix else "")
            label = name.upper() if name in ASSEMBLIES else name
            entries.append({"label": label, "language": "text", "filename": "", "text": "", "note": note})
    return list({entry["label"]: entry for entry in reversed(entries)}.values())[::-1]


def language_of(kernel: JITKernel) -> tuple[str, Language]:
    """The name of the language of its generated source, and how to highlight it."""
    return _LANGUAGES["simulated" if kernel.is_simulated else kernel.target.kind][:2]


def _source(kernel: JITKernel, sources: Sources) -> CodeData:
    target = kernel.target
    title, language, suffix = _LANGUAGES["simulated" if kernel.is_simulated else target.kind]
    return {
        "label": title if target.kind == "cpu" else f"{title} ({target.arch})",
        "language": language,
        "filename": f"{kernel.name}.{suffix}",
        "text": kernel.kernel_source,
        "origins": sources.lines(kernel.source_origins),
    }


def _assembly(kernel: JITKernel, name: str, sources: Sources) -> CodeData:
    """Only NVIDIA's GPUs have PTX, and only they and AMD's have machine code that we can list."""
    if kernel.target.kind == "cpu" or (kernel.target.kind == "hip" and name == "ptx"):
        kernel = kernel.retarget("cuda")
    text = kernel.ptx if name == "ptx" else kernel.sass
    language: Language = "amdgcn" if kernel.target.kind == "hip" else "ptx" if name == "ptx" else "sass"
    entry: CodeData = {
        "label": language.upper(),
        "language": language,
        "filename": f"{kernel.name}.{language}",
        "text": text or "",
        "origins": sources.lines(assembly.origins(kernel, name, text)) if text else [],
    }
    if text is None:
        tool = "llvm-objdump" if kernel.target.kind == "hip" else "nvdisasm (from the package nvidia-cuda-nvdisasm)"
        entry["note"] = (
            "This back end keeps no PTX." if name == "ptx" else f"No disassembler was found. Install {tool}."
        )
    elif kernel.target.kind == "cuda" and not entry["origins"]:
        entry["note"] = "It is not linked to the source, since a build with line information has other instructions."
    return entry
