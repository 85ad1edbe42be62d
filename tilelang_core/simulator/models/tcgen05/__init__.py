"""tcgen05 and its tensor memory, after "TensorCore 5th Generation Family Instructions" in the PTX ISA.

An instruction does its work when it is issued. Its accesses last until a wait observes them, so a program that could
tell the difference has a race, which is reported. `meanings` has the operations on whole tiles, before lowering.
"""

from . import meanings, memory, mma  # noqa: F401  Importing them registers them.
