"""The locked folder in which a model is built. It outlives a crash, so finished shards can too."""

import errno
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from unshard.containers.place import open_place
from unshard.errors import Refusal
from unshard.pipeline import progress, record
from unshard.weights.plan import Shard

SPARE_BYTES = 1 << 20


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.model = root / "model"
        self.replaced = root / "replaced"  # the old OUT, for the moment between two renames
        self._marks = root / "finished"
        self._lock = FileLock(root / "lock", thread_local=False)

    def acquire(self) -> None:
        if not self._try_lock():
            with progress.step("waiting for another run"):
                while not self._try_lock():
                    time.sleep(0.1)
        self.model.mkdir(exist_ok=True)

    def _try_lock(self) -> bool:
        self.root.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout, FileNotFoundError):  # a run that ends takes the folder with it
            self._lock.acquire(blocking=False)
        return self._lock.is_locked

    def release(self, keep_finished_shards: bool) -> None:
        if not self._lock.is_locked:
            return
        keep = self.replaced.exists() or (keep_finished_shards and any(self._marks.glob("*")))
        if not keep:
            for folder in (self._marks, self.model):
                shutil.rmtree(folder, ignore_errors=True)
            (self.root / "lock").unlink(missing_ok=True)
            with suppress(OSError):  # a waiting run may already have made a new lock
                self.root.rmdir()
        self._lock.release()

    def resume(self, shards: list[Shard], key: str) -> dict[str, int]:
        """Clears what earlier runs left, but for shards that they finished under the same `key`."""
        kept: dict[str, int] = {}
        for shard in shards:
            with suppress(OSError, Refusal):
                mark = (self._marks / shard.file).read_text()
                if mark.startswith(key):
                    found = record.checksums(open_place(self.model), [shard.file])
                    kept |= found if mark == f"{key} {found[shard.file]}" else {}
        for folder in (self._marks, self.model):
            folder.mkdir(exist_ok=True)
            for path in folder.iterdir():
                if path.name not in kept:
                    remove(path)
        return kept

    def mark_finished(self, key: str, file: str, checksum: int) -> None:
        (self._marks / file).write_text(f"{key} {checksum}")

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.root).free
        if free < needed + SPARE_BYTES:
            message = f"The model needs {needed / 1e6:,.1f} MB; only {free / 1e6:,.1f} MB is free"
            raise OSError(errno.ENOSPC, message, str(self.root.parent))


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


def copy_sharing_weights(source: Path, target: Path) -> None:
    """Weights become read-only hard links. People edit the other files, so those are copied."""

    def place(file: str, name: str) -> None:
        original, copy = Path(file).resolve(), Path(name)
        if file.endswith(".safetensors"):
            with suppress(OSError):  # another file system, or one without links
                copy.hardlink_to(original)
                copy.chmod(copy.stat().st_mode & ~0o222)
        if not copy.exists():
            shutil.copyfile(original, copy)

    shutil.copytree(source, target, copy_function=place)
