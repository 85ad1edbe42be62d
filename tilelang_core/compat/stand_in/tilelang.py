"""Found as `tilelang` only while this folder is on the path, where `alias()` and `switch on` put it."""

import sys
from pathlib import Path

# A child process may not have been told where the compiler is.
if (_root := str(Path(__file__).parents[3])) not in sys.path:
    sys.path.append(_root)

import tilelang_core

del sys.modules[__name__]
tilelang_core.alias()
