"""Checkpoints of any size with random weights, made one tensor at a time."""

import itertools
import math
import string

import torch
from sentencepiece import sentencepiece_model_pb2 as spm


def weights(*shape, dtype=torch.bfloat16, inputs=None):
    """Scaled so that activations keep their size. One axis alone is a norm's weight."""
    if len(shape) == 1:
        return (1 + 0.1 * torch.randn(shape)).to(dtype)
    return torch.empty(shape).normal_(0, (inputs or shape[-1]) ** -0.5).to(dtype)


def sentencepiece_model(size, model_type="BPE"):
    """A model with byte fallback, whose other pieces are all the short words."""
    model, kind = spm.ModelProto(), spm.ModelProto.SentencePiece
    model.trainer_spec.model_type = spm.TrainerSpec.ModelType.Value(model_type)
    model.trainer_spec.byte_fallback = True
    model.normalizer_spec.remove_extra_whitespaces = False
    for text, which in [("<unk>", kind.UNKNOWN), ("<s>", kind.CONTROL), ("</s>", kind.CONTROL)]:
        model.pieces.add(piece=text, type=which)
    for byte in range(256):
        model.pieces.add(piece=f"<0x{byte:02X}>", type=kind.BYTE)
    words = (
        w
        for n in itertools.count(1)
        for w in itertools.product("▁" + string.ascii_lowercase, repeat=n)
    )
    for rank, word in enumerate(itertools.islice(words, size - len(model.pieces))):
        model.pieces.add(piece="".join(word), score=-math.log(2 + rank))
    return model.SerializeToString()


def gpt_config(layers=2, hidden=32, ffn=48, heads=4, groups=2, **more):
    return {
        "mcore_gpt": True,
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": ffn,
        "num_attention_heads": heads,
        "num_query_groups": groups,
        "max_position_embeddings": 32768,
        "normalization": "rmsnorm",
        "activation": "fast-swiglu",
        "position_embedding_type": "rope",
        "bias": False,
        "share_embeddings_and_output_weights": False,
        "make_vocab_size_divisible_by": 16,
    } | more


