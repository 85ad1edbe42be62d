"""The process that Nsight Compute watches. It launches a stored call once: `python -m ... FILE`."""

from __future__ import annotations

import sys

import torch

from ..launch.executable import Executable
from ..launch.plan import Program


def main(path: str) -> None:
    stored = torch.load(path)
    Executable(Program.from_bytes(stored["program"].numpy().tobytes())).run(stored["call"])
    torch.cuda.synchronize()


if __name__ == "__main__":
    main(sys.argv[1])
