"""Objectives on the log-probabilities of caption tokens, which are 0 for padding."""

from torch import Tensor

from densecap3d.losses.votes import masked_mean
from densecap3d.text.vocabulary import PAD


def likelihood_loss(log_probs: Tensor, tokens: Tensor, counted: Tensor, slots: int | None = None) -> Tensor:
    """Cross-entropy of the `counted` (C,) ones of (C, T) captions: per token, or per `slots` a caption."""
    if slots is not None:
        return masked_mean(-log_probs.sum(1) / slots, counted)
    return masked_mean(-log_probs, (tokens != PAD) & counted[:, None])


def self_critical_loss(log_probs: Tensor, tokens: Tensor, advantage: Tensor, counted: Tensor) -> Tensor:
    """Minus the mean of (C, G) advantage x mean log-probability of (C, G, T) captions, where `counted`."""
    mean_log_prob = log_probs.sum(-1) / (tokens != PAD).sum(-1).clamp(min=1)
    return masked_mean(-(advantage * mean_log_prob).mean(1), counted)
