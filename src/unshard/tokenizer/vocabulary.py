"""What every kind of vocabulary offers."""

from abc import ABC, abstractmethod
from typing import Any

from tokenizers import Tokenizer


class Vocabulary(ABC):
    """Starts as its files have it. The source framework's additions are then appended."""

    def __init__(self, *files: bytes) -> None:
        self.files = files  # for the fingerprint
        self.roles: dict[str, str] = {}  # bos, eos, pad, unk and so on -> token
        self.appended: list[str] = []
        self.chat_template: Any = None
        self.stop_ids: list[int] = []
        self.has_own_rule = False  # for the tokens that it puts around a text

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

    def role_id(self, role: str) -> int | None:
        return self.id_of(self.roles[role]) if role in self.roles else None
