"""The files that make a Transformers folder an MLflow model.

`mlflow.transformers.log_model` would import torch, copy the weights twice and reject T5.
"""

import json
import platform
import shutil
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
import yaml
from mlflow.models import Model, ModelSignature
from mlflow.models.utils import _save_example
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array, DataType

from unshard.pipeline.record import Record
from unshard.registry import unshard_loader
from unshard.tokenizer import carried

WEIGHTS = "model"
TOKENIZER = "components/tokenizer"
LOADER_FILES = {"MLmodel", "code"}
TEXT_EXAMPLE = ["The capital of France is"]
CHAT_EXAMPLE = {
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0.0,
    "max_tokens": 32,
}


def write(
    stage: Path,
    folder: Path,
    name: str,
    record: Record,
    run_id: str,
    model_id: str,
    base: str | None,
) -> None:
    """Everything but the folder itself, which belongs under `WEIGHTS`. `base` is an adapter's."""
    chats = record.kind != "encoder" and _has_template(folder, record)
    model = Model(
        run_id=run_id,
        model_id=model_id,
        signature=_signature(record, chats),
        model_size_bytes=record.weight_bytes,
    )
    if record.has_tokenizer:
        _save_example(model, CHAT_EXAMPLE if chats else TEXT_EXAMPLE, str(stage))
    mlflow.pyfunc.add_to_model(
        model,
        "unshard_loader",
        data=WEIGHTS,
        code="code",
        python_env="python_env.yaml",
        model_config={"kind": record.kind, "name": name} | ({"base": base} if base else {}),
    )
    (stage / "code").mkdir()
    shutil.copyfile(unshard_loader.__file__, stage / "code" / "unshard_loader.py")
    if record.has_tokenizer and record.kind == "decoder" and not base:
        _add_transformers_flavor(model, stage, folder, record)
    model.save(stage / "MLmodel")

    pins = [
        f"{library}=={version(library).partition('+')[0]}\n"
        for library in ("mlflow", "torch", "transformers", *["peft"] * bool(base))
    ]
    (stage / "requirements.txt").write_text("".join(pins))
    environment = {
        "python": platform.python_version(),
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    (stage / "python_env.yaml").write_text(yaml.safe_dump(environment))


def _has_template(folder: Path, record: Record) -> bool:
    if carried.TEMPLATE in record.files:
        return True
    settings = (folder / carried.CONFIG).read_bytes() if carried.CONFIG in record.files else b"{}"
    return bool(json.loads(settings).get("chat_template"))


def _signature(record: Record, chats: bool) -> ModelSignature:
    texts = Schema([ColSpec(DataType.string)])
    if record.kind == "encoder":
        return ModelSignature(texts, Schema([ColSpec(Array(DataType.double))]), ParamSchema([]))
    params = [
        ParamSpec("max_new_tokens", DataType.long, unshard_loader.NEW_TOKENS),
        ParamSpec("max_tokens", DataType.long, None),
        ParamSpec("temperature", DataType.double, 0.0),
        ParamSpec("top_p", DataType.double, 1.0),
        ParamSpec("seed", DataType.long, None),
    ]
    if chats:  # no schema of MLflow's lets both texts and messages through
        return ModelSignature(None, Schema([ColSpec(AnyType())]), ParamSchema(params))
    return ModelSignature(texts, texts, ParamSchema(params))


def _add_transformers_flavor(model: Model, stage: Path, folder: Path, record: Record) -> None:
    """For `mlflow.transformers.load_model`. Transformers 5 has a pipeline for decoders only."""
    tokenizer = stage / TOKENIZER
    tokenizer.mkdir(parents=True)
    for name in record.files:
        if name.startswith(("tokenizer", "chat_template", "config")):
            shutil.copyfile(folder / name, tokenizer / name)
    model.add_flavor(
        "transformers",
        transformers_version=version("transformers"),
        task="text-generation",
        instance_type="TextGenerationPipeline",
        pipeline_model_type=record.architecture,
        source_model_name=record.architecture,
        model_binary=WEIGHTS,
        components=["tokenizer"],
        tokenizer_type="AutoTokenizer",
        torch_dtype=None,
        code=None,
    )
