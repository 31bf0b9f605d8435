"""The feed-forward network: output(activation(gate) * up), or output(activation(up))."""

from dataclasses import dataclass
from typing import ClassVar, Self

from unshard.sources.findings import Findings
from unshard.sources.model import Activation
from unshard.sources.ops.base import Basics, MegatronOp, Module, Packing
from unshard.sources.roles import NORM_AFTER, NORM_BEFORE, OUTPUT, STREAM_SCALE, Arrangement, Part
from unshard.sources.settings import Settings

GATE, UP = Part("gate"), Part("up")
NORM_KEYS = (
    "mlp.linear_fc1.layer_norm_",
    "pre_mlp_layernorm.",
    "post_attention_layernorm.",
    "post_inter_attention_layernorm.",
)


@dataclass(frozen=True, kw_only=True)
class Mlp(MegatronOp):
    kind: ClassVar[str] = "MLP"
    letter: ClassVar[str] = "-"

    width: int
    activation: Activation
    gated: bool = True
    has_bias: bool = False
    clamp: float | None = None  # gate is at most this, and up lies within it on both sides
    up_offset: float = 0.0  # added to up after that

    @classmethod
    def read(
        cls, settings: Settings, basics: Basics, layer: int, width_key: str = "ffn_hidden_size"
    ) -> Self:
        found = Findings(settings)
        found.take(basics, "activation", "gated", has_bias="linear_bias")
        found["width"] = settings.integer(width_key, 4 * basics.hidden)
        found["clamp"] = settings.optional_number("activation_func_clamp_value")
        found["up_offset"] = settings.optional_number("glu_linear_offset") or 0.0
        return found.build(cls)

    def modules(self, packing: Packing) -> dict[str, Module]:
        return {
            **dict.fromkeys(NORM_KEYS, Module((NORM_BEFORE,))),
            **self.projections(packing, "mlp."),
            "mlp.linear_fc2.post_layernorm.": Module((NORM_AFTER,)),
            "post_mlp_layernorm.": Module((NORM_AFTER,)),
            "layer_scalar": Module((STREAM_SCALE,)),
        }

    def projections(
        self, packing: Packing, prefix: str, expert: int | str | None = None
    ) -> dict[str, Module]:
        first = up = Module((UP,), Arrangement.ROWS, expert=expert)
        if self.gated and packing.fused_gate:
            first = up._replace(parts=(GATE, UP), sizes=(self.width,) * 2)
        elif self.gated:
            first = up._replace(parts=(GATE,))
        output = Module((OUTPUT,), Arrangement.COLUMNS, expert=expert)
        modules = {"linear_fc1": first, "dense_h_to_4h": first}
        modules |= {"linear_fc2": output, "dense_4h_to_h": output}
        if first.parts == (GATE,):
            modules["dense_h_to_4h_2"] = up
        return {f"{prefix}{name}.": module for name, module in modules.items()}
