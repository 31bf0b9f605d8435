"""The fixtures: tiny checkpoints, each with the logits that its own framework computed."""

import json
import shutil
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

FIXTURES = Path(__file__).parents[1] / "fixtures"
TOLERANCE = 2e-5


@dataclass(frozen=True)
class Case:
    folder: Path

    @cached_property
    def facts(self):
        return json.loads((self.folder / "case.json").read_text("utf-8"))

    @property
    def source(self):
        return self.folder / self.facts["checkpoint"]

    @property
    def expected(self):
        return self.folder / "expected.safetensors"

    @property
    def options(self):
        """What a user has to supply."""
        needs = dict(self.facts["needs"] or {})
        tokenizer = needs.pop("tokenizer", None)
        return {"tokenizer": tokenizer and str(self.folder / tokenizer), "set": needs}

    def copy_to(self, folder):
        return Case(Path(shutil.copytree(self.folder, folder / self.folder.name)))

    def recording(self):
        inputs = load_file(self.expected)
        inputs.pop("encoder_hidden_states", None)
        return inputs, inputs.pop("logits")

    def logit_error(self, out):
        inputs, recorded = self.recording()
        logits = logits_of(out, inputs)
        assert self.facts["vocab_size"] <= logits.shape[-1] <= recorded.shape[-1]
        return float((logits - recorded[..., : logits.shape[-1]]).abs().max())


def case(name):
    return Case(FIXTURES / name)


def load_model(folder):
    """With Transformers alone, and without complaints."""
    config = json.loads(Path(folder, "config.json").read_text())
    architecture, auto = config["architectures"][0], transformers.AutoModelForCausalLM
    if architecture.endswith("EncoderModel"):
        auto = transformers.AutoModelForTextEncoding
    elif config.get("is_encoder_decoder"):
        auto = transformers.AutoModelForSeq2SeqLM
    model, loading = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    assert type(model).__name__ == architecture
    return model.eval()


def logits_of(folder, inputs):
    with torch.no_grad():
        return load_model(folder)(**inputs).logits


NAMES = sorted(path.name for path in FIXTURES.iterdir() if path.is_dir())
CONVERTIBLE = [name for name in NAMES if case(name).facts["outcome"] == "convert"]
ONE_PER_FAMILY = [
    "gpt-llama31-nemo1-unpacked",
    "gpt-mistral-nemo1-torchdist",
    "gpt-mixtral-mlm-torchdist",
    "gpt-qwen2-mlm-legacy",
    "gpt-qwen3-bridge",
    "gpt-mixtral-presoftmax-nemo2",
    "gpt-qwen3moe-bridge",
    "gpt-qwen2moe-mlm",
    "gpt-yarn-mlm",
    "gpt-nemotron-nemo2",
    "gpt-gemma-nemo2",
    "gpt-gpt2-mlm-torchdist",
    "nemo-gpt-legacy-layernorm1p-partial-rope",
    "nemo-t5-tp2-ckpt-gelu",
    "nemo-t5-stock-narrow-heads",
    "t5x-t5-1-1-bf16",
    "t5x-umt5",
    "t5x-byt5-orbax-ocdbt",
]
for _name in CONVERTIBLE:  # and the first of each family that has none above
    if case(_name).facts["hf_architecture"] not in (
        case(n).facts["hf_architecture"] for n in ONE_PER_FAMILY
    ):
        ONE_PER_FAMILY.append(_name)
