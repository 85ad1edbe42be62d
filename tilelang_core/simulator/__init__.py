"""Runs a program on the CPU as a GPU would, and names the line that hangs, races or misreads.

`run` compiles the IR to closures (`compiler`, `statements`) that work on many threads at once (`lanes`), schedules
them (`strands`, `launch`) and checks each access (`memory`). The instructions themselves are in `models`.
"""

from .comparison import Change, first_change
from .memory.traffic import LineTraffic
from .program import STEP_LIMIT, run
from .results import LaunchRecord, Simulation

__all__ = ["STEP_LIMIT", "Change", "LaunchRecord", "LineTraffic", "Simulation", "first_change", "run"]
