"""Megatron Core's T5Model with local layers. The package has its config, but no builder."""

import copy
from typing import Any

import torch
from megatron.core.models.T5 import T5Model, t5_spec

from oracle.recording import Failed

_PASSED_ON = (
    *("share_embeddings_and_output_weights", "position_embedding_type", "rotary_percent"),
    *("relative_attention_num_buckets", "relative_attention_max_distance"),
)


def build(model_config: Any) -> Any:
    """As pretrain_t5.py does: the stacks share one config, but for the encoder's depth."""
    decoder, encoder = model_config.transformer, copy.copy(model_config.transformer)
    if decoder.transformer_impl != "local" or decoder.pipeline_model_parallel_size > 1:
        raise Failed("T5 is recorded only with local layers and without a pipeline.")
    encoder.num_layers = model_config.encoder_num_layers
    return T5Model(
        decoder,
        encoder,
        t5_spec.get_t5_encoder_with_local_block_spec(encoder.num_layers),
        t5_spec.get_t5_decoder_with_local_block_spec(decoder.num_layers),
        vocab_size=model_config.vocab_size,
        max_sequence_length=model_config.seq_length,
        parallel_output=False,
        **{name: getattr(model_config, name) for name in _PASSED_ON},
    )


def inputs(ids: torch.Tensor, target_length: int, tokenizer: Any) -> dict[str, torch.Tensor]:
    """The last row is padded, and the targets start with bos as in training."""
    mask, targets = torch.ones_like(ids), ids.flip(0, 1)[:, :target_length].contiguous()
    mask[-1, -11:] = 0
    targets[:, 0] = tokenizer.bos_id
    return {"input_ids": ids, "attention_mask": mask, "decoder_input_ids": targets}


@torch.no_grad()
def forward(
    model: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    decoder_input_ids: torch.Tensor,
) -> torch.Tensor:
    length = decoder_input_ids.shape[1]
    padding = attention_mask[:, None, None, :] == 0  # in Megatron's masks, true hides a key
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    return model(input_ids, decoder_input_ids, padding, future, padding)
