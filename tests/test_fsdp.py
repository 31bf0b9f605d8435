"""Megatron's FSDP formats: fixtures saved again by torch itself, and judged by their logits."""

import re
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import unshard
from tests.support import sources
from tests.support.cases import TOLERANCE, case
from unshard.containers.place import open_place
from unshard.sources import steps

MIXTRAL, GPT_OSS = "gpt-mixtral-mlm-torchdist", "gpt-gptoss-bridge"
MAMBA = "gpt-nemotronh-latent-bridge"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save(step, model, **more):
    moments = {key: {"exp_avg": torch.ones(3)} for key in model}
    state = {"model": {"module": model}, "optimizer": {"state": moments}, "checkpoint_version": 3.0}
    dcp.save(state | more, checkpoint_id=step, no_dist=True)


def megatron_run(run, model, **changes):
    args = sources.load_without_megatron(case(MIXTRAL).source / "iter_0000010" / "common.pt")[
        "args"
    ]
    vars(args).update({"ckpt_format": "fsdp_dtensor", "expert_tensor_parallel_size": 1} | changes)
    save(run / "iter_0000010", model, args=args, iteration=10)
    (run / "latest_checkpointed_iteration.txt").write_text("10")
    return run


def bridge_run(name, folder, model, **changes):
    run = sources.with_model_settings(name, folder, changes)
    (step,) = run.glob("iter_*")
    for file in [*step.glob("*.distcp"), *step.glob("*metadata*"), *step.glob("common.pt")]:
        file.unlink()
    save(step, model)
    return run


def grouped(state):
    return {re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", key): t for key, t in state.items()}


def halved(state):
    for key in [key for key in state if re.search(r"linear_fc1\.(weight|bias)", key)]:
        state[f"{key}_w"], state[f"{key}_v"] = (half.clone() for half in state.pop(key).chunk(2))
    return state


def by_rank(parts):
    return torch.cat([part.chunk(2)[rank] for rank in range(2) for part in parts])


def assert_right(name, run, tmp_path):
    result = unshard.convert(run, tmp_path / "out", **case(name).options)
    assert case(name).logit_error(result.out) <= TOLERANCE
    return result.record


def test_torch_dcp(tmp_path):
    state = sources.stored_tensors(MIXTRAL)
    run = megatron_run(
        tmp_path / "run", state, ckpt_format="torch_dcp", tensor_model_parallel_size=1
    )
    record = assert_right(MIXTRAL, run, tmp_path)
    assert (record.source_format, record.step) == ("Megatron-LM (torch_dcp)", 10)


def test_main_weights_in_halves_are_whole_at_any_split(tmp_path):
    state = {key: t.float() for key, t in sources.stored_tensors(MIXTRAL).items()}
    run = megatron_run(tmp_path / "run", halved(grouped(state)), expert_tensor_parallel_size=2)
    assert any("--dtype bfloat16" in note for note in assert_right(MIXTRAL, run, tmp_path).notes)


def test_an_unsplit_gate_repeats_for_each_of_the_experts_own_ranks(tmp_path):
    state = sources.stored_tensors(MIXTRAL)
    state |= {key: by_rank(t.chunk(2)) for key, t in state.items() if "linear_fc1.weight" in key}
    sizes = {"tensor_model_parallel_size": 1, "expert_tensor_parallel_size": 2}
    assert_right(MIXTRAL, megatron_run(tmp_path / "run", state, **sizes), tmp_path)


def test_mambas_projections_repeat_for_each_rank(tmp_path):
    state = sources.stored_tensors(MAMBA)
    for stem in [key.removesuffix(".x") for key in state if key.endswith(".x")]:
        keys = [f"{stem}.{part}" for part in ("z", "x", "B", "C", "dt")]
        state[stem] = by_rank([state.pop(key) for key in keys if key in state])
    run = bridge_run(MAMBA, tmp_path, state, tensor_model_parallel_size=2)
    assert_right(MAMBA, run, tmp_path)


def test_grouped_experts_biases_in_halves(tmp_path):
    state = halved(grouped(sources.stored_tensors(GPT_OSS)))
    assert_right(GPT_OSS, bridge_run(GPT_OSS, tmp_path, state), tmp_path)


def test_biases_that_expert_ranks_saved_over_each_other_are_refused(tmp_path):
    state = grouped(sources.stored_tensors(GPT_OSS))
    state = {key: t for key, t in state.items() if not re.search(r"bias[2-9]$", key)}
    with pytest.raises(unshard.Refusal, match="biases of only 2 of"):
        unshard.inspect(bridge_run(GPT_OSS, tmp_path, state))


def test_pipeline_stages_are_refused(tmp_path):
    state = sources.stored_tensors(MIXTRAL)
    with pytest.raises(unshard.Refusal, match="Each stage numbers its layers from 0"):
        unshard.inspect(megatron_run(tmp_path, state, pipeline_model_parallel_size=2))


def test_a_step_that_is_being_written_is_left_alone(tmp_path):
    run = megatron_run(tmp_path, sources.stored_tensors(MIXTRAL))
    later = shutil.copytree(run / "iter_0000010", run / "iter_0000020")
    (later / ".metadata").unlink()
    assert [step.number for step in steps.finished_steps(open_place(str(run)))] == [10]
    with pytest.raises(unshard.Refusal, match=r"/\.metadata is missing"):
        unshard.inspect(later)


def test_another_trainers_checkpoint_is_named_as_that(tmp_path):
    dcp.save({"lm_head.weight": torch.ones(2, 2)}, checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(unshard.Refusal, match="another trainer saved it"):
        unshard.inspect(tmp_path)
