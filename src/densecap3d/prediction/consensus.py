"""Consensus decoding (minimum Bayes risk): the caption that agrees most with many sampled ones."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from densecap3d.metrics.functional import cider
from densecap3d.metrics.ngrams import NgramIndex
from densecap3d.models.captioner import Captioner, Prompt
from densecap3d.models.search import CHECK_INTERVAL
from densecap3d.ops.shapes import ragged
from densecap3d.text.vocabulary import EOS, PAD, SOS

TEMPERATURE = 0.7
LIKELIEST = 20
"""How many words a sample chooses among."""
ENOUGH = 7 / 8
"""Once this share of an object's samples has ended, the others are cut short."""
ROWS_AT_ONCE = {"cpu": 512, "cuda": 4096}
"""Samples that are written together: what fits a CPU's cache, or fills a GPU."""


@torch.no_grad()
def consensus(captioner: Captioner, prompt: Prompt, samples: int) -> Tensor:
    """The caption of each of C objects, as (C, T) tokens: words, `eos`, padding.

    An object's caption depends on its prompt alone: on no reference, no other object and no random state.
    """
    step = max(ROWS_AT_ONCE.get(prompt.start.device.type, ROWS_AT_ONCE["cuda"]) // samples, 1)
    prompts = (prompt.select(slice(start, start + step)) for start in range(0, len(prompt.start), step))
    stop = captioner.tokenizer.encode(["."])[-1]
    return torch.cat([choose(sample(captioner, some, samples), stop) for some in prompts])


def sample(captioner: Captioner, prompt: Prompt, count: int) -> Tensor:
    """(C, count, T) captions, drawn with the same random numbers for every object. Some may lack `eos`."""
    length, device = captioner.length, prompt.start.device
    uniform, decoding = _uniform(length, count).to(device), captioner.begin(prompt, count, forks=False)
    tokens = torch.full((len(prompt.start), count, length), PAD, device=device)
    objects, ended = torch.arange(len(tokens), device=device), tokens[..., 0] != PAD
    for step in range(length):
        log_probs = decoding.log_probs[..., EOS:]  # without the other markers
        top, words = log_probs.topk(min(LIKELIEST, log_probs.shape[-1]))
        bounds = (top / TEMPERATURE).softmax(-1).cumsum(-1)[..., :-1]
        picks = (bounds < uniform[step, :, None]).sum(-1, keepdim=True)
        words = (words.gather(2, picks)[..., 0] + EOS).masked_fill(ended, PAD)
        tokens[objects, :, step] = words
        ended |= words == EOS
        done = ended.sum(1) >= ENOUGH * count
        ended |= done[:, None]
        if step + 1 == length or ((ragged(device) or (step + 1) % CHECK_INTERVAL == 0) and done.all()):
            break
        if ragged(device) and done.any():
            kept = (~done).nonzero()[:, 0]
            objects, ended, words = objects[kept], ended[kept], words[kept]
            decoding.keep(kept)
        decoding.extend(words, None)
    return tokens


def choose(samples: Tensor, stop: int) -> Tensor:
    """The (C, T) captions with the highest CIDEr against each object's (C, G, T) samples.

    The best sample may then swap its first sentence, which ends in the word `stop`, for that of any other,
    and after that the rest. So G samples offer about G x G captions.
    """
    device, objects = samples.device, torch.arange(len(samples), device=samples.device)
    references = [[[SOS, *filter(None, words)] for words in group] for group in samples.tolist()]
    index = NgramIndex(references, _rarity).float().to(device)

    def best(candidates: Tensor) -> Tensor:
        marked = F.pad(candidates.flatten(0, 1), (1, 0), value=SOS)
        scores = cider(index(marked, objects.repeat_interleave(candidates.shape[1])))
        whole = (candidates == EOS).any(2)  # CIDEr is at most 10, so any of these beats one that was cut
        return candidates[objects, (scores.view_as(whole) + 11 * whole).argmax(1)][:, None]

    caption = best(samples)
    caption = best(torch.cat([caption, _splice(samples, caption, stop)], 1))
    return best(torch.cat([caption, _splice(caption, samples, stop)], 1))[:, 0]


def _splice(first: Tensor, rest: Tensor, stop: int) -> Tensor:
    """(..., T) captions up to the first `stop` of `first`, and from there as `rest` goes on after its own."""
    first, rest = torch.broadcast_tensors(first, rest)
    (has_cut, cut), (has_start, start) = ((part == stop).max(-1, keepdim=True) for part in (first, rest))
    position = torch.arange(length := first.shape[-1], device=first.device)
    moved = F.pad(rest, (0, 1), value=PAD).gather(-1, (position - cut + start).clamp(0, length))
    return moved.where(has_cut & has_start & (position > cut), first)


def _uniform(length: int, count: int) -> Tensor:
    """(length, count) fixed numbers from 0 to 1. A row is evenly spaced, so few samples cover the choices."""
    ranks = np.random.RandomState(0).random_sample((length, count)).argsort(1)  # a stream that never changes
    return torch.from_numpy((ranks + 0.5) / count).float()


def _rarity(words: np.ndarray) -> np.ndarray:
    """Inverse document frequencies by Zipf's law, as vocabularies list their commonest words first."""
    return (np.log((words - EOS).clip(min=1)) - 1.5).clip(min=0)
