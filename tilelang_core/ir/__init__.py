"""The intermediate representation: TVM's TIRx nodes and our operations on them. Private to the compiler.

Only this package (and the CPU target's call into LLVM) imports TVM.
"""

# ruff: noqa: F403
from . import dtypes, ops
from .build import *
from .nodes import *
from .numeric import apply_binary, tabulate
from .printer import Listing, listing, show
from .registry import Kind, Op, args, op_of
from .structure import MULTIPROCESSORS, Kernel, ParallelLoop, ThreadGroup
from .traverse import *
