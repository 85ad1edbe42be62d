"""Makes `import tilelang` mean this package: in a process and its children, or in a whole environment.

Both put the folder `stand_in` first on the path. It holds a module `tilelang` that calls `alias`, and the metadata that
libraries read its version from. An installed TileLang is hidden, and never changed.
"""

from __future__ import annotations

import os
import sys
import sysconfig
from pathlib import Path

from ..errors import TileError
from . import tvm_names
from .finder import ALIAS, OURS

#: The release of TileLang whose language this is.
LANGUAGE_VERSION = "0.1.16"
_STAND_IN = str(Path(__file__).with_name("stand_in"))


def alias() -> None:
    """Make `import tilelang` and its submodules resolve to this package, here and in the processes started from now."""
    ours = sys.modules[OURS]
    if sys.modules.setdefault(ALIAS, ours) is not ours:
        raise TileError(
            f"another package named {ALIAS} was imported from {getattr(sys.modules[ALIAS], '__file__', None)}",
            fix="restart Python, and call alias() before anything imports it",
        )
    vars(ours)["__version__"] = LANGUAGE_VERSION
    tvm_names.install()
    if _STAND_IN not in sys.path:
        sys.path.insert(0, _STAND_IN)
    inherited = [each for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each not in ("", _STAND_IN)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STAND_IN, *inherited])


def main(state: str) -> int:
    """The command `switch`, with "on", "off", or "" to ask."""
    marker = Path(sysconfig.get_path("purelib"), f"{OURS}_switch.pth")
    try:
        if state == "on":
            marker.write_text(f"import sys; sys.path.insert(0, {_STAND_IN!a})\n")
        elif state == "off":
            marker.unlink(missing_ok=True)
    except OSError as error:
        print(f"{marker} cannot be changed: {error.strerror}. Use a virtual environment.", file=sys.stderr)
        return 1
    meaning = "this compiler" if marker.exists() else "upstream's TileLang, if that is installed"
    print(f"In {sys.prefix}, `import {ALIAS}` means {meaning}.")
    return 0
