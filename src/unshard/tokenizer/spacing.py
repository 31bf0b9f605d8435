"""What NeMo's and Megatron's wrapper around sentencepiece does to spaces.

It keeps extra spaces by writing a sign between them, and cutting the text there. And it drops a
lone ▁ that opens a stretch of text between two special tokens.
"""

import re
from typing import Any, NamedTuple

from unshard.sources.checkpoint import Spacing
from unshard.tokenizer.sentencepiece_export import SPACE, any_of

SIGN = "☯"
_EXTRA_SPACE = re.compile(r"(?<= )(?= )|^ | $")


class Reading(NamedTuple):
    ids: list[int]
    is_restated: bool  # whether tokenizer.json is meant to give them too


class SpacedReader:
    def __init__(self, processor: Any, specials: dict[str, int], spacing: Spacing) -> None:
        self._processor = processor
        self._specials = specials
        longest_first = sorted(specials, key=len, reverse=True)
        self._cuts = re.compile(f"({any_of(longest_first)})")
        encode = processor.encode
        last = encode(SIGN)[-1:]
        self._sign_ids = len(SIGN.encode()) if last and processor.is_byte(last[0]) else 1
        self.keeps_spaces = (
            spacing.keeps_extra_spaces
            and encode("x  y") == encode("x y")
            and encode(f"x {SIGN}", out_type=str)[-1:] != [SPACE + SIGN]  # or both are dropped
        )
        self._trimmed = spacing.trimmed_piece if specials else None
        # A normalizer can see around the special tokens only if it leaves them as they are.
        are_plain = all(
            processor.normalize(token).removeprefix(SPACE) == token and SPACE not in token
            for token in specials
        )
        is_used = self.keeps_spaces or self._trimmed
        self.seen_specials = longest_first if is_used and are_plain else []
        self.seen_special = any_of(self.seen_specials)
        self.lone_space = self._lone_space() if self._trimmed == SPACE and are_plain else None

    def read(self, text: str) -> Reading:
        """As the framework does, but for the stray bytes of the sign, which `differences` names."""
        is_restated = True
        if self.keeps_spaces:
            is_restated = SIGN not in text
            text = _EXTRA_SPACE.sub(f" {SIGN} ", text).rstrip()
        *earlier, last = self._cuts.split(text)
        if self.keeps_spaces and earlier:
            is_restated &= bool(self.seen_specials) and SIGN not in "".join(earlier)
        ids: list[int] = []
        for stretch, special in zip(earlier[::2], earlier[1::2], strict=True):
            own = self._processor.encode(stretch)
            if ids and self._trimmed:
                is_restated &= self._is_trim_restated(stretch)
                own = own[self._opens_with_trimmed(own) :]
            ids += [*own, self._specials[special]]
        if not self.keeps_spaces:
            return Reading(ids + self._processor.encode(last), is_restated)
        for part in filter(None, last.split(SIGN)):
            is_restated &= not self._swallows_unknown(part)
            ids += self._processor.encode(part + SIGN)[: -self._sign_ids]
        return Reading(ids, is_restated)

    def texts(self) -> list[str]:
        """Those that show the options."""
        texts = [" ", "  ", "\ttab \n and\n\nlines \n", "a    b"] if self.keeps_spaces else []
        for token in list(self._specials)[: bool(self._trimmed)]:
            texts += [f"{token}{text}{token}{text}" for text in (" the fox ", "\n", "1", " ", "é")]
        return texts

    def differences(self) -> list[str]:
        """Notes that name the texts whose ids tokenizer.json does not give."""
        notes = []
        if self.keeps_spaces:
            notes.append(
                "The run had ignore_extra_whitespaces off, and this tokenizer keeps extra spaces "
                f"too. Its ids differ from the run's for {'; for '.join(self._spaced_otherwise())}."
            )
        if self._trimmed:
            notes.append(
                "The run had trim_spm_separator_after_special_token on: it dropped a lone "
                f"{self._trimmed} that opens a text between two special tokens. "
                + self._trimmed_otherwise()
            )
        return notes

    def _spaced_otherwise(self) -> list[str]:
        texts = [f"a text that holds {SIGN}"]
        if self._sign_ids > 1:
            texts = [
                f"every text: the run put {self._sign_ids - 1} stray byte ids, from the sign "
                f"{SIGN}, at the end and at each extra space"
            ]
        elif self._processor.encode(SIGN)[-1:] == [self._processor.unk_id()]:
            texts.append("a text that ends in an unknown character, whose id the run lost")
        if self._specials and self.seen_specials:
            texts.append(f"extra spaces before a special token, where the run left a {SIGN}")
        elif self._specials:
            texts.append("spaces in a text that holds a special token")
        return texts

    def _trimmed_otherwise(self) -> str:
        pieces = (self._processor.id_to_piece(i) for i in range(len(self._processor)))
        words = (lead + piece for piece in pieces if piece.isalnum() for lead in ("", " "))
        example = next((word for word in words if not self._is_trim_restated(word)), None)
        such_as = f", as in “{example}”" if example else ""
        if not self.lone_space:
            return f"This tokenizer does not, so the ids of such a text differ{such_as}."
        return (
            "So does this tokenizer, where the first characters show it. Its ids differ from the "
            f"run's where the rest of the word decides whether {SPACE} stays alone{such_as}."
        )

    def _opens_with_trimmed(self, ids: list[int]) -> bool:
        return ids[:1] == [self._processor.piece_to_id(self._trimmed)]

    def _is_trim_restated(self, stretch: str) -> bool:
        is_seen = self.lone_space and re.match(self.lone_space, self._processor.normalize(stretch))
        return bool(is_seen) == self._opens_with_trimmed(self._processor.encode(stretch))

    def _swallows_unknown(self, part: str) -> bool:
        """Unknown characters in a row share one id."""
        pieces = self._processor.encode(part + SIGN, out_type=str)
        return self._sign_ids == 1 and pieces[-1:] != [SIGN]

    def _lone_space(self) -> str:
        """A pattern for a ▁ that stays alone: no piece joins it to the next character, or that
        is a second ▁ which goes with its own word."""
        pieces = (self._processor.id_to_piece(i) for i in range(len(self._processor)))
        seconds = sorted({piece[1] for piece in pieces if piece[0] == SPACE and piece[1:]})
        joined = f"(?!{self.seen_special}){any_of(seconds)}"
        return f"{SPACE}(?:(?!{joined})|(?={SPACE}(?!{SPACE}){joined}))"
