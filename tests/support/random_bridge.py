"""Megatron-Bridge's models with random weights, in the sizes that their `model` settings state."""

import itertools
import re
import string

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.support.random_models import weights

# The tensors that `weights` would give another scale than training does: mean, spread and dtype.
_TRAINED = {
    "A_log": (1.5, 1.5, torch.float32),
    "dt_bias": (-3, 2.5, torch.bfloat16),
    r"\.D$": (1, 0.5, torch.float32),
    "softmax_offset": (2, 1.5, torch.float32),
    "expert_bias": (4, 0.05, torch.float32),
    "bias": (0, 0.3, torch.bfloat16),
}


class _Settings(dict):
    """By attribute. One that is not stated is None."""

    __getattr__ = dict.get


def byte_level_tokenizer(tokens, merges):
    """Its words are all the short ones. As in one made from tiktoken's, some merge in many ways."""
    letters = "Ġ" + string.ascii_lowercase
    words = ("".join(w) for n in itertools.count(2) for w in itertools.product(letters, repeat=n))
    vocabulary = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary += itertools.islice(words, tokens - len(vocabulary) - 1)
    pairs = ((w[:cut], w[cut:]) for cut in range(1, 4) for w in vocabulary if len(w) > cut)
    ids = {word: index for index, word in enumerate(vocabulary)}
    tokenizer = Tokenizer(models.BPE(ids, list(itertools.islice(pairs, merges))))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>"])
    return tokenizer


def state(model):
    """(key, tensor) pairs with numbered layers and experts, made one at a time."""
    torch.manual_seed(0)
    for key, shape in _shapes(_Settings(model)):
        if trained := next((v for name, v in _TRAINED.items() if re.search(name, key)), None):
            mean, spread, dtype = trained
            yield key, (mean + spread * torch.randn(shape)).to(dtype)
        elif len(shape) == 1 and model.get("layernorm_zero_centered_gamma"):
            yield key, weights(*shape) - 1
        else:
            yield key, weights(*shape)


def _shapes(m):
    table, pattern = (m.vocab_size, m.hidden_size), m.hybrid_layer_pattern
    yield "embedding.word_embeddings.weight", table
    for layer in range(m.num_layers):
        for letter in pattern[layer] if pattern else _letters(m, layer):
            for name, shape in _OPS[letter](m).items():
                yield f"decoder.layers.{layer}.{name}", shape
                if m.add_bias_linear and re.search(r"(linear_\w+|router)\.weight", name):
                    yield f"decoder.layers.{layer}.{name.replace('weight', 'bias')}", shape[:1]
    yield f"decoder.final_{'norm' if pattern else 'layernorm'}.weight", (m.hidden_size,)
    if not m.share_embeddings_and_output_weights:
        yield "output_layer.weight", table


def _letters(m, layer):
    is_linear = m.linear_attention_freq and m.linear_attention_freq[layer]
    is_dense = m.moe_layer_freq and not m.moe_layer_freq[layer]
    return "G" if is_linear else "L" if m.multi_latent_attention else "*", "-" if is_dense else "E"


def _under(prefix, shapes):
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _attention(m):
    heads, size = m.num_attention_heads, m.kv_channels
    fused = heads * (2 if m.attention_output_gate else 1) + 2 * m.num_query_groups
    shapes = {
        "linear_qkv.layer_norm_weight": (m.hidden_size,),
        "linear_qkv.weight": (fused * size, m.hidden_size),
        "linear_proj.weight": (m.hidden_size, heads * size),
    }
    if m.qk_layernorm:
        shapes |= {"q_layernorm.weight": (size,), "k_layernorm.weight": (size,)}
    if m.softmax_type == "learnable":
        shapes["core_attention.softmax_offset"] = (heads,)
    return _under("self_attention", shapes)


def _latent_attention(m):
    heads, plain, rope = m.num_attention_heads, m.qk_head_dim, m.qk_pos_emb_head_dim
    shapes = {
        "linear_q_down_proj.weight": (m.q_lora_rank, m.hidden_size),
        "linear_q_up_proj.layer_norm_weight": (m.q_lora_rank,),
        "linear_q_up_proj.weight": (heads * (plain + rope), m.q_lora_rank),
        "linear_kv_down_proj.weight": (m.kv_lora_rank + rope, m.hidden_size),
        "linear_kv_up_proj.layer_norm_weight": (m.kv_lora_rank,),
        "linear_kv_up_proj.weight": (heads * (plain + m.v_head_dim), m.kv_lora_rank),
        "linear_proj.weight": (m.hidden_size, heads * m.v_head_dim),
    }
    return {"input_layernorm.weight": (m.hidden_size,)} | _under("self_attention", shapes)


def _recurrent(m, convolved, others, heads, inner):
    """What the delta net and Mamba share. `convolved` and `others` are the inputs' widths."""
    return {
        "in_proj.layer_norm_weight": (m.hidden_size,),
        **{f"in_proj.weight.{k}": (n, m.hidden_size) for k, n in (convolved | others).items()},
        **{f"conv1d.weight.{k}": (n, 1, 4) for k, n in convolved.items()},
        "dt_bias": (heads,),
        "A_log": (heads,),
        "out_proj.weight": (m.hidden_size, inner),
    }


def _delta_net(m):
    heads = m.linear_num_value_heads
    keys, inner = m.linear_num_key_heads * m.linear_key_head_dim, heads * m.linear_value_head_dim
    convolved = {"query": keys, "key": keys, "value": inner}
    shapes = _recurrent(m, convolved, {"z": inner, "beta": heads, "alpha": heads}, heads, inner)
    return _under("self_attention", shapes | {"out_norm.weight": (m.linear_value_head_dim,)})


def _mamba(m):
    heads = m.mamba_num_heads
    inner, states = heads * m.mamba_head_dim, m.mamba_num_groups * m.mamba_state_dim
    convolved = {"x": inner, "B": states, "C": states}
    shapes = _recurrent(m, convolved, {"z": inner, "dt": heads}, heads, inner)
    shapes |= {f"conv1d.bias.{name}": (width,) for name, width in convolved.items()}
    return _under("mixer", shapes | {"D": (heads,), "norm.weight": (inner,)})


def _projections(m, prefix, width):
    return {
        f"{prefix}.linear_fc1.weight": ((1 + m.gated_linear_unit) * width, m.hidden_size),
        f"{prefix}.linear_fc2.weight": (m.hidden_size, width),
    }


def _mlp(m):
    norm = {"mlp.linear_fc1.layer_norm_weight": (m.hidden_size,)}
    return norm | _projections(m, "mlp", m.ffn_hidden_size)


def _experts(m):
    shapes = {
        "pre_mlp_layernorm.weight": (m.hidden_size,),
        "mlp.router.weight": (m.num_moe_experts, m.hidden_size),
    }
    for expert in range(m.num_moe_experts):
        shapes |= _projections(m, f"mlp.experts.local_experts.{expert}", m.moe_ffn_hidden_size)
    if m.moe_router_enable_expert_bias:
        shapes["mlp.router.expert_bias"] = (m.num_moe_experts,)
    if m.moe_shared_expert_intermediate_size:
        shapes |= _projections(m, "mlp.shared_experts", m.moe_shared_expert_intermediate_size)
    if m.moe_shared_expert_gate:
        shapes["mlp.shared_experts.gate_weight"] = (1, m.hidden_size)
    return shapes


_OPS = {
    "*": _attention,
    "L": _latent_attention,
    "G": _delta_net,
    "M": _mamba,
    "-": _mlp,
    "E": _experts,
}
