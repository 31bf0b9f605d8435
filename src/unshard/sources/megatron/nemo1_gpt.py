"""The math of NeMo 1.x's MegatronGPTModel."""

import numpy as np

from unshard.containers import dtypes
from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron import gpt_settings, nemo1_layers
from unshard.sources.megatron.gpt_tensors import ROPE_TABLE
from unshard.sources.settings import Findings, Settings
from unshard.sources.spec import DecoderSpec

EXACT_ROPE = "exact_rope_frequencies"
_NORMS = {"layernorm": "LayerNorm", "layernorm1p": "LayerNorm", "rmsnorm": "RMSNorm"}


def read_spec(settings: Settings) -> DecoderSpec:
    core = settings.flag("mcore_gpt")
    found = gpt_settings.read_shared(settings)
    found["groups"] = settings.integer("num_query_groups", found["heads"])
    found["norm"] = settings.choice("normalization", "layernorm", _NORMS)
    one_plus = str(settings.get("normalization", "layernorm")).lower() == "layernorm1p"
    found["norm_adds_one"] = (settings.flag("layernorm_zero_centered_gamma") and core) or one_plus
    found["linear_bias"] = settings.flag("bias", True)
    found["qkv_bias"] = settings.flag("bias", True) or (core and settings.flag("qkv_bias"))
    found["tied"] = settings.flag("share_embeddings_and_output_weights", True)
    found["scaled_embedding"] = settings.flag("apply_embedding_scaling")
    lengths = ("max_position_embeddings", "encoder_seq_length")
    found["context"] = settings.integer(lengths[::-1] if core and not found["rope"] else lengths)
    llama3 = None
    if settings.flag("scale_positional_embedding"):
        llama3 = gpt_settings.llama3_rope(settings, settings.number("scale_factor", 8))
    found["rope_scaling"] = gpt_settings.rope_scaling(settings, llama3)
    nemo1_layers.read_activation(settings, found, "", can_fuse=core or found["linear_bias"])
    nemo1_layers.refuse_other_layers(settings, "")
    if core:
        custom = "It selects custom layers, whose math no setting shows."
        settings.require_off("name", "", "te_gpt", why=custom)
    else:
        _without_megatron_core(settings, found, one_plus)
    return gpt_settings.build(settings, found)


def _without_megatron_core(settings: Settings, found: Findings, one_plus: bool) -> None:
    nemo1_layers.read_layout(settings, found, "")
    # These layers strip the bias from a plain LayerNorm along with all the others.
    found["norm_bias"] = found["norm"] == "LayerNorm" and (one_plus or found["linear_bias"])
    unused = "not used without mcore_gpt"
    found.put(unused, window=None, qk_norm=False, rope_interleaved=False, experts=0)
    settings.require_off("normalize_attention_scores", True)
    settings.require_off("num_moe_experts", 0, 1)


def drop_rope_table(inventory: Inventory, spec: DecoderSpec, accept_exact: bool) -> list[str]:
    """NeMo's own layers load their rope frequencies, where Transformers computes them."""
    tables = inventory.parameters.pop(ROPE_TABLE, [])
    inventory.dropped |= {table.name: "Transformers computes it" for table in tables}
    if not tables or not spec.rope:
        return []
    table = tables[0]
    exact = spec.rope_base ** -(np.arange(0, spec.rope_dim, 2) / spec.rope_dim)
    fits = table.shape == exact.shape and table.dtype in dtypes.FLOATS
    stored = dtypes.to_float32(table.read(), table.dtype) if fits else None
    if stored is None or not np.allclose(stored, exact, rtol=2**-7, atol=1e-7):
        raise Refusal(f"{table.name} does not follow from rotary_base and rotary_percentage.")
    if np.allclose(stored, exact, rtol=1e-5, atol=0):
        return []
    rounded = f"NeMo ran with rope frequencies rounded to {table.dtype}, and Transformers "
    if not accept_exact:
        raise Refusal(
            f"{rounded}computes exact ones, so the logits would differ. To convert all the same, "
            f"pass --set {EXACT_ROPE}=true."
        )
    return [f"{rounded}uses exact ones. The proof is for the exact ones."]
