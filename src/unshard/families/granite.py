"""Granite: Llama with muP's multipliers on the embedding, the scores and the logits."""

from dataclasses import replace

from unshard.families import decoder
from unshard.families.family import Config, Family, first
from unshard.families.ops import attention, mlp
from unshard.sources.model import Embedding, Head, Model
from unshard.sources.ops.attention import Attention


def config(model: Model) -> Config:
    values = decoder.config(model) | decoder.biases(model)
    assert model.head is not None
    return values | {
        "embedding_multiplier": model.embedding.cite("scale"),
        "attention_multiplier": first(model, Attention).cite("score_scale"),
        "logits_scaling": model.head.cite("scale", 1 / model.head.scale),
        "residual_multiplier": 1.0,
    }


def computes(config: Config) -> Model:
    heads = attention.with_biases(config, score_scale=config["attention_multiplier"])
    model = decoder.computed(config, heads, mlp.computed(config, has_bias=config["mlp_bias"]))
    head = Head(tied=config["tie_word_embeddings"], scale=1 / config["logits_scaling"])
    return replace(model, embedding=Embedding(scale=config["embedding_multiplier"]), head=head)


GRANITE = Family(
    architecture="GraniteForCausalLM",
    model_type="granite",
    config=config,
    computes=computes,
    names=decoder.NAMES,
    folds=decoder.FOLDS,
    is_last_resort=True,
)
