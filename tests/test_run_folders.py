"""Which save a run folder means, at which step, and under which name."""

import os
import shutil

import pytest
import torch

import unshard
from tests.support import sources
from tests.support.cases import case
from tests.support.sources import EXAMPLE
from unshard.containers.place import open_place
from unshard.sources.save_names import run_name
from unshard.sources.steps import finished_steps, latest_step

TRACKER = "latest_checkpointed_iteration.txt"
# Files in the order in which they were written, and those that count, oldest first.
RUNS = {
    "megatron": (
        ["iter_0000010/a", "iter_0000020/a", "iter_0000030/a", (TRACKER, "20\r\n")],
        ["iter_0000010", "iter_0000020"],
    ),
    "t5x": (
        ["checkpoint_9/a", "checkpoint_10/a", "checkpoint_11.orbax-checkpoint-tmp-1/a"],
        ["checkpoint_9", "checkpoint_10"],
    ),
    "orbax on a bucket": (
        ["checkpoint_0/state/a", "checkpoint_1/commit_success.txt", "checkpoint_2/state/a"],
        ["checkpoint_0", "checkpoint_1"],
    ),
    "orbax at its first save": (
        [("checkpoint_1/_CHECKPOINT_METADATA", '{"commit_timestamp_nsecs": null}')],
        [],
    ),
    "a marker": (
        ["m-step=5-last/a", "m-step=6-last/a", "m-step=6-last-unfinished"],
        ["m-step=5-last"],
    ),
    "rank folders": (
        [
            "checkpoints/mp_rank_00/m-step=5.ckpt",
            "checkpoints/mp_rank_00/m-step=6.ckpt",
            "checkpoints/m-step=6-unfinished",
        ],
        ["m-step=5.ckpt"],
    ),
    "a metric called step": (
        ["m--loss_step=1.20-step=200.nemo", "m--loss_step=2.31-step=100.nemo"],
        ["m--loss_step=2.31-step=100.nemo", "m--loss_step=1.20-step=200.nemo"],
    ),
    "saved twice": (
        ["m--loss=2.5-step=9.nemo", "m--loss=1.9-step=9.nemo"],
        ["m--loss=1.9-step=9.nemo"],
    ),
    "saved twice, the other way": (
        ["m--loss=1.9-step=9.nemo", "m--loss=2.5-step=9.nemo"],
        ["m--loss=2.5-step=9.nemo"],
    ),
    "saved twice under one name": (
        ["m--step=9.ckpt", "m--step=9-v1.ckpt", "m--step=9-last.ckpt"],
        ["m--step=9-v1.ckpt"],
    ),
    "a twin": (["m--step=9/weights/a", "m--step=9-last/weights/a"], ["m--step=9"]),
    "an archive and its .ckpt": (["m--step=9.nemo", "m--step=9.ckpt"], ["m--step=9.nemo"]),
    "the final archive": (
        ["m--step=9.ckpt", "m--step=9-last.ckpt", "m.nemo"],
        ["m--step=9.ckpt", "m.nemo"],
    ),
    "the final archive, named after the run": (
        ["checkpoints/m--step=9.ckpt", "checkpoints/run.nemo"],
        ["m--step=9.ckpt", "run.nemo"],
    ),
    "training went on after it": (
        ["m--step=9.ckpt", "m.nemo", "m--step=12.ckpt"],
        ["m--step=9.ckpt", "m.nemo", "m--step=12.ckpt"],
    ),
    "a base model beside the saves": (["base.nemo", "m--step=9.ckpt"], ["m--step=9.ckpt"]),
    "a base model above them": (["checkpoints/m--step=9.ckpt", "base.nemo"], ["m--step=9.ckpt"]),
    "a sweep": (["m--lr=1.nemo", "m--lr=2.nemo"], []),
    "no step anywhere": (
        ["m--epoch=0-consumed_samples=1600.0.nemo", "m--epoch=0-consumed_samples=800.0.nemo"],
        ["m--epoch=0-consumed_samples=800.0.nemo", "m--epoch=0-consumed_samples=1600.0.nemo"],
    ),
    "resumed from an earlier step": (
        ["m--step=10.ckpt", "m--step=30.ckpt", "m--step=20-last.ckpt"],
        ["m--step=10.ckpt", "m--step=20-last.ckpt"],
    ),
    "a better save ahead of -last": (
        ["m--step=20-last.ckpt", "m--step=30.ckpt"],
        ["m--step=20-last.ckpt", "m--step=30.ckpt"],
    ),
    "launches": (
        [
            "2026-01-01_10-00-00/checkpoints/m--step=10.ckpt",
            "2026-01-01_10-00-00/checkpoints/m--step=30.ckpt",
            "2026-01-02_09-00-00/checkpoints/m--step=20.ckpt",
            "2026-01-03_08-00-00/log.txt",
        ],
        ["m--step=10.ckpt", "m--step=20.ckpt"],
    ),
    "a launch after a resumed run": (
        ["checkpoints/m--step=10.ckpt", "2026-01-01_10-00-00/checkpoints/m--step=20.ckpt"],
        ["m--step=10.ckpt", "m--step=20.ckpt"],
    ),
    "numbered launches": (
        ["version_9/checkpoints/m--step=7.ckpt", "version_10/checkpoints/m--step=5.ckpt"],
        ["m--step=5.ckpt"],
    ),
}


