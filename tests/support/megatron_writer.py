"""Writes Megatron's formats with torch alone, from (key, tensor) pairs with numbered layers."""

import argparse
import io
import json
import pickle
import re
import shutil
import tarfile
from collections import defaultdict

import torch
import yaml
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

_BY_ROWS = re.compile(
    r"(word_embeddings|output_layer|tokens_head|linear_qkv|linear_fc1|query_key_value|key_value"
    r"|query|dense_h_to_4h(_2)?)\.(weight|bias)$|softmax_offset$"
)
_BY_COLUMNS = re.compile(r"(linear_proj|linear_fc2|dense|dense_4h_to_h)\.weight$")
_EVERY_NUMBER = r"(?<=\.)(\d+)\."


def boxes(key, tensor, ranks, gated=True):
    """For each rank, its (origin, piece) pairs. A gated fc1 gives each rank two."""
    axis = 0 if _BY_ROWS.search(key) else 1 if _BY_COLUMNS.search(key) else None
    if axis is None:
        return [[((0,) * tensor.dim(), tensor)]] * ranks
    halves = 2 if gated and "linear_fc1" in key else 1
    pieces = tensor.chunk(ranks * halves, axis)
    assert len(pieces) == ranks * halves and pieces[0].shape == pieces[-1].shape
    placed = [
        (tuple(i * piece.shape[axis] * (a == axis) for a in range(tensor.dim())), piece)
        for i, piece in enumerate(pieces)
    ]
    return [placed[rank::ranks] for rank in range(ranks)]


def split(state, ranks, gated=True):
    """A state dict for each tensor-parallel rank."""
    shares = [{} for _ in range(ranks)]
    for key, tensor in state:
        for share, own in zip(shares, boxes(key, tensor, ranks, gated), strict=True):
            share[key] = torch.cat([piece for _, piece in own])
    return shares


def _stacked_chunks(state, ranks, gated, stack):
    """Layers and experts become leading axes, as in a distributed checkpoint."""
    for key, tensor in state:
        numbers = re.findall(stack, key) if stack else []
        name = re.sub(stack, "", key) if stack else key
        name = name.replace("local_experts.", "experts.")
        own = [box for share in boxes(key, tensor, ranks, gated) for box in share]
        for origin, piece in dict(own).items():
            lead = (1,) * len(numbers)
            yield (
                name,
                (*map(int, numbers), *origin),
                piece.reshape(*lead, *piece.shape).clone(memory_format=torch.contiguous_format),
            )


def _extent(chunks):
    ends = [[at + n for at, n in zip(*chunk, strict=True)] for chunk in chunks]
    return [max(axis) for axis in zip(*ends, strict=True)]


def _start_distributed(folder, backend, common):
    folder.mkdir(parents=True)
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": backend}))
    torch.save(common or {}, folder / "common.pt")


def write_torch_dist(folder, state, ranks=1, gated=True, common=None, stack=_EVERY_NUMBER):
    _start_distributed(folder, "torch_dist", common)
    chunks, dtypes, places = defaultdict(list), {}, {}
    with (folder / "__0_0.distcp").open("wb") as file:
        for key, origin, piece in _stacked_chunks(state, ranks, gated, stack):
            item = io.BytesIO()
            torch.save(piece, item)
            places[dcp.MetadataIndex(key, origin)] = _StorageInfo(
                "__0_0.distcp", file.tell(), item.tell()
            )
            file.write(item.getbuffer())
            chunks[key].append((torch.Size(origin), piece.shape))
            dtypes[key] = piece.dtype
    entries = {
        key: dcp.TensorStorageMetadata(
            dcp.TensorProperties(dtypes[key]),
            torch.Size(_extent(own)),
            [dcp.ChunkStorageMetadata(*chunk) for chunk in own],
        )
        for key, own in chunks.items()
    }
    (folder / ".metadata").write_bytes(pickle.dumps(dcp.Metadata(entries, storage_data=places)))


