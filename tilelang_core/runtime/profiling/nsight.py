"""Stall reasons and pipe use by line, from NVIDIA's Nsight Compute, where it is installed and allowed.

`ncu` must start the process that it watches, so the call goes to one through a file. It runs the plain kernel, built
with line information.
"""

from __future__ import annotations

import dataclasses
import importlib
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ...errors import TileError
from ..compiling.compiled import CompiledKernel
from ..trials.worker import uses_addresses
from .results import HardwareCounters, LineCounters, Place

_START = ["-P", "-m", f"{__package__}.nsight_main"]
_SECONDS, _MOST_LAUNCHES = 120, 16
_STALLS = "smsp__pcsamp_warps_issue_stalled_"
_PIPE_USE = re.compile(
    r"sm__(?:pipe_(\w+)_cycles_active|inst_executed_pipe_(lsu|xu))\.avg\.pct_of_peak_sustained_active"
)
_PIPE_NAMES = {"tensor": "tensor", "fma": "FMA", "alu": "ALU", "fp64": "FP64", "lsu": "load/store", "xu": "special"}
#: ncu gives the pipes only for a whole kernel, so a line's are told from its opcodes. The rest are the ALU's.
_OPCODES = {
    "tensor": r"\w+MMA", "FMA": r"FFMA|FMUL|FADD|IMAD|H(FMA|ADD|MUL)2", "FP64": r"D(FMA|ADD|MUL|SETP)",
    "load/store": r"LD[GSL]?|ST[GSL]?|LDSM|STSM|LDGSTS|ATOM[GS]?|REDG?|SHFL",
    "special": r"MUFU|[FI]2[FI]|FRND|POPC|FLO",
    "control": r"BRA|BSSY|BSYNC|BAR|SYNCS|WARPGROUP|DEPBAR|EXIT|NOP", "uniform": r"U\w+|S2UR|R2UR",
}  # fmt: skip
#: In nvdisasm's listing: a function, a marker whose last line is the outermost of those inlined, or an instruction.
_LISTED = re.compile(r"^\.text\.(\w+):|//## File .*line (\d+)|^\s+/\*([0-9a-f]{4,})\*/", re.MULTILINE)
#: Why ncu was refused. That does not change while a process lives, and finding out takes seconds.
_refusals: list[str] = []


def measure(kernel: CompiledKernel, bound: Mapping[str, Any]) -> HardwareCounters:
    try:
        return _measure(kernel, bound)
    except TileError as error:
        return HardwareCounters(f"No stall reasons: {error.message}.")


def _measure(kernel: CompiledKernel, bound: Mapping[str, Any]) -> HardwareCounters:
    tool = shutil.which("ncu") or shutil.which("ncu", path="/usr/local/cuda/bin")
    if tool is None:
        raise TileError("Nsight Compute (ncu) is not installed")
    if _refusals:
        raise TileError(_refusals[0])
    if uses_addresses(kernel, bound):
        raise TileError("ncu runs the kernel in another process, where the addresses that it takes mean nothing")
    reader, program = _reader(Path(tool).resolve()), kernel.program(bound)
    binary = kernel._shown.binary_with_lines().data
    places = places_of(kernel._shown.backend.disassemble(binary), kernel.source_origins)
    stored = bytearray(dataclasses.replace(program, binary=binary).to_bytes())
    with tempfile.TemporaryDirectory() as folder:
        call, report = Path(folder, "call.pt"), Path(folder, "report.ncu-rep")
        torch.save({"program": torch.frombuffer(stored, dtype=torch.uint8), "call": dict(bound)}, call)
        _run([
            tool, "--clock-control", "none", "--section", "SourceCounters", "--section", "ComputeWorkloadAnalysis",
            "--kernel-name", f"regex:^({'|'.join(places)})$", "--launch-count", str(_MOST_LAUNCHES),
            "--export", str(report), sys.executable, *_START, str(call),
        ], report)  # fmt: skip
        context = reader.load_report(str(report))
        ranges = map(context.range_by_idx, range(context.num_ranges()))
        return read([each.action_by_idx(at) for each in ranges for at in range(each.num_actions())], places)


def _reader(tool: Path) -> Any:
    """NVIDIA's module for reports. It comes with ncu, which in a CUDA toolkit is a script that starts the real one."""
    homes = [tool.parent, *sorted(tool.parents[1].glob("nsight-compute*"), reverse=True)]
    homes += sorted(Path("/opt/nvidia/nsight-compute").glob("*"), reverse=True)
    before = list(sys.path)
    sys.path += [str(home / "extras" / "python") for home in homes]
    try:
        return importlib.import_module("ncu_report")
    except ImportError:
        raise TileError("ncu's reader was not found; pip install ncu-report") from None
    finally:
        sys.path[:] = before


