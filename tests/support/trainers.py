"""The trainers' folders, laid out around the weights of the fixtures."""

import argparse
import json
import shutil

import torch
import yaml

from tests.support.cases import case
from unshard.sources.megatron import provider

TRACKER = "latest_checkpointed_iteration.txt"
LLAMA, QWEN3 = "gpt-llama-bridge-08", "gpt-qwen3-bridge"
_FUNCTIONS = ("_target_", "_builder_", "activation_func", "transformer_layer_spec")
_AROUND_THE_LAYERS = (
    *("position_embedding_type", "share_embeddings_and_output_weights", "seq_length", "vocab_size"),
    *("rotary_base", "rotary_percent", "rope_scaling", "rope_scaling_factor"),
    "make_vocab_size_divisible_by",
)


def _config(model_type, layers, hidden, width, groups, epsilon, vocabulary, **others):
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": 4,
        "num_key_value_heads": groups,
        "rms_norm_eps": epsilon,
        "vocab_size": vocabulary,
        "max_position_embeddings": 256,
        "rope_theta": 1e6,
    } | others


# For the fixtures that did not start from a Transformers model.
_CONFIGS = {
    QWEN3: _config("qwen3", 3, 40, 56, 2, 1e-6, 384, head_dim=16, tie_word_embeddings=True),
    "gpt-qwen3moe-bridge": _config("qwen3_moe", 2, 32, 80, 2, 1e-6, 352, head_dim=12)
    | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
    | {"norm_topk_prob": True},
    "gpt-qwen2moe-mlm": _config("qwen2_moe", 2, 32, 48, 4, 1e-6, 384)
    | {"num_experts": 6, "num_experts_per_tok": 4, "moe_intermediate_size": 12}
    | {"shared_expert_intermediate_size": 48, "sliding_window": 8, "use_sliding_window": False},
    "gpt-yarn-mlm": _config("llama", 2, 32, 48, 2, 1e-5, 384, head_dim=16, rope_theta=1e4)
    | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "gpt-mixtral-presoftmax-nemo2": _config("mixtral", 2, 32, 24, 2, 1e-5, 384)
    | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt-deepseek-v2-lite-mlm": _config("deepseek_v2", 3, 32, 48, 4, 1e-6, 384, rope_theta=1e4)
    | {"kv_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 12}
    | {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 12}
    | {"n_shared_experts": 2, "first_k_dense_replace": 1, "max_position_embeddings": 163840}
    | {"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1}
    | {
        "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}
        | {"mscale": 0.707, "mscale_all_dim": 0.707}
    },
}


def write(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content if isinstance(content, str) else json.dumps(content))


def saved_in(name):
    (index,) = case(name).source.rglob(".metadata")
    return index.parent


def transformers_folder(folder, name, **changes):
    """The config and the tokenizer, without weights."""
    if (saved_in(name) / "tokenizer/tokenizer_config.json").exists():
        shutil.copytree(saved_in(name) / "tokenizer", folder, dirs_exist_ok=True)
    write(folder / "config.json", (_CONFIGS.get(name) or case(name).facts["hf_config"]) | changes)
    return folder


def weights(folder, name, args=None):
    """With no settings but `args`."""
    left_out = shutil.ignore_patterns("*.yaml", "*.pt", "tokenizer")
    shutil.copytree(saved_in(name), folder, ignore=left_out)
    index = folder / ".metadata"
    # Newer releases keep the common state in an item, which would win over common.pt.
    index.write_bytes(index.read_bytes().replace(b"common_state/shard", b"former_state/shard"))
    torch.save({"args": argparse.Namespace(**args)} if args else {}, folder / "common.pt")
    return folder


def dumped(name, only_layers=False):
    """The settings as verl writes them to transformer_config.json."""
    config = yaml.safe_load((saved_in(name) / "run_config.yaml").read_text())["model"]
    left_out = _FUNCTIONS + (_AROUND_THE_LAYERS if only_layers else ())
    return {key: value for key, value in provider.flatten(config).items() if key not in left_out}


def verl_step(run, number, name=QWEN3, has_dump=True, **config):
    """As up to 0.8."""
    actor = run / f"global_step_{number}/actor"
    weights(actor / "dist_ckpt", name)
    transformers_folder(actor / "huggingface", name, **config)
    if has_dump:
        write(actor / "transformer_config.json", dumped(name, only_layers=True))
    write(actor.parent / "data.pt", "")
    write(run / TRACKER, str(number))
    return actor.parent


def verl_0_9_step(run, number, name=QWEN3):
    actor = run / f"global_step_{number}/actor"
    weights(actor / "model/dist_ckpt", name)
    write(actor / "optimizer/dist_ckpt/metadata.json", {})
    write(actor / "transformer_config.json", dumped(name))
    facts = {"arch": case(name).facts["hf_architecture"], "role": "actor", "global_step": number}
    write(actor / "ckpt_contents.json", facts)
    write(run / TRACKER, str(number))
    return actor.parent


def swift_step(launch, number, name=QWEN3, **args):
    step, args = launch / f"checkpoint-{number}", {"tuner_type": "full", "model": "org/base"} | args
    weights(step / f"iter_{number:07d}", name, args)
    for folder in (launch, step):
        write(folder / "args.json", args)
    write(step / TRACKER, str(number))
    return step


def slime_step(run, number, name=QWEN3, **args):
    args = {"hf_checkpoint": "/models/base", "megatron_to_hf_mode": "bridge"} | args
    write(run / "rollout/state.pt", "")
    write(run / TRACKER, str(number))
    return weights(run / f"iter_{number:07d}", name, args)


def nemo_rl_step(run, number, name=QWEN3):
    policy = run / f"step_{number}/policy"
    shutil.copytree(case(name).source, policy / "weights")
    shutil.move(policy / "weights/iter_0000000/tokenizer", policy / "tokenizer")
    write(policy.parent / "config.yaml", "policy: {}")
    write(policy.parent / "training_info.json", {"step": 2, "total_steps": number})
    return policy.parent
