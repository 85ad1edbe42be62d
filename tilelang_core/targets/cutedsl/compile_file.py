"""A script that compiles the generated module `kernel.py` of the current folder, and leaves a cubin and PTX there."""

import importlib
import sys


def main(options: str) -> None:
    sys.path.insert(0, "")
    module = importlib.import_module("kernel")
    module.cute.compile(module.launch, *module.EXAMPLE, options=options)


if __name__ == "__main__":
    main(sys.argv[1])
