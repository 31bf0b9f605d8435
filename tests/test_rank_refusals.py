"""What rank files can hold that does not convert. Each is refused by its own name."""

import pytest
import torch

import unshard
from tests.support import megatron_writer, sources
from tests.support.cases import case

MIXTRAL = "gpt-mixtral-mlm-torchdist"
KEY = "decoder.layers.0.self_attention.linear_qkv.weight"


def _make_nvfp4_tensor_in_reduce_ex(data):
    return data


class Float8Tensor:
    """Pickles as Transformer Engine's tensors do: by a method, or later by a function."""

    def __init__(self, maker=None):
        self.maker = maker or Float8Tensor._make_in_reduce_ex

    @classmethod
    def _make_in_reduce_ex(cls, data):
        return data

    def __reduce_ex__(self, protocol):
        return self.maker, (torch.zeros(4, dtype=torch.uint8),)


def rank_files(run, state, **changes):
    saved = sources.load_without_megatron(case(MIXTRAL).source / "iter_0000010" / "common.pt")
    sizes = {
        f"{kind}_parallel_size": 1 for kind in ("tensor_model", "expert_model", "expert_tensor")
    }
    args = vars(saved["args"]) | sizes | changes
    return megatron_writer.write_rank_files(run, args, {"mp_rank_00": {"model": state}})


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (Float8Tensor(), "an FP8 tensor"),
        (Float8Tensor(_make_nvfp4_tensor_in_reduce_ex), "an FP4 tensor"),
        (torch.zeros(4, dtype=torch.float8_e4m3fn), "float8_e4m3fn"),
    ],
)
def test_quantized_weights(weight, words, tmp_path):
    run = rank_files(tmp_path, sources.stored_tensors(MIXTRAL) | {KEY: weight})
    with pytest.raises(unshard.Refusal, match=f"{KEY} is {words}"):
        unshard.inspect(run)


def test_experts_in_more_pieces_than_there_are_files(tmp_path):
    run = rank_files(tmp_path, sources.stored_tensors(MIXTRAL), expert_tensor_parallel_size=2)
    with pytest.raises(unshard.Refusal, match="part of each expert was never saved"):
        unshard.inspect(run)


def test_transformer_engines_whole_layers(tmp_path):
    def rename(state):
        for key in [key for key in state if "linear_qkv" in key]:
            state[key.replace("linear_qkv", "layernorm_qkv")] = state.pop(key)

    source = sources.random_gpt(tmp_path / "source", rename, transformer_engine=True)
    with pytest.raises(unshard.Refusal, match="Transformer Engine's whole layers"):
        unshard.inspect(source)
