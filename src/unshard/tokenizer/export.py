"""The source's tokenizer: its special ids, the files that restate it, and the check on those."""

import json
import math
from functools import cached_property
from typing import Any

from tokenizers import Tokenizer

from unshard.errors import Refusal
from unshard.sources.checkpoint import TokenizerSource
from unshard.tokenizer import additions
from unshard.tokenizer.carried import CONFIG, TEMPLATE
from unshard.tokenizer.sentencepiece_export import SPACE
from unshard.tokenizer.vocabulary import AWKWARD_TEXTS, INPUT_NAMES, Vocabulary

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "added_tokens.json")  # for llama.cpp


class SourceTokenizer:
    def __init__(self, vocabulary: Vocabulary, source: TokenizerSource) -> None:
        additions.apply(vocabulary, source)
        vocabulary.finish(source.spacing)
        pad = source.default_ids.get("pad")
        if pad is not None and vocabulary.role_id("pad") != pad:
            vocabulary.roles["pad"] = vocabulary.tokens()[pad]  # T5X ignores what the file says
        self.vocabulary = vocabulary
        self._source = source
        for role in ("eos", source.decoder_start) if source.decoder_start else ():
            if role not in vocabulary.roles:
                raise Refusal(f"The model needs a {role} token, and the tokenizer has none.")

    @property
    def chat_templates(self) -> dict[str, Any]:
        """By name. One in the training settings replaces the vocabulary's."""
        stated = {"default": self._source.chat_template} if self._source.chat_template else {}
        return self.vocabulary.carried.chat_templates | stated

    def splits_like_qwen(self, words: str) -> bool:
        """Whether Qwen's classes, which keep only tokens and merges, give the same ids."""
        if not self.vocabulary.has_own_rule:
            return False
        saved = json.loads(self.vocabulary.build().to_str())
        steps = (saved["pre_tokenizer"] or {}).get("pretokenizers", [])
        return (
            saved["normalizer"] == {"type": "NFC"}
            and [step["type"] for step in steps] == ["Split", "ByteLevel"]
            and steps[0]["pattern"] == {"Regex": words}
            and not (steps[1]["add_prefix_space"] or saved["model"].get("ignore_merges"))
        )

    @cached_property
    def samples(self) -> list[tuple[str, list[int]]]:
        """Texts, with the ids that the source's own library gives them."""
        sentinels = [f"<extra_id_{index}>" for index in range(3)]
        marked = [s for s in sentinels if self.vocabulary.id_of(f"▁{s}") is not None]
        texts = [*AWKWARD_TEXTS, *(f"the {sentinel} walks in {sentinel}" for sentinel in marked)]
        appended = self.vocabulary.appended + self._typed_specials()
        texts += [f"one {token} two{token}three" for token in appended[:8] + appended[8:][-8:]]
        restated = filter(self.vocabulary.is_restated, texts + self.vocabulary.own_texts)
        return [(text, self.vocabulary.encode(text)) for text in restated]

    def _typed_specials(self) -> list[str]:
        """A Transformers tokenizer finds its added tokens in a text, as chat templates need."""
        vocabulary = self.vocabulary
        if not vocabulary.has_own_rule or vocabulary.carried.options.get("split_special_tokens"):
            return []
        added = sorted(vocabulary.build().get_added_tokens_decoder().items())
        return [token.content for _, token in added if token.content not in vocabulary.appended]

    @property
    def longest_text(self) -> float:
        limit = self.vocabulary.carried.options.get("model_max_length")
        return limit if isinstance(limit, int | float) else math.inf

    def decodings(self) -> list[tuple[list[int], str]]:
        """Ids, with their text. What stands for an unknown token is left to each class."""
        unknown = self.vocabulary.role_id("unk")
        plain = [ids for text, ids in self.samples if text in AWKWARD_TEXTS and unknown not in ids]
        return list(zip(plain, self.vocabulary.decode(plain), strict=True))

    def surrounding(self) -> tuple[list[int], list[int]]:
        """The ids that a plain `tokenizer(text)` puts before and after the text's own."""
        vocabulary = self.vocabulary
        if vocabulary.has_own_rule:
            encoding = vocabulary.build().encode("word")
            first = encoding.sequence_ids.index(0)
            return encoding.ids[:first], encoding.ids[first + encoding.sequence_ids.count(0) :]
        bos, eos = vocabulary.role_id("bos"), vocabulary.role_id("eos")
        return (
            [bos] if self._source.adds_bos and bos is not None else [],
            [eos] if self._source.adds_eos and eos is not None else [],
        )

    def files(self) -> dict[str, bytes]:
        vocabulary = self.vocabulary
        tokenizer = vocabulary.build()
        if not vocabulary.has_own_rule:
            source = self._source
            tokenizer.post_processor = vocabulary.surround(source.adds_bos, source.adds_eos)
        self._check(tokenizer)
        # The generic class takes tokenizer.json as it is, in Transformers 4 and 5 alike.
        config: dict[str, Any] = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": INPUT_NAMES,
            "clean_up_tokenization_spaces": False,
            **dict.fromkeys(("bos_token", "pad_token", "unk_token")),  # or a class may add its own
            **{f"{role}_token": token for role, token in sorted(vocabulary.roles.items())},
            **vocabulary.carried.options,
            **self._unlike_llamas(tokenizer),
        }
        if getattr(tokenizer.pre_tokenizer, "add_prefix_space", False):
            config["add_prefix_space"] = True  # or version 4 would switch it off

        texts = {"tokenizer.json": tokenizer.to_str()}
        templates = self.chat_templates
        if templates.keys() == {"default"}:
            texts[TEMPLATE] = str(templates["default"])
        elif templates:
            config["chat_template"] = [{"name": n, "template": t} for n, t in templates.items()]
        texts[CONFIG] = json.dumps(config, indent=2) + "\n"
        files = {name: text.encode(errors="replace") for name, text in texts.items()}
        return files | self._sentencepiece_files(tokenizer)

    def _unlike_llamas(self, tokenizer: Tokenizer) -> dict[str, bool]:
        """Unless told not to, llama.cpp puts bos and a space before a sentencepiece text."""
        if not self.vocabulary.sentencepiece or self._source.decoder_start:
            return {}
        pieces = "".join(tokenizer.encode("a", add_special_tokens=False).tokens)
        does = {"add_bos_token": self.surrounding()[0], "add_prefix_space": SPACE in pieces}
        return {key: False for key, is_done in does.items() if not is_done}

    def _sentencepiece_files(self, tokenizer: Tokenizer) -> dict[str, bytes]:
        """The source's own file, and the tokens that come after it."""
        if not self.vocabulary.sentencepiece:
            return {}
        data, size = self.vocabulary.sentencepiece
        of_decoder, of_t5, of_additions = SENTENCEPIECE_FILES
        added = sorted(tokenizer.get_added_tokens_decoder().items())
        later = {token.content: index for index, token in added if index >= size}
        files = {of_t5 if self._source.decoder_start else of_decoder: data}
        return files | ({of_additions: json.dumps(later, indent=2).encode()} if later else {})

    def _check(self, tokenizer: Tokenizer) -> None:
        before, after = self.surrounding()
        for text, ids in self.samples:
            found, wanted = tokenizer.encode(text).ids, before + ids + after
            if found != wanted:
                raise Refusal(
                    f"The tokenizer cannot be restated exactly: {text!r} gives {found}, where the "
                    f"source gives {wanted}. Pass a Transformers tokenizer with --tokenizer, or "
                    "--no-tokenizer."
                )
