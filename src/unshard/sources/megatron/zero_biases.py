"""Megatron gives some T5s biases that never leave zero. Without them, T5's own class fits."""

from dataclasses import replace

from unshard.containers import dtypes
from unshard.containers.tensor import Tensor
from unshard.sources.megatron.stores import RankTensors
from unshard.sources.model import Block, Cited, Model
from unshard.sources.ops.attention import Attention


def drop(model: Model, ranks: list[RankTensors]) -> Model:
    """Takes them out of `ranks` too: the head's, and all the others or none of them."""
    biases = [(rank, key) for rank in ranks for key in rank.tensors if key.endswith("bias")]
    of_head = [(rank, key) for rank, key in biases if "tokens_head" in key or "output_layer" in key]
    others = [pair for pair in biases if pair not in of_head]
    is_live = not _take_out_if_zeros(of_head)
    has_bias = Cited(is_live, f"{of_head[0][1]} is not zero" if is_live else "the tensors")
    model = replace(model, head=model.head and model.head.but(has_bias=has_bias))
    if not (others and _take_out_if_zeros(others)):
        return model
    stacks = {
        name: replace(stack, final_norm=stack.final_norm.but(has_bias=False))
        for name, stack in model.stacks.items()
    }
    return replace(model, stacks=stacks).with_blocks(_without_biases)


def _take_out_if_zeros(biases: list[tuple[RankTensors, str]]) -> bool:
    if not all(_is_zeros(rank.tensors[key]) for rank, key in biases):
        return False
    for rank, key in biases:
        del rank.tensors[key]
        rank.skipped[key] = "a bias of zeros"
    return True


def _is_zeros(bias: Tensor) -> bool:
    return bias.dtype in dtypes.FLOATS and not bias.floats().any()


def _without_biases(block: Block) -> Block:
    fields = ("qkv_bias", "output_bias") if isinstance(block.op, Attention) else ("has_bias",)
    norm = block.norm_before and block.norm_before.but(has_bias=False)
    return replace(block, op=block.op.but(**dict.fromkeys(fields, False)), norm_before=norm)
