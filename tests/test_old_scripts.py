"""The command lines of the stand-alone scripts, with configs as people write them."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support import sources
from tests.support.cases import TOLERANCE, case, load_model
from tests.support.commands import run

TYPED = """\ufeff{{\r
  // copied from a hub model, then edited\r
  "model_type": "{model_type}", "feed_forward_proj": "gated-gelu",\r
  "vocab_size": 32128, "decoder_start_token_id": 0, "layer_norm_epsilon": {epsilon},\r
  {sizes}, /* ours */\r
}}\r
"""


def typed_config(folder, like, epsilon="1e-5", **changes):
    right = json.loads((like / "config.json").read_text())
    keys = ("d_model", "d_ff", "d_kv", "num_heads", "num_layers", "num_decoder_layers")
    sizes = {key: right[key] for key in keys} | changes
    text = TYPED.format(model_type="t5", epsilon=epsilon, sizes=json.dumps(sizes)[1:-1])
    (folder / "my config.json").write_bytes(text.encode())
    return folder / "my config.json", sizes


@pytest.fixture
def convert(cli):
    return lambda *arguments, code=0: cli("convert", *arguments, code=code)


@pytest.mark.parametrize(
    "flags",
    [[], ["--fix_qkv"], ["--fix_qkv", "--checkpoint_version", "3.0"], ["--checkpoint_version=1.0"]],
)
def test_nemo_t5(flags, convert, converted, tmp_path):
    fixture, out = case("nemo-t5-geglu-tied"), tmp_path / "out"
    config, sizes = typed_config(tmp_path, Path(converted("nemo-t5-geglu-tied").out))
    said = convert(
        *("--nemo_model_path", fixture.source, "--hf_config_path", config, "--output_path", out),
        *("--hf_model_path", "never/needed", "--hidden_size", sizes["d_model"]),
        *("--num_heads", sizes["num_heads"], "--kv_dim", sizes["d_kv"], *flags),
    )
    assert fixture.logit_error(out) <= TOLERANCE
    assert all(
        f"{key} in the given" in said
        for key in ("vocab_size", "feed_forward_proj", "decoder_start_token_id")
    )


def test_nemo_t5_checkpoint_version_1(convert, tmp_path):
    source = sources.reordered_by_channel("nemo-t5-geglu-tied", tmp_path / "source")
    convert(
        "--nemo_model_path",
        source,
        "--output_path",
        tmp_path / "out",
        "--fix_qkv",
        "--checkpoint_version",
        "1.0",
    )
    assert case("nemo-t5-geglu-tied").logit_error(tmp_path / "out") <= TOLERANCE


def test_the_model_path_supplies_a_missing_tokenizer(convert, tmp_path):
    fixture = case("nemo-t5-ul2-ckpt-hf-tokenizer")
    convert(
        "--nemo_model_path",
        fixture.source,
        "--hf_model_path",
        fixture.options["tokenizer"],
        "--output_path",
        tmp_path / "out",
    )
    assert fixture.logit_error(tmp_path / "out") <= TOLERANCE
    assert (tmp_path / "out" / "tokenizer.json").exists()


def test_sizes_that_contradict_are_refused_by_name(convert, converted, tmp_path):
    config, _ = typed_config(tmp_path, Path(converted("nemo-t5-geglu-tied").out), d_ff=99)
    source = case("nemo-t5-geglu-tied").source
    said = convert(
        "--nemo_model_path",
        source,
        "--hf_config_path",
        config,
        "--kv_dim=64",
        "--output_path",
        tmp_path / "out",
        code=3,
    )
    assert "d_ff in the given config.json is 99" in said and "--kv_dim is 64" in said
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        (None, torch.bfloat16),
        ("32", torch.float32),
        ("16", torch.float16),
        ("16-mixed", torch.float16),
        ("bf16", torch.bfloat16),
        ("bf16-mixed", torch.bfloat16),
    ],
)
def test_nemo_mistral(precision, dtype, convert, tmp_path):
    fixture, out = case("gpt-mistral-nemo1-torchdist"), tmp_path / "out"
    flags = ["--precision", precision] if precision else []
    convert(
        "--input_name_or_path",
        fixture.source,
        "--output_path",
        out,
        "--hf_model_name",
        "mistralai/Mistral-7B-v0.1",
        *flags,
    )
    assert {tensor.dtype for tensor in load_file(out / "model.safetensors").values()} == {dtype}
    assert fixture.logit_error(out) <= TOLERANCE


def test_t5x_takes_the_activation_from_the_config(converted, tmp_path):
    fixture, out = case("t5x-mt5-no-gin"), tmp_path / "out"
    config, _ = typed_config(tmp_path, Path(converted("t5x-mt5-no-gin").out), epsilon="1e-6")
    run(
        "unshard",
        "convert",
        "--t5x_checkpoint_path",
        fixture.source,
        "--config_file",
        config,
        "--pytorch_dump_path",
        out,
    )
    assert fixture.logit_error(out) <= TOLERANCE
    assert not (out / "tokenizer.json").exists()


@pytest.mark.parametrize(
    "flags", [["--scalable_attention"], ["--scalable_attention", "--is_encoder_only"], []]
)
def test_t5x_umt5(flags, convert, converted, tmp_path):
    fixture, out = case("t5x-umt5"), tmp_path / "out"
    config, _ = typed_config(
        tmp_path, Path(converted("t5x-umt5").out)
    )  # the gin wins over its epsilon
    convert(
        f"--t5x_checkpoint_path={fixture.source}/checkpoint_1000",
        "--config_file",
        config,
        "--pytorch_dump_path",
        out,
        *flags,
    )
    if "--is_encoder_only" in flags:
        recorded = load_file(fixture.expected)
        states = load_model(out)(recorded["input_ids"], recorded["attention_mask"])[0]
        assert (states - recorded["encoder_hidden_states"])[
            recorded["attention_mask"].bool()
        ].abs().max() <= TOLERANCE
    else:
        assert fixture.logit_error(out) <= TOLERANCE


def test_the_main_help_does_not_show_them(cli):
    said = cli("convert", "--help")
    assert "--max-shard-size" in said and not any(
        word in said for word in ("_path", "given", "fallback")
    )