def gpt_state(config, rows, dtype=torch.bfloat16, prefix="model."):
    torch.manual_seed(0)
    hidden, ffn, heads = (
        config[k] for k in ("hidden_size", "ffn_hidden_size", "num_attention_heads")
    )
    head_dim = config.get("kv_channels") or hidden // heads
    experts, halves = config.get("num_moe_experts", 0), 1 + ("glu" in config["activation"])
    shapes = {"embedding.word_embeddings": (rows, hidden)}
    for index in range(config["num_layers"]):
        layer = {
            "input_layernorm": (hidden,),
            "self_attention.linear_qkv": (
                (heads + 2 * config["num_query_groups"]) * head_dim,
                hidden,
            ),
            "self_attention.linear_proj": (hidden, heads * head_dim),
            "pre_mlp_layernorm": (hidden,),
        }
        if config.get("qk_layernorm"):
            layer |= {f"self_attention.{name}_layernorm": (head_dim,) for name in "qk"}
        widths = {"mlp": ffn}
        if experts and index % config.get("moe_layer_freq", 1) == 0:
            layer["mlp.router"] = (experts, hidden)
            widths = {f"mlp.experts.local_experts.{e}": ffn for e in range(experts)}
            if shared := config.get("moe_shared_expert_intermediate_size"):
                widths["mlp.shared_experts"] = shared
        for mlp, width in widths.items():
            layer |= {
                f"{mlp}.linear_fc1": (halves * width, hidden),
                f"{mlp}.linear_fc2": (hidden, width),
            }
        shapes |= {f"decoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes["decoder.final_layernorm"] = (hidden,)
    if not config["share_embeddings_and_output_weights"]:
        shapes["output_layer"] = (rows, hidden)
    if config["position_embedding_type"] != "rope":
        shapes["embedding.position_embeddings"] = (config["max_position_embeddings"], hidden)
    for name, shape in shapes.items():
        yield f"{prefix}{name}.weight", weights(*shape, dtype=dtype)
        if (
            ("linear_" in name and config["bias"])
            or ("linear_qkv" in name and config.get("qkv_bias"))
            or ("layernorm" in name and config["normalization"] != "rmsnorm")
        ):
            yield f"{prefix}{name}.bias", weights(shape[0], dtype=dtype) - 1


def nemo_t5_config(layers=2, hidden=32, ffn=48, heads=4, head_dim=16, **more):
    stack = {
        "num_layers": layers,
        "hidden_size": hidden,
        "ffn_hidden_size": ffn,
        "num_attention_heads": heads,
        "kv_channels": head_dim,
        "position_embedding_type": "relative",
        "normalization": "rmsnorm",
        "activation": "geglu",
        "bias": False,
        "apply_query_key_layer_scaling": False,
    } | more
    return {"encoder": stack, "decoder": dict(stack), "share_decoder_tokens_head_embeddings": False}


def nemo_t5_state(config, rows, dtype=torch.bfloat16):
    torch.manual_seed(0)
    sizes = config["encoder"]
    hidden, ffn, heads = (
        sizes[k] for k in ("hidden_size", "ffn_hidden_size", "num_attention_heads")
    )
    inner = heads * sizes["kv_channels"]
    embedding = weights(rows, hidden, dtype=dtype, inputs=1)
    shapes = {"tokens_head": (rows, hidden)}
    for stack in ("encoder", "decoder"):
        yield f"enc_dec_model.{stack}_embedding.word_embeddings.weight", embedding
        shapes[f"{stack}_relative_position_embedding.relative_position_embedding"] = (32, heads)
        shapes[f"enc_dec_model.{stack}.model.final_layernorm"] = (hidden,)
        layer = {
            "input_layernorm": (hidden,),
            "self_attention.query_key_value": (3 * inner, hidden),
            "self_attention.dense": (hidden, inner),
            "post_attention_layernorm": (hidden,),
            "mlp.dense_h_to_4h": (ffn, hidden),
            "mlp.dense_h_to_4h_2": (ffn, hidden),
            "mlp.dense_4h_to_h": (hidden, ffn),
        }
        if stack == "decoder":
            layer["inter_attention.query"] = (inner, hidden)
            layer["inter_attention.key_value"] = (2 * inner, hidden)
            layer["inter_attention.dense"] = (hidden, inner)
            layer["post_inter_attention_layernorm"] = (hidden,)
        for index, (name, shape) in itertools.product(range(sizes["num_layers"]), layer.items()):
            shapes[f"enc_dec_model.{stack}.model.layers.{index}.{name}"] = shape
    for name, shape in shapes.items():
        yield f"enc_dec_model.{name}.weight", weights(*shape, dtype=dtype)


def umt5_arrays(layers=2, hidden=32, ffn=48, heads=4, head_dim=8, rows=384, query_gain=1):
    """Scanned, in float32."""
    torch.manual_seed(0)

    def array(*shape, inputs):
        return weights(*shape, dtype=torch.float32, inputs=inputs).numpy()

    yield "token_embedder.embedding", array(rows, hidden, inputs=1)
    yield "decoder.logits_dense.kernel", array(hidden, rows, inputs=hidden)
    for stack, attentions, norms in [
        ("encoder", ["attention"], ["attention", "mlp"]),
        (
            "decoder",
            ["self_attention", "encoder_decoder_attention"],
            ["self_attention", "cross_attention", "mlp"],
        ),
    ]:
        at = f"{stack}.{stack}"
        yield f"{at}_norm.scale", array(hidden, inputs=1)
        yield f"{at}.relpos_bias.rel_embedding", array(heads, layers, 32, inputs=1)
        for norm in norms:
            yield f"{at}.pre_{norm}_layer_norm.scale", 1 + array(hidden, layers, inputs=100)
        for attention in attentions:
            for name, inputs in [
                ("query", hidden * head_dim / query_gain**2),
                ("key", hidden),
                ("value", hidden),
            ]:
                yield (
                    f"{at}.{attention}.{name}.kernel",
                    array(hidden, layers, heads, head_dim, inputs=inputs),
                )
            yield (
                f"{at}.{attention}.out.kernel",
                array(heads, layers, head_dim, hidden, inputs=heads * head_dim),
            )
        for name in ("wi_0", "wi_1"):
            yield f"{at}.mlp.{name}.kernel", array(hidden, layers, ffn, inputs=hidden)
        yield f"{at}.mlp.wo.kernel", array(ffn, layers, hidden, inputs=ffn)


UMT5_GIN = """\
from t5x.examples.scalable_t5 import network
network.T5Config.mlp_activations = ('gelu', 'linear')
seqio.SentencePieceVocabulary.sentencepiece_model_file = 'gs://bucket/sentencepiece.model'
"""
