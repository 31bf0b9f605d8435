"""Megatron-LM, which saves its `args`, and Megatron-Bridge, which shares its folders."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from unshard.containers.documents import note_values, read_yaml
from unshard.errors import Refusal
from unshard.sources import other_models, trainer_figures
from unshard.sources.adapters import factors, scheme
from unshard.sources.adapters.scheme import Scheme
from unshard.sources.checkpoint import Checkpoint, Padding
from unshard.sources.megatron import (
    arguments,
    core_t5,
    fsdp,
    generation_defaults,
    megatron_tokenizer,
    provider,
    stored_sizes,
    tensor_keys,
    zero_biases,
)
from unshard.sources.megatron.stock_settings import refuse_other_math, refuse_unknown
from unshard.sources.megatron.stores import Distributed, Parallelism, RankFiles
from unshard.sources.model import Model
from unshard.sources.ops.experts import Experts
from unshard.sources.save_names import step_number
from unshard.sources.settings import Settings, Supplied, section

RUN_CONFIG = "run_config.yaml"
Weights = Distributed | RankFiles


def load_distributed(saved: Distributed, supplied: Supplied) -> Checkpoint:
    if "args" in saved.common:
        return _load_with_args(saved, saved.common, supplied)
    if not (saved.folder / RUN_CONFIG).exists():
        raise Refusal(
            f"{saved.folder} has weights but no settings: common.pt, {RUN_CONFIG} or NeMo's "
            "config beside it is missing."
        )
    other_models.refuse_by_tensors(saved.names(), saved.shape)
    run = read_yaml(saved.folder / RUN_CONFIG)
    config = section(run.get("model"), f"`model` in {saved.folder / RUN_CONFIG}")
    values = provider.flatten(config) | {key: run.get(key) for key in ("tokenizer", "peft")}
    settings = Settings(values, RUN_CONFIG, "Megatron-Bridge", supplied)
    settings.size_in_tensors = lambda key: stored_sizes.shown(saved.ranks(), settings, key)
    classes = [provider.class_name(config)]
    model = provider.read_model(settings, classes)
    padding = provider.read_padding(settings)
    checkpoint = finish(
        "Megatron-Bridge", saved, saved.common, settings, model, padding, [], _scheme(settings, run)
    )
    return replace(checkpoint, named_class=provider.named_class(settings, classes))


def _scheme(settings: Settings, run: dict[str, Any]) -> Scheme | None:
    if not settings.peek("peft"):
        return None
    paths = run.get("checkpoint")
    trained_on = paths.get("pretrained_checkpoint") if isinstance(paths, dict) else None
    is_from_0_3 = "tensor_inspect" in run or None
    return scheme.of_a_class(settings, "peft", str(trained_on or ""), interleaves=is_from_0_3)


def load_rank_files(files: RankFiles, supplied: Supplied) -> Checkpoint:
    return _load_with_args(files, files.first, supplied)


def _load_with_args(weights: Weights, state: Any, supplied: Supplied) -> Checkpoint:
    args = read_args(weights, state, supplied)
    return finish("Megatron-LM", weights, state, args, *read_math(weights, args))


def read_args(weights: Weights, state: Any, supplied: Supplied) -> Settings:
    saved = section(getattr(state["args"], "state", None), f"`args` in {weights.folder}")
    values = {key: list(v) if isinstance(v, tuple) else v for key, v in saved.items()}
    args = Settings(note_values(weights.folder, values), "args", "Megatron-LM", supplied)
    other_models.refuse_by_tensors(weights.names(), weights.shape)
    return args


def read_math(
    weights: Weights, args: Settings, builds_as: arguments.Release | None = None
) -> tuple[Model, Padding, list[str]]:
    """With the unknown settings. `builds_as` is for a trainer that builds from args by itself."""
    arguments.refuse_other_layers(args)
    has_run_config = not builds_as and (weights.folder / RUN_CONFIG).exists()
    config = read_yaml(weights.folder / RUN_CONFIG).get("model") if has_run_config else None
    unknown = []
    if config is None:
        release = builds_as or _release(weights, args.values, has_run_config)
        model = arguments.read_model(args, release, core_t5.is_shown_by(weights.names()))
        refuse_other_math(args, "megatron_lm", model)
    else:
        # A script may change the config after parsing. Only this file then has what ran.
        config = section(config, f"`model` in {weights.folder / RUN_CONFIG}")
        ran = args.beside(provider.flatten(config), RUN_CONFIG)
        # It leaves out YaRN's settings, which are not fields of the config.
        model = provider.read_model(
            ran, [provider.class_name(config)], partial(arguments.yarn, args)
        )
        refuse_other_math(args, "megatron_lm", model, stale=ran.values)
        args.require_off("rope_scaling", why=f"{RUN_CONFIG} does not show whether it ran.")
        unknown = refuse_unknown(ran, "model_config")
    # A vocab_size in args only sizes the null tokenizer; the padded size is what was built.
    padding = replace(provider.read_padding(args), outright=None)
    if "vocab_size" in args.supplied.stated:
        padding = replace(padding, outright=args.integer("vocab_size"))
    return model, padding, unknown


def _release(weights: Weights, args: Mapping[str, Any], has_run_config: bool) -> arguments.Release:
    if isinstance(weights, Distributed) and not weights.is_fsdp:
        return arguments.Release(weights.has_common_item, has_run_config)
    # The other formats do not show whether they are from 0.16 to 0.18 or from 0.19.
    is_from_0_16 = "layernorm_epsilon" in args and "norm_epsilon" not in args
    return arguments.Release(has_run_config or (None if is_from_0_16 else False), has_run_config)


def finish(
    framework: str,
    weights: Weights,
    state: Any,
    settings: Settings,
    model: Model,
    padding: Padding,
    unknown: list[str],
    adapter: Scheme | None = None,
) -> Checkpoint:
    has_args = "args" in state
    tokenizer = megatron_tokenizer.describe(
        settings, weights.folder, "" if has_args else "tokenizer."
    )
    tokenizer = replace(tokenizer, generation=generation_defaults.read(settings))
    trained = Parallelism.read(settings, has_experts=bool(model.ops(Experts)))
    sizes = trained if isinstance(weights, RankFiles) else Parallelism()
    unknown = unknown + refuse_unknown(settings, "megatron_lm" if has_args else "model_config")
    settings.finish()
    ranks = weights.ranks(sizes) if isinstance(weights, RankFiles) else weights.ranks()
    if isinstance(weights, Distributed) and weights.is_fsdp:
        fsdp.interpret(ranks[0], settings, model)
        if adapter:
            why = "FSDP's chunks then do not show the order of an adapter's rows."
            settings.require_off("tensor_model_parallel_size", 1, why=why)
        settings.causes.refuse_if_any()
    if model.kind == "encoder-decoder":
        model = zero_biases.drop(model, ranks)
        tokenizer = replace(tokenizer, decoder_start="bos")
    step = step_number(weights.folder.name)
    step = state.get("iteration") if step is None else step
    if adapter:
        inventory = factors.name_tensors(ranks, factors.Run(adapter, trained, sizes), model)
    else:
        inventory = tensor_keys.name_tensors(ranks, sizes, model)
    return Checkpoint(
        format=f"{framework} ({getattr(weights, 'backend', 'torch files')})",
        step=step if isinstance(step, int) else None,
        model=model,
        inventory=inventory,
        tokenizer=tokenizer,
        padding=padding,
        unknown_settings=sorted(set(unknown)),
        notes=settings.notes,
        figures=trainer_figures.in_state(state),
    )
