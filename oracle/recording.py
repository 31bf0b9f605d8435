"""What both recorders share: running ranks, and describing a case."""

import json
import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

SECONDS_FOR_A_CASE = 300
TEXTS = [
    "Hello world",
    "The café serves crème brûlée.",
    " leading space",
    "two  spaces and   three",
    "emoji 🙂 and 日本語",
    "line one\nline two\ttab",
    "numbers 12345 and 3.14",
    "  two leading, one trailing ",
]
_OWN_FAILURE = 3


class Failed(Exception):
    """A case could not be recorded."""


class Rejected(Failed):
    """The framework raised an error. The message ends with it."""


def write_description(folder: Path, description: dict[str, Any]) -> None:
    text = json.dumps(description, indent=1, ensure_ascii=False)
    (folder / "case.json").write_text(text + "\n", encoding="utf-8")


def run_ranks(work: Callable[[int], None], count: int, folder: Path) -> None:
    """Calls `work(rank)` inside `folder`, in `count` processes that form a gloo group.

    They are forked, so that cases share the slow imports and nothing else.
    """
    fork = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as name:
        logs = [Path(name, f"{rank}.log") for rank in range(count)]
        ranks = [
            fork.Process(target=_run_rank, args=(work, rank, count, folder, log))
            for rank, log in enumerate(logs)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + SECONDS_FOR_A_CASE
        running = {process.sentinel: rank for rank, process in enumerate(ranks)}
        try:
            while running:
                ended = wait(list(running), deadline - time.monotonic())
                if not ended:
                    raise Failed(f"No result after {SECONDS_FOR_A_CASE} seconds.")
                rank = running.pop(ended[0])
                ranks[rank].join()
                if code := ranks[rank].exitcode:
                    raise _failure(rank, code, logs[rank])
        finally:
            for process in ranks:
                process.kill()
                process.join()


def _failure(rank: int, code: int, log: Path) -> Failed:
    if code < 0:
        return Failed(f"Rank {rank} was ended by {signal.Signals(-code).name}.")
    lines = log.read_text(errors="replace").strip().splitlines()
    kind = Failed if code == _OWN_FAILURE else Rejected
    return kind("\n".join([f"Rank {rank} failed:", *lines[-16:]]))


def _run_rank(work: Callable[[int], None], rank: int, count: int, folder: Path, log: Path) -> None:
    import torch.distributed as dist  # drawing mixes needs no torch

    sys.stdout.reconfigure(line_buffering=True)
    descriptor = os.open(log, os.O_WRONLY | os.O_CREAT)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptor, stream.fileno())
    os.chdir(folder)  # so that the saved settings hold relative paths only
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), GLOO_SOCKET_IFNAME="lo")
    try:
        meeting_point = log.with_name("meeting-point").as_uri()
        dist.init_process_group("gloo", meeting_point, world_size=count, rank=rank)
        work(rank)
        dist.barrier()
    except Exception as error:
        traceback.print_exc()
        # At once, or the other ranks' lost connections would be reported in place of the cause.
        os._exit(_OWN_FAILURE if isinstance(error, Failed | OSError) else 1)
