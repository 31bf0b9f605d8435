"""A tiktoken vocabulary, as NeMo and Megatron keep it: a JSON list of byte strings by rank."""

import base64
import json
import re
from functools import cached_property

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers
lazy import regex

from unshard.containers import limits
from unshard.containers.documents import read_bytes
from unshard.containers.place import Place
from unshard.errors import Refusal, parsing, some
from unshard.sources.tiktoken_settings import PATTERNS, Tiktoken
from unshard.tokenizer.vocabulary import Vocabulary

_ROLES = {
    "<s>": "bos",
    "</s>": "eos",
    **{f"<{role}>": role for role in ("unk", "mask", "pad", "cls", "sep")},
}
# A byte-level BPE spells each byte as a visible character: itself, or one from U+0100 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}
_PATTERN_SECONDS = 5  # a pattern comes from the checkpoint, and may backtrack without end


def is_tiktoken(file: Place) -> bool:
    """Megatron-LM calls it tokenizer.json, so only its contents tell."""
    is_json = file.name.endswith(".json") and file.is_file()
    return is_json and bool(re.match(rb'\s*\[\s*\{\s*"(rank|token_)', file.blob().head(256)))


class TiktokenFile(Vocabulary):
    def __init__(self, file: Place, settings: Tiktoken) -> None:
        super().__init__()
        self._settings = settings
        self._ranked = _read_ranks(file, settings)
        self._ids = {token: i for i, token in enumerate(self._ranked, settings.special_ids)}
        if len(self._ids) < len(self._ranked):
            raise Refusal(f"{file} holds a token twice, so it is no tiktoken vocabulary.")
        named = settings.special_tokens
        fillers = (f"<SPECIAL_{index}>" for index in range(len(named), settings.special_ids))
        self._specials = {token: index for index, token in enumerate((*named, *fillers))}
        if len(self._specials) != settings.special_ids:
            raise Refusal(
                f"The tokenizer's {len(named)} special tokens repeat one, or do not fit into its "
                f"{settings.special_ids} special ids."
            )
        self.roles = {role: token for token, role in _ROLES.items() if token in self._specials}
        self.own_texts = [
            "camelCase HTTPServer, I'LL don't; e\u0301tude ǅ ٣ 1234567",
            "a/b.\n/c ...\n\n/d \r\n \n",
            *(f"one {t} two{t}three" for t in (*named[:8], *list(self._specials)[-1:])),
        ]
        if not settings.finds_typed_specials:
            self.carried.notes.append(
                "A text that spells out a special token, such as <s>, gets that token's id, as "
                "chat templates need. The run split it like any other text. For that, pass "
                "split_special_tokens=True to the tokenizer."
            )

    @property
    def size(self) -> int:
        return self._settings.size

    def id_of(self, token: str) -> int | None:
        return self._specials.get(token)

    def append(self, token: str) -> None:
        if token not in self._specials:
            raise Refusal(f"The model needs the token {token}, which tiktoken cannot append.")

    def encode(self, text: str) -> list[int]:
        ids = []
        for position, part in enumerate(self._typed.split(text)):
            if position % 2:
                ids.append(self._specials[part])
            else:
                ids += (i for word in self._words(part) for i in self._merge(word.encode()))
        return ids

    def decode(self, texts: list[list[int]]) -> list[str]:
        by_id = [*(token.encode() for token in self._specials), *self._ranked]
        return [b"".join(by_id[i] for i in ids).decode(errors="replace") for ids in texts]

    def tokens(self) -> list[str]:
        spelled = (token.decode("latin-1").translate(_SPELLING) for token in self._ranked)
        return [*self._specials, *spelled]

    def build(self) -> Tokenizer:
        tokens, first = self.tokens(), self._settings.special_ids
        ids = {token: index for index, token in enumerate(tokens[first:], first)}
        if twice := [token for token in self._specials if token in ids]:
            raise Refusal(
                f"{some(twice)} is both a special token and a plain one, which a tokenizer.json "
                "cannot tell apart. Pass a Transformers tokenizer with --tokenizer."
            )
        merges = [
            (token[:cut], token[cut:])
            for token in ids
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
        # tiktoken looks a word up whole before it merges, and some tokens are found only so.
        tokenizer = Tokenizer(models.BPE(self._specials | ids, merges, ignore_merges=True))
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([self._split(), as_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens(
            [AddedToken(token, special=True, normalized=False) for token in self._specials]
        )
        return tokenizer

    def _split(self) -> pre_tokenizers.Split:
        pattern = self._settings.pattern
        with parsing("The tokenizer's pattern"):
            if pattern in PATTERNS.values():
                return pre_tokenizers.Split(Regex(pattern), "isolated")
            # Another may leave gaps between its matches, and tiktoken drops those.
            return pre_tokenizers.Split(Regex(pattern), "removed", invert=True)

    @cached_property
    def _typed(self) -> re.Pattern[str]:
        longest_first = sorted(self._specials, key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def _words(self, text: str) -> list[str]:
        try:
            found = regex.finditer(self._settings.pattern, text, timeout=_PATTERN_SECONDS)
            return [match[0] for match in found if match[0]]
        except (regex.error, TimeoutError) as error:
            raise Refusal(f"The tokenizer's pattern cannot be used: {error}.") from None

    def _merge(self, word: bytes) -> list[int]:
        """Joins the two neighbours that spell the lowest rank, for as long as any spell one."""
        parts = [word] if word in self._ids else [bytes([byte]) for byte in word]
        while True:
            pairs = ((parts[at] + parts[at + 1], at) for at in range(len(parts) - 1))
            known = [(self._ids[pair], at) for pair, at in pairs if pair in self._ids]
            if not known:
                return [self._ids[part] for part in parts]
            at = min(known)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]


def _read_ranks(file: Place, settings: Tiktoken) -> list[bytes]:
    limits.enforce("The tokenizer", "special ids", settings.special_ids, limits.SPECIAL_TOKENS)
    count = settings.size - settings.special_ids
    with parsing(file):
        entries = json.loads(read_bytes(file))
        if not 256 <= count <= len(entries):
            raise Refusal(
                f"{file} has {len(entries):,} tokens, and the run took {count:,} from its "
                f"vocabulary: {settings.size:,} ids, less {settings.special_ids:,} special ones. "
                "They do not belong together."
            )
        ranks = [entry["rank"] for entry in entries[:count]]
        tokens = [base64.b64decode(entry["token_bytes"]) for entry in entries[:count]]
    if ranks != list(range(count)) or tokens[:256] != [bytes([byte]) for byte in range(256)]:
        raise Refusal(f"{file} does not list its tokens by rank, starting with the 256 bytes.")
    return tokens
