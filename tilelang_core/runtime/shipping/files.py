"""Writes files so that a failure loses nothing."""

from __future__ import annotations

import contextlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

from ..launch.blame import at_caller


def file_path(path: str | os.PathLike[str]) -> Path:
    """`Path` alone would take "build/" for a file named build."""
    if os.fspath(path).endswith(os.sep):
        raise at_caller(f"{path} is a folder", fix="name a file inside it")
    return Path(path).expanduser()


def replace_files(contents: Mapping[Path, bytes]) -> None:
    """No file changes until all are written, and a reader sees the old one or the new one."""
    partial = {path: path.parent / f".partial-{uuid.uuid4().hex}" for path in contents}
    try:
        for path, data in contents.items():
            if path.is_dir():
                raise at_caller(f"{path} is a folder", fix="name a file inside it")
            path.parent.mkdir(parents=True, exist_ok=True)
            partial[path].write_bytes(data)
        for path in contents:
            partial[path].replace(path)
    except OSError as error:
        raise at_caller(f"{path} cannot be written: {error.strerror}") from None
    finally:
        for each in partial.values():
            with contextlib.suppress(OSError):
                each.unlink()
