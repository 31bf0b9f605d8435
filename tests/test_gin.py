"""Gin files as T5X dumps them and as people write them."""

import pytest

import unshard
from tests.support.cases import case

HAND_WRITTEN = """\ufeff# mine\r
from __gin__ import dynamic_registration\r
from t5x.examples.scalable_t5 import network as net2\r
include 'somewhere/else/base.gin'\r
DROPOUT_RATE = %gin.REQUIRED\r
SILU = "swish"  # it's a comment, with a ( bracket\r
ACTIVATION = %SILU\r
net2.T5Config:\r
  dropout_rate = %DROPOUT_RATE\r
  mlp_activations = (\r
      %ACTIVATION,  # first\r
      'linear',\r
  )\r
\r
other_scope/net2.T5Config.mlp_activations = ('relu',)\r
utils.create_learning_rate_scheduler.base_learning_rate = \\\r
    1e-5\r
"""


@pytest.fixture
def with_gin(tmp_path):
    def inspect(text, name="t5x-umt5", append=False, **options):
        fixture = case(name).copy_to(tmp_path)
        (fixture.source / "base.gin").write_text(
            "network.T5Config.mlp_activations = ('gelu', 'linear')\n"
        )
        with (fixture.source / "config.gin").open("ab" if append else "wb") as file:
            file.write(text.encode())
        return unshard.inspect(fixture.source, **options)

    return inspect


def test_blocks_macros_scopes_and_a_later_binding_over_an_include(with_gin):
    found = with_gin(HAND_WRITTEN)
    assert (found.config["feed_forward_proj"], found.config["dropout_rate"]) == ("gated-silu", 0.1)


def test_an_include_in_the_run_folder_is_read(with_gin):
    assert with_gin("include '/elsewhere/base.gin'").config["feed_forward_proj"] == "gated-gelu"


@pytest.mark.parametrize(
    "text", ["include 't5x/examples/t5/t5_1_1/large.gin'", "infer.batch_size = 8"]
)
def test_a_gin_that_does_not_describe_the_network_guesses_nothing(text, with_gin):
    with pytest.raises(unshard.Refusal, match="--set 'mlp_activations="):
        with_gin(text, "t5x-scalable-relu-steps")


def test_a_whole_gin_may_leave_the_activation_to_its_default(with_gin):
    found = with_gin("network.T5Config.emb_dim = %UNUSED", "t5x-scalable-relu-steps")
    assert found.origins["dense_act_fn"] == 'T5X default: mlp_activations = ["relu"]'


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("t5x-umt5", "network.T5Config.use_alibi = True", "use_alibi is not a setting of T5X"),
        (
            "t5x-umt5",
            "models.EncoderDecoderModel.module = @my.fork.Transformer()",
            "my.fork.Transformer is not",
        ),
        ("t5x-umt5", "network.T5Config.mlp_dim = 99", "mlp_dim is 99 in the settings, but 56"),
        ("t5x-umt5", "network.T5Config.logits_via_embedding = True", "logits_via_embedding"),
        ("t5x-umt5", "network.T5Config.mlp_activations = ('gelu',)", "two input kernels"),
        ("t5x-umt5", "network.T5Config.mlp_activations = ('gelu', 'linear'", "never closes"),
        ("t5x-umt5", "network.T5Config.emb_dim = __import__('os').getpid()", "not a gin value"),
        ("t5x-umt5", "MODEL = @models.DecoderOnlyModel()", "Only encoder-decoder"),
        (
            "t5x-umt5",
            "models.EncoderDecoderModel.module = %ARCHITECTURE",
            "%ARCHITECTURE is unbound",
        ),
        ("t5x-umt5", "VOCAB_SIZE = %VOCAB_SIZE", "limit on the nesting"),
        (
            "t5x-flaxformer",
            "dense_attention.MultiHeadDotProductAttention.use_rotary_embedding = True",
            "use_rotary",
        ),
        (
            "t5x-flaxformer",
            "dense_attention.MultiHeadDotProductAttention.use_extra_logit = True",
            "use_extra_logit",
        ),
        ("t5x-flaxformer", "t5_architecture.DecoderLayer.parallel = True", "parallel"),
        (
            "t5x-flaxformer",
            "t5_architecture.EncoderLayer.mlp = @moe_layers.MoeLayer()",
            "Switch Transformer",
        ),
        (
            "t5x-flaxformer",
            "t5_architecture.EncoderLayer.attention = @long_attention.EncoderLocalSelfAttention()",
            "This is a LongT5",
        ),
        ("t5x-umt5", "network.T5Config.mlp_activations = ('gelu', 'sigmoid')", "is .*sigmoid"),
    ],
)
def test_refusals(name, text, words, with_gin):
    with pytest.raises(unshard.Refusal, match=words):
        with_gin(f"\n{text}\n", name, append=True)
