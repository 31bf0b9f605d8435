"""NeMo 1.x: a .nemo archive or its unpacked folder, and Lightning's training checkpoints."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from unshard.containers.documents import note_values, read_yaml
from unshard.containers.place import Place
from unshard.errors import Refusal
from unshard.sources import other_models, trainer_figures
from unshard.sources.adapters import factors, scheme
from unshard.sources.adapters.keys import shows_adapter
from unshard.sources.checkpoint import Checkpoint, Inventory, Padding
from unshard.sources.megatron import (
    core_t5,
    nemo1_gpt,
    nemo1_t5,
    nemo1_tokenizer,
    pickled_config,
    stored_sizes,
    tensor_keys,
    zero_biases,
)
from unshard.sources.megatron.stock_settings import refuse_unknown
from unshard.sources.megatron.stores import Distributed, Parallelism, RankFiles, RankTensors
from unshard.sources.model import Model
from unshard.sources.save_names import step_number
from unshard.sources.settings import Settings, Supplied, section
from unshard.sources.steps import lightning_step

NameTensors = Callable[[list[RankTensors], Parallelism, Model], Inventory]
CONFIG = "model_config.yaml"
WEIGHTS_FILE = "model_weights.ckpt"
# Megatron Core's names for settings that NeMo takes from keys of its own.
_OVERRIDDEN = (
    "add_bias_linear",
    "add_qkv_bias",
    "gated_linear_unit",
    "activation_func",
    "rotary_percent",
)
_UNEVEN_STAGES = (
    *("first_pipeline_num_layers", "num_layers_in_first_pipeline_stage"),
    *("last_pipeline_num_layers", "num_layers_in_last_pipeline_stage"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
    "standalone_embedding_stage",
)
_LANGUAGE_MODEL = re.compile(r"\w*(GPT|T5|T0|BART)(?!Embedding|Rerank|Reward)\w*Model")


def load_folder(folder: Place, supplied: Supplied) -> Checkpoint:
    settings = read_settings(read_yaml(folder / CONFIG), CONFIG, supplied)
    weights: Distributed | RankFiles
    if (folder / "model_weights").is_dir():
        weights = Distributed(folder / "model_weights")
    else:
        weights = RankFiles(folder, WEIGHTS_FILE)
    step = step_number(str(folder).rpartition("/")[2])
    return _load("NeMo 1.x", settings, weights, [folder], step)


def load_lightning_files(files: RankFiles, supplied: Supplied) -> Checkpoint:
    return _load_lightning(files, files.first, files.name, files.folder, supplied)


def load_lightning_folder(saved: Distributed, supplied: Supplied) -> Checkpoint:
    return _load_lightning(saved, saved.common, saved.folder.name, saved.folder.parent, supplied)


def read_settings(
    tree: dict[str, Any], file: str, supplied: Supplied, root: Any = None
) -> Settings:
    # hparams.yaml wraps the settings in `cfg`, and training templates in `model`.
    values = next((tree[key] for key in ("cfg", "model") if isinstance(tree.get(key), dict)), tree)
    custom = "mcore_customization_config"
    own = section(values.get(custom) or {}, f"{custom} in {file}")
    values = {key: v for key, v in values.items() if key not in (custom, *_OVERRIDDEN)} | own
    return Settings(values, file, "NeMo", supplied, root or tree)


def _load_lightning(
    weights: Distributed | RankFiles, state: Any, name: str, run: Place, supplied: Supplied
) -> Checkpoint:
    tree, root = note_values(run, pickled_config.unwrap_with_root(state["hyper_parameters"]))
    tree = section(tree, f"`hyper_parameters` in {name}")
    settings = read_settings(tree, "hyper_parameters", supplied, root)
    checkpoint = _load("NeMo 1.x Lightning", settings, weights, [run], lightning_step(state, name))
    return replace(checkpoint, figures=trainer_figures.in_state(state))


def _load(
    label: str,
    settings: Settings,
    weights: Distributed | RankFiles,
    folders: list[Place],
    step: int | None,
) -> Checkpoint:
    trained = Parallelism.read(settings)
    if isinstance(weights, Distributed):
        sizes, ranks, layout = Parallelism(), weights.ranks(), weights.backend
    else:
        sizes, ranks, layout = trained, weights.ranks(trained), "torch files"
    settings.size_in_tensors = partial(stored_sizes.shown, ranks, settings)
    keys = [key for rank in ranks for key in rank.tensors]
    refuse_other_models(settings, keys)
    is_core_t5 = core_t5.is_shown_by(keys)
    is_t5 = is_core_t5 or any(key.startswith("enc_dec_model.") for key in keys)
    tokenizer = nemo1_tokenizer.describe(settings, folders, is_t5)
    padding = Padding(
        multiple=settings.integer("make_vocab_size_divisible_by", 128) * trained.tensor,
        outright=settings.count("override_vocab_size") or None,
        setting="override_vocab_size",
    )

    read = _read_core_t5 if is_core_t5 else _read_t5 if is_t5 else _read_gpt
    # A merged model may keep its peft settings.
    is_whole = any("word_embeddings" in key for key in keys) and not shows_adapter(keys)
    is_adapter = settings.peek("peft.peft_scheme", "none") != "none" and not is_whole
    model, name_tensors = _read_adapter(settings, trained, is_t5) if is_adapter else read(settings)
    unknown = refuse_unknown(settings, "nemo1", sections=("encoder", "decoder"))
    settings.finish()
    if is_t5:
        model = zero_biases.drop(model, ranks)
    return Checkpoint(
        format=f"{label} {'T5' if is_t5 else 'GPT'} ({layout})",
        step=step,
        model=model,
        inventory=name_tensors(ranks, sizes, model),
        tokenizer=tokenizer,
        padding=padding,
        unknown_settings=unknown,
        notes=settings.notes,
    )


def _read_gpt(settings: Settings) -> tuple[Model, NameTensors]:
    model, packing = nemo1_gpt.read_model(settings)
    accept_exact = settings.flag(nemo1_gpt.EXACT_ROPE)

    def name_tensors(ranks: list[RankTensors], sizes: Parallelism, model: Model) -> Inventory:
        inventory = tensor_keys.name_tensors(ranks, sizes, model, packing)
        nemo1_gpt.drop_rope_table(inventory, model, accept_exact)
        return inventory

    return model, name_tensors


def _read_adapter(
    settings: Settings, trained: Parallelism, is_t5: bool
) -> tuple[Model, NameTensors]:
    if is_t5:
        raise Refusal("This adapter is a T5's. Merge it with NeMo first.")
    found, (model, packing) = scheme.of_nemo_1(settings), nemo1_gpt.read_model(settings)
    for key in _UNEVEN_STAGES if trained.pipeline > 1 else ():
        settings.require_off(key, why="The adapter's keys then do not show their layers.")
    return model, lambda ranks, sizes, model: factors.name_tensors(
        ranks, factors.Run(found, trained, sizes), model, packing
    )


def _read_t5(settings: Settings) -> tuple[Model, NameTensors]:
    model, packings = nemo1_t5.read_model(settings)
    return model, partial(nemo1_t5.name_tensors, packings=packings)


def _read_core_t5(settings: Settings) -> tuple[Model, NameTensors]:
    return nemo1_t5.read_core_model(settings), tensor_keys.name_tensors


def refuse_other_models(settings: Settings, keys: list[str]) -> None:
    model = (settings.text("target") or "MegatronGPTModel").rpartition(".")[2]
    other_models.refuse_by_name([model, *keys])
    if not _LANGUAGE_MODEL.fullmatch(model):
        settings.refuse(f"target is {model}. Only NeMo's GPT, T5 and BART language models convert.")
    for key in ("has_bias", "num_kv_heads", "sliding_window_size"):
        if key in settings.values:
            settings.refuse(f"{key} is a setting of the AWS Neuron fork, which does not convert.")
