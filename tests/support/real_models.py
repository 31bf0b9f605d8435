"""Public trained models, packed into the layouts of the training frameworks."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file

from tests.support import megatron_writer, random_models, t5x_writer

FLAN, SMOL, GPT2 = (
    "google/flan-t5-small",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
)


def download(name):
    patterns = ["model.safetensors", "*config.json", "tokenizer.json", "special_tokens_map.json"]
    patterns += ["spiece.model", "vocab.json", "merges.txt"]
    return Path(
        huggingface_hub.snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*")
    )


def download_or_skip(name):
    try:
        return download(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def _open(name):
    folder = download(name)
    tensors = {
        k.removesuffix(".weight"): t for k, t in load_file(folder / "model.safetensors").items()
    }
    return folder, json.loads((folder / "config.json").read_text()), tensors


def _padded(table, rows):
    """Padding rows are large, so that they would win the argmax if they were left in."""
    return torch.cat([table, 9 * torch.randn(rows - len(table), table.shape[1]).to(table)])


def _fused(parts, groups):
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def _t5_blocks(config):
    for stack in ("encoder", "decoder"):
        for index in range(config["num_layers"]):
            yield stack, index, f"{stack}.block.{index}.layer", 1 if stack == "encoder" else 2


def flan_as_t5x(place):
    folder, config, hf = _open(FLAN)
    arrays = {
        "token_embedder.embedding": hf["shared"],
        "decoder.logits_dense.kernel": hf["lm_head"].T,
    }
    for stack, index, of, mlp in _t5_blocks(config):
        arrays[f"{stack}.{stack}_norm.scale"] = hf[f"{stack}.final_layer_norm"]
        table = hf[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"]
        arrays[f"{stack}.relpos_bias.rel_embedding"] = table.T
        at = f"{stack}.layers_{index}"
        attentions = [("attention", "attention", "SelfAttention")]
        if stack == "decoder":
            attentions = [
                ("self_attention", "self_attention", "SelfAttention"),
                ("encoder_decoder_attention", "cross_attention", "EncDecAttention"),
            ]
        for position, (name, norm, module) in enumerate(attentions):
            arrays[f"{at}.pre_{norm}_layer_norm.scale"] = hf[f"{of}.{position}.layer_norm"]
            for kernel in ("query", "key", "value", "out"):
                arrays[f"{at}.{name}.{kernel}.kernel"] = hf[
                    f"{of}.{position}.{module}.{kernel[0]}"
                ].T
        arrays[f"{at}.pre_mlp_layer_norm.scale"] = hf[f"{of}.{mlp}.layer_norm"]
        for name in ("wi_0", "wi_1", "wo"):
            arrays[f"{at}.mlp.{name}.kernel"] = hf[f"{of}.{mlp}.DenseReluDense.{name}"].T
    t5x_writer.write_step(place, ((path, t.numpy()) for path, t in arrays.items()), "zstd")
    gin = (
        random_models.UMT5_GIN.replace("scalable_t5", "t5")
        + "seqio.SentencePieceVocabulary.extra_ids = 100\n"
    )
    (place / "config.gin").write_text(gin)
    shutil.copyfile(folder / "spiece.model", place / "sentencepiece.model")
    return place, {}


def flan_as_nemo(place):
    folder, config, hf = _open(FLAN)
    heads, scale = config["num_heads"], config["d_kv"] ** 0.5  # NeMo divides the scores by it
    embedding = _padded(hf["shared"][:32104], 32256)
    state = {"tokens_head": _padded(hf["lm_head"][:32104], 32256)}
    for stack, index, of, mlp in _t5_blocks(config):
        state[f"{stack}_embedding.word_embeddings"] = embedding
        table = hf[f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"]
        state[f"{stack}_relative_position_embedding.relative_position_embedding"] = table
        state[f"enc_dec_model.{stack}.model.final_layernorm"] = hf[f"{stack}.final_layer_norm"]
        q, k, v, o = (hf[f"{of}.0.SelfAttention.{name}"] for name in "qkvo")
        layer = {
            "self_attention.query_key_value": _fused([q * scale, k, v], heads),
            "self_attention.dense": o,
        }
        if stack == "decoder":
            q, k, v, o = (hf[f"{of}.1.EncDecAttention.{name}"] for name in "qkvo")
            layer |= {
                "inter_attention.query": q * scale,
                "inter_attention.key_value": _fused([k, v], heads),
                "inter_attention.dense": o,
            }
        for position, norm in enumerate(
            ["input", "post_attention", "post_inter_attention"][: mlp + 1]
        ):
            layer[f"{norm}_layernorm"] = hf[f"{of}.{position}.layer_norm"]
        for dense, name in [("h_to_4h", "wi_0"), ("h_to_4h_2", "wi_1"), ("4h_to_h", "wo")]:
            layer[f"mlp.dense_{dense}"] = hf[f"{of}.{mlp}.DenseReluDense.{name}"]
        state |= {
            f"enc_dec_model.{stack}.model.layers.{index}.{key}": t for key, t in layer.items()
        }
    sizes = (config[key] for key in ("num_layers", "d_model", "d_ff", "num_heads", "d_kv"))
    nemo = random_models.nemo_t5_config(*sizes, openai_gelu=True, layernorm_epsilon=1e-6) | {
        "tokenizer": {
            "num_sentinel_tokens": 100,
            "add_sentinel_tokens_first": True,
            "add_sentinel_tokens_in_reverse_order": True,
        },
        "data": {"train_ds": {"replace_bos_with_pad": True}},
    }
    pairs = ((f"enc_dec_model.{key}.weight", tensor) for key, tensor in state.items())
    megatron_writer.write_nemo(
        place, nemo, pairs, ranks=2, tokenizer=(folder / "spiece.model").read_bytes()
    )
    return megatron_writer.pack(place, place.with_suffix(".nemo")), {}


def smol_as_nemo(place):
    _, config, hf = _open(SMOL)
    state = {
        "embedding.word_embeddings": hf["model.embed_tokens"],
        "decoder.final_layernorm": hf["model.norm"],
    }
    for index in range(config["num_hidden_layers"]):
        of = f"model.layers.{index}"
        qkv = [hf[f"{of}.self_attn.{name}_proj"] for name in "qkv"]
        layer = {
            "input_layernorm": hf[f"{of}.input_layernorm"],
            "self_attention.linear_qkv": _fused(qkv, config["num_key_value_heads"]),
            "self_attention.linear_proj": hf[f"{of}.self_attn.o_proj"],
            "pre_mlp_layernorm": hf[f"{of}.post_attention_layernorm"],
            "mlp.linear_fc1": torch.cat([hf[f"{of}.mlp.gate_proj"], hf[f"{of}.mlp.up_proj"]]),
            "mlp.linear_fc2": hf[f"{of}.mlp.down_proj"],
        }
        state |= {f"decoder.layers.{index}.{key}": tensor for key, tensor in layer.items()}
    keys = (
        "num_hidden_layers",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_key_value_heads",
    )
    nemo = random_models.gpt_config(
        *(config[key] for key in keys),
        rotary_base=config["rope_theta"],
        max_position_embeddings=config["max_position_embeddings"],
        share_embeddings_and_output_weights=True,
        tokenizer={"library": "huggingface", "type": SMOL},
    )
    pairs = ((f"model.{key}.weight", tensor) for key, tensor in state.items())
    return megatron_writer.write_nemo(place, nemo, pairs, "torch_dist", ranks=3), {
        "tokenizer": SMOL
    }


def gpt2_as_megatron(place):
    folder, config, hf = _open(GPT2)
    state = {
        "embedding.word_embeddings.weight": _padded(hf["wte"], 50432),
        "embedding.position_embeddings.weight": hf["wpe"],
    }
    names = {"ln_f": "decoder.final_layernorm"}
    for index in range(config["n_layer"]):
        for theirs, ours in [
            ("ln_1", "input_layernorm"),
            ("attn.c_attn", "self_attention.linear_qkv"),
            ("attn.c_proj", "self_attention.linear_proj"),
            ("ln_2", "pre_mlp_layernorm"),
            ("mlp.c_fc", "mlp.linear_fc1"),
            ("mlp.c_proj", "mlp.linear_fc2"),
        ]:
            names[f"h.{index}.{theirs}"] = f"decoder.layers.{index}.{ours}"
    for theirs, ours in names.items():
        for kind, tensor in [("weight", hf[theirs].t()), ("bias", hf[f"{theirs}.bias"])]:
            state[f"{ours}.{kind}"] = (
                _fused(tensor.chunk(3), config["n_head"]) if "qkv" in ours else tensor
            )
    args = {
        "num_layers": config["n_layer"],
        "hidden_size": config["n_embd"],
        "num_attention_heads": config["n_head"],
        "max_position_embeddings": config["n_positions"],
        "norm_epsilon": config["layer_norm_epsilon"],
        "tensor_model_parallel_size": 2,
        "tokenizer_type": "GPT2BPETokenizer",
        "vocab_file": "/data/vocab.json",
        "merge_file": "/data/merges.txt",
    }
    shares = megatron_writer.split(state.items(), 2, gated=False)
    megatron_writer.write_rank_files(
        place, args, {f"mp_rank_{r:02d}": {"model": s} for r, s in enumerate(shares)}
    )
    for name in ("vocab.json", "merges.txt"):
        shutil.copyfile(folder / name, place / name)
    return place, {}


PACKINGS = {
    "flan-t5-small as T5X": (FLAN, flan_as_t5x),
    "flan-t5-small as NeMo, two ranks": (FLAN, flan_as_nemo),
    "SmolLM2-135M as NeMo torch_dist": (SMOL, smol_as_nemo),
    "gpt2 as Megatron-LM": (GPT2, gpt2_as_megatron),
}
