"""What users point at, and what becomes of OUT."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

import unshard
from tests.support.cases import TOLERANCE, case
from tests.support.commands import run
from tests.support.sources import EXAMPLE, files_of

OTHER = case("gpt-mistral-nemo1-ckpt")


@pytest.mark.parametrize(
    ("name", "inside"),
    [
        ("t5x-umt5", "run1/checkpoint_1000/"),
        ("t5x-umt5", "run1/checkpoint_1000/checkpoint"),
        ("t5x-umt5", "run1/config.gin"),
        ("t5x-ul2-silu-orbax", "run1/checkpoint_1000/state"),
        ("t5x-ul2-silu-orbax", "run1/checkpoint_1000/state/checkpoint"),
        ("t5x-umt5-orbax-2026", "run1/checkpoint_1000/state"),
        ("gpt-qwen2-mlm-legacy", "."),
        ("gpt-qwen2-mlm-legacy", "checkpoints/iter_0000010"),
        ("gpt-qwen2-mlm-legacy", "checkpoints/iter_0000010/mp_rank_01_001"),
        ("gpt-qwen2-mlm-legacy", "checkpoints/iter_0000010/mp_rank_01_001/model_optim_rng.pt"),
        ("gpt-llama-mlm-current", "checkpoints/iter_0000010/__0_0.distcp"),
        ("gpt-mistral-nemo2", "model/weights"),
        ("gpt-llama31-nemo1-unpacked", "model/model_weights"),
        ("gpt-mistral-nemo1-zarr", "."),
        ("nemo-t5-tp2-ckpt-gelu", "checkpoints"),
        ("nemo-t5-tp2-ckpt-gelu", "checkpoints/mp_rank_01"),
    ],
)
def test_any_part_leads_to_the_checkpoint(name, inside, converted, tmp_path):
    result = unshard.convert(
        f"{case(name).folder}/{inside}", tmp_path / "out", no_parity=True, **case(name).options
    )
    assert result.record == converted(name).record


def test_awkward_paths(converted, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    fixture = case("t5x-umt5-orbax-2026").copy_to(
        tmp_path / "my runs" / "lr=1e-5 café [1] 100% #2?"
    )
    (tmp_path / "latest").symlink_to(fixture.source / "checkpoint_1000")
    result = unshard.convert("~/latest/", "~/out put/é=1/")
    assert result.out == str(tmp_path / "out put" / "é=1")
    assert files_of(result.out) == files_of(converted(fixture.folder.name).out)


def test_a_cache_of_links_and_a_read_only_source(converted, tmp_path):
    fixture = case("t5x-t5-1-0-tied").copy_to(tmp_path)
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate([path for path in fixture.folder.rglob("*") if path.is_file()]):
        file.rename(tmp_path / "blobs" / f"{index:040x}").chmod(0o444)
        file.symlink_to(tmp_path / "blobs" / f"{index:040x}")
    before = {path: path.lstat().st_mtime_ns for path in fixture.folder.rglob("*")}
    assert (
        unshard.convert(fixture.source, tmp_path / "out").record
        == converted(fixture.folder.name).record
    )
    assert {path: path.lstat().st_mtime_ns for path in fixture.folder.rglob("*")} == before


def test_a_damaged_latest_step_is_never_swapped_for_an_older_one(tmp_path):
    fixture = case("t5x-scalable-relu-steps").copy_to(tmp_path)
    (fixture.source / "checkpoint_1000" / "checkpoint").unlink()
    with pytest.raises(unshard.Refusal, match="checkpoint_1000/checkpoint is missing"):
        unshard.inspect(fixture.source)
    with pytest.raises(unshard.Refusal, match="has not finished"):
        unshard.inspect(next(fixture.source.glob("*tmp*")))


def test_shards_hold_the_same_tensors(converted, tmp_path):
    name = "t5x-umt5"
    unshard.convert(
        case(name).source, tmp_path / "out", max_shard_size="30KB", **case(name).options
    )
    index = json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())[
        "weight_map"
    ]
    assert len(set(index.values())) > 5
    assert index.keys() == load_file(f"{converted(name).out}/model.safetensors").keys()
    assert case(name).logit_error(tmp_path / "out") <= TOLERANCE


def test_a_rerun_reuses_and_anything_else_needs_overwrite(tmp_path):
    out = tmp_path / "out"
    out.mkdir()  # empty, so as good as absent
    unproven = unshard.convert(EXAMPLE.source, out, no_parity=True)
    assert (unproven.reused, unproven.verdict.outcome) == (False, "unproven")
    assert "Unproven" in (out / "README.md").read_text()
    with pytest.raises(unshard.Refusal, match="without the proof"):
        unshard.convert(EXAMPLE.source, out)
    assert not unshard.convert(EXAMPLE.source, out, overwrite=True).reused

    moved = shutil.copy(EXAMPLE.source, tmp_path / "moved.nemo")
    assert (
        unshard.convert(moved, out).reused
        and unshard.convert(moved, out, no_parity=True).verdict.proof == "reference"
    )
    before = files_of(out)
    for source, options in [
        (OTHER.source, {}),
        (moved, {"dtype": "float32"}),
        (moved, {"tolerance": 1e-9}),
    ]:
        with pytest.raises(unshard.Refusal, match="Pass --overwrite"):
            unshard.convert(source, out, **options)
    with pytest.raises(unshard.ParityFailure):
        unshard.convert(OTHER.source, out, overwrite=True, tolerance=1e-12)
    assert files_of(out) == before
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "moved.nemo",
        "out",
        "out.report.html",
    ]


def test_a_changed_output_is_not_reused(tmp_path):
    unshard.convert(EXAMPLE.source, tmp_path / "out")
    with (tmp_path / "out" / "model.safetensors").open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(b"edited")
    with pytest.raises(unshard.Refusal, match="files have changed"):
        unshard.convert(EXAMPLE.source, tmp_path / "out")


def test_out_and_source_may_not_nest(tmp_path):
    source = case("gpt-mistral-nemo2").copy_to(tmp_path).source
    (tmp_path / "link").symlink_to(source)
    for out in (source, source / "hf", source.parent, tmp_path / "link" / "hf"):
        with pytest.raises(unshard.Refusal, match="one inside the other"):
            unshard.convert(source, out, overwrite=True)


def test_the_working_folder_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unshard.convert(OTHER.source, ".")
    unshard.convert(EXAMPLE.source, ".", overwrite=True)
    assert EXAMPLE.logit_error(Path.cwd()) <= TOLERANCE
    assert not list(tmp_path.glob(".*"))


def test_two_runs_at_one_out_do_not_mix(tmp_path):
    def attempt(fixture):
        return subprocess.run(
            [
                "unshard",
                "convert",
                fixture.source,
                tmp_path / "out",
                "--no-parity",
                "--max-shard-size=20KB",
            ],
            capture_output=True,
        ).returncode

    with ThreadPoolExecutor(4) as pool:
        codes = list(pool.map(attempt, [EXAMPLE, OTHER, EXAMPLE, OTHER]))
    assert codes in ([0, 3, 0, 3], [3, 0, 3, 0])
    assert (OTHER if codes[0] else EXAMPLE).logit_error(tmp_path / "out") <= TOLERANCE
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_full_disk_is_noticed_before_the_copy(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "needs 0.3 MB" in cli("convert", EXAMPLE.source, tmp_path / "out", code=1)
    assert list(tmp_path.iterdir()) == []


def test_a_disk_that_fills_up_later_is_a_clear_error(cli, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", full)
    for fixture in (EXAMPLE, case("nemo-t5-v11-legacy-qkv-gzip")):
        assert "No space left" in cli("convert", fixture.source, tmp_path / "out", code=1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("call", "absent"),
    [
        ("convert(source, 'out', no_parity=True)", "torch transformers prefect mlflow dvc"),
        ("inspect(source)", "torch transformers pandera pandas prefect mlflow"),
    ],
)
def test_slow_imports_are_left_out(call, absent, tmp_path):
    program = f"import sys, unshard; source = sys.argv[1]; unshard.{call}; print(*sys.modules)"
    loaded = run(sys.executable, "-c", program, EXAMPLE.source, cwd=tmp_path).stdout.split()
    assert not set(absent.split()) & set(loaded)


def test_an_out_whose_name_is_not_utf_8(converted, tmp_path):
    result = unshard.convert(EXAMPLE.source, tmp_path / os.fsdecode(b"caf\xe9"))
    assert result.verdict.outcome == "passed"
    assert files_of(result.out) == files_of(converted(EXAMPLE.folder.name).out)
