"""What every kind of vocabulary offers."""

from abc import ABC, abstractmethod

from tokenizers import Tokenizer, processors

from unshard.sources.checkpoint import Spacing
from unshard.tokenizer.carried import Carried

INPUT_NAMES = ["input_ids", "attention_mask"]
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


class Vocabulary(ABC):
    """Starts as its files have it. The source framework's additions are then appended."""

    def __init__(self) -> None:
        self.roles: dict[str, str] = {}  # bos, eos, pad, unk and so on -> token
        self.appended: list[str] = []
        self.carried = Carried()
        self.sentencepiece: tuple[bytes, int] | None = None  # the file, and how many ids it has
        self.stop_ids: list[int] = []
        self.has_own_rule = False  # for the tokens that it puts around a text
        self.own_texts: list[str] = []  # awkward for this kind of vocabulary

    @property
    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def id_of(self, token: str) -> int | None: ...

    @abstractmethod
    def append(self, token: str) -> None:
        """Makes `token` special. It gets the next id, unless it already has one."""

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """The ids that the source's own tokenizer library gives, with nothing put around them."""

    @abstractmethod
    def tokens(self) -> list[str]:
        """By id. Empty where the source does not spell its tokens."""

    @abstractmethod
    def build(self) -> Tokenizer: ...

    def finish(self, spacing: Spacing) -> None:  # noqa: B027
        """Called once all tokens are appended."""

    def is_restated(self, text: str) -> bool:
        """False for the texts of which a note says that they get other ids."""
        return True

    def decode(self, texts: list[list[int]]) -> list[str]:
        tokenizer = self.build()
        return [tokenizer.decode(ids, skip_special_tokens=False) for ids in texts]

    def role_id(self, role: str) -> int | None:
        return self.id_of(self.roles[role]) if role in self.roles else None

    def surround(self, bos: bool, eos: bool) -> processors.PostProcessor:
        """Puts bos before and eos after each text, where asked for and where they exist."""
        used = [role for role, on in (("bos", bos), ("eos", eos)) if on and role in self.roles]

        def template(text: str) -> list[str]:
            return [part for part in ("bos", text, "eos") if part == text or part in used]

        return processors.TemplateProcessing(
            single=template("$A"),
            pair=template("$A") + template("$B"),
            special_tokens=[
                {"id": role, "ids": [self.role_id(role)], "tokens": [self.roles[role]]}
                for role in used
            ],
        )
