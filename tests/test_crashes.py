"""However a run ends, OUT is absent, the old one or whole, and the next run tidies up."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import time

import psutil
import pytest

import unshard
from tests.support import sources
from tests.support.commands import background, eventually
from tests.support.sources import EXAMPLE, files_of
from unshard.pipeline.workspace import Workspace

SHARDED = {"no_parity": True, "max_shard_size": "1MB"}
FLAGS = ["--no-parity", "--max-shard-size=1MB", "--overwrite"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return sources.random_gpt(
        tmp_path_factory.mktemp("large") / "source", layers=16, hidden=256, ffn=1024
    )


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_24_kills_at_random_moments(source, tmp_path):
    (place := tmp_path / "place").mkdir()
    out, partial_folder = place / "out", place / ".out.partial"
    new = files_of(unshard.convert(source, tmp_path / "new", **SHARDED).out)
    old = files_of(unshard.convert(EXAMPLE.source, tmp_path / "old", no_parity=True).out)
    chance, killed, window = random.Random(0), 0, 1.0
    while killed < 24:
        shutil.rmtree(out, ignore_errors=True)
        if had_old := chance.random() < 0.5:
            shutil.copytree(tmp_path / "old", out)
        process = subprocess.Popen(
            ["unshard", "convert", source, out, *FLAGS], stderr=subprocess.DEVNULL
        )
        eventually(lambda p=process: partial_folder.exists() or p.poll() is not None, pause=0.002)
        time.sleep(chance.uniform(0, window))
        process.kill()
        if process.wait() == -signal.SIGKILL:
            killed += 1
        else:
            window *= 0.8
        assert not out.exists() or files_of(out) in ([old, new] if had_old else [new])
        assert files_of(unshard.convert(source, out, overwrite=True, **SHARDED).out) == new
        assert [path.name for path in place.iterdir()] == ["out"]


@pytest.mark.parametrize("changed", [False, True])
def test_finished_shards_are_kept_unless_the_source_changed(changed, tmp_path, monkeypatch):
    source = sources.random_gpt(tmp_path / "source", layers=8, layout="zarr")
    options, finish = {"max_shard_size": "20KB"}, Workspace.mark_finished

    calls = itertools.count()

    def finish_three(self, *arguments):
        if next(calls) >= 3:
            raise OSError("the file server went away")
        finish(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="went away"):
        patch.setattr(Workspace, "mark_finished", finish_three)
        unshard.convert(source, tmp_path / "out", **options)
    finished = [path.name for path in tmp_path.glob(".out.partial/finished/*")]
    times = {
        name: (tmp_path / ".out.partial" / "model" / name).stat().st_mtime_ns for name in finished
    }
    for chunk in source.glob("model_weights/*/[0-9]*") if changed else ():
        sources.rewrite_keeping_size_and_time(chunk, lambda data: data[4:] + data[:4])

    result = unshard.convert(source, tmp_path / "out", **options)
    assert result.record == unshard.convert(source, tmp_path / "fresh", **options).record
    assert {(tmp_path / "out" / name).stat().st_mtime_ns != at for name, at in times.items()} == {
        changed
    }


@pytest.mark.parametrize("no_parity", [False, True])
def test_a_shard_that_the_disk_failed_to_take_is_neither_published_nor_kept(
    no_parity, tmp_path, monkeypatch
):
    """Its pages in the cache still look right, and a second sync would succeed."""
    failures, fsync = [OSError(errno.EIO, "Input/output error")], os.fsync

    def fail_once(descriptor):
        if failures:
            raise failures.pop()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_once)
    with pytest.raises(OSError, match="Input/output error"):
        unshard.convert(EXAMPLE.source, tmp_path / "out", no_parity=no_parity)
    assert list(tmp_path.iterdir()) == []


def test_an_old_out_comes_back_after_a_crash_between_the_two_renames(tmp_path):
    unshard.convert(EXAMPLE.source, tmp_path / ".out.partial" / "replaced")
    assert unshard.convert(EXAMPLE.source, tmp_path / "out").reused


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_conversion(number, source, tmp_path):
    with background("unshard", "convert", source, "out", cwd=tmp_path) as process:
        eventually(lambda: "the weights" in process.log.read_text(), process, pause=0.01)
        children = psutil.Process(process.pid).children()
        process.send_signal(number)
        assert process.wait(30) == 130
        eventually(lambda: all(map(is_gone, children)), seconds=10)
    assert not (tmp_path / "out").exists()
    assert "Traceback" not in process.log.read_text()


@pytest.mark.services
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_server_and_no_version(number, source, tmp_path, prefect_home):
    with background("unshard", "run", source, cwd=tmp_path, env=prefect_home) as process:
        eventually(lambda: "the weights" in process.log.read_text(), process, pause=0.01)
        children = psutil.Process(process.pid).children(recursive=True)
        assert any("server" in child.cmdline() for child in children if not is_gone(child))
        process.send_signal(number)
        assert process.wait(30) in (130, -signal.SIGKILL)
        eventually(lambda: all(map(is_gone, children)), seconds=10)
    assert not list(tmp_path.glob("models/[!.]*")) and not (tmp_path / "mlflow.db").exists()
    assert "Traceback" not in process.log.read_text()
