"""Runs a right cell and then its edit, with no flag but --ref, and sees which line the second names first."""

import time
from typing import NamedTuple

from tests.mutation.judging import reference_of


class Found(NamedTuple):
    is_right: bool
    line: int | None
    text: str
    cpu_seconds: float
    seconds: float


def run(shell, bug):
    shell.user_ns["reference"] = reference_of(bug.kernel, bug.options)
    magic = "%%tile --ref reference -o result " + " ".join(f"{key}={value!r}" for key, value in bug.options.items())
    shell.run_cell(f"{magic}\n{bug.right}", cell_id=str(bug)).raise_error()
    cpu, start = time.process_time(), time.perf_counter()
    error = shell.run_cell(f"{magic}\n{bug.wrong}", cell_id=str(bug)).error_in_exec
    cpu, seconds = time.process_time() - cpu, time.perf_counter() - start
    result = shell.user_ns.pop("result")
    line = result.findings[0].lineno if result.findings else getattr(error, "lineno", None)
    return Found(line in bug.lines, line, str(result), cpu, seconds)
