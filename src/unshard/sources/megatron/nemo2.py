"""NeMo 2: a folder with `context/` and `weights/`."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

from unshard.containers.documents import read_json, read_typed_json, read_yaml
from unshard.containers.place import Place
from unshard.sources import other_models, tiktoken_settings, trainer_figures
from unshard.sources.adapters import factors, scheme
from unshard.sources.checkpoint import Checkpoint, TokenizerSource, find_packed
from unshard.sources.megatron import (
    chat_template,
    generation_defaults,
    provider,
    stored_sizes,
    tensor_keys,
    zero_biases,
)
from unshard.sources.megatron.nemo1_tokenizer import read_spacing, with_special_tokens
from unshard.sources.megatron.stock_settings import refuse_unknown
from unshard.sources.megatron.stores import Distributed, Parallelism
from unshard.sources.ops.experts import Experts
from unshard.sources.settings import Settings, Supplied, section
from unshard.sources.steps import lightning_step
from unshard.sources.tiktoken_settings import Tiktoken

_ADAPTER = "model_transform"


def load(folder: Place, supplied: Supplied) -> Checkpoint:
    saved = read_yaml(folder / "context" / "model.yaml")
    config = section(saved.get("config"), f"`config` in {folder}/context/model.yaml")
    values = provider.flatten(config) | {key: saved.get(key) for key in ("tokenizer", _ADAPTER)}
    settings = Settings(values, "model.yaml", "NeMo", supplied)
    weights = Distributed(folder / "weights")
    other_models.refuse_by_tensors(weights.names(), weights.shape)
    ranks = weights.ranks()
    settings.size_in_tensors = partial(stored_sizes.shown, ranks, settings)
    classes = [provider.class_name(node) for node in (config, saved)]
    model = provider.read_model(settings, classes)
    tokenizer = replace(
        _tokenizer(settings, folder / "context"),
        generation=_generation_defaults(settings, folder / "context"),
        chat_template=chat_template.read(settings),
    )
    if model.kind == "encoder-decoder":
        model = zero_biases.drop(model, ranks)
        tokenizer = _for_t5(settings, tokenizer)
    padding = provider.read_padding(settings)
    run = _adapter_run(settings, folder, bool(model.ops(Experts)))
    unknown = refuse_unknown(settings, "model_config")
    settings.finish()
    return Checkpoint(
        format=f"NeMo 2 ({weights.backend})",
        step=lightning_step(weights.common, folder.name),
        model=model,
        inventory=factors.name_tensors(ranks, run, model)
        if run
        else tensor_keys.name_tensors(ranks, Parallelism(), model),
        tokenizer=tokenizer,
        padding=padding,
        unknown_settings=unknown,
        named_class=provider.named_class(settings, classes),
        notes=settings.notes,
        figures=trainer_figures.in_state(weights.common),
    )


def _adapter_run(settings: Settings, folder: Place, has_experts: bool) -> factors.Run | None:
    """A model into which NeMo has merged its adapter may still name it, and has no such file."""
    metadata = folder / "weights" / "adapter_metadata.json"
    if not (settings.peek(_ADAPTER, True) and metadata.exists()):
        return None
    trained_on = str(read_json(metadata).get("model_ckpt_path") or "").removesuffix("/weights")
    found = scheme.of_a_class(settings, _ADAPTER, trained_on, interleaves=False)
    return factors.Run(found, Parallelism.read(settings, has_experts), Parallelism())


def _for_t5(settings: Settings, source: TokenizerSource) -> TokenizerSource:
    is_fast = source.kind == "transformers" and settings.flag("tokenizer.use_fast")
    by_spelling = is_fast and not settings.flag("tokenizer.include_special_tokens")
    return replace(source, decoder_start="bos", adds_eos=True, by_spelling=by_spelling)


def _generation_defaults(settings: Settings, context: Place) -> dict[str, Any]:
    """NeMo has Transformers save them, and keeps only a reference in model.yaml."""
    file = context / "artifacts" / "generation_config.json"
    return read_typed_json(file) if file.is_file() else generation_defaults.read(settings)


def _tokenizer(settings: Settings, context: Place) -> TokenizerSource:
    def named(key: str) -> str | None:
        return settings.text((f"tokenizer.{key}.attr", f"tokenizer.{key}"))

    def packed(*keys: str) -> tuple[Place, ...]:
        places = [find_packed(named(key), [context]) for key in keys]
        return tuple(place for place in places if place) if all(places) else ()

    if name := named("model_path"):
        source = TokenizerSource(kind="sentencepiece", named=name, packed=packed("model_path"))
        # The releases that trim also save that option.
        source = replace(source, spacing=read_spacing(settings, "tokenizer.", False))
        return with_special_tokens(source, settings.peek("tokenizer.special_tokens"))
    if name := named("pretrained_model_name"):
        source = TokenizerSource(
            kind="transformers", named=name, packed=packed("pretrained_model_name")
        )
        if not source.packed and (pair := packed("vocab_file", "merges_file")):
            source = TokenizerSource(kind="gpt2", named=name, packed=pair)
        elif not source.packed and re.search(r"\bbert-", name):
            lowercase, words = "uncased" in name, packed("vocab_file")
            source = TokenizerSource(
                kind="wordpiece", named=name, packed=words, lowercase=lowercase
            )
        roles = ("unk", "mask", "pad", "sep", "eos", "bos", "cls")
        given = {f"{role}_token": settings.text(f"tokenizer.{role}_token") for role in roles}
        return with_special_tokens(
            source, given, settings.peek("tokenizer.additional_special_tokens")
        )
    kind = (settings.text("tokenizer._target_") or "").rpartition(".")[2]
    if kind == "TiktokenTokenizer" or settings.text("tokenizer.library") == "tiktoken":
        if not (name := named("vocab_file")):
            return TokenizerSource(obstacle="it is one of tiktoken's own encodings, with no file")
        # get_nmt_tokenizer passes on nothing but the file.
        tiktoken = _tiktoken(settings) if kind == "TiktokenTokenizer" else Tiktoken()
        return TokenizerSource(
            kind="tiktoken", named=name, packed=packed("vocab_file"), tiktoken=tiktoken
        )
    return TokenizerSource(obstacle=f"its class, {kind}, is not supported" if kind else None)


def _tiktoken(settings: Settings) -> Tiktoken:
    size, special_ids = tiktoken_settings.read_sizes(
        settings, "tokenizer.vocab_size", "tokenizer.num_special_tokens"
    )
    return Tiktoken(
        size=size,
        special_ids=special_ids,
        special_tokens=tiktoken_settings.special_tokens(settings.peek("tokenizer.special_tokens")),
        pattern=settings.text("tokenizer.pattern") or Tiktoken.pattern,
    )
