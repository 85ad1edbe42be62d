"""The command `tile-workbench`, or `python -m workbench`: reports, tutorials, and a check of the installation."""

from __future__ import annotations

import argparse
import shutil
import sys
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


def _report(arguments: argparse.Namespace, rest: Sequence[str], command: argparse.ArgumentParser) -> int:
    """What can be refused is refused before the script runs."""
    script = arguments.script
    if not script.is_file() or script.suffix == ".ipynb":
        command.error(f"{script} is not a Python script")
    output = arguments.output or Path(script.with_suffix(".html").name)
    if output.suffix.lower() not in (".html", ".htm") or output.is_dir():
        command.error(f"-o needs the name of an .html file, not {output}")

    from .errors import UsageError
    from .inspection.script import report
    from .options.parsing import Options

    options = Options(
        targets=(arguments.target,) if arguments.target else (),
        code=tuple(arguments.code.replace(",", " ").split()),
        timeout=None if arguments.timeout is None else str(arguments.timeout),
        simulate=arguments.simulate,
        profile=arguments.profile,
        ncu=not arguments.no_ncu,
        trial=not arguments.no_trial,
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        return report(script, rest, options, output)
    except (UsageError, OSError) as error:
        command.error(str(error))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="tile-workbench")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("doctor", help="say what was found on this machine, and how to mend what was not")
    command.add_argument("--kernels", action="store_true", help="also check the library's kernels on this GPU")
    command = commands.add_parser("tutorials", help="copy the tutorials into a folder")
    command.add_argument("folder", nargs="?", type=Path, default=Path("tile-tutorials"), help="default: %(default)s")
    command = commands.add_parser(
        "report",
        help="run a script, and report every kernel that it calls",
        epilog="Arguments after -- go to the script. The exit status is 1 if anything failed, and 2 if no kernel ran.",
    )
    command.add_argument("script", type=Path)
    command.add_argument("-o", "--output", type=Path, metavar="FILE.html", help="default: SCRIPT's name with .html")
    command.add_argument("--target", metavar="NAME", help="for the kernels that name none")
    command.add_argument("--code", default="", metavar="NAMES", help="more listings: ptx, sass, or other targets")
    command.add_argument("--simulate", action="store_true", help="run the simulator's checks on more blocks")
    command.add_argument("--profile", action="store_true", help="show where the time goes; with no GPU, an estimate")
    command.add_argument("--no-ncu", action="store_true", help="leave Nsight Compute's stall reasons out of a profile")
    command.add_argument("--timeout", type=float, metavar="SECONDS", help="the limit of each trial run")
    command.add_argument("--no-trial", action="store_true", help="skip the trial runs")
    words = list(sys.argv[1:] if argv is None else argv)
    end = words.index("--") if "--" in words and words[0] == "report" else len(words)
    arguments = parser.parse_args(words[:end])
    if arguments.command == "report":
        parser.exit(_report(arguments, words[end + 1 :], command))
    if arguments.command == "doctor":
        from tilelang_core.__main__ import main as compiler_main

        parser.exit(compiler_main(["doctor", *["--kernels"] * arguments.kernels]))
    folder = arguments.folder
    try:
        copy_tutorials(folder)
    except OSError as error:
        parser.exit(1, f"The tutorials could not be copied to {folder}: {error.strerror}.\n")


if __name__ == "__main__":
    main()
