"""Copying and syncing on the local disk."""

import fcntl
import os
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from unshard.containers.blob import write_at
from unshard.weights.write_back import STRETCH_BYTES, WriteBack
from unshard.workers import run_all

FICLONE = 0x40049409  # Linux's request for a reflink; other systems refuse it


def copy(names: Iterable[str], source: Path, target: Path) -> None:
    """Copies of their own, which take no space where the file system has reflinks."""
    run_all(partial(_copy_file, source / name, target / name) for name in names)


def _copy_file(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, target.open("wb", buffering=0) as new:
        try:
            fcntl.ioctl(new, FICLONE, original.fileno())
        except OSError:
            write_back = WriteBack()
            buffer, offset = memoryview(bytearray(STRETCH_BYTES)), 0
            while size := original.readinto(buffer):
                write_at(new.fileno(), buffer[:size], offset)
                write_back.start(new.fileno(), offset, size)
                offset += size
        os.fsync(new.fileno())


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
