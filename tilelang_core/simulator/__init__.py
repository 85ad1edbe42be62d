"""Runs a program on the CPU as a GPU would, and names the line that hangs, races or misreads.

`run` compiles the IR to closures that work on many threads at once and schedules them (`engine`), and checks each
access for races (`memory`). The instructions themselves are in `models`, one file for each family.
"""

from .comparison import Change, first_change
from .memory.traffic import LineTraffic
from .program import STEP_LIMIT, run
from .results import LaunchRecord, Simulation

__all__ = ["STEP_LIMIT", "Change", "LaunchRecord", "LineTraffic", "Simulation", "first_change", "run"]
