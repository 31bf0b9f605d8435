"""The loss of pieces of text, with as many of them at once as the memory budget holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch.nn import functional

from unshard.evaluation import attention
from unshard.evaluation.pieces import Piece
from unshard.evaluation.together import Together
from unshard.parity.candidate import Candidate
from unshard.parity.hooks import Enough, replacing_input

BUDGET = 512 << 20  # bytes of activations, on a CPU
SHARE_OF_A_GPU = 0.6
SCAN_CHUNK = 64  # recurrent layers pad each record to a multiple of this


class Scorer:
    def __init__(self, candidate: Candidate) -> None:
        self._candidate = candidate
        model, device = candidate.model, candidate.device
        self._head = model.get_output_embeddings()
        budget = BUDGET
        if device.type == "cuda":
            budget = int(torch.cuda.mem_get_info(device)[0] * SHARE_OF_A_GPU)
        rows, hidden = self._head.weight.shape
        layers = (p for p in model.parameters() if p.dim() > 1 and p.shape[0] != rows)
        # An MLP holds three of its widest results at once, beside the stream and its copies.
        self._floats_per_token = 3 * max(max(p.shape[-2:]) for p in layers) + 6 * hidden
        self._most_tokens = max(1, budget // 4 // self._floats_per_token)
        self._most_logits = max(1, budget // 4 // (3 * rows))
        self._together = Together(model, self._most_tokens)
        attention.use_in(model)
        for module in model.modules():
            if hasattr(module, "chunk_size"):  # it changes a scan's memory, and not its result
                module.chunk_size = SCAN_CHUNK

    def passes(self, pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
        """Each reads the weights once."""
        taken, size = list[Piece](), 0.0
        for piece in pieces:
            if taken and size + self._size(piece) > self._most_tokens:
                yield taken
                taken, size = [], 0
            taken.append(piece)
            size += self._size(piece)
        if taken:
            yield taken

    def total_loss(self, pieces: list[Piece], progress: Callable[[float], None]) -> float:
        batches = list(self._batches(pieces))
        with replacing_input(self._head, _stop):
            forwards = [partial(self._states, batch) for batch in batches]
            states = torch.cat(self._together.run(forwards, progress))
        labels = self._ids([label for batch in batches for p in batch for label in p.labels])
        return sum(
            map(
                self._loss,
                states.split(self._most_logits),
                labels.split(self._most_logits),
                strict=True,
            )
        )

    def _size(self, piece: Piece) -> float:
        """In tokens. Two stacks also keep a position bias for each head and pair of tokens."""
        tokens = len(piece.ids) + len(piece.encoded)
        heads = self._candidate.config.num_attention_heads if piece.encoded else 0
        return float(tokens + 2 * heads * tokens**2 / self._floats_per_token)

    def _batches(self, pieces: list[Piece]) -> Iterator[list[Piece]]:
        """Of equal lengths, and small enough for what attention and scans hold for a moment."""
        alike = defaultdict(list)
        for piece in pieces:
            alike[len(piece.ids), len(piece.encoded)].append(piece)
        for lengths, own in alike.items():
            step = max(1, self._most_tokens // 4 // (max(lengths) + SCAN_CHUNK))
            yield from (own[start : start + step] for start in range(0, len(own), step))

    def _states(self, batch: list[Piece]) -> torch.Tensor:
        """What the head gets, for each token that is scored."""
        try:
            self._candidate(self._inputs(batch))
        except Enough as stop:
            rows = zip(stop.args[0], batch, strict=True)
            return torch.cat([row[-len(piece.labels) :] for row, piece in rows])
        raise AssertionError("The model never ran its head.")

    def _loss(self, states: torch.Tensor, labels: torch.Tensor) -> float:
        """Through the whole class, since it may cap, scale or shift what its head gives."""
        stand_in = Piece([0], [], [0] * self._candidate.config.is_encoder_decoder)
        with (
            self._candidate.muted_but_for([self._head]),
            replacing_input(self._head, lambda _: states[None]),
        ):
            logits = self._candidate(self._inputs([stand_in]))[0]
        return float(functional.cross_entropy(logits, labels, reduction="none").double().sum())

    def _inputs(self, batch: list[Piece]) -> dict[str, torch.Tensor]:
        ids = self._ids([piece.ids for piece in batch])
        if not batch[0].encoded:
            return {"input_ids": ids}
        return {"input_ids": self._ids([p.encoded for p in batch]), "decoder_input_ids": ids}

    def _ids(self, values: list[int] | list[list[int]]) -> torch.Tensor:
        return torch.tensor(values, device=self._candidate.device)


def _stop(states: torch.Tensor) -> torch.Tensor:
    raise Enough(states)
