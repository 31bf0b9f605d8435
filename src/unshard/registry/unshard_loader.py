"""The pyfunc of a registered model. It ships with the model, and runs without unshard."""

import math
import time
import uuid
from copy import copy
from pathlib import Path
from typing import Any

NEW_TOKENS = 256
LIMITS = ("max_completion_tokens", "max_tokens", "max_new_tokens")  # the first that is given counts
SETTINGS = {*LIMITS, "temperature", "top_p", "seed", "stop"}
# Clients send these unasked. Any other key would be dropped in silence, so it is an error.
HARMLESS = {
    "n": 1,
    "stream": False,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
}
ROLES = ("bos", "eos", "pad", "decoder_start")


class TextModel:
    """Takes texts, and gives each one's continuation or, from an encoder, its mean hidden state.

    With a chat template, it also takes requests in the form of OpenAI's chat completions.
    """

    def __init__(self, folder: str, kind: str, name: str, base: str | None = None) -> None:
        import torch
        import transformers

        self._kind, self._name = kind, name
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        loaded = _over_its_base(folder, base) if base else _whole(folder, self._device)
        self.model = loaded.to(self._device).eval()
        # Only the request decides on sampling, whatever defaults and penalties the folder has.
        self._plain = copy(self.model.get_base_model() if base else self.model)
        if self.model.can_generate():
            given = self.model.generation_config.to_dict()
            ids = {f"{role}_token_id": given[f"{role}_token_id"] for role in ROLES}
            self._plain.generation_config = transformers.GenerationConfig(**ids)
        has_tokenizer = Path(folder, "tokenizer.json").exists()
        self.tokenizer: Any = has_tokenizer and transformers.AutoTokenizer.from_pretrained(folder)

    def get_raw_model(self) -> Any:
        return self.model

    def predict(self, given: Any, params: dict[str, Any] | None = None) -> Any:
        if not self.tokenizer:
            raise ValueError(
                "This model was converted without a tokenizer, so it cannot read text."
            )
        settings, given = _without_none(params or {}), _plain_values(given)
        if isinstance(given, dict) and "messages" in given:
            return self._chat(given, settings)
        items = given if isinstance(given, list) else [given]
        if items and all(isinstance(item, dict) and "role" in item for item in items):
            return self._chat({"messages": items}, settings)
        # One at a time, so that an answer does not depend on the other texts.
        return [self._answer(item, settings) for item in items]

    def _answer(self, item: Any, settings: dict[str, Any]) -> Any:
        if isinstance(item, dict) and "messages" in item:
            return self._chat(item, settings)
        if isinstance(item, dict | list) and item:  # a table's row
            item = next(iter(item.values() if isinstance(item, dict) else item))
        if not isinstance(item, str):
            raise ValueError(f"Send texts, or an object with `messages`, not {item!r:.80}.")
        ids = self.tokenizer(item).input_ids or [self.tokenizer.eos_token_id]
        return self._embed(ids) if self._kind == "encoder" else self._write(ids, settings)[0]

    def _chat(self, request: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        if not self.tokenizer.chat_template:
            raise ValueError("This model has no chat template, so it takes texts, not messages.")
        request = _without_none(request)
        others = request.keys() - SETTINGS - {"messages", "model", "user"}
        if unknown := [key for key in others if request[key] != HARMLESS.get(key)]:
            raise ValueError(f"This model does not take {', '.join(sorted(unknown))}.")
        messages = [m | {"content": _text_of(m.get("content"))} for m in request["messages"]]
        ids = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        text, count, reason = self._write(ids, settings | request)
        message = {"role": "assistant", "content": text}
        return {
            "id": f"chatcmpl-{uuid.uuid4().hex}",
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self._name,
            "choices": [{"index": 0, "message": message, "finish_reason": reason}],
            "usage": {
                "prompt_tokens": len(ids),
                "completion_tokens": count,
                "total_tokens": len(ids) + count,
            },
        }

    def _embed(self, ids: list[int]) -> Any:
        import torch

        with torch.no_grad():
            return self.model(**self._inputs(ids)).last_hidden_state[0].float().mean(0).tolist()

    def _write(self, ids: list[int], settings: dict[str, Any]) -> tuple[str, int, str]:
        """The text, the number of its tokens, and why it ended."""
        import torch

        # What is written follows the prompt, or the one token that a second stack starts with.
        start = len(ids) if self._kind == "decoder" else 1
        context = getattr(self.model.config, "max_position_embeddings", math.inf)
        if start >= context or len(ids) > context:
            raise ValueError(f"A text of {len(ids)} tokens fills this model's whole context.")
        limit = next((settings[key] for key in LIMITS if key in settings), NEW_TOKENS)
        options: dict[str, Any] = {"max_new_tokens": int(min(limit, context - start))}
        if temperature := float(settings.get("temperature", 0)):
            top_p = float(settings.get("top_p", 1))
            options |= {"do_sample": True, "temperature": temperature, "top_p": top_p, "top_k": 0}
        stops = [stop] if isinstance(stop := settings.get("stop", []), str) else stop

        def has_stop(written: Any, *_: Any) -> bool:
            text = self.tokenizer.decode(written[0, start:]) if stops else ""
            return any(stop in text for stop in stops)

        with torch.random.fork_rng(enabled="seed" in settings):
            if "seed" in settings:
                torch.manual_seed(settings["seed"])
            output = self._plain.generate(
                **self._inputs(ids), stopping_criteria=[has_stop], **options
            )
        new = output[0, start:].tolist()
        text = whole = self.tokenizer.decode(new, skip_special_tokens=True)
        for stop in stops:
            text = text.partition(stop)[0]
        ends = self._plain.generation_config.eos_token_id
        has_ended = text != whole or new[-1] in (ends if isinstance(ends, list) else [ends])
        return text, len(new), "stop" if has_ended else "length"

    def _inputs(self, ids: list[int]) -> dict[str, Any]:
        import torch

        row = torch.tensor([ids], device=self._device)
        return {"input_ids": row, "attention_mask": torch.ones_like(row)}


def _plain_values(given: Any) -> Any:
    """MLflow turns lists into data frames and arrays."""
    if hasattr(given, "columns"):
        given = given.to_dict("records")
    given = given.tolist() if hasattr(given, "tolist") else given
    if isinstance(given, dict):
        return {key: _plain_values(value) for key, value in given.items()}
    return list(map(_plain_values, given)) if isinstance(given, list | tuple) else given


def _without_none(values: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _text_of(content: Any) -> str:
    parts = content if isinstance(content, list) else [{"type": "text", "text": content or ""}]
    if any(part.get("type") != "text" for part in parts):
        raise ValueError("This model reads only text.")
    return "".join(part["text"] for part in parts)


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
    return TextModel(path, model_config["kind"], model_config["name"], model_config.get("base"))
