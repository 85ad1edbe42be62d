"""What a profiled kernel times itself with. None of them orders memory, so the code around them stays as it was."""

from typing import Literal

from ..registry import Effect, Kind, define

READ_CLOCK = define(
    "read_clock", Kind.THREAD, "",
    "The multiprocessor's `cycles` or the device's `nanoseconds`, as a uint32 that wraps.",
    Effect.VARIES, lowered=True, unit=Literal["cycles", "nanoseconds"],
)  # fmt: skip
MULTIPROCESSOR = define(
    "multiprocessor", Kind.THREAD, "", "The number of the multiprocessor that runs this block.",
    Effect.VARIES, lowered=True,
)  # fmt: skip
AWAIT_VALUE = define(
    "await_value", Kind.THREAD, "element", "Waits for the load that fills this register, if there is one.",
    Effect.OBSERVABLE, lowered=True,
)  # fmt: skip
TALLY = define(
    "tally", Kind.THREAD, "counter:rw cycles condition",
    "Adds a uint32 to a global element or to a variable, if the condition holds. It is done where it stands.",
    Effect.OBSERVABLE, lowered=True,
)  # fmt: skip
