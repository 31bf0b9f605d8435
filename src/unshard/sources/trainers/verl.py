"""verl: `global_step_N/actor/`, with `dist_ckpt/` in it or, from 0.9, in its `model/`."""

import re
from dataclasses import replace
from typing import Any

from unshard.containers.documents import read_json
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources import other_models
from unshard.sources.adapters.keys import shows_adapter
from unshard.sources.adapters.scheme import Scheme
from unshard.sources.checkpoint import Checkpoint
from unshard.sources.megatron.stores import Distributed, RankTensors
from unshard.sources.save_names import TRACKER, read_tracker
from unshard.sources.settings import Settings, Supplied, show
from unshard.sources.trainers import model_types, reading, transformers_config
from unshard.sources.trainers.config_rope import Builder
from unshard.sources.trainers.trainer import (
    CONFIG,
    PEFT_CONFIG,
    Trainer,
    exported,
    is_within,
    lacks_index,
    number_in,
    without_weights,
)
from unshard.sources.trainers.transformers_config import Restated

_STEP = re.compile(r"global_step_(\d+)")
_MANIFEST = "ckpt_contents.json"
_DUMP = "transformer_config.json"  # of the config that Megatron ran with
_LORA_FACTS = "lora_train_meta.json"
_OF_A_PROVIDER = {"position_embedding_type", "share_embeddings_and_output_weights", "seq_length"}


def _is_step(folder: Place) -> bool:
    names = set(folder.names())
    if _STEP.fullmatch(folder.name) and names & {"actor", "critic", "huggingface", "dist_ckpt"}:
        return True
    own = set((folder / "actor").names()) if "actor" in names else names
    has_settings = bool(own & {_DUMP, "huggingface"})
    if _MANIFEST in own or (has_settings and "dist_ckpt" in own):
        return True
    is_likely = "model" in own and (has_settings or bool(_STEP.fullmatch(folder.name)))
    return is_likely and (_actor(folder) / "model" / "dist_ckpt").is_dir()


def _actor(step: Place) -> Place:
    """The trainer for supervised fine-tuning has no roles."""
    return step / "actor" if (step / "actor").is_dir() else step


def _model_folder(actor: Place) -> Place:
    return actor / "model" if (actor / "model").is_dir() else actor


def _is_unfinished(step: Place) -> bool:
    actor, number = _actor(step), number_in(step, _STEP)
    model = _model_folder(actor)
    if not actor.names() or lacks_index(model / "dist_ckpt"):
        return True
    has_tracker = number is not None and (step.parent / TRACKER).is_file()
    if has_tracker and read_tracker(step.parent)[0] >= (number or 0):
        return False
    if model != actor and (model / "dist_ckpt").is_dir():
        return not (actor / _MANIFEST).is_file()  # which is written last
    return has_tracker and not any(re.fullmatch(r"data(_\d+)?\.pt", n) for n in step.names())


def _load(step: Place, named: Place, supplied: Supplied) -> Checkpoint:
    actor = _actor(step)
    facts = read_json(actor / _MANIFEST) if (actor / _MANIFEST).is_file() else {}
    has_only_critic = actor == step and (step / "critic").is_dir()
    if has_only_critic or is_within(named, step / "critic"):
        raise other_models.value_head(str(step / "critic"))
    if facts.get("role") in ("critic", "reward"):
        raise other_models.value_head(str(actor))
    saved = _model_folder(actor) / "huggingface"
    weights = _open_weights(step, actor, saved)
    other_models.refuse_by_tensors(weights.names(), weights.shape)

    dump = read_json(actor / _DUMP) if (actor / _DUMP).is_file() else {}
    dumped = Settings(dump, _DUMP, "verl", supplied)
    started_from = dumped.text("hf_model_id")
    config = transformers_config.find(dumped, saved)
    if dump.keys() >= _OF_A_PROVIDER and (config or facts.get("arch")):
        restated, settings = _of_a_provider(dumped, config, facts.get("arch"))
    elif config:
        restated, settings = _of_the_layers(dumped, config) if dump else _of_a_config(config)
    else:
        raise transformers_config.missing(dumped, "verl", started_from)
    if config and not (saved / CONFIG).is_file():
        _require_same_sizes(dumped, config)

    math = reading.read_math(settings, restated.kind, restated.unknown)
    lora = _lora(dumped, step, saved) if shows_adapter(weights.names()) else None
    checkpoint = reading.finish("verl", weights, {}, settings, math, lora)
    reading.require_vocabulary(checkpoint, settings)
    numbers = (number_in(step, _STEP), facts.get("global_step"))
    checkpoint = replace(checkpoint, step=next((n for n in numbers if type(n) is int), None))
    return reading.with_tokenizer(checkpoint, reading.tokenizer_folder(dumped, saved), started_from)


