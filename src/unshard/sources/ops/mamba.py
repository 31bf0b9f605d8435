"""Mamba-2: each head writes to a decaying state, and reads from it, with its group's vectors."""

from dataclasses import dataclass
from typing import ClassVar, Self

from unshard.sources.findings import Findings
from unshard.sources.model import Norm
from unshard.sources.ops.attention import OUTPUT_GATE, VALUE
from unshard.sources.ops.base import Basics, MegatronOp, Module, Packing, split_up
from unshard.sources.ops.delta_net import LOG_DECAY, OUTPUT_NORM, STEP, STEP_BIAS
from unshard.sources.roles import NORM_BEFORE, OUTPUT, Arrangement, Part
from unshard.sources.settings import Settings

WRITE, READ, SKIP = Part("write"), Part("read"), Part("skip")  # the paper's B, C and D
CONVOLUTIONS = {part: Part(f"{part}_convolution") for part in (VALUE, WRITE, READ)}
KERNEL = 4


@dataclass(frozen=True, kw_only=True)
class Mamba2(MegatronOp):
    kind: ClassVar[str] = "Mamba"
    letter: ClassVar[str] = "M"

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    output_norm: Norm  # over each group, after the gate

    @classmethod
    def read(cls, settings: Settings, basics: Basics, layer: int) -> Self:
        found = Findings(settings)
        found["head_dim"] = head_dim = settings.integer("mamba_head_dim")
        found["heads"] = settings.integer("mamba_num_heads", max(1, 2 * basics.hidden // head_dim))
        found["groups"] = settings.integer("mamba_num_groups")
        found["state_dim"] = settings.integer("mamba_state_dim")
        found.put("Megatron's Mamba layer", output_norm=Norm(epsilon=1e-5))
        if found["heads"] % found["groups"]:
            settings.refuse("mamba_num_groups does not divide mamba_num_heads.")
        return found.build(cls)

    def widths(self) -> dict[Part, int]:
        """Of the input projections, in the order in which they are fused."""
        inner, states = self.heads * self.head_dim, self.groups * self.state_dim
        return {OUTPUT_GATE: inner, VALUE: inner, WRITE: states, READ: states, STEP: self.heads}

    def modules(self, packing: Packing) -> dict[str, Module]:
        widths, names, rows = self.widths(), ("z", "x", "B", "C", "dt"), Arrangement.ROWS
        convolved = {convolution: widths[part] for part, convolution in CONVOLUTIONS.items()}
        modules = {
            "in_proj.layer_norm_": Module((NORM_BEFORE,)),
            **split_up("in_proj.", widths, names),
            **split_up("conv1d.", convolved, names[1:]),
            **split_up("conv1d_", convolved, names[1:]),
            "dt_bias": Module((STEP_BIAS,), rows),
            "A_log": Module((LOG_DECAY,), rows),
            "D": Module((SKIP,), rows),
            "norm.": Module((OUTPUT_NORM,), rows),
            "out_proj.": Module((OUTPUT,), Arrangement.COLUMNS),
        }
        return {f"mixer.{key}": module for key, module in modules.items()}
