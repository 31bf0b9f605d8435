"""Chooses the class from the math alone, so any source can give any family."""

from collections.abc import Callable
from typing import Any

from unshard.errors import Refusal
from unshard.families import t5
from unshard.families.family import Family, Trait, traits
from unshard.families.gemma import GEMMA
from unshard.families.gpt2 import GPT2
from unshard.families.llama import LLAMA
from unshard.families.mistral import MISTRAL
from unshard.families.mixtral import MIXTRAL
from unshard.families.nemotron import NEMOTRON
from unshard.families.qwen2 import QWEN2
from unshard.families.qwen2_moe import QWEN2_MOE
from unshard.families.qwen3 import QWEN3
from unshard.families.qwen3_moe import QWEN3_MOE
from unshard.families.stablelm import STABLELM
from unshard.sources.spec import DecoderSpec, T5Spec

# Where several fit, the first wins.
DECODERS = (
    QWEN2,
    LLAMA,
    MISTRAL,
    QWEN3,
    MIXTRAL,
    QWEN2_MOE,
    QWEN3_MOE,
    GEMMA,
    NEMOTRON,
    STABLELM,
    GPT2,
)
_ABSENT = {
    Trait.LAYER_NORM: "RMSNorm",
    Trait.UNGATED: "a gated MLP",
    Trait.LEARNED_POSITIONS: "rope",
}


def choose(
    spec: DecoderSpec | T5Spec,
    encoder_only: bool = False,
    suits_qwen2: Callable[[], bool] = lambda: True,
) -> Family[Any]:
    if isinstance(spec, T5Spec):
        return t5.family(spec, encoder_only)
    if encoder_only:
        raise Refusal("--encoder-only needs a T5 model, and this one is a decoder.")
    present = traits(spec)

    def misfits(family: Family[DecoderSpec]) -> set[Trait]:
        return (present - family.needs - family.allows) | (family.needs - present)

    nearest = min(DECODERS, key=lambda family: len(misfits(family)))
    if nearest is QWEN2 and not misfits(nearest) and not suits_qwen2():
        # For this class, AutoTokenizer in version 5 loads Qwen's tokenizer whatever the files say.
        if misfits(LLAMA):
            raise Refusal(
                "Only Qwen2ForCausalLM computes this model, and Transformers 5 would load its "
                "tokenizer as Qwen's, which gives other ids. Pass --no-tokenizer."
            )
        return LLAMA
    if not misfits(nearest):
        return nearest

    def describe(among: set[Trait]) -> str:
        return ", ".join(
            trait.value if trait in present else _ABSENT.get(trait, f"the lack of {trait.value}")
            for trait in Trait
            if trait in among
        )

    raise Refusal(
        f"No Transformers class computes this mix: {describe(present | _ABSENT.keys())}. The "
        f"nearest is {nearest.architecture}, which cannot express {describe(misfits(nearest))}."
    )
