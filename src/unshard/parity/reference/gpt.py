"""Megatron's GPT."""

import math

import torch

from unshard.parity.reference.model import Block, Context, Reference, attend, rms_normalize, unfuse
from unshard.parity.reference.weights import Kind
from unshard.sources.spec import DecoderSpec, Llama3Rope

NEAR_TIE = 1e-3  # of the largest router logit, or of 1: softmax cannot tell tiny ones apart


class Gpt(Reference[DecoderSpec]):
    stacks = ("",)

    def blocks(self, stack: str) -> list[Block]:
        layers = range(self.spec.layers)
        return [block for i in layers for block in (Block("", i, "attention"), Block("", i, "MLP"))]

    def token_vectors(self, ids: torch.Tensor) -> torch.Tensor:
        scale = math.sqrt(self.spec.hidden) if self.spec.scaled_embedding else 1
        return super().token_vectors(ids) * scale

    def position_vectors(self, positions: torch.Tensor) -> torch.Tensor:
        return self.weights.lookup("positions", positions)  # the first rank's copy answers

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.token_vectors(ids)
        return (
            x if self.spec.rope else x + self.position_vectors(torch.arange(ids.shape[1]).to(ids))
        )

    def branch(self, block: Block, x: torch.Tensor, context: Context) -> torch.Tensor:
        layer = f"layers.{block.layer}"
        if block.kind == "attention":
            return self._attention(layer, self._norm(f"{layer}.attention_norm", x), context)
        x = self._norm(f"{layer}.mlp_norm", x)
        return self._mixture(block.layer, x, context) if self.spec.experts else self._mlp(layer, x)

    def final_norm(self, stack: str, x: torch.Tensor) -> torch.Tensor:
        return self._norm("final_norm", x, "last norm")

    def in_view(self, queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """[queries, keys]: each token sees itself and, within the window, those before it."""
        distance = queries[:, None] - keys
        return (distance >= 0) & (
            distance <= (math.inf if self.spec.window is None else self.spec.window)
        )

    def router_logits(self, layer: int, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weights.whole(self.weights.parameters[f"layers.{layer}.router.weight"][0]).T

    def expert(self, layer: int, expert: int, x: torch.Tensor) -> torch.Tensor:
        return self._mlp(f"layers.{layer}.experts.{expert}", x)

    def _norm(self, role: str, x: torch.Tensor, kind: Kind = "norm") -> torch.Tensor:
        if self.spec.norm == "LayerNorm":
            x = x - x.mean(-1, keepdim=True)
        scale = self.weights.norm_scale(f"{role}.weight", self.spec.norm_adds_one, kind)
        bias = self.weights.replicated(f"{role}.bias")
        return rms_normalize(x, self.spec.epsilon) * scale + (0 if bias is None else bias)

    def _attention(self, layer: str, x: torch.Tensor, context: Context) -> torch.Tensor:
        spec = self.spec
        fused = self.weights.column_parallel(f"{layer}.qkv.weight", x)
        q, k, v = unfuse(
            fused, spec.row_order, (spec.heads, spec.groups, spec.groups), spec.head_dim
        )
        if spec.qk_norm:
            q, k = self._norm(f"{layer}.q_norm", q), self._norm(f"{layer}.k_norm", k)
        if spec.rope:
            q, k = self._turn(q, context.positions), self._turn(k, context.positions)
        k, v = (part.repeat_interleave(spec.heads // spec.groups, 2) for part in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(spec.head_dim)
        order = torch.arange(x.shape[1], device=x.device)
        visible = self.in_view(order, order) & context.mask[:, None]
        return self.weights.row_parallel(f"{layer}.out.weight", attend(scores, visible, v))

    def _turn(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Each pair of channels is a complex number, turned by position times frequency."""
        width = self.spec.rope_dim
        angles = (positions[:, None].float() * self._frequencies().to(x.device))[:, None]
        pair_axis, shape = (-1, (-1, 2)) if self.spec.rope_interleaved else (-2, (2, -1))
        real, imaginary = x[..., :width].unflatten(-1, shape).unbind(pair_axis)
        turned = torch.complex(real, imaginary) * torch.complex(angles.cos(), angles.sin())
        pairs = torch.stack([turned.real, turned.imag], pair_axis).flatten(-2)
        return torch.cat([pairs, x[..., width:]], -1)

    def _frequencies(self) -> torch.Tensor:
        # In float32 and in the frameworks' order of operations: at position 100,000, the last
        # bit of a frequency is a hundredth of a radian.
        width, scaling = self.spec.rope_dim, self.spec.rope_scaling
        plain: torch.Tensor = 1.0 / self.spec.rope_base ** (
            torch.arange(0, width, 2).float() / width
        )
        if not isinstance(scaling, Llama3Rope):
            return plain / (scaling or 1)
        turns = scaling.original_context / (2 * math.pi / plain)
        low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        return (1 - kept) * plain / scaling.factor + kept * plain

    def _mlp(self, module: str, x: torch.Tensor) -> torch.Tensor:
        project = self.weights.column_parallel
        separate = self.spec.gated and not self.spec.fused_gate
        up = project(f"{module}.up.weight", x) if separate else None
        inner = self.feed_forward(project(f"{module}.fc1.weight", x), up)
        return self.weights.row_parallel(f"{module}.fc2.weight", inner, "mlp out")

    def _mixture(self, layer: int, x: torch.Tensor, context: Context) -> torch.Tensor:
        logits = self.router_logits(layer, x)
        best, chosen = logits.topk(self.spec.top_k)
        preferred = context.preferred_experts
        if preferred is not None and preferred.shape == chosen.shape:
            margin = NEAR_TIE * logits.abs().amax(-1, keepdim=True).clamp(min=1)
            ranked = logits.gather(-1, preferred).sort(descending=True).values
            as_good = (ranked >= best - margin).all(-1, keepdim=True)
            chosen = torch.where(as_good, preferred, chosen)
        if self.spec.softmax_first:
            shares = logits.softmax(-1).gather(-1, chosen)
        else:
            shares = logits.gather(-1, chosen).softmax(-1)
        total = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            routed = (chosen == expert).any(-1)
            share = (shares * (chosen == expert)).sum(-1, keepdim=True)
            total[routed] += share[routed] * self.expert(layer, expert, x[routed])
        return total