def write(folder, files, seconds_apart=1):
    for index, file in enumerate(files):
        name, text = (file, "x") if isinstance(file, str) else file
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        (folder / name).write_text(text)
        os.utime(folder / name, (1e9 + index * seconds_apart,) * 2)
    return open_place(folder)


@pytest.mark.parametrize("kind", RUNS)
def test_the_saves_that_count(kind, tmp_path):
    files, wanted = RUNS[kind]
    run = write(tmp_path / "run", files)
    assert [step.place.name for step in finished_steps(run)] == wanted
    assert not wanted or latest_step(run)[0].place.name == wanted[-1]


@pytest.mark.parametrize(
    ("files", "seconds_apart"),
    [
        (["m--loss=1.0-step=9.nemo", "m--loss=2.0-step=9.nemo"], 0),
        (["m--step=9.ckpt", "x.nemo"], 1),
        (["m--step=1000-last.ckpt", "m--step=1000.ckpt", "m--step=200-last.ckpt"], 1),
    ],
)
def test_a_doubt_about_the_latest_is_a_refusal(files, seconds_apart, tmp_path):
    write(tmp_path, files, seconds_apart)
    with pytest.raises(unshard.Refusal, match="several saves that could be its latest"):
        unshard.inspect(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "llama--val_loss=0.1000-epoch=0-consumed_samples={samples}.0",
        "model_name=0--val_loss=0.10-step={before}-consumed_samples={samples}.0-last",
    ],
)
def test_nemo_2_has_the_step_that_it_stores(name, tmp_path):
    run = tmp_path / "llama"
    for step in (1000, 2000, 900):
        save = run / "2026-05-01_12-30-00" / "checkpoints"
        save /= name.format(before=step - 1, samples=8 * step)
        shutil.copytree(case("gpt-mistral-nemo2").source, save, copy_function=shutil.copyfile)
        torch.save({"global_step": step}, save / "weights" / "common.pt")
        for path in save.rglob("*"):
            os.utime(path, (1e9 + step,) * 2)
    assert [step.number for step in finished_steps(open_place(run))] == [900, 1000, 2000]
    assert (unshard.inspect(run).step, unshard.inspect(save).step) == (2000, 900)
    assert run_name(open_place(save)) == run_name(open_place(run)) == "llama"


def test_the_final_archive_is_what_gets_converted(tmp_path):
    (run := tmp_path / "gpt" / "checkpoints").mkdir(parents=True)
    shutil.copy2(case("gpt-mistral-nemo1-ckpt").source, run / "gpt--step=900.nemo")
    shutil.copy(EXAMPLE.source, run / "gpt.nemo")
    assert sources.planned(run.parent).fingerprint == sources.planned(EXAMPLE.source).fingerprint


def test_a_final_archive_that_is_passed_over_gets_a_note(tmp_path):
    write(tmp_path, ["gpt.nemo"])
    shutil.copy(EXAMPLE.source, tmp_path / "gpt--step=900.nemo")
    note = "gpt.nemo was passed over, since a numbered save is newer."
    assert unshard.inspect(tmp_path).notes == [note, *unshard.inspect(EXAMPLE.source).notes]


def test_an_orbax_step_that_was_never_committed_is_refused(tmp_path):
    run = case("t5x-byt5-orbax-ocdbt").copy_to(tmp_path).folder / "run1"
    shutil.copytree(run / "checkpoint_1000", run / "checkpoint_2000")
    (run / "checkpoint_1000" / "commit_success.txt").write_text("done")
    assert unshard.inspect(run).step == 1000
    with pytest.raises(unshard.Refusal, match="has not finished"):
        unshard.inspect(run / "checkpoint_2000" / "state")


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/x/run1/checkpoint_9/checkpoint", "run1"),
        ("/x/llama/checkpoints/iter_0000010/mp_rank_00/model_optim_rng.pt", "llama"),
        ("/x/t5-v1.1.nemo", "t5-v1.1"),
        ("/x/lr=1e-5", "lr=1e-5"),
        ("/x/mp_rank_00/megatron_t5--val_loss=5.47-step=9-last.ckpt", "megatron_t5"),
        ("/x/llama-3.1-step=9.ckpt", "llama-3.1"),
        ("/x/gpt_step=9.nemo", "gpt"),
        ("/x/gpt/train_loss_step=2.31-step=100.nemo", "gpt"),
        ("/x/gpt/version_0/checkpoints/epoch=0-step=9.ckpt", "gpt"),
    ],
)
def test_all_steps_of_a_run_share_a_name(path, name):
    assert run_name(open_place(path)) == name
