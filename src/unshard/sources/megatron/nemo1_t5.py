"""NeMo 1.x's MegatronT5Model (T5 and UL2): its math, its keys and their roles."""

import re
from collections.abc import Iterator

from unshard.containers import dtypes
from unshard.containers.tensor import Tensor
from unshard.errors import some
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron import naming, nemo1_layers
from unshard.sources.megatron.stores import Parallelism, Share
from unshard.sources.settings import Findings, Settings, show
from unshard.sources.spec import T5Spec

_WRAPPERS = re.compile(r"^(enc_dec_model\.|module\.)+")
_TABLE = "relative_position_embedding"
_OUTSIDE_LAYERS = {
    "encoder_embedding.word_embeddings.weight": "embedding",
    "decoder_embedding.word_embeddings.weight": "embedding",
    "word_embeddings.weight": "embedding",  # a tied head, on the last pipeline stage
    "tokens_head.weight": "head",
    **{f"{s}_{_TABLE}.{_TABLE}.weight": f"{s}.position_bias" for s in ("encoder", "decoder")},
    **{f"{s}.model.final_layernorm.weight": f"{s}.final_norm" for s in ("encoder", "decoder")},
}
_LAYER = re.compile(r"(encoder|decoder)\.model\.layers\.(\d+)\.(.+)\.weight")
_IN_LAYER = {
    "input_layernorm": "self.norm",
    "self_attention.query_key_value": "self.qkv",
    "self_attention.dense": "self.out",
    "inter_attention.query": "cross.query",
    "inter_attention.key_value": "cross.kv",
    "inter_attention.dense": "cross.out",
    "post_inter_attention_layernorm": "mlp.norm",
    "mlp.dense_h_to_4h": "mlp.fc1",
    "mlp.dense_h_to_4h_2": "mlp.up",
    "mlp.dense_4h_to_h": "mlp.fc2",
}


def read_spec(settings: Settings, shares: list[Share]) -> T5Spec:
    nested = "encoder" in settings.values
    encoder, decoder = (
        _read_stack(settings, stack, f"{stack}." if nested else "")
        for stack in ("encoder", "decoder")
    )
    layers = {"encoder_layers": encoder.pop("layers"), "decoder_layers": decoder.pop("layers")}
    for field in encoder.keys() - {"dropout"}:
        if encoder[field] != decoder[field]:
            settings.refuse(
                f"The stacks differ in {field} ({encoder.origins[field]}, against "
                f"{decoder.origins[field]}). T5 has one value for both."
            )
    found = encoder
    found.put(encoder.origins["layers"], encoder_layers=layers["encoder_layers"])
    found.put(decoder.origins["layers"], decoder_layers=layers["decoder_layers"])
    found["tied"] = settings.flag("share_decoder_tokens_head_embeddings", True)
    found.put("fixed in NeMo", layout="nemo", bias_per_layer=False, scaled_output=False)
    found.put("fixed in NeMo", norm_adds_one=False, unit_norms=frozenset())
    one_table = "T5 in Transformers has one embedding table for both stacks."
    settings.require_off("share_token_embeddings", True, why=one_table)
    settings.require_off("hiddens")
    _drop_zero_biases(settings, shares, "encoder." if nested else "")
    return T5Spec(**found, origins=found.origins)


def _read_stack(settings: Settings, stack: str, prefix: str) -> Findings:
    found = Findings(settings)
    found["layers"] = settings.integer(f"{prefix}num_layers")
    found["hidden"] = settings.integer(f"{prefix}hidden_size")
    found["heads"] = settings.integer(f"{prefix}num_attention_heads")
    found["ffn"] = settings.integer(f"{prefix}ffn_hidden_size")
    head_dim = max(1, found["hidden"] // found["heads"])
    found["head_dim"] = settings.integer(f"{prefix}kv_channels", head_dim)
    found["epsilon"] = settings.number(f"{prefix}layernorm_epsilon", 1e-5)
    found["buckets"] = settings.integer(f"{prefix}relative_attention_num_buckets", 32)
    found["max_distance"] = settings.integer(f"{prefix}relative_attention_max_distance", 128)
    found["scaled_scores"] = settings.flag(f"{prefix}normalize_attention_scores", True)
    found["layer_scaling"] = settings.flag(f"{prefix}apply_query_key_layer_scaling", True)
    dropout = f"{prefix}hidden_dropout"
    found["dropout"] = 0.0 if settings.get(dropout, 0.1) == 0 else settings.number(dropout, 0.1)
    has_bias = bool(settings.peek(f"{prefix}bias", True))
    nemo1_layers.read_activation(settings, found, prefix, can_fuse=has_bias)
    nemo1_layers.read_layout(settings, found, prefix)
    nemo1_layers.refuse_other_layers(settings, prefix)

    for key, default, only in [
        ("position_embedding_type", "learned_absolute", "relative"),
        ("normalization", "layernorm", "rmsnorm"),
        ("arch" if prefix else f"{stack}_arch", "transformer", "transformer"),
        ("relative_position_bias_self_attention_only", True, True),
        ("num_moe_experts", 1, 1),
    ]:
        if key.endswith("_only") and stack == "encoder":
            continue
        why = f"T5 in Transformers has only {show(only)}."
        settings.require_off(prefix + key, only, default=default, why=why)
    return found


def _drop_zero_biases(settings: Settings, shares: list[Share], prefix: str) -> None:
    live: dict[bool, list[str]] = {True: [], False: []}
    stored = 0
    for share in shares:
        for key in [key for key in share.tensors if key.endswith(".bias")]:
            bias, in_head = share.tensors.pop(key), "tokens_head" in key
            stored += not in_head
            share.skipped[key] = "a bias of zeros"
            if bias.dtype not in dtypes.FLOATS or dtypes.to_float32(bias.read(), bias.dtype).any():
                live[in_head].append(key)
    if live[True]:
        settings.refuse(
            "tokens_head.bias is not zero (tokens_head_bias), and the output layer of T5 in "
            "Transformers has no bias."
        )
    if live[False] or (not stored and settings.peek(f"{prefix}bias", True)):
        example = f" (not zero: {some(live[False], 1)})" if live[False] else ""
        settings.refuse(f"bias is true{example}, and T5 in Transformers has no bias vectors.")


def name_tensors(shares: list[Share], sizes: Parallelism, spec: T5Spec) -> Inventory:
    def name(share: Share) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in share.tensors.items():
            yield _role(_WRAPPERS.sub("", key)), tensor

    inventory = naming.gather(shares, name, sizes)
    for stack in ("encoder", "decoder"):
        naming.require_layers(
            inventory, f"{stack}.layers.", f"{stack}.num_layers", spec.layers(stack)
        )
    return inventory


def _role(key: str) -> str:
    if not (match := _LAYER.fullmatch(key)):
        return _OUTSIDE_LAYERS.get(key, key)
    stack, index, module = match.groups()
    if (index, module) == ("0", "self_attention.relative_attention_bias"):  # NeMo 1.10
        return f"{stack}.position_bias"
    if module == "post_attention_layernorm":
        return f"{stack}.layers.{index}.{'mlp' if stack == 'encoder' else 'cross'}.norm"
    return f"{stack}.layers.{index}.{_IN_LAYER.get(module, module)}"
