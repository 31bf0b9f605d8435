"""Copying and syncing on the local disk."""

import fcntl
import os
import shutil
from pathlib import Path

FICLONE = 0x40049409  # Linux's request for a reflink; Python names it from 3.12


def copy(source: Path, target: Path) -> None:
    """A copy of its own, which takes no space where the file system has reflinks."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with source.open("rb") as original, target.open("wb") as clone:
            fcntl.ioctl(clone, FICLONE, original.fileno())
    except OSError:
        shutil.copyfile(source, target)
    sync(target)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
