"""Random models with real ones' settings: the writer on GPT-OSS's stacks, and the gate on all."""

import gzip
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import unshard
from benchmarks.cases import CASES
from benchmarks.widths import GPT_OSS_20B, NEMOTRON_H_8B
from tests.support import megatron_writer, random_bridge, sources
from unshard.containers import strided
from unshard.containers.tensor import Tensor
from unshard.weights import writer

SMALL = {"hidden_size": 48, "vocab_size": 320, "ffn_hidden_size": 40, "moe_ffn_hidden_size": 32}
MODEL = GPT_OSS_20B | SMALL | {"num_attention_heads": 8, "kv_channels": 8, "num_moe_experts": 5}
STATE = dict(random_bridge.state(MODEL))


def bridge_run(folder, model=MODEL, change=lambda key, tensor: tensor):
    state = ((key, change(key, tensor)) for key, tensor in random_bridge.state(model))
    tokenizer = random_bridge.byte_level_tokenizer(300, 43)
    return megatron_writer.write_bridge(folder, model, state, tokenizer)


def gzip_zarr_run(folder):
    """Of two ranks."""
    step = bridge_run(folder / "plain") / "iter_0000000"
    megatron_writer.write_zarr(run := folder / "zarr", STATE.items(), ranks=2)
    shutil.copy(step / "run_config.yaml", run)
    for chunk in run.glob("*/[0-9]*"):
        chunk.write_bytes(gzip.compress(chunk.read_bytes()))
    for about in run.glob("*/.zarray"):
        sources.edit_json(about, compressor={"id": "gzip", "level": 1})
    return run


def rank_files_run(folder):
    only_bridge = ("share_embeddings_and_output_weights", "yarn_rotary_scaling_factor")
    args = {key: value for key, value in MODEL.items() if key not in only_bridge} | {
        "position_embedding_type": "rope",
        "tensor_model_parallel_size": 2,
        "pipeline_model_parallel_size": 1,
        "padded_vocab_size": MODEL["vocab_size"],
        "max_position_embeddings": MODEL["seq_length"],
        "group_query_attention": True,
        "quick_geglu": True,
        "norm_epsilon": MODEL["layernorm_epsilon"],
        "untie_embeddings_and_output_weights": False,
    }
    shares = megatron_writer.split(STATE.items(), 2)
    models = {
        f"mp_rank_{rank:02d}": {"model": share, "checkpoint_version": 3.0}
        for rank, share in enumerate(shares)
    }
    return megatron_writer.write_rank_files(folder, args, models)


def stack(name):
    keys = (f"decoder.layers.1.mlp.experts.local_experts.{e}.{name}" for e in range(5))
    return torch.stack([STATE[key] for key in keys]).transpose(1, -1)


def alternated(halves):
    return torch.stack(halves.chunk(2, -1), -1).flatten(-2)


@pytest.mark.parametrize(
    ("band_bytes", "dtype"), [(1 << 20, "bfloat16"), (1000, "float16"), (1000, "float32")]
)
@pytest.mark.parametrize("write", [bridge_run, gzip_zarr_run, rank_files_run])
def test_every_container_gives_the_stacks(write, band_bytes, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "TRANSPOSE_BYTES", band_bytes)
    monkeypatch.setattr(writer, "COMPUTE_BYTES", 300)
    source, out = write(tmp_path / "source"), tmp_path / "out"
    unshard.convert(source, out, dtype=dtype, no_parity=True, no_tokenizer=True)
    found = load_file(out / "model.safetensors")
    for name, wanted in {
        "gate_up_proj": alternated(stack("linear_fc1.weight")),
        "gate_up_proj_bias": alternated(stack("linear_fc1.bias")),
        "down_proj": stack("linear_fc2.weight"),
        "down_proj_bias": stack("linear_fc2.bias"),
    }.items():
        assert torch.equal(
            found[f"model.layers.1.mlp.experts.{name}"], wanted.to(getattr(torch, dtype))
        )


def test_experts_are_read_one_at_a_time_and_as_they_are_stored(tmp_path, monkeypatch):
    source, shapes, read = bridge_run(tmp_path / "source"), [], Tensor.read

    def noted(tensor):
        if "experts.linear_fc1.weight" in tensor.name:
            shapes.append(tensor.shape)
        return read(tensor)

    monkeypatch.setattr(Tensor, "read", noted)
    unshard.convert(source, tmp_path / "out", no_parity=True, no_tokenizer=True)
    assert shapes == [(2, 32, 48)] * 10


@pytest.mark.parametrize("shape", [(300, 77), (2, 300, 77), (3, 40, 1024), (2, 2, 70, 90)])
def test_a_transposed_copy_in_bands_is_whole(shape):
    source = np.random.default_rng(0).integers(1 << 16, size=shape, dtype=np.uint16).T
    target = np.zeros(source.shape, source.dtype)
    strided.copy(source, target)
    assert np.array_equal(target, source)


@pytest.mark.parametrize("case", [c for c in CASES if c.model == "bridge"], ids=lambda c: c.name)
def test_the_benchmarks_real_settings_pass_the_gate(case, tmp_path):
    model = case.sizes | SMALL | {"num_moe_experts": 16, "num_attention_heads": 8}
    assert unshard.convert(bridge_run(tmp_path / "source", model), tmp_path / "out").verdict.passed


def test_mamba_with_a_steep_decay_passes(tmp_path):
    """Transformers' scan subtracts large sums, so only the repeat in float64 agrees."""

    def steepen(key, tensor):
        return tensor + 6 if key.endswith("A_log") else tensor * (10 if key.endswith(".dt") else 1)

    model = NEMOTRON_H_8B | SMALL | {"mamba_head_dim": 4, "mamba_state_dim": 16}
    source = bridge_run(tmp_path / "source", model, steepen)
    assert unshard.convert(source, tmp_path / "out").verdict.passed
