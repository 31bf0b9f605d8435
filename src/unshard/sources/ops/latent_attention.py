"""DeepSeek's attention: keys and values come from one narrow latent, with one rope key for all."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

from unshard.sources.findings import Findings
from unshard.sources.model import Norm
from unshard.sources.ops import attention
from unshard.sources.ops.attention import QUERY
from unshard.sources.ops.base import Basics, MegatronOp, Module, Packing
from unshard.sources.ops.rope import Rope, YarnScaling, read_gain, read_plain, require_pairs
from unshard.sources.roles import NORM_BEFORE, OUTPUT, Arrangement, Part
from unshard.sources.settings import REQUIRED, Settings

QUERY_LATENT, QUERY_LATENT_NORM = Part("query_latent"), Part("query_latent_norm")
LATENT, LATENT_NORM = Part("latent"), Part("latent_norm")
ROPE_KEY, KEY_VALUE = Part("rope_key"), Part("key_value")


@dataclass(frozen=True, kw_only=True)
class LatentAttention(MegatronOp):
    """A head of `query` is (plain, rope) channels, and one of `key_value` is (plain, value)."""

    kind: ClassVar[str] = "attention"
    letter: ClassVar[str] = "*"
    replaces: ClassVar[str] = "*"

    heads: int
    query_rank: int | None  # without one, the queries come straight from the input
    query_latent_norm: Norm | None
    rank: int
    latent_norm: Norm | None
    plain_dim: int
    rope_dim: int
    value_dim: int
    rope: Rope
    score_scale: float
    score_cap: float | None = None
    window: int | None = None
    output_bias: bool = False

    @classmethod
    def replaces_the_usual(cls, settings: Settings, layers: int, layer: int) -> bool:
        return settings.flag("multi_latent_attention")

    @classmethod
    def read(cls, settings: Settings, basics: Basics, layer: int) -> Self:
        found = Findings(settings)
        found.take(basics, "heads", output_bias="linear_bias")
        found["query_rank"] = settings.count("q_lora_rank") or None
        found["rank"] = settings.integer("kv_lora_rank")
        found["plain_dim"] = settings.integer("qk_head_dim")
        found["rope_dim"] = settings.integer("qk_pos_emb_head_dim")
        found["value_dim"] = settings.integer("v_head_dim")
        norm = basics.norm if settings.flag("qk_layernorm") else None
        query_norm = norm if found["query_rank"] else None
        found.put(settings.take_origin(), latent_norm=norm, query_latent_norm=query_norm)
        found["rope"] = _read_rope(settings)
        # This gain applies with plain rope too.
        gain = _gain(settings, "mscale_all_dim" if _is_from_core_0_14(settings) else "mscale")
        usual = (found["plain_dim"] + found["rope_dim"]) ** -0.5
        if "mla_proj_use_quantization" in settings.values:  # earlier releases ignore softmax_scale
            usual = settings.number("softmax_scale", usual)
        found["score_scale"] = gain**2 * usual
        found["score_cap"] = settings.optional_number("attn_logit_softcapping")
        found["window"] = attention.read_window(settings, basics, layer)
        for key in ("attention_output_gate", "use_mup"):
            settings.require_off(key)
        settings.require_off("softmax_type", "vanilla")
        require_pairs(settings, found["rope"], found["rope_dim"])
        if attention.lacks_rope(settings, basics, layer):
            settings.require_off("no_rope_freq")
        return found.build(cls)

    def modules(self, packing: Packing) -> dict[str, Module]:
        rows = Arrangement.ROWS
        down = Module((), rows, groups=1, may_be_copied=True)
        modules = {
            "linear_q_down_proj.": down._replace(
                parts=(QUERY_LATENT,), sizes=(self.query_rank or 0,)
            ),
            "linear_q_up_proj.layer_norm_": Module((QUERY_LATENT_NORM,)),
            "q_layernorm.": Module((QUERY_LATENT_NORM,)),
            "linear_q_up_proj." if self.query_rank else "linear_q_proj.": Module((QUERY,), rows),
            "linear_kv_down_proj.": down._replace(
                parts=(LATENT, ROPE_KEY), sizes=(self.rank, self.rope_dim)
            ),
            "linear_kv_up_proj.layer_norm_": Module((LATENT_NORM,)),
            "kv_layernorm.": Module((LATENT_NORM,)),
            "linear_kv_up_proj.": Module((KEY_VALUE,), rows),
            "linear_proj.": Module((OUTPUT,), Arrangement.COLUMNS),
        }
        inside = {f"self_attention.{key}": module for key, module in modules.items()}
        return inside | {"input_layernorm.": Module((NORM_BEFORE,))}


def _read_rope(settings: Settings) -> Rope:
    """These layers have a rope of their own, which the model's other rope settings never reach."""
    settings.require_off("rotary_interleaved", why="With latent attention that is no rotation.")
    settings.take_origin()
    rope = replace(read_plain(settings, settings.number("rotary_base")), interleaved=True)
    if not settings.choice("rope_type", "yarn", {"yarn": True, "rope": False}):
        return rope
    yarn = YarnScaling(
        settings.number("rotary_scaling_factor"),
        _original_context(settings),
        settings.number("beta_fast", 32),
        settings.number("beta_slow", 1),
    )
    amplitude = _gain(settings, "mscale") / _gain(settings, "mscale_all_dim")
    return replace(rope, share=1.0).scaled(yarn, settings.take_origin(), amplitude)


def _is_from_core_0_14(settings: Settings) -> bool:
    """That release changed which keys set the scores' gain and YaRN's original length."""
    added = {"original_max_position_embeddings", "cache_mla_latents", "moe_router_fusion"}
    return bool(added & settings.values.keys())


def _original_context(settings: Settings) -> int:
    if _is_from_core_0_14(settings):
        return settings.integer("original_max_position_embeddings", 4096)
    return settings.as_stored().integer("max_position_embeddings")


def _gain(settings: Settings, mscale_key: str) -> float:
    return read_gain(settings, settings.number("rotary_scaling_factor"), mscale_key, REQUIRED)
