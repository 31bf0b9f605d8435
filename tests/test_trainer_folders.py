"""Which step a trainer's folder means, under which name, and which steps are left alone."""

import shutil
import tarfile

import pytest
import torch

import unshard
from tests.support import megatron_writer, sources, trainers
from tests.support.trainers import QWEN3, TRACKER, write
from unshard.containers.place import open_place
from unshard.pipeline.params import Params
from unshard.sources.standing import standing
from unshard.sources.steps import finished_steps, is_run_folder, model_name
from unshard.sources.unfinished import is_unfinished
from unshard.watching.contents import Watched

LAUNCH = "v0-20260101-120000"
LAY_OUT = {
    "verl": trainers.verl_step,
    "verl 0.9": trainers.verl_0_9_step,
    "ms-swift": lambda run, number: trainers.swift_step(run / LAUNCH, number),
    "NeMo-RL": lambda run, number: trainers.nemo_rl_step(run / "results", number),
    "slime": trainers.slime_step,
}
PARTS = {
    "verl": ["actor", "actor/dist_ckpt/.metadata", "actor/huggingface/config.json", "data.pt"],
    "verl 0.9": ["actor/model/dist_ckpt", "actor/optimizer/dist_ckpt", "actor/ckpt_contents.json"],
    "ms-swift": ["args.json", TRACKER, "iter_0000020", "iter_0000020/common.pt", "../args.json"],
    "NeMo-RL": ["policy", "policy/weights", "policy/weights/iter_0000000", "policy/tokenizer"],
    "slime": ["common.pt", "../rollout"],
}


def finished(run):
    return [step.number for step in finished_steps(open_place(run))]


def without_index(folder):
    for file in [*folder.rglob(".metadata"), *folder.rglob("metadata.json")]:
        file.unlink()


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return str(trainers.transformers_folder(tmp_path_factory.mktemp("base"), QWEN3))


@pytest.fixture(scope="module")
def latest(tmp_path_factory):
    """Step 20 of each trainer's run."""
    runs = {trainer: tmp_path_factory.mktemp("runs") / "grpo" for trainer in LAY_OUT}
    return {name: [LAY_OUT[name](run, n) for n in (5, 20)][-1] for name, run in runs.items()}


@pytest.mark.parametrize(
    ("trainer", "part"), [(name, part) for name in PARTS for part in ("..", ".", *PARTS[name])]
)
def test_any_part_means_the_step(trainer, part, latest, base):
    source = latest[trainer] / part
    planned = sources.planned(source, base=base)
    assert (planned.checkpoint.step, planned.target.exports_tokenizer) == (20, True)
    assert planned.checkpoint.place.path == str(latest[trainer])
    assert model_name(open_place(source)) == "grpo"
    found = standing(planned.source, planned.checkpoint)
    assert (found.position.step, len(found.run.positions)) == (20, 2)


@pytest.mark.parametrize("trainer", ["verl", "ms-swift", "NeMo-RL"])
def test_a_step_is_no_run(trainer, latest):
    assert finished(latest[trainer].parent) == [5, 20]
    assert finished(latest[trainer]) == [] and not is_run_folder(open_place(latest[trainer]))


@pytest.mark.parametrize("trainer", ["verl", "NeMo-RL"])
def test_the_saved_tokenizer_needs_no_base(trainer, latest):
    assert unshard.inspect(latest[trainer]).has_tokenizer


@pytest.mark.parametrize("trainer", ["verl 0.9", "NeMo-RL"])
def test_a_renamed_step_keeps_its_number(trainer, tmp_path):
    copy = LAY_OUT[trainer](tmp_path, 20).rename(tmp_path / "best")
    assert unshard.inspect(copy, no_tokenizer=True).step == 20
    assert model_name(open_place(copy)) == "best"


def test_a_later_launch_replaces_an_earlier_ones_steps(tmp_path):
    for launch, number in [(LAUNCH, 5), (LAUNCH, 20), ("v1-20260102-120000", 10)]:
        trainers.swift_step(tmp_path / launch, number)
    assert finished(tmp_path) == [5, 10]


def _untracked(step):
    write(step.parent / TRACKER, "5")
    for name in ("data.pt", "actor/ckpt_contents.json"):
        (step / name).unlink(missing_ok=True)


@pytest.mark.parametrize(
    ("trainer", "interrupt"),
    [
        ("verl", _untracked),
        ("verl", without_index),
        ("verl 0.9", _untracked),
        ("ms-swift", without_index),
        ("ms-swift", lambda step: (step / TRACKER).unlink()),
        ("ms-swift", lambda step: write(step / "model-00001-of-00002.safetensors", "")),
        ("NeMo-RL", lambda step: step.rename(step.with_name("tmp_step_20"))),
    ],
)
def test_an_unfinished_step_is_left_alone(trainer, interrupt, base, tmp_path):
    step = [LAY_OUT[trainer](tmp_path, number) for number in (5, 20)][-1]
    step = interrupt(step) or step
    assert unshard.inspect(step.parent, base=base).step == 5
    assert is_unfinished(open_place(step))
    with pytest.raises(unshard.Refusal, match="has not finished"):
        unshard.inspect(step, base=base)


def test_a_run_at_its_first_save(tmp_path):
    without_index(trainers.swift_step(tmp_path / LAUNCH, 20))
    with pytest.raises(unshard.Refusal, match="only saves that have not finished"):
        unshard.inspect(tmp_path)


