"""Every fixture converts to what its framework computed, or is refused for the right reason."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import unshard
from tests.support.cases import CONVERTIBLE, NAMES, TOLERANCE, case, load_model
from tests.support.sources import planned
from unshard.parity.reference import Reference
from unshard.parity.source_weights import SourceWeights

REFUSALS = {
    "gpt-learnedpos-swiglu-nemo1-torchdist": "learned positions` is 48",
    "nemo-t5-refuse-head-bias": "tokens_head.bias is not zero",
    "nemo-t5-refuse-learned-positions": "learned positions, RMSNorm and a gated MLP.*Blenderbot",
    "nemo-t5-refuse-linear-biases": "encoder.bias = true",
    "nemo-t5-refuse-separate-embeddings": "share_token_embeddings is false",
}


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_logits_and_token_ids_are_the_recorded_ones(name, converted):
    facts, result = case(name).facts, converted(name)
    assert (result.verdict.outcome, result.verdict.proof) == ("passed", "recorded")
    assert result.record.architecture == facts["hf_architecture"]
    assert result.record.unknown_settings == []
    assert case(name).logit_error(result.out) <= TOLERANCE

    tokenizer = transformers.AutoTokenizer.from_pretrained(result.out)
    for sample in facts["tokenizer_samples"]:
        assert tokenizer(sample["text"], add_special_tokens=False).input_ids == sample["ids"]
    special = facts["special_token_ids"]
    generation = transformers.GenerationConfig.from_pretrained(result.out)
    assert tokenizer.eos_token_id == generation.eos_token_id == special["eos"]
    assert generation.decoder_start_token_id == special.get("decoder_start")
    if "extra_id_0" in special:
        assert tokenizer.convert_tokens_to_ids("<extra_id_0>") == special["extra_id_0"]


@pytest.mark.parametrize("name", CONVERTIBLE)
def test_the_reference_computes_the_recorded_logits(name):
    checkpoint = planned(case(name).source, **case(name).options).checkpoint
    weights = SourceWeights(checkpoint.inventory.parameters, torch.device("cpu"), {})
    inputs, recorded = case(name).recording()
    assert (Reference(checkpoint.model, weights)(inputs) - recorded).abs().max() <= TOLERANCE


@pytest.mark.parametrize("name", sorted(set(NAMES) - set(CONVERTIBLE)))
def test_refusal_names_the_cause_and_leaves_nothing(name, tmp_path):
    with pytest.raises(unshard.Refusal, match=REFUSALS[name]):
        unshard.convert(case(name).source, tmp_path / "out", **case(name).options)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("name", "architecture"),
    [("t5x-umt5", "UMT5EncoderModel"), ("t5x-t5-1-0-tied", "T5EncoderModel")],
)
def test_encoder_only_gives_the_recorded_hidden_states(name, architecture, tmp_path):
    fixture = case(name)
    result = unshard.convert(
        fixture.source,
        tmp_path / "out",
        encoder_only=True,
        expect=fixture.expected,
        **fixture.options,
    )
    recorded = load_file(fixture.expected)
    with torch.no_grad():
        states = load_model(result.out)(recorded["input_ids"], recorded["attention_mask"])[0]
    real = recorded["attention_mask"].bool()
    assert result.record.architecture == architecture
    assert (states - recorded["encoder_hidden_states"])[real].abs().max() <= TOLERANCE
    assert not any("decoder" in key for key in load_file(f"{result.out}/model.safetensors"))
    assert unshard.verify(fixture.source, result.out, **fixture.options).passed
