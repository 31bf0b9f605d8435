"""The math that the Gemma 2 and Gemma 3 classes of NeMo 2 and Bridge add, and no key shows.

Their releases give the same keys other meanings, and name no release. Other keys tell it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

from unshard.sources.model import Block, Model
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.rope import LinearScaling
from unshard.sources.settings import REQUIRED, Settings, show

_OUTPUT_EPSILON = 1e-5  # whatever layernorm_epsilon says
_RELEASE = "megatron_bridge_release"
# A key that each of these Bridge releases was the first to save. NeMo counts as earlier than all.
_FIRST_SAVED = {0.4: "yarn_beta_fast", 0.6: "hf_model_revision", 0.8: "logit_dtype"}


class Variant(NamedTuple):
    hidden_keys: Mapping[str, object]  # what the shared reader sees in place of the class's own
    adjust: Callable[[Model], Model]


def gemma2(settings: Settings) -> Variant:
    settings.require_off("apply_query_key_layer_scaling", why="It would scale each layer's cap.")
    scale = settings.number("query_pre_attn_scalar") ** -0.5
    origin = settings.take_origin()
    cap, cap_origin = settings.optional_number("final_logit_softcapping"), settings.take_origin()
    windowed_parity = 0 if _release(settings) >= 0.6 else 1
    if windowed_parity:
        settings.note(
            "This release of Gemma 2 has its windows in layers 1, 3 and so on, and applied them "
            "only when it was given an attention mask. The converted model always does."
        )

    def change(op: Attention, layer: int) -> Attention:
        window = op.window if layer % 2 == windowed_parity else None
        origins = {**op.origins, "score_scale": origin}
        return replace(op, score_scale=scale, window=window, origins=origins)

    def adjust(model: Model) -> Model:
        assert model.head is not None
        head = replace(model.head, cap=cap, origins={**model.head.origins, "cap": cap_origin})
        return replace(_adjusted(model, change), head=head)

    return Variant(dict.fromkeys(("window_attn_skip_freq", "final_logit_softcapping")), adjust)


def gemma3(settings: Settings) -> Variant:
    release = _release(settings)
    settings.take_origin()
    match bases := settings.get("rotary_base", REQUIRED):
        case [int() | float() as windowed_base, int() | float() as full_base] if min(bases) > 0:
            pass
        case _:
            settings.refuse(f"rotary_base is {show(bases)}, where Gemma 3 has two bases.")
            windowed_base = full_base = 1
    window = settings.integer("window_size") + (release < 0.4)
    window_origin = settings.take_origin().rpartition("; ")[2]
    factor = settings.number("rope_scaling_factor")
    factor_origin = settings.take_origin()
    has_window = _pattern(settings, release)

    def change(op: Attention, layer: int) -> Attention:
        if not op.rope:
            return op
        rope = replace(op.rope, base=float(windowed_base if has_window(layer) else full_base))
        rope = replace(
            rope, origins={**rope.origins, "base": f"{settings.file}: rotary_base = {show(bases)}"}
        )
        if not has_window(layer):
            stretch = rope.scaling.factor if rope.scaling else 1
            rope = rope.scaled(LinearScaling(stretch * factor), factor_origin)
        origins = {**op.origins, "window": window_origin}
        return replace(op, rope=rope, window=window if has_window(layer) else None, origins=origins)

    settings.require_off("position_embedding_type", "rope")
    settings.require_off("window_attn_skip_freq")
    plain = {"rotary_base": 1, "rotary_percent": 1, "rope_scaling": False, "window_size": None}
    return Variant(plain, lambda model: _adjusted(model, change))


def _pattern(settings: Settings, release: float) -> Callable[[int], bool]:
    layers = settings.integer("num_layers")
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
    if settings.peek(_RELEASE):
        return settings.number(_RELEASE)
    has_key = [key in settings.values for key in _FIRST_SAVED.values()]
    if has_key[1] and not has_key[0]:
        settings.refuse(
            "Gemma's windows depend on the release of Megatron-Bridge, and these keys fit none. "
            f"Pass --set {_RELEASE}=0.3, 0.4, 0.5, 0.6 or 0.8."
        )
    return max([0.0, *(release for i, release in enumerate(_FIRST_SAVED) if all(has_key[: i + 1]))])


def _adjusted(model: Model, change: Callable[[Attention, int], Attention]) -> Model:
    def adjust(block: Block) -> Block:
        assert block.norm_before is not None
        op = change(block.op, block.layer) if isinstance(block.op, Attention) else block.op
        return replace(block, op=op, norm_after=replace(block.norm_before, epsilon=_OUTPUT_EPSILON))

    stack = model.stacks["decoder"]
    return replace(
        model, stacks={"decoder": replace(stack, blocks=tuple(map(adjust, stack.blocks)))}
    )
