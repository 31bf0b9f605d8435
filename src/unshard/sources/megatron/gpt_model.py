"""Megatron's GPT as blocks. Each framework reads its `Basics`, and the rest is read here."""

from collections.abc import Callable, Mapping
from typing import Literal

from unshard.discovery import import_all
from unshard.sources.findings import Findings
from unshard.sources.megatron import hybrid
from unshard.sources.model import Activation, Block, Embedding, Head, Model, Norm, NormKind, Stack
from unshard.sources.ops import mup
from unshard.sources.ops.base import Basics, MegatronOp
from unshard.sources.settings import Keys, Settings

Positions = Literal["rope", "yarn", "learned", "none"]
POSITIONS: dict[str, Positions] = {
    "rope": "rope",
    "mrope": "rope",  # on text, its three axes are one
    "yarn": "yarn",
    "learned_absolute": "learned",
    "none": "none",
}
# Each framework has one. It takes the kinds of positions that the network has.
ReadBasics = Callable[[Mapping[str, Positions]], Basics]
NORMS: dict[str, NormKind] = {"LayerNorm": "LayerNorm", "RMSNorm": "RMSNorm"}
CONTEXT = "max_position_embeddings"
GELU_FORM = "gelu_form"


def read_sizes(settings: Settings) -> Findings:
    found = Findings(settings)
    found["layers"] = settings.integer(settings.first_held("encoder_num_layers", "num_layers"))
    settings.peek(("num_layers", "encoder_num_layers"))  # they have to agree
    found["hidden"] = settings.integer("hidden_size")
    found["heads"] = settings.integer("num_attention_heads")
    return found


def read_norm(settings: Settings, adds_one: Keys, epsilon: Keys) -> Norm:
    """Megatron-LM, NeMo 2 and Bridge always save the epsilon, so it has no default."""
    found = Findings(settings)
    found["kind"] = kind = settings.choice("normalization", "LayerNorm", NORMS)
    found.put(found.origins["kind"], has_bias=kind == "LayerNorm")
    found["adds_one"] = settings.flag(adds_one)
    found["epsilon"] = settings.number(epsilon)
    return found.build(Norm)


def read_context(settings: Settings, has_table: bool, *keys: str) -> int:
    """Without a table of positions, a longer context changes no math, so --set may give one."""
    if has_table:
        return settings.integer(settings.first_held(*keys))
    return settings.at_least(CONTEXT, *keys)


def as_computed(settings: Settings, activation: Activation, fused: bool) -> Activation:
    """The fused kernels and Transformer Engine's own compute GELU in its tanh form."""
    if activation != "gelu":
        return activation
    if fused:
        return "gelu_tanh"
    by_engine = settings.flag("use_te_activation_func")
    if not by_engine and not settings.flag("use_transformer_engine_op_fuser"):
        return "gelu"
    has_experts = settings.peek(("num_moe_experts", "num_experts"))
    if settings.peek("transformer_impl") != "local" and (by_engine or not has_experts):
        return "gelu_tanh"
    # Local layers ignore both settings, and the op fuser is sure to reach only dense MLPs.
    if not settings.peek(GELU_FORM):
        settings.refuse(
            "use_te_activation_func or use_transformer_engine_op_fuser asks for Transformer "
            "Engine's tanh GELU, but the settings do not show that it ran in every MLP. Pass "
            f"--set {GELU_FORM}=tanh if it did, or --set {GELU_FORM}=erf if it ran in none."
        )
    forms: dict[str, Activation] = {"tanh": "gelu_tanh", "erf": "gelu"}
    return settings.choice(GELU_FORM, "erf", forms)


def build(settings: Settings, basics: Basics, scales_embedding: bool = False) -> Model:
    """`scales_embedding` has just been read."""
    embedding = Findings(settings, keep_origin=True)
    embedding["scale"] = (basics.hidden**0.5 if scales_embedding else 1.0) * mup.embedding_scale(
        settings
    )
    if basics.learned_positions:
        embedding.take(basics, learned_positions="context")
    blocks = _read_blocks(settings, basics)
    head = Findings(settings)
    head.take(basics, "tied")
    head["scale"] = mup.logit_scale(settings, basics.hidden)
    settings.require_off("final_logit_softcapping", why="Only Gemma 2's class applies it.")
    found = Findings(settings)
    found.take(basics, "hidden", "context")
    stack = Stack(blocks=blocks, final_norm=basics.norm, origins=basics.origins)
    found.update(
        embedding=embedding.build(Embedding), stacks={"decoder": stack}, head=head.build(Head)
    )
    return found.build(Model)


def _read_blocks(settings: Settings, basics: Basics) -> tuple[Block, ...]:
    import_all("unshard.sources.ops")
    ops, layers = MegatronOp.__subclasses__(), settings.within_limit("num_layers", basics.layers)

    def read(among: list[type[MegatronOp]], layer: int) -> MegatronOp:
        special = (
            op for op in among if op.replaces and op.replaces_the_usual(settings, layers, layer)
        )
        usual = min(among, key=lambda op: bool(op.replaces))
        return next(special, usual).read(settings, basics, layer)

    if not (pattern := hybrid.read_pattern(settings, layers, {op.letter for op in ops})):
        places = [[op for op in ops if (op.replaces or op.letter) == letter] for letter in "*-"]
        return tuple(
            Block(layer=layer, op=read(among, layer), norm_before=basics.norm)
            for layer in range(layers)
            for among in places
        )
    basics = hybrid.with_the_rope_that_ran(settings, basics)
    per_layer = hybrid.blocks_per_layer(pattern)
    return tuple(
        Block(
            layer=index // per_layer,
            stored_layer=index,
            op=read([op for op in ops if op.letter == letter], index),
            norm_before=basics.norm,
        )
        for index, letter in enumerate(pattern)
    )
