"""The array of 64-bit words that the threads of one launch share."""

import enum


class FrameSlot(enum.IntEnum):
    NEXT_BLOCK = 0  #: The first block that no thread has taken. It has a cache line to itself.
    STOP = 16  #: Set after a fault or an interrupt.
    BLOCKS_PER_TURN = 17
    GRID = 18  #: Three sizes.
    FAULT_LINE = 21  #: The line of the LLVM text at which the first fault was found, or 0.
    FAULT_TEXT = 22  #: The address of its description, in JSON.
    FAULT_INDEX = 23
    ARGUMENTS = 24  #: The address of each buffer, and the bits of each scalar.