def test_a_lost_step_is_not_swapped_for_an_older_one(tmp_path):
    shutil.rmtree([trainers.verl_step(tmp_path, number) for number in (5, 20)][-1])
    with pytest.raises(unshard.Refusal, match="global_step_20, the latest step, is missing"):
        unshard.inspect(tmp_path)


def test_verl_prunes_steps_and_rolls_back(tmp_path):
    steps = [trainers.verl_step(tmp_path, number) for number in (5, 30, 20)]
    shutil.rmtree(steps[0] / "actor")
    assert finished(tmp_path) == [20]
    assert any("global_step_30 was passed over" in n for n in unshard.inspect(tmp_path).notes)


def test_a_critic_is_not_taken_for_the_actor(tmp_path):
    step = trainers.verl_step(tmp_path, 20)
    shutil.copytree(step / "actor", step / "critic")
    assert unshard.inspect(step).step == 20
    with pytest.raises(unshard.Refusal, match="value head"):
        unshard.inspect(step / "critic/dist_ckpt")


def test_a_users_own_folder_in_a_step_is_not_the_step(tmp_path):
    own = trainers.verl_step(tmp_path, 20) / "mine"
    shutil.copytree(trainers.saved_in(trainers.LLAMA), own)
    assert unshard.inspect(own).architecture == "LlamaForCausalLM"


def test_verl_that_only_exports(tmp_path):
    actor = trainers.verl_step(tmp_path, 20) / "actor"
    shutil.rmtree(actor / "dist_ckpt")
    megatron_writer.write_torch_dist(actor / "dist_ckpt", [("optimizer.m", torch.zeros(2, 2))])
    write(actor / "huggingface/model.safetensors", "")
    with pytest.raises(unshard.Refusal, match=r"finished Transformers model, in .*huggingface"):
        unshard.inspect(tmp_path)


@pytest.mark.parametrize(
    ("config", "what"), [("config", "Transformers model"), ("adapter_config", "PEFT adapter")]
)
def test_ms_swift_that_only_exports(config, what, tmp_path):
    step = trainers.swift_step(tmp_path, 20)
    for file in step.glob("iter_*/*"):
        if file.name != "common.pt":
            file.unlink()
    for name in (f"{config}.json", "model.safetensors"):
        write(step / name, {})
    with pytest.raises(unshard.Refusal, match=f"only a finished {what}"):
        unshard.inspect(tmp_path)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("global_step_1/actor/model_world_size_8_rank_0.pt", "FSDP backend"),
        ("global_step_1/actor/adapter_checkpoint/mp_rank_00_adapter.pt", "holds an adapter"),
        ("step_1/policy/weights/.metadata", "DTensor backend"),
    ],
)
def test_other_backends_are_named(file, cause, tmp_path):
    write(tmp_path / file, "")
    with pytest.raises(unshard.Refusal, match=cause):
        unshard.inspect(tmp_path)


@pytest.mark.parametrize("part", ["", "iter_0000020", "iter_0000020/adapter/adapter_config.json"])
def test_miles_adapter_is_not_passed_over_for_its_base(part, base, tmp_path):
    trainers.slime_step(tmp_path, 5)
    for name in ("adapter_megatron_rank0.pt", "adapter_config.json"):
        write(tmp_path / "iter_0000020/adapter" / name, {})
    assert finished(tmp_path) == [5, 20]
    with pytest.raises(
        unshard.Refusal, match=r"LoRA step of miles.*adapter also holds it as a PEFT"
    ):
        unshard.inspect(tmp_path / part, base=base)


def test_an_earlier_adapter_gets_a_note(base, tmp_path):
    trainers.slime_step(tmp_path, 20)
    write(tmp_path / "iter_0000005/adapter/adapter_megatron_rank0.pt", "")
    assert any("iter_0000005" in note for note in unshard.inspect(tmp_path, base=base).notes)


@pytest.mark.parametrize(
    "name", ["dist_ckpt", "policy/weights", "step_3", "checkpoint-3", "global_step_3/model"]
)
def test_a_megatron_run_may_have_a_trainers_names(name, tmp_path):
    run = shutil.copytree(trainers.saved_in(QWEN3).parent, tmp_path / name)
    shutil.copytree(run / "iter_0000000", run / "iter_0000007")
    write(run / TRACKER, "7")
    assert unshard.inspect(run).step == 7


def test_a_step_in_an_archive(latest, tmp_path):
    with tarfile.open(tmp_path / "step.tar", "w") as archive:
        archive.add(latest["verl"], latest["verl"].name)
    assert unshard.inspect(tmp_path / "step.tar").step == 20


@pytest.mark.parametrize(
    ("source", "chosen"),
    [("", ["step_20"]), ("step_20/policy/weights", ["weights"]), ("tmp_step_30/policy", [])],
)
def test_what_the_watcher_takes(source, chosen, tmp_path):
    trainers.nemo_rl_step(tmp_path / "run", 20)
    trainers.nemo_rl_step(tmp_path / "run", 30).rename(tmp_path / "run/tmp_step_30")
    write(tmp_path / "params.yaml", {"watch": {"runs": {"grpo": {"source": f"run/{source}"}}}})
    watched = Watched.read(Params(tmp_path).watched["grpo"])
    assert [step.place.name for step in watched.chosen("all")] == chosen
    assert bool(watched.unfinished) == (chosen != ["weights"])
