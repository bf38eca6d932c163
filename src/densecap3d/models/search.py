"""Cached beam search over many objects at once. Greedy decoding is a beam of one."""

import torch
from torch import Tensor

from densecap3d.models.attention import Cache
from densecap3d.models.language import CaptionDecoder, Prompt
from densecap3d.text.vocabulary import EOS, PAD, SOS

# Asking which objects are done makes a GPU wait for the host, so there it is asked many words apart.
CHECK_INTERVALS = {"cuda": 16}


@torch.no_grad()
def search(decoder: CaptionDecoder, prompt: Prompt, beams: int = 1, best: int = 1) -> Tensor:
    """The `best` captions of each of C objects, as (C, best, T) tokens: words, `eos`, padding.

    Each step keeps the `beams` likeliest extensions of the live beams. One that ends in `eos` stops, and
    competes by its mean log-probability per token. At the length limit, beams are made to end in `eos`,
    while a greedy caption is just cut. An object is done once no live beam can beat its `best`.
    """
    count, length, device = len(prompt.start), decoder.length, prompt.start.device
    interval = CHECK_INTERVALS.get(device.type, 1)
    captions = torch.full((count, best, length), PAD, device=device)
    caches = [Cache() for _ in decoder.blocks]
    inputs, memories = prompt

    # These have a row for each object that is not done.
    objects = torch.arange(count, device=device)
    live, live_sums = captions[:, :1].clone(), torch.zeros(count, 1, device=device)
    ended, ended_means = captions.clone(), torch.full((count, best), -torch.inf, device=device)

    for step in range(length):
        last = step + 1 == length
        log_probs = decoder.word_log_probs(decoder(inputs, memories, caches)[:, -1])
        log_probs[:, PAD] = log_probs[:, SOS] = -torch.inf
        if last and beams > 1:
            log_probs[:, :EOS] = log_probs[:, EOS + 1 :] = -torch.inf
        width = live.shape[1]
        sums, parents, words = _extend(live_sums, log_probs.unflatten(0, live_sums.shape), beams)
        live = live.take_along_dim(parents[..., None], 1)
        live[..., step] = words

        ends = (words == EOS) | last
        means = torch.cat([ended_means, torch.where(ends, sums / (step + 1), -torch.inf)], 1)
        ended_means, order = means.topk(best)
        ended = torch.cat([ended, live], 1).take_along_dim(order[..., None], 1)
        live_sums = sums.masked_fill(ends, -torch.inf)

        rows = parents + width * torch.arange(len(objects), device=device)[:, None]
        captions[objects] = ended
        if last:
            break
        if (step + 1) % interval == 0:
            # Log-probabilities are negative, so a live beam can reach no more than its sum / length.
            going = (live_sums.amax(1) / length > ended_means[:, -1]).nonzero()[:, 0]
            if len(going) == 0:
                break
            if len(going) < len(objects):
                state = objects, live, live_sums, ended, ended_means, rows, words
                objects, live, live_sums, ended, ended_means, rows, words = (part[going] for part in state)
                memories = [memory.select(going) for memory in memories]
        for cache in caches:
            cache.past = cache.past and cache.past.select(rows.flatten())
        inputs = decoder.embed(words.reshape(-1, 1), step + 1)
    return captions[..., : step + 1]


def _extend(sums: Tensor, log_probs: Tensor, beams: int) -> tuple[Tensor, Tensor, Tensor]:
    """The sum, beam and word of the best extensions, from (C, G) sums and (C, G, words) log-probabilities."""
    each = min(beams, log_probs.shape[-1])
    top, words = log_probs.topk(each)
    candidates = (sums[..., None] + top).flatten(1)
    sums, picks = candidates.topk(min(beams, candidates.shape[1]))
    return sums, picks // each, words.flatten(1).gather(1, picks)
