"""The math of Megatron-LM's `args`, which changes its meaning from one release to the next."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from unshard.sources.megatron import core_t5, gpt_model
from unshard.sources.megatron.gpt_model import Positions
from unshard.sources.megatron.stores import FSDP_FORMATS
from unshard.sources.model import Activation, Model
from unshard.sources.ops import rope
from unshard.sources.ops.base import Basics
from unshard.sources.ops.rope import LinearScaling, Llama3Scaling, Rope
from unshard.sources.settings import REQUIRED, Settings, show

# Flags that came later than rotary_base, before which the base was fixed.
_SINCE_ROTARY_BASE = {"ckpt_format", "config_logger_dir", "use_rope_scaling", "attention_backend"}


_STOCK_SPECS = [
    [f"megatron.core.models.{kind}.{kind}_layer_specs", f"{kind}_stack_spec"]
    for kind in ("hybrid", "mamba")
]


class Release(NamedTuple):
    """What the files show of it. None means that they cannot tell."""

    from_0_19: bool | None
    from_0_20: bool


def refuse_other_layers(args: Settings) -> None:
    old_layers = "Megatron-LM's layers from before Megatron Core do not convert."
    args.require_off("use_legacy_models", why=old_layers)
    if "use_legacy_models" not in args.values:
        args.require_off("use_mcore_models", True, why=old_layers)
    args.require_off(
        "spec", *_STOCK_SPECS, why="That is a custom layer, whose math no setting shows."
    )
    args.require_off(
        "ckpt_format", "torch", "torch_dist", "zarr", *FSDP_FORMATS, why="It cannot be read."
    )


def read_model(args: Settings, release: Release, is_t5: bool) -> Model:
    read_basics = partial(_read_basics, args, release)
    if is_t5:
        return core_t5.read_model(args, read_basics)
    return gpt_model.build(args, read_basics(gpt_model.POSITIONS))


def _read_basics(args: Settings, release: Release, kinds: Mapping[str, Positions]) -> Basics:
    # The parser gives every flag a value. If the sizes are absent, the trainer kept the model's
    # settings elsewhere, and Megatron's defaults say nothing about them.
    is_whole = bool({"num_layers", "encoder_num_layers"} & args.values.keys())
    if not is_whole:
        _require_stated(args)

    found = gpt_model.read_sizes(args)
    grouped = args.flag("group_query_attention", bool(args.supplied.stated.get("num_query_groups")))
    found["groups"] = args.integer("num_query_groups") if grouped else found["heads"]
    found["norm"] = gpt_model.read_norm(
        args,
        adds_one=("layernorm_zero_centered_gamma", "apply_layernorm_1p"),
        epsilon=("layernorm_epsilon", "norm_epsilon"),
    )
    found["activation"] = _activation(args)
    found["gated"] = args.flag("swiglu") or args.flag("quick_geglu")
    found["linear_bias"] = args.flag("add_bias_linear", True)
    found["qkv_bias"] = args.flag("add_bias_linear", True) or args.flag("add_qkv_bias")
    found["tied"] = not args.flag("untie_embeddings_and_output_weights")
    positions = args.choice("position_embedding_type", "learned_absolute", kinds)
    found["learned_positions"] = has_table = positions == "learned"
    found["context"] = gpt_model.read_context(args, has_table, "max_position_embeddings")
    if positions in ("rope", "yarn"):
        is_early = is_whole and not _SINCE_ROTARY_BASE & args.values.keys()
        plain = rope.read_plain(args, args.number("rotary_base", 10000 if is_early else REQUIRED))
        found["rope"] = yarn(args, plain) if positions == "yarn" else _rope(args, plain, release)
    else:
        found.put(found.origins["learned_positions"], rope=None)
    return found.build(Basics)


def _require_stated(args: Settings) -> None:
    """No tensor would show a wrong default for these."""
    keys = ("swiglu", "position_embedding_type", "rotary_percent", "use_rope_scaling")
    if any(args.peek(key) is None for key in ("num_layers", *keys)):
        args.refuse(
            "args holds no model settings. A trainer such as ms-swift 4 takes them from its base "
            "model, so Megatron's defaults do not apply."
        )
    for key in keys:
        args.get(key, REQUIRED)
    args.note("args holds no model settings. Windows and whatever else --set left out are off.")


def yarn(args: Settings, plain: Rope) -> Rope:
    factor = args.number("rotary_scaling_factor", 1)
    gains = [rope.read_gain(args, factor, *pair) for pair in (("mscale", 1), ("mscale_all_dim", 0))]
    return rope.with_yarn(args, plain, factor, gains[0] / gains[1])


def _activation(args: Settings) -> Activation:
    if args.flag("swiglu"):
        return "silu"
    if args.flag("quick_geglu"):
        return "quick_gelu"
    if args.flag("squared_relu"):
        return "relu2"
    return gpt_model.as_computed(args, "gelu", args.flag("bias_gelu_fusion", True))


def _rope(args: Settings, plain: Rope, release: Release) -> Rope:
    if args.peek("rope_scaling"):
        return _as_ms_swift_scales(args, plain)
    if "rope_scaling" in args.values:
        why = "Some releases of ms-swift 3 override it, and the checkpoint does not show which ran."
        args.require_off("multi_latent_attention", why="ms-swift 3 gives it a rope of its own.")
        args.require_off("use_rope_scaling", why=why)
        args.require_off("rotary_percent", 1, why=why)
    llama3 = _llama3(args, release.from_0_20)
    return rope.stretched(args, plain, llama3, _linear_key(args, release.from_0_19))


def _as_ms_swift_scales(args: Settings, plain: Rope) -> Rope:
    """ms-swift 3 keeps Transformers' dict, and replaces Megatron's frequencies by that one's."""

    def number(key: str) -> float:
        return args.number(f"rope_scaling.{key}")

    kind = args.get(("rope_scaling.rope_type", "rope_scaling.type"))
    args.require_off("rotary_seq_len_interpolation_factor", 1)
    args.require_off("rotary_percent", 1, why="ms-swift 3's rope_scaling may have replaced it.")
    args.require_off("multi_latent_attention", why="ms-swift 3 gives it a rope of its own.")
    scaling: rope.Scaling = None
    if kind == "linear":
        scaling = LinearScaling(number("factor"))
    elif kind == "llama3":
        context = args.integer("rope_scaling.original_max_position_embeddings")
        low, high = number("low_freq_factor"), number("high_freq_factor")
        scaling = Llama3Scaling(number("factor"), low, high, context)
    elif kind not in ("default", "mrope"):
        # Its YaRN is that of the Transformers release that was installed, and those differ.
        args.refuse(
            f"rope_scaling has the type {show(kind)}. Of ms-swift 3's, only default, linear and "
            "llama3 convert."
        )
    return plain.scaled(scaling, args.take_origin())


def _llama3(args: Settings, from_0_20: bool) -> Llama3Scaling | None:
    if not args.flag("use_rope_scaling"):
        return None
    if from_0_20:
        return rope.read_llama3(args, args.number("rope_scaling_factor", 8))
    if args.peek("rope_scaling_factor", 8) != 8 and not args.peek("scale_factor"):
        args.note(
            "Megatron-LM before 0.20 ran with a rope factor of 8, whatever rope_scaling_factor "
            "says. If your own model builder passed it on, pass --set scale_factor=N."
        )
    return rope.read_llama3(args, args.number("scale_factor", 8))


def _linear_key(args: Settings, from_0_19: bool | None) -> str:
    in_args, in_model = "rotary_seq_len_interpolation_factor", "seq_len_interpolation_factor"
    if from_0_19:
        return in_args
    if args.peek(in_args, 1) != 1 and not args.peek(in_model):
        advice = f"Pass --set {in_model}=N with the factor that the model ran with (1 for none)."
        if from_0_19 is None:
            args.refuse(
                f"Megatron-LM ignored {in_args} before 0.19, and these files do not show their "
                f"release. {advice}"
            )
        args.note(f"Megatron-LM before 0.19 ignored {in_args}. If yours did not: {advice}")
    return in_model
