from collections import Counter
from math import exp, sqrt

import numpy as np
import pytest
import torch
from tests.models.test_search import decoder_and_prompt

from densecap3d import InputError
from densecap3d.metrics import NgramIndex, cider
from densecap3d.models.captioner import Prompt
from densecap3d.ops import shapes
from densecap3d.prediction import consensus as agreeing
from densecap3d.prediction.consensus import TEMPERATURE, choose, consensus, sample
from densecap3d.prediction.decoding import Method
from densecap3d.text.vocabulary import EOS, PAD, SPECIALS, Vocabulary

WORDS = Vocabulary(
    [
        *SPECIALS,
        ".",
        *map(str, range(50)),
        *["red", "blue", "old", "chair", "sofa", "by", "near", "door", "lamp", "sink"],
    ]
)


def chosen(*texts, length=12):
    rows = [[*WORDS.encode(text.split()), EOS, *[PAD] * length][:length] for text in texts]
    return WORDS.decode(choose(torch.tensor([rows]), WORDS.ids["."])[0].tolist())


def test_the_caption_that_shares_most_with_the_others_wins():
    assert chosen("blue sofa by sink", "red chair by lamp", "red chair by door", "old chair by door") == (
        "red chair by door"
    )


def test_the_commonest_first_sentence_joins_the_commonest_rest():
    first = [f"red chair . {rest}" for rest in ("by sink", "old lamp", "blue")]
    rest = [f"{first} . near door" for first in ("sofa", "old blue sink", "lamp by lamp")]
    assert chosen(*first, *rest) == "red chair . near door"


def test_rare_words_count_for_more_than_common_ones():
    assert chosen(". 0 1 2", ". 0 1 2", ". 0 1 2", "old chair", "old chair") == "old chair"


def test_a_caption_that_was_cut_short_wins_only_if_none_ended():
    long = "red chair by old blue door"
    assert chosen(long, long, long, "sofa", length=5) == "sofa"
    assert chosen(long, long, length=5) == "red chair by old blue"


def test_estimated_frequencies_give_the_cider_of_its_definition():
    def vector(words, n):
        counts = Counter(zip(*(words[start:] for start in range(n)), strict=False))
        return {gram: count * min(sum(gram) / 3, 9) for gram, count in counts.items()}

    def similarity(a, b):
        norms = sqrt(sum(x * x for x in a.values()) * sum(x * x for x in b.values()))
        return sum(min(x, b.get(gram, 0)) * b.get(gram, 0) for gram, x in a.items()) / norms

    rng = np.random.default_rng(0)
    references = [rng.integers(6, 10, length).tolist() for length in (9, 12, 14)]
    index, own = NgramIndex([references], lambda words: words / 3), references[1]
    expected = [
        similarity(vector(own, n), vector(other, n)) * exp(-((len(own) - len(other)) ** 2) / 72)
        for other in references
        for n in (1, 2, 3, 4)
    ]
    assert float(cider(index(torch.tensor([own]), torch.tensor([0])))) == pytest.approx(
        10 * np.mean(expected)
    )


@torch.no_grad()
def test_samples_follow_the_captioners_probabilities_and_hold_no_markers():
    decoder, prompt = decoder_and_prompt(0, True, 1)
    samples = sample(decoder, prompt, 200)
    expected = (decoder.begin(prompt, 1, forks=False).log_probs[:, 0, EOS:] / TEMPERATURE).softmax(-1)
    shares = torch.nn.functional.one_hot(samples[..., 0], 9).float().mean(1)
    torch.testing.assert_close(shares[:, EOS:], expected, rtol=0, atol=0.006)
    assert ((samples == PAD) | (samples >= EOS)).all()
    assert not samples[..., 1:][samples[..., :-1] <= EOS].any()


@pytest.mark.parametrize("seed", range(3))
def test_a_caption_depends_on_no_batch_no_random_state_and_no_kind_of_device(seed, monkeypatch):
    decoder, prompt = decoder_and_prompt(seed, True, 1)
    decoder.tokenizer = Vocabulary([*SPECIALS, *".abcd"])
    decoder.classifier.bias.data[EOS] += 1  # so that objects are done at different steps
    state, together = torch.get_rng_state(), consensus(decoder, prompt, 16)
    assert torch.equal(state, torch.get_rng_state())
    assert len(together.unique(dim=0)) > 1

    order, drawn = torch.tensor([3, 1, 4, 0, 2]), sample(decoder, prompt, 16)
    rows = torch.arange(15).view(5, 3)[order]
    monkeypatch.setattr(agreeing, "ROWS_AT_ONCE", {"cpu": 32, "cuda": 32})
    for shuffled in (prompt.select(order), Prompt(prompt.start[order], prompt.context, rows)):
        assert torch.equal(consensus(decoder, shuffled, 16), together[order])
    monkeypatch.setattr(shapes, "FIXED_EVERYWHERE", True)
    assert torch.equal(sample(decoder, prompt, 16), drawn)


@pytest.mark.parametrize(
    ("own", "beams", "decoding", "expected"),
    [
        (Method(beams=3), None, None, {"decoding": "beam", "beams": 3}),
        (Method(beams=3), 1, None, {"decoding": "greedy", "beams": 1}),
        (Method(beams=3), None, "greedy", {"decoding": "greedy", "beams": 1}),
        (Method(), None, "beam", {"decoding": "beam", "beams": 5}),
        (Method(), None, "consensus", {"decoding": "consensus", "samples": 16}),
        (Method("consensus", samples=9), None, None, {"decoding": "consensus", "samples": 9}),
        (Method("consensus"), 2, None, {"decoding": "beam", "beams": 2}),
        (Method("consensus"), 2, "beam", {"decoding": "beam", "beams": 2}),
    ],
)
def test_a_users_choice_beats_the_models_own(own, beams, decoding, expected):
    assert own.asked(beams, decoding).to_json() == expected


@pytest.mark.parametrize(("beams", "decoding"), [(3, "greedy"), (3, "consensus"), (0, None), (None, "best")])
def test_a_choice_that_cannot_be_honoured_is_refused(beams, decoding):
    with pytest.raises(InputError):
        Method().asked(beams, decoding)
