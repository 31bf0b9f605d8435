"""Vocabularies that the tokenizers library reads or states directly."""

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers

from unshard.containers.documents import read_json, read_text
from unshard.containers.place import Place
from unshard.errors import Refusal, parsing
from unshard.tokenizer.vocabulary import Vocabulary


class FastVocabulary(Vocabulary):
    def __init__(self, tokenizer: Tokenizer, roles: dict[str, str]) -> None:
        super().__init__()
        self.tokenizer = tokenizer
        self._size = max(tokenizer.get_vocab().values(), default=0) + 1
        self.roles = {role: token for role, token in roles.items() if self.id_of(token) is not None}
        for token in self.roles.values():
            self._make_special(token)

    @property
    def size(self) -> int:
        return int(self._size)

    def id_of(self, token: str) -> int | None:
        index: int | None = self.tokenizer.token_to_id(token)
        return index

    def append(self, token: str) -> None:
        self._make_special(token)
        self._size = max(self._size, (self.id_of(token) or 0) + 1)
        self.appended.append(token)

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

    def tokens(self) -> list[str]:
        return [self.tokenizer.id_to_token(index) or "" for index in range(self.size)]

    def build(self) -> Tokenizer:
        return self.tokenizer

    def _make_special(self, token: str) -> None:
        if self.id_of(token) not in self.tokenizer.get_added_tokens_decoder():
            self.tokenizer.add_tokens([AddedToken(token, special=True, normalized=False)])


class ByteVocabulary(FastVocabulary):
    """seqio's: three special ids, then one for each byte."""

    def __init__(self) -> None:
        roles = {"pad": "<pad>", "eos": "</s>", "unk": "<unk>"}
        tokens = [*roles.values(), *(f"<0x{byte:02X}>" for byte in range(256))]
        ids = {token: index for index, token in enumerate(tokens)}
        tokenizer = Tokenizer(models.BPE(ids, [], unk_token="<unk>", byte_fallback=True))
        tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        super().__init__(tokenizer, roles)

    def encode(self, text: str) -> list[int]:
        return [byte + 3 for byte in text.encode()]

    def tokens(self) -> list[str]:
        return []


def gpt2(vocabulary: Place, merges: Place) -> FastVocabulary:
    lines = read_text(merges).splitlines()
    with parsing(f"{vocabulary} or {merges.name}"):
        halves = (line.split(" ") for line in lines if line and not line.startswith("#version"))
        pairs = [(left, right) for left, right in halves]
        tokenizer = Tokenizer(models.BPE(read_json(vocabulary), pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    roles = dict.fromkeys(("bos", "eos", "unk"), "<|endoftext|>")
    return FastVocabulary(tokenizer, roles)


def wordpiece(vocabulary: Place, lowercase: bool) -> FastVocabulary:
    lines = read_text(vocabulary).rstrip("\n").split("\n")
    ids = {token: index for index, token in enumerate(lines)}
    if "[UNK]" not in ids:
        raise Refusal(f"{vocabulary} is not a WordPiece vocabulary: it has no [UNK].")
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    roles = {role: f"[{role.upper()}]" for role in ("unk", "pad", "cls", "sep", "mask")}
    return FastVocabulary(tokenizer, roles)
