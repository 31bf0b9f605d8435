"""The locked folder in which a model is built. It outlives a crash, so finished shards can too."""

import errno
import shutil
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

lazy from filelock import FileLock, Timeout

from unshard.containers.place import open_place
from unshard.errors import Refusal, UnshardError
from unshard.pipeline import progress, record
from unshard.pipeline.files import remove, sync
from unshard.weights.plan import Shard

SPARE_BYTES = 1 << 20


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.model = root / "model"
        self.replaced = root / "replaced"  # the old OUT, for the moment between two renames
        self.mark = root / "unfinished.json"  # on its way into OUT
        self.shared = root / "shared"  # what a cluster's workers are handed
        self._marks = root / "finished"
        self._lock = FileLock(root / "lock", thread_local=False)
        self._syncer = ThreadPoolExecutor()
        self._syncs: dict[str, Future[None]] = {}

    def acquire(self) -> None:
        if not self._try_lock():
            with progress.step("waiting"):
                while not self._try_lock():
                    time.sleep(0.1)
        self.model.mkdir(exist_ok=True)
        shutil.rmtree(self.shared, ignore_errors=True)

    def _try_lock(self) -> bool:
        self.root.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout, FileNotFoundError):  # a run that ends takes the folder with it
            self._lock.acquire(blocking=False)
        return self._lock.is_locked

    def release(self, keep_finished_shards: bool) -> None:
        if not self._lock.is_locked:
            return
        self._syncer.shutdown()
        shutil.rmtree(self.shared, ignore_errors=True)
        keep = self.replaced.exists() or (keep_finished_shards and any(self._marks.glob("*")))
        if not keep:
            for folder in (self._marks, self.model):
                shutil.rmtree(folder, ignore_errors=True)
            self.mark.unlink(missing_ok=True)
            (self.root / "lock").unlink(missing_ok=True)
            with suppress(OSError):  # a waiting run may already have made a new lock
                self.root.rmdir()
        self._lock.release()

    def resume(self, shards: list[Shard]) -> dict[str, int]:
        """Clears what earlier runs left, but for shards that they made of the same bytes."""
        wait(self._syncs.values())
        kept: dict[str, int] = {}
        for shard in shards:
            with suppress(FileNotFoundError, Refusal):
                recipe, _, checksum = (self._marks / shard.file).read_text().partition(" ")
                if recipe == shard.recipe:
                    found = record.checksums(open_place(self.model), [shard.file])
                    kept |= found if checksum == str(found[shard.file]) else {}
        for folder in (self._marks, self.model):
            folder.mkdir(exist_ok=True)
            for path in folder.iterdir():
                if path.name not in kept:
                    remove(path)
        return kept

    def mark_finished(self, file: str, recipe: str, checksum: int) -> None:
        """Once the shard is on the disk. The gate need not wait for that."""

        def sync_and_mark() -> None:
            sync(self.model / file)
            (self._marks / file).write_text(f"{recipe} {checksum}")

        self._syncs[file] = self._syncer.submit(sync_and_mark)

    def require_synced(self) -> None:
        """A disk reports a failed write only once, so a later sync would not tell."""
        for pending in self._syncs.values():
            pending.result()

    def require_space(self, needed: int) -> None:
        free = shutil.disk_usage(self.root).free
        if free < needed + SPARE_BYTES:
            message = f"The model needs {needed / 1e6:,.1f} MB; only {free / 1e6:,.1f} MB is free"
            raise OSError(errno.ENOSPC, message, str(self.root.parent))


@contextmanager
def locked(root: Path) -> Iterator[Workspace]:
    """Finished shards stay only after a failure that another try may not meet."""
    workspace, may_pass = Workspace(root), False
    try:
        workspace.acquire()
        yield workspace
    except BaseException as error:
        may_pass = (
            not isinstance(error, UnshardError) and getattr(error, "errno", 0) != errno.ENOSPC
        )
        raise
    finally:
        workspace.release(keep_finished_shards=may_pass)
