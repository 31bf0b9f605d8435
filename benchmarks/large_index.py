"""Writes a checkpoint of tiny experts with Adam's state, whose index has DeepSeek-V3's size."""

import pickle
from itertools import product
from pathlib import Path

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from tests.support import megatron_writer, random_models

MOMENTS = ("exp_avg", "exp_avg_sq", "fp32_param")


def write(folder: Path, sizes: dict, ranks: int, rows: int) -> None:
    config = random_models.gpt_config(**sizes)
    state, tokenizer = (
        random_models.gpt_state(config, rows),
        random_models.sentencepiece_model(rows),
    )
    megatron_writer.write_nemo(folder, config, state, "torch_dist", ranks, tokenizer)
    file = folder / "model_weights" / ".metadata"
    index = pickle.loads(file.read_bytes())
    for moment, (key, entry) in product(MOMENTS, list(index.state_dict_metadata.items())):
        name = f"optimizer.state.{moment}.{key}"
        boxes = [(torch.Size([*c.offsets]), torch.Size([*c.sizes])) for c in entry.chunks]
        chunks = [dcp.ChunkStorageMetadata(*box) for box in boxes]
        index.state_dict_metadata[name] = dcp.TensorStorageMetadata(
            entry.properties, entry.size, chunks
        )
        for number, (origin, _) in enumerate(boxes):
            where = _StorageInfo("__1_0.distcp", 2000 * number, 2000)
            index.storage_data[dcp.MetadataIndex(name, [*origin], number)] = where
    file.write_bytes(pickle.dumps(index))