def _run(command: Sequence[str], report: Path) -> None:
    paths = dict.fromkeys([*filter(None, sys.path), str(Path(__file__).parents[3])])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(
        command, env=environment, text=True, errors="replace", start_new_session=True, **pipes
    ) as process:
        try:
            output = process.communicate(timeout=_SECONDS)[0]
        except subprocess.TimeoutExpired:
            raise TileError(f"ncu did not finish in {_SECONDS} s") from None
        finally:
            if process.poll() is None:  # The watched process must end too.
                os.killpg(process.pid, signal.SIGKILL)
    if "ERR_NVGPUCTRPERM" in output:
        _refusals.append("ncu is not allowed to read this GPU's counters (ERR_NVGPUCTRPERM)")
    elif "Failed to initialize the profiler" in output:
        _refusals.append("ncu cannot read this GPU's counters, as in many sandboxes (it failed to initialize)")
    if _refusals:
        raise TileError(_refusals[0])
    if process.returncode or not report.exists():
        said = re.findall(r"==ERROR== (.*)", output) or output.strip().splitlines()[-1:] or ["nothing"]
        raise TileError(f"ncu failed, and said: {said[0].rstrip('. ')}")


def places_of(listing: str, origins: Sequence[Place]) -> dict[str, dict[int, Place]]:
    """For each function of a listing with line information, the user's line of the instruction at each offset."""
    found: dict[str, dict[int, Place]] = {}
    offsets: dict[int, Place] = {}
    place: Place = (None, None)
    for function, lineno, offset in _LISTED.findall(listing):
        if function:
            offsets = found.setdefault(function, {})
        elif lineno:
            place = origins[int(lineno) - 1] if int(lineno) <= len(origins) else (None, None)
        else:
            offsets[int(offset, 16)] = place
    return found


def read(actions: Iterable[Any], places: Mapping[str, Mapping[int, Place]]) -> HardwareCounters:
    """`actions` are the launches in a report. The pipes' use is that of the one with the most samples."""
    stalls: dict[Place, Counter[str]] = defaultdict(Counter)
    instructions: dict[Place, Counter[str]] = defaultdict(Counter)
    pipes, most = {}, -1
    for action in actions:
        executed = dict(_by_address(action, "inst_executed"))
        start, offsets, samples = min(executed, default=0), places[action.name()], 0
        for address, count in executed.items():
            if count:
                instructions[offsets.get(address - start, (None, None))][_pipe(action.sass_by_pc(address))] += count
        for name in action.metric_names():
            if name.startswith(_STALLS) and not name.endswith("_not_issued"):
                for address, count in _by_address(action, name):
                    stalls[offsets.get(address - start, (None, None))][
                        name.removeprefix(_STALLS).replace("_", " ")
                    ] += count
                    samples += count
        if samples > most:
            matches = filter(None, map(_PIPE_USE.fullmatch, action.metric_names()))
            used = {match[1] or match[2]: action.metric_by_name(match[0]).as_double() / 100 for match in matches}
            pipes, most = {shown: used[name] for name, shown in _PIPE_NAMES.items() if name in used}, samples
    total = sum(each.total() for each in stalls.values())
    lines = (
        LineCounters(
            *place,
            stalls[place].total() / total,
            {reason: count / stalls[place].total() for reason, count in (+stalls[place]).most_common()},
            dict(instructions[place].most_common()),
        )
        for place in sorted(stalls, key=lambda place: (place[0] or "", place[1] or 0))
        if place[1] and stalls[place].total()
    )
    return HardwareCounters(f"Nsight Compute took {total} samples of the plain build's warps.", tuple(lines), pipes)


def _by_address(action: Any, name: str) -> Iterator[tuple[int, int]]:
    metric = action.metric_by_name(name)
    if metric is not None and metric.has_correlation_ids():
        addresses = metric.correlation_ids()
        yield from ((addresses.as_uint64(at), metric.as_uint64(at)) for at in range(metric.num_instances()))


def _pipe(instruction: str) -> str:
    opcode = re.sub(r"^\s*(@\S+\s+)?", "", instruction).split(".")[0].split(" ")[0]
    return next((pipe for pipe, pattern in _OPCODES.items() if re.fullmatch(pattern, opcode)), "ALU")
