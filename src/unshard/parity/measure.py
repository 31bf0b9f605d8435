"""How far apart two results are."""

import torch

FLOOR = 0.1  # of the typical token's size


def relative_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    """The worst token's largest difference, over that token's largest value.

    Maxima, since averages hide a fault in one row. A token whose values nearly cancel is judged
    against the others' size. Anything that is not finite gives NaN or infinity.
    """
    if not wanted.numel():
        return 0.0
    size = wanted.abs().amax(-1)
    scale = size.clamp(min=max(FLOOR * float(size.median()), torch.finfo(size.dtype).tiny))
    return float(((found - wanted).abs().amax(-1) / scale).max())


def agreement(rounded: torch.Tensor, exact: torch.Tensor) -> dict[str, float]:
    """Both are logits, [tokens, vocabulary]."""
    logs, exact_logs = rounded.cpu().double().log_softmax(-1), exact.cpu().double().log_softmax(-1)
    divergence = (exact_logs.exp() * (exact_logs - logs)).sum(-1).clamp(min=0)
    return {
        "top1_agreement": float((rounded.argmax(-1) == exact.argmax(-1)).float().mean()),
        "mean_kl": float(divergence.mean()),
        "max_kl": float(divergence.max()),
    }