def _open_weights(step: Place, actor: Place, saved: Place) -> Distributed:
    if (actor / "adapter_checkpoint").is_dir():
        export = f" The same adapter for PEFT is in {saved / 'adapter'}."
        raise Refusal(
            f"{actor} holds an adapter in verl 0.7's files for each rank, which do not convert."
            + (export if exported(saved / "adapter") else "")
        )
    if any(name.startswith("model_world_size_") for name in actor.names()):
        raise Refusal(f"{actor} is from verl's FSDP backend. Only its Megatron backend converts.")
    folder = _model_folder(actor) / "dist_ckpt"
    weights = Distributed(folder) if folder.is_dir() else None
    # Before 0.9, a run that exports its model still keeps its optimizer there.
    if weights is None or not any(map(RankTensors().wants, weights.names())):
        raise without_weights(step, saved / "adapter", saved)
    return weights


def _of_a_provider(
    dumped: Settings, config: Settings | None, architecture: object
) -> tuple[Restated, Settings]:
    """Megatron-Bridge's provider has every setting, but JSON keeps none of its functions."""
    if config:
        kind = transformers_config.model_type(config, by_config_alone=False)
    else:
        kind = model_types.named(architecture, _MANIFEST, by_config_alone=False)
    values = {"transformer_layer_spec": kind.layer_spec, **dumped.values}
    if "activation_func" not in dumped.supplied.stated:
        values["activation_func"] = kind.activation
        if not config:
            dumped.note(
                f"verl does not save the activation, so the usual one of {kind.architecture} was "
                f"taken: {kind.activation}. For another, pass --set activation_func=NAME."
            )
    return Restated(kind, values, []), dumped.beside(values, _DUMP)


def _of_the_layers(dumped: Settings, config: Settings) -> tuple[Restated, Settings]:
    """A plain TransformerConfig has the layers as they ran, and nothing of what is around them."""
    restated = transformers_config.restate(config, Builder.VERL, has_layers=False)
    values = restated.values | {k: v for k, v in dumped.values.items() if v is not None}
    if restated.kind.name == "qwen2_moe":  # verl turns it on in the layer spec
        values["moe_shared_expert_gate"] = True
    # Null values are kept, since the presence of some keys tells Megatron's release.
    return restated, dumped.beside({**dumped.values, **values}, f"{_DUMP} with {config.file}")


def _of_a_config(config: Settings) -> tuple[Restated, Settings]:
    restated = transformers_config.restate(config, Builder.VERL)
    if restated.kind.is_latent or (restated.values.get("moe_router_num_groups") or 1) > 1:
        raise Refusal(
            f"verl's builders make different models of this {config.file}, and only {_DUMP} shows "
            "which ran. verl saves it when `save_contents` has `extra`."
        )
    config.note(
        f"The step has no {_DUMP}, so the settings are those of {config.file}. Anything that "
        "override_transformer_config changed is not known."
    )
    return restated, reading.restated_in(config, restated.values)


def _require_same_sizes(dumped: Settings, config: Settings) -> None:
    for ours, theirs in transformers_config.SIZES.items():
        ran, given = dumped.values.get(ours), config.values.get(theirs)
        if None not in (ran, given) and ran != given:
            dumped.refuse(
                f"{theirs} is {show(given)} in {config.file}, but {_DUMP} gives {show(ran)}. The "
                "base seems to be another model."
            )


def _lora(dumped: Settings, step: Place, saved: Place) -> Scheme:
    files = (saved / "adapter" / PEFT_CONFIG, step / _LORA_FACTS)
    file = next(filter(Place.is_file, files), None)
    values: dict[str, Any] = read_json(file) if file else {}
    peft = dumped.beside(values, file.name if file else "This adapter's step")
    for key in ("alpha_pattern", "use_rslora"):
        peft.require_off(key, why="Megatron-Bridge's adapters have no such setting.")
    trained_on = peft.text("base_model_name_or_path") or dumped.text("hf_model_id") or ""
    return Scheme(peft.number("lora_alpha"), trained_on, interleaves=True)


VERL = Trainer(_STEP, _is_step, _is_unfinished, _load)
