"""The files that make a Transformers folder an MLflow model.

`mlflow.transformers.log_model` would import torch, copy the weights twice and reject T5.
"""

import platform
import shutil
from importlib.metadata import version
from pathlib import Path

import mlflow.pyfunc
import yaml
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import Array, DataType

from unshard.pipeline.record import Record
from unshard.registry import unshard_loader

WEIGHTS = "model"
TOKENIZER = "components/tokenizer"
LOADER_FILES = {"MLmodel", "code"}


def write(
    stage: Path, folder: Path, record: Record, run_id: str, model_id: str, base: str | None
) -> None:
    """Everything but the folder itself, which belongs under `WEIGHTS`. `base` is an adapter's."""
    is_encoder = record.kind == "encoder"
    length = ParamSpec("max_new_tokens", DataType.long, unshard_loader.NEW_TOKENS)
    signature = ModelSignature(
        inputs=Schema([ColSpec(DataType.string)]),
        outputs=Schema([ColSpec(Array(DataType.double) if is_encoder else DataType.string)]),
        params=ParamSchema([] if is_encoder else [length]),
    )
    model = Model(
        run_id=run_id, model_id=model_id, signature=signature, model_size_bytes=record.weight_bytes
    )
    mlflow.pyfunc.add_to_model(
        model,
        "unshard_loader",
        data=WEIGHTS,
        code="code",
        python_env="python_env.yaml",
        model_config={"kind": record.kind} | ({"base": base} if base else {}),
    )
    (stage / "code").mkdir()
    shutil.copyfile(unshard_loader.__file__, stage / "code" / "unshard_loader.py")
    if record.has_tokenizer and record.kind == "decoder" and not base:
        _add_transformers_flavor(model, stage, folder, record)
    model.save(stage / "MLmodel")

    pins = [
        f"{name}=={version(name).partition('+')[0]}\n"
        for name in ("mlflow", "torch", "transformers", *["peft"] * bool(base))
    ]
    (stage / "requirements.txt").write_text("".join(pins))
    environment = {
        "python": platform.python_version(),
        "build_dependencies": ["pip"],
        "dependencies": ["-r requirements.txt"],
    }
    (stage / "python_env.yaml").write_text(yaml.safe_dump(environment))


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
