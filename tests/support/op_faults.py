"""More faults, in the math that only some families have. See `faults` for the rules."""

import torch

from tests.support.faults import EMBEDDING, HEAD, fault


def _scaled(export, pattern, kind, factor=1.01, at=...):
    for key in export.keys(pattern)[:1]:
        export.tensors[key] = export.tensors[key].float()
        export.tensors[key][at] *= factor
        return export.block(kind)
    return None


def _changed(export, pattern, kind, change):
    for key in export.keys(pattern)[:1]:
        export.tensors[key] = change(export.tensors[key].float()).contiguous()
        return export.block(kind)
    return None


@fault
def the_sinks_of_other_heads(export):
    return _changed(export, "sinks", "attention", lambda sinks: sinks.roll(1))


@fault
def the_clamp_off_by_a_tenth(export):
    if "swiglu_limit" in export.config:
        export.config["swiglu_limit"] *= 1.1
        return export.block("MLP", layer=0)
    return None


@fault
def gate_and_up_columns_not_alternating(export):
    return _changed(
        export, "gate_up_proj$", "MLP", lambda both: torch.cat([both[..., ::2], both[..., 1::2]], 2)
    )


@fault
def one_experts_bias_left_out(export):
    return _scaled(export, "down_proj_bias", "MLP", factor=0, at=2)


@fault
def the_routers_bias_left_out(export):
    return _scaled(export, r"router\.bias", "MLP", factor=0)


@fault
def all_queries_before_all_output_gates(export):
    if "linear_conv_kernel_dim" not in export.config:
        return None
    heads = export.config["num_attention_heads"]
    return _changed(
        export,
        "q_proj",
        "attention",
        lambda rows: rows.unflatten(0, (heads, 2, -1)).transpose(0, 1).flatten(0, 2),
    )


@fault
def the_delta_nets_norm_without_its_one(export):
    return _changed(export, r"linear_attn\.norm", "delta net", lambda weight: weight - 1)


@fault
def the_delta_nets_convolution_reversed(export):
    return _changed(export, r"linear_attn\.conv1d", "delta net", lambda kernel: kernel.flip(-1))


@fault
def the_delta_nets_strength_and_step_exchanged(export):
    return _changed(export, "in_proj_ba", "delta net", lambda rows: rows.roll(2, 0))


@fault
def the_delta_nets_decays_of_other_heads(export):
    return _changed(export, r"linear_attn\.A_log", "delta net", lambda decays: decays.roll(1))


@fault
def mambas_b_and_c_exchanged(export):
    if "ssm_state_size" not in export.config:
        return None
    size = export.config["n_groups"] * export.config["ssm_state_size"]
    start = 2 * export.config["mamba_num_heads"] * export.config["mamba_head_dim"]
    b_and_c = export.tensor(r"mixer\.in_proj")[start : start + 2 * size]
    b_and_c.copy_(b_and_c.roll(size, 0))
    return export.block("Mamba")


@fault
def mambas_skip_off_by_one_percent(export):
    return _scaled(export, r"mixer\.D", "Mamba")


@fault
def mambas_steps_of_other_heads(export):
    return _changed(export, r"mixer\.dt_bias", "Mamba", lambda steps: steps.roll(1))


@fault
def mambas_steps_clamped(export):
    if "time_step_min" in export.config:
        export.config |= {"time_step_min": 0.05, "time_step_limit": [0.05, 1e9]}
        return export.opening_block()
    return None


@fault
def the_latent_projection_off_by_one_percent(export):
    return _scaled(export, "fc1_latent_proj", "MLP")


@fault
def a_norm_over_all_heads_with_its_heads_in_another_order(export):
    norm, size = export.tensor("q_norm"), export.config.get("head_dim")
    if norm is not None and export.config["model_type"] in ("olmoe", "minimax_m2"):
        return _changed(export, "q_norm", "attention", lambda weight: weight.roll(size))
    return None


@fault
def the_streams_scale_off_by_one_percent(export):
    return _scaled(export, "layer_scalar", "MLP")


@fault
def twice_as_many_pairs_turning(export):
    if full := export.config.get("rope_parameters", {}).get("full_attention"):
        full["partial_rotary_factor"] *= 2
        return export.block("attention", export.config["layer_types"].index("full_attention"))
    return None


@fault
def the_heads_bias_left_out(export):
    return HEAD if export.tensors.pop("final_logits_bias", None) is not None else None


@fault
def one_entry_of_the_heads_bias(export):
    if (bias := export.tensors.get("final_logits_bias")) is not None:
        bias[0, -2] += 0.1
        return HEAD
    return None


@fault
def the_decoders_last_position_wrong(export):
    if (table := export.tensors.get("model.decoder.embed_positions.weight")) is not None:
        table[-1] = table[-2]
        return "the position table"
    return None


@fault
def the_decoders_own_embedding_with_a_wrong_row(export):
    if (table := export.tensors.get("model.decoder.embed_tokens.weight")) is not None:
        table[-2] = table[-3]
        return EMBEDDING
    return None


@fault
def one_bias_left_out_of_the_scaled_stream(export):
    return _scaled(export, r"fc2\.bias", "MLP", factor=10)
