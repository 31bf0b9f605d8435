"""StarCoder2: LayerNorm, an ungated MLP and rope, with a window."""

from unshard.families import decoder
from unshard.families.family import Config, Family
from unshard.families.ops import attention, mlp
from unshard.sources.model import Model, Norm
from unshard.sources.ops.mlp import UP, Mlp
from unshard.sources.roles import OUTPUT


def config(model: Model) -> Config:
    return decoder.config(model, epsilon_key="norm_epsilon") | {
        "sliding_window": attention.window(model),
        "use_bias": decoder.biases(model)["attention_bias"],
    }


def computes(config: Config) -> Model:
    bias = config["use_bias"]
    return decoder.computed(
        config,
        attention.with_biases(config | {"attention_bias": bias}, window=config["sliding_window"]),
        mlp.computed(config, gated=False, has_bias=bias),
        Norm(kind="LayerNorm", epsilon=config["norm_epsilon"], has_bias=True),
    )


STARCODER2 = Family(
    architecture="Starcoder2ForCausalLM",
    model_type="starcoder2",
    config=config,
    computes=computes,
    names=decoder.NAMES.but(Mlp.kind, parts={UP: "c_fc", OUTPUT: "c_proj"}),
    folds=decoder.FOLDS,
    is_last_resort=True,
)
