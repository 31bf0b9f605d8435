"""The pyfunc of a registered model. It ships with the model, and runs without unshard."""

import math
from copy import copy
from pathlib import Path
from typing import Any

NEW_TOKENS = 256
ROLES = ("bos", "eos", "pad", "decoder_start")


class TextModel:
    """Takes texts. Gives each one's continuation or, from an encoder, its mean hidden state."""

    def __init__(self, folder: str, kind: str, base: str | None = None) -> None:
        import torch
        import transformers

        self._kind = kind
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        loaded = _over_its_base(folder, base) if base else _whole(folder, self._device)
        self.model = loaded.to(self._device).eval()
        # Answers are greedy, whatever sampling defaults and penalties the folder has.
        self._greedy = copy(self.model.get_base_model() if base else self.model)
        if self.model.can_generate():
            given = self.model.generation_config.to_dict()
            ids = {f"{role}_token_id": given[f"{role}_token_id"] for role in ROLES}
            self._greedy.generation_config = transformers.GenerationConfig(**ids)
        has_tokenizer = Path(folder, "tokenizer.json").exists()
        self.tokenizer: Any = has_tokenizer and transformers.AutoTokenizer.from_pretrained(folder)

    def get_raw_model(self) -> Any:
        return self.model

    def predict(self, texts: Any, params: dict[str, Any] | None = None) -> list[Any]:
        if not self.tokenizer:
            raise ValueError(
                "This model was converted without a tokenizer, so it cannot read text."
            )
        if hasattr(texts, "iloc"):  # MLflow turns lists into data frames
            texts = texts.iloc[:, 0]
        limit = int((params or {}).get("max_new_tokens", NEW_TOKENS))
        # One at a time, so that an answer does not depend on the other texts.
        return [
            self._answer(text, limit) for text in ([texts] if isinstance(texts, str) else texts)
        ]

    def _answer(self, text: str, limit: int) -> Any:
        import torch

        ids = self.tokenizer(text).input_ids or [self.tokenizer.eos_token_id]
        inputs = {"input_ids": torch.tensor([ids], device=self._device)}
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        if self._kind == "encoder":
            with torch.no_grad():
                return self.model(**inputs).last_hidden_state[0].float().mean(0).tolist()
        # What is written follows the prompt, or the one token that a second stack starts with.
        start = len(ids) if self._kind == "decoder" else 1
        context = getattr(self.model.config, "max_position_embeddings", math.inf)
        if start >= context or len(ids) > context:
            raise ValueError(f"A text of {len(ids)} tokens fills this model's whole context.")
        limit = int(min(limit, context - start))
        output = self._greedy.generate(**inputs, max_new_tokens=limit, do_sample=False)[0]
        return self.tokenizer.decode(output[start:], skip_special_tokens=True)


def _whole(folder: str, device: str) -> Any:
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    # "auto" would round the tensors that were stored wider to keep them exact.
    dtype = torch.float32 if device == "cpu" and _fits_in_float32(folder) else "auto"
    return getattr(transformers, config.architectures[0]).from_pretrained(folder, dtype=dtype)


def _over_its_base(folder: str, base: str) -> Any:
    import mlflow.pyfunc
    import peft
    import transformers

    model = mlflow.pyfunc.load_model(base).get_raw_model()
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, folder)


def _fits_in_float32(folder: str) -> bool:
    return sum(file.stat().st_size for file in Path(folder).glob("*.safetensors")) < 1 << 30


def _load_pyfunc(path: str, model_config: dict[str, str]) -> TextModel:
    return TextModel(path, model_config["kind"], model_config.get("base"))
