"""T5 has one table of position biases for each stack; UMT5 has one for each layer.

mT5 and ByT5 are written as T5, whose math they share. Transformers 5 never scales MT5's output.
"""

from functools import partial

from unshard.families import t5_like
from unshard.families.family import Family
from unshard.sources.spec import T5Spec


def family(spec: T5Spec, encoder_only: bool) -> Family[T5Spec]:
    depth = spec.encoder_layers if encoder_only else max(spec.encoder_layers, spec.decoder_layers)
    bias_per_layer = spec.bias_per_layer or (spec.layer_scaling and depth > 1)
    name = "UMT5" if bias_per_layer else "T5"
    return Family(
        architecture=name + ("EncoderModel" if encoder_only else "ForConditionalGeneration"),
        model_type=name.lower(),
        config=partial(t5_like.config, encoder_only=encoder_only),
        rules=partial(t5_like.rules, encoder_only=encoder_only, bias_per_layer=bias_per_layer),
    )
