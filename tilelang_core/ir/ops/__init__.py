"""Every operation of the IR, by family. `registry.define` says how to read a declaration.

Below the tile operations, a region is one thread's run of adjacent elements along the last axis.
"""

# ruff: noqa: F403
from .barriers import *
from .clocks import *
from .cp_async import *
from .mma import *
from .sparse import *
from .tcgen05 import *
from .threads import *
from .tiles import *
from .tma import *
from .values import *
from .wgmma import *
