"""Faults in an adapter's conversion are caught and located, in each form that it can take."""

from dataclasses import replace
from functools import partial

import pytest
import torch

import unshard
from tests.support import adapters
from tests.support.sources import edit_json
from unshard.containers.tensor import concatenate
from unshard.pipeline import planning
from unshard.pipeline.conversion import Steps
from unshard.pipeline.options import Options
from unshard.sources.ops.attention import VALUE
from unshard.sources.ops.mlp import UP
from unshard.sources.roles import OUTPUT, Owner, Parameter, Role
from unshard.weights import merge

VALUES = Role(Owner("decoder", 1, "attention"), VALUE)
RESULTS = VALUES._replace(part=OUTPUT)
FORMS = {"merged": {}, "merged in float32": {"dtype": "float32"}, "for PEFT": {"adapter": True}}


def alpha_off_by_a_tenth(low_ranks, parameters):
    low_ranks[VALUES] = replace(low_ranks[VALUES], scale=low_ranks[VALUES].scale * 1.1)
    return "layer 1 attention"


def two_rows_of_b_swapped(low_ranks, parameters):
    (b,) = parameters[RESULTS.of("B")].pieces
    rows = [b.slice(0, 1, 2), b.slice(0, 0, 1), b.slice(0, 2, b.shape[0])]
    parameters[RESULTS.of("B")] = Parameter([concatenate(rows, 0)])
    return "layer 1 attention"


def an_adapter_left_out(low_ranks, parameters):
    del low_ranks[RESULTS], parameters[RESULTS.of("A")], parameters[RESULTS.of("B")]
    return "layer 1 attention"


def another_experts_adapter(low_ranks, parameters):
    own, other = (Role(Owner("decoder", 1, "MLP", expert), UP) for expert in (2, 3))
    parameters[own.of("B")] = parameters[other.of("B")]
    return "layer 1 MLP"


FAULTS = [alpha_off_by_a_tenth, two_rows_of_b_swapped, an_adapter_left_out, another_experts_adapter]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return adapters.on_a_bridge_fixture("gpt-qwen3moe-bridge", tmp_path_factory.mktemp("run"))


def first_fault(run, folder):
    with pytest.raises(unshard.ParityFailure) as failure:
        unshard.verify(run.adapter, folder, base=run.base)
    return next(check for check in failure.value.verdict.checks if check.fault)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault(plant, form, run, tmp_path):
    options = Options(base=str(run.base), no_parity=True, **FORMS[form])
    loaded = planning.load(planning.open_source(str(run.adapter)), options)
    inventory = loaded.checkpoint.inventory
    place = plant(inventory.adapter.low_ranks, inventory.parameters)
    Steps(load=lambda *_: loaded).run(str(run.adapter), str(tmp_path / "out"), options, tmp_path)
    found = first_fault(run, tmp_path / "out")
    assert found.block == place and (found.error or 1) > 2e-3


def test_a_fault_in_the_merge_itself(run, tmp_path, monkeypatch):
    def wrong(right, tensors, scale, *rest):
        return right(tensors, scale * (1.01 if "linear_fc2" in tensors[0].name else 1), *rest)

    monkeypatch.setattr(merge, "_merge", partial(wrong, merge._merge))
    with pytest.raises(unshard.ParityFailure, match="first difference is in layer 0 MLP"):
        unshard.convert(run.adapter, tmp_path / "out", base=run.base)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("change", [{"use_rslora": True}, {"lora_alpha": 7}], ids=str)
def test_an_edited_adapter_config(change, run, tmp_path):
    unshard.convert(run.adapter, tmp_path / "out", base=run.base, adapter=True, no_parity=True)
    edit_json(tmp_path / "out" / "adapter_config.json", **change)
    assert first_fault(run, tmp_path / "out").block == "layer 0 attention"


@pytest.mark.parametrize(
    "change",
    [{"init_lora_weights": "pissa"}, {"megatron_config": {"a": 1}}, {"peft_type": "IA3"}],
    ids=str,
)
def test_a_config_with_which_peft_does_more_is_refused(change, run, tmp_path):
    unshard.convert(run.adapter, tmp_path / "out", base=run.base, adapter=True, no_parity=True)
    edit_json(tmp_path / "out" / "adapter_config.json", **change)
    with pytest.raises(unshard.Refusal, match=f"{next(iter(change))}.*cannot be verified"):
        unshard.verify(run.adapter, tmp_path / "out", base=run.base)


def test_doras_magnitudes_left_out(tmp_path):
    _, run = adapters.recorded("dora-bridge")
    unshard.convert(run.adapter, tmp_path / "out", base=run.base, adapter=True, no_parity=True)
    edit_json(tmp_path / "out" / "adapter_config.json", use_dora=False)
    assert first_fault(run, tmp_path / "out").block == "layer 0 attention"


def test_what_peft_merges_and_saves_passes(tmp_path):
    _, run = adapters.recorded("lora-nemo2-canonical")
    base = unshard.convert(run.base, tmp_path / "base", no_parity=True).out
    unshard.convert(run.adapter, tmp_path / "peft", base=base, adapter=True, no_parity=True)
    merged = adapters.over(base, tmp_path / "peft").merge_and_unload()
    merged.to(torch.bfloat16).save_pretrained(tmp_path / "merged")
    assert unshard.verify(run.adapter, tmp_path / "merged", base=run.base).rounding_loss
