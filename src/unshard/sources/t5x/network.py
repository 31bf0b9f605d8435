"""What a gin file says of the network and the vocabulary; the keys are those of T5Config."""

import re
from typing import Any

from unshard.errors import Causes
from unshard.sources.t5x import flaxformer
from unshard.sources.t5x.gin import Gin, Reference, Unbound

_KNOWN_NETWORK = re.compile(r"((t5x\.(examples\.(scalable_)?t5|contrib\.gpu\.t5)\.)?network\.)?\w+")
_CONFIG_KEYS = {
    *("vocab_size", "emb_dim", "num_heads", "head_dim", "mlp_dim", "mlp_activations"),
    *("num_encoder_layers", "num_decoder_layers", "logits_via_embedding", "dropout_rate"),
    *("param_scan_axis", "scale_attn_logits"),
}
_HARMLESS_KEYS = {
    *("dtype", "remat_policy", "scan_layers", "float32_attention_logits"),
    *("transpose_batch_sequence", "fuse_qkv_params"),
}
_VOCABULARY_KEYS = (
    "sentencepiece_model_file",
    "extra_ids",
    "reverse_extra_ids",
    "normalizer_spec_overrides",
)


def read_gin(gin: Gin, causes: Causes) -> dict[str, Any]:
    configured = gin.configured()
    model = next(
        (r for r in configured if r.name.endswith("Model") and "module" in gin.keys(r)), None
    )
    if isinstance(chosen := gin.macro("MODEL"), Reference):
        model = chosen
    module = model and gin.value(model, "module")
    if model and "DecoderOnly" in model.name:
        causes.append(f"The gin's model is {model.name}. Only encoder-decoder models convert.")
        return {}
    if isinstance(module, Unbound):
        causes.append(
            f"{module} is unbound in the gin file, so the network is unknown. Use the config.gin "
            "that T5X wrote, or put the files that this one builds on into the run folder."
        )
        return {}

    root = module or next((r for r in configured if r.name in ("T5Config", "EncoderDecoder")), None)
    values = _vocabulary(gin, model, causes)
    if not isinstance(root, Reference):
        return values
    if root.name == "EncoderDecoder":
        values |= flaxformer.read(gin, root, causes)
    else:
        values |= _t5_config(gin, root, causes)
    if not gin.missing_includes:
        values["network_is_complete"] = True
    return values


def _t5_config(gin: Gin, root: Reference, causes: Causes) -> dict[str, Any]:
    config = root if root.name == "T5Config" else gin.value(root, "config")
    if not isinstance(config, Reference):
        config = Reference(root.scope, root.target.removesuffix(root.name) + "T5Config")
    for reference in {root, config}:
        known = reference.name in ("Transformer", "T5Config")
        if not known or not _KNOWN_NETWORK.fullmatch(reference.target):
            causes.append(f"The network {reference.target} is not known. It may have other math.")
    for reference in gin.configured():
        if re.search(r"\bt5\.layers\.|\bscalable_t5\.layers\.", reference.target):
            causes.append(f"The gin file changes {reference.target}, which T5X fixes in code.")

    values = {}
    for key in gin.keys(config):
        if key in _CONFIG_KEYS:
            values[key] = gin.value(config, key)
        elif key not in _HARMLESS_KEYS:
            causes.append(f"T5Config.{key} is not a setting of T5X. It comes from a fork.")
    if isinstance(values.get("dropout_rate"), Unbound):
        del values["dropout_rate"]
    return {key: None if isinstance(v, Unbound) else v for key, v in values.items()}


def _vocabulary(gin: Gin, model: Reference | None, causes: Causes) -> dict[str, Any]:
    def describe(side: str) -> dict[str, Any]:
        candidates = [model and gin.value(model, side), gin.macro("VOCABULARY")]
        candidates += [r for r in gin.configured() if r.name.endswith("Vocabulary")]
        vocabulary = next((c for c in candidates if isinstance(c, Reference)), None)
        if vocabulary is None:
            return {}
        return {"vocabulary": vocabulary.name} | {
            k: gin.value(vocabulary, k) for k in _VOCABULARY_KEYS
        }

    inputs = describe("input_vocabulary")
    if inputs != describe("output_vocabulary"):
        causes.append("The input and output vocabularies differ. A Transformers folder has one.")
    return inputs
