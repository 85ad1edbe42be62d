"""This machine's processor, and the LLVM inside TVM that compiles for it."""

from __future__ import annotations

import functools
import hashlib
import re
import tempfile
import threading
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi
from tvm import tirx

from ...hardware.target import Target
from ..backends import Binary

_PIPELINE = "tilelang_core"
_LOCK = threading.Lock()  # TVM sets LLVM's process-wide options around each use.


@functools.cache
def host_target() -> Target:
    return Target("cpu", str(tvm.target.codegen.llvm_get_system_cpu()))


@functools.cache
def _features() -> tuple[str, ...]:
    """The processor's name is not enough: a virtual machine may hide some of its instructions."""
    found = tvm.get_global_func("tvm.codegen.llvm.GetHostCPUFeatures")()
    return tuple(sorted(f"{'+' if present.value else '-'}{name}" for name, present in found.items()))


def vector_registers() -> tuple[int, int]:
    """How many vector registers there are, and their bits."""
    known = {"+avx512f": (32, 512), "+avx": (16, 256), "+sse2": (16, 128)}
    return next((size for feature, size in known.items() if feature in _features()), (32, 128))


@functools.cache
def version() -> str:
    features = hashlib.sha256(",".join(_features()).encode()).hexdigest()[:12]
    return f"LLVM {tvm.target.codegen.llvm_version_major()} for {host_target().arch} {features}"


def _pipeline() -> tuple[Any, Any, Any]:
    """Only what gives a function TVM's calling convention."""
    sequence, transform = tvm.ir.transform.Sequential, tirx.transform
    return sequence([transform.MakePackedAPI()]), lambda: sequence([transform.LowerTVMBuiltin()]), lambda: sequence([])


tirx.register_tir_pipeline(_PIPELINE, _pipeline)


def build(text: str, *_: Any) -> Binary:
    """Vectorise and optimise a module for this processor. Each `NAME.run` in it becomes the TVM function `NAME`.

    The other arguments of a back end's `build` are for a GPU's compiler, and are ignored.
    """
    functions = {}
    for position, name in enumerate(re.findall(r"^define void @(\w+)\.run\(", text, re.MULTILINE)):
        frame = tirx.Var("frame", "int64")
        body = tirx.Evaluate(tirx.call_extern("void", f"{name}.run", frame))
        if position == 0:
            body = tirx.AttrStmt(0, "pragma_import_llvm", tvm.ir.StringImm(text), body)
        functions[name] = tirx.PrimFunc([frame], body).with_attr("global_symbol", name)
    if not functions:
        return Binary(b"")
    target = {"kind": "llvm", "mcpu": host_target().arch, "mattr": list(_features())}
    with _LOCK:
        return Binary(str(tirx.build(tvm.IRModule(functions), target, _PIPELINE).inspect_source("ll")).encode())


def _parse(data: bytes) -> Any:
    with tempfile.TemporaryDirectory() as folder:  # TVM reads LLVM modules from files only.
        path = Path(folder, "kernel.ll")
        path.write_bytes(data)
        return tvm_ffi.load_module(str(path), keep_module_alive=False)


def link(data: bytes) -> tuple[Any, dict[str, Any]]:
    """Turn an optimised module into machine code. Gives its owner, which must be kept, and its functions by name."""
    names = re.findall(r"^define .*@__tvm_ffi_(\w+)\(", data.decode(), re.MULTILINE)
    with _LOCK:
        module = _parse(data) if names else None
        return module, {name: module.get_function(name) for name in names if module}


def assembly(data: bytes) -> str:
    with _LOCK:
        return str(_parse(data).inspect_source("s")) if data else ""
