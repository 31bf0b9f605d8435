"""Bridge's layer specs that each depart from the plain layers in one way."""

from dataclasses import replace

from unshard.sources.megatron.variants.variant import ReadPlain, Variant, with_norm_after
from unshard.sources.model import Cited, Model
from unshard.sources.ops.attention import Attention
from unshard.sources.ops.experts import Experts
from unshard.sources.settings import Settings

_GPT = r"(Bridge)?GPTModel(Config|Provider)"
_BY_THE_SPEC = "transformer_layer_spec"


def _norms_over_all_heads(settings: Settings, read_plain: ReadPlain) -> Model:
    spans = Cited(True, _BY_THE_SPEC)
    settings.require_off("qk_layernorm", True, default=False, why="These layers always have them.")
    return read_plain().with_ops(Attention, lambda op, _: op.but(norms_span_heads=spans))


def _plain_norms_over_all_heads(settings: Settings, read_plain: ReadPlain) -> Model:
    """They never add one to their weights, whatever the other norms do."""

    def change(op: Attention, layer: int) -> Attention:
        norm = op.query_norm and op.query_norm.but(adds_one=Cited(False, _BY_THE_SPEC))
        return op.but(query_norm=norm, key_norm=norm)

    settings.require_off("normalization", "RMSNorm")
    return _norms_over_all_heads(settings, read_plain).with_ops(Attention, change)


def _softmax_in_place_of_sigmoid(settings: Settings, read_plain: ReadPlain) -> Model:
    """Its router gives log-odds, whose sigmoid is the softmax."""
    settings.require_off("moe_router_score_function", "sigmoid", default="softmax")
    softmax = Cited("softmax", _BY_THE_SPEC)
    return read_plain().with_ops(
        Experts, lambda op, _: op.but(router=op.router.but(scoring=softmax))
    )


def _norms_only_after(settings: Settings, read_plain: ReadPlain) -> Model:
    return read_plain().with_blocks(lambda block: replace(with_norm_after(block), norm_before=None))


OLMOE = Variant(rf"{_GPT}|OlMoEModelProvider", "olmoe_layer_spec", _norms_over_all_heads)
MINIMAX_M2 = Variant(_GPT, "minimax_m2_layer_spec", _plain_norms_over_all_heads)
ERNIE = Variant(_GPT, "ernie45_decoder_block_spec", _softmax_in_place_of_sigmoid)
EXAONE4 = Variant(_GPT, "exaone4_layer_spec", _norms_only_after)
