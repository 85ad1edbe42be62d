"""The command `tile-workbench`, or `python -m workbench`: copies out the tutorials, and checks the installation."""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path


def copy_tutorials(folder: Path) -> None:
    """A notebook that is already there is kept, since it may hold the reader's work."""
    package = Path(__file__).parent
    home = package / "tutorials" if (package / "tutorials").is_dir() else package.parent / "notebooks"
    folder.mkdir(parents=True, exist_ok=True)
    for notebook in sorted(home.glob("*.ipynb")):
        if (copy := folder / notebook.name).exists():
            print(f"kept {copy}")
        else:
            shutil.copyfile(notebook, copy)
            print(f"wrote {copy}")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tile-workbench")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", help="say what was found on this machine, and how to mend what was not")
    command = commands.add_parser("tutorials", help="copy the tutorials into a folder")
    command.add_argument("folder", nargs="?", type=Path, default=Path("tile-tutorials"), help="default: %(default)s")
    arguments = parser.parse_args(argv)
    if arguments.command == "doctor":
        from tilelang_core import doctor

        parser.exit(doctor.main())
    folder = arguments.folder
    try:
        copy_tutorials(folder)
    except OSError as error:
        parser.exit(1, f"The tutorials could not be copied to {folder}: {error.strerror}.\n")


if __name__ == "__main__":
    main()
