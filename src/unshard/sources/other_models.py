"""Models that these frameworks also train, and that do not convert. Each is refused by name."""

import re
from collections.abc import Callable, Iterable

from unshard.containers.tensor import Shape
from unshard.errors import Refusal

# A pattern for the name of its class or of one of its tensors, what it is, and why not.
_OTHERS = (
    (
        r"Bert\w*(Model|Config)|lm_head\.dense\.|binary_head\.",
        "a BERT, an encoder that fills in masked tokens",
        "unshard proves only models that generate text",
    ),
    (
        r"NMTModel",
        "a translation model (NMT)",
        "its two vocabularies and its language-specific normalising fit no single tokenizer",
    ),
    (
        r"\.mlp\.(router|expert)\.(router_weights|w[io])|MoeLayer|Sparse(En|De)coderLayer",
        "a Switch Transformer, or another T5 that has experts",
        "T5X drops tokens by groups that span the batch, which Transformers cannot repeat",
    ),
    (
        r"side_relpos_bias|(Local|TransientGlobal)SelfAttention|LongEncoder",
        "a LongT5",
        "unshard has no reference for its local and transient-global attention",
    ),
    (
        r"\.layernorm_(qkv|mlp)\.",
        "a model of Transformer Engine's whole layers (layernorm_qkv, layernorm_mlp)",
        "that layer ignores settings such as rope, the norm's kind and the activation, so the "
        "config does not show its math",
    ),
)
_WRAPPERS = r"((model|module|language_model)\.)*"
_HEAD = re.compile(rf"{_WRAPPERS}output_layer\.(weight|bias)")
_EMBEDDING = re.compile(rf"{_WRAPPERS}embedding\.word_embeddings\.weight")
_VALUE_HEAD = re.compile(r"\b(rm|v|value|reward)_head(?=\.)")
_FEWEST_TOKENS_FOR_EACH_LABEL = 8  # a head that is merely of another vocabulary has more rows


def value_head(holder: str = "This", name: str = "") -> Refusal:
    return Refusal(
        f"{holder} is a critic, a reward model or a classifier. A language model has no place "
        f"for its value head{name and f', {name}'}. Convert the actor, or the model that generates."
    )


def refuse_by_tensors(names: list[str], shape_of: Callable[[str], Shape]) -> None:
    refuse_by_name(names)

    def rows(pattern: re.Pattern[str]) -> list[int]:
        return [size for name in filter(pattern.fullmatch, names) for size in shape_of(name)[:1]]

    most_labels = max(1, max(rows(_EMBEDDING), default=0) // _FEWEST_TOKENS_FOR_EACH_LABEL)
    if any(0 < size <= most_labels for size in rows(_HEAD)):
        raise value_head()


def refuse_by_name(names: Iterable[str]) -> None:
    text = "\n".join(names)
    if head := _VALUE_HEAD.search(text):
        raise value_head(name=head[0])
    for pattern, what, why in _OTHERS:
        if re.search(pattern, text):
            raise Refusal(f"This is {what}. It does not convert: {why}.")
