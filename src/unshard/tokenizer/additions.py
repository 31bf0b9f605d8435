"""The tokens that each framework appends to a vocabulary, in its order."""

from unshard.containers import limits
from unshard.sources.checkpoint import TokenizerSource
from unshard.tokenizer.sentencepiece_export import SPACE
from unshard.tokenizer.sentencepiece_file import SentencePieceFile
from unshard.tokenizer.vocabulary import Vocabulary


def apply(vocabulary: Vocabulary, source: TokenizerSource) -> None:
    limits.enforce("The tokenizer", "sentinels", source.sentinels, limits.SPECIAL_TOKENS)
    for token in source.extra_tokens:
        vocabulary.append(token)
    vocabulary.roles |= source.named_tokens
    for role, stand_in in (("bos", "cls"), ("eos", "sep")):
        if role not in vocabulary.roles and stand_in in vocabulary.roles:
            vocabulary.roles[role] = vocabulary.roles[stand_in]

    ascending = [f"<extra_id_{index}>" for index in range(source.sentinels)]
    sentinels = ascending[::-1] if source.sentinels_reversed else ascending
    modes = [f"<extra_id_{mode}>" for mode in "rsx" if source.ul2_modes]
    if source.additions == "seqio":
        _seqio(vocabulary, sentinels)
    elif source.additions == "megatron":
        _megatron(vocabulary, ascending)
    elif source.additions == "nemo-t5" and source.kind == "sentencepiece":
        _nemo_t5(vocabulary, sentinels, modes, source.sentinels_first)
    elif source.additions in ("nemo-t5", "sentinels"):
        _append(vocabulary, ascending + modes)


def _append(vocabulary: Vocabulary, tokens: list[str]) -> None:
    for token in tokens:
        vocabulary.append(token)


def _ensure(vocabulary: Vocabulary, role: str, token: str, lowest_id: int = 0) -> None:
    index = vocabulary.role_id(role)
    if index is None or index < lowest_id:
        vocabulary.append(token)
        vocabulary.roles[role] = token


def _seqio(vocabulary: Vocabulary, sentinels: list[str]) -> None:
    new = [
        s for s in sentinels if vocabulary.id_of(s) is None and vocabulary.id_of(SPACE + s) is None
    ]
    if isinstance(vocabulary, SentencePieceFile) and new:
        vocabulary.append_pieces(SPACE + sentinel for sentinel in new)
    elif vocabulary.has_own_rule:
        _append(vocabulary, new)


def _megatron(vocabulary: Vocabulary, sentinels: list[str]) -> None:
    _append(vocabulary, ["<CLS>", "<SEP>", "<EOD>", "<MASK>"])
    for role in ("pad", "bos", "eos"):
        _ensure(vocabulary, role, f"<{role.upper()}>")
    _append(vocabulary, sentinels)
    vocabulary.stop_ids += filter(None, [vocabulary.id_of("<EOD>")])  # it ends the documents


def _nemo_t5(vocabulary: Vocabulary, sentinels: list[str], modes: list[str], first: bool) -> None:
    def append_unless_one_piece(tokens: list[str]) -> None:
        # A piece such as `▁<extra_id_0>` serves as the sentinel, and text is cut at it too.
        for token in tokens:
            if isinstance(vocabulary, SentencePieceFile):
                vocabulary.respell(SPACE + token, token)
            vocabulary.append(token)

    append_unless_one_piece(sentinels if first else [])
    _append(vocabulary, ["<cls>", "<sep>", "<mask>"])
    # NeMo takes id 0 for "has none", except for the pad of a model with sentinels first.
    _ensure(vocabulary, "pad", "<pad>", lowest_id=0 if first else 1)
    _ensure(vocabulary, "bos", "<bos>", lowest_id=1)
    _ensure(vocabulary, "eos", "<eos>", lowest_id=1)
    append_unless_one_piece(([] if first else sentinels) + modes)
