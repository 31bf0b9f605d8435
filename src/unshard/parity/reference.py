"""The source's forward pass in plain torch, on its own tensors in their own layout."""

from collections.abc import Mapping
from typing import Any

import torch

from unshard.discovery import import_all
from unshard.parity.branch import Branch, Context, capped, normalize
from unshard.parity.source_weights import SourceWeights
from unshard.sources.model import Model
from unshard.sources.roles import EMBEDDING, FINAL_NORM, HEAD, HEAD_BIAS, POSITIONS, Owner, Role

Inputs = Mapping[str, torch.Tensor]  # under Transformers' names


class Reference:
    def __init__(self, model: Model, weights: SourceWeights) -> None:
        import_all("unshard.parity.ops")
        self.model, self.weights = model, weights
        self.branches: list[Branch[Any]] = [
            Branch.by_op[type(block.op)](owner, block, weights) for owner, block in model.blocks()
        ]
        self.last_stack = list(model.stacks)[-1]

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        """Logits, or an encoder's output."""
        memory = memory_mask = None
        for stack in self.model.stacks:
            ids, mask = self.inputs_of(stack, inputs)
            positions = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
            context = Context(mask, positions, memory=memory, memory_mask=memory_mask)
            x = self.embed(ids)
            for branch in self.branches:
                if branch.owner.stack == stack:
                    x = branch.onto(x, branch(x, context))
            memory, memory_mask = self.final_norm(stack, x), mask
        assert memory is not None
        return self.head(memory) if self.model.head else memory

    def input_prefix(self, stack: str) -> str:
        return "decoder_" if stack == "decoder" and "encoder" in self.model.stacks else ""

    def inputs_of(self, stack: str, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        """A stack's ids and its mask."""
        prefix = self.input_prefix(stack)
        ids = inputs[f"{prefix}input_ids"]
        return ids, inputs.get(f"{prefix}attention_mask", torch.ones_like(ids)).bool()

    def token_vectors(self, ids: torch.Tensor) -> torch.Tensor:
        return self.weights.lookup(EMBEDDING, ids) * self.model.embedding.scale

    def position_vectors(self, positions: torch.Tensor) -> torch.Tensor:
        return self.weights.lookup(POSITIONS, positions)  # the first rank's copy answers

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        x = self.token_vectors(ids)
        if self.model.embedding.learned_positions:
            return x + self.position_vectors(torch.arange(ids.shape[1]).to(ids))
        return x

    def final_norm(self, stack: str, x: torch.Tensor) -> torch.Tensor:
        norm = self.model.stacks[stack].final_norm
        return normalize(x, norm, Role(Owner(stack), FINAL_NORM), self.weights)

    def head(self, x: torch.Tensor) -> torch.Tensor:
        head = self.model.head
        assert head is not None
        role = EMBEDDING if head.tied else HEAD
        logits = self.weights.linear(role.owner, x * head.scale, role.part)
        if head.tied and head.has_bias:  # an untied head has added its own
            logits = logits + self.weights.whole(HEAD_BIAS)
        return capped(logits, head.cap)
