"""The gated delta net: linear attention, whose heads each correct and decay a matrix of memory."""

from dataclasses import dataclass
from typing import ClassVar, Self

from unshard.sources.findings import Findings
from unshard.sources.model import Norm
from unshard.sources.ops.attention import KEY, OUTPUT_GATE, QUERY, VALUE
from unshard.sources.ops.base import Basics, MegatronOp, Module, Packing, is_on_in_layer, split_up
from unshard.sources.roles import NORM_BEFORE, OUTPUT, Arrangement, Part
from unshard.sources.settings import Settings

STRENGTH, STEP = Part("strength"), Part("step")  # Megatron's beta and alpha
STEP_BIAS, LOG_DECAY, OUTPUT_NORM = Part("step_bias"), Part("log_decay"), Part("output_norm")
CONVOLUTIONS = {part: Part(f"{part}_convolution") for part in (QUERY, KEY, VALUE)}
_VARIANT = "experimental_attention_variant"


@dataclass(frozen=True, kw_only=True)
class DeltaNet(MegatronOp):
    kind: ClassVar[str] = "delta net"
    letter: ClassVar[str] = "G"
    replaces: ClassVar[str] = "*"

    key_heads: int
    key_dim: int
    value_heads: int
    value_dim: int
    kernel: int  # of the causal convolution
    output_norm: Norm  # over each value head

    @classmethod
    def replaces_the_usual(cls, settings: Settings, layers: int, layer: int) -> bool:
        settings.require_off(_VARIANT, "gdn", "gated_delta_net")
        if not settings.peek(_VARIANT):
            return False
        return bool(is_on_in_layer(settings, "linear_attention_freq", layers, layer, "not last"))

    @classmethod
    def read(cls, settings: Settings, basics: Basics, layer: int) -> Self:
        found = Findings(settings)
        found["key_heads"] = settings.integer("linear_num_key_heads")
        found["key_dim"] = settings.integer("linear_key_head_dim")
        found["value_heads"] = settings.integer("linear_num_value_heads")
        found["value_dim"] = settings.integer("linear_value_head_dim")
        found["kernel"] = settings.integer("linear_conv_kernel_dim")
        found.take(basics, output_norm="norm")
        if basics.activation != "silu":
            settings.refuse(
                f"A delta net converts only with SiLU ({basics.origins['activation']})."
            )
        if found["value_heads"] % found["key_heads"]:
            settings.refuse("linear_num_key_heads does not divide linear_num_value_heads.")
        return found.build(cls)

    def widths(self) -> dict[Part, int]:
        """Of the input projections, in the order in which Megatron fuses them."""
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        heads = self.value_heads
        return {
            QUERY: keys,
            KEY: keys,
            VALUE: values,
            OUTPUT_GATE: values,
            STRENGTH: heads,
            STEP: heads,
        }

    def modules(self, packing: Packing) -> dict[str, Module]:
        widths, names = self.widths(), ("query", "key", "value", "z", "beta", "alpha")
        convolved = {convolution: widths[part] for part, convolution in CONVOLUTIONS.items()}
        modules = {
            "in_proj.layer_norm_": Module((NORM_BEFORE,)),
            **split_up("in_proj.", widths, names),
            **split_up("conv1d.", convolved, names),
            "dt_bias": Module((STEP_BIAS,), Arrangement.ROWS),
            "A_log": Module((LOG_DECAY,), Arrangement.ROWS),
            "out_norm.": Module((OUTPUT_NORM,)),
            "out_proj.": Module((OUTPUT,), Arrangement.COLUMNS),
        }
        return {f"self_attention.{key}": module for key, module in modules.items()}
