"""The source's tokenizer: its special ids, the files that restate it, and the check on those."""

import hashlib
import json
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from unshard.errors import Refusal
from unshard.sources.checkpoint import TokenizerSource
from unshard.tokenizer import additions
from unshard.tokenizer.transformers_folder import CONFIG, surround
from unshard.tokenizer.vocabulary import Vocabulary

AWKWARD_TEXTS = (
    "The quick brown fox jumps over the lazy dog.",
    "word",
    "",
    " leading space",
    "   three leading, two trailing  ",
    "two  spaces   and three",
    "line one\nline two\n\n\ttabbed",
    "Crème brûlée på ett café, naïve señor Straße",
    "ﬁrst ２０２７ ½ №5 no\u00a0break",
    "日本語のテキスト, привет, 안녕, مرحبا",
    "emoji 🙂 and ☃, twice ☃☃",
    "12345 + 3.14 = x_1; don't (really) stop!",
    "def f(x):\n    return {'a': x}  # note",
)
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class SourceTokenizer:
    def __init__(self, vocabulary: Vocabulary, source: TokenizerSource) -> None:
        additions.apply(vocabulary, source)
        pad = source.default_ids.get("pad")
        if pad is not None and vocabulary.role_id("pad") != pad:
            vocabulary.roles["pad"] = vocabulary.tokens()[pad]  # T5X ignores what the file says
        self.vocabulary = vocabulary
        self._source = source
        self._appends_eos = source.decoder_start is not None
        for role in ("eos", source.decoder_start) if self._appends_eos else ():
            if role not in vocabulary.roles:
                raise Refusal(f"The model needs a {role} token, and the tokenizer has none.")

    @property
    def chat_template(self) -> object:
        return self._source.chat_template or self.vocabulary.chat_template

    def is_qwens(self) -> bool:
        """Whether Qwen2Tokenizer, which keeps only tokens and merges, gives the same ids."""
        if not self.vocabulary.has_own_rule:
            return False
        saved = json.loads(self.vocabulary.build().to_str())
        steps = (saved["pre_tokenizer"] or {}).get("pretokenizers", [])
        return (
            saved["normalizer"] == {"type": "NFC"}
            and [step["type"] for step in steps] == ["Split", "ByteLevel"]
            and steps[0]["pattern"] == {"Regex": _QWEN_WORDS}
            and not (steps[1]["add_prefix_space"] or saved["model"].get("ignore_merges"))
        )

    def digest(self) -> str:
        digest = hashlib.sha256()
        for data in self.vocabulary.files:
            digest.update(data)
        source, vocabulary = self._source, self.vocabulary
        rules = [source.adds_bos, source.sentinels, source.sentinels_reversed, self.chat_template]
        digest.update(json.dumps([*rules, vocabulary.roles, vocabulary.appended]).encode())
        return digest.hexdigest()

    @cached_property
    def samples(self) -> list[tuple[str, list[int]]]:
        """Texts, with the ids that the source's own library gives them."""
        sentinels = [f"<extra_id_{index}>" for index in range(3)]
        marked = [s for s in sentinels if self.vocabulary.id_of(f"▁{s}") is not None]
        texts = [*AWKWARD_TEXTS, *(f"the {sentinel} walks in {sentinel}" for sentinel in marked)]
        appended = self.vocabulary.appended
        texts += [f"one {token} two{token}three" for token in appended[:8] + appended[8:][-8:]]
        return [(text, self.vocabulary.encode(text)) for text in texts]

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
            [eos] if self._appends_eos and eos is not None else [],
        )

    def write(self, folder: Path) -> None:
        vocabulary = self.vocabulary
        tokenizer = vocabulary.build()
        if not vocabulary.has_own_rule:
            tokenizer.post_processor = surround(
                vocabulary, self._source.adds_bos, self._appends_eos
            )
        self._check(tokenizer)
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        # The generic class takes tokenizer.json as it is, in Transformers 4 and 5 alike.
        config = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "model_input_names": ["input_ids", "attention_mask"],
            "clean_up_tokenization_spaces": False,
            **dict.fromkeys(("bos_token", "pad_token", "unk_token")),  # or a class may add its own
            **{f"{role}_token": token for role, token in sorted(vocabulary.roles.items())},
        }
        if isinstance(self.chat_template, str):
            (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
        elif self.chat_template:  # several, by name
            config["chat_template"] = self.chat_template
        (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")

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
