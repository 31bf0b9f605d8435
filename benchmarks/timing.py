"""Time and peak memory of a command. This process stays small, since children inherit its peak."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil


class Cost(NamedTuple):
    seconds: float
    megabytes: float  # resident, mapped pages included, summed over the command's processes


def measure(command: list, folder: Path) -> Cost:
    os.sync()  # so that nobody pays for an earlier command's writes
    done, sums = threading.Event(), [0]

    def sample(pid: int) -> None:
        while not done.wait(0.1):
            with suppress(psutil.Error):
                parent = psutil.Process(pid)
                sums.append(
                    sum(p.memory_info().rss for p in [parent, *parent.children(recursive=True)])
                )

    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), cwd=folder, stdout=log, stderr=log)
        threading.Thread(target=sample, args=[process.pid], daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        done.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            log.seek(0)
            raise SystemExit(f"{command} failed:\n{log.read().decode()[-3000:]}")
    return Cost(seconds, max(usage.ru_maxrss * 1024, *sums) / 1e6)


def timed(command: list, folder: Path, size: int) -> Cost:
    """A virtual machine hands idle memory back to its host, and whoever runs next would wait for
    it, up to twice as long. So enough for a command on `size` bytes is used just before."""
    os.sync()
    enough = min(size + (2 << 30), psutil.virtual_memory().free * 3 // 4)
    subprocess.run([sys.executable, "-c", f"import numpy; numpy.ones({enough}, 'u1')"], check=True)
    return measure(command, folder)


def files_of(path: Path) -> list[Path]:
    return [path] if path.is_file() else [file for file in path.rglob("*") if file.is_file()]


def set_cache(path: Path, warm: bool) -> None:
    for name in files_of(path):
        with name.open("rb", buffering=0) as file:
            if warm:
                buffer = bytearray(4 << 20)
                while file.readinto(buffer):
                    pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
