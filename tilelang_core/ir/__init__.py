"""The intermediate representation: TVM's TIRx nodes and our operations on them. Private to the compiler.

Only this package (and the CPU target's call into LLVM) imports TVM.
"""

# ruff: noqa: F401, F403
from .. import scalars as dtypes
from . import intervals, ops
from .affine import Index
from .analysis import Facts, descend, divisions, is_arithmetic, is_pure, rewrite_knowing, slow_divisions
from .attributes import Attributes, layout_class
from .build import *
from .effects import *
from .nodes import *
from .numeric import apply_binary, tabulate
from .ops import if_then_else
from .options import AllocationOptions, FunctionOptions, KernelOptions, LoopOptions
from .printer import Listing, listing, show
from .registry import (
    OPERATIONS,
    Effect,
    Kind,
    Op,
    any_attr,
    args,
    attrs,
    does,
    effects_of,
    kind_of,
    may,
    op_of,
    operands,
)
from .structure import MULTIPROCESSORS, Kernel, ParallelLoop, ThreadGroup
from .traverse import *
from .verify import construct_names, constructs, verify
