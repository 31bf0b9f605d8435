"""Models that these frameworks also train, and that do not convert. Each is refused by name."""

import re
from collections.abc import Iterable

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
)


def refuse_by_name(names: Iterable[str]) -> None:
    text = "\n".join(names)
    for pattern, what, why in _OTHERS:
        if re.search(pattern, text):
            raise Refusal(f"This is {what}. It does not convert: {why}.")
