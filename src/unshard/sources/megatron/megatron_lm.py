"""Megatron-LM, whose settings are its `args`, and Megatron-Bridge, which shares its folders."""

from dataclasses import replace
from typing import Any

from unshard.containers.documents import note_values, read_yaml
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources.checkpoint import Checkpoint, Padding
from unshard.sources.megatron import gpt_settings, gpt_tensors, megatron_tokenizer, provider
from unshard.sources.megatron.harmless import is_harmless
from unshard.sources.megatron.stores import Distributed, Parallelism, RankFiles
from unshard.sources.save_names import step_number
from unshard.sources.settings import Settings, Supplied, section
from unshard.sources.spec import Activation, DecoderSpec, Llama3Rope

RUN_CONFIG = "run_config.yaml"


def load_distributed(saved: Distributed, supplied: Supplied) -> Checkpoint:
    if "args" in saved.common:
        return _load_with_args(saved, saved.common, supplied)
    if not (saved.folder / RUN_CONFIG).exists():
        raise Refusal(
            f"{saved.folder} has weights but no settings: common.pt, {RUN_CONFIG} or NeMo's "
            "config beside it is missing."
        )
    run = read_yaml(saved.folder / RUN_CONFIG)
    model = section(run.get("model"), f"`model` in {saved.folder / RUN_CONFIG}")
    values = provider.flatten(model) | {key: run.get(key) for key in ("tokenizer", "peft")}
    settings = Settings(values, RUN_CONFIG, "Megatron-Bridge", supplied)
    settings.require_off("peft", why="This is an adapter. Merge it into its base model first.")
    spec = provider.read_spec(settings, [provider.class_name(model)])
    padding = provider.read_padding(settings)
    return _finish("Megatron-Bridge", saved, saved.common, settings, spec, padding, "tokenizer.")


def load_rank_files(files: RankFiles, supplied: Supplied) -> Checkpoint:
    return _load_with_args(files, files.first, supplied)


def _load_with_args(weights: Distributed | RankFiles, state: Any, supplied: Supplied) -> Checkpoint:
    saved = section(getattr(state["args"], "state", None), f"`args` in {weights.folder}")
    args = {key: list(value) if isinstance(value, tuple) else value for key, value in saved.items()}
    settings = Settings(note_values(weights.folder, args), "args", "Megatron-LM", supplied)
    from_0_20 = (weights.folder / RUN_CONFIG).exists()
    # Files for each rank do not show whether they are from 0.16 to 0.18 or from 0.19.
    from_0_19: bool | None = from_0_20
    if isinstance(weights, Distributed):
        from_0_19 = weights.has_common_item
    elif not from_0_20 and "layernorm_epsilon" in args and "norm_epsilon" not in args:
        from_0_19 = None
    spec = read_spec(settings, from_0_19, from_0_20)
    # A vocab_size in args only sizes the null tokenizer; the padded size is what was built.
    padding = replace(provider.read_padding(settings), outright=None)
    if "vocab_size" in supplied.stated:
        padding = replace(padding, outright=settings.integer("vocab_size"))
    return _finish("Megatron-LM", weights, state, settings, spec, padding, "")


def read_spec(settings: Settings, from_0_19: bool | None, from_0_20: bool) -> DecoderSpec:
    old_layers = "Megatron-LM's layers from before Megatron Core do not convert."
    settings.require_off("use_legacy_models", why=old_layers)
    if "use_legacy_models" not in settings.values:
        settings.require_off("use_mcore_models", True, why=old_layers)
    settings.require_off("spec", why="That is a custom layer, whose math no setting shows.")
    settings.require_off("ckpt_format", "torch", "torch_dist", "zarr", why="It cannot be read.")

    found = gpt_settings.read_shared(settings)
    grouped = settings.flag("group_query_attention")
    found["groups"] = settings.integer("num_query_groups") if grouped else found["heads"]
    found["norm"] = provider.read_norm(settings)
    found["norm_adds_one"] = settings.flag(("layernorm_zero_centered_gamma", "apply_layernorm_1p"))
    found["activation"] = _activation(settings)
    found["gated"] = settings.flag("swiglu")
    found["linear_bias"] = settings.flag("add_bias_linear", True)
    found["qkv_bias"] = settings.flag("add_bias_linear", True) or settings.flag("add_qkv_bias")
    found["tied"] = not settings.flag("untie_embeddings_and_output_weights")
    found["context"] = settings.integer("max_position_embeddings")
    found["scaled_embedding"] = False
    found["rope_scaling"] = gpt_settings.rope_scaling(
        settings, _llama3(settings, from_0_20), _linear_rope_key(settings, from_0_19)
    )
    return gpt_settings.build(settings, found)


def _activation(settings: Settings) -> Activation:
    if settings.flag("swiglu"):
        return "silu"
    if settings.flag("squared_relu"):
        return "relu2"
    return gpt_settings.as_computed("gelu", settings.flag("bias_gelu_fusion", True))


def _llama3(settings: Settings, from_0_20: bool) -> Llama3Rope | None:
    if not settings.flag("use_rope_scaling"):
        return None
    if from_0_20:
        return gpt_settings.llama3_rope(settings, settings.number("rope_scaling_factor", 8))
    if settings.peek("rope_scaling_factor", 8) != 8 and not settings.peek("scale_factor"):
        settings.notes.append(
            "Megatron-LM before 0.20 ran with a rope factor of 8, whatever rope_scaling_factor "
            "says. If your own model builder passed it on, pass --set scale_factor=N."
        )
    return gpt_settings.llama3_rope(settings, settings.number("scale_factor", 8))


def _linear_rope_key(settings: Settings, from_0_19: bool | None) -> str:
    in_args, in_model = "rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"
    if from_0_19:
        return in_args
    if settings.peek(in_args, 1) != 1 and not settings.peek(in_model):
        advice = f"Pass --set {in_model}=N with the factor that the model ran with (1 for none)."
        if from_0_19 is None:
            settings.refuse(
                f"Megatron-LM ignored {in_args} before 0.19, and these files do not show their "
                f"release. {advice}"
            )
        settings.notes.append(
            f"Megatron-LM before 0.19 ignored {in_args}. If yours did not: {advice}"
        )
    return in_model


def _finish(
    framework: str,
    weights: Distributed | RankFiles,
    state: Any,
    settings: Settings,
    spec: DecoderSpec,
    padding: Padding,
    tokenizer_prefix: str,
) -> Checkpoint:
    folder: Place = weights.folder
    tokenizer = megatron_tokenizer.describe(settings, folder, tokenizer_prefix)
    sizes = Parallelism()
    if isinstance(weights, RankFiles):
        experts = settings.integer("expert_model_parallel_size", 1)
        sizes = Parallelism(
            settings.integer("tensor_model_parallel_size", 1),
            settings.integer("pipeline_model_parallel_size", 1),
            experts,
            settings.count("expert_tensor_parallel_size") or None if spec.experts else None,
        )
    settings.finish()
    shares = weights.shares(sizes) if isinstance(weights, RankFiles) else weights.shares()
    step = step_number(folder.name)
    step = state.get("iteration") if step is None else step
    return Checkpoint(
        format=f"{framework} ({getattr(weights, 'backend', 'torch files')})",
        step=step if isinstance(step, int) else None,
        spec=spec,
        inventory=gpt_tensors.name_tensors(shares, sizes, spec),
        tokenizer=replace(tokenizer, generation=provider.generation_defaults(settings)),
        padding=padding,
        unknown_settings=settings.unknown(is_harmless),
        notes=settings.notes,
    )
