"""Beam search over many objects at once. Greedy decoding is a beam of one."""

from typing import NamedTuple

import torch
from torch import Tensor

from densecap3d.models.captioner import Captioner, Decoding, Prompt
from densecap3d.ops.shapes import capturing, ragged
from densecap3d.text.vocabulary import EOS, PAD, SOS

CHECK_INTERVAL = 16
"""With fixed shapes, how many words apart the host asks whether all objects are done."""


class Beams(NamedTuple):
    """The search of C objects after some words. Each has G beams, and perhaps a greedy caption."""

    tokens: Tensor  # (C, G [+ 1], T)
    parents: Tensor  # (C, G [+ 1]) the row that each grew from
    words: Tensor  # (C, G [+ 1]) the word that it grew by
    sums: Tensor  # (C, G) log-probabilities; -inf for a beam that has ended
    ended: Tensor  # (C, best, T)
    ended_means: Tensor  # (C, best) log-probabilities per token


def advance(decoding: Decoding, beams: Beams, step: Tensor, banned: Tensor, first: bool, last: bool) -> Beams:
    """Grow every beam by the word at the (1,) index `step`. `banned` is added to the log-probabilities."""
    if not first:
        decoding.extend(beams.words, beams.parents)
    width, rows = beams.sums.shape[1], beams.words.shape[1]
    top, words = (decoding.log_probs + banned).topk(min(width, banned.shape[1]))
    sums, picks = (beams.sums[..., None] + top[:, :width]).flatten(1).topk(width)
    if rows > width:  # the greedy caption takes its own likeliest word
        picks = torch.nn.functional.pad(picks, (0, 1), value=width * top.shape[2])
    parents, words = picks // top.shape[2], words.flatten(1).gather(1, picks)
    tokens = beams.tokens.gather(1, parents[..., None].expand_as(beams.tokens))
    tokens = tokens.index_copy_(2, step, words[..., None])

    goes_on = torch.zeros_like(sums, dtype=torch.bool) if last else words[:, :width] != EOS
    means = (sums / (step + 1)).masked_fill_(goes_on, -torch.inf)
    ended_means, order = torch.cat([beams.ended_means, means], 1).topk(beams.ended.shape[1])
    ended = torch.cat([beams.ended, tokens], 1).gather(1, order[..., None].expand_as(beams.ended))
    return Beams(tokens, parents, words, sums.where(goes_on, -torch.inf), ended, ended_means)


@torch.no_grad()
def search(
    captioner: Captioner,
    prompt: Prompt,
    width: int = 1,
    best: int = 1,
    *,
    greedy: bool = False,
) -> Tensor:
    """The `best` captions of each of C objects, as (C, best, T) tokens: words, `eos`, padding.

    Each step keeps the `width` likeliest extensions of the live beams. One that ends in `eos` stops, and
    competes by its mean log-probability per token. At the length limit, beams are made to end in `eos`,
    while a greedy caption is just cut. An object is done once no live beam can beat its `best`.

    With `greedy`, the greedy caption is written beside the beams, and follows them as one more row.
    """
    count, length, device, rows = len(prompt.start), captioner.length, prompt.start.device, width + greedy
    decoding = captioner.begin(prompt, rows, forks=True)
    banned, banned_last = _bans(rows, width, decoding.log_probs)
    sums = torch.full((count, width), -torch.inf, device=device)
    sums[:, 0] = 0
    tokens, ended = (torch.full((count, some, length), PAD, device=device) for some in (rows, best))
    parents, words = torch.zeros(2, count, rows, dtype=torch.int64, device=device)
    beams = Beams(tokens, parents, words, sums, ended, torch.full((count, best), -torch.inf, device=device))
    captions, objects = beams.tokens[:, : best + greedy].clone(), torch.arange(count, device=device)
    steps = torch.arange(length, device=device)

    for step in range(length):
        last = step + 1 == length
        beams = advance(
            decoding, beams, steps[step : step + 1], banned_last if last else banned, not step, last
        )
        may_ask = (step + 1) % CHECK_INTERVAL == 0 and not capturing(device)
        if not (last or ragged(device) or may_ask):
            continue
        captions[objects] = torch.cat([beams.ended, beams.tokens[:, width:]], 1)
        # Log-probabilities are negative, so a live beam can reach no more than its sum / length.
        going = beams.sums.amax(1) / length > beams.ended_means[:, -1]
        going |= (beams.tokens[:, width:] != EOS).all(2).any(1)
        if last or not going.any():
            break
        if ragged(device) and not going.all():
            kept = going.nonzero()[:, 0]
            beams, objects = Beams(*(part[kept] for part in beams)), objects[kept]
            decoding.keep(kept)
    captions = cut_after_eos(captions)
    return captions[..., : step + 1] if ragged(device) else captions


def cut_after_eos(tokens: Tensor) -> Tensor:
    """(..., T) tokens with padding after their first `eos`."""
    ends = tokens == EOS
    return tokens.masked_fill(ends.cumsum(-1) > ends, PAD)


def _bans(rows: int, width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """(rows, vocab_size) of 0 or -inf, for any step and for the last."""
    banned = like.new_zeros(rows, like.shape[-1])
    banned[:, PAD] = banned[:, SOS] = -torch.inf
    last = banned.clone()
    if width > 1:
        last[:width, :EOS] = last[:width, EOS + 1 :] = -torch.inf
    return banned, last
