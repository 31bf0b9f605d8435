"""Gemma 2 and 3: a norm after each op, and windows in some layers.

Their releases give the same keys other meanings, and name no release. Other keys tell it.
"""

import math
import re
from collections.abc import Callable
from dataclasses import replace

from unshard.sources.megatron.variants.variant import ReadPlain, Variant, with_norm_after
from unshard.sources.model import Cited, Model
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.rope import LinearScaling
from unshard.sources.settings import REQUIRED, Settings, show

_RELEASE = "megatron_bridge_release"
# A key that each of these Bridge releases was the first to save. NeMo counts as earlier than all.
_FIRST_SAVED = {0.4: "yarn_beta_fast", 0.6: "hf_model_revision", 0.8: "logit_dtype"}


def _gemma2(settings: Settings, read_plain: ReadPlain) -> Model:
    with settings.replaced(window_attn_skip_freq=None, final_logit_softcapping=None):
        model = read_plain()
    settings.require_off("apply_query_key_layer_scaling", why="It would scale each layer's cap.")
    windowed_parity = 0 if _release(settings) >= 0.6 else 1
    if windowed_parity:
        settings.note(
            "This release of Gemma 2 has its windows in layers 1, 3 and so on, and applied them "
            "only when it was given an attention mask. The converted model always does."
        )
    settings.take_origin()
    scale = settings.cited(settings.number("query_pre_attn_scalar") ** -0.5)
    cap = settings.cited(settings.optional_number("final_logit_softcapping"))

    def change(op: Attention, layer: int) -> Attention:
        return op.but(score_scale=scale, window=op.window if layer % 2 == windowed_parity else None)

    model = model.with_ops(Attention, change).with_blocks(with_norm_after)
    return replace(model, head=model.head and model.head.but(cap=cap))


def _gemma3(settings: Settings, read_plain: ReadPlain) -> Model:
    settings.require_off("position_embedding_type", "rope")
    settings.require_off("window_attn_skip_freq")
    release = _release(settings)
    plain = {"rotary_base": 1, "rotary_percent": 1, "rope_scaling": False, "window_size": None}
    # Earlier layers have the norms on q and k whatever the config says.
    with settings.replaced(**plain, **{"qk_layernorm": True} if release < 0.6 else {}):
        model = read_plain()
    has_window = _pattern(settings, release, model.stacks["decoder"].layers)
    settings.take_origin()
    windowed_base, full_base = _bases(settings)
    window = settings.cited(settings.integer("window_size") + (release < 0.4))
    factor, origin = settings.number("rope_scaling_factor"), settings.take_origin()

    def change(op: Attention, layer: int) -> Attention:
        if not (rope := op.rope):
            return op
        if has_window(layer):
            return op.but(window=window, rope=rope.but(base=windowed_base))
        scaling = LinearScaling(factor * (rope.scaling.factor if rope.scaling else 1))
        return op.but(rope=rope.but(base=full_base).scaled(scaling, origin))

    return model.with_ops(Attention, change).with_blocks(with_norm_after)


def _bases(settings: Settings) -> list[Cited]:
    bases, origin = settings.get("rotary_base", REQUIRED), settings.take_origin()
    match bases:
        case [int() | float(), int() | float()] if all(0 < base < math.inf for base in bases):
            return [Cited(float(base), origin) for base in bases]
    settings.refuse(f"rotary_base is {show(bases)}, where Gemma 3 has two bases.")
    return [Cited(1.0, origin)] * 2


def _pattern(settings: Settings, release: float, layers: int) -> Callable[[int], bool]:
    match pattern := settings.get("interleaved_attn_pattern", REQUIRED):
        case [int(windowed), int(full)] if min(pattern) >= 0 and (period := windowed + full):
            # Earlier releases only ever made the last layer of a period a full one.
            count = windowed if release >= 0.8 else period - 1
            return lambda layer: layer % period < count
        case list() if len(pattern) == layers and all(isinstance(kind, str) for kind in pattern):
            return lambda layer: bool(pattern[layer] == "sliding_attention")
    settings.refuse(f"interleaved_attn_pattern is {show(pattern)}, which is no pattern of layers.")
    return lambda layer: False


def _release(settings: Settings) -> float:
    """The latest of `_FIRST_SAVED` that it is not older than."""
    has_key = [key in settings.values for key in _FIRST_SAVED.values()]
    if has_key[0] or not has_key[1]:
        return max([0.0, *(r for i, r in enumerate(_FIRST_SAVED) if all(has_key[: i + 1]))])
    if stated := re.match(r"0\.\d", str(settings.peek(_RELEASE))):
        return float(stated[0])
    settings.refuse(
        "Gemma's windows depend on the release of Megatron-Bridge, and these keys fit none. "
        f"Pass --set {_RELEASE}=0.3, 0.4, 0.5, 0.6 or 0.8."
    )
    return 0.0


GEMMA2 = Variant(r"Gemma2(Model)?(Config|Provider)(\d\w*)?", "gemma2_layer_spec", _gemma2)
GEMMA3 = Variant(r"Gemma3(Model)?(Config|Provider)(\d\w*)?", "gemma3_layer_spec", _gemma3)
