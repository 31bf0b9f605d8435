"""The math of NeMo 1.x's MegatronGPTModel, whose keys its T5 with Megatron Core layers has too."""

from collections.abc import Mapping

lazy import numpy as np

from unshard.containers import dtypes
from unshard.errors import Refusal
from unshard.sources.checkpoint import Inventory
from unshard.sources.megatron import gpt_model, nemo1_layers
from unshard.sources.megatron.gpt_model import Positions
from unshard.sources.megatron.stock_settings import refuse_other_math
from unshard.sources.model import Model, Norm
from unshard.sources.ops import rope
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.base import Basics, Packing
from unshard.sources.ops.rope import Rope
from unshard.sources.settings import Settings

EXACT_ROPE = "exact_rope_frequencies"
_POSITIONS: dict[str, Positions] = {"rope": "rope", "learned_absolute": "learned"}
# NeMo's own layers never read these.
_ONLY_IN_CORE = (
    "window_size",
    "qk_layernorm",
    "rotary_interleaved",
    "no_rope_freq",
    "num_moe_experts",
)
_REFUSED_WITHOUT_CORE = (
    *("softmax_scale", "attn_logit_softcapping"),
    *("activation_func_clamp_value", "glu_linear_offset"),
)


def read_model(settings: Settings) -> tuple[Model, Packing]:
    core = settings.flag("mcore_gpt")
    if core:
        custom = "It selects custom layers, whose math no setting shows."
        settings.require_off("name", "", "te_gpt", why=custom)
    else:
        settings.require_off("normalize_attention_scores", True)
        settings.require_off("num_moe_experts", 0, 1)
        for key in _REFUSED_WITHOUT_CORE:
            settings.require_off(key, why="It needs mcore_gpt.")
    nemo1_layers.refuse_other_layers(settings, "")
    with settings.replaced(**{} if core else dict.fromkeys(_ONLY_IN_CORE)):
        basics = read_basics(settings, core, _POSITIONS)
        model = gpt_model.build(settings, basics, settings.flag("apply_embedding_scaling"))
        refuse_other_math(settings, "nemo1", model)
    return model, Packing() if core else nemo1_layers.read_packing(settings, "")


def read_basics(settings: Settings, core: bool, kinds: Mapping[str, Positions]) -> Basics:
    found = gpt_model.read_sizes(settings)
    found["groups"] = settings.integer("num_query_groups", found["heads"])
    found["linear_bias"] = settings.flag("bias", True)
    found["qkv_bias"] = settings.flag("bias", True) or (core and settings.flag("qkv_bias"))
    found["norm"] = _norm(settings, core, found["linear_bias"])
    nemo1_layers.read_activation(settings, found, "", can_fuse=core or found["linear_bias"])
    found["tied"] = settings.flag("share_embeddings_and_output_weights", True)
    positions = settings.choice("position_embedding_type", "learned_absolute", kinds)
    has_rope = positions == "rope"
    found.put(settings.take_origin(), learned_positions=positions == "learned", rope=None)
    lengths = ("max_position_embeddings", "encoder_seq_length")
    lengths = lengths[::-1] if core and not has_rope else lengths
    found["context"] = gpt_model.read_context(settings, not has_rope, *lengths)
    if has_rope:
        found["rope"] = _rope(settings)
    basics = found.build(Basics)
    if core:
        _refuse_customized(settings, basics)
    return basics


def _norm(settings: Settings, core: bool, linear_bias: bool) -> Norm:
    norm = nemo1_layers.read_norm(settings, "")
    if settings.flag("layernorm_zero_centered_gamma") and core:
        return norm.but(adds_one=settings.cited(True))
    # Its own layers strip the bias from a plain LayerNorm along with all the others.
    return norm if core or norm.adds_one or linear_bias else norm.but(has_bias=False)


def _rope(settings: Settings) -> Rope:
    plain = rope.read_plain(settings, settings.number("rotary_base", 10000))
    llama3 = None
    if settings.flag("scale_positional_embedding"):
        llama3 = rope.read_llama3(settings, settings.number("scale_factor", 8))
    return rope.stretched(settings, plain, llama3)


def _refuse_customized(settings: Settings, basics: Basics) -> None:
    """mcore_customization_config overrides NeMo's keys under Megatron Core's names for them."""
    fields = {
        "add_bias_linear": "linear_bias",
        "add_qkv_bias": "qkv_bias",
        "gated_linear_unit": "gated",
    }
    for key, field in fields.items():
        stated = basics.cite(field)
        settings.require_off(key, stated.value, why=f"That overrides {stated.origin}.")
    settings.require_off("activation_func")
    head_dim = settings.peek("kv_channels") or basics.hidden // basics.heads
    settings.require_off("query_pre_attn_scalar", head_dim)


def drop_rope_table(inventory: Inventory, model: Model, accept_exact: bool) -> None:
    """NeMo's own layers load their rope frequencies, where Transformers computes them."""
    stored_tables = [p for p in inventory.unplaced if p[0].name.endswith("rotary_pos_emb.inv_freq")]
    inventory.unplaced = [p for p in inventory.unplaced if p not in stored_tables]
    tables = [table for pieces in stored_tables for table in pieces]
    inventory.dropped |= {table.name: "Transformers computes it" for table in tables}
    op = next(iter(model.ops(Attention)), None)
    if not tables or not op or not op.rope:
        return
    table, channels = tables[0], op.rope.channels(op.head_dim)
    exact = op.rope.base ** -(np.arange(0, channels, 2) / channels)
    fits = table.shape == exact.shape and table.dtype in dtypes.FLOATS
    stored = dtypes.to_float32(table.read(), table.dtype) if fits else None
    if stored is None or not np.allclose(stored, exact, rtol=2**-7, atol=1e-7):
        raise Refusal(f"{table.name} does not follow from rotary_base and rotary_percentage.")
    if np.allclose(stored, exact, rtol=1e-5, atol=0):
        return
    rounded = f"NeMo ran with rope frequencies rounded to {table.dtype}, and Transformers "
    if not accept_exact:
        raise Refusal(
            f"{rounded}computes exact ones, so the logits would differ. To convert all the same, "
            f"pass --set {EXACT_ROPE}=true."
        )
    inventory.notes.append(f"{rounded}uses exact ones. The proof is for the exact ones.")
