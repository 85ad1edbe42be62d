"""Run a program with `import tilelang` meaning this package.

usage: python -m tilelang_core SCRIPT [ARGUMENT ...]
       python -m tilelang_core -m MODULE [ARGUMENT ...]
       python -m tilelang_core -c CODE [ARGUMENT ...]
       python -m tilelang_core switch on|off     make it mean this package in the whole environment, or stop that
       python -m tilelang_core doctor            what was found on this machine, and how to mend what was not
       python -m tilelang_core doctor --kernels  the same, and then the library against its references
"""

from __future__ import annotations

import linecache
import os
import runpy
import sys
import traceback
import types

from .compat import switch


def _run_code(code: str) -> None:
    """The source is registered, since kernels are made from their text."""
    linecache.cache["<command>"] = len(code), None, code.splitlines(keepends=True), "<command>"
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    exec(compile(code, "<command>", "exec", dont_inherit=True), vars(module))


def _run(first: str, rest: list[str]) -> None:
    if first not in ("-m", "-c"):
        sys.path[: 0 if sys.flags.safe_path else 1] = [os.path.dirname(os.path.realpath(first))]
    switch.alias()
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        _run_code(rest[0])
    else:
        sys.argv = [first, *rest]
        runpy.run_path(os.path.abspath(first), run_name="__main__")


def main(arguments: list[str]) -> int:
    first, *rest = arguments or [""]
    if first == "doctor" and not os.path.isfile(first):
        from .runtime import doctor

        if "--kernels" not in rest:
            return doctor.main()
        from .kernels import _trial  # It needs TVM, which the first checks must not.

        return doctor.main() or _trial.main()
    if first == "switch" and rest in ([], ["on"], ["off"]) and not os.path.isfile(first):
        return switch.main("".join(rest))
    if first in ("-h", "--help"):
        print(__doc__)
        return 0
    if not (rest if first in ("-m", "-c") else os.path.exists(first)):
        is_file = first not in ("", "switch") and first[0] != "-"
        print(f"There is no file {first}.\n" if is_file else "", __doc__, sep="", file=sys.stderr)
        return 2
    try:
        _run(first, rest)
    except Exception as error:
        frames = error.__traceback__
        while frames and (frames.tb_frame.f_globals is globals() or frames.tb_frame.f_globals is vars(runpy)):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
