"""From lines of text to the pieces of ids that the model scores, each by itself."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from unshard.errors import Refusal
from unshard.evaluation.text import Line, Text

# For a model that states no context, such as T5, whose position bias grows with the square.
DEFAULT_CONTEXT = 2048


class Piece(NamedTuple):
    ids: list[int]  # for the stack that predicts
    labels: list[int]  # what follows the last of those, as many as are scored
    encoded: list[int]  # for an encoder

    def first(self, count: int) -> Piece:
        """With no more than this many labels."""
        extra = max(0, len(self.labels) - count)
        return Piece(self.ids[: len(self.ids) - extra], self.labels[:count], self.encoded)


class Cutter:
    def __init__(self, tokenizer: Any, config: Any) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._context: int = getattr(config, "max_position_embeddings", None) or DEFAULT_CONTEXT
        self._long_lines = 0

    def notes(self) -> list[str]:
        """On the lines that have been cut so far."""
        note = (
            f"Records longer than the context of {self._context:,} tokens, and so scored in pieces "
            f"or with a part of their input: {self._long_lines:,}."
        )
        return [note] if self._long_lines else []

    def pieces(self, text: Text) -> Iterator[Piece]:
        left = text.max_tokens
        for line in text.lines():
            for piece in self._of_line(line):
                if left is not None and len(piece.labels) >= left:
                    yield piece.first(left)
                    return
                left = left and left - len(piece.labels)
                yield piece

    def _of_line(self, line: Line) -> Iterator[Piece]:
        given, scored = self._ids(line)
        if max(given + scored, default=0) >= self._config.vocab_size:
            raise Refusal(f"{line.where} has a token that the model has no row for.")
        encoded: list[int] = []
        if self._config.is_encoder_decoder:
            encoded, given = given, [self._config.decoder_start_token_id]
            if not encoded:
                raise Refusal(f"{line.where} has an empty `input`.")
        ids, context = given + scored, self._context
        self._long_lines += max(len(ids) - 1, len(encoded)) > context
        first_label = max(1, len(given))
        # Of a long input, as much as fits before the target.
        begin = max(0, min(first_label - context // 2, len(ids) - 1 - context))
        for start in range(begin, len(ids) - 1, context):
            stop = min(start + context, len(ids) - 1)
            if labels := ids[max(start + 1, first_label) : stop + 1]:
                yield Piece(ids[start:stop], labels, encoded[:context])

    def _ids(self, line: Line) -> tuple[list[int], list[int]]:
        """Those that are only read, and those that are scored."""
        tokenizer, values = self._tokenizer, line.values
        if line.form == "text":
            return [], tokenizer(values["text"]).input_ids
        if line.form == "pair":
            has_own_stack = self._config.is_encoder_decoder
            target = tokenizer(text_target=values["target"], add_special_tokens=has_own_stack)
            return tokenizer(values["input"]).input_ids, target.input_ids
        try:
            chat = tokenizer.apply_chat_template(values["messages"], tools=values["tools"])
        except Exception as error:  # a template is a program, and may raise anything
            raise Refusal(f"{line.where} does not suit the chat template: {error!s:.200}") from None
        return [], chat["input_ids"]