def write_zarr(folder, state, ranks=1, gated=True):
    _start_distributed(folder, "zarr", {})
    chunks, dtypes = defaultdict(list), {}
    for key, origin, piece in _stacked_chunks(state, ranks, gated, _EVERY_NUMBER):
        (folder / key).mkdir(exist_ok=True)
        name = ".".join(str(at // n) for at, n in zip(origin, piece.shape, strict=True))
        piece.view(torch.uint8).numpy().tofile(folder / key / name)
        chunks[key].append((origin, piece.shape))
        dtypes[key] = {torch.bfloat16: "bfloat16", torch.float16: "<f2"}.get(piece.dtype, "<f4")
    for key, own in chunks.items():
        about = {"shape": _extent(own), "chunks": own[0][1], "dtype": dtypes[key], "order": "C"}
        about |= {"compressor": None, "filters": None, "fill_value": None, "zarr_format": 2}
        (folder / key / ".zarray").write_text(json.dumps(about))


def write_nemo(folder, config, state, layout="ckpt", ranks=1, tokenizer=None):
    """An unpacked .nemo. `tokenizer` is the bytes of a sentencepiece model."""
    folder.mkdir(parents=True)
    config = config | {"tensor_model_parallel_size": ranks}
    if tokenizer:
        (folder / "0123_tokenizer.model").write_bytes(tokenizer)
        packed = {"library": "sentencepiece", "model": "nemo:0123_tokenizer.model"}
        config["tokenizer"] = config.get("tokenizer", {}) | packed
    (folder / "model_config.yaml").write_text(yaml.safe_dump(config))
    gated = "glu" in config.get("activation", "")
    if layout == "ckpt":
        for rank, share in enumerate(split(state, ranks, gated)):
            place = folder / f"mp_rank_{rank:02d}" if ranks > 1 else folder
            place.mkdir(exist_ok=True)
            torch.save(share, place / "model_weights.ckpt")
    else:
        write = {"torch_dist": write_torch_dist, "zarr": write_zarr}[layout]
        write(folder / "model_weights", state, ranks, gated)
    return folder


def write_bridge(run, model, state, tokenizer):
    """A Megatron-Bridge run. Its experts are always stacked, and its layers if all are alike."""
    step = run / "iter_0000000"
    differ = model.keys() & {"moe_layer_freq", "linear_attention_freq", "hybrid_layer_pattern"}
    stack = r"(?<=experts\.)(\d+)\." if differ else _EVERY_NUMBER
    write_torch_dist(step, state, gated=model["gated_linear_unit"], stack=stack)
    named = {"tokenizer_type": "HuggingFaceTokenizer", "tokenizer_model": "source"}
    (step / "run_config.yaml").write_text(yaml.safe_dump({"model": model, "tokenizer": named}))
    (step / "tokenizer").mkdir()
    tokenizer.save(str(step / "tokenizer" / "tokenizer.json"))
    (end,) = tokenizer.get_added_tokens_decoder().values()
    config = {"tokenizer_class": "TokenizersBackend", "eos_token": end.content}
    (step / "tokenizer" / "tokenizer_config.json").write_text(json.dumps(config))
    (run / "latest_checkpointed_iteration.txt").write_text("0")
    return run


def pack(folder, archive, opener=open):
    with (
        opener(archive, "wb") as file,
        tarfile.open(fileobj=file, mode="w|", bufsize=1 << 20, copybufsize=1 << 20) as tar,
    ):
        tar.add(folder, ".")
    shutil.rmtree(folder)
    return archive


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extractall(folder, filter="data")
    return folder


def write_rank_files(run, args, models, step=10):
    """A Megatron-LM run. `models` maps a rank folder to what its file holds beside the args."""
    for rank, model in models.items():
        folder = run / f"iter_{step:07d}" / rank
        folder.mkdir(parents=True)
        torch.save(
            {"args": argparse.Namespace(**args), "iteration": step, **model},
            folder / "model_optim_rng.pt",
        )
    (run / "latest_checkpointed_iteration.txt").write_text(str(step))
    return run
