"""slime, and miles, its fork: Megatron-LM's folders and args, with a model builder of their own."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from unshard.sources.checkpoint import Checkpoint
from unshard.sources.megatron import arguments, megatron_lm
from unshard.sources.megatron.megatron_lm import Weights
from unshard.sources.settings import Settings, Supplied
from unshard.sources.trainers import reading, transformers_config
from unshard.sources.trainers.config_rope import Builder
from unshard.sources.trainers.reading import Math

# Their builder hands GPTModel neither rope factor, as Megatron-LM's did not before 0.19.
_AS_THEY_BUILD = arguments.Release(from_0_19=False, from_0_20=False)


def wrote(args: Mapping[str, Any]) -> bool:
    return "hf_checkpoint" in args or "megatron_to_hf_mode" in args


def load(weights: Weights, state: Mapping[str, Any], supplied: Supplied) -> Checkpoint:
    args = megatron_lm.read_args(weights, state, supplied)
    why = "That is a custom model, whose math no setting shows."
    args.require_off("custom_model_provider_path", why=why)
    started_from, config = args.text("hf_checkpoint"), None
    if args.peek("megatron_to_hf_mode") != "bridge":
        math = Math(*megatron_lm.read_math(weights, args, _AS_THEY_BUILD))
    elif config := transformers_config.find(args, weights.folder):
        math = _of_a_config(args, config)
    else:
        raise transformers_config.missing(args, "In bridge mode, slime or miles", started_from)
    checkpoint = reading.finish("slime or miles", weights, state, args, math)
    if config:
        reading.require_vocabulary(checkpoint, config)

    described = checkpoint.tokenizer
    if described.packed:
        return checkpoint
    if folder := reading.tokenizer_folder(args, weights.folder):
        return reading.with_tokenizer(checkpoint, folder, started_from)
    return replace(checkpoint, tokenizer=replace(described, named=described.named or started_from))


def _of_a_config(args: Settings, config: Settings) -> Math:
    """Of args, only the parallel sizes reach the model."""
    restated = transformers_config.restate(config, Builder.BRIDGE)
    ranks = {"tensor_model_parallel_size": args.integer("tensor_model_parallel_size", 1)}
    settings = reading.restated_in(config, restated.values | ranks)
    return reading.read_math(settings, restated.kind, restated.unknown)
