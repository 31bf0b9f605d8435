"""Settings that are known to leave the math alone. Any other that we do not read is listed."""

# ruff: noqa: SIM905 - hundreds of names read better as text

_PARALLELISM = ("model", "context", "data", "sequence", "tensor", "expert")
# A setting whose name has one of these words is about training, speed or bookkeeping.
_WORDS = frozenset(
    """
    adam adlr allreduce amax amp async autocast barrier batch bf16 bucket cache checkpoint
    checkpoints ckpt comm cp cpu cuda data dataloader dataset ddp decay deepep deterministic dir
    dispatcher dist distributed dropout dtype eval exit fim fp16 fp32 fp4 fp8 fsdp fuse fused fusion
    gc gemm grad gradient gradients grads grpo gtp hybridep inference init inprocess interval iter
    iters kitchen load log logger logging loss lr memory metrics microbatch momentum muon nccl nsys
    offload offloading optim optimizer overlap p2p path pipeline profile quant rank
    recompute recorder rerun rl rng save seed sft straggler sync te tensorboard timeout timers
    timing tokenizer tiktoken tp train triton ub valid validation wandb warmup wgrad workers
    """.split()
)
# These belong to features with a switch of their own, which is checked, or to other models.
_PREFIXES = tuple(
    """
    _ bert_ biencoder_ csa_ dino_ dsa_ gdn_ gdp_ ict_ linear_ mamba_ mhc_ mtp_ mup_ retriever_
    retro_ vision_ wide_residual_
    """.split()
)
# Known by name. Some bear on the math in one framework or with one feature, and are read there.
_NAMES = frozenset(
    """
    add_position_embedding add_qkv_bias align_param_gather allow_ambiguous_pad_tokens
    answer_only_loss app_tag_run_name app_tag_run_version apply_query_key_layer_scaling
    apply_wd_to_qk_layernorm arch attention_backend attention_latent_norm_epsilon calc_ft_timeouts
    classes_fraction clone_scatter_output_in_embedding coordinator_host
    create_separate_param_all_gather_groups decoder_num_layers decoder_seq_length
    deprecated_use_mcore_models disable_jit_fuser disable_msc_deprecated
    disable_symmetric_registration disagg_kv_transport_backend distribute_saved_activations
    dump_param_to_param_group_map embedding_min_norm enable_chunked_prefill enable_experimental
    enable_ft_package enable_full_sharding_in_hsdp enable_gloo_process_groups enable_msc
    encoder_num_layers encoder_seq_length error_injection_rate error_injection_type
    expert_outer_dp_sharding_strategy external_gpu_device_mapping fake_process_group
    fault_injector_delay_start_iteration fault_injector_fault_delay
    fault_injector_fault_probabilities fault_injector_fault_types fault_injector_mtti_seconds
    fault_injector_num_ranks fault_injector_offset_seconds fault_injector_ranks ffn_hidden_size
    finetune flash_attention_version flash_decode forward_step_fn freeze_all_layers
    freeze_base_model_for_mtp generation_config heterogeneous_layers_config_encoded_json hf_model_id
    hidden_steps high_priority_stream_groups host hybrid_attention_ratio hybrid_mlp_ratio hysteresis
    img_h img_w iterations_to_skip langrl_env_config layer_wise_param_layout library lion_beta1
    lion_beta2 mask_factor mask_prob mask_type max_position_embeddings max_seq_length_per_sample
    max_steps max_tokens_to_oom mcore_gpt min_offloaded_tensor_size mlp_chunks_for_prefill
    mlp_chunks_for_training mmap_bin_files moe_apply_probs_on_input moe_enable_routing_replay
    moe_ep_invariant_combine moe_expert_capacity_factor moe_ffn_hidden_size moe_frequency
    moe_input_jitter_eps moe_latent_size moe_layer_freq moe_megakernel_backend
    moe_megakernel_backend_config moe_mlp_glu_interleave_size moe_ncclep_zero_copy
    moe_num_hash_layers moe_pad_expert_input_to_capacity moe_paged_stash moe_paged_stash_page_size
    moe_router_bias_update_rate moe_router_enable_expert_bias moe_router_force_biased
    moe_router_force_load_balancing moe_router_group_topk moe_router_num_groups
    moe_router_padding_for_quantization moe_router_qb_num_bins moe_router_quantile_balancing_ema
    moe_router_quantile_balancing_estimation_scope moe_router_score_function
    moe_router_topk_limited_devices moe_router_topk_scaling_factor
    moe_routing_trace_capture_hidden_states moe_routing_trace_capture_logits
    moe_routing_trace_dump_weights moe_shared_expert_gate moe_shared_expert_glu_interleave_size
    moe_shared_expert_intermediate_size moe_shortcut_connection moe_shortcut_disable_mtp
    moe_shortcut_parallel moe_shortcut_post_norm moe_single_grouped_bias moe_single_grouped_weight
    moe_token_drop_policy moe_token_dropping moe_upcycling_granularity moe_use_grouped_tensor
    moe_use_norm_before_up_proj moe_use_upcycling mrope_section mscale mscale_all_dim name
    nemo_version new_decoder_architecture no_persist_layer_norm normalize_attention_scores
    num_channels num_classes num_query_groups num_self_attention_per_cross_attention
    num_speculative_tokens nvtx_ranges onnx_safe openai_gelu original_max_position_embeddings
    otel_enabled otel_service_name otel_span_groups outer_dp_sharding_strategy
    output_bert_embeddings output_projection_groups override_opt_param_scheduler
    pad_packed_seq_alignment pad_vocab_size padded_vocab_size parallel_attention parallel_output
    patch_dim peft perform_initialization persist_layer_norm phase_transition_iterations
    post_process pre_process precision pytorch_profiler_collect_callstack
    pytorch_profiler_collect_chakra pytorch_profiler_collect_shapes qk_clip qk_clip_alpha
    qk_clip_threshold qk_head_dim qk_pos_emb_head_dim query_in_block_prob record_shapes refit_method
    relative_attention_max_distance relative_attention_num_buckets
    relative_position_bias_self_attention_only renormalize_blend_weights replication
    replication_factor replication_jump reset_attention_mask reset_position_ids
    restore_modelopt_state result_rejected_tracker_filename rmsnorm_impl rope_scaling_factor
    rope_type rotary_scaling_factor run_workload_inspector_server sample_rate seq_length
    sequence_packing_scheduler sharp sharp_enabled_group short_seq_prob should_pad_vocab
    special_tokens split squared_relu standalone_embedding_stage suggested_communication_unit_size
    swin_backbone_type symmetric_ar_type target test_mode tokens_head_bias
    torch_fsdp2_reshard_after_forward transformer_block_type transformer_engine transformer_impl
    trust_remote_code use_arbitrary_attention_mask use_emha use_flash_attention use_flash_attn
    use_gigatoken use_gloo_process_groups use_legacy_static_engine use_mcore_models
    use_one_sent_docs use_pytorch_profiler use_rotary_position_embeddings use_sharp use_torch_fsdp2
    use_transformer_engine_full_layer_spec use_transformer_engine_op_fuser v_head_dim
    variable_seq_lengths verify_integrity vocab_extra_ids window_attn_skip_freq world_size yaml_cfg
    yarn_beta_fast yarn_beta_slow yarn_correction_range_round_to_int
    yarn_original_max_position_embeddings
    """.split()
)


def is_harmless(key: str) -> bool:
    return (
        key in _NAMES
        or key.startswith(_PREFIXES)
        or not _WORDS.isdisjoint(key.split("_"))
        or any(f"{kind}_parallel" in key for kind in _PARALLELISM)
    )
