"""The sizes that the tensors show, for a config that has a placeholder in their place."""

import re

from unshard.sources.megatron.stores import RankTensors
from unshard.sources.settings import Settings

# A setting -> the key of a tensor, an axis of it, and whether tensor-parallel ranks split that.
_AXES = {
    "hidden_size": (r"word_embeddings\.weight", -1, False),
    "override_vocab_size": (r"word_embeddings\.weight", 0, True),
    "vocab_size": (r"word_embeddings\.weight", 0, True),
    "max_position_embeddings": (r"\.position_embeddings\.weight", 0, False),
    "encoder_seq_length": (r"\.position_embeddings\.weight", 0, False),
    "ffn_hidden_size": (r"mlp\.(linear_fc2|dense_4h_to_h)\.weight", -1, True),
    "moe_ffn_hidden_size": (r"\.experts\.(\w+\.)*linear_fc2\.weight\d*", -1, True),
    "num_moe_experts": (r"router\.weight", -2, False),
    "kv_channels": (r"self_attention\.(linear_proj|dense)\.weight", -1, True),
    "relative_attention_num_buckets": (r"relative_position_embedding\.weight", 0, False),
}


def shown(ranks: list[RankTensors], settings: Settings, key: str) -> int | None:
    stack, _, name = key.rpartition(".")
    if name == "num_layers":
        return _layers(ranks, stack)
    if name == "num_query_groups":
        return _groups(ranks, settings)
    if name not in _AXES:
        return None
    size = _length(ranks, "" if name == "hidden_size" else stack, *_AXES[name])
    if name == "ffn_hidden_size":  # with experts in every layer, it is their width
        return size or _length(ranks, stack, *_AXES["moe_ffn_hidden_size"])
    if name == "kv_channels" and size:
        return size // settings.integer(key.replace(name, "num_attention_heads"))
    return size


def _groups(ranks: list[RankTensors], settings: Settings) -> int | None:
    fused = _length(ranks, "", r"linear_qkv\.weight", -2, True)
    queries = _length(ranks, "", *_AXES["kv_channels"])
    heads = settings.integer("num_attention_heads")
    return (fused - queries) * heads // (2 * queries) if fused and queries else None


def _length(
    ranks: list[RankTensors], stack: str, end: str, axis: int, is_split: bool
) -> int | None:
    pattern = re.compile(rf".*{stack}[._].*{end}" if stack else rf".*{end}")
    pieces = {
        rank.tensor_rank: tensor.shape[axis]
        for rank in ranks
        for key, tensor in rank.tensors.items()
        if pattern.fullmatch(key) and len(tensor.shape) > 1
    }
    return (sum if is_split else max)(pieces.values()) if pieces else None


def _layers(ranks: list[RankTensors], stack: str) -> int | None:
    pattern = re.compile(rf"{stack or 'coder'}\.(?:model\.)?layers\.(\d+\.)?")
    found = set()
    for rank in ranks:
        for key, tensor in rank.tensors.items():
            if (match := pattern.search(key)) and not match[1]:
                return tensor.shape[0] if tensor.shape else None  # the layers are stacked
            if match:
                found.add((rank.stage, match[1]))
    return len(found) or None
