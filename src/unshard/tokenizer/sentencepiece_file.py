"""A sentencepiece model, with the tokens that NeMo, Megatron-LM or seqio append to it."""

from collections.abc import Iterable

from sentencepiece import SentencePieceProcessor
from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec
from tokenizers import Tokenizer

from unshard.errors import Refusal
from unshard.sources.checkpoint import Spacing
from unshard.tokenizer import sentencepiece_export, spacing_export
from unshard.tokenizer.spacing import SpacedReader
from unshard.tokenizer.vocabulary import Vocabulary


class SentencePieceFile(Vocabulary):
    def __init__(self, name: str, data: bytes) -> None:
        super().__init__()
        try:
            self._processor = SentencePieceProcessor(model_proto=data)
            self._proto = ModelProto.FromString(data)
        except Exception:
            raise Refusal(f"{name} is damaged, or is not a sentencepiece model.") from None
        trainer = self._proto.trainer_spec
        if trainer.model_type not in (TrainerSpec.UNIGRAM, TrainerSpec.BPE):
            raise Refusal(f"{name} is neither a unigram nor a BPE model.")
        if trainer.treat_whitespace_as_suffix:
            raise Refusal(f"{name} marks the ends of words, which is not supported.")
        for role in ("bos", "eos", "pad", "unk"):
            if (index := getattr(self._processor, f"{role}_id")()) >= 0:
                self.roles[role] = self._processor.id_to_piece(index)
        self.sentencepiece = data, len(self._processor)
        self._new_ids: dict[str, int] = {}
        self._respelled: dict[str, int] = {}
        self.finish(Spacing())

    @property
    def size(self) -> int:
        return len(self._processor) + len(self._new_ids)

    def id_of(self, token: str) -> int | None:
        index = self._processor.piece_to_id(token)
        if self._processor.id_to_piece(index) == token:
            return int(index)
        return self._new_ids.get(token, self._respelled.get(token))

    def append(self, token: str) -> None:
        if self.id_of(token) is None:
            self._new_ids[token] = self.size
        if token not in self.appended:
            self.appended.append(token)

    def respell(self, piece: str, token: str) -> None:
        """Gives the id of `piece`, if there is one, to `token`."""
        if (index := self.id_of(piece)) is not None:
            self._proto.pieces[index].piece = token
            self._respelled[token] = index

    def append_pieces(self, pieces: Iterable[str]) -> None:
        """seqio's way: the pieces become part of the model, and text is not cut at them."""
        for piece in pieces:
            self._proto.pieces.add(piece=piece, score=0, type=ModelProto.SentencePiece.USER_DEFINED)
        del self._reader, self._processor  # first, since one of 250,000 pieces takes 50 MB
        self._processor = SentencePieceProcessor(model_proto=self._proto.SerializeToString())

    def finish(self, spacing: Spacing) -> None:
        specials = {token: self.id_of(token) or 0 for token in self.appended}
        self._reader = reader = SpacedReader(self._processor, specials, spacing)
        self._built: Tokenizer | None = None
        self.own_texts = reader.texts()
        self.carried.notes.extend(reader.differences())

    def encode(self, text: str) -> list[int]:
        return self._reader.read(text).ids

    def is_restated(self, text: str) -> bool:
        return self._reader.read(text).is_restated

    def tokens(self) -> list[str]:
        return [piece.piece for piece in self._proto.pieces] + list(self._new_ids)

    def build(self) -> Tokenizer:
        self._built = self._built or self._export()
        return self._built

    def _export(self) -> Tokenizer:
        if self._reader.keeps_spaces or self._reader.lone_space:
            return spacing_export.to_tokenizer(self._proto, self.appended, self._reader)
        return sentencepiece_export.to_tokenizer(self._proto, self.appended)
